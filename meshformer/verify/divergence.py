"""Finds the first tensor of a training pass that differs between two meshes."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np

from meshformer.compat import mtf, rewire, tf
from meshformer.compiler import Compiler
from meshformer.compiler.lowering import lower
from meshformer.compiler.schedule import needed
from meshformer.compiler.step_graph import Build, step_graph
from meshformer.compiler.steps import Outputs
from meshformer.config.modes import ModeKeys
from meshformer.models.base import Features
from meshformer.program import Batch, Step, signature_of
from meshformer.training.optimizer import Optimizer

# The most that float32 rounding explains, as a share of a tensor's largest entry.
TOLERANCE = 1e-4
_GIVEN = "given/"
# Every device gets its own copy of the tensors under comparison, so they are fetched in portions
# that take about this many bytes in all.
_GATHERED_BYTES = 2**30


@dataclass(frozen=True)
class Difference:
    """How much a tensor differs from its expected value.

    `absolute` is the largest error of any entry, and `relative` is that error divided by the
    largest expected entry. `in_norm` is the Euclidean norm of the errors, divided by that of the
    expected value.
    """

    tensor: str
    absolute: float
    relative: float
    in_norm: float


def magnitude(x: np.ndarray) -> float:
    """Returns the largest absolute value among the finite entries."""
    return float(np.abs(x[np.isfinite(x)].astype(np.float32)).max(initial=0))


def difference(name: str, found: np.ndarray, wanted: np.ndarray, floor: float = 0) -> Difference:
    """Measures how much `found` differs from `wanted`.

    The divisor of a relative error is at least `floor`. For integers, any error is infinitely
    large.
    """
    found, wanted = np.asarray(found), np.asarray(wanted)
    if found.shape != wanted.shape:
        return Difference(name, math.inf, math.inf, math.inf)
    unequal = found != wanted
    errors = np.abs(found[unequal].astype(float) - wanted[unequal])
    if not (largest := float(np.nan_to_num(errors.max(initial=0), nan=math.inf, posinf=math.inf))):
        return Difference(name, 0.0, 0.0, 0.0)
    scale = max(magnitude(wanted), floor)
    if wanted.dtype.kind in "biu" or not scale or largest == math.inf:
        return Difference(name, largest, math.inf, math.inf)
    norm = max(float(np.linalg.norm(wanted[np.isfinite(wanted)])), floor)
    return Difference(name, largest, largest / scale, float(np.linalg.norm(errors)) / norm)


def _label(x: mtf.Tensor) -> str:
    """Returns a name for a tensor that is the same on every mesh, and when it is recomputed."""
    op = x.operation
    index = f":{op.outputs.index(x)}" if len(op.outputs) > 1 else ""
    return f"{op.name}{index} [{', '.join(x.shape.dimension_names)}]"


def _tensors(gradients: Build, features: dict, mesh: mtf.Mesh) -> Outputs:
    """Builds a training pass, and returns all its tensors by label, in the order that they run."""
    results = gradients(features, mesh)
    tensors: Outputs = {}
    for op in needed(mesh.graph.operations, results.values()):
        for x in op.outputs:
            tensors.setdefault(_label(x), x)
    return tensors


def _sources(compiler: Compiler, feed: Batch) -> dict[str, list[str]]:
    """Maps each tensor's label to the labels of its operation's inputs."""
    build = functools.partial(_tensors, compiler.builder.build(Step("gradients")))
    step = step_graph(build, signature_of(feed), compiler.mesh)
    operations = step.graph.operations
    return {_label(x): [*map(_label, op.inputs)] for op in operations for x in op.outputs}


def _probe(
    gradients: Build, labels: list[str] | None, features: Features, mesh: mtf.Mesh
) -> Outputs:
    """Builds a training pass that returns the tensors of `labels`, or all if that is None.

    A feature named `given/LABEL` replaces the tensor LABEL wherever an operation reads it.
    """
    own = {name: x for name, x in features.items() if not name.startswith(_GIVEN)}
    tensors = _tensors(gradients, own, mesh)
    operations = mesh.graph.operations
    model = list(operations)
    given = {
        label: mtf.import_tf_tensor(mesh, tf.cast(features[_GIVEN + label], x.dtype), x.shape)
        for label, x in tensors.items()
        if _GIVEN + label in features
    }
    for op in model:
        rewire(op, [given.get(_label(x), x) for x in op.inputs])
    operations[:] = operations[len(model) :] + model
    return {label: tensors[label] for label in labels or tensors if label in tensors}


def _compiler(optimizer: Optimizer) -> Compiler:
    return cast(Compiler, optimizer.model.programs)


def _run(optimizer: Optimizer, feed: Batch, labels: list[str] | None) -> dict[str, np.ndarray]:
    compiler = _compiler(optimizer)
    build = functools.partial(_probe, compiler.builder.build(Step("gradients")), labels)
    graph = step_graph(build, signature_of(feed), compiler.mesh)
    results = optimizer.model.backend.load(lower(graph, compiler.target))(feed)
    arrays = {label: np.array(x) for label, x in results.items()}
    # Half precision is widened to float32, since it could not be fed back in.
    return {
        n: x if x.dtype.kind in "biu" or x.itemsize > 2 else x.astype(np.float32)
        for n, x in arrays.items()
    }


def _portions(tensors: Mapping[str, np.ndarray], limit: float) -> list[list[str]]:
    """Divides the labels, in order, into lists whose tensors take about `limit` bytes."""
    portions: list[list[str]] = [[]]
    filled = 0
    for label, x in tensors.items():
        if filled > limit:
            portions.append([])
            filled = 0
        portions[-1].append(label)
        filled += x.nbytes
    return portions


def first_divergence(
    split: Optimizer, unsplit: Optimizer, batch: Batch, isolated: bool, tolerance: float
) -> Difference | None:
    """Returns the first tensor that differs by more than `tolerance` between two models.

    With `isolated`, each operation reads the unsplit model's inputs, so that errors do not
    accumulate. Neither model may run its layers as a loop, whose inner tensors cannot be read.
    """
    model = split.model
    (feed,) = model.feeder.feeds(ModeKeys.TRAIN, batch, None, model.seed, split.step, parts=1)
    wanted = _run(unsplit, feed, None)
    sources = _sources(_compiler(unsplit), feed)
    for labels in _portions(wanted, _GATHERED_BYTES / _compiler(split).mesh.size):
        read = {source for label in labels for source in sources[label]} if isolated else ()
        given = {_GIVEN + source: wanted[source] for source in read}
        for label, found in _run(split, feed | given, labels).items():
            # A sum whose terms cancel holds only rounding error, so it is measured against its
            # inputs.
            sizes = [magnitude(wanted[s]) for s in sources[label] if wanted[s].dtype.kind == "f"]
            result = difference(label, found, wanted[label], min(filter(None, sizes), default=0))
            if result.relative > tolerance:
                return result
    return None

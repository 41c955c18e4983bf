"""The plan of one layout: what a training step holds, computes and sends."""

import collections
import dataclasses
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from meshformer.compat import mtf
from meshformer.compiler import Compiler
from meshformer.compiler.optimizers.update import Update
from meshformer.compiler.step_graph import StepGraph
from meshformer.config.groups import BatchConfig, MeshConfig, PrecisionConfig
from meshformer.config.hparams import HParams
from meshformer.config.mesh import LAYERS_DIM, MeshSpec, Partition, parse_layout
from meshformer.config.modes import ModeKeys
from meshformer.config.options import Origin
from meshformer.config.overrides import join_overrides
from meshformer.errors import MeshformerError
from meshformer.io.units import in_bytes
from meshformer.models.base import MtfModel
from meshformer.planning import words
from meshformer.planning.estimator import Estimator
from meshformer.planning.hardware import Hardware
from meshformer.planning.memory import Memory, family
from meshformer.planning.op_costs import LoweredStep
from meshformer.planning.terms import StepTerms, dims_of
from meshformer.planning.traffic import StepTime, step_time
from meshformer.program import Batch, Role, Target, Transfer, VariableSpec

# How many shapes of weights, and of activations, a plan shows.
MAIN_TENSORS = 4


class Choice(NamedTuple):
    """The hparams that change speed and memory only."""

    mesh_shape: str
    layout: str
    storage_layout: str = ""
    num_microbatches: int = 1
    recompute_grads: bool = False
    pipeline_rounds: int = 1

    @classmethod
    def of(cls, hparams: HParams) -> "Choice":
        return cls(*(hparams[MeshConfig][name] for name in cls._fields))

    def applied(self, hparams: HParams) -> HParams:
        return hparams.copy().assign(Origin.DERIVED, **self._asdict())

    def overrides(self) -> dict[str, Any]:
        """The hparams by name, without the pipeline's if there is no pipeline."""
        values = self._asdict()
        if LAYERS_DIM not in dict(parse_layout(self.layout)):
            del values["pipeline_rounds"]
        return values

    def __str__(self) -> str:
        """The choice as `--hparams` takes it."""
        return join_overrides(self.overrides())


@dataclass(frozen=True)
class Collectives:
    """A step's collectives of one kind along the same axes. `bytes` are what one device puts in."""

    kind: str
    axes: tuple[str, ...]
    count: int
    bytes: int
    seconds: float


@dataclass(frozen=True)
class Flops:
    """The FLOPs of matrix products on the whole mesh. Another device does the `repeated` too."""

    total: int
    repeated: int
    recomputed: int


@dataclass(frozen=True)
class Plan:
    """One training step, with all its microbatches. Memory and times are estimates."""

    choice: Choice
    mesh: MeshSpec
    hardware: Hardware
    parameters: int
    memory: Memory
    flops: Flops
    collectives: list[Collectives]
    time: StepTime
    tensors: dict[str, Partition]
    # The size of each dimension. Where tensors differ in it, this is the commonest.
    dimensions: dict[str, int]
    # The tokens of a step, or None for a model that reads no tokens.
    tokens: int | None = None
    is_half: bool = False
    mesh_impl: str = "simd"

    @property
    def seconds(self) -> float:
        return self.time.step

    @property
    def tokens_per_second(self) -> float | None:
        return self.tokens and self.tokens / self.seconds

    @property
    def share_of_peak(self) -> float:
        """Model FLOPs utilisation: repeated and recomputed products do not count."""
        flops, peak = self.flops, self.mesh.size * self.hardware.peak(self.is_half)
        return (flops.total - flops.repeated - flops.recomputed) / self.seconds / peak

    @property
    def missing(self) -> int:
        """The bytes of memory that each device lacks, which is 0 if the plan fits."""
        return max(0, math.ceil(self.memory.peak - self.hardware.memory))

    def shortfall(self) -> str:
        """Sentences that say how much memory is missing, and what takes the most."""
        largest = "; ".join(
            f"{text} ({in_bytes(size)} of {words.KINDS_OF_MEMORY[kind]})"
            for (text, kind), size in self.memory.largest_in_words.items()
        )
        return (
            f"Each device needs an estimated {in_bytes(self.memory.peak)} and has "
            f"{in_bytes(self.hardware.memory)}: {in_bytes(self.missing)} is missing. "
            f"The largest are: {largest}."
        )

    def document(self) -> dict[str, Any]:
        """The plan as `--json` prints it."""
        return {
            "hparams": str(self.choice),
            **self.choice._asdict(),
            "mesh_impl": self.mesh_impl,
            "devices": self.mesh.size,
            "hardware": dataclasses.asdict(self.hardware),
            "parameters": self.parameters,
            "fits": not self.missing,
            "estimated_memory": {
                "peak": self.memory.peak,
                "missing": self.missing,
                "most": self.memory.most,
                "at_peak": self.memory.at_peak,
                "largest": self.memory.largest,
            },
            "flops": dataclasses.asdict(self.flops),
            "collectives": [
                {"kind": c.kind, "axes": c.axes, "count": c.count, "bytes": c.bytes}
                for c in self.collectives
            ],
            "estimated_seconds": {"step": self.seconds, **self.time._asdict()},
            "tokens_per_second": self.tokens_per_second,
            "share_of_peak": self.share_of_peak,
            "tensors": [
                {"name": name, "dims": dict(x.dims), "axes": x.axes, "slice": x.slice_shape}
                for name, x in self.tensors.items()
            ],
        }


def example_row(compiler: Compiler) -> Batch:
    """The model's own example batch, or else a row of tokens such as `train` would give it."""
    hparams = compiler.hparams
    sides = hparams.problem_hparams.vocab_size if hparams.problem_hparams else ()
    tokens = {side: np.ones((1, hparams[BatchConfig].max_length), np.int32) for side in sides}
    return compiler.batch_format(ModeKeys.TRAIN).example_batch() or tokens


def training_step(compiler: Compiler) -> StepGraph:
    if step := compiler.check():
        return step
    problem = (
        f"nothing says what the batches of {compiler.model_class.__name__} look like. "
        "Give it an example_batch method that returns one row."
    )
    if not (row := example_row(compiler)):
        raise MeshformerError(problem)
    try:
        return compiler.training_graph(row)
    except (TypeError, ValueError) as error:
        raise MeshformerError(f"{problem}\nOn rows of tokens it fails: {error}") from error


def step_terms(compiler: Compiler) -> StepTerms:
    return StepTerms(training_step(compiler), compiler.batch_format(ModeKeys.TRAIN).passes)


def parts(mesh: MeshSpec, dims: list[mtf.Dimension]) -> int:
    """Among how many devices work on these dimensions is shared out."""
    return math.prod(mesh.axes[axis] for axis in {mesh.layout.get(d.name) for d in dims} if axis)


def compiler_for(hparams: HParams, model_class: type[MtfModel], hardware: Hardware) -> Compiler:
    """The compiler that a run on `hardware` would use. Under XLA, equal blocks become one loop."""
    has_workers = (
        MeshSpec.parse(hparams[MeshConfig].mesh_shape, "").size > hardware.devices_per_host
    )
    is_xla = hparams[MeshConfig].mesh_impl == "xla" or hardware.platform != "cpu" or has_workers
    mesh_impl = "xla" if is_xla else "simd"
    compiler = Compiler(hparams, model_class, Target(mesh_impl, hardware.platform))
    compiler.builder.most_unrolled = 1
    return compiler


def make_plan(hparams: HParams, model_class: type[MtfModel], hardware: Hardware) -> Plan:
    """Estimates the memory and the time of one training step, without allocating any weight.

    The mesh and the layout are those of `hparams`. The plan has `memory.peak` and `seconds`.
    """
    compiler = compiler_for(hparams, model_class, hardware)
    terms, mesh, target = step_terms(compiler), compiler.mesh, compiler.target
    lowered, passes = LoweredStep(terms, target), compiler.batch_format(ModeKeys.TRAIN).passes
    estimator, transfers = Estimator(terms, lowered.op_costs(), target), lowered.traffic(passes)
    work = estimator.estimate(terms.split)[0]
    half = hparams[PrecisionConfig].activation_dtype != "float32"
    return Plan(
        Choice.of(hparams),
        mesh,
        hardware,
        sum(math.prod(v.shape) for v in _weights(terms.step)),
        estimator.memory(terms.split),
        _flops(lowered, terms),
        _collectives(transfers, mesh, hardware),
        step_time(work, transfers, mesh, hardware, target, half),
        _main_tensors(terms),
        _dimensions(terms),
        hparams[BatchConfig].batch_size * hparams[BatchConfig].max_length
        if hparams.problem_hparams
        else None,
        half,
        target.mesh_impl,
    )


def _flops(lowered: LoweredStep, terms: StepTerms) -> Flops:
    split, mesh, seen = terms.split, terms.split.mesh, set()
    total = repeated = recomputed = 0
    for op, flops in lowered.flops():
        if isinstance(op, Update):
            # Muon shares its products out over the whole mesh.
            own, sharers = flops, mesh.size
        elif op in terms.loops:
            own = flops * split.microbatches * terms.blocks(op) // split.stages
            sharers = parts(mesh, dims_of(op)) * split.stages
        else:
            own, sharers = flops * split.passes, parts(mesh, dims_of(op))
        total += own * mesh.size
        repeated += own * (mesh.size - sharers)
        # An operation that is made again keeps its name.
        recomputed += own * sharers * (op.name in seen)
        seen.add(op.name)
    return Flops(total, repeated, recomputed)


def _collectives(
    transfers: dict[Transfer, int], mesh: MeshSpec, hardware: Hardware
) -> list[Collectives]:
    groups = collections.defaultdict(list)
    for transfer, count in transfers.items():
        groups[transfer.axes, transfer.kind].append((transfer, count))
    return [
        Collectives(
            kind,
            axes,
            sum(count for _, count in group),
            sum(count * transfer.bytes for transfer, count in group),
            sum(count * hardware.transfer_seconds(transfer, mesh) for transfer, count in group),
        )
        for (axes, kind), group in sorted(groups.items())
    ]


def _weights(step: StepGraph) -> list[VariableSpec]:
    return [v for v in step.variables.values() if v.role in (Role.WEIGHT, Role.FROZEN_WEIGHT)]


def _dimensions(terms: StepTerms) -> dict[str, int]:
    outputs = (x for op in terms.step.graph.operations for x in op.outputs)
    counts = collections.Counter(dim for x in outputs for dim in x.shape.dims)
    return {name: size for (name, size), _ in reversed(counts.most_common())}


def _main_tensors(terms: StepTerms) -> dict[str, Partition]:
    """The largest weights and activations, one for each set of dimensions."""
    step = terms.step
    weights = [(v.name, v.partition) for v in _weights(step)]
    weight_dims = {name for _, partition in weights for name, _ in partition.dims}
    activations = [
        (op.name, step.mesh.partition(x.shape.dims))
        for op in terms.operations
        for x in op.outputs
        if x.dtype.is_floating and not weight_dims.issuperset(x.shape.dimension_names)
    ]
    tensors: dict[str, Partition] = {}
    for kind, found in (("weight", weights), ("activation", activations)):
        distinct: dict[frozenset, tuple[str, Partition]] = {}
        for name, partition in found:
            distinct.setdefault(frozenset(partition.dims), (name, partition))
        ranked = sorted(distinct.values(), key=lambda pair: -math.prod(pair[1].shape))
        tensors |= {f"{kind} {family(name)}": x for name, x in ranked[:MAIN_TENSORS]}
    return tensors

"""A model's variables on a mesh, with the programs that run on them."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from meshformer.checkpoint.matching import LoadingInfo
from meshformer.checkpoint.snapshot import check_shapes
from meshformer.config.fine_tuning import is_frozen
from meshformer.config.groups import BatchConfig, MeshConfig, OptimizerConfig, PrecisionConfig
from meshformer.config.hparams import HParams
from meshformer.config.mesh import Partition, Region
from meshformer.config.modes import ModeKeys
from meshformer.errors import MeshformerError
from meshformer.io.lease import extending_leases
from meshformer.io.progress import Activity
from meshformer.io.units import counted
from meshformer.model.feeder import STEPS, Feeder
from meshformer.model.metrics import Totals, best_of
from meshformer.program import (
    Backend,
    Batch,
    CacheShape,
    Executable,
    ModelSpec,
    Program,
    ProgramSource,
    Role,
    Signature,
    Step,
    Variable,
    VariableSpec,
    signature_of,
)
from meshformer.program.feed import as_arrays, make_feed, real_rows
from meshformer.program.program import rows_of
from meshformer.program.token_format import TokenFormat

Loaded = tuple[Program, Executable]


def assign(variables: Mapping[str, Variable], read: Callable[[str, Region], np.ndarray]) -> None:
    """Sets each variable's slices to `read(name, region)`.

    Each device reads only its own slices, and the host holds those of one array at a time.
    """
    sizes = {name: math.prod(x.spec.shape) for name, x in variables.items()}
    with Activity("Loading weights", sum(sizes.values())) as activity:
        for name in sorted(variables, key=lambda name: variables[name].spec.array):
            variables[name].assign(functools.partial(read, name))
            activity.advance(sizes[name])


class Model:
    """A model's variables on a `backend`, with its steps, each compiled and loaded once.

    `programs` is the compiler, the program cache or the stored programs. A model does not count
    training steps: the optimizer does. If `trains` is false, it has no loss and no optimizer state,
    and may hold its weights in 16 bits.
    """

    def __init__(
        self,
        name: str,
        hparams: HParams,
        programs: ProgramSource,
        backend: Backend,
        trains: bool = True,
    ) -> None:
        self.name, self.hparams, self.programs, self.backend = name, hparams, programs, backend
        self.seed, self.shapes, self.cluster = backend.seed, programs.shapes, backend.cluster
        self.trains, self.feeder = trains, Feeder(hparams, programs, trains)
        self.loading_info: LoadingInfo | None = None
        # Whether evaluation and prediction read the weights' moving averages instead of the
        # weights.
        self.uses_averages = False
        self.loaded: dict[tuple[Step, Signature, bool], Loaded] = {}
        self._changing_steps = 0
        self._declared: ModelSpec | None = None
        self._averages: dict[str, VariableSpec] = {}

    @property
    def transformer(self) -> TokenFormat | None:
        """The model's `TokenFormat`, or None if the model is not a transformer."""
        found = self.feeder.formats[ModeKeys.PREDICT]
        return found if isinstance(found, TokenFormat) else None

    @property
    def revision(self) -> tuple[int, int, bool]:
        """A value that changes whenever the model's outputs may have, so a KV cache is stale."""
        assigned = sum(x.assignments for x in self.variables().values())
        return self._changing_steps, assigned, self.uses_averages

    def _require_training(self) -> None:
        if not self.trains:
            raise MeshformerError("this model was opened only to predict. Call prepare_to_train.")

    # Variables.

    def _declare(self) -> None:
        """Declares the model's variables to the back end, with the roles they have in training."""
        if not (spec := self.feeder.model):
            raise MeshformerError(
                "this model has no weights until it has seen a batch: call build."
            )
        if spec is not self._declared:
            self.backend.declare(spec.variables)
            self._declared = spec
            self._averages = {
                x.owner: x for x in spec.variables.values() if x.owner and x.role == Role.AVERAGE
            }

    def variables(self, *roles: Role) -> dict[str, Variable]:
        """Returns the variables with one of `roles`, or by default all that a checkpoint holds."""
        wanted = roles or set(Role) - {Role.SCRATCH}
        self._declare()
        return {name: x for name, x in self.backend.variables.items() if x.spec.role in wanted}

    def weights(self) -> dict[str, Variable]:
        """Returns the trainable weights, and those that the hparams have frozen."""
        return {
            name: x
            for name, x in self.variables(Role.WEIGHT, Role.FROZEN_WEIGHT).items()
            if x.spec.role == Role.WEIGHT or is_frozen(self.hparams, name)
        }

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: weight.spec.shape for name, weight in self.weights().items()}

    def _averages_in_use(self) -> Mapping[str, VariableSpec]:
        """Maps each weight's name to its moving average, if the model uses the averages."""
        return self._averages if self.uses_averages else {}

    def get_weights(self, averaged: bool = False) -> dict[str, np.ndarray]:
        names, averages = self.weights(), self._averages_in_use() if averaged else {}
        whole = {n: self.backend.whole(averages[n].name if n in averages else n) for n in names}
        return whole if self.trains else {n: x.astype(np.float32) for n, x in whole.items()}

    def set_weights(self, weights: Mapping[str, Any], sets_reference: bool) -> None:
        """Sets all weights from whole arrays. If any array does not fit, no weight is changed.

        With `sets_reference`, the reference model's copies get the same values.
        """
        self._require_training()
        arrays = {name: np.asarray(value, np.float32) for name, value in weights.items()}
        shapes = {name: array.shape for name, array in arrays.items()}
        check_shapes(shapes, self.weight_shapes(), "the given dict")
        assign(self.weights(), lambda name, region: arrays[name][region])
        if sets_reference:
            # A teacher's weights have the same role, but no `owner` to copy from.
            copies = {n: x for n, x in self.variables(Role.REFERENCE).items() if x.spec.owner}
            self.start_reference(copies, lambda x, region: arrays[x][region])

    def start_reference(
        self, variables: Mapping[str, Variable], read: Callable[[str, Region], np.ndarray]
    ) -> None:
        """Sets each variable of the reference model to `read(name of its weight, region)`."""
        assign(variables, lambda name, region: read(str(variables[name].spec.owner), region))

    def reset_states(self) -> None:
        if self.feeder.is_stateful:
            for variable in self.variables(Role.RECURRENT_STATE).values():
                variable.reset()

    # Programs.

    def load(
        self, step: Step, signature: Signature, batch: Mapping[str, Any] | None = None
    ) -> Loaded:
        """Returns a step's program and executable, and compiles them on the first call.

        `batch` serves only to name the features in an error message.
        """
        self._declare()
        if step.trains or step.kind == "evaluate":
            self._require_training()
        if step.kind in ("train", "accumulate", "evaluate", "predict"):
            self._changing_steps += 1
        averages = {} if step.trains else self._averages_in_use()
        if (key := (step, signature, bool(averages))) not in self.loaded:
            if step.kind == "train" and self.weights() and not self.variables(Role.WEIGHT):
                raise MeshformerError("frozen_weights leaves no weight to train. Remove a pattern.")
            with (
                Activity(f"Compiling the {step.kind} step"),
                extending_leases(),
                self.feeder.naming_features(batch) if batch else contextlib.nullcontext(),
            ):
                program = self.programs.program(step, signature)
                specs = (averages.get(name, spec) for name, spec in program.variables.items())
                program = dataclasses.replace(program, variables={x.name: x for x in specs})
                rows = None if step.cache else self._partition_of_rows(rows_of(signature))
                self.loaded[key] = program, self.backend.load(program, rows)
        return self.loaded[key]

    def run(
        self, step: Step, feed: Batch, batch: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        return self.load(step, signature_of(feed), batch)[1](feed)

    def compile(self, mode: ModeKeys, batch: Mapping[str, Any], rows: int | None = None) -> None:
        """Compiles the steps for batches like this one, so that errors show before any runs."""
        for step, signature in self.feeder.steps(mode, batch, rows):
            self.load(step, signature, batch)

    def free(self, cache: CacheShape) -> None:
        """Frees a KV cache, and unloads the steps that work on it."""
        for key in [key for key in self.loaded if key[0].cache == cache]:
            variables = self.loaded.pop(key)[0].variables.values()
            self.backend.forget(spec.name for spec in variables if spec.role == Role.SCRATCH)

    def _partition_of_rows(self, count: int) -> Partition:
        dims = self.feeder.formats[ModeKeys.TRAIN].batch_axes(count)
        return self.shapes.mesh_for(count).partition(dims)

    def local_rows(self) -> list[int]:
        """Returns the indexes of the rows of a full batch that this process's devices read."""
        batch_size = self.hparams[BatchConfig].batch_size
        size = batch_size // self.feeder.formats[ModeKeys.TRAIN].passes
        own = self._partition_of_rows(size).indices(self.backend.devices)
        return [start + row for start in range(0, batch_size, size) for row in own]

    # Steps that change no weight.

    def totals(self) -> Totals:
        """Returns an empty `Totals` for this model's metrics."""
        return Totals(self.transformer.task if self.transformer else None)

    def best_of(self, metric: str) -> str:
        """Returns whether a metric is best at its "max" or "min", by its task or else its name."""
        known = self.transformer.task.metrics if self.transformer else {}
        return known.get(metric.removeprefix("val_")) or best_of(metric)

    def _run_in_parts(
        self, mode: ModeKeys, batch: Mapping[str, Any], rows: int | None
    ) -> list[tuple[dict[str, Any], int]]:
        """Runs a batch, and returns each microbatch's outputs and its number of real rows.

        Using microbatches here too means that no step needs more memory than a training step.
        """
        feeds = self.feeder.feeds(mode, batch, rows, self.seed)
        return [(self.run(STEPS[mode], x, batch), real) for x in feeds if (real := real_rows(x))]

    def test_step(self, batch: Mapping[str, Any], rows: int | None = None) -> Totals:
        totals = self.totals()
        for outputs, real in self._run_in_parts(ModeKeys.EVAL, batch, rows):
            totals.add(outputs, real)
        return totals

    def predict_step(self, batch: Mapping[str, Any], rows: int | None = None) -> np.ndarray:
        parts = self._run_in_parts(ModeKeys.PREDICT, batch, rows)
        outputs = np.concatenate([np.asarray(part["outputs"])[:real] for part, real in parts])
        return self.feeder.formats[ModeKeys.PREDICT].finish_predictions(outputs, as_arrays(batch))

    def run_prepared(self, kind: str, batch: Batch, rows: int) -> dict[str, np.ndarray]:
        """Runs the step `kind` on a checked batch, padded to `rows`, and drops the padding."""
        feed = make_feed(batch, rows, self.seed)
        batch_dims = len(self.feeder.formats[ModeKeys.PREDICT].batch_axes(rows))
        outputs = {name: np.asarray(x) for name, x in self.run(Step(kind), feed, batch).items()}
        real = real_rows(feed)
        return {name: x.reshape(rows, *x.shape[batch_dims:])[:real] for name, x in outputs.items()}

    def count_params(self) -> int:
        return sum(map(math.prod, self.weight_shapes().values()))

    def summary(self) -> str:
        backend, mesh, size = self.backend, self.shapes.mesh, self.count_params()
        axes = " x ".join(f"{axis}:{size}" for axis, size in mesh.axes.items()) or "one device"
        count, workers = len(backend.devices), self.cluster.size
        devices = counted(count, backend.device_kind, f"{backend.device_kind}s")
        devices += f" in each of {workers} workers" if workers > 1 else ""
        present = self.feeder.model.dimensions if self.feeder.model else ()
        splits = [f"{dim} over {axis}" for dim, axis in mesh.layout.items() if dim in present]
        splits += [f"stored {dim} over {axis}" for dim, axis in mesh.storage.items()]
        trained = sum(math.prod(x.spec.shape) for x in self.variables(Role.WEIGHT).values())
        of_which = f" of which {counted(trained, 'trains', 'train')}" if trained < size else ""
        dtype = self.hparams[PrecisionConfig].activation_dtype
        optimizer = f", {self.hparams[OptimizerConfig].optimizer}" if self.trains else ""
        exact = ", exact" if self.hparams[MeshConfig].exact else ""
        lines = {
            "model": f"{self.name}, {counted(size, 'parameter')}{of_which}, {dtype}{optimizer}",
            "mesh": f"{axes} ({backend.target.mesh_impl}{exact}) on {devices}",
            "split": ", ".join(splits) or "nothing",
        }
        return "\n".join(f"{name:6} {text}" for name, text in lines.items())

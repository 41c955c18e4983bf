"""Runs each program as one XLA executable over the whole mesh."""

import contextlib
import functools
import importlib
import logging
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np

from meshformer import process
from meshformer.backends.xla import internals
from meshformer.backends.xla.attention.choice import Chooser, KernelChoice
from meshformer.backends.xla.collectives import uses_gloo, widen_sockets
from meshformer.backends.xla.compiling import feature_types, last_arguments, lower, memory_of
from meshformer.backends.xla.cpu import library
from meshformer.backends.xla.devices import find_mesh
from meshformer.backends.xla.linking import attention_blocks, collective_axes
from meshformer.backends.xla.options import compiled
from meshformer.backends.xla.runtime import jax
from meshformer.backends.xla.self_check import wrong_collectives
from meshformer.backends.xla.variables import Array, XlaVariable, capture
from meshformer.checkpoint.writer import Slice
from meshformer.config.mesh import Partition, join_pairs
from meshformer.errors import RunError
from meshformer.io.lease import extending_leases
from meshformer.io.units import in_bytes
from meshformer.program import Backend, Cluster, Executable, Program, Target, VariableSpec
from meshformer.program.attention import SEGMENT_FEATURES, count_segments
from meshformer.program.memory import require_memory

log = logging.getLogger(__name__)


class _Output:
    """A step's result, which may not be computed yet. Reading it raises any error of the step."""

    def __init__(self, array: jax.Array, backend: "XlaBackend") -> None:
        self.array, self._backend = array, backend
        array.addressable_data(0).copy_to_host_async()

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        with self._backend.naming_failures(), self._backend.cluster.waiting():
            value = np.asarray(self.array.addressable_data(0), dtype)
        return value.copy() if copy else value

    def __float__(self) -> float:
        return float(np.asarray(self))


def _as_argument(x: np.ndarray | _Output, kind: jax.ShapeDtypeStruct) -> np.ndarray | jax.Array:
    """Converts one value of a feed to the argument that the executable expects."""
    if isinstance(x, _Output):
        return x.array
    if not any(kind.sharding.spec):
        return x.reshape(kind.shape)
    return jax.make_array_from_callback(
        kind.shape, kind.sharding, x.reshape(kind.shape).__getitem__
    )


class XlaBackend(Backend):
    def __init__(self, axes: dict[str, int], seed: int, deterministic: bool) -> None:
        super().__init__(seed)
        self._mesh, self._workers = find_mesh(axes)
        self.cluster = self._workers or Cluster()
        self._local = {
            number: device
            for number, device in enumerate(self._mesh.devices.flat)
            if device.process_index == jax.process_index()
        }
        self.devices, first = list(self._local), self._mesh.devices.flat[0]
        self.device_kind = f"{first.device_kind.removeprefix('cpu') or 'CPU'} device"
        self.target = Target("xla", first.platform)
        self._deterministic = deterministic
        self._choose = Chooser(first.platform, self._local[self.devices[0]], deterministic)
        self._arrays: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()
        # The most memory that any step needs on a device, apart from its arguments.
        self._working_bytes = 0
        if self._workers or first.platform != "cpu":
            self.cluster.require_agreement({"mesh_shape": join_pairs(axes.items())})
            self.check_collectives()

    def _variable(self, spec: VariableSpec) -> XlaVariable:
        array = self._arrays.get(spec.array) or Array(spec, self._mesh, self._local)
        self._arrays[spec.array] = array
        return XlaVariable(spec, array, self.devices, self.seed)

    def expect_decoding(self) -> None:
        if self.target.platform == "cpu":
            library.start_building()

    def has_cpu_kernels(self) -> bool:
        return self.target.platform == "cpu" and self._all_have_kernels

    @functools.cached_property
    def _all_have_kernels(self) -> bool:
        """Whether every worker has the CPU kernels. They change a step's shapes, so all must."""
        return all(self.cluster.exchange(library.load()))

    def squaring(self, matrix: np.ndarray) -> Callable[[], object]:
        x = jax.device_put(matrix, self._local[self.devices[0]])
        return lambda: (x @ x).block_until_ready()

    def _executable(self, program: Program, rows: Partition | None) -> Executable:
        rows = rows if self._workers else None
        blocks, kinds = attention_blocks(program.code), feature_types(program, self._mesh, rows)
        counts_segments = any(x.kernel == "cudnn" and x.segments and x.counted for x in blocks)

        @functools.cache
        def linked(*choices: KernelChoice | None) -> jax.stages.Compiled:
            kernels, mesh = dict(zip(blocks, choices, strict=True)), self._mesh
            # A batch with more segments than any before it compiles here, in the middle of a run.
            with extending_leases(), self.naming_failures():
                lowered = lower(program, mesh, kernels, rows)
                platform, kind = self.target.platform, mesh.devices.flat[0].device_kind
                step = compiled(
                    lowered, platform, self._deterministic, mesh.size, kind, program.exact
                )
            needed = memory_of(step)
            self._working_bytes = max(self._working_bytes, needed["peak"] - needed["arguments"])
            self._check_memory(needed["peak"])
            return step

        @functools.cache
        def for_segments(count: int | None) -> jax.stages.Compiled:
            return linked(*(self._choose(block, count) for block in blocks))

        if not counts_segments:
            for_segments(None)
        for axes in collective_axes(program.code) if uses_gloo() else ():
            with self._running(is_new=True):
                widen_sockets(self._mesh, axes)
        with self.naming_failures():
            # Variables are created in the order of their arrays, so that the host holds only one
            # array at a time.
            for name in sorted(program.variables, key=lambda name: program.variables[name].array):
                self.variables[name].create()
        updated, read = (
            [self._arrays[name] for name in names] for names in (program.updated, program.read)
        )
        has_run: set[jax.stages.Compiled] = set()

        def run(feed: Mapping[str, Any]) -> dict[str, _Output]:
            step = for_segments(self._count_segments(feed, rows) if counts_segments else None)
            # The step donates its arrays, so an interrupt before the new ones are stored would lose
            # the variables.
            with process.holding_interrupts(), self._running(step not in has_run) as wait:
                features = list(
                    map(_as_argument, (feed[name] for name, *_ in program.signature), kinds)
                )
                arrays = [x.value for x in updated], [x.value for x in read]
                outputs, values = step(features, *arrays, *last_arguments(program))
                for array, value in zip(updated, values, strict=True):
                    array.value = value
                if wait:
                    jax.block_until_ready((outputs, values))
            has_run.add(step)
            return {
                name: _Output(x, self) for name, x in zip(program.outputs, outputs, strict=True)
            }

        return run

    def _count_segments(self, feed: Mapping[str, Any], rows: Partition | None) -> int | None:
        """The most segments in any worker's rows, so that all workers choose the same kernels."""
        own = rows.indices(self.devices) if rows else slice(None)
        batch = {name: x[own] for name, x in feed.items() if name.endswith(SEGMENT_FEATURES)}
        counts = self.cluster.gather(count_segments(batch) or 0)
        return int(counts.max()) if counts.all() else None

    def _check_memory(self, needed: int) -> None:
        """On a CPU, refuses or warns of a step that needs more memory than a device has.

        An accelerator reports that itself, but on a CPU the operating system would kill the
        process.
        """
        if self.target.platform != "cpu":
            return
        require_memory(needed, self.memory, "a step", "Lower batch_size, max_length or d_model")
        if needed > self.memory:
            log.warning(
                f"this run may not fit in memory. Each device needs {in_bytes(needed)}, and has "
                f"{in_bytes(self.memory)}. `meshformer plan --devices=N` looks for a way to fit it."
            )

    @contextlib.contextmanager
    def _running(self, is_new: bool) -> Iterator[bool]:
        """A context for running an executable, which hides what Gloo prints on the first run.

        It yields whether output is being hidden. If so, the caller must wait for the results inside
        it.
        """
        prints_greeting = is_new and uses_gloo()
        quiet = process.discarding_output() if prints_greeting else contextlib.nullcontext()
        with self.naming_failures(), self.cluster.waiting(), jax.enable_x64(True), quiet:
            yield prints_greeting

    @contextlib.contextmanager
    def naming_failures(self) -> Iterator[None]:
        """Turns XLA's errors into a `MemoryError`, or into one that names a lost worker."""
        with self._workers.naming_lost_workers() if self._workers else contextlib.nullcontext():
            try:
                yield
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if "RESOURCE_EXHAUSTED" in str(error):
                    raise MemoryError(str(error).partition("\n")[0]) from error
                raise

    def check_collectives(self) -> None:
        """Stops all workers unless every collective gives its known answer on every device."""
        with self._running(is_new=True):
            faults = list(wrong_collectives(self._mesh))
        for fault in filter(None, self.cluster.exchange(faults[:1])):
            self.cluster.leave()
            raise RunError(
                f"{fault[0]}, so no step could be trusted. Check the drivers and the links between "
                "the devices."
            )

    def has_finished(self, outputs: Mapping[str, Any]) -> bool:
        return next(iter(outputs.values())).array.is_ready()

    def _spare_bytes(self, device: jax.Device) -> float:
        """Half of the memory that steps leave unused, since free memory may be fragmented."""
        if not (memory := device.memory_stats()) or "bytes_limit" not in memory:
            return math.inf if device.platform == "cpu" else 0
        return (memory["bytes_limit"] - memory["bytes_in_use"] - self._working_bytes) / 2

    def capture(self, names: Iterable[str]) -> Callable[[], Iterable[Slice]]:
        variables = [cast(XlaVariable, self.variables[name]) for name in names]
        with self.naming_failures():
            for variable in variables:
                variable.create()
            spare = {number: self._spare_bytes(device) for number, device in self._local.items()}
            return capture(variables, spare)

    def whole(self, name: str) -> np.ndarray:
        if not self._workers:
            return super().whole(name)
        gather = importlib.import_module("jax.experimental.multihost_utils").process_allgather
        variable = cast(XlaVariable, self.variables[name])
        with self._running(is_new=True):
            stages = gather(variable.as_own_array(self._mesh, self._local), tiled=True)
        return np.array(stages[variable.spec.partition.stage or 0])

    def profile(self, folder: Path) -> contextlib.AbstractContextManager[Any]:
        return internals.profiling(str(folder))

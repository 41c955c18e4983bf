"""Runs each program as one XLA executable over the whole mesh."""

import contextlib
import importlib
import logging
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meshformer import process
from meshformer.backends.cluster_spec import cluster_spec
from meshformer.backends.xla import internals
from meshformer.backends.xla.compiling import lower, memory_of
from meshformer.backends.xla.devices import find_mesh
from meshformer.backends.xla.runtime import jax
from meshformer.backends.xla.variables import Array, XlaVariable
from meshformer.config.units import in_bytes
from meshformer.program import Backend, Cluster, Executable, Program, Target, VariableSpec

log = logging.getLogger(__name__)


class _Output:
    """A result that may still be on its way. A step's failure shows when it is read."""

    def __init__(self, array: Any, backend: "XlaBackend") -> None:
        self._array, self._backend = array, backend

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        with self._backend.naming_failures():
            value = np.asarray(self._array.addressable_data(0), dtype)
        return value.copy() if copy else value

    def __float__(self) -> float:
        return float(np.asarray(self))


class XlaBackend(Backend):
    variables: dict[str, Any]

    def __init__(self, axes: dict[str, int], seed: int) -> None:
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
        self.target = Target("xla", first.platform, bool(self._workers))
        self._arrays: weakref.WeakValueDictionary[str, Array] = weakref.WeakValueDictionary()

    def _variable(self, spec: VariableSpec) -> XlaVariable:
        array = self._arrays.get(spec.array) or Array(spec, self._mesh, self._local)
        self._arrays[spec.array] = array
        return XlaVariable(spec, array, self.devices, self.seed)

    def _executable(self, program: Program) -> Executable:
        with self.naming_failures():
            compiled = lower(program, self._mesh).compile()
            self._warn_if_too_large(compiled)
            # Array by array, so that the host holds only one at a time.
            for name in sorted(program.variables, key=lambda name: program.variables[name].array):
                self.variables[name].create()
        updated, read = (
            [self._arrays[name] for name in names] for names in (program.updated, program.read)
        )
        is_new = True

        def run(feed: Mapping[str, np.ndarray]) -> dict[str, _Output]:
            nonlocal is_new
            features = [feed[feature] for feature, _, _ in program.signature]
            # Until the new arrays are in their place, the variables have no value.
            with process.holding_interrupts(), self._running(is_new) as wait:
                outputs, values = compiled(
                    features, [x.value for x in updated], [x.value for x in read]
                )
                for array, value in zip(updated, values, strict=True):
                    array.value = value
                if wait:
                    jax.block_until_ready((outputs, values))
            is_new = False
            return {
                name: _Output(x, self) for name, x in zip(program.outputs, outputs, strict=True)
            }

        return run

    def _warn_if_too_large(self, compiled: Any) -> None:
        """An accelerator says so itself, but on a CPU the system would kill the process."""
        if self.target.platform != "cpu":
            return
        sharers = len(self.devices) * cluster_spec().local_size
        if (needed := memory_of(compiled)["peak"] * sharers) > (memory := process.machine_memory()):
            log.warning(
                f"this run may not fit in memory. A step needs {in_bytes(needed)}, and the machine "
                f"has {in_bytes(memory)}. `meshformer plan --devices=N` looks for a way to fit it."
            )

    @contextlib.contextmanager
    def _running(self, is_new: bool) -> Iterator[bool]:
        """Says whether to wait inside: Gloo greets on standard output when workers first meet."""
        greets = is_new and bool(self._workers) and self.target.platform == "cpu"
        quiet = process.discarding_output() if greets else contextlib.nullcontext()
        with self.naming_failures(), internals.with_64_bits(), quiet:
            yield greets

    @contextlib.contextmanager
    def naming_failures(self) -> Iterator[None]:
        with self._workers.naming_lost_workers() if self._workers else contextlib.nullcontext():
            try:
                yield
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if "RESOURCE_EXHAUSTED" in str(error):
                    raise MemoryError(str(error).partition("\n")[0]) from error
                raise

    def whole(self, name: str) -> np.ndarray:
        if not self._workers:
            return self._local_parts(name)
        gather = importlib.import_module("jax.experimental.multihost_utils").process_allgather
        with self._running(is_new=True):
            return np.array(gather(self.variables[name].alone(self._mesh, self._local), tiled=True))

    def profile(self, folder: Path) -> contextlib.AbstractContextManager[Any]:
        return jax.profiler.trace(folder)

"""Calls a program on each device of a SIMD mesh, or once for a placement mesh."""

import concurrent.futures
import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meshformer import compat
from meshformer.backends.tensorflow.cluster import join
from meshformer.backends.tensorflow.devices import find_devices
from meshformer.backends.tensorflow.variables import Shards, TensorFlowVariable
from meshformer.compat import Function, tf
from meshformer.compiler.meshes.simd import PROCESS_KEYS, grouping
from meshformer.compiler.probes import Probe, collectives, lower_probe, member_order
from meshformer.config.mesh import MeshSpec, Partition
from meshformer.program import Backend, Cluster, Executable, Program, Target, VariableSpec
from meshformer.program.program import by_array


class TensorFlowBackend(Backend):
    def __init__(
        self, axes: dict[str, int], mesh_impl: str, seed: int, deterministic: bool
    ) -> None:
        super().__init__(seed)
        self._names, on_gpu = find_devices(axes, mesh_impl)
        if on_gpu and deterministic:
            tf.config.experimental.enable_op_determinism()
        self._workers = join()
        self.cluster, self.devices = self._workers or Cluster(), list(self._names)
        self.device_kind = "GPU" if on_gpu else "logical CPU device"
        placed = tuple(self._names.values()) if mesh_impl == "placement" else ()
        self.target = Target(mesh_impl, "gpu" if on_gpu else "cpu", bool(self._workers), placed)
        # Under SIMD each device runs the program on a thread of its own.
        self._callers = [0] if placed else self.devices
        self._threads = concurrent.futures.ThreadPoolExecutor(len(self._callers), "meshformer")
        self._arrays: weakref.WeakValueDictionary[str, Shards] = weakref.WeakValueDictionary()

    def _variable(self, spec: VariableSpec) -> TensorFlowVariable:
        shards = self._arrays.setdefault(spec.array, Shards())
        return TensorFlowVariable(spec, shards, self._names, self.seed)

    def _clusters_ops(self, program: Program) -> bool:
        """Whether to turn on XLA auto-clustering. On a CPU, oneDNN's products are faster. On a
        larger mesh, TensorFlow makes clusters that span two devices, and fails."""
        is_alone = len(self.devices) * self.cluster.size == 1
        return self.target.platform == "gpu" and is_alone and not program.preserve_order

    def _executable(self, program: Program, rows: Partition | None) -> Executable:
        options = compat.call_options(self._clusters_ops(program))
        for name in program.variables:
            self.variables[name].create()
        handles = {
            caller: [
                self._arrays[name][device].handle
                for name in by_array(program.variables.values())
                for device in (self.devices if self.target.device_names else [caller])
            ]
            for caller in self._callers
        }

        def run(feed: Mapping[str, Any]) -> dict[str, tf.Tensor]:
            arrays = [np.asarray(feed[feature]) for feature, _, _ in program.signature]
            results = self._call(program.code, options, arrays, handles)[0]
            return dict(zip(program.outputs, results, strict=False))

        return run

    def squaring(self, matrix: np.ndarray) -> Callable[[], object]:
        def run() -> tf.Tensor:
            with compat.eagerly(), tf.device(self._names[self.devices[0]]):
                return tf.matmul(x, x)

        with compat.eagerly():
            x = tf.constant(matrix)
        return run

    def _call(
        self,
        function: Function,
        options: compat.CallOptions,
        arrays: list[np.ndarray],
        handles: Mapping[int, list],
    ) -> list[list[tf.Tensor]]:
        """Each caller's results."""

        def call(device: int) -> list[tf.Tensor]:
            with compat.eagerly(), compat.calling_with(options), tf.device(self._names[device]):
                arguments = [tf.constant(x) for x in (np.int32(device), *arrays)]
                return compat.call_unchecked(function, arguments + handles.get(device, []))

        with self._naming_failures():
            if len(self._callers) == 1:
                return [call(self._callers[0])]
            return _results([self._threads.submit(call, device) for device in self._callers])

    def _run_probe(self, probe: Probe, mesh: MeshSpec, axis: str) -> dict[int, list[np.ndarray]]:
        function = lower_probe(probe, mesh, self.target, axis)
        callers = self._call(function, compat.call_options(False), [], {})
        results = [x.numpy() for own in callers for x in own]
        each = len(results) // len(self.devices)
        return {d: results[each * n : each * (n + 1)] for n, d in enumerate(self.devices)}

    def probe(self, mesh: MeshSpec, axis: str) -> dict[int, list[np.ndarray]]:
        """It first learns the order of each group's members, which later programs rely on."""
        key = grouping(mesh, self.target, list(mesh.axes).index(axis))
        if self.target.mesh_impl == "simd" and key not in PROCESS_KEYS.orders:
            orders = self._run_probe(member_order, mesh, axis).items()
            PROCESS_KEYS.orders[key] = {d: x.astype(int).tolist() for d, (x,) in orders}
        return self._run_probe(collectives, mesh, axis)

    @contextlib.contextmanager
    def _naming_failures(self) -> Iterator[None]:
        with self._workers.naming_lost_workers() if self._workers else contextlib.nullcontext():
            try:
                yield
            except tf.errors.ResourceExhaustedError as error:
                raise MemoryError(error.message.partition("\n")[0]) from error

    def whole(self, name: str) -> np.ndarray:
        parts = self._local_parts(name)
        return self._workers.sum(parts) if self._workers else parts

    def profile(self, folder: Path) -> contextlib.AbstractContextManager[Any]:
        return tf.profiler.experimental.Profile(str(folder))


def _results(calls: list[concurrent.futures.Future[list[tf.Tensor]]]) -> list[list[tf.Tensor]]:
    try:
        done, waiting = concurrent.futures.wait(calls, return_when="FIRST_EXCEPTION")
    except KeyboardInterrupt:
        # The step runs to its end, so that all devices keep the same weights.
        concurrent.futures.wait(calls)
        raise
    for error in filter(None, (call.exception() for call in done)):
        if concurrent.futures.wait(waiting, timeout=5).not_done:
            # The others wait for the failed device in a collective. This frees them, at a
            # price: no later collective in this process will run.
            compat.eager_context().abort_collective_ops(tf.errors.ABORTED, str(error))
        raise error
    return [call.result() for call in calls]

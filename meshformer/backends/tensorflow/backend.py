"""Calls a program on each device of a SIMD mesh, or once for a placement mesh."""

import concurrent.futures
import contextlib
import math
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meshformer import compat
from meshformer.backends.tensorflow.devices import find_devices
from meshformer.backends.tensorflow.variables import Shards, TensorFlowVariable
from meshformer.compat import Function, tf
from meshformer.config.mesh import Partition
from meshformer.program import Backend, Cluster, Executable, Program, Target, VariableSpec
from meshformer.program.program import by_array


class TensorFlowBackend(Backend):
    device_kind = "logical CPU device"

    def __init__(self, axes: dict[str, int], mesh_impl: str, seed: int) -> None:
        super().__init__(seed)
        self._names = find_devices(math.prod(axes.values()), mesh_impl)
        self.cluster, self.devices = Cluster(), list(range(len(self._names)))
        placed = tuple(self._names) if mesh_impl == "placement" else ()
        self.target = Target(mesh_impl, "cpu", placed)
        # Under SIMD each device runs the program on a thread of its own.
        self._callers = [0] if placed else self.devices
        self._threads = concurrent.futures.ThreadPoolExecutor(len(self._callers), "meshformer")
        self._arrays: weakref.WeakValueDictionary[str, Shards] = weakref.WeakValueDictionary()

    def _variable(self, spec: VariableSpec) -> TensorFlowVariable:
        shards = self._arrays.setdefault(spec.array, Shards())
        return TensorFlowVariable(spec, shards, self._names, self.seed)

    def _executable(self, program: Program, rows: Partition | None) -> Executable:
        options = compat.call_options()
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
            results = self._call(program.code, options, arrays, handles)
            return dict(zip(program.outputs, results, strict=False))

        return run

    def squaring(self, matrix: np.ndarray) -> Callable[[], object]:
        def run() -> tf.Tensor:
            with compat.eagerly(), tf.device(self._names[0]):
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
    ) -> list[tf.Tensor]:
        """Runs the function once for each calling device, and returns the first one's results."""

        def call(device: int) -> list[tf.Tensor]:
            with compat.eagerly(), compat.calling_with(options), tf.device(self._names[device]):
                arguments = [tf.constant(x) for x in (np.int32(device), *arrays)]
                return compat.call_unchecked(function, arguments + handles[device])

        try:
            if len(self._callers) == 1:
                return call(0)
            return _results([self._threads.submit(call, device) for device in self._callers])[0]
        except tf.errors.ResourceExhaustedError as error:
            raise MemoryError(error.message.partition("\n")[0]) from error

    def profile(self, folder: Path) -> contextlib.AbstractContextManager[Any]:
        return tf.profiler.experimental.Profile(str(folder))


def _results(calls: list[concurrent.futures.Future[list[tf.Tensor]]]) -> list[list[tf.Tensor]]:
    """Waits for all devices' calls, and returns their results or raises the first error."""
    try:
        done, waiting = concurrent.futures.wait(calls, return_when="FIRST_EXCEPTION")
    except KeyboardInterrupt:
        # The step runs to its end, so that all devices keep the same weights.
        concurrent.futures.wait(calls)
        raise
    for error in filter(None, (call.exception() for call in done)):
        if concurrent.futures.wait(waiting, timeout=5).not_done:
            # The other devices are waiting for the failed one in a collective. Aborting frees them,
            # but no later collective in this process will run.
            compat.eager_context().abort_collective_ops(tf.errors.ABORTED, str(error))
        raise error
    return [call.result() for call in calls]

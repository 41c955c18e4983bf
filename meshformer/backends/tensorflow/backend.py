"""Calls a program on each device of a SIMD mesh, or once for a placement mesh."""

import concurrent.futures
import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from meshformer import compat
from meshformer.backends.tensorflow.cluster import join
from meshformer.backends.tensorflow.devices import find_devices
from meshformer.backends.tensorflow.variables import TensorFlowVariable
from meshformer.compat import tf
from meshformer.config.mesh import Partition
from meshformer.program import Backend, Cluster, Executable, Program, Target, VariableSpec


class TensorFlowBackend(Backend):
    variables: dict[str, Any]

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

    def _variable(self, spec: VariableSpec) -> TensorFlowVariable:
        return TensorFlowVariable(spec, self._names, self.seed)

    def _clusters_ops(self, program: Program) -> bool:
        """Whether XLA takes the stretches that it can. On a CPU, oneDNN's products are faster. On
        a larger mesh, TensorFlow gives it stretches that span two devices, and fails."""
        is_alone = len(self.devices) * self.cluster.size == 1
        return self.target.platform == "gpu" and is_alone and not program.preserve_order

    def _executable(self, program: Program, rows: Partition | None) -> Executable:
        options = compat.call_options(self._clusters_ops(program))
        handles = {
            caller: [
                self.variables[name].handle(device)
                for name in program.variables
                for device in (self.devices if self.target.device_names else [caller])
            ]
            for caller in self._callers
        }

        def run(feed: Mapping[str, Any]) -> dict[str, tf.Tensor]:
            arrays = [np.asarray(feed[feature]) for feature, _, _ in program.signature]

            def call(device: int) -> list[tf.Tensor]:
                with compat.eagerly(), compat.calling_with(options), tf.device(self._names[device]):
                    arguments = [tf.constant(x) for x in (np.int32(device), *arrays)]
                    return compat.call_unchecked(program.code, arguments + handles[device])

            with self._naming_failures():
                if len(self._callers) == 1:
                    results = call(self._callers[0])
                else:
                    results = _first_result([self._threads.submit(call, d) for d in self._callers])
            return dict(zip(program.outputs, results, strict=False))

        return run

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


def _first_result(calls: list[concurrent.futures.Future[list[tf.Tensor]]]) -> list[tf.Tensor]:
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
    return calls[0].result()

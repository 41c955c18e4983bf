"""A variable as one `tf.Variable` on each of this process's devices."""

import numpy as np

from meshformer.compat import eagerly, tf
from meshformer.program import Variable, VariableSpec


class TensorFlowVariable(Variable):
    def __init__(self, spec: VariableSpec, device_names: dict[int, str], seed: int) -> None:
        super().__init__(spec, list(device_names), seed)
        self._names = device_names
        self._slices: dict[int, tf.Variable] = {}

    def _write(self, device: int, value: np.ndarray) -> None:
        with eagerly(), tf.device(self._names[device]):
            if device in self._slices:
                self._slices[device].assign(value)
            else:
                self._slices[device] = tf.Variable(value, trainable=False)

    def _read(self, device: int) -> np.ndarray:
        """On a CPU a view: a variable that is being viewed is copied before its next update."""
        with eagerly():
            return np.asarray(self._slices[device].read_value_no_copy())

    def handle(self, device: int) -> tf.Tensor:
        self.create()
        return self._slices[device].handle

"""Stores a variable as one `tf.Variable` on each device, which a pipeline's blocks share."""

import numpy as np

from meshformer.compat import eagerly, tf
from meshformer.program import Variable, VariableSpec


class Shards(dict[int, tf.Variable]):
    """Each device's part of an array."""


class TensorFlowVariable(Variable):
    def __init__(
        self, spec: VariableSpec, shards: Shards, device_names: list[str], seed: int
    ) -> None:
        super().__init__(spec, list(range(len(device_names))), seed)
        self.shards, self._names = shards, device_names

    def _write(self, device: int, value: np.ndarray) -> None:
        shards, stack, shape = self.shards, self.spec.stack, self.spec.shard_shape
        with eagerly(), tf.device(self._names[device]):
            if stack and stack.size > 1:
                if device not in shards:
                    shards[device] = tf.Variable(np.zeros(shape, value.dtype), trainable=False)
                shards[device][stack.position].assign(value)
                # Without this, the assignment would make every later read copy the whole stack.
                tf.raw_ops.DisableCopyOnRead(resource=shards[device].handle)
            elif device in shards:
                shards[device].assign(value.reshape(shape))
            else:
                shards[device] = tf.Variable(value.reshape(shape), trainable=False)

    def _read(self, device: int) -> np.ndarray:
        """Returns a view of the slice. TensorFlow copies a viewed variable before updating it."""
        with eagerly():
            shard = np.asarray(self.shards[device].read_value_no_copy())
        return shard[self.spec.stack.position, ...] if self.spec.stack else shard

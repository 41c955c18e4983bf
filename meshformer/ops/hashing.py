"""The hash of `program.hashing` for TensorFlow tensors. Both versions give the same bits."""

from meshformer.compat import tf
from meshformer.program.hashing import GOLDEN, ROUNDS


def _mix(x: tf.Tensor) -> tf.Tensor:
    for shift, factor in ROUNDS:
        x = tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, shift))
        if factor > 1:
            x *= tf.constant(factor, tf.uint32)
    return x


def fold(key: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """Mixes `index` into `key`, as `fold_array` does. Both are int32 or uint32 tensors."""
    mixed = _mix(tf.cast(index, tf.uint32) + tf.constant(GOLDEN, tf.uint32))
    return _mix(tf.cast(key, tf.uint32) + mixed)


def dropout_factor(keys: tf.Tensor, rate: float) -> tf.Tensor:
    """Turns random uint32 `keys` into 0 with probability `rate`, and else into 1 / (1 - rate)."""
    kept = keys >= tf.constant(int(rate * 2**32), tf.uint32)
    return tf.where(kept, 1 / (1 - rate), 0.0)

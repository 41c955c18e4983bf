"""Fixed-point tensors, for the sums over a stack's layers in exact mode.

Unrolled layers, a loop and a pipeline each add the layers' terms in a different order. None of them
sees all terms at once, so they cannot first choose a grid from the largest term, as `ops.sums`
does. Here the grids are fixed instead. A value is split into a few float64 *words*, each a multiple
of its own unit, and words add without rounding.
"""

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, LaidOut, Op, to_float32

# Each word uses 41 of float64's 53 bits, so 4,096 terms can be added. Together the words represent
# values up to 2 ** 64.
_UNITS = [2.0**exponent for exponent in (23, -18, -59, -100)]
WORDS = mtf.Dimension("fixed_point_words", len(_UNITS))


class _ToWords(Op):
    def __init__(self, x: mtf.Tensor) -> None:
        super().__init__("to_words", [x], [([WORDS, *x.shape.dims], tf.float64)], whole=[WORDS])

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return [from_words(dy, self.inputs[0].dtype)]

    def compute(self, on: Devices, x: LaidOut) -> LaidOut:
        def cut(x: tf.Tensor) -> tf.Tensor:
            rest, words = tf.cast(x, tf.float64), []
            for unit in _UNITS:
                words.append(tf.math.rint(rest * (1 / unit)) * unit)
                rest -= words[-1]
            return tf.stack(words)

        return on.map(cut, x)


class _FromWords(Op):
    def __init__(self, words: mtf.Tensor, dtype: tf.DType, value: mtf.Tensor | None) -> None:
        super().__init__("from_words", [words, value], [(words.shape.dims[1:], dtype)])

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor | None]:
        return [to_words(dy), None]

    def compute(self, on: Devices, words: LaidOut, value: LaidOut | None) -> LaidOut:
        def join(words: tf.Tensor) -> tf.Tensor:
            *larger, smallest = tf.unstack(words)
            return tf.cast(to_float32(sum(reversed(larger), smallest)), self.output.dtype)

        return on.map(join, words) if value is None else value


def to_words(x: mtf.Tensor) -> mtf.Tensor:
    """Converts `x` to fixed point, with a new first dimension `WORDS`. Such tensors add exactly."""
    return _ToWords(x).output


def from_words(words: mtf.Tensor, dtype: tf.DType) -> mtf.Tensor:
    """Converts `words` back to floats. The gradient is in fixed point, so gradients add exactly."""
    return _FromWords(words, dtype, None).output


def read_with_words(x: mtf.Tensor, words: mtf.Tensor) -> mtf.Tensor:
    """Returns the value of `x`, but sends its gradient to `words`, which must be `to_words(x)`.

    The gradients from all layers that read `x` in this way then add exactly.
    """
    return _FromWords(words, x.dtype, x).output

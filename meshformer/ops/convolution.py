"""A short, causal, depthwise convolution that does not cross the borders of packed documents."""

import math

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, LaidOut, Op, like, local, to_float32
from meshformer.ops.fusion import fused


def _flat(x: tf.Tensor, rank: int) -> tf.Tensor:
    """Reshapes a slice that has `rank` batch axes to [rows, length, channels]."""
    return tf.reshape(x, [math.prod(x.shape[:rank]), x.shape[rank], -1])


def _windows(x: tf.Tensor, taps: int, before: tf.Tensor | None = None) -> list[tf.Tensor]:
    """Returns the shifted input that each tap reads. The last tap reads the token's own input."""
    padding = [[0, 0], [taps - 1, 0], [0, 0]]
    whole = tf.pad(x, padding) if before is None else tf.concat([before, x], 1)
    return [whole[:, tap : tap + x.shape[1]] for tap in range(taps)]


def _within(x: tf.Tensor, documents: tf.Tensor | None, taps: int, tap: int) -> tf.Tensor:
    """Zeroes `x` at the tokens for which the tap `tap` would read from another document."""
    if documents is None or tap == taps - 1:
        return x
    return tf.where(tf.equal(_windows(documents, taps)[tap], documents), x, 0.0)


@fused
def _convolved(
    x: tf.Tensor, kernel: tf.Tensor, documents: tf.Tensor | None, before: tf.Tensor | None
) -> tf.Tensor:
    taps = kernel.shape[0]
    windows = enumerate(_windows(x, taps, before))
    terms = [_within(to_float32(part), documents, taps, n) * kernel[n] for n, part in windows]
    return tf.cast(tf.add_n(terms), x.dtype)


@fused
def _gradients(
    dy: tf.Tensor, x: tf.Tensor, kernel: tf.Tensor, documents: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    taps, dx, dkernel = kernel.shape[0], [], []
    for tap, window in enumerate(_windows(x, taps)):
        own, back = _within(to_float32(dy), documents, taps, tap), taps - 1 - tap
        dx.append(tf.pad(own, [[0, 0], [0, back], [0, 0]])[:, back:] * kernel[tap])
        dkernel.append(tf.reduce_sum(own * to_float32(window), [0, 1]))
    return tf.cast(tf.add_n(dx), x.dtype), tf.stack(dkernel)


class _Convolution(Op):
    def __init__(self, x: mtf.Tensor, kernel: mtf.Tensor, *others: mtf.Tensor | None) -> None:
        self._rank = x.shape.ndims - kernel.shape.ndims
        whole = [x.shape[self._rank], kernel.shape[0]]
        super().__init__("short_convolution", [x, kernel, *others], [like(x)], whole)

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        if self.arguments[3] is not None:
            raise NotImplementedError("A convolution that continues from a cache has no gradient.")
        return _ConvolutionGradient(dy, *self.arguments[:3]).outputs

    def compute(self, on: Devices, *inputs: LaidOut) -> LaidOut:
        def convolve(x: tf.Tensor, kernel: tf.Tensor, *others: tf.Tensor | None) -> tf.Tensor:
            documents, before = (None if y is None else _flat(y, self._rank) for y in others)
            kernel = tf.reshape(kernel, [kernel.shape[0], -1])
            return tf.reshape(_convolved(_flat(x, self._rank), kernel, documents, before), x.shape)

        return on.map(convolve, *inputs)


class _ConvolutionGradient(Op):
    def __init__(
        self, dy: mtf.Tensor, x: mtf.Tensor, kernel: mtf.Tensor, documents: mtf.Tensor | None
    ) -> None:
        inputs = [dy, x, kernel, documents]
        super().__init__("short_convolution_gradient", inputs, [like(x), like(kernel)])
        self._rank = x.shape.ndims - kernel.shape.ndims

    def compute(self, on: Devices, *inputs: LaidOut) -> LaidOut:
        def gradients(
            dy: tf.Tensor, x: tf.Tensor, kernel: tf.Tensor, documents: tf.Tensor | None
        ) -> tuple[tf.Tensor, tf.Tensor]:
            dx, dkernel = _gradients(
                _flat(dy, self._rank),
                _flat(x, self._rank),
                tf.reshape(kernel, [kernel.shape[0], -1]),
                None if documents is None else _flat(documents, self._rank),
            )
            return tf.reshape(dx, x.shape), tf.reshape(dkernel, kernel.shape)

        dx, dkernel = on.map(gradients, *inputs)
        return dx, on.summed(dkernel, self.output.shape.dims[: self._rank])


def short_convolution(
    x: mtf.Tensor,
    kernel: mtf.Tensor,
    documents: mtf.Tensor | None = None,
    before: mtf.Tensor | None = None,
) -> mtf.Tensor:
    """Convolves `x` [batch..., length, channels...] with a float32 `kernel` [taps, channels...].

    `documents` [batch..., length] numbers the documents of each row in order. `before` holds the
    taps - 1 inputs that precede `x`, which are otherwise zeros. It is only for decoding: with
    `before`, the convolution has no gradient.
    """
    return _Convolution(x, kernel, documents, before).output


def last_inputs(
    x: mtf.Tensor, real: mtf.Tensor, count: mtf.Dimension, before: mtf.Tensor | None
) -> mtf.Tensor:
    """Returns the last `count` real inputs of each row, which are `before` for the next step.

    `real` [batch..., length] marks the real tokens, which must come first in their row. If a row
    has fewer than `count`, the end of `before` precedes them.
    """
    rank = real.shape.ndims - 1

    def latest(x: tf.Tensor, real: tf.Tensor, before: tf.Tensor | None = None) -> tf.Tensor:
        shape = [*x.shape[:rank], count.size, *x.shape[rank + 1 :]]
        whole = tf.concat([tf.zeros(shape, x.dtype) if before is None else before, x], rank)
        places = tf.reduce_sum(tf.cast(real, tf.int32), -1, keepdims=True) + tf.range(count.size)
        return tf.gather(whole, places, axis=rank, batch_dims=rank)

    dims = [*x.shape.dims[:rank], count, *x.shape.dims[rank + 1 :]]
    return local(latest, [x, real, *([before] if before else [])], dims, x.dtype)

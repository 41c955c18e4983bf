"""RMS norm and LayerNorm over the last dimension, which may be split."""

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, LaidOut, Op, like, to_float32
from meshformer.ops.fusion import fused


class _Center(Op):
    def __init__(self, x: mtf.Tensor) -> None:
        super().__init__("center", [x], [like(x)])

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return [_Center(dy).output]

    def compute(self, on: Devices, x: LaidOut) -> LaidOut:
        dim = self.output.shape[-1]
        mean = on.map(lambda x: tf.reduce_sum(to_float32(x), -1, keepdims=True) / dim.size, x)
        return on.map(
            lambda x, mean: tf.cast(to_float32(x) - mean, x.dtype), x, on.summed(mean, [dim])
        )


def _row_mean(x: tf.Tensor, width: int) -> tf.Tensor:
    return tf.reduce_sum(x, -1, keepdims=True) * (1 / width)


@fused
def _mean_square(x: tf.Tensor, width: int) -> tf.Tensor:
    return _row_mean(tf.square(to_float32(x)), width)


@fused
def _normalize(
    x: tf.Tensor, scale: tf.Tensor, mean_square: tf.Tensor | None, epsilon: float
) -> tuple[tf.Tensor, tf.Tensor]:
    if mean_square is None:
        mean_square = _row_mean(tf.square(to_float32(x)), x.shape[-1])
    inverse = tf.math.rsqrt(mean_square + epsilon)
    return tf.cast(to_float32(x) * inverse * scale, x.dtype), tf.squeeze(inverse, -1)


class _RmsNorm(Op):
    def __init__(self, x: mtf.Tensor, scale: mtf.Tensor, epsilon: float) -> None:
        super().__init__("rms_norm", [x, scale], [like(x), (x.shape.dims[:-1], tf.float32)])
        self._epsilon = epsilon

    def backward(self, dy: mtf.Tensor, _: None) -> list[mtf.Tensor]:
        x, scale = self.inputs
        return _RmsNormGradient(dy, x, scale, self.outputs[1]).outputs

    def compute(self, on: Devices, x: LaidOut, scale: LaidOut) -> LaidOut:
        dim = self.output.shape[-1]
        mean_square = None
        if on.axis(dim) is not None:
            mean_square = on.summed(on.map(_mean_square, x, dim.size), [dim])
        return on.map(_normalize, x, scale, mean_square, self._epsilon)


@fused
def _mean_product(dy: tf.Tensor, x: tf.Tensor, scale: tf.Tensor, width: int) -> tf.Tensor:
    return _row_mean(to_float32(dy) * scale * to_float32(x), width)


@fused
def _gradients(
    dy: tf.Tensor, x: tf.Tensor, scale: tf.Tensor, inverse: tf.Tensor, product: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor]:
    dtype, dy, x, inverse = x.dtype, to_float32(dy), to_float32(x), tf.expand_dims(inverse, -1)
    if product is None:
        product = _row_mean(dy * scale * x, x.shape[-1])
    dx = inverse * (dy * scale - x * (product * tf.square(inverse)))
    return tf.cast(dx, dtype), tf.reduce_sum(dy * x * inverse, list(range(x.shape.rank - 1)))


class _RmsNormGradient(Op):
    def __init__(
        self, dy: mtf.Tensor, x: mtf.Tensor, scale: mtf.Tensor, inverse: mtf.Tensor
    ) -> None:
        super().__init__("rms_norm_gradient", [dy, x, scale, inverse], [like(x), like(scale)])

    def compute(
        self, on: Devices, dy: LaidOut, x: LaidOut, scale: LaidOut, inverse: LaidOut
    ) -> LaidOut:
        *rows, dim = self.output.shape.dims
        product = None
        if on.axis(dim) is not None:
            product = on.summed(on.map(_mean_product, dy, x, scale, dim.size), [dim])
        dx, dscale = on.map(_gradients, dy, x, scale, inverse, product)
        return dx, on.summed(dscale, rows)


def rms_norm(x: mtf.Tensor, scale: mtf.Tensor, epsilon: float) -> mtf.Tensor:
    """`scale * x / sqrt(mean(x^2) + epsilon)`, with a float32 `scale`."""
    return _RmsNorm(x, scale, epsilon).output


def layer_norm(x: mtf.Tensor, scale: mtf.Tensor, epsilon: float) -> mtf.Tensor:
    return rms_norm(_Center(x).output, scale, epsilon)

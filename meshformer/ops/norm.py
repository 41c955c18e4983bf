"""RMSNorm and LayerNorm over a tensor's last dimensions, which a layout may split."""

from collections.abc import Sequence

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, Dims, LaidOut, Op, like, reshape, to_float32
from meshformer.ops.fusion import fused
from meshformer.ops.graph import graph_state
from meshformer.ops.reshaping import cast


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


def _merged(on: Devices, dims: Dims, *xs: LaidOut) -> Sequence[LaidOut]:
    """Flattens the last dimensions `dims` of each of `xs` into one axis."""
    if len(dims) == 1:
        return xs
    return [on.map(lambda x: tf.reshape(x, [*x.shape[: -len(dims)], -1]), x) for x in xs]


def _shaped_like(on: Devices, x: LaidOut, tensor: mtf.Tensor) -> LaidOut:
    return on.map(reshape, x, on.impl.slice_shape(tensor.shape))


class _RmsNorm(Op):
    """Outputs the normalized tensor, and each row's inverse RMS for the backward pass."""

    def __init__(self, x: mtf.Tensor, scale: mtf.Tensor, epsilon: float) -> None:
        rows = x.shape.dims[: -scale.shape.ndims]
        super().__init__("rms_norm", [x, scale], [like(x), (rows, tf.float32)])
        self._epsilon = epsilon

    def backward(self, dy: mtf.Tensor, _: None) -> list[mtf.Tensor]:
        x, scale = self.inputs
        return _RmsNormGradient(dy, x, scale, self.outputs[1]).outputs

    def compute(self, on: Devices, x: LaidOut, scale: LaidOut) -> LaidOut:
        dims = self.output.shape.dims[self.outputs[1].shape.ndims :]
        x, scale = _merged(on, dims, x, scale)
        mean_square = None
        if on.axes(dims):
            mean_square = on.summed(on.map(_mean_square, x, mtf.Shape(dims).size), dims)
        y, inverse = on.map(_normalize, x, scale, mean_square, self._epsilon)
        return _shaped_like(on, y, self.output), inverse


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
        rows = self.inputs[3].shape.dims
        dims = self.output.shape.dims[len(rows) :]
        dy, x, scale = _merged(on, dims, dy, x, scale)
        product = None
        if on.axes(dims):
            product = on.summed(on.map(_mean_product, dy, x, scale, mtf.Shape(dims).size), dims)
        gradients = on.map(_gradients, dy, x, scale, inverse, product)
        dx, dscale = (_shaped_like(on, *pair) for pair in zip(gradients, self.outputs, strict=True))
        return dx, on.summed(dscale, rows)


def rms_norm(x: mtf.Tensor, scale: mtf.Tensor, epsilon: float) -> mtf.Tensor:
    """Returns `scale * x / sqrt(mean(x^2) + epsilon)`, for a float32 `scale`.

    The mean is over the dimensions of `scale`, which are the last ones of `x`.
    """
    if graph_state(x.graph).exact:
        return cast(_from_plain_operations(cast(x, tf.float32), scale, epsilon), x.dtype)
    return _RmsNorm(x, scale, epsilon).output


def _from_plain_operations(x: mtf.Tensor, scale: mtf.Tensor, epsilon: float) -> mtf.Tensor:
    """Computes `rms_norm` unfused, since exact mode must see the sums that fused kernels hide."""
    rows = x.shape.dims[: -scale.shape.ndims]
    inverse = mtf.rsqrt(mtf.reduce_mean(mtf.square(x), output_shape=rows) + epsilon)
    return x * inverse * scale


def layer_norm(x: mtf.Tensor, scale: mtf.Tensor, epsilon: float) -> mtf.Tensor:
    """Subtracts the mean over the last dimension of `x` and applies `rms_norm`, with no bias."""
    if graph_state(x.graph).exact:
        wide = cast(x, tf.float32)
        centered = wide - mtf.reduce_mean(wide, reduced_dim=x.shape[-1])
        return cast(_from_plain_operations(centered, scale, epsilon), x.dtype)
    return rms_norm(_Center(x).output, scale, epsilon)

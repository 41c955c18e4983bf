"""Cuts a dimension into named parts, joins such parts, and reorders a dimension's entries.

No layout may split the dimensions that these operations work on.
"""

from collections.abc import Sequence

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, Dims, LaidOut, Op, like


def _replaced(x: mtf.Tensor, axis: int, dim: mtf.Dimension) -> tuple[Dims, tf.DType]:
    dims = x.shape.dims
    dims[axis] = dim
    return dims, x.dtype


class _Cut(Op):
    def __init__(self, x: mtf.Tensor, parts: Dims, axis: int) -> None:
        outputs = [_replaced(x, axis, part) for part in parts]
        super().__init__("cut", [x], outputs, whole=[x.shape[axis], *parts])
        self._sizes, self._axis = [part.size for part in parts], axis

    def backward(self, *grads: mtf.Tensor | None) -> list[mtf.Tensor]:
        parts = [dy or mtf.zeros_like(y) for dy, y in zip(grads, self.outputs, strict=True)]
        return [concat(parts, self.inputs[0].shape[self._axis], self._axis)]

    def compute(self, on: Devices, x: LaidOut) -> LaidOut:
        return on.map(lambda x: tuple(tf.split(x, self._sizes, self._axis)), x)


def cut(x: mtf.Tensor, parts: Dims, axis: int = -1) -> list[mtf.Tensor]:
    """Cuts `x` along `axis` into one tensor for each dimension in `parts`.

    The sizes of `parts` must add up to the size of that axis.
    """
    return _Cut(x, parts, axis).outputs


class _Concat(Op):
    def __init__(self, xs: Sequence[mtf.Tensor], dim: mtf.Dimension, axis: int) -> None:
        self._parts, self._axis = [x.shape[axis] for x in xs], axis
        super().__init__("concat", xs, [_replaced(xs[0], axis, dim)], whole=[dim, *self._parts])

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return cut(dy, self._parts, self._axis)

    def compute(self, on: Devices, *xs: LaidOut) -> LaidOut:
        return on.map(lambda *xs: tf.concat(xs, self._axis), *xs)


def concat(xs: Sequence[mtf.Tensor], dim: mtf.Dimension, axis: int = -1) -> mtf.Tensor:
    """Concatenates `xs` along `axis`, which becomes the dimension `dim`. It undoes `cut`."""
    return _Concat(xs, dim, axis).output


class _Deinterleave(Op):
    """Reorders the last dimension into entries `[0::stride]`, then `[1::stride]`, and so on."""

    def __init__(self, x: mtf.Tensor, stride: int) -> None:
        super().__init__("deal", [x], [like(x)], whole=[x.shape[-1]])
        self._stride = stride

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return [_Deinterleave(dy, dy.shape[-1].size // self._stride).output]

    def compute(self, on: Devices, x: LaidOut) -> LaidOut:
        def reorder(x: tf.Tensor) -> tf.Tensor:
            runs = tf.reshape(x, [-1, x.shape[-1] // self._stride, self._stride])
            return tf.reshape(tf.transpose(runs, [0, 2, 1]), x.shape)

        return on.map(reorder, x)


def deinterleave(x: mtf.Tensor) -> mtf.Tensor:
    """Reorders the last dimension: its even entries come first, and then its odd ones."""
    return _Deinterleave(x, 2).output

"""Casts, transposes, splits and other linear operations that only move, convert or add values.

Those that the gradients of weights pass through keep a deferred all-reduce deferred. So those
gradients reach the optimizer unreduced, and can be all-reduced together in buckets.
"""

from collections.abc import Sequence

from meshformer.compat import mtf, tf
from meshformer.ops import sums
from meshformer.ops.base import Devices, Dims, LaidOut, Op, aligned, like, reshape, to_float32


def permuted(x: tf.Tensor, dims: Dims, target: Dims) -> tf.Tensor:
    """Transposes a slice from `dims` to `target`, or reshapes it if only axes of size 1 move."""
    order = [list(dims).index(dim) for dim in target]
    moving = [axis for axis in order if x.shape[axis] > 1]
    if moving == sorted(moving):
        return reshape(x, [x.shape[axis] for axis in order])
    return tf.transpose(x, order)


class _Convert(Op):
    def __init__(self, x: mtf.Tensor, dims: Dims, dtype: tf.DType) -> None:
        super().__init__("convert", [x], [(dims, dtype)])

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return [_Convert(dy, *like(self.inputs[0])).output]

    def compute(self, on: Devices, x: LaidOut) -> LaidOut:
        dims, (target, dtype) = self.inputs[0].shape.dims, like(self.output)
        # A cast that truncates is not linear, so it must wait for a deferred all-reduce.
        is_linear = dtype.is_floating or dtype == self.inputs[0].dtype
        apply = on.map_linear if is_linear else on.map
        return apply(lambda x: tf.cast(permuted(x, dims, target), dtype), x)


def transpose(x: mtf.Tensor, dims: Dims) -> mtf.Tensor:
    """Reorders the dimensions of `x` to `dims`."""
    return x if x.shape.dims == list(dims) else _Convert(x, dims, x.dtype).output


def as_held(x: mtf.Tensor) -> mtf.Tensor:
    """Returns the half-precision variable that `x` is a float32 cast of, or else `x` itself."""
    op = x.operation
    is_widened = is_cast(op) and x.dtype == tf.float32 and x.shape == op.inputs[0].shape
    return op.inputs[0] if is_widened and isinstance(op.inputs[0].operation, mtf.Variable) else x


def cast(x: mtf.Tensor, dtype: tf.DType) -> mtf.Tensor:
    """Converts `x` to `dtype`, or returns it unchanged if it already has that type."""
    source = x if x.dtype == dtype else as_held(x)
    return source if source.dtype == dtype else _Convert(source, x.shape.dims, dtype).output


def is_cast(op: mtf.Operation) -> bool:
    return isinstance(op, _Convert) and op.output.dtype != op.inputs[0].dtype


class _Regroup(Op):
    """Reshapes the leading dimensions `old` to `new`, and reshards if their slices differ."""

    def __init__(self, x: mtf.Tensor, old: Dims, new: Dims) -> None:
        super().__init__("regroup", [x], [([*new, *x.shape.dims[len(old) :]], x.dtype)])
        self._old, self._new = old, new

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return [_Regroup(dy, self._new, self._old).output]

    def compute(self, on: Devices, x: LaidOut) -> LaidOut:
        old, new = (
            [(axis, index) for index, dim in enumerate(dims) if (axis := on.axis(dim)) is not None]
            for dims in (self._old, self._new)
        )
        if old == new and not any(index for _, index in old):
            return on.map(tf.reshape, x, on.impl.slice_shape(self.output.shape))
        for cut in old:
            x = on.impl.allconcat(x, *cut)
        rest = x.slice_shape[len(self._old) :]
        x = on.map(tf.reshape, x, [*(dim.size for dim in self._new), *rest])
        for cut in new:
            x = on.impl.allsplit(x, *cut)
        return x


def merge_batch(x: mtf.Tensor, count: int) -> mtf.Tensor:
    """Merges the first `count` dimensions of `x` into one, named `batch`.

    `mtf.reshape` cannot do this if several of them are split.
    """
    old = x.shape.dims[:count]
    new = [mtf.Dimension("batch", mtf.Shape(old).size)]
    return x if old == new else _Regroup(x, old, new).output


class _Split(Op):
    def __init__(self, x: mtf.Tensor, sizes: Sequence[int | None]) -> None:
        first, *rest = x.shape.dims
        parts = [[mtf.Dimension(first.name, size), *rest] if size else rest for size in sizes]
        super().__init__("split", [x], [(dims, x.dtype) for dims in parts], whole=[first])
        self.sizes = [size or 1 for size in sizes]

    def backward(self, *grads: mtf.Tensor | None) -> list[mtf.Tensor]:
        return [_Join(grads, self).output]

    def compute(self, on: Devices, x: LaidOut) -> LaidOut:
        shapes = [on.impl.slice_shape(out.shape) for out in self.outputs]

        def split(x: tf.Tensor) -> tuple[tf.Tensor, ...]:
            return tuple(map(reshape, tf.split(x, self.sizes), shapes))

        return on.map(split, x)


class _Join(Op):
    """The gradient of `_Split`. It concatenates the parts, with zeros for those that are None."""

    def __init__(self, parts: Sequence[mtf.Tensor | None], split: _Split) -> None:
        super().__init__("join", parts, [like(split.inputs[0])])
        self._sizes = split.sizes

    def compute(self, on: Devices, *parts: LaidOut) -> LaidOut:
        rest = on.impl.slice_shape(self.output.shape)[1:]

        def join(*given: tf.Tensor) -> tf.Tensor:
            slices = iter(given)
            return tf.concat(
                [
                    tf.zeros([size, *rest], self.output.dtype)
                    if part is None
                    else reshape(next(slices), [size, *rest])
                    for part, size in zip(parts, self._sizes, strict=True)
                ],
                0,
            )

        return on.impl.slicewise_delay_allreduce(join, *(x for x in parts if x is not None))


def split(x: mtf.Tensor, sizes: Sequence[int | None]) -> list[mtf.Tensor]:
    """Splits `x` along its first dimension into parts of the given `sizes`, without copying.

    A size of None takes one entry, and drops the dimension from that part.
    """
    return _Split(x, sizes).outputs


def as_part_of_variable(x: mtf.Tensor) -> tuple[mtf.Variable, int] | None:
    """Returns the variable that `x` is cast or split from, or None if there is none.

    The variable comes with the index in its first dimension at which `x` begins.
    """
    first, dtype = 0, x.dtype
    while not isinstance(op := x.operation, mtf.Variable):
        if isinstance(op, _Split) and op.inputs[0].shape[0].name == _outermost(op.inputs[0]):
            first += sum(op.sizes[: op.outputs.index(x)])
        elif not (is_cast(op) and x.shape == op.inputs[0].shape and x.dtype in (dtype, tf.float32)):
            return None
        x = op.inputs[0]
    return op, first


def _outermost(x: mtf.Tensor) -> str:
    """Returns the name of the first dimension of the tensor that `x` was cast or split from."""
    while isinstance(x.operation, _Split | _Convert):
        x = x.operation.inputs[0]
    return x.shape[0].name


def unstack(x: mtf.Tensor) -> list[mtf.Tensor]:
    return split(x, [None] * x.shape[0].size)


class _Sum(Op):
    def __init__(self, x: mtf.Tensor, dims: Dims, dtype: tf.DType) -> None:
        super().__init__("sum", [x], [(dims, dtype)])

    def compute(self, on: Devices, x: LaidOut) -> LaidOut:
        dims = self.inputs[0].shape.dims
        dropped = [dim for dim in dims if dim not in self.output.shape.dims]
        axes = [dims.index(dim) for dim in dropped]
        total = sums.reduce(on, on.map(to_float32, x), axes, on.axes(dropped))
        return on.map_linear(tf.cast, total, self.output.dtype)


class _AddBias(Op):
    def __init__(self, x: mtf.Tensor, bias: mtf.Tensor) -> None:
        super().__init__("add_bias", [x, bias], [like(x)])

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return [dy, _Sum(dy, *like(self.inputs[1])).output]

    def compute(self, on: Devices, x: LaidOut, bias: LaidOut) -> LaidOut:
        target, dims = (tensor.shape.dims for tensor in self.inputs)
        return on.map(lambda x, bias: x + aligned(tf.cast(bias, x.dtype), dims, target), x, bias)


def add_bias(x: mtf.Tensor, bias: mtf.Tensor | None) -> mtf.Tensor:
    """Returns `x + bias`, or `x` if `bias` is None.

    `bias` has some of the dimensions of `x`, in the same order, and may have any float type.
    """
    return x if bias is None else _AddBias(x, bias).output


class _Residual(Op):
    def __init__(self, x: mtf.Tensor, y: mtf.Tensor) -> None:
        super().__init__("residual", [x, y], [like(x)])

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return [dy, dy]

    def compute(self, on: Devices, x: LaidOut, y: LaidOut) -> LaidOut:
        if on.target.platform == "gpu":
            # Without the barrier, XLA would accumulate the matrix product `y` into a copy of `x`,
            # and would not fuse the addition with the norm that follows.
            (y,) = on.after([y])
        return on.map(tf.add, x, y)


def residual(x: mtf.Tensor, y: mtf.Tensor) -> mtf.Tensor:
    """Returns `x + y` for a residual connection, whose input `x` the backward pass still needs."""
    return _Residual(x, y).output if like(x) == like(y) else x + y


class _Scale(Op):
    def __init__(self, x: mtf.Tensor, factor: mtf.Tensor, dtype: tf.DType) -> None:
        super().__init__("scale", [x, factor], [(x.shape.dims, dtype)])

    def compute(self, on: Devices, x: LaidOut, factor: LaidOut) -> LaidOut:
        return on.map_linear(
            lambda x, by: tf.cast(to_float32(x) * by, self.output.dtype), x, factor
        )


def scale_gradient(x: mtf.Tensor, factor: mtf.Tensor, dtype: tf.DType) -> mtf.Tensor:
    """Multiplies `x` by a float32 scalar, and casts it to `dtype`.

    It is meant for backward passes, and has no gradient itself.
    """
    return _Scale(x, factor, dtype).output

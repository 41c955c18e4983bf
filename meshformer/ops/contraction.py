"""Contractions of two tensors, lowered to plain matrix products.

`tf.einsum` is avoided because it transposes more than it must, and is very slow in half precision
on a CPU.
"""

import math

from meshformer.compat import mtf, tf
from meshformer.ops import sums
from meshformer.ops.base import Devices, Dims, LaidOut, Op, reshape
from meshformer.ops.cpu_kernels import weight_product
from meshformer.ops.reshaping import permuted

# Rows that are a multiple of this many floats apart all fall into one set of a CPU's cache.
ALIASED_STRIDE = 1024


def matmul(a: tf.Tensor, b: tf.Tensor, flip_a: bool = False, flip_b: bool = False) -> tf.Tensor:
    """Works like `tf.matmul`, but avoids its slow cases on a CPU. A `flip` transposes an operand.

    oneDNN's plain product reads narrow operands in place. It runs at half speed if it has to walk
    down the columns of rows that are `ALIASED_STRIDE` apart. Its batched product packs the operands
    first, so such cases run as a batch of one.
    """
    rows = a.shape[-1 if flip_a else -2]
    if flip_b and not flip_a and a.shape.rank == b.shape.rank == 2 and 1 < rows <= 64 < b.shape[0]:
        # This is the shape of decoding's logits. The large table is read in place only if it is the
        # first operand.
        return tf.transpose(tf.matmul(b, a, transpose_b=True))
    walks_a = flip_a and a.shape[-1] % ALIASED_STRIDE == 0
    # The columns of `b` are walked once, which matters only if `a` has few rows.
    walks_b = not flip_b and b.shape[-1] % ALIASED_STRIDE == 0 and 4 < rows < 512
    narrow = min(rows, b.shape[-2 if flip_b else -1]) <= 512
    if a.shape.rank == b.shape.rank == 2 and narrow and (walks_a or walks_b):
        return tf.squeeze(tf.matmul(tf.expand_dims(a, 0), tf.expand_dims(b, 0), flip_a, flip_b), 0)
    return tf.matmul(a, b, flip_a, flip_b)


class _Contract(Op):
    def __init__(self, a: mtf.Tensor, b: mtf.Tensor, dims: Dims) -> None:
        shapes = [a.shape.dims, b.shape.dims, list(dims)]
        for dim in {dim for shape in shapes for dim in shape}:
            if sum(dim in shape for shape in shapes) < 2:
                raise ValueError(
                    f"contract needs each dimension in at least two of its inputs and its result, "
                    f"but {dim.name} is in only one of {a.shape}, {b.shape} and {dims}."
                )
        super().__init__("contract", [a, b], [(dims, a.dtype)])

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        a, b = self.inputs
        return [contract(dy, b, a.shape.dims), contract(a, dy, b.shape.dims)]

    def compute(self, on: Devices, a: LaidOut, b: LaidOut) -> LaidOut:
        a_dims, b_dims = (x.shape.dims for x in self.inputs)
        dims = self.output.shape.dims
        summed = [dim for dim in a_dims if dim not in dims]
        return sums.total(
            on,
            lambda a, b: _product(a, a_dims, b, b_dims, dims),
            on.axes(summed),
            sums.Factor(a, [a_dims.index(dim) for dim in summed]),
            sums.Factor(b, [b_dims.index(dim) for dim in summed]),
        )


def contract(a: mtf.Tensor, b: mtf.Tensor, dims: Dims) -> mtf.Tensor:
    """Multiplies `a` and `b`, and sums over the dimensions that are not in the result's `dims`.

    This is an einsum of two tensors. Both must have each dimension that is summed.
    """
    return weight_product(a, b, dims) or _Contract(a, b, dims).output


def _product(a: tf.Tensor, a_dims: Dims, b: tf.Tensor, b_dims: Dims, dims: Dims) -> tf.Tensor:
    """Computes `contract` on one device's slices, which have the dimensions `a_dims`, `b_dims`."""
    size = dict(zip([*a_dims, *b_dims], [*a.shape, *b.shape], strict=True))
    batch = [dim for dim in dims if dim in a_dims and dim in b_dims]
    left = [dim for dim in a_dims if dim not in b_dims]
    right = [dim for dim in b_dims if dim not in a_dims]
    summed = [dim for dim in a_dims if dim not in dims]
    if left and right and list(dims) == batch + right + left:
        return _product(b, b_dims, a, a_dims, dims)

    reorders_b = list(b_dims) not in (batch + summed + right, batch + right + summed)
    if reorders_b and not batch and 8 * a.shape.num_elements() < b.shape.num_elements():
        # A few rows meet a large weight, as in decoding. To avoid transposing the weight, multiply
        # by each of its matrices in place, and reorder only the small result.
        batch = list(b_dims[:-2])
        right, summed = ([dim for dim in part if dim not in batch] for part in (right, summed))

    def matrices(x: tf.Tensor, have: Dims, rows: Dims, columns: Dims) -> tuple[tf.Tensor, bool]:
        """Returns `x` as a stack of matrices, and whether those are transposed."""
        stack = [dim for dim in batch if dim in have]
        flipped = list(have) == [*stack, *columns, *rows]
        if flipped:
            rows, columns = columns, rows
        else:
            x = permuted(x, have, [*stack, *rows, *columns])
        shape = [size[dim] if dim in have else 1 for dim in batch]
        shape += [math.prod(size[dim] for dim in part) for part in (rows, columns)]
        return reshape(x, shape), flipped

    a, flip_a = matrices(a, a_dims, left, summed)
    b, flip_b = matrices(b, b_dims, summed, right)
    y = matmul(a, b, flip_a, flip_b)
    if unsummed := [axis for axis, dim in enumerate(batch) if dim not in dims]:
        y = tf.reduce_sum(y, unsummed)
    result = [dim for dim in batch if dim in dims] + left + right
    return permuted(reshape(y, [size[dim] for dim in result]), result, dims)

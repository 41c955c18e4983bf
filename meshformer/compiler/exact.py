"""Exact mode's changes to lowering: it replaces Mesh TensorFlow's sums, and defers none."""

import functools
import string
from collections.abc import Callable, Sequence

from meshformer.compat import is_stock_sum, mtf, tf
from meshformer.errors import InexactError
from meshformer.ops import sums
from meshformer.ops.base import Devices, aligned
from meshformer.ops.loop import Sum
from meshformer.ops.reshaping import permuted


def _lower_sum(op: mtf.Operation, lowering: mtf.Lowering) -> None:
    """Lowers `mtf.reduce_sum` or `mtf.einsum` through `sums.total`."""
    on, (output,) = Devices(lowering.mesh_impl(op)), op.outputs
    shapes, values = [x.shape.dims for x in op.inputs], [lowering.tensors[x] for x in op.inputs]
    dims = list(dict.fromkeys(dim for shape in shapes for dim in shape))
    kept = [dim for dim in output.shape if dim in dims]
    summed = [dim for dim in dims if dim not in output.shape]
    if len(shapes) > 1 and (len(shapes) > 2 or len(dims) in map(len, shapes)):
        # Multiplying first gives the sum a single factor to round to the grid. That keeps more
        # bits, and makes the result independent of padding.
        def product(*xs: tf.Tensor) -> tf.Tensor:
            orders = [[dim for dim in dims if dim in shape] for shape in shapes]
            ordered = map(permuted, xs, shapes, orders)
            return functools.reduce(tf.multiply, map(aligned, ordered, orders, [dims] * len(xs)))

        shapes, values = [dims], [on.map(product, *values)]
    letters = dict(zip(dims, string.ascii_letters, strict=False))
    *operands, result = ("".join(letters[dim] for dim in shape) for shape in (*shapes, kept))
    factors = [
        sums.Factor(x, [axis for axis, dim in enumerate(shape) if dim in summed])
        for x, shape in zip(values, shapes, strict=True)
    ]
    add_up = functools.partial(tf.einsum, f"{','.join(operands)}->{result}")
    y = sums.total(on, add_up, on.axes(summed), *factors, terms=mtf.Shape(summed).size)
    if kept != output.shape.dims:
        y = on.impl.broadcast_impl(y, mtf.Shape(kept), output.shape)
    lowering.set_tensor_lowering(output, y)


def _lower_and_reduce(
    op: mtf.Operation, lower: Callable[[mtf.Lowering], None], lowering: mtf.Lowering
) -> None:
    """Lowers an operation, and runs the all-reduces of its outputs at once.

    Deferring an all-reduce past a later operation would move the point at which the sum is rounded.
    """
    lower(lowering)
    for x in op.outputs:
        if isinstance(value := lowering.tensors[x], mtf.LazyAllreduceSum):
            lowering.tensors[x] = value.to_laid_out_tensor()


def lower_exactly(operations: Sequence[mtf.Operation]) -> None:
    """Replaces the `lower` method of each operation with its version for exact mode."""
    for op in operations:
        if isinstance(op, Sum) and op.output.dtype != tf.float64:
            raise InexactError(
                op.inputs[0].operation.name,
                "is summed over a loop's blocks",
                "Let layers share tensors only through their context, or set scan_layers=false.",
            )
        is_replaced = is_stock_sum(op) and op.outputs[0].dtype.is_floating
        lower = functools.partial(_lower_sum, op) if is_replaced else op.lower
        op.lower = functools.partial(_lower_and_reduce, op, lower)

"""Sums gradients over devices and microbatches, and computes their global norm."""

import math
from collections.abc import Iterator, Sequence

from meshformer.compat import mtf, tf
from meshformer.compiler.meshes.base import SlicedVariable
from meshformer.ops import sums
from meshformer.ops.base import Devices, Dims, LaidOut, Op, like, to_float32, unreduced
from meshformer.program.exact import ON_GRID, grid_bits


def _buckets(sizes: dict[int, int], limit: int) -> Iterator[list[int]]:
    """Groups indices into buckets of at most `limit` bytes. A larger tensor goes alone."""
    bucket: list[int] = []
    filled = 0
    for index, size in sizes.items():
        if size >= limit:
            yield [index]
            continue
        if filled + size > limit:
            yield bucket
            bucket, filled = [], 0
        bucket.append(index)
        filled += size
    if bucket:
        yield bucket


def summed_together(on: Devices, values: Sequence[LaidOut]) -> list[LaidOut]:
    """Runs the deferred all-reduces of many float32 tensors, in buckets."""
    results = list(values)
    groups: dict[tuple[int, ...], dict[int, int]] = {}
    for index, value in enumerate(values):
        results[index], axes = unreduced(value)
        if axes:
            groups.setdefault(tuple(axes), {})[index] = 4 * math.prod(value.slice_shape)

    def pack(*xs: tf.Tensor) -> tf.Tensor:
        return xs[0] if len(xs) == 1 else tf.concat([tf.reshape(x, [-1]) for x in xs], 0)

    def unpack(packed: tf.Tensor, shapes: list[list[int]]) -> tuple[tf.Tensor, ...]:
        if len(shapes) == 1:
            return (packed,)
        return tuple(map(tf.reshape, tf.split(packed, list(map(math.prod, shapes))), shapes))

    for group_axes, sizes in groups.items():
        for bucket in _buckets(sizes, on.target.bucket_bytes):
            parts = [results[index] for index in bucket]
            total = on.impl.allreduce(on.map(pack, *parts), group_axes, "SUM")
            parts = on.map(unpack, total, [part.slice_shape for part in parts])
            for index, part in zip(bucket, parts, strict=True):
                results[index] = part
    return results


def storage_axes(
    on: Devices, variable: SlicedVariable, dims: Sequence[int] | None = None
) -> list[int]:
    """The mesh axes that split a stored variable or, if given, its tensor axes `dims`."""
    axes = variable.partition.axes
    chosen = axes if dims is None else [axes[dim] for dim in dims]
    return sorted(on.impl.axis_index(axis) for axis in chosen if axis)


def _exact_squares(on: Devices, grads: list[LaidOut], splits: list[list[int]]) -> LaidOut:
    """The exact sum of the squares of all gradients. `splits` has each one's mesh axes.

    All gradients are rounded to one grid, so it does not matter which of them a loop has stacked.
    With a billion terms that grid would keep only 23 bits, so the rounding errors are summed too,
    on a finer grid.
    """
    axes = sorted({axis for split in splits for axis in split})
    sizes = (sums.term_count(on, x.slice_shape, own) for x, own in zip(grads, splits, strict=True))
    bits = grid_bits(sum(sizes), 1)

    def largest(*grads: tf.Tensor) -> tf.Tensor:
        return sums.slice_scale(tf.stack([tf.reduce_max(tf.abs(x)) for x in grads]), [0])

    def add_up(grad: tf.Tensor, scale: tf.Tensor, *copy: tf.Tensor) -> tf.Tensor:
        squares = tf.square(tf.cast(grad, tf.float64) / tf.cast(scale[0], tf.float64))
        coarse = sums.on_grid(squares, tf.constant(2.0), bits)
        fine = sums.on_grid(squares - coarse, tf.constant(2.0 ** (1 - bits)), bits)
        both = tf.stack([tf.reduce_sum(coarse), tf.reduce_sum(fine)])
        return tf.where(tf.equal(sum(copy), 0), both, tf.zeros_like(both))

    scale, parts = on.impl.allreduce(on.map(largest, *grads), axes, "MAX"), []
    with tf.name_scope(ON_GRID):
        for grad, split in zip(grads, splits, strict=True):
            copy = (on.impl.laid_out_pcoord(axis) for axis in axes if axis not in split)
            parts.append(on.map(add_up, grad, scale, *copy))
    both = sums.across(on, on.map(lambda *xs: tf.add_n(xs), *parts), axes)
    return on.map(lambda x, scale: to_float32(x[0] + x[1]) * tf.square(scale[0]), both, scale)


def global_norm(on: Devices, grads: list[LaidOut], weights: list[SlicedVariable]) -> LaidOut:
    """The L2 norm of all gradients together. A replicated weight counts only once."""
    splits = [[on.impl.axis_index(axis) for axis in weight.partition.cut_by] for weight in weights]
    axes = sorted({axis for split in splits for axis in split})
    copies = [math.prod(on.impl.shape[a].size for a in axes if a not in split) for split in splits]

    if on.target.exact:
        return on.map(tf.sqrt, _exact_squares(on, grads, splits))

    def squares(*grads: tf.Tensor) -> tf.Tensor:
        halves = tf.stack([tf.nn.l2_loss(grad) for grad in grads])
        return tf.reduce_sum(halves * [2 / count for count in copies])

    return on.map(tf.sqrt, on.pending(on.map(squares, *grads), axes))


class Collect(Op):
    """Reduces a gradient to the slices that its weight is stored in, and sums microbatches.

    All-reduces over the mesh axes that do not split the weight are deferred until the `last`
    microbatch. The output has the shape of the stored slices, so only `Update` can read it.
    """

    runs_early = True

    def __init__(
        self, grad: mtf.Tensor, weight: mtf.Variable, total: mtf.Variable | None, last: bool
    ) -> None:
        super().__init__("collect", [grad], [like(grad)] if last else [])
        self._weight, self._total = weight, total

    def zeros_to_reduce(self, on: Devices, tokens: Dims) -> LaidOut | None:
        """Zeros in the shape of the output's slices, or None if it needs no all-reduce.

        It needs one if a mesh axis splits the dimensions `tokens` but not the stored weight.
        """
        variable = on.variable(self._weight)
        axes = set(on.axes(tokens)) - set(storage_axes(on, variable))
        return on.map(tf.zeros, variable.partition.slice_shape) if axes else None

    def lower(self, lowering: mtf.Lowering) -> None:
        on = Devices(lowering.mesh_impl(self))
        grad, axes = unreduced(on.map_linear(to_float32, lowering.tensors[self.inputs[0]]))
        grad, axes = on.scattered(grad, axes, on.variable(self._weight).storage_cuts)
        if on.target.exact:
            grad = on.map(sums.without_negative_zero, grad)
        if self._total is not None:
            total = on.variable(self._total)
            if self.outputs:
                grad = on.map(tf.add, grad, total.read())
                # `tf.zeros_like` would be folded into constants as large as the weights.
                total.assign(on.map(lambda x: tf.raw_ops.ZerosLike(x=x), grad))
            else:
                total.add(grad)
        if self.outputs:
            lowering.tensors[self.output] = on.pending(grad, axes)

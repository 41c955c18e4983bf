"""Sums over dimensions that a layout may split. Operations take all such sums through `total`.

By default each device sums its own terms, and the all-reduce is deferred. In exact mode the factors
are rounded to the same grid on all devices, as `program.exact` describes, and the all-reduce is in
float64. A sum within one device's slice does not need this module, since the back end makes it
exact.

Throughout, `axes` are axes of a slice, and `over` are the mesh axes that split them.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from meshformer.compat import tf
from meshformer.ops.base import Devices, LaidOut, to_float32
from meshformer.ops.fusion import fused
from meshformer.program.exact import (
    EXPONENT_MASK,
    LEAST_SCALE,
    ON_GRID,
    PEAKED_BITS,
    grid_bits,
    shift_of,
)


class Factor(NamedTuple):
    """One operand of a sum of products, with the `axes` of its slice that are summed.

    `split_by` gives the mesh axes that split those, if they differ from the axes of the all-reduce.
    """

    value: LaidOut
    axes: Sequence[int]
    split_by: Sequence[int] = ()


def slice_scale(x: tf.Tensor, axes: Sequence[int]) -> tf.Tensor:
    """Returns the largest magnitude along `axes`, rounded down to a power of two.

    The reduced axes are kept, with size 1.
    """
    return _slice_scale(x, tuple(axes))


@fused
def _slice_scale(x: tf.Tensor, axes: tuple[int, ...]) -> tf.Tensor:
    largest = tf.reduce_max(tf.abs(to_float32(x)), list(axes), keepdims=True)
    power = tf.bitcast(tf.bitcast(largest, tf.int32) & EXPONENT_MASK, tf.float32)
    return tf.maximum(power, LEAST_SCALE)


def scale_of(on: Devices, factor: Factor, over: Sequence[int]) -> LaidOut:
    """Returns a factor's `slice_scale` across all devices along the mesh axes `over`."""
    return on.impl.allreduce(on.map(slice_scale, *factor[:2]), factor.split_by or over, "MAX")


@fused
def on_grid(x: tf.Tensor, scale: tf.Tensor, bits: int) -> tf.Tensor:
    """Returns `x` as float64, rounded to a multiple of `2 * scale / 2 ** bits`."""
    shift = tf.cast(scale, tf.float64) * shift_of(bits)
    return (tf.cast(x, tf.float64) + shift) - shift


def term_count(on: Devices, shape: Sequence[int], over: Sequence[int]) -> int:
    """Returns a sum's number of terms, if each device along `over` has a slice of this `shape`."""
    return math.prod([*shape, *(on.impl.shape[axis].size for axis in over)])


@fused
def without_negative_zero(x: tf.Tensor) -> tf.Tensor:
    """Replaces -0 by 0, since the sign of a zero can still depend on the order of an exact sum."""
    return tf.where(tf.equal(x, 0), tf.zeros([], x.dtype), x)


def across(on: Devices, wide: LaidOut, over: Sequence[int]) -> LaidOut:
    """All-reduces float64 terms that lie on one grid, so that their sum is exact."""
    with tf.name_scope(ON_GRID):
        return on.impl.allreduce(wide, over, "SUM")


def rounded(on: Devices, wide: LaidOut, over: Sequence[int], dtype: tf.DType) -> LaidOut:
    """All-reduces an exact float64 sum, and only then rounds it to `dtype`."""
    wide = across(on, wide, over)
    return on.map(lambda x: without_negative_zero(tf.cast(to_float32(x), dtype)), wide)


def total(
    on: Devices,
    add_up: Callable[..., tf.Tensor],
    over: Sequence[int],
    *factors: Factor,
    others: Sequence[LaidOut] = (),
    terms: int = 0,
    is_peaked: bool = False,
) -> LaidOut:
    """Returns the sum of the products of the `factors` across all devices along `over`.

    `add_up` sums one device's terms. It takes that device's slices of the factors, in any float
    type, followed by those of `others`. The result has the type of the factors.

    Only exact mode uses the last two arguments. `terms` is the number of terms on all devices, and
    is needed only if the first factor lacks one of the summed axes. `is_peaked` says that the first
    factor is like a probability distribution: see `PEAKED_BITS`.
    """
    if not on.target.exact:
        return on.pending(on.map(add_up, *(x.value for x in factors), *others), over)
    shape, dtype = factors[0].value.slice_shape, on.dtype(factors[0].value)
    terms = terms or term_count(on, [shape[axis] for axis in factors[0].axes], over)
    bits: Sequence[int]
    if is_peaked:
        magnitudes = on.map(lambda x: tf.abs(to_float32(x)), factors[0].value)
        mass = reduce(on, magnitudes, factors[0].axes, over, keepdims=True)
        scales, bits = [on.map(slice_scale, mass, []), scale_of(on, factors[1], over)], PEAKED_BITS
    else:
        scales = [scale_of(on, x, over) for x in factors]
        bits = [grid_bits(terms, len(factors))] * len(factors)
    wide = [on.map(on_grid, x.value, *grid) for x, *grid in zip(factors, scales, bits, strict=True)]
    with tf.name_scope(ON_GRID):
        return rounded(on, on.map(add_up, *wide, *others), over, dtype)


def reduce(
    on: Devices, x: LaidOut, axes: Sequence[int], over: Sequence[int], keepdims: bool = False
) -> LaidOut:
    """Sums `x` along its `axes`, and across the devices along the mesh axes `over`."""
    return total(on, lambda x: tf.reduce_sum(x, list(axes), keepdims), over, Factor(x, axes))


@fused
def _sum_of(terms: Callable[..., tf.Tensor], axes: tuple[int, ...], *xs: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(terms(*xs), list(axes))


def reduce_map(
    on: Devices,
    terms: Callable[..., tf.Tensor],
    xs: Sequence[LaidOut],
    axes: Sequence[int],
    over: Sequence[int],
) -> LaidOut:
    """Applies `reduce` to the elementwise function `terms(*xs)`, fused except in exact mode."""
    if on.target.exact:
        return reduce(on, on.map(terms, *xs), axes, over)
    return on.pending(on.map(_sum_of, terms, tuple(axes), *xs), over)


def selected(on: Devices, x: LaidOut, over: Sequence[int]) -> LaidOut:
    """Sums `x` over mesh axes, where each entry is nonzero on at most one device.

    Such a sum cannot round, so exact mode needs no grid for it.
    """
    if not (on.target.exact and over and (dtype := on.dtype(x)).is_floating):
        return on.pending(x, over)
    return on.map(tf.cast, across(on, on.map(tf.cast, x, tf.float64), over), dtype)

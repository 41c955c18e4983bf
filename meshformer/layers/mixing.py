"""Two ways for a layer to read earlier positions, in training or decoding and on any mesh.

Both restart with each example of a packed row, work where the length is split, and use the cache
when decoding. `Context.shift` and `Context.carry` call them.
"""

from meshformer import ops
from meshformer.compat import mtf, tf
from meshformer.layers.cache import Cache
from meshformer.ops.graph import refuse_in_exact_mode


def _shifted(x: mtf.Tensor, by: int, length: mtf.Dimension) -> mtf.Tensor:
    """Shifts `x` by `by` positions to the right, and fills the start with zeros."""
    return mtf.shift(x, by, length, wrap=False) if by < length.size else mtf.zeros_like(x)


def times(x: mtf.Tensor, factor: mtf.Tensor) -> mtf.Tensor:
    """Multiplies `x` by `factor`, and keeps the type and the shape of `x`."""
    return mtf.multiply(x, mtf.cast(factor, x.dtype), output_shape=x.shape)


def _has_earlier(position: mtf.Tensor, segment: mtf.Tensor | None, by: int) -> mtf.Tensor:
    """Whether the token `by` places before each one belongs to the same example."""
    if segment is None:
        return mtf.greater_equal(position, by)
    # The shift fills with zeros, so 1 is added to tell those from segment 0, which is padding.
    return mtf.equal(_shifted(segment + 1, by, segment.shape[-1]), segment + 1)


def shift(
    name: str,
    x: mtf.Tensor,
    by: int,
    position: mtf.Tensor,
    segment: mtf.Tensor | None,
    cache: Cache | None,
) -> mtf.Tensor:
    """Implements `Context.shift`."""
    if cache:
        cache.remember(name, x, any_step=True)
        if (earlier := cache.earlier(name, by)) is not None:
            return ops.transpose(earlier, x.shape.dims)
    moved = _shifted(x, by, position.shape[-1])
    return moved if segment is None else times(moved, _has_earlier(position, segment, by))


def carry(
    name: str,
    x: mtf.Tensor,
    decay: mtf.Tensor | float,
    position: mtf.Tensor,
    segment: mtf.Tensor | None,
    cache: Cache | None,
) -> mtf.Tensor:
    """Implements `Context.carry`.

    The recurrence is linear, so it is a parallel scan: log2(length) shifts, each twice as far as
    the one before.
    """
    refuse_in_exact_mode(x.graph, f"context.carry({name!r})", "adds in another order when decoding")
    length, state = position.shape[-1], ops.cast(x, tf.float32)
    continues = mtf.cast(_has_earlier(position, segment, 1), tf.float32)
    decay = continues * (ops.cast(decay, tf.float32) if isinstance(decay, mtf.Tensor) else decay)
    if cache and (before := cache.previous(name)) is not None:
        is_first = mtf.equal(mtf.range(x.mesh, length, tf.int32), 0)
        state += times(mtf.broadcast(before, x.shape), decay * mtf.cast(is_first, tf.float32))
    for reach in (2**power for power in range((length.size - 1).bit_length())):
        state += times(_shifted(state, reach, length), decay)
        decay *= _shifted(decay, reach, length)
    if cache:
        cache.remember(name, state, any_step=True)
    return ops.cast(state, x.dtype)

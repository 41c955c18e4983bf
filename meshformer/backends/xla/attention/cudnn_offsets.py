"""cuDNN's attention for packed rows, which passes each segment as a sequence at an offset.

cuDNN has a fixed number of slots for sequences, and reserves scratch memory for each slot as if its
sequence had the maximum length. So the segments are sorted by length into tiers, with one call for
each tier. Fewer than 8 segments can be longer than an eighth of their row, fewer than 64 longer
than a 64th, and so on. Each tier therefore has eight times as many slots as the one before, each an
eighth as long, and needs the same scratch memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from meshformer.backends.xla.attention.base import Array, Kernel, Segments, jnp
from meshformer.backends.xla.attention.cudnn import Cudnn, swapped
from meshformer.backends.xla.runtime import jax
from meshformer.program.attention import SLOTS, Block

# cuDNN works on tiles of at least this many tokens, so a tier of shorter sequences saves nothing.
_SHORTEST = 64


def _view(block: Block, tier: int) -> Block:
    """Describes the batch as more and shorter rows, which tells cuDNN a tier's maximum length.

    Offsets count from the start of the batch, so a sequence may run on into the next of these rows.
    """
    parts = SLOTS**tier
    return block._replace(
        rows=block.rows * parts,
        length=math.ceil(block.length / parts),
        memory_length=math.ceil(block.memory_length / parts),
    )


def _as_rows(x: Array, rows: int, length: int) -> Array:
    """Reshapes the tokens into `rows` of `length`, padding or cutting the end of the batch."""
    tokens = x.reshape(-1, *x.shape[2:])[: rows * length]
    tokens = jnp.pad(tokens, [(0, rows * length - len(tokens)), (0, 0), (0, 0)])
    return tokens.reshape(rows, length, *x.shape[2:])


class _Tier:
    """The segments for one call to cuDNN: those in one range of lengths, with queries and keys.

    Each row has a place for every segment id from 1 on, and a last place for its padding. The
    tier's segments from all rows are moved to its first slots. In the lists of two arrays, side 0
    describes the queries and side 1 the keys.
    """

    def __init__(self, block: Block, segments: Segments, tier: int, tiers: int) -> None:
        self._block, self.view, self._places = block, _view(block, tier), SLOTS**tiers
        self._place = [jnp.where(ids > 0, ids, self._places) - 1 for ids in segments]
        sizes = [(place[..., None] == jnp.arange(self._places)).sum(1) for place in self._place]
        self._starts, self._sizes = [size.cumsum(1) - size for size in sizes], sizes
        self._used, slots = (sizes[0] > 0) & (sizes[1] > 0) & self._fits(self.view), SLOTS
        if tier + 1 < tiers:
            self._used, slots = self._used & ~self._fits(_view(block, tier + 1)), block.most_slots
        self._order = jnp.argsort(~self._used.ravel(), stable=True)[: self.view.rows * slots]

    def _fits(self, view: Block) -> Array:
        return (self._sizes[0] <= view.length) & (self._sizes[1] <= view.memory_length)

    def _listed(self, values: Array, otherwise: int) -> Array:
        """Puts one value for each segment into its slot, and `otherwise` into unused slots."""
        return jnp.where(self._used, values, otherwise).ravel()[self._order].astype(jnp.int32)

    def operands(self) -> dict[str, Array]:
        """cuDNN's sequence lengths and offsets for this tier.

        Offsets count elements from the start of the batch, and the last ones are the batch's size.
        """
        block, rows, operands = self._block, self.view.rows, {}
        sides = {"q": (block.length, block.heads), "kv": (block.memory_length, block.memory_heads)}
        for index, (side, (length, heads)) in enumerate(sides.items()):
            first, end = jnp.arange(block.rows)[:, None] * length, block.rows * length
            offsets = self._listed(first + self._starts[index], end)
            offsets = jnp.pad(offsets, (0, rows), constant_values=end) * heads * block.d_kv
            operands[f"{side}_offsets"] = offsets.reshape(rows, -1)
            operands[f"{side}_seqlen"] = self._listed(self._sizes[index], 0).reshape(rows, -1)
        return operands

    def viewed(self, queries: Sequence[Array], keys: Sequence[Array] = ()) -> list[Array]:
        """Reshapes arrays of the queries' side and the keys' side as cuDNN takes this tier."""
        view = self.view
        sides = (queries, view.length), (keys, view.memory_length)
        return [_as_rows(swapped(x), view.rows, length) for xs, length in sides for x in xs]

    def restored(self, x: Array, like: Array) -> Array:
        """Undoes `viewed` for one result."""
        return swapped(_as_rows(x, like.shape[0], like.shape[2]))

    def over(self, earlier: Array | None, x: Array, side: int) -> Array:
        """Takes this tier's tokens from `x`, and the others from the results of `earlier` tiers."""
        if earlier is None:
            return x
        own = jnp.take_along_axis(self._used, self._place[side], 1)
        return jnp.where(jnp.expand_dims(own, (1, *range(3, x.ndim))), x, earlier)

    def by_row(self, log_sum: Array) -> Array:
        """Moves log sums from cuDNN's [sequences, heads, length] to their places in the rows."""
        place, number = self._place[0], (self._used.cumsum() - 1).reshape(self._used.shape)
        position = jnp.arange(place.shape[1]) - jnp.take_along_axis(self._starts[0], place, 1)
        return log_sum[jnp.take_along_axis(number, place, 1), :, position].swapaxes(1, 2)

    def by_sequence(self, log_sum: Array) -> Array:
        """The inverse of `by_row`: each sequence's log sums start at position 0."""
        position = self._starts[0].ravel()[self._order, None] + jnp.arange(self.view.length)
        rows = self._order[:, None] // self._places
        return log_sum[rows, :, jnp.minimum(position, self._block.length - 1)].swapaxes(1, 2)


@dataclass(frozen=True)
class CudnnByOffsets(Cudnn):
    """Attention for up to `SLOTS**tiers` segments in a row, on Hopper GPUs and later.

    It computes no scores between different segments.
    """

    tiers: int

    @staticmethod
    def tiers_for(segments: int) -> int:
        return next(tiers for tiers in range(1, segments + 1) if segments <= SLOTS**tiers)

    def for_trial(self) -> tuple[Kernel, int]:
        # A third tier works like the second, and testing it would need long rows.
        tiers = min(self.tiers, 2)
        return replace(self, tiers=tiers), SLOTS**tiers

    def __str__(self) -> str:
        return "cuDNN by offsets"

    def _mask_refusal(self, block: Block) -> str | None:
        if block.rows * block.heads * block.d_kv * max(block.length, block.memory_length) >= 2**31:
            return "a batch this large"
        if block.causal and not block.shared:
            return "masked keys"
        last = _view(block, self.tiers - 1)
        if self.tiers > 1 and min(last.length, last.memory_length) < _SHORTEST:
            return "this many segments in a row"
        return super()._mask_refusal(block)

    def _tiers(self, block: Block, segments: Segments) -> list[_Tier]:
        return [_Tier(block, segments, tier, self.tiers) for tier in range(self.tiers)]

    def forward(self, block: Block, segments: Segments, *qkv: Array) -> tuple[Array, Array]:
        (q, *kv), y, log_sum = qkv, None, None
        for tier in self._tiers(block, segments):
            more = self._operands(block, segments) | tier.operands()
            part, sums = self._call(tier.view, *tier.viewed([q], kv), **more)
            y = tier.over(y, tier.restored(part, q), 0)
            log_sum = tier.over(log_sum, tier.by_row(sums), 0)
        return y, log_sum

    def backward(self, block: Block, segments: Segments, *arrays: Array) -> tuple[Array, ...]:
        """Computes the gradients. A large block runs in pieces, which share scratch memory."""
        if (piece := block.piece()) == block:
            return self._gradients(block, segments, *arrays)
        count = block.rows * block.memory_heads // piece.rows
        ids = (x.repeat(block.memory_heads, 0).reshape(count, piece.rows, -1) for x in segments)
        parts = [x.reshape(count, piece.rows, -1, *x.shape[2:]) for x in arrays]
        grads = jax.lax.map(lambda xs: self._gradients(piece, *xs), (Segments(*ids), *parts))
        return tuple(grad.reshape(x.shape) for grad, x in zip(grads, arrays[3:], strict=True))

    def _gradients(self, block: Block, segments: Segments, *arrays: Array) -> tuple[Array, ...]:
        (dy, y, log_sum, q, *kv), grads = arrays, [None] * 3
        for tier in self._tiers(block, segments):
            more = self._operands(block, segments) | tier.operands()
            kept = tier.by_sequence(log_sum), *tier.viewed([y, dy])
            parts = self._call(tier.view, *tier.viewed([q], kv), *kept, **more)
            grads = [
                tier.over(earlier, tier.restored(part, x), side)
                for earlier, part, x, side in zip(grads, parts, (q, *kv), (0, 1, 1), strict=True)
            ]
        return tuple(grads)

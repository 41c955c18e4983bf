"""Sorts one device's tokens by expert into tiles of rows, and loops over those tiles.

As in MegaBlocks, each expert's rows are padded to whole tiles, and its last tile may have a smaller
size. Loops run only the tiles in use. So all shapes are static, and yet the work is proportional to
the number of tokens. On an accelerator, a tile instead holds the rows of many experts, for a
grouped matrix product.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from meshformer.compat import expect_trips, tf, tf2xla
from meshformer.ops.base import to_float32
from meshformer.ops.routing import queue_positions

Tensors: TypeAlias = tuple[tf.Tensor, ...]


class Tiles(NamedTuple):
    """All tiles of one device, sorted by size with the largest first."""

    # For each size of tile, the index after the last tile of that size.
    ends: tf.Tensor
    # Each tile's `Tile.expert`.
    experts: tf.Tensor
    choices: tf.Tensor


class Tile(NamedTuple):
    """The tile that one iteration of the loop works on."""

    # The index of the tile's first row, if all tiles were concatenated.
    start: tf.Tensor
    # The index of the tile's expert or, for a grouped product, each expert's number of rows.
    expert: tf.Tensor
    # For each row: the token that it reads, and the token and the choice that its results are added
    # to. A padding row reads the last token, and adds to a spare token and choice after the last.
    sources: tf.Tensor
    tokens: tf.Tensor
    choices: tf.Tensor


class Buffers:
    """Reads and updates a few rows of a large tensor in a loop, without copying it, under XLA."""

    def zeros(self, shape: Sequence[int], dtype: tf.DType = tf.float32) -> tf.Tensor:
        return tf.zeros(shape, dtype)

    def take(self, x: tf.Tensor, start: tf.Tensor, count: int) -> tf.Tensor:
        # For `tf.slice`, the tracer would try to work out `start`, by running the loops before it.
        corner, shape = tf.stack([start, *[0] * (x.shape.rank - 1)]), [count, *x.shape[1:]]
        return tf.reshape(tf2xla().dynamic_slice(x, corner, shape), shape)

    def take_one(self, x: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
        return tf.squeeze(self.take(x, index, 1), 0)

    def add(self, total: tf.Tensor, rows: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        return tf.tensor_scatter_nd_add(total, rows[:, None], to_float32(x))

    def add_one(self, total: tf.Tensor, index: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        x = self.take_one(total, index) + tf.cast(x, total.dtype)
        return tf2xla().dynamic_update_slice(total, x[None], tf.stack([index, 0, 0]))

    def put(self, rows: tf.Tensor, start: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        """Writes `x` into `rows` from the row `start` on. Those rows must still be zeros."""
        return tf2xla().dynamic_update_slice(rows, x, tf.stack([start, 0]))


class InPlaceBuffers(Buffers):
    """`Buffers` for TensorFlow's runtime, whose usual scatter copies its whole input on a CPU."""

    def zeros(self, shape: Sequence[int], dtype: tf.DType = tf.float32) -> tf.Tensor:
        return tf.raw_ops.Empty(shape=list(shape), dtype=dtype, init=True)

    def take(self, x: tf.Tensor, start: tf.Tensor, count: int) -> tf.Tensor:
        return tf.reshape(x[start : start + count], [count, *x.shape[1:]])

    def add(self, total: tf.Tensor, rows: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.InplaceAdd(x=total, i=rows, v=tf.cast(x, total.dtype))

    def add_one(self, total: tf.Tensor, index: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        return self.add(total, index[None], x[None])

    def put(self, rows: tf.Tensor, start: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        return self.add(rows, start + tf.range(x.shape[0]), x)


@dataclass(frozen=True)
class TilePlan:
    """The sizes of one device's tiles, and the loop over them.

    Each of the `tokens` chooses `top_k` of the `experts`, and the device holds `num_local` of
    those. `tile_rows` is the target's smallest and largest useful size of a tile.
    """

    tokens: int
    top_k: int
    experts: int
    num_local: int
    tile_rows: tuple[int, int]
    buffers: Buffers

    @property
    def _expected_rows(self) -> float:
        """The number of rows that this device's experts get if all experts have the same load."""
        return self.tokens * self.top_k * self.num_local / self.experts

    @property
    def sizes(self) -> list[int]:
        """The numbers of rows that a tile may have, largest first.

        Tiles should not be too small, because each one reads all of its expert's weights.
        """
        share, (least, most) = self.tokens * self.top_k / self.experts, self.tile_rows
        rows = min(most, max(share, min(least, 4 * share), 1))
        largest = min(self.tokens, 2 ** math.floor(math.log2(rows)))
        return [largest // part for part in (1, 2, 4) if part == 1 or largest // part >= least]

    @property
    def _upper_bounds(self) -> tuple[int, int]:
        """The largest number of tiles, and of rows in all tiles, that any routing can need."""
        rows, (largest, *smaller) = self.tokens * min(self.top_k, self.num_local), self.sizes
        started = min(rows, self.num_local)
        padding = largest - smaller[0] if smaller else largest
        return rows // largest + started, rows + started * padding

    def sort(self, experts: tf.Tensor) -> Tiles:
        """Sorts the choices into tiles, given each one's index among the local `experts`, or -1."""
        most, largest = self._upper_bounds[0], self.sizes[0]
        counts = tf.math.unsorted_segment_sum(tf.ones_like(experts), experts, self.num_local)
        tiles = (counts + largest - 1) // largest
        ends = tf.cumsum(tiles)
        rows = tf.gather(ends - tiles, tf.maximum(experts, 0)) * largest + queue_positions(experts)
        choices = tf.math.unsorted_segment_sum(
            tf.range(experts.shape[0]) + 1, tf.where(experts >= 0, rows, -1), most * largest
        )
        choices = tf.reshape(choices - 1, [most, -1])
        owners = tf.searchsorted(ends, tf.range(most), "right")
        # `needs` is [tiles, sizes], with a 1 where the tile's rows do not fit the next smaller
        # size. For the smallest size, it says whether the tile has any rows.
        needs = tf.cast(tf.gather(choices, [*self.sizes[1:], 0], axis=1) >= 0, tf.int32)
        order = tf.argsort(-tf.reduce_sum(needs, 1), stable=True)
        return Tiles(tf.reduce_sum(needs, 0), tf.gather(owners, order), tf.gather(choices, order))

    def loop(
        self, parts: Sequence[tf.Tensor], iteration: Callable[..., Tensors], *sums: tf.Tensor
    ) -> Tensors:
        """Runs `sums = iteration(tile, *sums)` for each tile in use. `parts` is a `Tiles`."""
        tiles, take = Tiles(*parts), self.buffers.take_one
        all_choices = tf.where(tiles.choices < 0, self.tokens * self.top_k, tiles.choices)

        def body(
            size: int, number: tf.Tensor, start: tf.Tensor, sums: Tensors
        ) -> tuple[tf.Tensor, tf.Tensor, Tensors]:
            choices = take(all_choices, number)[:size]
            tokens = choices // self.top_k
            rows = tf.minimum(tokens, self.tokens - 1), tokens, choices
            return (
                number + 1,
                start + size,
                iteration(Tile(start, take(tiles.experts, number), *rows), *sums),
            )

        return self._repeat(tiles, body, (0, 0, sums))[2]

    def _repeat(self, tiles: Tiles, body: Callable[..., tuple], state: tuple) -> tuple:
        """Runs `state = body(size, *state)` for each tile in use. `state[0]` counts the tiles."""
        for size, end in zip(self.sizes, tf.unstack(tiles.ends), strict=True):
            state = tf.while_loop(
                lambda number, *_, end=end: number < end,
                functools.partial(body, size),
                state,
                parallel_iterations=1,
            )
            expect_trips(state[0], self._expected_rows / size if size == self.sizes[0] else 0)
        return state

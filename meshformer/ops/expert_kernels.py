"""The forward and backward passes of one device's dropless experts, a tile at a time."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from meshformer.compat import tf
from meshformer.ops.activation import Activation, activated, apply_activation
from meshformer.ops.base import as_rows, to_float32
from meshformer.ops.fusion import fused
from meshformer.ops.routing import queue_positions
from meshformer.ops.tiles import Tensors, Tile, TilePlan, Tiles
from meshformer.program.grouped_product import GroupedProduct

# If the experts are split, a tile for a grouped product has this many times the expected number of
# rows, so that one tile is usually enough.
_HEADROOM = 1.25


class Projection(NamedTuple):
    """One linear layer of all the experts: `x @ kernel + bias + x @ a.T @ b.T`.

    The first dimensions of each part index the experts. `a` and `b` are a LoRA adapter.
    """

    kernel: Any
    bias: Any = None
    a: Any = None
    b: Any = None

    def map(self, fn: Callable[[Any], Any]) -> "Projection":
        return Projection(*(None if x is None else fn(x) for x in self))


def parts_of(projections: Sequence[Projection]) -> list[Any]:
    """Returns the tensors of all `projections` as one flat list, without those that are None."""
    return [x for projection in projections for x in projection if x is not None]


def with_parts(projections: Sequence[Projection], parts: Sequence[Any]) -> list[Projection]:
    """Undoes `parts_of`: puts the flat list `parts` into the structure of `projections`."""
    given = iter(parts)
    return [projection.map(lambda _: next(given)) for projection in projections]


def _padded_gates(gates: tf.Tensor) -> tf.Tensor:
    """Flattens the gates of all choices, and appends a gate of zero for a tile's padding."""
    return tf.concat([tf.reshape(gates, [-1]), [0.0]], 0)


@fused
def _gated(x: tf.Tensor, gates: tf.Tensor) -> tf.Tensor:
    return to_float32(x) * gates[:, None]


@fused
def _through_gates(
    activation: Activation, dhidden: tf.Tensor, gates: tf.Tensor, *linear: tf.Tensor
) -> tuple[tf.Tensor, ...]:
    """Returns the hidden units times the `gates`, and the gradients of `gates` and of `linear`.

    `linear` holds the inputs of the activation.
    """
    inputs = [tf.identity(x) for x in (gates, *linear)]
    hidden = to_float32(apply_activation(activation, *inputs[1:])) * inputs[0][:, None]
    return tf.cast(hidden, dhidden.dtype), *tf.gradients(hidden, inputs, to_float32(dhidden))


@dataclass(frozen=True)
class TileKernel(TilePlan):
    """Runs one device's experts in a loop over tiles, each of which belongs to one expert.

    If the forward pass `saves` the inputs of the activation, the backward pass does not recompute
    them.
    """

    activation: Activation
    saves: bool

    def _weights(self, tile: Tile, stack: tf.Tensor) -> tf.Tensor:
        """Returns the part of all experts' weights, `stack`, that `_product` needs for a tile."""
        return self.buffers.take_one(stack, tile.expert)

    def _product(
        self, tile: Tile, x: tf.Tensor, weights: tf.Tensor, transposed: bool = False
    ) -> tf.Tensor:
        """Multiplies each row of `x` by its expert's weights."""
        return tf.matmul(x, weights, transpose_b=transposed)

    def _add_gradient(self, tile: Tile, total: tf.Tensor, x: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        """Adds a tile's `x.T @ dy` to its expert's entry of `total`, a gradient of weights."""
        return self.buffers.add_one(total, tile.expert, tf.matmul(x, dy, transpose_a=True))

    def _with_bias(self, tile: Tile, y: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        return y + bias

    def _add_bias_gradient(self, tile: Tile, total: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        return self._add_gradient(tile, total, tf.ones([dy.shape[0], 1], dy.dtype), dy)

    def _by_expert(self, projection: Projection) -> Projection:
        """Reshapes each part to [experts, rows, columns]. A bias has one row."""
        if projection.bias is not None:
            projection = projection._replace(bias=projection.bias[..., None, :])
        return projection.map(lambda x: tf.reshape(x, [self.num_local, *x.shape[-2:]]))

    def _for_tile(self, tile: Tile, stacks: Projection) -> Projection:
        return stacks.map(functools.partial(self._weights, tile))

    def _project(self, tile: Tile, x: tf.Tensor, own: Projection) -> tf.Tensor:
        y = self._product(tile, x, own.kernel)
        if own.bias is not None:
            y = self._with_bias(tile, y, own.bias)
        if own.a is not None:
            low = self._product(tile, x, own.a, transposed=True)
            y += self._product(tile, low, own.b, transposed=True)
        return y

    def _project_back(
        self, tile: Tile, dy: tf.Tensor, own: Projection
    ) -> tuple[tf.Tensor, tf.Tensor | None]:
        """Returns the gradient of a projection's input `x`, and that of `x @ a.T` or None."""
        dx = self._product(tile, dy, own.kernel, transposed=True)
        if own.a is None:
            return dx, None
        dlow = self._product(tile, dy, own.b)
        return dx + self._product(tile, dlow, own.a), dlow

    def _add_gradients(
        self,
        tile: Tile,
        totals: Projection,
        own: Projection,
        x: tf.Tensor,
        dy: tf.Tensor,
        dlow: tf.Tensor | None,
    ) -> Projection:
        """Adds a tile's terms to those of a projection's gradients, `totals`, that are not None."""
        kernel, bias, a, b = totals
        if kernel is not None:
            kernel = self._add_gradient(tile, kernel, x, dy)
        if bias is not None:
            bias = self._add_bias_gradient(tile, bias, dy)
        if a is not None:
            a = self._add_gradient(tile, a, dlow, x)
        if b is not None:
            b = self._add_gradient(tile, b, dy, self._product(tile, x, own.a, transposed=True))
        return Projection(kernel, bias, a, b)

    def forward(
        self, tiles: Tiles, x: tf.Tensor, gates: tf.Tensor, projections: Sequence[Projection]
    ) -> Tensors:
        """Returns the float32 result and then, if it `saves` them, the inputs of the activation.

        The first of the `projections` is the down projection, and the others are the up
        projections.
        """
        rows, (down, *ups) = as_rows(x), map(self._by_expert, projections)
        padded_gates = _padded_gates(gates)

        def iteration(tile: Tile, y: tf.Tensor, *kept: tf.Tensor) -> Tensors:
            inputs = tf.gather(rows, tile.sources)
            linear = [self._project(tile, inputs, self._for_tile(tile, up)) for up in ups]
            hidden = activated(self.activation, *linear)
            outputs = self._project(tile, hidden, self._for_tile(tile, down))
            gated = _gated(outputs, tf.gather(padded_gates, tile.choices))
            y = buffers.add(y, tile.tokens, gated)
            pairs = zip(kept, linear, strict=False)
            return y, *(buffers.put(stack, tile.start, part) for stack, part in pairs)

        buffers, shape = self.buffers, [self._upper_bounds[1], down.kernel.shape[1]]
        kept = [buffers.zeros(shape, x.dtype) for _ in ups if self.saves]
        y = buffers.zeros([self.tokens + 1, x.shape[-1]])
        y, *kept = self.loop(tiles, iteration, y, *kept)
        return tf.reshape(y[:-1], x.shape), *kept

    def backward(
        self,
        tiles: Tiles,
        kept: Sequence[tf.Tensor],
        dy: tf.Tensor,
        x: tf.Tensor,
        gates: tf.Tensor,
        projections: Sequence[Projection],
        trains: Sequence[bool],
    ) -> Tensors:
        """Returns the float32 gradients of `x`, of the `gates` and of the weights that train.

        `trains` has a flag for each tensor of `parts_of(projections)`. The gradient of a frozen
        weight is never computed. `kept` is what `forward` has saved, if anything.
        """
        rows, drows, stacks = as_rows(x), as_rows(dy), list(map(self._by_expert, projections))
        padded_gates = _padded_gates(gates)

        def trained(projections: Sequence[Projection]) -> list[Projection]:
            pairs = zip(parts_of(projections), trains, strict=True)
            return with_parts(projections, [x if is_trained else None for x, is_trained in pairs])

        def iteration(tile: Tile, dx: tf.Tensor, dgates: tf.Tensor, *sums: tf.Tensor) -> Tensors:
            given, doutputs = (tf.gather(source, tile.sources) for source in (rows, drows))
            ups = [self._for_tile(tile, up) for up in stacks[1:]]
            linear = [buffers.take(x, tile.start, given.shape[0]) for x in kept]
            linear = linear or [self._project(tile, given, up) for up in ups]
            down = self._for_tile(tile, stacks[0])
            dhidden, dlow = self._project_back(tile, doutputs, down)
            own_gates = tf.gather(padded_gates, tile.choices)
            hidden, dgate, *dlinear = _through_gates(self.activation, dhidden, own_gates, *linear)
            parts, factors = [], [(down, hidden, doutputs, dlow)]
            for up, dpart in zip(ups, dlinear, strict=True):
                dgiven, dlow = self._project_back(tile, dpart, up)
                parts.append(dgiven)
                factors.append((up, given, dpart, dlow))
            dx = buffers.add(dx, tile.tokens, tf.add_n(parts))
            dgates = buffers.add(dgates, tile.choices, dgate)
            pairs = zip(with_parts(trained(stacks), sums), factors, strict=True)
            totals = [self._add_gradients(tile, total, *own) for total, own in pairs]
            return dx, dgates, *parts_of(totals)

        buffers = self.buffers
        shapes = [[self.tokens + 1, x.shape[-1]], [self.tokens * self.top_k + 1]]
        shapes += [stack.shape for stack in parts_of(trained(stacks))]
        dx, dgates, *sums = self.loop(tiles, iteration, *map(buffers.zeros, shapes))
        grads, inputs = (dx[:-1], dgates[:-1], *sums), (x, gates, *parts_of(trained(projections)))
        return tuple(tf.reshape(d, like.shape) for d, like in zip(grads, inputs, strict=True))


@dataclass(frozen=True)
class GroupedKernel(TileKernel):
    """Runs all of a device's experts at once, with one grouped matrix product for each weight.

    The products are custom calls, which the back end implements. They avoid a loop whose length
    depends on the data, before each iteration of which a GPU waits for the host. If the device
    holds all the experts, there is one tile and no loop. If the experts are split, a device's
    number of rows depends on the routing, so it loops over as many tiles as it needs, which is
    usually one.
    """

    custom_call: Callable[..., list[tf.Tensor]]

    @property
    def _max_rows(self) -> int:
        return self.tokens * min(self.top_k, self.num_local)

    @property
    def sizes(self) -> list[int]:
        least = self.tile_rows[0]
        return [min(self._max_rows, math.ceil(_HEADROOM * self._expected_rows / least) * least)]

    @property
    def _upper_bounds(self) -> tuple[int, int]:
        tiles = math.ceil(self._max_rows / self.sizes[0])
        return tiles, tiles * self.sizes[0]

    def sort(self, experts: tf.Tensor) -> Tiles:
        """Sorts the choices by expert without padding, so an expert's rows may span two tiles."""
        (tiles, most), (size,) = self._upper_bounds, self.sizes
        bounds = tf.pad(
            tf.cumsum(tf.math.unsorted_segment_sum(tf.ones_like(experts), experts, self.num_local)),
            [[1, 0]],
        )
        rows = tf.gather(bounds, tf.maximum(experts, 0)) + queue_positions(experts)
        choices = tf.math.unsorted_segment_sum(
            tf.range(experts.shape[0]) + 1, tf.where(experts >= 0, rows, -1), most
        )
        within = tf.clip_by_value(bounds - size * tf.range(tiles)[:, None], 0, size)
        used = (bounds[-1:] + size - 1) // size
        return Tiles(used, within[:, 1:] - within[:, :-1], tf.reshape(choices - 1, [tiles, size]))

    def _repeat(self, tiles: Tiles, body: Callable[..., tuple], state: tuple) -> tuple:
        if self.num_local < self.experts:
            return super()._repeat(tiles, body, state)
        return body(self.sizes[0], tf.constant(0), tf.constant(0), state[2])

    def _weights(self, tile: Tile, stack: tf.Tensor) -> tf.Tensor:
        return stack

    def _members(self, tile: Tile, like: tf.Tensor) -> tf.Tensor:
        """Returns a [rows, experts] matrix with a one where a row belongs to an expert."""
        rows, ends = tf.range(like.shape[0])[:, None], tf.cumsum(tile.expert)
        return tf.cast((rows >= ends - tile.expert) & (rows < ends), like.dtype)

    def _with_bias(self, tile: Tile, y: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
        return y + tf.matmul(self._members(tile, y), bias[:, 0])

    def _add_bias_gradient(self, tile: Tile, total: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        return total + to_float32(tf.matmul(self._members(tile, dy), dy, transpose_a=True))[:, None]

    def _grouped(self, tile: Tile, x: tf.Tensor, y: tf.Tensor, result: tf.TensorSpec) -> tf.Tensor:
        widths = x.shape[1], result.shape[-1]
        product = GroupedProduct(
            x.dtype.name, x.shape[0], self.num_local, *widths, y.shape.rank == 2
        )
        operands = [x, y, tile.expert]
        return self.custom_call("grouped_product", operands, [result], product=product)[0]

    def _product(
        self, tile: Tile, x: tf.Tensor, weights: tf.Tensor, transposed: bool = False
    ) -> tf.Tensor:
        weights = tf.linalg.matrix_transpose(weights) if transposed else weights
        return self._grouped(
            tile, x, weights, tf.TensorSpec([x.shape[0], weights.shape[2]], x.dtype)
        )

    def _add_gradient(self, tile: Tile, total: tf.Tensor, x: tf.Tensor, dy: tf.Tensor) -> tf.Tensor:
        return total + self._grouped(tile, x, dy, tf.TensorSpec(total.shape, total.dtype))

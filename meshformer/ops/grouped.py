"""Experts without a capacity: tokens are sorted by expert, and multiplied a tile at a time.

As in MegaBlocks, each expert's rows are filled up to whole tiles. A loop runs the tiles that are in
use, so all shapes are fixed, and yet the work follows the tokens. Where one axis splits both
experts and tokens, the tokens are all-gathered and their results reduce-scattered.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from meshformer.compat import expect_turns, mtf, tf, tf2xla
from meshformer.ops.activation import activated, apply_activation
from meshformer.ops.base import Devices, LaidOut, Op, like, to_float32
from meshformer.ops.fusion import fused
from meshformer.ops.routing import local_experts, places_in_line
from meshformer.ops.variables import is_trained


class Tiles(NamedTuple):
    """How many are `used`, each one's expert, and [tiles, rows] of flattened choices, or -1."""

    used: tf.Tensor
    experts: tf.Tensor
    choices: tf.Tensor


class _Tile(NamedTuple):
    number: tf.Tensor
    expert: tf.Tensor
    # A row that only fills the tile reads the last token with a gate of zero, and adds its results
    # to a spare token and choice after the last.
    sources: tf.Tensor
    tokens: tf.Tensor
    choices: tf.Tensor
    gates: tf.Tensor


def _rows(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(x, [-1, x.shape[-1]])


class _Buffers:
    """Sums and stacks of which a loop changes a few rows at a time, and must not copy the rest."""

    def zeros(self, shape: Sequence[int], dtype: tf.DType = tf.float32) -> tf.Tensor:
        return tf.zeros(shape, dtype)

    def add(self, total: tf.Tensor, rows: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        return tf.tensor_scatter_nd_add(total, rows[:, None], to_float32(x))

    def add_one(self, total: tf.Tensor, index: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        x = total[index] + tf.cast(x, total.dtype)
        return tf2xla().dynamic_update_slice(total, x[None], tf.stack([index, 0, 0]))


class _InPlaceBuffers(_Buffers):
    """TensorFlow's own scatter copies its whole input on a CPU."""

    def zeros(self, shape: Sequence[int], dtype: tf.DType = tf.float32) -> tf.Tensor:
        return tf.raw_ops.Empty(shape=list(shape), dtype=dtype, init=True)

    def add(self, total: tf.Tensor, rows: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.InplaceAdd(x=total, i=rows, v=tf.cast(x, total.dtype))

    def add_one(self, total: tf.Tensor, index: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        return self.add(total, index[None], x[None])


@fused
def _gated(x: tf.Tensor, gates: tf.Tensor) -> tf.Tensor:
    return to_float32(x) * gates[:, None]


@fused
def _through_gates(
    activation: str, dhidden: tf.Tensor, gates: tf.Tensor, *linear: tf.Tensor
) -> tuple[tf.Tensor, ...]:
    """The gated hidden units, and the gradients of the gates and of the `linear` parts."""
    inputs = [tf.identity(x) for x in (gates, *linear)]
    hidden = to_float32(apply_activation(activation, *inputs[1:])) * inputs[0][:, None]
    return tf.cast(hidden, dhidden.dtype), *tf.gradients(hidden, inputs, to_float32(dhidden))


@dataclass(frozen=True)
class _Kernel:
    """One device's work: `tokens` choose `each` of `experts`, and it holds `held` of those."""

    tokens: int
    each: int
    experts: int
    held: int
    activation: str
    tile_rows: tuple[int, int]
    keeps: bool
    buffers: _Buffers

    @property
    def tile(self) -> int:
        """A quarter of an expert's even share, so that filling up adds about an eighth."""
        share, (least, most) = self.tokens * self.each / self.experts, self.tile_rows
        rows = min(most, max(share / 4, min(least, 2 * share), 1))
        return min(self.tokens, 2 ** round(math.log2(rows)))

    @property
    def most_tiles(self) -> int:
        rows = self.tokens * min(self.each, self.held)
        return min(
            rows // self.tile + min(rows, self.held), self.held * -(-self.tokens // self.tile)
        )

    def sort(self, experts: tf.Tensor) -> Tiles:
        """`experts` has each choice's among those held here, or -1."""
        counts = tf.math.unsorted_segment_sum(tf.ones_like(experts), experts, self.held)
        tiles = (counts + self.tile - 1) // self.tile
        ends = tf.cumsum(tiles)
        rows = tf.gather(ends - tiles, tf.maximum(experts, 0)) * self.tile + places_in_line(experts)
        choices = tf.math.unsorted_segment_sum(
            tf.range(experts.shape[0]) + 1,
            tf.where(experts >= 0, rows, -1),
            self.most_tiles * self.tile,
        )
        owners = tf.searchsorted(ends, tf.range(self.most_tiles), "right")
        return Tiles(ends[-1], owners, tf.reshape(choices - 1, [-1, self.tile]))

    def _loop(self, tiles: Tiles, gates: tf.Tensor, turn: Callable[..., Any], *sums: Any) -> Any:
        gates = tf.concat([tf.reshape(gates, [-1]), [0.0]], 0)
        all_choices = tf.where(tiles.choices < 0, self.tokens * self.each, tiles.choices)

        def body(number: tf.Tensor, sums: Any) -> Any:
            choices = all_choices[number]
            tokens = choices // self.each
            rows = tf.minimum(tokens, self.tokens - 1), tokens, choices, tf.gather(gates, choices)
            return number + 1, turn(_Tile(number, tiles.experts[number], *rows), *sums)

        end, sums = tf.while_loop(
            lambda number, _: number < tiles.used, body, (0, sums), parallel_iterations=1
        )
        expect_turns(end, self.tokens * self.each * self.held / self.experts / self.tile)
        return sums

    def _by_expert(self, kernels: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return [tf.reshape(x, [self.held, *x.shape[-2:]]) for x in kernels]

    def forward(self, tiles: Tiles, x: tf.Tensor, gates: tf.Tensor, *kernels: tf.Tensor) -> Any:
        """The float32 results and, if it `keeps` them, the products with each of the `ups`."""
        rows, (down, *ups) = _rows(x), self._by_expert(kernels)

        def turn(tile: _Tile, y: tf.Tensor, *kept: tf.Tensor) -> Any:
            inputs = tf.gather(rows, tile.sources)
            linear = [tf.matmul(inputs, up[tile.expert]) for up in ups]
            outputs = tf.matmul(activated(self.activation, *linear), down[tile.expert])
            y, pairs = (
                buffers.add(y, tile.tokens, _gated(outputs, tile.gates)),
                zip(kept, linear, strict=False),
            )
            return y, *(buffers.add_one(stack, tile.number, part) for stack, part in pairs)

        buffers, shape = self.buffers, [self.most_tiles, self.tile, down.shape[1]]
        kept = [buffers.zeros(shape, x.dtype) for _ in ups if self.keeps]
        y = buffers.zeros([self.tokens + 1, x.shape[-1]])
        y, *kept = self._loop(tiles, gates, turn, y, *kept)
        return tf.reshape(y[:-1], x.shape), *kept

    def backward(
        self,
        tiles: Tiles,
        kept: list[tf.Tensor],
        dy: tf.Tensor,
        inputs: list[tf.Tensor],
        count: int,
    ) -> tuple[tf.Tensor, ...]:
        """Float32 gradients of the first `count` of the forward pass's `inputs`."""
        x, gates, *kernels = inputs
        rows, drows, (down, *ups) = _rows(x), _rows(dy), self._by_expert(kernels)

        def turn(tile: _Tile, dx: tf.Tensor, dgates: tf.Tensor, *dkernels: tf.Tensor) -> Any:
            given, doutputs = (tf.gather(source, tile.sources) for source in (rows, drows))
            own = [up[tile.expert] for up in ups]
            linear = [stack[tile.number] for stack in kept] or [tf.matmul(given, w) for w in own]
            dhidden = tf.matmul(doutputs, down[tile.expert], transpose_b=True)
            hidden, dgate, *dlinear = _through_gates(self.activation, dhidden, tile.gates, *linear)
            parts = [tf.matmul(d, w, transpose_b=True) for d, w in zip(dlinear, own, strict=True)]
            factors = [(hidden, doutputs), *((given, part) for part in dlinear)]
            return (
                buffers.add(dx, tile.tokens, tf.add_n(parts)),
                buffers.add(dgates, tile.choices, dgate),
                *(
                    buffers.add_one(total, tile.expert, tf.matmul(a, b, transpose_a=True))
                    for total, (a, b) in zip(dkernels, factors, strict=False)
                ),
            )

        buffers, spare = (
            self.buffers,
            [[self.tokens + 1, x.shape[-1]], [self.tokens * self.each + 1]],
        )
        shapes = [*spare, down.shape, *(up.shape for up in ups)][:count]
        dx, dgates, *dkernels = self._loop(tiles, gates, turn, *map(buffers.zeros, shapes))
        grads = dx[:-1], dgates[:-1], *dkernels
        return tuple(tf.reshape(d, like.shape) for d, like in zip(grads, inputs, strict=False))


def _is_trained(x: mtf.Tensor) -> bool:
    op = x.operation
    return is_trained(op) if isinstance(op, mtf.Variable) else any(map(_is_trained, op.inputs))


class _Placing:
    """Brings each input to the devices that need it, and each gradient back."""

    def __init__(self, on: Devices, op: "_Grouped") -> None:
        self._on, self._op = on, op
        self.gathered = [dim for dim in op.tokens if on.axis(dim) in on.axes(op.experts)]

    def _cuts(self, tensor: mtf.Tensor) -> list[tuple[int, int]]:
        """A tile's products cannot wait for an all-reduce, so d_model is made whole too."""
        dims = (dim for dim in (*self.gathered, self._op.d_model) if dim in tensor.shape.dims)
        pairs = ((self._on.axis(dim), tensor.shape.dims.index(dim)) for dim in dims)
        return [(axis, index) for axis, index in pairs if axis is not None]

    def gather(self, x: LaidOut, tensor: mtf.Tensor) -> LaidOut:
        for cut in self._cuts(tensor):
            x = self._on.impl.allconcat(x, *cut)
        return x

    def scatter(self, x: LaidOut, tensor: mtf.Tensor) -> LaidOut:
        """A device's part of a sum over tokens, or over experts and their hidden units."""
        on, op = self._on, self._op
        is_kernel = op.hidden in tensor.shape.dims
        own_tokens = [dim for dim in op.tokens if dim not in self.gathered]
        axes = on.axes(own_tokens if is_kernel else [*op.experts, op.hidden])
        for axis, index in self._cuts(tensor):
            if axis in axes:
                axes.remove(axis)
                x = on.reduce_scatter(x, axis, index)
            else:
                x = on.impl.allsplit(x, axis, index)
        return on.pending(on.map(tf.cast, x, tensor.dtype), axes)


class _Grouped(Op):
    """The second output stands for the tape. Its dimensions are those that need an axis each."""

    def __init__(self, inputs: list[mtf.Tensor], activation: str) -> None:
        _, x, _, down, *_ = inputs
        *self.tokens, _ = x.shape.dims
        *self.experts, self.hidden, self.d_model = down.shape.dims
        super().__init__("experts", inputs, [like(x), ([*self.tokens, self.hidden], x.dtype)])
        self._activation = activation
        self._reader: Op | None = None

    def backward(self, dy: mtf.Tensor, _: None) -> list[mtf.Tensor | None]:
        self._reader = _GroupedGradient(dy, self)
        grads = self._reader.outputs
        return [None, *grads, *[None] * (len(self.inputs) - 1 - len(grads))]

    def kernel(self, on: Devices) -> _Kernel:
        gathered, experts = _Placing(on, self).gathered, mtf.Shape(self.experts).size
        tokens = math.prod(dim.size if dim in gathered else on.size(dim) for dim in self.tokens)
        each = self.inputs[0].size // mtf.Shape(self.tokens).size
        held, rows = math.prod(map(on.size, self.experts)), on.target.tiling.expert_rows
        # Under recomputation the gradient reads the tape of a copy of this operation.
        is_read = self._reader is not None and self._reader.inputs[0].operation is self
        # Split experts keep no products: room for the worst case would grow with the mesh.
        keeps = is_read and held == experts
        buffers = _Buffers() if on.target.mesh_impl == "xla" else _InPlaceBuffers()
        return _Kernel(tokens, each, experts, held, self._activation, rows, keeps, buffers)

    def lower(self, lowering: mtf.Lowering) -> None:
        on = Devices(lowering.mesh_impl(self))
        placing, kernel = _Placing(on, self), self.kernel(on)
        choices, *inputs = (placing.gather(lowering.tensors[x], x) for x in self.inputs)
        sizes = [on.size(dim) for dim in self.experts]

        def sort(choices: tf.Tensor, *offsets: Any) -> Tiles:
            return kernel.sort(local_experts(choices, self.experts, sizes, offsets))

        tiles = on.map(sort, choices, *map(on.offset, self.experts))
        y, *kept = on.map(lambda *xs: kernel.forward(Tiles(*xs[:3]), *xs[3:]), *tiles, *inputs)
        lowering.set_tensor_lowering(self.output, placing.scatter(y, self.output))
        lowering.tensors[self.outputs[1]] = [*tiles, *kept]


class _GroupedGradient(Op):
    def __init__(self, dy: mtf.Tensor, forward: _Grouped) -> None:
        _, x, gates, *kernels = forward.inputs
        wanted = [x, gates, *kernels * any(map(_is_trained, kernels))]
        inputs = [forward.outputs[1], dy, x, gates, *kernels]
        super().__init__("experts_gradient", inputs, [like(tensor) for tensor in wanted])
        self._forward = forward

    def compute(self, on: Devices, tape: list[LaidOut], *inputs: LaidOut) -> LaidOut:
        placing, kernel = _Placing(on, self._forward), self._forward.kernel(on)

        def backward(*xs: tf.Tensor) -> tuple[tf.Tensor, ...]:
            tiles, kept, (dy, *given) = Tiles(*xs[:3]), xs[3 : len(tape)], xs[len(tape) :]
            return kernel.backward(tiles, list(kept), dy, given, len(self.outputs))

        grads = on.map(backward, *tape, *map(placing.gather, inputs, self.inputs[1:]))
        return tuple(map(placing.scatter, grads, self.outputs))


def apply_grouped_experts(
    x: mtf.Tensor,
    gates: mtf.Tensor,
    choices: mtf.Tensor,
    ups: list[mtf.Tensor],
    down: mtf.Tensor,
    activation: str,
) -> mtf.Tensor:
    """As `apply_experts`, with room for every choice. A token names an expert at most once."""
    return _Grouped([choices, x, gates, down, *ups], activation).output

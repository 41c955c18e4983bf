"""Mixture-of-experts layers in exact mode, with or without an expert capacity.

Each projection is an operation of its own, whose input and output have one row for each choice of
each token. So the sum over a token's choices is an ordinary sum, which exact mode already handles,
and only the matrix products need the tiles of `ops.tiles`.
"""

import math

from meshformer.compat import mtf, tf
from meshformer.ops import sums
from meshformer.ops.activation import Activation, activate
from meshformer.ops.base import Devices, Dims, LaidOut, Op, as_rows, like
from meshformer.ops.capabilities import Index
from meshformer.ops.expert_kernels import Projection
from meshformer.ops.reshaping import cast
from meshformer.ops.routing import local_experts
from meshformer.ops.sums import Factor
from meshformer.ops.tiles import Buffers, Tile, TilePlan
from meshformer.program.exact import ON_GRID, grid_bits


def _padded_rows(x: tf.Tensor) -> tf.Tensor:
    """Flattens `x` to one row for each choice, and appends a row of zeros for a tile's padding."""
    return tf.pad(as_rows(x), [[0, 1], [0, 0]])


class _Routes:
    """The tokens' choices, sorted into tiles for the experts of each device.

    Tokens are all-gathered along the mesh axes that split both the tokens and the experts.
    """

    def __init__(self, on: Devices, choices: mtf.Tensor, value: LaidOut, experts: Dims) -> None:
        self._on, dims = on, choices.shape.dims
        cuts = [(on.axis(dim), index) for index, dim in enumerate(dims)]
        self.cuts = [(axis, index) for axis, index in cuts if axis in on.axes(experts)]
        # The mesh axes along which devices have different tokens, once those are gathered.
        self.over_tokens = [axis for axis in on.axes(dims) if axis not in on.axes(experts)]
        value, sizes = self.gathered(value), [on.size(dim) for dim in experts]
        top_k = math.prod(dim.size for dim in dims if dim.name.endswith("choice"))
        counts = math.prod(value.slice_shape) // top_k, top_k, mtf.Shape(list(experts)).size
        self.plan = TilePlan(*counts, math.prod(sizes), on.target.tiling.expert_rows, Buffers())

        def sort(choices: tf.Tensor, *offsets: Index) -> tuple[tf.Tensor, ...]:
            return self.plan.sort(local_experts(choices, experts, sizes, offsets))

        self.tiles = on.map(sort, value, *map(on.offset, experts))

    def gathered(self, x: LaidOut) -> LaidOut:
        for cut in self.cuts:
            x = self._on.impl.allconcat(x, *cut)
        return x


class _ByExpert(Op):
    """Multiplies each choice's row of `x` by its expert's matrix. A dropped choice gives zeros.

    `kernel` is [experts..., a, b]. The last dimension of `x` is either a or b, and is summed over.
    """

    def __init__(self, x: mtf.Tensor, kernel: mtf.Tensor, choices: mtf.Tensor) -> None:
        (new,) = (dim for dim in kernel.shape.dims[-2:] if dim != x.shape[-1])
        super().__init__("experts", [x, kernel, choices], [([*choices.shape, new], x.dtype)])

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        x, kernel, choices = self.inputs
        sides = (x, dy) if kernel.shape[-2] == x.shape[-1] else (dy, x)
        dx = _ByExpert(dy, kernel, choices).output
        return [dx, _KernelGradient(*sides, choices, kernel).output]

    def compute(self, on: Devices, x: LaidOut, kernel: LaidOut, choices: LaidOut) -> LaidOut:
        (*experts, first, _), summed = self.inputs[1].shape.dims, self.inputs[0].shape[-1]
        routes, over = _Routes(on, self.inputs[2], choices, experts), on.axes([summed])
        plan, bits, x = routes.plan, grid_bits(summed.size, 2), routes.gathered(x)
        x = on.map(sums.on_grid, x, sums.scale_of(on, Factor(x, [-1]), over), bits)
        scale = sums.scale_of(on, Factor(kernel, [-2 if first == summed else -1]), over)

        def multiply(x: tf.Tensor, *others: tf.Tensor) -> tf.Tensor:
            rows = _padded_rows(x)
            stacks = [tf.reshape(y, [plan.num_local, *y.shape[-2:]]) for y in others[:2]]

            def iteration(tile: Tile, y: tf.Tensor) -> tuple[tf.Tensor]:
                weights, scale = (plan.buffers.take_one(stack, tile.expert) for stack in stacks)
                matrix = sums.on_grid(weights, scale, bits)
                with tf.name_scope(ON_GRID):
                    part = tf.matmul(tf.gather(rows, tile.choices), matrix, False, first != summed)
                return (tf.tensor_scatter_nd_update(y, tile.choices[:, None], part),)

            zeros = tf.zeros([rows.shape[0], on.size(self.output.shape[-1])], tf.float64)
            (y,) = plan.loop(others[2:], iteration, zeros)
            return tf.reshape(y[:-1], [*x.shape[:-1], -1])

        wide = on.map(multiply, x, kernel, scale, *routes.tiles)
        with tf.name_scope(ON_GRID):
            wide, over = on.scattered(wide, on.axes([*experts, summed]), routes.cuts)
        return sums.rounded(on, wide, over, self.output.dtype)


class _KernelGradient(Op):
    """The gradient of `_ByExpert`'s kernel.

    For each expert, it sums the outer products of the rows of `a` and `b` that chose that expert.
    """

    def __init__(
        self, a: mtf.Tensor, b: mtf.Tensor, choices: mtf.Tensor, kernel: mtf.Tensor
    ) -> None:
        super().__init__("experts_gradient", [a, b, choices], [like(kernel)])

    def compute(self, on: Devices, a: LaidOut, b: LaidOut, choices: LaidOut) -> LaidOut:
        chosen, shape = self.inputs[2], on.impl.slice_shape(self.output.shape)
        routes = _Routes(on, chosen, choices, self.output.shape.dims[:-2])
        plan, bits = routes.plan, grid_bits(chosen.size, 2)

        def on_grid(x: LaidOut) -> LaidOut:
            scale = sums.scale_of(on, Factor(x, range(chosen.shape.ndims)), routes.over_tokens)
            return on.map(sums.on_grid, x, scale, bits)

        def add_up(a: tf.Tensor, b: tf.Tensor, *tiles: tf.Tensor) -> tf.Tensor:
            sides = _padded_rows(a), _padded_rows(b)

            def iteration(tile: Tile, total: tf.Tensor) -> tuple[tf.Tensor]:
                with tf.name_scope(ON_GRID):
                    part = tf.matmul(*(tf.gather(x, tile.choices) for x in sides), True)
                return (plan.buffers.add_one(total, tile.expert, part),)

            zeros = tf.zeros([plan.num_local, *shape[-2:]], tf.float64)
            return tf.reshape(plan.loop(tiles, iteration, zeros)[0], shape)

        wide = on.map(add_up, *(on_grid(routes.gathered(x)) for x in (a, b)), *routes.tiles)
        return sums.rounded(on, wide, routes.over_tokens, self.output.dtype)


def _project(x: mtf.Tensor, projection: Projection, choices: mtf.Tensor) -> mtf.Tensor:
    kernel, bias, a, b = projection
    y = _ByExpert(x, kernel, choices).output
    if bias is not None:
        # The bias is applied as a matrix of one row, whose input is always 1.
        one = mtf.Dimension("bias_input", 1)
        rows = mtf.broadcast(bias, [*bias.shape.dims[:-1], one, bias.shape[-1]])
        y += _ByExpert(mtf.ones(x.mesh, [*choices.shape, one], x.dtype), rows, choices).output
    return y if a is None else y + _ByExpert(_ByExpert(x, a, choices).output, b, choices).output


def apply_exact_experts(
    x: mtf.Tensor,
    gates: mtf.Tensor,
    choices: mtf.Tensor,
    ups: list[Projection],
    down: Projection,
    activation: Activation,
) -> mtf.Tensor:
    """Computes `apply_grouped_experts` in exact mode."""
    rows = mtf.broadcast(x, [*choices.shape, x.shape[-1]])
    hidden = activate(activation, *(_project(rows, up, choices) for up in ups))
    results = cast(_project(hidden, down, choices), tf.float32)
    return cast(mtf.einsum([results, gates], x.shape), x.dtype)

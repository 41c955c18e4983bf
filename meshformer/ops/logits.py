"""The base class of the losses that never hold all the logits at once.

The logits are computed for one chunk of rows at a time, and their gradient is taken while they are
still in the processor's cache. If the vocabulary is split, the devices exchange a few numbers for
each row, and not the logits.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from meshformer.compat import mtf, tf
from meshformer.ops import sums
from meshformer.ops.base import Devices, Dims, LaidOut, Op, reshape, to_float32, unreduced
from meshformer.ops.contraction import matmul
from meshformer.ops.fusion import fused
from meshformer.ops.reshaping import as_held, scale_gradient
from meshformer.ops.sums import Factor
from meshformer.ops.variables import is_trained
from meshformer.program.exact import ON_GRID, grid_bits

# The logit of a padding id. Minus infinity would give NaN on a device that holds only padding.
MASKED = -1e30
# In exact mode, a grid with fewer bits than this gets a second grid for the rounding errors.
_ENOUGH_BITS = 20


class Chunk(NamedTuple):
    """A chunk of rows. `logits` and their `ids` cover only this device's part of the vocabulary."""

    logits: LaidOut
    targets: LaidOut
    weights: LaidOut
    ids: LaidOut


@fused
def _capped(logits: tf.Tensor, cap: float, as_in_decoding: bool) -> tf.Tensor:
    """Returns `cap * tanh(logits / cap)`. With `as_in_decoding` it rounds as decoding does."""
    logits = to_float32(logits)
    return cap * tf.tanh(logits * (1 / cap) if as_in_decoding else logits / cap)


@fused
def _before_cap(dlogits: tf.Tensor, capped: tf.Tensor, cap: float) -> tf.Tensor:
    """Turns the gradient of the `capped` logits into that of the logits before the cap."""
    return tf.cast(to_float32(dlogits) * (1 - tf.square(capped / cap)), dlogits.dtype)


def chunk_logits(
    on: Devices, x: LaidOut, table: LaidOut, bias: LaidOut, cap: float, depth: mtf.Dimension
) -> LaidOut:
    """Returns the logits `x @ table.T + bias` for `x` of [rows, depth].

    With a nonzero `cap`, each logit z becomes `cap * tanh(z / cap)`.
    """
    multiply = functools.partial(tf.matmul, transpose_b=True)
    logits = sums.total(on, multiply, on.axes([depth]), Factor(x, [1]), Factor(table, [1]))
    if on.target.exact:
        # Decoding adds the bias in float32, and exact mode must give the same bits.
        logits = on.map(to_float32, logits)
    if bias is not None:
        logits = on.map(lambda x, bias: x + tf.cast(bias, x.dtype), logits, bias)
    return on.map(_capped, logits, cap, on.target.exact) if cap else logits


def _product(dlogits: tf.Tensor, x: tf.Tensor | None = None) -> tf.Tensor:
    """Returns a chunk's term of the table's gradient or, without `x`, of the bias's gradient."""
    return tf.reduce_sum(dlogits, 0) if x is None else matmul(dlogits, x, flip_a=True)


def _add_product(total: tf.Tensor | None, dlogits: tf.Tensor, x: tf.Tensor | None) -> tf.Tensor:
    product = to_float32(_product(to_float32(dlogits) if x is None else dlogits, x))
    return product if total is None else total + product


def _running_scale(scale: tf.Tensor | None, dlogits: tf.Tensor, _: object) -> tf.Tensor:
    """Updates `scale`, each column's `sums.slice_scale` over the `dlogits` of all chunks."""
    own = sums.slice_scale(dlogits, [0])
    return own if scale is None else tf.maximum(scale, own)


class ChunkedLoss(Op):
    """Outputs the sum of the rows' losses times their `weights`. Subclasses define `chunk_loss`.

    `factors` are the hidden states `x`, the output table and the bias or None. The logits are
    capped by `cap`, and then divided by the `temperature`. `targets` has the dimensions of
    `weights`, and perhaps more after them. The tensors in `others` are passed to `chunk_loss`
    without being cut into chunks. Each of `row_types` adds an output of that type, with one value
    for each row.
    """

    def __init__(
        self,
        name: str,
        factors: tuple[mtf.Tensor, mtf.Tensor, mtf.Tensor | None],
        cap: float,
        targets: mtf.Tensor,
        weights: mtf.Tensor,
        others: Sequence[mtf.Tensor | None] = (),
        row_types: Sequence[tf.DType] = (),
        temperature: float = 1.0,
    ) -> None:
        x, table, bias = factors
        outputs: list[tuple[Dims, tf.DType]] = [([], tf.float32)]
        outputs += [(weights.shape.dims, dtype) for dtype in row_types]
        super().__init__(name, [x, as_held(table), bias, targets, weights, *others], outputs)
        self.cap, self.temperature, self._row_types = cap, temperature, row_types
        self._gradients: dict[int, mtf.Tensor] = {}

    def chunk_loss(
        self, on: Devices, chunk: Chunk, with_gradient: bool, *others: LaidOut
    ) -> tuple[LaidOut, list[LaidOut], LaidOut | None]:
        """Returns each row's loss, the outputs for `row_types`, and the gradient of the logits.

        The gradient is that of the weighted total, and is None unless `with_gradient` is set.
        """
        raise NotImplementedError

    def trained_factors(self) -> list[int]:
        """Returns the indices, within (`x`, table, bias), of the factors that need a gradient."""

        def is_frozen(x: mtf.Tensor) -> bool:
            return isinstance(x.operation, mtf.Variable) and not is_trained(x.operation)

        return [index for index, x in enumerate(self.arguments[:3]) if x and not is_frozen(x)]

    def gradients_of_total(self) -> list[mtf.Tensor | None]:
        """Returns the total's gradients for `x`, the table and the bias, with None if frozen.

        They become further outputs of this operation, which computes them along with the loss.
        """
        for index in self.trained_factors():
            if index not in self._gradients:
                x = self.arguments[index]
                # The weights' gradients are summed over the chunks, so they are float32.
                self._gradients[index] = self.add_output(x.shape, tf.float32 if index else x.dtype)
        return [self._gradients.get(index) for index in range(3)]

    def backward(self, dy: mtf.Tensor, *_: None) -> list[mtf.Tensor | None]:
        pairs = zip(self.gradients_of_total(), self.arguments, strict=False)
        grads = [None if grad is None else scale_gradient(grad, dy, x.dtype) for grad, x in pairs]
        return grads + [None] * (len(self.arguments) - len(grads))

    def compute(
        self,
        on: Devices,
        x: LaidOut,
        table: LaidOut,
        bias: LaidOut,
        targets: LaidOut,
        weights: LaidOut,
        *others: LaidOut,
    ) -> LaidOut:
        (vocab, depth), row_dims = self.inputs[1].shape.dims, self.arguments[4].shape.dims
        row_shape = [on.size(dim) for dim in row_dims]
        rows = math.prod(row_shape)
        most = max(on.target.tiling.loss_rows, on.target.tiling.loss_elements // on.size(vocab))
        step = math.ceil(rows / math.ceil(rows / most))
        sizes = [min(step, rows - start) for start in range(0, rows, step)]

        def split(x: tf.Tensor) -> tuple[tf.Tensor, ...]:
            return tuple(tf.split(reshape(x, [rows, *x.shape[len(row_shape) :]]), sizes))

        def join(*parts: tf.Tensor) -> tf.Tensor:
            return reshape(tf.concat(parts, 0), [*row_shape, *parts[0].shape[1:]])

        dtype = self.inputs[0].dtype
        ids, table = on.indices(vocab), on.map(tf.cast, table, dtype)

        def run(piece: LaidOut, target: LaidOut, weight: LaidOut) -> tuple[LaidOut, ...]:
            """Runs `chunk_loss` on rows of `x`, with the gradient for the uncapped logits."""
            capped = chunk_logits(on, piece, table, bias, self.cap, depth)
            chunk = Chunk(self._tempered(on, capped), target, weight, ids)
            loss, by_row, dlogits = self.chunk_loss(on, chunk, bool(self._gradients), *others)
            if dlogits is None:
                return loss, by_row, None
            dlogits = self._tempered(on, dlogits)
            if self.cap:
                dlogits = on.map(_before_cap, dlogits, capped, self.cap)
            return loss, by_row, dlogits

        # In exact mode this pass only finds the grid of the weights' gradients.
        add = _running_scale if on.target.exact else _add_product
        losses, further, dxs, totals = list[LaidOut](), [], list[LaidOut](), dict[int, LaidOut]()
        chunks = list(zip(*(on.map(split, rows) for rows in (x, targets, weights)), strict=True))
        for piece, target, weight in chunks:
            # A barrier keeps XLA from starting a chunk before the previous one is finished.
            if dxs:
                earlier = [losses[-1], dxs[-1], *totals.values()]
                losses[-1], dxs[-1], *passed, piece, target = on.after(earlier, piece, target)
                totals = dict(zip(totals, passed, strict=True))
            elif losses:
                losses[-1], piece, target = on.after(losses[-1:], piece, target)
            loss, by_row, dlogits = run(piece, target, weight)
            losses.append(loss)
            further.append(by_row)
            if self._gradients:
                factors = Factor(dlogits, [1]), Factor(table, [0])
                dx = sums.total(on, tf.matmul, on.axes([vocab]), *factors, is_peaked=True)
                dx, over_vocab = unreduced(dx)
                dxs.append(dx)
                for index in sorted(self._gradients.keys() - {0}):
                    factor = piece if index == 1 else None
                    totals[index] = on.map(add, totals.get(index), dlogits, factor)

        over_rows = on.axes(row_dims)
        terms = on.map(tf.multiply, on.map(join, *losses), weights)
        results = [sums.reduce(on, terms, range(len(row_dims)), over_rows)]
        for parts, row_type in zip(zip(*further, strict=True), self._row_types, strict=True):
            results.append(on.map(tf.cast, on.map(join, *parts), row_type))
        if 0 in self._gradients:
            results.append(on.pending(on.map(join, *dxs), over_vocab))
        if on.target.exact and totals:
            return *results, *self._exact_gradients(on, x, chunks, run, totals)
        return *results, *(on.pending(total, over_rows) for total in totals.values())

    def _tempered(self, on: Devices, x: LaidOut) -> LaidOut:
        """Divides logits, or their gradient, by the temperature."""
        if self.temperature == 1:
            return x
        return on.map(lambda x: tf.cast(to_float32(x) / self.temperature, x.dtype), x)

    def _exact_gradients(
        self,
        on: Devices,
        x: LaidOut,
        chunks: list[tuple[LaidOut, ...]],
        run: Callable[..., tuple[LaidOut, ...]],
        scales: dict[int, LaidOut],
    ) -> list[LaidOut]:
        """Returns the exact gradients of the table and the bias, from a second pass.

        With a single chunk, XLA reuses the logits' gradient from the first pass.
        """
        rows = self.arguments[4].shape
        over, bits = on.axes(rows), grid_bits(rows.size, 2)
        scale = on.impl.allreduce(next(iter(scales.values())), over, "MAX")
        x_scale = on.map(tf.reshape, sums.scale_of(on, Factor(x, range(rows.ndims)), over), [-1])
        # A rare token's column has many tiny entries, which one grid for many rows would drop.
        words = 1 if bits >= _ENOUGH_BITS else 2
        totals = [on.map(tf.zeros, [], tf.float64) for _ in range(len(scales) * words)]

        def products(*xs: tf.Tensor) -> tuple[tf.Tensor, ...]:
            dlogits, scale, piece, x_scale = xs
            parts, piece = [sums.on_grid(dlogits, scale, bits)], sums.on_grid(piece, x_scale, bits)
            if words > 1:
                rest = tf.cast(dlogits, tf.float64) - parts[0]
                parts.append(sums.on_grid(rest, tf.cast(scale, tf.float64) * 2.0**-bits, bits))
            with tf.name_scope(ON_GRID):
                return tuple(_product(x, piece if n == 1 else None) for n in scales for x in parts)

        for piece, target, weight in chunks:
            if len(chunks) > 1:
                scale, *totals, piece, target = on.after([scale, *totals], piece, target)
            parts = on.map(products, run(piece, target, weight)[2], scale, piece, x_scale)
            totals = [on.map(tf.add, *pair) for pair in zip(totals, parts, strict=True)]
        totals = [sums.across(on, total, over) for total in totals]
        return [
            sums.rounded(on, on.map(lambda *xs: sum(xs), *totals[n : n + words]), [], tf.float32)
            for n in range(0, len(totals), words)
        ]

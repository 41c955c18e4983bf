"""The output projection and its cross-entropy as one operation.

Logits exist for a chunk of rows at a time, and their gradient is taken while they are still in
the cache. Over a split vocabulary, devices exchange a few numbers a row and never the logits.
"""

import math
from dataclasses import dataclass

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, Dims, LaidOut, Op, reshape, to_float32
from meshformer.ops.contraction import matmul
from meshformer.ops.fusion import fused
from meshformer.ops.reshaping import scale_gradient

# Stands in for minus infinity, which would turn a slice of nothing but padding into NaN.
MASKED = -1e30


@dataclass(frozen=True)
class _Settings:
    vocab_size: int
    padded: bool
    smoothing: float
    z_loss: float
    with_accuracy: bool


def _masked(logits: tf.Tensor, ids: tf.Tensor, settings: _Settings) -> tf.Tensor:
    return tf.where(ids < settings.vocab_size, logits, MASKED) if settings.padded else logits


@fused
def _statistics(
    logits: tf.Tensor, targets: tf.Tensor, ids: tf.Tensor, settings: _Settings
) -> tuple[tf.Tensor, tf.Tensor]:
    """exp(logit - largest), and by row: the largest, the sum of those, the wanted logit (smoothed)
    and the best id. All are of this device's part of the vocabulary."""
    logits = to_float32(logits)
    column = targets - ids[0]
    held = tf.clip_by_value(column, 0, logits.shape[1] - 1)
    wanted = tf.where(tf.equal(column, held), tf.gather(logits, held, batch_dims=1), 0.0)
    real = ids < settings.vocab_size
    if settings.smoothing:
        total = tf.reduce_sum(tf.where(real, logits, 0.0) if settings.padded else logits, 1)
        wanted += settings.smoothing * (total / settings.vocab_size - wanted)
    logits = _masked(logits, ids, settings)
    largest = tf.reduce_max(logits, 1)
    exponentials = tf.exp(logits - largest[:, None])
    rows = [largest, tf.reduce_sum(exponentials, 1), wanted]
    if settings.with_accuracy:
        # Exact, since ids are below 2^24.
        rows.append(to_float32(tf.argmax(logits, 1, tf.int32) + ids[0]))
    return exponentials, tf.stack(rows)


@fused
def _combine(parts: tf.Tensor, settings: _Settings) -> tuple[tf.Tensor, ...]:
    """Statistics [devices, kind, rows] to the log partition function, the loss and the best id."""
    largest, sums, wanted, *best = tf.unstack(parts, axis=1)
    top = tf.reduce_max(largest, 0)
    log_z = top + tf.math.log(tf.reduce_sum(sums * tf.exp(largest - top), 0))
    loss = log_z - tf.reduce_sum(wanted, 0)
    if settings.z_loss:
        loss += settings.z_loss * tf.square(log_z)
    if best:
        best = [tf.reduce_min(tf.where(tf.equal(largest, top), best[0], math.inf), 0)]
    return log_z, loss, *best


@fused
def _logits_gradient(
    logits: tf.Tensor | None,
    exponentials: tf.Tensor,
    statistics: tf.Tensor,
    log_z: tf.Tensor,
    targets: tf.Tensor,
    weights: tf.Tensor,
    ids: tf.Tensor,
    settings: _Settings,
    dtype: tf.DType,
) -> tf.Tensor:
    factor = weights * (1 + 2 * settings.z_loss * log_z)
    if logits is None:
        factor *= tf.exp(statistics[0] - log_z)
    else:
        exponentials = tf.exp(_masked(to_float32(logits), ids, settings) - log_z[:, None])
    weights = weights[:, None]
    wanted = tf.where(tf.equal(ids, targets[:, None]), (1 - settings.smoothing) * weights, 0.0)
    if settings.smoothing:
        share = settings.smoothing / settings.vocab_size
        wanted += weights * tf.where(ids < settings.vocab_size, share, 0.0)
    return tf.cast(exponentials * factor[:, None] - wanted, dtype)


class _SoftmaxLoss(Op):
    def __init__(
        self,
        x: mtf.Tensor,
        table: mtf.Tensor,
        targets: mtf.Tensor,
        weights: mtf.Tensor,
        settings: _Settings,
    ) -> None:
        outputs: list[tuple[Dims, tf.DType]] = [
            ([], tf.float32),
            *[(targets.shape.dims, tf.int32)] * settings.with_accuracy,
        ]
        super().__init__("softmax_loss", [x, table, targets, weights], outputs)
        self._settings = settings
        self._gradients: list[mtf.Tensor] = []

    def backward(self, dy: mtf.Tensor, *_: None) -> list[mtf.Tensor]:
        x, table = self.inputs[:2]
        if not self._gradients:
            # From now on the forward pass also gives the gradients of the total.
            self._gradients = [
                self.add_output(x.shape.dims, x.dtype),
                self.add_output(table.shape.dims, tf.float32),
            ]
        dx, dtable = self._gradients
        return [scale_gradient(dx, dy, x.dtype), scale_gradient(dtable, dy, table.dtype)]

    def compute(
        self, on: Devices, x: LaidOut, table: LaidOut, targets: LaidOut, weights: LaidOut
    ) -> LaidOut:
        settings, dtype = self._settings, self.inputs[0].dtype
        (vocab, depth), row_dims = self.inputs[1].shape.dims, self.inputs[2].shape.dims
        row_shape = [on.size(dim) for dim in row_dims]
        rows = math.prod(row_shape)
        most = max(on.target.tiling.loss_rows, on.target.tiling.loss_elements // on.size(vocab))
        step = math.ceil(rows / math.ceil(rows / most))
        sizes = [min(step, rows - start) for start in range(0, rows, step)]

        def chunks(x: LaidOut, *rest: int) -> LaidOut:
            return on.map(lambda x: tuple(tf.split(reshape(x, [rows, *rest]), sizes)), x)

        def joined(parts: list[LaidOut], *rest: int) -> LaidOut:
            return on.map(lambda *xs: reshape(tf.concat(xs, 0), [*row_shape, *rest]), *parts)

        ids, table = on.indices(vocab), on.map(tf.cast, table, dtype)
        losses, best, dxs, dtable = list[LaidOut](), [], list[LaidOut](), None
        pieces = chunks(x, on.size(depth)), chunks(targets), chunks(weights)
        for piece, wanted, weight in zip(*pieces, strict=True):
            if dxs:
                losses[-1], dxs[-1], dtable, piece = on.after([losses[-1], dxs[-1], dtable], piece)
            elif losses:
                losses[-1], piece = on.after(losses[-1:], piece)
            logits = on.map(lambda a, b: tf.matmul(a, b, transpose_b=True), piece, table)
            logits = on.summed(logits, [depth])
            exponentials, own = on.map(_statistics, logits, wanted, ids, settings)
            log_z, loss, *best_ids = on.map(_combine, on.stacked(own, vocab), settings)
            losses.append(loss)
            best += best_ids
            if self._gradients:
                # Beyond a cache, writing them in float32 costs more than taking them again.
                kept = logits if on.target.platform != "cpu" else None, exponentials
                dlogits = on.map(
                    _logits_gradient, *kept, own, log_z, wanted, weight, ids, settings, dtype
                )
                dxs.append(on.map(tf.matmul, dlogits, table))
                dtable = on.map(_add_product, dtable, dlogits, piece)

        total = on.map(lambda loss, weights: tf.reduce_sum(loss * weights), joined(losses), weights)
        results = [on.summed(total, row_dims)]
        if settings.with_accuracy:
            results.append(on.map(tf.cast, joined(best), tf.int32))
        if self._gradients:
            results.append(on.summed(joined(dxs, on.size(depth)), [vocab]))
            results.append(on.summed(dtable, row_dims))
        return tuple(results)


def _add_product(total: tf.Tensor | None, dlogits: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    product = to_float32(matmul(dlogits, x, flip_a=True))
    return product if total is None else total + product


def softmax_loss(
    x: mtf.Tensor,
    table: mtf.Tensor,
    targets: mtf.Tensor,
    weights: mtf.Tensor,
    vocab_size: int,
    smoothing: float = 0.0,
    z_loss: float = 0.0,
    with_accuracy: bool = False,
) -> tuple[mtf.Tensor, mtf.Tensor | None]:
    """The weighted sum of the cross-entropies of `x @ table.T`, and if asked the best ids.

    `x` is [rows..., depth] and `table` [vocab, depth]. Ids from `vocab_size` on are padding: they
    get no probability and no share of the smoothing.
    """
    padded = vocab_size < table.shape[0].size
    settings = _Settings(vocab_size, padded, smoothing, z_loss, with_accuracy)
    op = _SoftmaxLoss(x, table, targets, weights, settings)
    return op.output, op.outputs[1] if with_accuracy else None

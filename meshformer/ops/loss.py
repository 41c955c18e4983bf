"""The output projection and its cross-entropy, fused so that they never hold all the logits."""

import math
from dataclasses import dataclass

from meshformer.compat import mtf, tf
from meshformer.ops import sums
from meshformer.ops.base import Devices, LaidOut, to_float32
from meshformer.ops.fusion import fused
from meshformer.ops.logits import MASKED, Chunk, ChunkedLoss
from meshformer.ops.reshaping import cast, transpose


@dataclass(frozen=True)
class _Settings:
    vocab_size: int
    padded: bool
    smoothing: float
    z_loss: float
    with_accuracy: bool
    with_row_losses: bool
    temperature: float = 1.0


def _masked(logits: tf.Tensor, ids: tf.Tensor, settings: _Settings) -> tf.Tensor:
    return tf.where(ids < settings.vocab_size, logits, MASKED) if settings.padded else logits


def _target_logits(logits: tf.Tensor, targets: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """Returns the logit of each row's target, or zero if another device holds that id."""
    column = targets - ids[0]
    held = tf.clip_by_value(column, 0, logits.shape[1] - 1)
    return tf.where(tf.equal(column, held), tf.gather(logits, held, batch_dims=1), 0.0)


@fused
def _statistics(
    logits: tf.Tensor, targets: tf.Tensor, ids: tf.Tensor, settings: _Settings
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns `exp(logits - largest)` and the rows' statistics, for this device's ids alone.

    The statistics are [3 or 4, rows]: the largest logit, the sum of the exponentials, the target's
    logit after label smoothing and, if `with_accuracy` is set, the id of the largest logit.
    """
    logits = to_float32(logits)
    target, real = _target_logits(logits, targets, ids), ids < settings.vocab_size
    if settings.smoothing:
        total = tf.reduce_sum(tf.where(real, logits, 0.0) if settings.padded else logits, 1)
        target += settings.smoothing * (total / settings.vocab_size - target)
    logits = _masked(logits, ids, settings)
    largest = tf.reduce_max(logits, 1)
    exponentials = tf.exp(logits - largest[:, None])
    rows = [largest, tf.reduce_sum(exponentials, 1), target]
    if settings.with_accuracy:
        # Ids are below 2 ** 24, so float32 holds them exactly.
        rows.append(to_float32(tf.argmax(logits, 1, tf.int32) + ids[0]))
    return exponentials, tf.stack(rows)


def _exact_statistics(
    on: Devices, chunk: Chunk, over: list[int], settings: _Settings
) -> tuple[LaidOut, LaidOut]:
    """Computes `_statistics` exactly for the whole vocabulary, which the mesh axes `over` split."""
    logits, targets, _, ids = chunk
    target = sums.selected(on, on.map(_target_logits, logits, targets, ids), over)
    if smoothing := settings.smoothing:
        real = on.map(lambda x, ids: tf.where(ids < settings.vocab_size, x, 0.0), logits, ids)
        mean = on.map(tf.divide, sums.reduce(on, real, [1], over), settings.vocab_size)
        target = on.map(lambda x, mean: x + smoothing * (mean - x), target, mean)
    logits = on.map(_masked, logits, ids, settings)
    largest = on.impl.allreduce(on.map(tf.reduce_max, logits, 1), over, "MAX")
    exponentials = on.map(lambda x, largest: tf.exp(x - largest[:, None]), logits, largest)
    rows = [largest, sums.reduce(on, exponentials, [1], over), target]

    def first_best(logits: tf.Tensor, largest: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        is_best = tf.equal(logits, largest[:, None])
        return to_float32(tf.reduce_min(tf.where(is_best, ids, settings.vocab_size), 1))

    if settings.with_accuracy:
        rows.append(on.impl.allreduce(on.map(first_best, logits, largest, ids), over, "MIN"))
    return exponentials, on.map(lambda *xs: tf.stack(xs), *rows)


@fused
def _combine(parts: tf.Tensor, settings: _Settings) -> tuple[tf.Tensor, ...]:
    """Combines all devices' `_statistics`, which are [devices, 3 or 4, rows].

    Returns each row's log partition function, its loss and, if the statistics have it, its best id.
    """
    largest, sums, target, *best = tf.unstack(parts, axis=1)
    top = tf.reduce_max(largest, 0)
    log_z = top + tf.math.log(tf.reduce_sum(sums * tf.exp(largest - top), 0))
    loss = log_z - tf.reduce_sum(target, 0)
    if settings.z_loss:
        loss += settings.z_loss * tf.square(log_z)
    if best:
        best = [tf.reduce_min(tf.where(tf.equal(largest, top), best[0], math.inf), 0)]
    return log_z, loss, *best


@fused
def _logits_gradient(
    logits: tf.Tensor | None,
    exponentials: tf.Tensor | None,
    statistics: tf.Tensor,
    log_z: tf.Tensor,
    targets: tf.Tensor,
    weights: tf.Tensor,
    ids: tf.Tensor,
    settings: _Settings,
    dtype: tf.DType,
) -> tf.Tensor:
    """Returns the weighted total's gradient for the logits, from `logits` or `exponentials`."""
    factor = weights * (1 + 2 * settings.z_loss * log_z)
    if logits is None:
        factor *= tf.exp(statistics[0] - log_z)
    else:
        exponentials = tf.exp(_masked(to_float32(logits), ids, settings) - log_z[:, None])
    weights = weights[:, None]
    target = tf.where(tf.equal(ids, targets[:, None]), (1 - settings.smoothing) * weights, 0.0)
    if settings.smoothing:
        share = settings.smoothing / settings.vocab_size
        target += weights * tf.where(ids < settings.vocab_size, share, 0.0)
    return tf.cast(exponentials * factor[:, None] - target, dtype)


class _SoftmaxLoss(ChunkedLoss):
    """Outputs the weighted total and then, if the settings ask, each row's best id and its loss."""

    def __init__(
        self,
        factors: tuple[mtf.Tensor, mtf.Tensor, mtf.Tensor | None],
        cap: float,
        targets: mtf.Tensor,
        weights: mtf.Tensor,
        settings: _Settings,
    ) -> None:
        row_types = [tf.int32] if settings.with_accuracy else []
        if settings.with_row_losses:
            row_types.append(tf.float32)
        super().__init__(
            "softmax_loss", factors, cap, targets, weights, (), row_types, settings.temperature
        )
        self._settings = settings

    def chunk_loss(
        self, on: Devices, chunk: Chunk, with_gradient: bool, *_: LaidOut
    ) -> tuple[LaidOut, list[LaidOut], LaidOut | None]:
        (logits, targets, weights, ids), settings = chunk, self._settings
        vocab = self.inputs[1].shape[0]
        if on.target.exact:
            exponentials, own = _exact_statistics(on, chunk, on.axes([vocab]), settings)
            parts = on.map(tf.expand_dims, own, 0)
        else:
            exponentials, own = on.map(_statistics, logits, targets, ids, settings)
            parts = on.stacked(own, vocab)
        log_z, loss, *best = on.map(_combine, parts, settings)
        by_row = [*best, loss] if settings.with_row_losses else best
        if not with_gradient:
            return loss, by_row, None
        # On an accelerator, recomputing the exponentials is cheaper than storing them.
        kept = (None, exponentials) if on.target.platform == "cpu" else (logits, None)
        rest = own, log_z, targets, weights, ids, settings, self.inputs[0].dtype
        return loss, by_row, on.map(_logits_gradient, *kept, *rest)


class _RowLosses(_SoftmaxLoss):
    """A `_SoftmaxLoss` that is differentiated through each row's loss, and not through the total.

    The rows' upstream gradients are not known during the forward pass, so the backward pass
    computes the logits again. It takes the gradient of a total whose weights are those upstream
    gradients. If the table and the bias are frozen, no second pass is needed, because each row's
    upstream gradient only scales that row's gradient of `x`.
    """

    def backward(self, *grads: mtf.Tensor) -> list[mtf.Tensor | None]:
        x, table, bias, targets, _ = self.arguments
        weights = transpose(grads[-1], targets.shape.dims)
        if self.trained_factors() == [0]:
            (dx, *_), scales = self.gradients_of_total(), cast(weights, x.dtype)
            return [mtf.multiply(dx, scales, output_shape=x.shape)]
        weighted = _SoftmaxLoss((x, table, bias), self.cap, targets, weights, self._settings)
        pairs = zip(weighted.gradients_of_total(), self.arguments, strict=False)
        return [None if grad is None else cast(grad, factor.dtype) for grad, factor in pairs]


def softmax_loss(
    x: mtf.Tensor,
    table: mtf.Tensor,
    targets: mtf.Tensor,
    weights: mtf.Tensor,
    vocab_size: int,
    smoothing: float = 0.0,
    z_loss: float = 0.0,
    with_accuracy: bool = False,
    bias: mtf.Tensor | None = None,
    cap: float = 0.0,
) -> tuple[mtf.Tensor, mtf.Tensor | None]:
    """Returns the weighted sum of the cross-entropies of the logits `x @ table.T + bias`.

    The second result is each row's most likely id if `with_accuracy` is set, and otherwise None.

    `x` is [rows..., depth], `table` is [vocab, depth], and `targets` and `weights` are [rows...].
    Ids from `vocab_size` on are padding: they get no probability and no share of the label
    `smoothing`. Each row's loss includes `z_loss` times the square of its log partition function.
    With a `cap`, each logit z becomes `cap * tanh(z / cap)`.
    """
    padded = vocab_size < table.shape[0].size
    settings = _Settings(
        vocab_size, padded, smoothing, z_loss, with_accuracy, with_row_losses=False
    )
    op = _SoftmaxLoss((x, table, bias), cap, targets, weights, settings)
    return op.output, op.outputs[1] if with_accuracy else None


def _row_losses(
    x: mtf.Tensor,
    table: mtf.Tensor,
    targets: mtf.Tensor,
    vocab_size: int,
    bias: mtf.Tensor | None,
    cap: float,
    with_accuracy: bool,
    temperature: float = 1.0,
) -> list[mtf.Tensor]:
    if x.shape.dims != [*targets.shape.dims, table.shape[-1]]:
        raise ValueError(
            f"x must have the dimensions of the targets, {targets.shape}, and then the last one "
            f"of the table, {table.shape}, but it is {x.shape}."
        )
    padded = vocab_size < table.shape[0].size
    settings = _Settings(vocab_size, padded, 0.0, 0.0, with_accuracy, True, temperature)
    ones = mtf.ones(x.mesh, targets.shape)
    return _RowLosses((x, table, bias), cap, targets, ones, settings).outputs[1:]


def token_losses(
    x: mtf.Tensor,
    table: mtf.Tensor,
    targets: mtf.Tensor,
    vocab_size: int,
    bias: mtf.Tensor | None = None,
    cap: float = 0.0,
) -> list[mtf.Tensor]:
    """Returns each row's most likely id and its cross-entropy. See `softmax_loss` for arguments."""
    return _row_losses(x, table, targets, vocab_size, bias, cap, with_accuracy=True)


def token_log_probs(
    x: mtf.Tensor,
    table: mtf.Tensor,
    targets: mtf.Tensor,
    vocab_size: int,
    bias: mtf.Tensor | None = None,
    cap: float = 0.0,
    temperature: float = 1.0,
) -> mtf.Tensor:
    """Returns each target's log-probability under `softmax(x @ table.T + bias)`, in float32.

    `x` is [rows..., depth] and `table` is [vocab, depth]. `targets` and the result are [rows...].
    Ids from `vocab_size` on are padding, and get no probability. With a `cap`, each logit z becomes
    `cap * tanh(z / cap)`. The logits are divided by the `temperature` last, as in sampling.

    The result is differentiable in `x`, `table` and `bias`, and neither the forward nor the
    backward pass holds all the logits at once.
    """
    (losses,) = _row_losses(x, table, targets, vocab_size, bias, cap, False, temperature)
    return losses * -1.0

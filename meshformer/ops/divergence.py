"""The generalised Jensen-Shannon divergence between two models' next-token distributions."""

import math

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, LaidOut, to_float32
from meshformer.ops.fusion import fused
from meshformer.ops.logits import MASKED, Chunk, ChunkedLoss, chunk_logits
from meshformer.ops.reshaping import as_held

# What makes a model's logits: its hidden states, its output table, its bias or None, and the soft
# cap of its logits or 0.
Factors = tuple[mtf.Tensor, mtf.Tensor, mtf.Tensor | None, float]


def _masked(logits: tf.Tensor, is_real: tf.Tensor) -> tf.Tensor:
    return tf.where(is_real, to_float32(logits), MASKED)


@fused
def _log_sums(student: tf.Tensor, teacher: tf.Tensor, is_real: tf.Tensor) -> tf.Tensor:
    """Returns each model's log-sum-exp over this device's part of the vocabulary, as [2, rows]."""
    return tf.stack([tf.reduce_logsumexp(_masked(x, is_real), 1) for x in (student, teacher)])


def _log_probs(
    student: tf.Tensor, teacher: tf.Tensor, is_real: tf.Tensor, log_sums: tf.Tensor, beta: float
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns the log-probabilities of the student, of the teacher and of their mixture.

    With a `beta` of 0 the student takes the place of the mixture, and with 1 the teacher does.
    """
    log_z = tf.reduce_logsumexp(log_sums, 0)
    p, q = (_masked(x, is_real) - log_z[n][:, None] for n, x in enumerate((student, teacher)))
    if beta in (0, 1):
        return p, q, q if beta else p
    a, b = p + math.log1p(-beta), q + math.log(beta)
    return p, q, tf.maximum(a, b) + tf.math.log1p(tf.exp(-tf.abs(a - b)))


def _kl_weights(beta: float) -> tuple[float, float]:
    """Returns the weights of KL(student | mixture) and of KL(teacher | mixture) in the loss."""
    return (beta, 1 - beta) if beta in (0, 1) else (1 - beta, beta)


@fused
def _divergences(*arguments: tf.Tensor) -> tf.Tensor:
    """Returns this device's terms of KL(student | mixture) and KL(teacher | mixture).

    It takes the arguments of `_log_probs`, and the result is [2, rows].
    """
    p, q, mixture = _log_probs(*arguments)
    return tf.stack([tf.reduce_sum(tf.exp(x) * (x - mixture), 1) for x in (p, q)])


@fused
def _logits_gradient(
    divergences: tf.Tensor, weights: tf.Tensor, dtype: tf.DType, *arguments: tf.Tensor
) -> tf.Tensor:
    (p, q, mixture), beta = _log_probs(*arguments), arguments[-1]
    if beta == 0:
        gradient = tf.exp(p) - tf.exp(q)
    else:
        # The two terms' gradients through the mixture cancel.
        gradient = _kl_weights(beta)[0] * tf.exp(p) * (p - mixture - divergences[0][:, None])
    return tf.cast(gradient * weights[:, None], dtype)


class _Divergence(ChunkedLoss):
    def __init__(
        self, student: Factors, teacher: Factors, weights: mtf.Tensor, size: int, beta: float
    ) -> None:
        x, table, bias, self._teacher_cap = teacher
        super().__init__("divergence", student[:3], student[3], x, weights, [as_held(table), bias])
        self._size, self._beta = size, beta

    def compute(self, on: Devices, *inputs: LaidOut) -> LaidOut:
        *own, table, bias = inputs
        return super().compute(on, *own, on.map(tf.cast, table, self.arguments[3].dtype), bias)

    def chunk_loss(
        self, on: Devices, chunk: Chunk, with_gradient: bool, *others: LaidOut
    ) -> tuple[LaidOut, list[LaidOut], LaidOut | None]:
        (table, bias), (vocab, depth) = others, self.arguments[5].shape.dims
        teacher = chunk_logits(on, chunk.targets, table, bias, self._teacher_cap, depth)
        logits = [chunk.logits, teacher, on.map(lambda ids: ids < self._size, chunk.ids)]
        # In exact mode each device takes the whole vocabulary, so that no sum here is split.
        gathered = on.axis(vocab) if on.target.exact else None
        if gathered is not None:
            logits = [on.impl.allconcat(x, gathered, len(x.slice_shape) - 1) for x in logits]
            vocab = mtf.Dimension("whole_vocab", vocab.size)
        arguments = *logits, on.stacked(on.map(_log_sums, *logits), vocab), self._beta
        divergences = on.summed(on.map(_divergences, *arguments), [vocab])
        own, other = _kl_weights(self._beta)
        loss = on.map(lambda x: own * x[0] + other * x[1], divergences)
        if not with_gradient:
            return loss, [], None
        dtype = self.inputs[0].dtype
        dlogits = on.map(_logits_gradient, divergences, chunk.weights, dtype, *arguments)
        return loss, [], dlogits if gathered is None else on.impl.allsplit(dlogits, gathered, 1)


def divergence(
    student: Factors, teacher: Factors, weights: mtf.Tensor, vocab_size: int, beta: float
) -> mtf.Tensor:
    """Returns the sum over rows of `weights` times the divergence between two models.

    A row's divergence is `beta * KL(teacher | m) + (1 - beta) * KL(student |
    m)`, where the mixture `m` is `beta * teacher + (1 - beta) * student`. With a `beta` of 0 it is
    KL(teacher | student), and with 1 the reverse. Only the student gets a gradient. Ids from
    `vocab_size` on are padding, and are left out.
    """
    return _Divergence(student, teacher, weights, vocab_size, beta).output

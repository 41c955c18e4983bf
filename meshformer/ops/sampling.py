"""Chooses each row's next token from its logits, on the devices.

A row's choice depends only on its own logits, which every device sees whole, on the ids that it
has read, and on a uniform number that the host has drawn for it.
"""

import math
from typing import NamedTuple

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, LaidOut, Op

# Leaves room in an int64 for the sum over a vocabulary of eight million ids.
_EXACT_WEIGHT = 2**40


class Sampler(NamedTuple):
    """Scalars. A temperature of 0 is greedy, and a `top_k` of 0 keeps all ids."""

    temperature: mtf.Tensor
    top_k: mtf.Tensor
    top_p: mtf.Tensor
    min_p: mtf.Tensor
    repetition_penalty: mtf.Tensor
    # The temperature at which log-probabilities are taken, or 0 if none is wanted.
    score_temperature: mtf.Tensor


def _penalized(logits: tf.Tensor, history: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
    """Lowers the logits of the ids in each row's `history`, once however often they occur."""
    seen = tf.gather(logits, history, batch_dims=1)
    rows = tf.broadcast_to(tf.range(history.shape[0])[:, None], history.shape)
    lowered = tf.where(seen < 0, seen * penalty, seen / penalty)
    return tf.tensor_scatter_nd_update(logits, tf.stack([rows, history], -1), lowered)


def _top_ids_reaching(logits: tf.Tensor, weights: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
    """The fewest of each row's best ids whose `weights` sum to `wanted`. Lower ids win ties.

    It finds the last one's logit bit by bit, since sorting a vocabulary takes many times as long.
    """
    # Integers in the order of the floats, in which 0 and -0 are a tie.
    bits = tf.bitcast(logits, tf.int32)
    keys, zero = tf.where(bits < 0, tf.int32.min - bits, bits), tf.zeros([], weights.dtype)

    def weight_of(chosen: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.where(chosen, weights, zero), 1, True)

    def try_bit(bit: tf.Tensor, least: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return bit // 2, tf.where(weight_of(keys >= least + bit) >= wanted, least + bit, least)

    start = tf.where(weight_of(keys >= 0) >= wanted, 0, tf.int32.min)
    _, least = tf.while_loop(lambda bit, _: bit > 0, try_bit, (2**30, start), parallel_iterations=1)
    is_tied = tf.equal(keys, least)
    before = weight_of(keys > least) + tf.cumsum(
        tf.where(is_tied, weights, zero), 1, exclusive=True
    )
    return (keys > least) | (is_tied & (before < wanted))


def _sample(
    logits: tf.Tensor,
    uniform: tf.Tensor,
    temperature: tf.Tensor,
    top_k: tf.Tensor,
    top_p: tf.Tensor,
    min_p: tf.Tensor,
    is_exact: bool,
) -> tf.Tensor:
    """In the order of ids, where rounding cannot swap two that are nearly equal."""
    wide = tf.cast(logits, uniform.dtype)
    weights = tf.exp((wide - tf.reduce_max(wide, 1, True)) / temperature)
    # The likeliest id has this weight. In exact mode weights are integers, which add exactly.
    largest = tf.constant(_EXACT_WEIGHT, tf.int64) if is_exact else tf.ones([], weights.dtype)
    weights = tf.cast(weights * _EXACT_WEIGHT, tf.int64) if is_exact else weights

    def share(fraction: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        return tf.cast(fraction * tf.cast(total, fraction.dtype), total.dtype)

    def within(weights: tf.Tensor, counted: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
        return weights * tf.cast(_top_ids_reaching(logits, counted, wanted), weights.dtype)

    ones = tf.ones(logits.shape, tf.int32)
    among_k = tf.cond(top_k > 0, lambda: within(weights, ones, top_k), lambda: weights)
    wanted = share(top_p, tf.reduce_sum(among_k, 1, True))
    weights = tf.cond(top_p < 1, lambda: within(among_k, among_k, wanted), lambda: among_k)
    weights *= tf.cast(weights >= share(min_p, largest), weights.dtype)
    mass = tf.cumsum(weights, 1)
    is_past = (mass > share(uniform, mass[:, -1:])) & (weights > 0)
    return tf.where(tf.reduce_any(is_past, 1), _argmax(is_past), _argmax(logits))


def _log_probs(logits: tf.Tensor, ids: tf.Tensor, is_exact: bool) -> tf.Tensor:
    if is_exact:
        # The same roundings as in `ops.loss`.
        return tf.gather(logits, ids, batch_dims=1) - tf.reduce_logsumexp(logits, 1)
    return tf.gather(tf.nn.log_softmax(logits), ids, batch_dims=1)


def _argmax(x: tf.Tensor) -> tf.Tensor:
    return tf.argmax(tf.cast(x, tf.float32), 1, tf.int32)


class _Choose(Op):
    def __init__(
        self,
        logits: mtf.Tensor,
        history: mtf.Tensor,
        uniform: mtf.Tensor,
        sampler: Sampler,
        size: int,
        is_greedy: bool,
    ) -> None:
        dims = logits.shape.dims[:-1]
        super().__init__(
            "choose", [logits, history, uniform, *sampler], [(dims, tf.int32), (dims, tf.float32)]
        )
        self._size, self._is_greedy = size, is_greedy

    def compute(self, on: Devices, logits: LaidOut, *rest: LaidOut) -> LaidOut:
        vocab, shape = self.inputs[0].shape[-1], on.impl.slice_shape(self.output.shape)
        if (axis := on.axis(vocab)) is not None:
            logits = on.impl.allconcat(logits, axis, len(shape))
        # A TPU has no float64.
        exact, dtype = on.target.exact, tf.float32 if on.target.platform == "tpu" else tf.float64

        def choose(
            logits: tf.Tensor, history: tf.Tensor, uniform: tf.Tensor, *settings: tf.Tensor
        ) -> LaidOut:
            logits = tf.reshape(logits, [-1, vocab.size])[:, : self._size]
            rows = uniform.shape.num_elements()
            history, uniform = (
                tf.repeat(tf.reshape(x, [rows, -1]), logits.shape[0] // rows, 0)
                for x in (history, uniform)
            )
            temperature, top_k, top_p, min_p, penalty, scored_at = settings
            uniform, temperature, top_p, min_p = (
                tf.cast(x, dtype) for x in (uniform, temperature, top_p, min_p)
            )
            if self._is_greedy:
                ids = _argmax(logits)
            else:
                penalized = tf.cond(
                    tf.equal(penalty, 1),
                    lambda: logits,
                    lambda: _penalized(logits, history, penalty),
                )
                ids = tf.cond(
                    temperature > 0,
                    lambda: _sample(penalized, uniform, temperature, top_k, top_p, min_p, exact),
                    lambda: _argmax(penalized),
                )
            scores = tf.cond(
                scored_at > 0,
                lambda: _log_probs(logits / scored_at, ids, exact),
                lambda: tf.zeros(ids.shape),
            )
            is_finite = tf.math.is_finite(tf.gather(logits, ids, batch_dims=1))
            scores = tf.where(is_finite, scores, math.nan)
            return tf.reshape(ids, shape), tf.reshape(scores, shape)

        return on.map(choose, logits, *rest)


def choose_tokens(
    logits: mtf.Tensor,
    history: mtf.Tensor,
    uniform: mtf.Tensor,
    sampler: Sampler,
    vocab_size: int,
    is_greedy: bool = False,
) -> list[mtf.Tensor]:
    """Ids below `vocab_size`, and if asked their log probabilities as the model gives them.

    A log probability is NaN, asked for or not, if the logits are not finite.

    A row may have logits for several steps, which share its history and its `uniform` number.
    `history` holds the ids that each row has read, in any order and with any repeats. Where it is
    known that the sampler `is_greedy` and has no penalty, there is far less to compile.
    """
    return _Choose(logits, history, uniform, sampler, vocab_size, is_greedy).outputs

"""Chooses each row's next token from its logits, on the devices.

A row's choice depends on only three things: its own logits, which are all-gathered if the
vocabulary is split, the ids that it has read, and a uniform random number from the host. So it does
not depend on the mesh or on the other rows.
"""

import math
from typing import NamedTuple

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, LaidOut, Op

# The integer weight of the most likely id in exact mode. The sum over a vocabulary of eight million
# ids still fits into an int64.
_EXACT_WEIGHT = 2**40


class Sampler(NamedTuple):
    """The settings of sampling, as scalars. A temperature of 0 is greedy, and `top_k` 0 is off."""

    temperature: mtf.Tensor
    top_k: mtf.Tensor
    top_p: mtf.Tensor
    min_p: mtf.Tensor
    repetition_penalty: mtf.Tensor
    # The temperature at which log-probabilities are taken, or 0 if they are not wanted.
    score_temperature: mtf.Tensor


def _penalized(logits: tf.Tensor, history: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
    """Applies the repetition penalty to the ids in each row's `history`, once for each id."""
    seen = tf.gather(logits, history, batch_dims=1)
    rows = tf.broadcast_to(tf.range(history.shape[0])[:, None], history.shape)
    lowered = tf.where(seen < 0, seen * penalty, seen / penalty)
    return tf.tensor_scatter_nd_update(logits, tf.stack([rows, history], -1), lowered)


def _top_ids_reaching(logits: tf.Tensor, weights: tf.Tensor, wanted: tf.Tensor) -> tf.Tensor:
    """Returns a mask of the fewest top ids of each row whose `weights` sum to at least `wanted`.

    The lower id wins a tie. The threshold logit is found by a binary search over its bits, because
    sorting a vocabulary takes many times as long.
    """
    # These integer keys have the same order as the floats, with 0 and -0 equal.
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
    """Samples an id for each row, after the temperature, top-k, top-p and min-p, in that order.

    The cumulative distribution runs in the order of the ids. If it were sorted by probability,
    rounding could swap two ids that are nearly equally likely.
    """
    wide = tf.cast(logits, uniform.dtype)
    weights = tf.exp((wide - tf.reduce_max(wide, 1, True)) / temperature)
    # The most likely id has the weight `largest`. In exact mode the weights are integers, which add
    # exactly.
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
        # This rounds as `ops.loss` does, so that decoding and training give the same bits.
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
    """Returns each row's next id, which is below `vocab_size`, and that id's log-probability.

    The log-probability is taken at the sampler's `score_temperature`, before any penalty or filter,
    and is 0 if that temperature is 0. In either case it is NaN if the chosen id's logit is not
    finite.

    `history` holds the ids that each row has read, in any order and with any repeats. A row may
    have logits for several steps, which share its history and its `uniform` number. Set `is_greedy`
    if the sampler is known to be greedy and to have no penalty, which leaves far less to compile.
    """
    return _Choose(logits, history, uniform, sampler, vocab_size, is_greedy).outputs

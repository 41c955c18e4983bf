"""Speculative decoding by prompt lookup, which lets one step check several guessed tokens.

Texts repeat names and phrases. If a row's last two tokens have occurred together earlier in the
row, the tokens that followed them are the guesses. A guess is accepted only if the model chooses
that same token, so the output is the same as without guesses.
"""

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, LaidOut, Op


def _proposed(
    history: tf.Tensor, position: tf.Tensor, remaining: tf.Tensor, width: int
) -> tuple[tf.Tensor, tf.Tensor]:
    places, offsets, rank = tf.range(history.shape[-1]), tf.range(width), position.shape.rank
    position, remaining = position[..., None], remaining[..., None]

    def at(index: tf.Tensor) -> tf.Tensor:
        index = tf.clip_by_value(index, 0, history.shape[-1] - 1)
        return tf.gather(history, index, batch_dims=rank)

    ids, is_used = at(position), offsets < remaining
    if width > 1:
        before = tf.concat([tf.fill(position.shape, -1), history[..., :-1]], -1)
        matches = tf.equal(history, ids) & tf.equal(before, at(position - 1)) & (places < position)
        latest = tf.reduce_max(tf.where(matches, places, -1), -1, keepdims=True)
        ids = tf.where(offsets > 0, at(latest + offsets), ids)
        is_used &= tf.equal(offsets, 0) | ((latest >= 0) & (latest + offsets <= position))
    return ids, tf.where(is_used, position + offsets, -1)


class _Propose(Op):
    def __init__(self, inputs: list[mtf.Tensor], step: mtf.Dimension) -> None:
        super().__init__("propose", inputs, [([*inputs[1].shape, step], tf.int32)] * 2)

    def compute(self, on: Devices, *inputs: LaidOut) -> LaidOut:
        return on.map(_proposed, *inputs, self.output.shape[-1].size)


def propose(
    history: mtf.Tensor, position: mtf.Tensor, remaining: mtf.Tensor, step: mtf.Dimension
) -> list[mtf.Tensor]:
    """Returns the ids and the positions of a step, each [batch..., step].

    A row's first entry is its last token, and the others are guesses. `history` holds each row's
    ids up to and including its `position`. A row gets at most `remaining` entries, and an unused
    entry has the position -1.
    """
    return _Propose([history, position, remaining], step).outputs


def _accepted(
    ids: tf.Tensor, positions: tf.Tensor, chosen: tf.Tensor, ends: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    is_end = tf.reduce_any(tf.equal(chosen[..., None], ends[..., None, :]), -1)
    continues = tf.equal(chosen[..., :-1], ids[..., 1:]) & ~is_end[..., :-1]
    is_right = (positions >= 0) & tf.concat([tf.ones_like(is_end[..., :1]), continues], -1)
    counts = tf.equal(tf.cumsum(tf.cast(~is_right, tf.int32), -1), 0)
    return tf.reduce_sum(tf.cast(counts, tf.int32), -1), tf.reduce_any(counts & is_end, -1)


class _Accept(Op):
    def __init__(self, inputs: list[mtf.Tensor]) -> None:
        rows = inputs[0].shape.dims[:-1]
        super().__init__("accept", inputs, [(rows, tf.int32), (rows, tf.bool)])

    def compute(self, on: Devices, *inputs: LaidOut) -> LaidOut:
        return on.map(_accepted, *inputs)


def accept(
    ids: mtf.Tensor, positions: mtf.Tensor, chosen: mtf.Tensor, ends: mtf.Tensor
) -> list[mtf.Tensor]:
    """Returns how many of each row's `chosen` tokens are valid, and whether the row has ended.

    `ids` and `positions` come from `propose`, and `chosen` has the model's next token for each. A
    token is valid if all guesses before it were right and none of them ended the row. A row has
    ended if its last valid token is in `ends`.
    """
    return _Accept([ids, positions, chosen, ends]).outputs

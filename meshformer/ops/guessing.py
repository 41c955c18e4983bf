"""Guesses a row's next tokens from its own text, so that one step can check several.

Texts repeat names and phrases. Where a row's last two tokens have stood together before, the
tokens that followed them then are the guesses. A guess counts only if it is the very token that
the model chooses there, so the output is the same as without guesses.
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
    """The ids and the positions [batch..., step] of a step: a row's last id, and then guesses.

    `history` has each row's ids up to its `position`. A row gets no more places than it has
    `remaining` tokens, and the position of an empty place is -1.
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
    """How many of each row's `chosen` tokens stand, and whether the last of those is in `ends`.

    A token stands if every guess that it was chosen after was right.
    """
    return _Accept([ids, positions, chosen, ends]).outputs

"""Turns a router's logits into each token's chosen experts and their gates."""

import math
from typing import NamedTuple

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, LaidOut, Op, like
from meshformer.ops.fusion import fused
from meshformer.ops.graph import graph_state


class ChoiceRule(NamedTuple):
    """How a token chooses its `top_k` experts.

    The scores are the softmax of the logits or, if `is_sigmoid`, the sigmoid of each. The experts
    with the best scores are chosen. Their scores become their gates, divided by their sum if the
    rule `normalizes`.

    The experts form `groups` equal groups of neighbours. A token chooses only within the
    `top_groups` groups whose two best scores have the largest sum.
    """

    top_k: int
    is_sigmoid: bool = False
    normalizes: bool = True
    groups: int = 1
    top_groups: int = 1


def _top_k(values: tf.Tensor, count: int) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """Returns the index and a one-hot mask for each of the `count` largest entries of each row.

    The lower index wins a tie.
    """
    found = []
    for _ in range(count):
        index = tf.argmax(values, -1, tf.int32)
        mask = tf.equal(tf.range(values.shape[-1]), index[..., None])
        values = tf.where(mask, -math.inf, values)
        found.append((index, mask))
    return found


def _picked(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.where(mask, values, 0.0), -1)


def _in_best_groups(scores: tf.Tensor, rule: ChoiceRule) -> tf.Tensor:
    """Sets the scores outside each token's `top_groups` best groups to minus infinity."""
    grouped = tf.reshape(scores, [*scores.shape[:-1], rule.groups, -1])
    totals = sum(_picked(grouped, mask) for _, mask in _top_k(grouped, 2))
    is_kept = tf.reduce_any([mask for _, mask in _top_k(totals, rule.top_groups)], 0)
    return tf.reshape(tf.where(is_kept[..., None], grouped, -math.inf), scores.shape)


def _choose(
    rule: ChoiceRule, logits: tf.Tensor, scales: tf.Tensor | None, bias: tf.Tensor | None
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    scores = probabilities = tf.sigmoid(logits) if rule.is_sigmoid else tf.nn.softmax(logits)
    if rule.is_sigmoid:
        probabilities = scores / (tf.reduce_sum(scores, -1, keepdims=True) + 1e-20)
    ranked = scores if bias is None else scores + bias
    if rule.top_groups < rule.groups:
        ranked = _in_best_groups(ranked, rule)
    choices, masks = zip(*_top_k(ranked, rule.top_k), strict=True)
    gates = [_picked(scores, mask) for mask in masks]
    if rule.normalizes and rule.top_k == 1:
        # Dividing the gate by itself would leave a gradient of rounding errors, which Adam would
        # magnify.
        gates = [tf.ones_like(gates[0])]
    elif rule.normalizes:
        # The sum of sigmoids, unlike that of the largest probabilities, can be very small.
        total = sum(gates) + (1e-20 if rule.is_sigmoid else 1e-9)
        gates = [gate / total for gate in gates]
    if scales is not None:
        gates = [gate * _picked(scales, mask) for gate, mask in zip(gates, masks, strict=True)]
    return probabilities, tf.stack(gates, -1), tf.stack(choices, -1)


_fused_choose = fused(_choose)


@fused
def _choose_gradients(
    rule: ChoiceRule,
    logits: tf.Tensor,
    scales: tf.Tensor | None,
    bias: tf.Tensor | None,
    *grads: tf.Tensor | None,
) -> tuple[tf.Tensor, ...]:
    sources = [tf.identity(x) for x in (logits, scales) if x is not None]
    results = _choose(rule, sources[0], None if scales is None else sources[1], bias)
    ys, dys = zip(
        *((y, dy) for y, dy in zip(results, grads, strict=False) if dy is not None), strict=True
    )
    return tuple(tf.gradients(list(ys), sources, list(dys), unconnected_gradients="zero"))


class _Choose(Op):
    def __init__(
        self, inputs: list[mtf.Tensor | None], choice: mtf.Dimension, rule: ChoiceRule
    ) -> None:
        logits: mtf.Tensor = inputs[0]
        *leading, experts = logits.shape.dims
        outputs = [like(logits), ([*leading, choice], tf.float32), ([*leading, choice], tf.int32)]
        super().__init__("choose", inputs, outputs, whole=[experts, choice])
        self.rule = rule

    def backward(self, *grads: mtf.Tensor | None) -> list[mtf.Tensor | None]:
        dlogits, *dscales = _ChooseGradient(self, *grads[:2]).outputs
        return [dlogits, dscales[0] if dscales else None, None]

    def compute(self, on: Devices, *inputs: LaidOut) -> LaidOut:
        return on.map(lambda *xs: _fused_choose(self.rule, *xs), *inputs)


class _ChooseGradient(Op):
    def __init__(self, forward: _Choose, *grads: mtf.Tensor | None) -> None:
        outputs = [like(x) for x in forward.arguments[:2] if x is not None]
        super().__init__("choose_gradient", [*forward.arguments, *grads], outputs)
        self._rule = forward.rule

    def compute(self, on: Devices, *inputs: LaidOut) -> LaidOut:
        dlogits, *dscales = on.map(lambda *xs: _choose_gradients(self._rule, *xs), *inputs)
        tokens = [dim for dim in self.output.shape if dim not in self.outputs[-1].shape]
        return dlogits, *(on.summed(x, tokens) for x in dscales)


def choose(
    logits: mtf.Tensor,
    choice: str,
    rule: ChoiceRule,
    scales: mtf.Tensor | None = None,
    bias: mtf.Tensor | None = None,
) -> list[mtf.Tensor]:
    """Chooses each token's experts from float32 `logits` of [..., experts].

    Returns the probabilities of all experts, the gates of the chosen ones, and their int32 indices.
    The last two have a new dimension named `choice` in the place of the experts. Each gate is
    multiplied by its expert's entry of `scales`. `bias` is added to the scores only to rank them,
    and gets no gradient.
    """
    if scales and graph_state(logits.graph).exact:
        # The broadcast makes the sum of the scales' gradient over the tokens an operation of its
        # own, which exact mode can see.
        scales = mtf.broadcast(scales, logits.shape)
    return _Choose([logits, scales, bias], mtf.Dimension(choice, rule.top_k), rule).outputs

"""From a router's logits to each token's experts and their gates."""

import math
from typing import NamedTuple

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, LaidOut, Op, like
from meshformer.ops.fusion import fused
from meshformer.ops.graph import graph_state


class ChoiceRule(NamedTuple):
    """A token takes the `top_k` experts with the best scores, which are their gates too.

    Scores are a softmax of the logits, or a sigmoid of each. The experts form `groups` equal runs,
    and a token chooses within the `top_groups` whose two best scores have the largest sum.
    """

    top_k: int
    is_sigmoid: bool = False
    normalizes: bool = True
    groups: int = 1
    top_groups: int = 1


def _top_k(values: tf.Tensor, count: int) -> list[tuple[tf.Tensor, tf.Tensor]]:
    """The index of each of the largest entries, and a mask for it. Of equals, the first wins."""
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
        # A quotient would leave a gradient of rounding errors, which Adam would magnify.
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
    """Float32 [..., experts] to probabilities, and the gates and numbers of the chosen experts.

    Those lie along a new dimension named `choice`. Each gate is multiplied by its expert's entry of
    `scales`. A `bias` is added to the scores only to choose, and gets no gradient.
    """
    if scales and graph_state(logits.graph).exact:
        # The sum of their gradient over the tokens is then an operation of its own.
        scales = mtf.broadcast(scales, logits.shape)
    return _Choose([logits, scales, bias], mtf.Dimension(choice, rule.top_k), rule).outputs

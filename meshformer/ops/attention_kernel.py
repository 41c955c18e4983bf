"""Attention from one device's queries to one block of keys, a strip of queries at a time.

A strip is a range of consecutive queries. Only one strip's scores exist at once, and none are kept
for the gradient, so memory is linear in the length.

Tensors are [batch..., heads, length, d_kv]. Keys and values may have fewer heads, each of which
serves a group of neighbouring query heads. `log_sum` is always the log-sum-exp of each query's
scores, which is the logarithm of its softmax's denominator.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from meshformer.compat import tf
from meshformer.ops.base import to_float32
from meshformer.ops.fusion import fused
from meshformer.ops.hashing import dropout_factor, fold
from meshformer.program.target import Tiling

# A causal strip rounds its number of keys up to one of this many lengths, because each length is
# another kernel to compile.
KEY_LENGTHS = 16
# The score of a masked pair, and the lower limit of a row's maximum. Because of the gap between
# them, a query whose keys are all masked gets weights of exactly zero.
_FORBIDDEN, _FLOOR = -1e30, -1e29


@dataclass(frozen=True)
class Pattern:
    """Which keys a query sees, by position, and the rate of dropout on the attention weights.

    `window` includes the query's own position. With a `stride`, key i summarises that many
    positions from i * stride on, and has the last of them as its position.
    """

    causal: bool = False
    window: int | None = None
    stride: int = 1
    dropout: float = 0.0


class Queries(NamedTuple):
    """Each query's position, segment and dropout key, shaped to broadcast against the scores."""

    position: tf.Tensor
    segment: tf.Tensor | None
    dropout_keys: tf.Tensor | None


class Keys(NamedTuple):
    """Each key's position and segment, shaped to broadcast against the scores."""

    position: tf.Tensor
    segment: tf.Tensor | None


def keys_at(position: tf.Tensor, segment: tf.Tensor | None) -> Keys:
    """Returns the `Keys` for positions of [keys] and segments of [batch..., keys]."""
    if segment is not None:
        segment = tf.reshape(segment, [*segment.shape[:-1], 1, 1, -1])
    return Keys(position, segment)


def cut(x: tf.Tensor | None, axis: int, span: slice) -> tf.Tensor | None:
    """Returns the entries `span` of `x` along `axis`. None stays None."""
    if x is None or x.shape[axis] == span.stop - span.start:
        return x
    begin, size = [0] * x.shape.rank, x.shape.as_list()
    begin[axis], size[axis] = span.start, span.stop - span.start
    return tf.slice(x, begin, size)


def _strips(
    q: tf.Tensor, k: tf.Tensor, pattern: Pattern, lag: int | None, tiling: Tiling
) -> dict[tuple[int, int], list[slice]]:
    """Cuts the queries into strips, and groups those by the range of keys that they need.

    Returns a dict from (first key, end of the keys) to its strips, in order. Masked keys can be
    left out of a range only if the `lag` is known, which says that query i has the position of key
    i + lag.
    """
    *leading, queries, _ = q.shape
    keys, rows = k.shape[-2], tiling.attention_rows
    if pattern.window is None or lag is None:
        rows *= max(1, tiling.attention_elements // (math.prod(leading) * keys * rows))
    granule = rows * math.ceil(keys / (rows * KEY_LENGTHS))
    groups: dict[tuple[int, int], list[slice]] = {}
    for start in range(0, queries, rows):
        stop, first, last = min(start + rows, queries), 0, keys
        if lag is not None and pattern.window is not None:
            reach = rows * math.ceil((pattern.window - 1) / rows)
            first, last = start + lag - reach, stop + lag + (0 if pattern.causal else reach)
        elif lag is not None and pattern.causal:
            last = granule * math.ceil((stop + lag) / granule)
        # A strip that sees none of these keys still gets one, which is then masked.
        span = min(max(first, 0), keys - 1), min(max(last, 1), keys)
        groups.setdefault(span, []).append(slice(start, stop))
    return groups


class Pairs(NamedTuple):
    """Everything besides q and k that affects the scores of some queries against some keys."""

    bias: tf.Tensor | None
    queries: Queries
    keys: Keys
    pattern: Pattern

    def cut(self, rows: slice, columns: slice) -> "Pairs":
        return self._replace(
            queries=Queries(*(cut(x, -2, rows) for x in self.queries)),
            keys=Keys(*(cut(x, -1, columns) for x in self.keys)),
        )


def bias_index(bias: tf.Tensor, queries: Queries, keys: Keys) -> tf.Tensor:
    """Returns the index of each (head, query, key) in the flattened [heads, distance] bias."""
    heads, width = bias.shape
    distance = tf.clip_by_value(keys.position - queries.position + width // 2, 0, width - 1)
    return distance + tf.range(heads)[:, None, None] * width


def _masked(scores: tf.Tensor, pairs: Pairs) -> tf.Tensor:
    """Adds the bias to the scores in float32, and masks the keys that a query may not see."""
    bias, queries, keys, pattern = pairs
    scores = to_float32(scores)
    if bias is not None:
        scores += tf.gather(tf.reshape(bias, [-1]), bias_index(bias, queries, keys))
    rules = []
    if pattern.causal:
        rules.append(keys.position <= queries.position)
    if pattern.window is not None:
        rules.append(tf.abs(queries.position - keys.position) < pattern.window)
    if keys.segment is not None:
        rules.append(tf.equal(keys.segment, 1 if queries.segment is None else queries.segment))
    for rule in rules:
        scores = tf.where(rule, scores, _FORBIDDEN)
    return scores


def _dropped(x: tf.Tensor, pairs: Pairs) -> tf.Tensor:
    if not (rate := pairs.pattern.dropout):
        return x
    return x * dropout_factor(fold(pairs.queries.dropout_keys, pairs.keys.position), rate)


def softmax(scores: tf.Tensor, pairs: Pairs) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the attention weights, after masking and dropout, and each query's `log_sum`."""
    masked = _masked(scores, pairs)
    largest = tf.maximum(tf.reduce_max(masked, -1, keepdims=True), _FLOOR)
    exponentials = tf.exp(masked - largest)
    total = tf.maximum(tf.reduce_sum(exponentials, -1, keepdims=True), 1.0)
    weights = _dropped(exponentials * (1 / total), pairs)
    return tf.cast(weights, scores.dtype), largest + tf.math.log(total)


_weights = fused(softmax)


@fused
def score_gradients(
    scores: tf.Tensor, dweights: tf.Tensor, log_sum: tf.Tensor, mean: tf.Tensor, pairs: Pairs
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the recomputed attention weights and the gradient of the scores.

    `mean` is the result of `expected`.
    """
    weights = tf.exp(_masked(scores, pairs) - log_sum)
    dscores = weights * (_dropped(to_float32(dweights), pairs) - mean)
    weights = _dropped(weights, pairs)
    return tf.cast(weights, scores.dtype), tf.cast(dscores, scores.dtype)


@functools.partial(fused, size_factor=8)
def _attend_one(
    q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, pairs: Pairs
) -> tuple[tf.Tensor, tf.Tensor]:
    """Computes `attend` for a single query, as in decoding, in one fused kernel.

    The matrix products are part of the kernel, since they are so small that launching them
    separately would cost more than their work.
    """
    *batch, heads, _, d_kv = q.shape
    groups, length = [*batch, k.shape[-3], heads // k.shape[-3]], k.shape[-2]
    dtype, (q, k, v) = v.dtype, map(to_float32, (q, k, v))
    scores = tf.matmul(tf.reshape(q, [*groups, d_kv]), k, transpose_b=True)
    scores = tf.reshape(scores, [*batch, heads, 1, length])
    weights, log_sum = softmax(scores, pairs)
    y = tf.matmul(tf.reshape(weights, [*groups, length]), v)
    return tf.cast(tf.reshape(y, [*batch, heads, 1, v.shape[-1]]), dtype), log_sum


def _repeated(x: tf.Tensor, heads: int) -> tf.Tensor:
    """Repeats each head of keys or values for its group, to give `heads` heads."""
    *batch, own, length, d_kv = x.shape
    if own == heads:
        return x
    spread = tf.broadcast_to(tf.expand_dims(x, -3), [*batch, own, heads // own, length, d_kv])
    return tf.reshape(spread, [*batch, heads, length, d_kv])


def _group_sums(x: tf.Tensor, groups: int) -> tf.Tensor:
    """Sums the heads of each group, which is the gradient of `_repeated`."""
    *batch, heads, length, d_kv = x.shape
    if heads == groups:
        return x
    return tf.reduce_sum(tf.reshape(x, [*batch, groups, heads // groups, length, d_kv]), -3)


def joined(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    """Concatenates strips along the length."""
    return parts[0] if len(parts) == 1 else tf.concat(parts, -2)


def _product(a: tf.Tensor, b: tf.Tensor, transpose_b: bool = False) -> tf.Tensor:
    """Multiplies `a` by `b` for each head. If `b` has one head for all, it is not copied."""
    if a.shape[-3] == b.shape[-3]:
        return tf.matmul(a, b, transpose_b=transpose_b)
    y = tf.matmul(tf.reshape(a, [*a.shape[:-3], 1, -1, a.shape[-1]]), b, transpose_b=transpose_b)
    return tf.reshape(y, [*a.shape[:-1], -1])


def attend(
    q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, pairs: Pairs, lag: int | None, tiling: Tiling
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns attention over these keys alone, and the `log_sum` by which `merge` weights it."""
    if q.shape[-2] == 1:
        return _attend_one(q, k, v, pairs)
    outputs, log_sums = [], []
    if k.shape[-3] > 1:
        k, v = _repeated(k, q.shape[-3]), _repeated(v, q.shape[-3])
    for columns, strips in _strips(q, k, pairs.pattern, lag, tiling).items():
        k_part, v_part = cut(k, -2, slice(*columns)), cut(v, -2, slice(*columns))
        for rows in strips:
            scores = _product(cut(q, -2, rows), k_part, transpose_b=True)
            weights, log_sum = _weights(scores, pairs.cut(rows, slice(*columns)))
            outputs.append(_product(weights, v_part))
            log_sums.append(log_sum)
    return joined(outputs), joined(log_sums)


@fused
def merge(
    a: tf.Tensor, a_log_sum: tf.Tensor, b: tf.Tensor | None, b_log_sum: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Merges attention over two sets of keys into attention over both, with its `log_sum`.

    A `b` of None stands for values of zeros.
    """
    largest = tf.maximum(a_log_sum, b_log_sum)
    log_sum = largest + tf.math.log(tf.exp(a_log_sum - largest) + tf.exp(b_log_sum - largest))
    merged = to_float32(a) * tf.exp(a_log_sum - log_sum)
    if b is not None:
        merged += to_float32(b) * tf.exp(b_log_sum - log_sum)
    return merged, log_sum


def finalize(
    y: tf.Tensor,
    log_sum: tf.Tensor,
    zero_keys: tf.Tensor | None,
    sinks: tf.Tensor | None,
    dtype: tf.DType,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Merges the zero keys and the sinks into attention's result and its `log_sum`.

    The result is cast to `dtype`, and `log_sum` loses its last axis of size 1.
    """
    if zero_keys is not None:
        y, log_sum = merge(y, log_sum, None, tf.math.log(to_float32(zero_keys)))
    if sinks is not None:
        y, log_sum = merge(y, log_sum, None, sinks)
    return tf.cast(y, dtype), tf.squeeze(log_sum, -1)


@fused
def expected(dy: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    """Returns `sum(dy * y)` for each query, the term that softmax's gradient subtracts.

    It equals the mean of the gradients of the attention weights, weighted by those weights.
    """
    return tf.reduce_sum(to_float32(dy) * to_float32(y), -1, keepdims=True)


@fused
def sink_gradients(dy: tf.Tensor, y: tf.Tensor, log_sum: tf.Tensor, sinks: tf.Tensor) -> tf.Tensor:
    """Returns these queries' part of the gradient of each head's sink, as [heads]."""
    products = to_float32(dy) * to_float32(y) * tf.exp(sinks[:, None, None] - log_sum)
    return -tf.reduce_sum(products, [*range(y.shape.rank - 3), -2, -1])


def attend_gradients(
    dy: tf.Tensor,
    y: tf.Tensor,
    log_sum: tf.Tensor,
    q: tf.Tensor,
    k: tf.Tensor,
    v: tf.Tensor,
    pairs: Pairs,
    lag: int | None,
    tiling: Tiling,
) -> tuple[tf.Tensor, ...]:
    """Returns this block's part of the float32 gradients of q, k, v and any bias.

    `y` and `log_sum` are the forward pass's results over all keys, not only over this block.
    """
    means, groups, bias = expected(dy, y), k.shape[-3], pairs.bias
    k, v = _repeated(k, q.shape[-3]), _repeated(v, q.shape[-3])
    dqs, dks, dvs, dbias = [], _SpanSum(k), _SpanSum(v), None
    for span, strips in _strips(q, k, pairs.pattern, lag, tiling).items():
        columns = slice(*span)
        k_part, v_part = cut(k, -2, columns), cut(v, -2, columns)
        dk = dv = None
        for rows in strips:
            q_part, dy_part, lse, mean = (cut(x, -2, rows) for x in (q, dy, log_sum, means))
            strip = pairs.cut(rows, columns)
            scores = tf.matmul(q_part, k_part, transpose_b=True)
            dweights = tf.matmul(dy_part, v_part, transpose_b=True)
            weights, dscores = score_gradients(scores, dweights, lse, mean, strip)
            dv = accumulate(dv, tf.matmul(weights, dy_part, transpose_a=True))
            dk = accumulate(dk, tf.matmul(dscores, q_part, transpose_a=True))
            dqs.append(tf.matmul(dscores, k_part))
            if bias is not None:
                per_pair = tf.reduce_sum(to_float32(dscores), list(range(q.shape.rank - 3)))
                index = bias_index(bias, strip.queries, strip.keys)
                count = bias.shape.num_elements()
                dbias = accumulate(dbias, tf.math.unsorted_segment_sum(per_pair, index, count))
        dks.add(dk, columns)
        dvs.add(dv, columns)
    gradients = to_float32(joined(dqs)), *(_group_sums(x.total(), groups) for x in (dks, dvs))
    return gradients if bias is None else (*gradients, tf.reshape(dbias, bias.shape))


def accumulate(total: tf.Tensor | None, x: tf.Tensor) -> tf.Tensor:
    """Adds `x` to a float32 `total`, which is None before the first term."""
    return to_float32(x) if total is None else total + to_float32(x)


class _SpanSum:
    """Adds up tensors that each cover a range of the length of `like`.

    Neither end of a range may be before that of the previous range. So the entries before the
    latest range are final, and only overlaps have to be added.
    """

    def __init__(self, like: tf.Tensor) -> None:
        self._shape = like.shape.as_list()
        self._finished: list[tf.Tensor] = []
        self._open: tf.Tensor | None = None
        self._span = slice(0, 0)

    def add(self, x: tf.Tensor, span: slice) -> None:
        start, stop = self._span.start, self._span.stop
        self._finish(span.start)
        if span.start < stop:
            overlap = cut(self._open, -2, slice(span.start - start, stop - start))
            x += tf.pad(overlap, [[0, 0]] * (x.shape.rank - 2) + [[0, span.stop - stop], [0, 0]])
        self._open, self._span = x, span

    def total(self) -> tf.Tensor:
        self._finish(self._shape[-2])
        return joined(self._finished)

    def _finish(self, end: int) -> None:
        start, stop = self._span.start, self._span.stop
        if min(end, stop) > start:
            self._finished.append(cut(self._open, -2, slice(0, min(end, stop) - start)))
        if end > stop:
            self._finished.append(tf.zeros([*self._shape[:-2], end - stop, self._shape[-1]]))

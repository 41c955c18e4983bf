"""Attention in exact mode, where each sum is taken on one device and within one strip.

So if the length is split, keys and values are all-gathered instead of passing round a ring. The
backward pass computes the scores twice. Strips of queries against all keys give the gradient of the
queries. Strips of keys against all queries give the gradients of the keys and the values.
"""

import math
from collections.abc import Callable, Sequence

from meshformer.compat import after_all, mtf, tf
from meshformer.ops import attention_kernel as kernel
from meshformer.ops import sums
from meshformer.ops.attention_inputs import Conditions, GradientOp, LoweredConditions, output_specs
from meshformer.ops.attention_kernel import Keys, Pairs, Pattern, Queries, cut
from meshformer.ops.base import Devices, LaidOut, Op, to_float32
from meshformer.ops.heads import repeat_heads
from meshformer.program.exact import ON_GRID, PEAKED_BITS, grid_bits
from meshformer.program.target import Tiling


def _weighted_rows(weights: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """Computes `weights @ rows` exactly, such that a row with the weight 0 affects no bit.

    Each row is rounded to a grid of its own, and its scale moves into the weights. One grid for all
    rows would depend on masked keys, such as later ones or those of another example.
    """
    scale, (weight_bits, row_bits) = sums.slice_scale(rows, [-1]), PEAKED_BITS
    rows = sums.on_grid(to_float32(rows) / scale, tf.ones([]), row_bits)
    weights *= tf.linalg.matrix_transpose(scale)
    mass = tf.reduce_sum(tf.abs(weights), -1, keepdims=True)
    weights = sums.on_grid(weights, sums.slice_scale(mass, []), weight_bits)
    with tf.name_scope(ON_GRID):
        return sums.without_negative_zero(to_float32(tf.matmul(weights, rows)))


def _products(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.matmul(to_float32(a), to_float32(b), transpose_b=True)


def _by_strips(
    run: Callable[[slice, slice, tf.Tensor], Sequence[tf.Tensor]],
    own: tf.Tensor,
    others: int,
    reach: tuple[float, float],
    tiling: Tiling,
) -> tuple[tf.Tensor, ...]:
    """Cuts `own` into strips along its length, calls `run` on each, and joins the results.

    `own` is the queries or the keys, and `others` is the length of the other side. Entry i of `own`
    meets only the others from `i - reach[0]` to `i + reach[1]`. Each call is `run(the strip's
    range, the range of the others, the strip)`.
    """
    *leading, count, _ = own.shape
    rows, parts = tiling.attention_rows, list[Sequence[tf.Tensor]]()
    rows *= max(1, tiling.attention_elements // (math.prod(leading) * others * rows))
    for start in range(0, count, rows):
        span = slice(start, min(start + rows, count))
        first, last = max(0, start - reach[0]), min(others, span.stop + reach[1])
        part = cut(own, -2, span)
        if parts:
            # XLA would otherwise begin all strips at once, and hold all their scores.
            part, *parts[-1] = after_all(part, *parts[-1])
        parts.append(run(span, slice(int(first), int(last)), part))
    return tuple(map(kernel.joined, zip(*parts, strict=True)))


def _transposed(x: tf.Tensor | None) -> tf.Tensor | None:
    """Swaps the last two axes of `x`. A vector becomes a column, and None stays None."""
    if x is None:
        return None
    return x[:, None] if x.shape.rank == 1 else tf.linalg.matrix_transpose(x)


class _Scores(LoweredConditions):
    """Provides the conditions of the scores, with either the keys or the queries all-gathered."""

    def __init__(self, on: Devices, forward: "_ExactAttention", values: Conditions) -> None:
        super().__init__(on, forward.arguments, values)
        self._pattern = forward.pattern
        # How many positions before and after its own a query may see. Limits apply only if query i
        # has the position of key i.
        self.reach = math.inf, math.inf
        is_aligned = self.length == self.memory and values.query_position is None
        if is_aligned and on.axis(self.length) is None:
            window = self._pattern.window or math.inf
            self.reach = window, 0 if self._pattern.causal else window

    def whole(self, x: LaidOut, dim: mtf.Dimension, axis: int = -2) -> LaidOut:
        """All-gathers `x` along the dimension `dim`, which is the negative `axis` of its slices."""
        if x is None or (over := self._on.axis(dim)) is None:
            return x
        return self._on.impl.allconcat(x, over, len(x.slice_shape) + axis)

    def conditions(self, all_keys: bool) -> list[LaidOut]:
        """Returns the laid-out arguments of `pairs`.

        With `all_keys` they are for a device's own queries and all keys. Otherwise they are for its
        own keys and all queries.
        """
        queries = self.query_fields()
        keys = [self._on.indices(self.memory), self._values.key_segment]
        if all_keys:
            keys = [self.whole(x, self.memory, -1) for x in keys]
        else:
            queries = [self.whole(x, self.length) for x in queries]
        return [self._values.bias, *queries, *keys]

    def pairs(self, bias: tf.Tensor | None, *conditions: tf.Tensor) -> Pairs:
        *queries, index, segment = conditions
        return Pairs(bias, Queries(*queries), kernel.keys_at(index, segment), self._pattern)


class _ExactAttention(Op):
    def __init__(self, inputs: list[mtf.Tensor | None], pattern: Pattern) -> None:
        q, _, v = inputs[:3]
        outputs, whole = output_specs(q, v, Conditions(*inputs[3:]))
        super().__init__("attention", inputs, outputs, whole)
        self.pattern = pattern

    def backward(self, dy: mtf.Tensor, _: None) -> list[mtf.Tensor | None]:
        return _ExactAttentionGradient(dy, self).by_argument()

    def compute(self, on: Devices, q: LaidOut, k: LaidOut, v: LaidOut, *rest: LaidOut) -> LaidOut:
        scores = _Scores(on, self, Conditions(*rest))

        def attend(
            q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, *conditions: tf.Tensor
        ) -> tuple[tf.Tensor, ...]:
            def strip(rows: slice, keys: slice, q: tf.Tensor) -> list[tf.Tensor]:
                products, pairs = _products(q, cut(k, -2, keys)), all_pairs.cut(rows, keys)
                weights, log_sum = kernel.softmax(products, pairs)
                return [_weighted_rows(weights, cut(v, -2, keys)), log_sum]

            all_pairs = scores.pairs(*conditions)
            return _by_strips(strip, q, k.shape[-2], scores.reach, on.target.tiling)

        k, v = (scores.whole(x, scores.memory) for x in (k, v))
        result = on.map(attend, q, k, v, *scores.conditions(all_keys=True))
        extra = scores.per_query("zero_keys"), scores.per_query("sinks")
        return on.map(kernel.finalize, *result, *extra, self.output.dtype)


def _bias_gradient_terms(dscores: tf.Tensor, pairs: Pairs) -> tf.Tensor:
    """Returns each query's term of the bias's gradient, as [batch..., heads, queries, distance]."""
    assert pairs.bias is not None
    (*leading, queries, keys), width = dscores.shape, pairs.bias.shape[1]
    index = kernel.bias_index(pairs.bias[:1], pairs.queries, pairs.keys)[0]
    terms = sums.on_grid(dscores, sums.slice_scale(dscores, [-1]), grid_bits(keys, 1))
    with tf.name_scope(ON_GRID):
        totals = tf.math.unsorted_segment_sum(
            tf.transpose(tf.reshape(terms, [-1, queries, keys]), [1, 2, 0]),
            index + tf.range(queries)[:, None] * width,
            queries * width,
        )
    return tf.reshape(tf.transpose(to_float32(totals)), [*leading, queries, width])


class _ExactAttentionGradient(GradientOp):
    _forward: _ExactAttention

    def compute(
        self, on: Devices, dy: LaidOut, y: LaidOut, log_sum: LaidOut, *arguments: LaidOut
    ) -> LaidOut:
        q, k, v, *rest = arguments
        values, tiling = Conditions(*rest), on.target.tiling
        scores = _Scores(on, self._forward, values)

        def query_gradients(*xs: tf.Tensor) -> tuple[tf.Tensor, ...]:
            (q, dy, log_sum, expected, k, v), all_pairs = xs[:6], scores.pairs(*xs[6:])

            def strip(rows: slice, keys: slice, q: tf.Tensor) -> list[tf.Tensor]:
                dy_part, lse, mean = (cut(x, -2, rows) for x in (dy, log_sum, expected))
                q, dy_part = after_all(q, dy_part)
                k_part, pairs = cut(k, -2, keys), all_pairs.cut(rows, keys)
                products, dweights = _products(q, k_part), _products(dy_part, cut(v, -2, keys))
                _, dscores = kernel.score_gradients(products, dweights, lse, mean, pairs)
                dq = _weighted_rows(dscores, k_part)
                return [dq] if pairs.bias is None else [dq, _bias_gradient_terms(dscores, pairs)]

            return _by_strips(strip, q, k.shape[-2], scores.reach, tiling)

        def key_gradients(*xs: tf.Tensor) -> tuple[tf.Tensor, ...]:
            (q, dy, log_sum, expected, k, v), all_pairs = xs[:6], scores.pairs(*xs[6:])

            def strip(keys: slice, rows: slice, k: tf.Tensor) -> list[tf.Tensor]:
                # Scores are [keys, queries] here, which saves transposing them.
                q_part, dy_part, lse, mean = (cut(x, -2, rows) for x in (q, dy, log_sum, expected))
                k, v_part = after_all(k, cut(v, -2, keys))
                pairs = all_pairs.cut(rows, keys)
                pairs = pairs._replace(
                    queries=Queries(*map(_transposed, pairs.queries)),
                    keys=Keys(*map(_transposed, pairs.keys)),
                )
                products, dweights = _products(k, q_part), _products(v_part, dy_part)
                weights, dscores = kernel.score_gradients(
                    products, dweights, _transposed(lse), _transposed(mean), pairs
                )
                factors = (dscores, q_part), (weights, dy_part)
                return [_weighted_rows(a, b) for a, b in factors]

            return _by_strips(strip, k, q.shape[-2], scores.reach[::-1], tiling)

        log_sum, expected = on.map(tf.expand_dims, log_sum, -1), on.map(kernel.expected, dy, y)
        queries = q, dy, log_sum, expected
        all_keys = (scores.whole(x, scores.memory) for x in (k, v))
        dq, *dbias = on.map(query_gradients, *queries, *all_keys, *scores.conditions(all_keys=True))
        all_queries = (scores.whole(x, scores.length) for x in queries)
        dk, dv = on.map(key_gradients, *all_queries, k, v, *scores.conditions(all_keys=False))

        *batch, _, length, _ = self.output.shape.dims
        axes, over = [*range(len(batch)), len(batch) + 1], on.axes([*batch, length])
        learned = [sums.reduce(on, x, axes, over) for x in dbias]
        if values.sinks is not None:
            terms = on.map(_sink_terms, expected, log_sum, scores.per_query("sinks"))
            learned.append(sums.reduce(on, terms, axes, over))
        return *(on.map(tf.cast, x, self.output.dtype) for x in (dq, dk, dv)), *learned


def _sink_terms(expected: tf.Tensor, log_sum: tf.Tensor, sinks: tf.Tensor) -> tf.Tensor:
    """Returns each query's term of the gradient of its head's sink."""
    return tf.squeeze(-expected * tf.exp(sinks - log_sum), -1)


def exact_attention(
    q: mtf.Tensor, k: mtf.Tensor, v: mtf.Tensor, conditions: Conditions, pattern: Pattern
) -> mtf.Tensor:
    """Computes `ops.attention` in exact mode."""
    k, v = (repeat_heads(x, q.shape[-3]) for x in (k, v))
    return _ExactAttention([q, k, v, *conditions], pattern).output

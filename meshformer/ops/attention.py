"""Attention on a mesh, including ring attention for a layout that splits the length.

In ring attention each device keeps its queries, while blocks of keys and values pass from device to
device. So no device ever holds a whole sequence. `attention_kernel` computes each block.
"""

import functools
import math
from collections.abc import Callable

from meshformer.compat import mtf, tf
from meshformer.ops import attention_kernel as kernel
from meshformer.ops import cpu_kernels
from meshformer.ops.attention_call import attention_call
from meshformer.ops.attention_inputs import Conditions, GradientOp, LoweredConditions, output_specs
from meshformer.ops.attention_kernel import Pairs, Pattern, Queries
from meshformer.ops.base import Devices, LaidOut, Op, to_float32
from meshformer.ops.capabilities import Index
from meshformer.ops.exact_attention import exact_attention
from meshformer.ops.graph import graph_state
from meshformer.ops.heads import for_each_group, for_each_head

Totals = list[LaidOut]


class _Ring(LoweredConditions):
    """Passes blocks of keys and values round the ring of devices that split the length.

    If the length is not split, the ring has one device and one block.
    """

    def __init__(
        self, on: Devices, tensors: list[mtf.Tensor], values: Conditions, forward: "_Attention"
    ) -> None:
        super().__init__(on, tensors, values)
        q, k = tensors[:2]
        self._forward, self._pattern = forward, forward.pattern
        # If only the query heads are split, a device's heads may not form whole groups. Each query
        # head then gets its own copy of its keys and values.
        self._heads = q.shape[-3], k.shape[-3]
        self._heads_split_differently = len(set(map(on.axis, self._heads))) > 1
        self.repeats_heads = self._heads_split_differently and k.shape[-3].size > 1
        self.axis = on.axis(self.length)
        self._queries = self.query_fields()

    def per_head(self, x: LaidOut) -> LaidOut:
        """Gives each of a device's query heads its own keys or values, if it `repeats_heads`."""
        return for_each_head(self._on, x, *self._heads) if self.repeats_heads else x

    def per_memory_head(self, dx: LaidOut) -> LaidOut:
        """Sums a gradient of keys or values over the query heads. It is `per_head`'s gradient."""
        if self.repeats_heads:
            return for_each_group(self._on, dx, *self._heads)
        return self._on.summed(dx, self._heads[:1]) if self._heads_split_differently else dx

    def shifts(self) -> list[int]:
        """Returns how many devices each block of keys has travelled when it is used, in order.

        Blocks that are beyond the window of every query are left out.
        """
        if self.axis is None:
            return [0]
        count, window = self._on.impl.shape[self.axis].size, self._pattern.window
        reach = math.ceil((window - 1) / self._on.size(self.length)) if window else count
        if self._pattern.causal or 2 * reach >= count - 1:
            return list(range(min(reach + 1, count) if self._pattern.causal else count))
        return list(range(-reach, reach + 1))

    def circulate(
        self, visit: Callable[..., tuple[Totals, Totals]], k: LaidOut, v: LaidOut
    ) -> tuple[Totals, Totals]:
        """Calls `visit` on each block of keys and values, and returns the two lists of totals.

        Both lists start empty, and each call is:

            query_totals, key_totals = visit(run, k, v, query_totals, key_totals)

        `run` calls a function of `attention_kernel` on the current block. `query_totals` stay on
        the queries' device. `key_totals`, such as the gradients of the keys, travel with the block
        and return to its first device at the end.
        """
        first, *rest = shifts = self.shifts()

        def iteration(shift: Index, step: int, carry: tuple[Totals, ...]) -> tuple[Totals, ...]:
            block, query_totals, key_totals = carry
            (segment, k, v), key_totals = (self._shifted(xs, step) for xs in (block, key_totals))
            run = functools.partial(self._run, shift, segment)
            return [segment, k, v], *visit(run, k, v, query_totals, key_totals)

        own_block = [self._values.key_segment, *map(self.per_head, (k, v))]
        start = iteration(first, first, (own_block, [], []))
        _, query_totals, key_totals = self._on.capabilities.repeat(
            len(rest), lambda i, x: iteration(first + 1 + i, 1, x), start
        )
        return query_totals, self._shifted(key_totals, -shifts[-1])

    def _shifted(self, xs: Totals, step: int) -> Totals:
        shift = self._on.impl.shift_by_n_processors
        return [shift(x, self.axis, step, wrap=True) if step and x is not None else x for x in xs]

    def _run(
        self,
        shift: Index,
        key_segment: LaidOut,
        fn: Callable[..., tuple[tf.Tensor, ...]],
        *arguments: LaidOut,
    ) -> LaidOut:
        """Runs `fn` of `attention_kernel` on the block that has travelled `shift` devices."""
        on, pattern, memory = self._on, self._pattern, self.memory
        distance = shift * on.size(memory)
        is_local = isinstance(distance, int) and not distance
        # The lag is wrong for a block that has wrapped round the ring. That does no harm if the
        # whole block is masked, because it is in the future or beyond the window.
        is_lag_known = isinstance(distance, int) and (
            is_local or pattern.causal or min(self.shifts()) < 0
        )
        lag = distance if is_lag_known and memory == self.length else None

        def on_slices(
            index: tf.Tensor, segment: tf.Tensor | None, bias: tf.Tensor | None, *rest: tf.Tensor
        ) -> tuple[tf.Tensor, ...]:
            if not is_local:
                index = (index - distance) % memory.size
            if pattern.stride > 1:
                index = (index + 1) * pattern.stride - 1
            pairs = Pairs(bias, Queries(*rest[:3]), kernel.keys_at(index, segment), pattern)
            inputs = rest[3:]
            unfused = fn(*inputs, pairs, lag, on.target.tiling)
            is_step = self.length.name != memory.name or on.size(self.length) == 1
            if not on.target.attention_kernel or is_step:
                return unfused
            shared, counted = self._forward.shared, self._forward.counted
            return attention_call(on.impl, inputs, unfused, pairs, lag, is_local, shared, counted)

        conditions = key_segment, self._values.bias, *self._queries
        return on.map(on_slices, on.indices(memory), *conditions, *arguments)


class _Attention(Op):
    """Outputs the result of attention, and each query's log-sum-exp for the backward pass."""

    def __init__(
        self, q: mtf.Tensor, k: mtf.Tensor, v: mtf.Tensor, conditions: Conditions, pattern: Pattern
    ) -> None:
        outputs, whole = output_specs(q, v, conditions)
        super().__init__("attention", [q, k, v, *conditions], outputs, whole)
        self.pattern, segments = pattern, {conditions.query_segment, conditions.key_segment}
        is_plain = segments == {None} and not conditions.bias and conditions.query_position
        is_plain = is_plain and k.shape[-1].size == v.shape[-1].size
        # The cache is recorded apart from the inputs, because a loop replaces those if the cache
        # belongs to an earlier layer.
        self._cached = [k, v] if is_plain and cpu_kernels.can_attend(k, v, pattern) else None
        # `program.attention.Block` explains these two facts about the segments.
        self.shared = len(segments) == 1
        self.counted = segments <= {None, *graph_state(q.graph).counted_segments}

    def backward(self, dy: mtf.Tensor, _: None) -> list[mtf.Tensor | None]:
        return _AttentionGradient(dy, self).by_argument()

    def compute(self, on: Devices, q: LaidOut, k: LaidOut, v: LaidOut, *rest: LaidOut) -> LaidOut:
        values = Conditions(*rest)
        ring = _Ring(on, self.arguments, values, self)

        def visit(
            run: Callable[..., LaidOut], k: LaidOut, v: LaidOut, query_totals: Totals, _: Totals
        ) -> tuple[Totals, Totals]:
            part = run(kernel.attend, q, k, v)
            if query_totals:
                return list(on.map(kernel.merge, *query_totals, *part)), []
            return [on.map(to_float32, x) if len(ring.shifts()) > 1 else x for x in part], []

        if self._cached and not ring.repeats_heads:
            place = values.query_position, values.cache_slot
            result = cpu_kernels.attend(on, q, self._cached, *place, self.pattern.window)
        else:
            result = ring.circulate(visit, k, v)[0]
        memory = self.inputs[1].shape[-2]
        if ring.axis is None and on.axis(memory) is not None:
            # This is a decoding step with a split cache. Every device has the query and has
            # attended to its own part of the cache, so the partial results are merged.
            result = on.map(_merge_all, *(on.stacked(x, memory) for x in result))
        extra = ring.per_query("zero_keys"), ring.per_query("sinks")
        return on.map(kernel.finalize, *result, *extra, self.output.dtype)


def _merge_all(results: tf.Tensor, log_sums: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Merges partial results of attention, stacked on the first axis, by their log-sum-exps."""
    log_sum = tf.reduce_logsumexp(log_sums, 0)
    return tf.reduce_sum(to_float32(results) * tf.exp(log_sums - log_sum), 0), log_sum


class _AttentionGradient(GradientOp):
    _forward: _Attention

    def compute(
        self, on: Devices, dy: LaidOut, y: LaidOut, log_sum: LaidOut, *arguments: LaidOut
    ) -> LaidOut:
        q, k, v, *rest = arguments
        values = Conditions(*rest)
        ring = _Ring(on, self.arguments[3:], values, self._forward)
        log_sum = on.map(tf.expand_dims, log_sum, -1)

        def visit(
            run: Callable[..., LaidOut],
            k: LaidOut,
            v: LaidOut,
            query_totals: Totals,
            key_totals: Totals,
        ) -> tuple[Totals, Totals]:
            parts = run(kernel.attend_gradients, dy, y, log_sum, q, k, v)
            if query_totals:
                totals = [query_totals[0], *key_totals, *query_totals[1:]]
                pairs = zip(totals, parts, strict=True)
                parts = [on.map(kernel.accumulate, *pair) for pair in pairs]
            return [parts[0], *parts[3:]], list(parts[1:3])

        (dq, *learned), memory = ring.circulate(visit, k, v)
        dq, *memory = (on.map(tf.cast, total, self.output.dtype) for total in (dq, *memory))
        *batch, _, length, _ = self.output.shape.dims
        if values.sinks is not None:
            learned.append(on.map(kernel.sink_gradients, dy, y, log_sum, values.sinks))
        learned = [on.summed(x, [*batch, length]) for x in learned]
        return dq, *map(ring.per_memory_head, memory), *learned


def attention(
    q: mtf.Tensor, k: mtf.Tensor, v: mtf.Tensor, conditions: Conditions, pattern: Pattern
) -> mtf.Tensor:
    """Computes `softmax(q @ k.T) @ v` for tensors of [batch..., heads, length, d_kv].

    The scores are not scaled. Keys and values may have fewer heads, each of which serves a group of
    query heads. A query that sees no key gives zeros. The last dimension of the values may differ
    from that of the queries and keys, and the result has that of the values.
    """
    if graph_state(q.graph).exact:
        return exact_attention(q, k, v, conditions, pattern)
    conditions = conditions._replace(cache_slot=cpu_kernels.cache_slot(k))
    return _Attention(q, k, v, conditions, pattern).output

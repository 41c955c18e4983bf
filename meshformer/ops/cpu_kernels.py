"""Decoding's matrix products and attention, as calls to the CPU kernels of the XLA back end.

XLA copies a weight before it multiplies by it, if the weight is part of a stack or is stored in 16
bits. It also attends to the whole length of a KV cache. The kernels read weights and caches in
place, sum in float32, and skip positions that hold no token. Their source is
`backends/xla/cpu/kernels.c`.
"""

import itertools
import math
from collections.abc import Sequence

from meshformer.compat import mtf, tf
from meshformer.ops.attention_kernel import Pattern
from meshformer.ops.base import Devices, Dims, LaidOut, Op, to_float32
from meshformer.ops.graph import graph_state
from meshformer.ops.quantized import QuantizedWeight
from meshformer.ops.reshaping import as_part_of_variable
from meshformer.ops.state import Rows

# The orders of a weight's dimensions that the kernel can read. Each letter is a run of neighbouring
# dimensions that are summed (k) or are part of the result (n).
_ORIENTATIONS = ("kn", "nkn", "nk", "knk")


class _WeightProduct(Op):
    def __init__(
        self,
        x: mtf.Tensor,
        live: mtf.Tensor | None,
        weight: mtf.Variable,
        first: int,
        runs: Sequence[tuple[bool, Dims]],
        dims: Dims,
    ) -> None:
        super().__init__("weight_product", [x, live], [(dims, x.dtype)])
        self._weight, self._first, self._runs = weight, first, runs

    def compute(self, on: Devices, x: LaidOut, live: LaidOut | None) -> LaidOut:
        sizes = [math.prod(map(on.size, dims)) for _, dims in self._runs]
        summed = [dim for is_summed, dims in self._runs if is_summed for dim in dims]
        depth, shape = math.prod(map(on.size, summed)), on.impl.slice_shape(self.output.shape)
        outermost, *inner = on.impl.slice_shape(self._weight.shape)
        array, block = on.variable(self._weight).in_place()

        def product(x: tf.Tensor, live: tf.Tensor | None, array: tf.Tensor) -> tf.Tensor:
            x = tf.reshape(to_float32(x), [-1, depth])
            rows = x.shape[0]
            live = tf.ones([rows], tf.int32) if live is None else tf.reshape(live, [-1])
            place = [block * outermost + self._first, math.prod(inner)]
            settings = tf.stack([*place, *[1, *sizes][-3:], int(self._runs[-1][0])])
            results = [[rows, math.prod(shape) // rows], [rows, depth + 1]]
            y, _ = _call(on, "product", [x, live, array, settings], results)
            return tf.cast(tf.reshape(y, shape), self.output.dtype)

        return on.summed(on.map(product, x, live, array), summed)


def _call(
    on: Devices, kind: str, operands: list[tf.Tensor], shapes: list[list[int]]
) -> list[tf.Tensor]:
    results = [tf.TensorSpec(shape, tf.float32) for shape in shapes]
    return on.impl.custom_call(f"cpu_{kind}", operands, results, shapes=shapes)


def weight_product(x: mtf.Tensor, kernel: mtf.Tensor, dims: Dims) -> mtf.Tensor | None:
    """Returns `contract(x, kernel, dims)` from the CPU kernel, or None if that does not apply."""
    state = graph_state(x.graph)
    if not (state.has_cpu_kernels and (found := as_part_of_variable(kernel))):
        return None
    (weight, first), own = found, kernel.shape.dims
    runs = [(key, list(run)) for key, run in itertools.groupby(own, lambda dim: dim not in dims)]
    rows = [dim for dim in x.shape if dim not in own]
    if (
        "".join("k" if is_summed else "n" for is_summed, _ in runs) not in _ORIENTATIONS
        or x.shape.dims != rows + [dim for dim in own if dim not in dims]
        or list(dims) != rows + [dim for dim in own if dim in dims]
        # The kernel would not round a weight to the activations' type, as other meshes do.
        or x.dtype not in (tf.float32, weight.slice_dtype)
        or weight.slice_dtype not in (tf.float32, tf.bfloat16, tf.float16)
        or isinstance(weight, QuantizedWeight)
    ):
        return None
    live = state.live_tokens
    live = live if live and live.shape.dims == rows else None
    return _WeightProduct(x, live, weight, first, runs, dims).output


def cache_slot(k: mtf.Tensor) -> mtf.Tensor | None:
    """Returns the `slot` with which the keys `k` are read from a KV cache, if there is one."""
    return k.operation.slot if isinstance(k.operation, Rows) else None


def can_attend(k: mtf.Tensor, v: mtf.Tensor, pattern: Pattern) -> bool:
    """Returns whether the CPU kernel can run this attention: causal, on a float32 KV cache."""
    are_cached = all(isinstance(x.operation, Rows) and x.dtype == tf.float32 for x in (k, v))
    is_plain = pattern == Pattern(causal=True, window=pattern.window)
    return graph_state(k.graph).has_cpu_kernels and are_cached and is_plain


def attend(
    on: Devices,
    q: LaidOut,
    memory: list[mtf.Tensor],
    position: LaidOut,
    slot: LaidOut | None,
    window: int | None,
) -> LaidOut:
    """Returns attention over each device's part of the cache, and the scores' log-sum-exp.

    `memory` is the keys and the values, each as the output of a `state.Rows`.
    """
    (k, block), (v, _) = (on.variable(x.operation.variable).in_place() for x in memory)
    held_rows = on.size(memory[0].operation.variable.shape[-4])

    def on_slices(
        q: tf.Tensor,
        k: tf.Tensor,
        v: tf.Tensor,
        position: tf.Tensor,
        slot: tf.Tensor | None,
        offset: tf.Tensor | int,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        *batch, heads, steps, d_kv = q.shape
        count, outer = math.prod(batch), math.prod(batch[:-1])
        rows = tf.range(count)
        if slot is not None:
            rows = rows // batch[-1] * held_rows + tf.reshape(slot, [count])
        operands = [
            tf.reshape(q, [count, heads, steps, d_kv]),
            k,
            v,
            block * outer * held_rows + rows,
            tf.reshape(position, [count, steps]) - offset,
            tf.constant([window or 0]),
        ]
        y, log_sum = _call(on, "attention", operands, [list(q.shape), [*q.shape[:-1], 1]])
        return y, log_sum

    return on.map(on_slices, q, k, v, position, slot, on.offset(memory[0].shape[-2]))

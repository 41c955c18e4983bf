"""The custom call through which a back end can replace attention with a fused kernel.

`program.attention` describes the call.
"""

from collections.abc import Sequence

from meshformer.compat import mtf, tf
from meshformer.ops.attention_kernel import Pairs
from meshformer.program.attention import Block


def _unsupported_feature(pairs: Pairs, lag: int | None) -> str | None:
    """Names a feature of this attention that no fused kernel supports, or returns None."""
    reasons = {
        "dropout among the scores": pairs.pattern.dropout,
        "a relative bias": pairs.bias is not None,
        "compressed keys": pairs.pattern.stride > 1,
        "a window across this many devices": pairs.pattern.window and lag is None,
    }
    return next((reason for reason, applies in reasons.items() if applies), None)


def attention_call(
    mesh: mtf.MeshImpl,
    inputs: Sequence[tf.Tensor],
    unfused: Sequence[tf.Tensor],
    pairs: Pairs,
    lag: int | None,
    is_local: bool,
    shared: bool,
    counted: bool,
) -> tuple[tf.Tensor, ...]:
    """Wraps our `unfused` results in a custom call, where a fused kernel may replace them.

    `inputs` is (q, k, v) in the forward pass, and (dy, y, log_sum, q, k, v) in the backward pass.
    `is_local` says that the keys are this device's own, and have not moved along the ring.
    `program.attention.Block` explains `lag`, `shared` and `counted`.
    """
    _, queries, keys, pattern = pairs
    q, k, v = inputs[-3:]
    *batch, heads, length, _ = q.shape
    # Kernels have one width for queries, keys and values. Padding with zeros changes no product.
    d_kv = max(q.shape[-1], v.shape[-1])
    rows = q.shape[:-3].num_elements()
    # A block that has wrapped round the ring is fully masked, since it is in the future or beyond
    # the window. Only the running device knows whether its block has wrapped.
    may_be_hidden = not is_local and bool(pattern.causal or pattern.window)
    visible = tf.constant(True)
    if may_be_hidden:
        ahead = tf.reshape(queries.position, [-1])[0] - tf.reshape(keys.position, [-1])[0]
        visible = ahead > 0 if lag is None else tf.equal(ahead, lag)
    block = Block(
        mesh.target.attention_kernel,
        q.dtype.name,
        rows,
        heads,
        k.shape[-3],
        length,
        k.shape[-2],
        d_kv,
        causal=pattern.causal and is_local,
        window=pattern.window,
        lag=lag if pattern.window and lag is not None else 0,
        may_be_hidden=may_be_hidden,
        segments=keys.segment is not None,
        shared=shared and is_local,
        counted=counted,
        unfit=_unsupported_feature(pairs, lag),
    )

    def by_row(x: tf.Tensor) -> tf.Tensor:
        return tf.reshape(x, [rows, *x.shape[len(batch) :]])

    def ids(segment: tf.Tensor | None, size: int) -> tf.Tensor:
        if segment is None or keys.segment is None:
            return tf.ones([rows, size], tf.int32)
        flat = tf.reshape(segment, [*segment.shape[: len(batch)], size])
        return by_row(tf.broadcast_to(tf.cast(flat, tf.int32), [*batch, size]))

    masks = ids(queries.segment, length), ids(keys.segment, block.memory_length), visible
    is_forward = len(inputs) == 3
    offered = unfused[:2] if is_forward else unfused[:3]
    log_sums = offered[1] if is_forward else inputs[2]

    def padded(x: tf.Tensor) -> tf.Tensor:
        missing = 0 if x is log_sums else d_kv - x.shape[-1]
        return by_row(tf.pad(x, [[0, 0]] * (x.shape.rank - 1) + [[0, missing]]) if missing else x)

    def unpadded(x: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
        return tf.reshape(x if x.shape[-1] == own.shape[-1] else x[..., : own.shape[-1]], own.shape)

    fallbacks = list(map(padded, offered))
    results = mesh.custom_call(
        "attention" if is_forward else "attention_gradients",
        [*masks, *map(padded, inputs), *fallbacks],
        [tf.TensorSpec(x.shape, x.dtype) for x in fallbacks],
        block=block,
    )
    return *map(unpadded, results, offered), *unfused[len(offered) :]

"""Gemma 4's blocks.

A whole block is one layer here, because its parts do not fit `x + layer(norm(x))`: the router reads
the residual stream itself, and a scalar multiplies that stream at the end of the block.

A block's *reach* is `local` or `global`: `gemma_local` attends within a sliding window, and
`gemma_global` to the whole text. A block whose name ends in `_store` also leaves its keys and
values for later blocks. One that ends in `_reuse` computes none, and reads those that the last
block of the same reach stored.
"""

import dataclasses
import functools

from meshformer import ops
from meshformer.compat import mtf, tf1
from meshformer.config.groups import GemmaConfig, PositionsConfig, TransformerConfig
from meshformer.config.groups.gemma import GEMMA_LAYERS, GLOBAL_MEMORY_HEADS
from meshformer.config.registry import LAYERS
from meshformer.errors import MeshformerError
from meshformer.layers.attention import (
    Projections,
    attend_within_text,
    norm_heads,
    with_earlier_steps,
)
from meshformer.layers.context import Context, WholeBlock, repeatable, vocab_dim
from meshformer.layers.experts import routed_experts
from meshformer.layers.feed_forward import GATES, adapted_dense, drd
from meshformer.layers.positions import rotated_part, rotation
from meshformer.layers.routing import route_normalized
from meshformer.layers.weights import weight
from meshformer.ops.variables import marking_matrices
from meshformer.program.initializers import Constant


def _with_dims(context: Context, **dims: mtf.Dimension) -> Context:
    return dataclasses.replace(context, dims=dataclasses.replace(context.dims, **dims))


def _with_global_heads(context: Context) -> Context:
    """Returns the context with the `d_kv` and the memory heads of the global blocks."""
    config, dims = context.hparams[GemmaConfig], context.dims
    memory_heads = dims.memory_heads
    if count := config.gemma_global_memory_heads:
        if dims.heads.size % count:
            raise MeshformerError(
                f"gemma_global_memory_heads ({count}) must divide num_heads ({dims.heads.size})."
            )
        is_grouped = count < dims.heads.size
        memory_heads = mtf.Dimension(GLOBAL_MEMORY_HEADS, count) if is_grouped else dims.heads
    d_kv = mtf.Dimension("d_kv", config.gemma_global_d_kv or dims.d_kv.size)
    return _with_dims(context, d_kv=d_kv, memory_heads=memory_heads)


def _prepare(x: mtf.Tensor, context: Context) -> None:
    """Puts the global rotary tables and the per-layer embeddings' inputs in `context.shared`."""
    if context.rotary:
        share = context.hparams[PositionsConfig].partial_rotary_factor
        rotated = rotated_part(_with_global_heads(context).dims.d_kv, share)
        context.shared["global_rotary"] = rotation(context, rotated)
    if size := context.hparams[GemmaConfig].gemma_embedding_size:
        dims = [mtf.Dimension("d_block_embedding", size)]
        scale = weight(x.mesh, "per_layer_norm_scale", dims, Constant(1.0))
        context.shared["per_layer"] = [x, scale]


def _rms_norm(x: mtf.Tensor, scale: mtf.Tensor, context: Context) -> mtf.Tensor:
    return ops.rms_norm(x, scale, context.hparams[TransformerConfig].norm_epsilon)


def _norm(x: mtf.Tensor, name: str, context: Context) -> mtf.Tensor:
    scale = weight(x.mesh, f"{name}_norm_scale", [context.dims.d_model], Constant(1.0))
    return _rms_norm(x, scale, context)


def _attention(x: mtf.Tensor, context: Context, reach: str, sharing: str) -> mtf.Tensor:
    parts, rotary = "kv", context.local_rotary or context.rotary
    if reach == "global":
        context, rotary = _with_global_heads(context), context.shared.get("global_rotary")
        parts = "k" if context.hparams[GemmaConfig].gemma_keys_as_values else "kv"

    def normed_and_rotated(x: mtf.Tensor, name: str) -> mtf.Tensor:
        x = norm_heads(x, name, context)
        return ops.rotate(x, *rotary) if rotary else x

    projections = Projections(context, memory_parts="" if sharing == "reuse" else parts)
    q, *own = projections.project(x, "q" + projections.memory_parts)
    if own:
        values = _rms_norm(own[-1], mtf.ones(x.mesh, [context.dims.d_kv]), context)
        memory = with_earlier_steps([normed_and_rotated(own[0], "k"), values], context)
    elif not (memory := context.shared.get(f"{reach}_memory", [])):
        raise MeshformerError(
            f"gemma_{reach}_reuse has no keys and values of its own. Put a gemma_{reach}_store "
            "before it in the list of layers."
        )
    if sharing == "store":
        context.shared[f"{reach}_memory"] = memory
    y = attend_within_text(normed_and_rotated(q, "q"), memory, context, reach == "local")
    return projections.output(y)


def _feed_forward(x: mtf.Tensor, context: Context, sharing: str) -> mtf.Tensor:
    config = context.hparams[GemmaConfig]
    if sharing == "reuse" and config.gemma_reuse_doubles_d_ff:
        context = _with_dims(context, d_ff=mtf.Dimension("d_ff", 2 * context.dims.d_ff.size))
    y = drd(_norm(x, "pre_dense", context), context)
    if not config.gemma_experts:
        return y
    routed = routed_experts(_norm(x, "pre_experts", context), route_normalized(x, context), context)
    return _norm(y, "post_dense", context) + _norm(routed, "post_experts", context)


def _embedded_tokens(width: mtf.Dimension, context: Context) -> mtf.Tensor:
    """Looks the tokens up in this block's own embedding table."""
    rows = context.hparams[GemmaConfig].gemma_embedding_rows or context.vocab_size
    if rows < context.vocab_size:
        raise MeshformerError(
            f"the model has {context.vocab_size:,} ids, and its blocks' embeddings only {rows:,} "
            "(gemma_embedding_rows). Use the vocabulary that it was made for."
        )
    vocab = vocab_dim(rows, context.hparams)
    table = context.weight("per_layer_embedding", [vocab, width], width.size**-0.5)
    return ops.cast(ops.lookup(table, context.tokens.ids) * width.size**0.5, context.dtype)


def _per_layer_embedding(x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """Computes the block's per-layer embedding, which is a gated linear unit.

    The gate reads the residual stream `x`. The linear half depends only on the token.
    """
    (stack_input, scale), d_model = context.shared["per_layer"], context.dims.d_model
    width, activation = scale.shape[0], context.hparams[TransformerConfig].activation
    looked_up = _embedded_tokens(width, context)
    with marking_matrices(x.graph):
        projected = (
            context.dense(stack_input, d_model, width, "per_layer_input") * d_model.size**-0.5
        )
        linear = (_rms_norm(projected, scale, context) + looked_up) * 2**-0.5
        gate = adapted_dense(x, d_model, width, "per_layer_gate", context)
        hidden = ops.activate(GATES.get(activation, activation), gate, linear)
        return adapted_dense(hidden, width, d_model, "per_layer_output", context)


def _block(x: mtf.Tensor, context: Context, reach: str, sharing: str) -> mtf.Tensor:
    def residual_sum(x: mtf.Tensor, y: mtf.Tensor, name: str) -> mtf.Tensor:
        return ops.residual(x, context.dropout(_norm(y, name, context)))

    with marking_matrices(x.graph):
        normed = _norm(x, "pre_attention", context)
        with tf1.variable_scope("att"):
            y = _attention(normed, context, reach, sharing)
        x = residual_sum(x, y, "post_attention")
        x = residual_sum(x, _feed_forward(x, context, sharing), "post_feed_forward")
    if "per_layer" in context.shared:
        x = residual_sum(x, _per_layer_embedding(x, context), "post_per_layer")
    # As in transformers, this scalar is stored with the model and never trained.
    scale = weight(x.mesh, "stream_scale", [mtf.Dimension("stream_scale", 1)], Constant(1.0))
    return x * ops.cast(ops.unstack(mtf.stop_gradient(scale))[0], x.dtype)


def _register(name: str) -> None:
    reach, _, sharing = name.removeprefix("gemma_").partition("_")
    run = functools.partial(_block, reach=reach, sharing=sharing)
    block = WholeBlock(run, _prepare, shares=sharing == "store")
    LAYERS.register(name)(block if block.shares else repeatable(block))


for _name in GEMMA_LAYERS:
    _register(_name)

"""Self-attention, its sliding-window and compressed forms, and attention to the encoder."""

import dataclasses

from meshformer import ops
from meshformer.compat import mtf, tf, tf1
from meshformer.config.groups import AttentionConfig, BatchConfig, DropoutConfig, TransformerConfig
from meshformer.config.registry import LAYERS
from meshformer.errors import MeshformerError
from meshformer.layers.context import Context, repeatable
from meshformer.layers.noise import shared_dims
from meshformer.layers.pooling import Runs
from meshformer.layers.projection import linear, unstack_projections
from meshformer.layers.weights import weight
from meshformer.ops.graph import graph_state, refuse_in_exact_mode
from meshformer.ops.heads import halves
from meshformer.ops.quantized import mark_transposed
from meshformer.ops.shared_prompts import with_shared_prompt
from meshformer.ops.variables import mark_matrix
from meshformer.program.initializers import Constant


def _as_matrix(kernel: mtf.Tensor, dims: list[mtf.Dimension]) -> mtf.Tensor:
    """Transposes a kernel to `dims` for a plain matrix product, where that repays the copy.

    That is so in the loop that generates tokens, which transposes it once for many tokens, unless
    the layers run as a loop too or the CPU kernels read the weight.
    """
    state = graph_state(kernel.graph)
    is_worthwhile = state.reuses_weights and not (state.loop or state.has_cpu_kernels)
    return ops.transpose(kernel, dims) if is_worthwhile else kernel


def has_bias(parts: str, context: Context) -> bool:
    """Whether the attention projections `parts`, such as "q" or "kv", have a bias."""
    biased = context.hparams[AttentionConfig].attention_bias.replace("none", "")
    return context.hparams[TransformerConfig].use_bias or parts in biased


class Projections:
    """An attention layer's weights, stacked so that one product computes several projections.

    A variable's name lists the projections in it. With as many memory (key and value) heads as
    query heads, there is one variable `qkvo`, as in Tensor2Tensor. Otherwise there are `qo` and
    `kv`. With `attention_gate` there are `q`, `kv` and `o`, and each head of `q` is twice as wide:
    its query is followed by its gate, so that one adapter covers both.

    `is_cross` is for cross-attention, whose queries and keys come from different inputs.
    `memory_parts` ("kv", "k" or "") overrides the hparams: the variables are then `qo` and the one
    that it names.
    """

    def __init__(
        self, context: Context, is_cross: bool = False, memory_parts: str | None = None
    ) -> None:
        config, dims = context.hparams[AttentionConfig], context.dims
        self._context = context
        if dims.heads.size % dims.memory_heads.size:
            raise MeshformerError(
                f"num_memory_heads ({dims.memory_heads.size}) must divide num_heads "
                f"({dims.heads.size})."
            )
        value = dims.d_model.size**-0.5
        # Where the scores are not divided by sqrt(d_kv), queries and keys start smaller instead.
        key = value if config.scale_attention else value * dims.d_kv.size**-0.25
        deviations = {"q": key, "k": key, "v": value, "o": value * dims.heads.size**-0.5}

        def stacked(
            name: str, heads: mtf.Dimension, width: mtf.Dimension = dims.d_kv
        ) -> mtf.Tensor:
            shape = [mtf.Dimension("qkvo", len(name)), heads, dims.d_model, width]
            variable = context.weight(name, shape, tuple(deviations[part] for part in name))
            mark_matrix(variable, [dims.d_model], [heads, width])
            mark_transposed(variable, [index for index, part in enumerate(name) if part == "o"])
            return ops.cast(variable, context.dtype)

        usual_parts = "k" if config.shared_kv else "kv"
        self.memory_parts = usual_parts if memory_parts is None else memory_parts
        self._kernels: dict[str, mtf.Tensor] = {}
        if config.attention_gate and not is_cross and memory_parts is None:
            doubled = mtf.Dimension("query_and_gate", 2 * dims.d_kv.size)
            self._kernels["q"] = stacked("q", dims.heads, doubled)
            self._kernels[self.memory_parts] = stacked(self.memory_parts, dims.memory_heads)
            (self._output,) = ops.unstack(stacked("o", dims.heads))
        elif dims.memory_heads != dims.heads or config.shared_kv or memory_parts is not None:
            self._kernels["q"], self._output = ops.split(stacked("qo", dims.heads), [1, None])
            if self.memory_parts:
                self._kernels[self.memory_parts] = stacked(self.memory_parts, dims.memory_heads)
        else:
            groups = ["q", "kv"] if is_cross else ["qkv"]
            *kernels, self._output = ops.split(
                stacked("qkvo", dims.heads), [*map(len, groups), None]
            )
            self._kernels = dict(zip(groups, kernels, strict=True))

    def project(self, x: mtf.Tensor, parts: str) -> list[mtf.Tensor]:
        """Applies the projections that `parts` lists, such as "qkv", and returns each result.

        `x` is [batch..., length, d_model], and each result is [batch..., heads, length, d_kv].
        """
        if parts not in self._kernels:
            return self.project(x, parts[0]) + self.project(x, parts[1:])
        kernel = self._kernels[parts]
        part, heads, d_model, d_kv = kernel.shape.dims
        *batch, length, _ = x.shape.dims
        kernel = _as_matrix(kernel, [d_model, part, heads, d_kv])
        joint_adapter = self._context.adapter(parts) if parts == "qkv" else None
        y = linear(x, kernel, [d_model], self._bias(parts, [part, heads, d_kv]), joint_adapter)
        y = ops.transpose(y, [part, *batch, heads, length, d_kv])
        return unstack_projections(y, x, [d_model], [self._context.adapter(name) for name in parts])

    def output(self, x: mtf.Tensor, gate: mtf.Tensor | None = None) -> mtf.Tensor:
        """Projects [batch..., heads, length, d_kv] to [batch..., length, d_model].

        With a `gate`, `x` is first multiplied by its sigmoid.
        """
        if gate is not None:
            x *= mtf.sigmoid(gate)
        *batch, heads, length, d_kv = x.shape.dims
        d_model = self._context.dims.d_model
        x = ops.transpose(x, [*batch, length, heads, d_kv])
        kernel, bias = _as_matrix(self._output, [heads, d_kv, d_model]), self._bias("o", [d_model])
        return linear(x, kernel, [heads, d_kv], bias, self._context.adapter("o"))

    def _bias(self, parts: str, dims: list[mtf.Dimension]) -> mtf.Tensor | None:
        if not has_bias(parts, self._context):
            return None
        return weight(self._context.mesh, f"{parts}_bias", dims, Constant(0.0))


def attend(
    q: mtf.Tensor,
    memory: list[mtf.Tensor],
    conditions: ops.Conditions,
    pattern: ops.Pattern,
    context: Context,
    scale: float | None = None,
) -> mtf.Tensor:
    """Computes attention with the scaling, sinks and dropout that the hparams ask for.

    `q` is [batch..., heads, length, d_kv]. `memory` is [keys, values], or one tensor that serves as
    both. If `scale` is given, it multiplies the scores and `scale_attention` is ignored.
    """
    config, dropout = context.hparams[AttentionConfig], context.hparams[DropoutConfig]
    heads, length, d_kv = q.shape[-3:]
    k, v = memory[0], memory[-1]
    if scale is not None:
        q *= scale
    elif config.scale_attention:
        q *= (config.query_pre_attn_scalar or d_kv.size) ** -0.5
    if config.extra_logit:
        one = mtf.constant(q.mesh, 1, dtype=tf.int32)
        zero_keys = one if conditions.zero_keys is None else conditions.zero_keys + 1
        conditions = conditions._replace(zero_keys=zero_keys)
    if config.attention_sinks:
        conditions = conditions._replace(sinks=weight(q.mesh, "sinks", [heads], Constant(0.0)))

    # A dropout mask that all queries share can be applied to the values, and one that all keys
    # share can be applied to the result. Only a mask that differs for each pair of a query and a
    # key has to be drawn inside the attention operation.
    rate = dropout.attention_dropout if context.training else 0.0
    names = ["batch", "heads", "length", "memory_length"]
    shared = shared_dims("attention_dropout", dropout.attention_dropout_broadcast_dims, names)
    varied = [] if "heads" in shared else [heads]
    if "length" in shared:
        k, v = (ops.repeat_heads(x, heads) if rate else x for x in (k, v))
        keys = [] if "memory_length" in shared else [v.shape[-2]]
        v = context.drop(v, rate, shared, [*varied, *keys])
    elif rate and "memory_length" not in shared:
        drawn = ops.random_keys(
            context.noise.seeds(shared), context.noise.salt(), [*varied, length]
        )
        conditions = conditions._replace(dropout_keys=drawn)
        pattern = dataclasses.replace(pattern, dropout=rate)
    y = ops.attention(q, k, v, conditions, pattern)
    if "length" not in shared and "memory_length" in shared:
        y = context.drop(y, rate, shared, [*varied, length])
    return y


def norm_heads(x: mtf.Tensor, name: str, context: Context, across: bool = False) -> mtf.Tensor:
    """Applies an RMS norm to each head of the queries or keys, or `across` all heads at once."""
    *batch, heads, length, d_kv = x.shape.dims
    scale = weight(x.mesh, f"{name}_norm_scale", [heads, d_kv] if across else [d_kv], Constant(1.0))
    rows = ops.transpose(x, [*batch, length, heads, d_kv]) if across else x
    y = ops.rms_norm(rows, scale, context.hparams[TransformerConfig].norm_epsilon)
    return ops.transpose(y, x.shape.dims)


def with_earlier_steps(memory: list[mtf.Tensor], context: Context) -> list[mtf.Tensor]:
    """Adds keys and values to the KV cache, and returns all that it holds.

    Outside decoding there is no cache, and `memory` is returned unchanged.
    """
    if not (cache := context.cache):
        return memory
    return [cache.extend(name, x, any_step=True) for name, x in zip("kv", memory, strict=False)]


def _queries_and_memory(
    x: mtf.Tensor, projections: Projections, context: Context, rotary: list[mtf.Tensor] | None
) -> tuple[mtf.Tensor, mtf.Tensor | None, list[mtf.Tensor]]:
    """Returns the queries, their gates or None, and the keys and values of all tokens so far."""
    config, gate = context.hparams[AttentionConfig], None
    across = config.qk_norm_across_heads

    def normed_and_rotated(x: mtf.Tensor, name: str) -> mtf.Tensor:
        x = norm_heads(x, name, context, across) if config.qk_norm else x
        return ops.rotate(x, *rotary) if rotary else x

    q, *memory = projections.project(x, "q" + projections.memory_parts)
    if config.attention_gate:
        q, gate = halves(q, context.dims.d_kv)
    if rotary or config.qk_norm:
        # Under `shared_kv` one tensor is both keys and values. Only the keys are normed and
        # rotated.
        q, memory = normed_and_rotated(q, "q"), [normed_and_rotated(memory[0], "k"), memory[-1]]
    return q, gate, with_earlier_steps(memory, context)


def attend_within_text(
    q: mtf.Tensor, memory: list[mtf.Tensor], context: Context, is_local: bool
) -> mtf.Tensor:
    """Computes self-attention, in which a query sees only the keys of its own example.

    With `is_local`, it sees only those within its sliding window.
    """
    config, position = context.hparams[AttentionConfig], context.tokens.position
    window = config.local_attention_window_size if is_local else None
    zero_keys = None
    if window and config.local_attention_zero_keys:
        zero_keys = mtf.cwise(lambda position: tf.maximum(window - 1 - position, 0), [position])
    conditions = ops.Conditions(
        bias=context.relative_bias,
        query_segment=context.tokens.segment,
        key_segment=context.tokens.key_segment,
        query_position=context.step_position or context.tokens.query_position,
        zero_keys=zero_keys,
    )
    if shared := context.tokens.shared_prompt:
        memory = [with_shared_prompt(x, *shared.shape.to_integer_list[-2:]) for x in memory]
    pattern = ops.Pattern(causal=context.causal, window=window)
    return attend(q, memory, conditions, pattern, context)


def _self_attention(
    x: mtf.Tensor, context: Context, rotary: list[mtf.Tensor] | None, is_local: bool = False
) -> mtf.Tensor:
    projections = Projections(context)
    q, gate, memory = _queries_and_memory(x, projections, context, rotary)
    return projections.output(attend_within_text(q, memory, context, is_local), gate)


@LAYERS.register("self_att")
@LAYERS.register
@repeatable
def att(x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """Multi-head self-attention, which is causal in an autoregressive decoder."""
    with tf1.variable_scope("att"):
        return _self_attention(x, context, context.rotary)


@LAYERS.register("local_self_att")
@LAYERS.register
@repeatable
def local_att(x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """Self-attention within a sliding window of `local_attention_window_size` positions.

    In an encoder, the window reaches as far ahead as it reaches back.
    """
    with tf1.variable_scope("local_att"):
        return _self_attention(x, context, context.local_rotary or context.rotary, is_local=True)


@LAYERS.register
@repeatable
def nope_att(x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """Self-attention without rotary positions, for a model whose other layers have them."""
    with tf1.variable_scope("nope_att"):
        return _self_attention(x, context, None)


@LAYERS.register
@repeatable
def local_nope_att(x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """Sliding-window self-attention without rotary positions."""
    with tf1.variable_scope("local_nope_att"):
        return _self_attention(x, context, None, is_local=True)


@LAYERS.register
@repeatable
def compressed_att(x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """Self-attention to keys and values that are averaged over `compression_factor` positions.

    Only complete runs of positions count. A key of zeros is added, so that the first queries have
    something to attend to.
    """
    refuse_in_exact_mode(x.graph, "compressed_att", "pools packed rows in another order")
    config, max_length = context.hparams[AttentionConfig], context.hparams[BatchConfig].max_length
    if max_length % config.compression_factor:
        raise MeshformerError(
            f"compression_factor ({config.compression_factor}) must divide max_length "
            f"({max_length}). Change one of them."
        )
    with tf1.variable_scope("compressed_att"):
        projections, runs = Projections(context), Runs(context.tokens, config.compression_factor)
        # Averaging after the projection gives the same result as averaging before it, and lets
        # decoding use the ordinary KV cache.
        q, gate, memory = _queries_and_memory(x, projections, context, context.rotary)
        conditions = ops.Conditions(
            query_segment=context.tokens.segment,
            key_segment=runs.key_segment(),
            query_position=context.step_position or runs.query_position(),
            zero_keys=None if config.extra_logit else mtf.constant(x.mesh, 1, dtype=tf.int32),
        )
        pattern = ops.Pattern(causal=context.causal, stride=config.compression_factor)
        memory = [runs.means(part) for part in memory]
        return projections.output(attend(q, memory, conditions, pattern, context), gate)


@LAYERS.register
@repeatable
def enc_att(x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """Cross-attention from the decoder to the encoder's output."""
    with tf1.variable_scope("enc_att"):
        projections = Projections(context, is_cross=True)

        def read_encoder() -> list[mtf.Tensor]:
            if context.memory is None:
                raise MeshformerError("enc_att reads the encoder, so it belongs in decoder_layers.")
            encoded, key_segment = context.memory
            return [key_segment, *projections.project(encoded, projections.memory_parts)]

        key_segment, *memory = context.once(["segment", *projections.memory_parts], read_encoder)
        (q,) = projections.project(x, "q")
        conditions = ops.Conditions(query_segment=context.tokens.segment, key_segment=key_segment)
        return projections.output(attend(q, memory, conditions, ops.Pattern(), context))

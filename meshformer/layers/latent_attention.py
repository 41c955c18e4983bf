"""Multi-head latent attention, as in DeepSeek-V2 and V3.

Each token is projected to a narrow latent vector, and every head's key and value are linear
functions of that vector. A key also has a rotary part, which carries the position and is shared by
all heads. Decoding caches only the latent and the rotary part.
"""

import math

from meshformer import ops
from meshformer.compat import mtf, tf1
from meshformer.config.groups import LatentAttentionConfig, PositionsConfig
from meshformer.config.registry import LAYERS
from meshformer.errors import MeshformerError
from meshformer.layers.attention import attend, has_bias
from meshformer.layers.context import Context, repeatable
from meshformer.layers.positions import rotation
from meshformer.layers.projection import linear
from meshformer.layers.weights import weight
from meshformer.ops.base import Dims
from meshformer.ops.graph import graph_state
from meshformer.ops.variables import mark_matrix
from meshformer.ops.widths import concat, cut, deinterleave
from meshformer.program.initializers import Constant

# The cache has one head, which serves all heads of the queries.
_ONE_HEAD = mtf.Dimension("latent_heads", 1)


def _heads_first(x: mtf.Tensor) -> mtf.Tensor:
    """Swaps the length and the heads of [batch..., length, heads, width], or swaps them back."""
    *batch, first, second, width = x.shape.dims
    return ops.transpose(x, [*batch, second, first, width])


def _as_one_head(x: mtf.Tensor) -> mtf.Tensor:
    *batch, length, width = x.shape.dims
    return mtf.broadcast(x, [*batch, _ONE_HEAD, length, width])


class _LatentAttention:
    """One latent attention layer. Each weight is one whole matrix of DeepSeek's checkpoints."""

    def __init__(self, context: Context) -> None:
        self._context, self._config = context, context.hparams[LatentAttentionConfig]
        config, self._d_kv, self._heads = self._config, context.dims.d_kv, context.dims.heads
        if config.latent_rope_dim % 2:
            raise MeshformerError(
                f"entries rotate in pairs, so latent_rope_dim must be even, and it is "
                f"{config.latent_rope_dim}."
            )
        self._latent = mtf.Dimension("kv_latent", config.latent_kv_rank)
        self._d_rope = mtf.Dimension("d_rope", config.latent_rope_dim)
        self._d_value = mtf.Dimension("d_value", config.latent_value_dim)
        # These are the widths of a head's query or key, of a head's output of kv_b, and of a cache
        # entry.
        self._d_key = mtf.Dimension("d_key", self._d_kv.size + self._d_rope.size)
        self._d_expanded = mtf.Dimension("d_expanded", self._d_kv.size + self._d_value.size)
        self._d_cached = mtf.Dimension("d_cached", self._latent.size + self._d_rope.size)

        self._scale, self._rotary = self._d_key.size**-0.5, None
        positions = context.hparams[PositionsConfig]
        if positions.position_encoding == "rotary":
            self._rotary, scaling = rotation(context, self._d_rope), positions.rope_scaling
            if mscale := scaling.get("mscale_all_dim"):
                # YaRN scales the whole score, and the rotary tables would scale only the rotated
                # entries.
                self._scale *= (1 + 0.1 * mscale * math.log(max(scaling["factor"], 1))) ** 2

    def __call__(self, x: mtf.Tensor) -> mtf.Tensor:
        context, d_model = self._context, self._context.dims.d_model
        q, q_rope = cut(self._queries(x), [self._d_kv, self._d_rope])
        compressed = self._dense(x, "kv_a", [d_model], [self._d_cached], biased="k")
        latent, k_rope = cut(compressed, [self._latent, self._d_rope])
        latent = self._norm(latent, "kv")
        q_rope, k_rope = self._rotated(q_rope), self._rotated(k_rope)

        cached = None
        if context.cache:
            entry = _as_one_head(concat([latent, k_rope], self._d_cached))
            cached = context.cache.extend("latent", entry, any_step=True)
        if cached is None or context.step_position is None:
            y = self._attend_expanded(q, q_rope, latent, k_rope)
        elif graph_state(x.graph).exact:
            # The absorbed form would round differently from training.
            (*batch, _, length, width), parts = cached.shape.dims, [self._latent, self._d_rope]
            entries = mtf.reshape(cached, [*batch, length, width])
            y = self._attend_expanded(q, q_rope, *cut(entries, parts))
        else:
            y = self._attend_absorbed(q, q_rope, cached)
        reduced = [self._heads, self._d_value]
        return self._dense(_heads_first(y), "o", reduced, [d_model], biased="o")

    def _queries(self, x: mtf.Tensor) -> mtf.Tensor:
        """Returns the queries as [batch..., heads, length, d_key], before their rotation."""
        d_model, new = self._context.dims.d_model, [self._heads, self._d_key]
        if not self._config.latent_q_rank:
            return _heads_first(self._dense(x, "q", [d_model], new))
        latent = mtf.Dimension("q_latent", self._config.latent_q_rank)
        x = self._norm(self._dense(x, "q_a", [d_model], [latent], biased="q"), "q")
        return _heads_first(self._dense(x, "q_b", [latent], new))

    def _attend_expanded(
        self, q: mtf.Tensor, q_rope: mtf.Tensor, latent: mtf.Tensor, k_rope: mtf.Tensor
    ) -> mtf.Tensor:
        """Attends to each head's full keys and values: the cheaper form for a whole text."""
        expanded = self._dense(latent, "kv_b", [self._latent], [self._heads, self._d_expanded])
        k, v = cut(_heads_first(expanded), [self._d_kv, self._d_value])
        k_rope = ops.repeat_heads(_as_one_head(k_rope), self._heads)
        q, k = concat([q, q_rope], self._d_key), concat([k, k_rope], self._d_key)
        return self._attend(q, [k, v])

    def _attend_absorbed(self, q: mtf.Tensor, q_rope: mtf.Tensor, cached: mtf.Tensor) -> mtf.Tensor:
        """Attends to the cached latents directly, so that a step need not expand them all again.

        With keys `K c` and values `V c` of a latent `c`, a score `q · K c` is `(q K) · c`, and a
        weighted sum of values is `V` times the weighted sum of the latents.
        """
        rows, latent = q.shape.dims[:-1], self._latent
        new, halves = [self._heads, self._d_expanded], [self._d_kv, self._d_value]
        keys, values = cut(ops.cast(self._kernel("kv_b", [latent], new), q.dtype), halves, axis=1)
        q_latent = ops.contract(q, keys, [*rows, latent])
        if adapter := self._context.adapter("kv_b"):
            a, b = (ops.cast(x, q.dtype) for x in adapter.matrices(q.mesh, [latent], new))
            (b_keys, b_values), low = cut(b, halves, axis=1), [*rows, a.shape[0]]
            q_low = ops.contract(q, b_keys, low) * adapter.scale
            q_latent += ops.contract(q_low, a, q_latent.shape.dims)

        # The whole entry serves as the value, since cutting it would copy the cache.
        mixed = self._attend(concat([q_latent, q_rope], self._d_cached), [cached])
        mixed, _ = cut(mixed, [latent, self._d_rope])
        y = ops.contract(mixed, values, [*rows, self._d_value])
        if adapter:
            y += ops.contract(ops.contract(mixed, a, low) * adapter.scale, b_values, y.shape.dims)
        return y

    def _attend(self, q: mtf.Tensor, memory: list[mtf.Tensor]) -> mtf.Tensor:
        context = self._context
        conditions = ops.Conditions(
            bias=context.relative_bias,
            query_segment=context.tokens.segment,
            key_segment=context.tokens.key_segment,
            query_position=context.step_position,
        )
        pattern = ops.Pattern(causal=context.causal)
        return attend(q, memory, conditions, pattern, context, scale=self._scale)

    def _rotated(self, x: mtf.Tensor) -> mtf.Tensor:
        if not self._rotary:
            return x
        # Queries and keys are reordered alike, so the scores do not change and nothing is put back.
        x = deinterleave(x) if self._config.latent_rope_interleaved else x
        return ops.rotate(x, *self._rotary)

    def _norm(self, x: mtf.Tensor, name: str) -> mtf.Tensor:
        scale = weight(x.mesh, f"{name}_norm_scale", [x.shape[-1]], Constant(1.0))
        return ops.rms_norm(x, scale, self._config.latent_norm_epsilon)

    def _kernel(self, name: str, reduced: Dims, new: Dims) -> mtf.Tensor:
        """Creates a kernel. Output heads come first, so that each head's matrix is contiguous."""
        dims = [*new, *reduced] if self._heads in new else [*reduced, *new]
        deviation = mtf.Shape(list(reduced)).size ** -0.5
        kernel = self._context.weight(f"{name}/kernel", dims, deviation)
        return mark_matrix(kernel, reduced, new)

    def _dense(
        self, x: mtf.Tensor, name: str, reduced: Dims, new: Dims, biased: str = ""
    ) -> mtf.Tensor:
        """Applies the projection `name`, which replaces the dimensions `reduced` by `new`.

        If `biased` is a letter, there is a bias under `use_bias`, or if `attention_bias` has that
        letter.
        """
        bias = None
        if biased and has_bias(biased, self._context):
            bias = weight(x.mesh, f"{name}/bias", new, Constant(0.0))
        kernel = self._kernel(name, reduced, new)
        return linear(x, kernel, reduced, bias, self._context.adapter(name))


@LAYERS.register
@repeatable
def latent_att(x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """Self-attention whose keys and values are made from one narrow latent for each token."""
    with tf1.variable_scope("latent_att"):
        return _LatentAttention(context)(x)

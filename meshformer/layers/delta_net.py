"""Gated DeltaNet: linear attention with a state of fixed size, which the delta rule updates."""

import math
from collections.abc import Sequence

import numpy as np

from meshformer import ops
from meshformer.compat import mtf, tf, tf1
from meshformer.config.groups import TransformerConfig
from meshformer.config.groups.delta_net import DeltaNetConfig
from meshformer.config.registry import LAYERS
from meshformer.errors import MeshformerError
from meshformer.layers.context import Context, repeatable
from meshformer.layers.mixing import times
from meshformer.layers.projection import linear
from meshformer.layers.weights import normal_weight, weight
from meshformer.ops.base import Dims, like
from meshformer.ops.convolution import last_inputs, short_convolution
from meshformer.ops.delta_rule import FORGET, delta_rule
from meshformer.ops.graph import refuse_in_exact_mode
from meshformer.ops.variables import mark_matrix
from meshformer.program.initializers import Constant

# No layout splits this dimension, so renaming the length to it gathers whole rows on each device.
_WHOLE_LENGTH = "delta_length"
_UNIT_NORM_EPSILON = 1e-6
# At initialization, the first and the last head remember for about this many tokens.
_MEMORY_SPANS = 8, 512


class _WholeRows:
    """The operations that need whole rows of tokens, even where a layout splits the length."""

    def __init__(self, context: Context) -> None:
        tokens, self._context = context.tokens, context
        self._length = tokens.ids.shape[-1]
        # This is 1.0 for the tokens that change the state, or None if all tokens do.
        self.active: mtf.Tensor | None = None
        if context.cache:
            self.active = tokens.real
        elif tokens.key_segment:
            self.active = mtf.cast(mtf.greater(tokens.key_segment, 0), tf.float32)
        # For packed rows, `_starts` is 1.0 where a document begins, and `_documents` numbers each
        # token's document.
        self._starts = self._documents = None
        if tokens.segment:
            segment = self.gathered(tokens.segment)
            self._starts = ops.local(_starts, [segment], segment.shape.dims, tf.float32)
            self._documents = ops.local(_documents, [self._starts], *like(segment))

    def gathered(self, x: mtf.Tensor) -> mtf.Tensor:
        return mtf.rename_dimension(x, self._length.name, _WHOLE_LENGTH)

    def scattered(self, x: mtf.Tensor) -> mtf.Tensor:
        return mtf.rename_dimension(x, _WHOLE_LENGTH, self._length.name)

    def masked(self, x: mtf.Tensor) -> mtf.Tensor:
        """Zeroes `x` at the tokens that must not change the state."""
        return times(x, self.active) if self.active else x

    def restarting(self, log_decay: mtf.Tensor) -> mtf.Tensor:
        """Changes the decay so that the first token of each document forgets the whole state."""
        if not self._starts:
            return log_decay
        return times(log_decay, 1 - self._starts) + self._starts * FORGET

    def convolved(self, x: mtf.Tensor, name: str) -> mtf.Tensor:
        """Gathers `x`, and applies the short causal convolution and the swish activation."""
        context, batch = self._context, self._context.dims.batch
        taps = mtf.Dimension("delta_taps", context.hparams[DeltaNetConfig].delta_net_conv_size)
        channels, x, before = x.shape.dims[len(batch) + 1 :], self.gathered(x), None
        # The name ends in "scale" so that Muon does not treat it as a matrix, and NF4 does not
        # quantize it.
        kernel = normal_weight(x.mesh, f"{name}_conv_scale", [taps, *channels], taps.size**-0.5)
        if (cache := context.cache) and self.active:
            before, earlier = cache.recall(name), mtf.Dimension("delta_earlier", taps.size - 1)
            cache.keep(name, last_inputs(x, self.gathered(self.active), earlier, before))
        return ops.activate("swish", short_convolution(x, kernel, self._documents, before))


def _starts(segment: tf.Tensor) -> tf.Tensor:
    before = tf.concat([segment[..., :1], segment[..., :-1]], -1)
    return tf.cast(tf.not_equal(segment, before), tf.float32)


def _documents(starts: tf.Tensor) -> tf.Tensor:
    return tf.cumsum(tf.cast(starts, tf.int32), -1)


def _project(x: mtf.Tensor, name: str, reduced: Dims, new: Dims, context: Context) -> mtf.Tensor:
    deviation = math.prod(dim.size for dim in reduced) ** -0.5
    kernel = context.weight(f"{name}/kernel", [*reduced, *new], deviation)
    mark_matrix(kernel, reduced, new)
    return linear(x, kernel, reduced, adapter=context.adapter(name))


def _with_norm(x: mtf.Tensor, norm: float) -> mtf.Tensor:
    """Scales each vector along the last dimension to the Euclidean length `norm`."""
    dim = x.shape[-1]
    scale = mtf.constant(x.mesh, norm * dim.size**-0.5, [dim])
    return ops.rms_norm(x, scale, _UNIT_NORM_EPSILON / dim.size)


def _log_decay(x: mtf.Tensor, heads: Sequence[mtf.Dimension]) -> mtf.Tensor:
    """Returns the log of the state's decay, `-exp(log_scale) * softplus(x + bias)`, in float32."""
    spans = np.geomspace(*_MEMORY_SPANS, heads[0].size)
    bias = weight(
        x.mesh, "decay_bias", heads, Constant(tuple(np.log(np.expm1(1 / spans)).tolist()))
    )
    scale = mtf.exp(weight(x.mesh, "decay_log_scale", heads, Constant(0.0)))
    return times(mtf.softplus(ops.add_bias(ops.cast(x, tf.float32), bias)), -scale)


@LAYERS.register
@repeatable
def delta_net(x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """Gated DeltaNet, as in Qwen3.5. It reads from left to right, even in an encoder."""
    refuse_in_exact_mode(x.graph, "delta_net", "trains in chunks, and decodes token by token")
    config, d_model, cache = context.hparams[DeltaNetConfig], context.dims.d_model, context.cache
    key_heads, value_heads = config.delta_net_key_heads, config.delta_net_value_heads
    if value_heads % key_heads:
        raise MeshformerError(
            f"delta_net_key_heads ({key_heads}) must divide delta_net_value_heads ({value_heads})."
        )
    if (chunk_size := config.delta_net_chunk_size).bit_count() != 1:
        raise MeshformerError(f"delta_net_chunk_size must be a power of two, and is {chunk_size}.")
    # Layouts split only `heads`, so a key head and its group of value heads are always on one
    # device.
    heads = mtf.Dimension("heads", key_heads)
    gates = [heads, mtf.Dimension("delta_group", value_heads // key_heads)]
    keys = [heads, mtf.Dimension("delta_key", config.delta_net_key_size)]
    values = [*gates, mtf.Dimension("delta_value", config.delta_net_value_size)]

    with tf1.variable_scope("delta_net"):
        rows = _WholeRows(context)
        x = rows.masked(x)
        shapes = {"q": keys, "k": keys, "v": values, "z": values, "b": gates, "a": gates}
        q, k, v, z, b, a = (_project(x, f"in_{n}", [d_model], shapes[n], context) for n in shapes)
        q, k, v = map(rows.convolved, (q, k, v), "qkv")
        y, state = delta_rule(
            _with_norm(q, config.delta_net_key_size**-0.5),
            _with_norm(k, 1.0),
            v,
            rows.restarting(rows.gathered(rows.masked(_log_decay(a, gates)))),
            rows.gathered(rows.masked(mtf.sigmoid(ops.cast(b, tf.float32)))),
            chunk_size,
            cache.recall("state") if cache else None,
        )
        if cache:
            cache.keep("state", state)
        scale = weight(x.mesh, "norm_scale", values[-1:], Constant(1.0))
        # The norm comes before the cast: the raw output is so small that its gradient would
        # overflow float16.
        y = ops.rms_norm(y, scale, context.hparams[TransformerConfig].norm_epsilon)
        y = ops.activate("swish", z, rows.scattered(ops.cast(y, z.dtype)))
        return _project(y, "out", values, [d_model], context)

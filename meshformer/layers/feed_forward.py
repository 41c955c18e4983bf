"""The feed-forward layer."""

from meshformer import ops
from meshformer.compat import mtf, tf1
from meshformer.config.groups import TransformerConfig
from meshformer.config.registry import LAYERS
from meshformer.layers.context import Context, repeatable

# Maps each gated activation to the function that is applied to its gate.
GATES = {"swiglu": "swish", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


def adapted_dense(
    x: mtf.Tensor, reduced: mtf.Dimension, new: mtf.Dimension, name: str, context: Context
) -> mtf.Tensor:
    """Applies `context.dense`, with the LoRA adapter of the projection `name` if it has one."""
    return context.dense(x, reduced, new, name, context.adapter(name))


@LAYERS.register
@repeatable
def drd(x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """The feed-forward layer ("dense, relu, dense"), from d_model to d_ff and back."""
    activation = context.hparams[TransformerConfig].activation
    d_model, d_ff = context.dims.d_model, context.dims.d_ff
    with tf1.variable_scope("dense_relu_dense"):
        hidden = adapted_dense(x, d_model, d_ff, "wi", context)
        linear = (
            adapted_dense(x, d_model, d_ff, "wi_linear", context) if activation in GATES else None
        )
        hidden = ops.activate(GATES.get(activation, activation), hidden, linear)
        return adapted_dense(context.dropout(hidden, "relu_dropout"), d_ff, d_model, "wo", context)

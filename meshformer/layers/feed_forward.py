"""The feed-forward layer."""

from meshformer import ops
from meshformer.compat import mtf, tf1
from meshformer.config.groups import TransformerConfig
from meshformer.config.registry import LAYERS
from meshformer.layers.context import Context, repeatable

GATES = {"swiglu": "swish", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


@LAYERS.register
@repeatable
def drd(x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """The feed-forward layer ("dense, relu, dense"), from d_model to d_ff and back."""
    activation = context.hparams[TransformerConfig].activation
    d_model, d_ff = context.dims.d_model, context.dims.d_ff

    def project(x: mtf.Tensor, reduced: mtf.Dimension, new: mtf.Dimension, name: str) -> mtf.Tensor:
        return context.dense(x, reduced, new, name, context.adapter(name))

    with tf1.variable_scope("dense_relu_dense"):
        hidden = project(x, d_model, d_ff, "wi")
        linear = project(x, d_model, d_ff, "wi_linear") if activation in GATES else None
        hidden = ops.activate(GATES.get(activation, activation), hidden, linear)
        return project(context.dropout(hidden, "relu_dropout"), d_ff, d_model, "wo")

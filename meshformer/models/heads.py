"""The output heads, which turn the last layer's hidden states into logits."""

from typing import NamedTuple

from meshformer import ops
from meshformer.compat import mtf, tf, tf1
from meshformer.config.groups import TransformerConfig
from meshformer.layers.context import Context
from meshformer.layers.feed_forward import GATES
from meshformer.layers.projection import linear
from meshformer.layers.stack import normalize
from meshformer.layers.weights import weight
from meshformer.ops.base import to_float32
from meshformer.program.initializers import Constant

# A small deviation makes a new head predict all classes about equally, as in transformers.
DEVIATION = 0.02


class Factors(NamedTuple):
    """The factors of the logits `x @ table.T + bias`, which a loss multiplies a chunk at a time.

    With a `cap`, each logit z then becomes `cap * tanh(z / cap)`.
    """

    x: mtf.Tensor
    table: mtf.Tensor
    bias: mtf.Tensor | None = None
    cap: float = 0.0

    def logits(self) -> mtf.Tensor:
        dims = [*self.x.shape.dims[:-1], self.table.shape[0]]
        logits = ops.contract(self.x, ops.cast(self.table, self.x.dtype), dims)
        logits = ops.add_bias(ops.cast(logits, tf.float32), self.bias)
        return mtf.tanh(logits / self.cap) * self.cap if self.cap else logits


def square_dense(x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """Applies a dense layer from d_model to d_model.

    The kernel's output dimension has another name, since a tensor cannot have one dimension twice.
    """
    d_model = x.shape[-1]
    output = mtf.Dimension("head_output", d_model.size)
    kernel = context.weight("kernel", [d_model, output], DEVIATION)
    y = linear(x, kernel, [d_model], weight(x.mesh, "bias", [output], Constant(0.0)))
    return mtf.reshape(y, x.shape)


def masked_word(x: mtf.Tensor, table: mtf.Tensor, context: Context) -> Factors:
    """Applies BERT's head for masked words: a dense layer, the activation, a norm and a bias."""
    activation, width = context.hparams[TransformerConfig].activation, [context.dims.d_model]
    with tf1.variable_scope("masked_word"):
        x = ops.activate(GATES.get(activation, activation), square_dense(x, context))
        scale = weight(x.mesh, "norm_scale", width, Constant(1.0))
        x = normalize(x, scale, weight(x.mesh, "norm_bias", width, Constant(0.0)), context)
        return Factors(x, table, weight(x.mesh, "vocab_bias", table.shape[:1], Constant(0.0)))


def pooling_weights(real: tf.Tensor, how: str) -> tf.Tensor:
    """Returns each token's weight, [batch, length], for `first`, `last` or `mean` pooling.

    `real` is 1 for a token and 0 for padding.
    """
    real = to_float32(real)
    if how == "mean":
        return tf.math.divide_no_nan(real, tf.reduce_sum(real, 1, keepdims=True))
    return real * to_float32(
        tf.equal(tf.cumsum(tf.cast(real, tf.int32), 1, reverse=how == "last"), 1)
    )

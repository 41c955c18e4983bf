"""The LSTM: a function for any model, and the layer type `lstm`."""

from meshformer import ops
from meshformer.compat import mtf, tf, tf1
from meshformer.config.groups import TransformerConfig
from meshformer.config.registry import LAYERS
from meshformer.errors import MeshformerError
from meshformer.layers.cache import Cache, is_decoding
from meshformer.layers.context import Context, repeatable
from meshformer.layers.projection import linear
from meshformer.layers.weights import normal_weight, weight
from meshformer.ops.lstm import GATES, STATE_PARTS, recurrence
from meshformer.ops.state import carry_over
from meshformer.ops.variables import mark_matrix, zeros_variable
from meshformer.program import Role
from meshformer.program.initializers import Constant

# The forget gate's bias starts at 1, as with Keras's `unit_forget_bias`.
_OPEN_FORGET_GATE = Constant((0.0, 1.0, 0.0, 0.0))


def _last_state(states: tf.Tensor) -> tf.Tensor:
    # A float16 step that overflows is skipped, and its state must not spoil the following steps.
    return tf.where(tf.math.is_finite(states[..., -1, :]), states[..., -1, :], 0.0)


def run_lstm(
    x: mtf.Tensor,
    new: mtf.Dimension,
    real: mtf.Tensor | None = None,
    segment: mtf.Tensor | None = None,
    stateful: bool = False,
    name: str = "lstm",
    cache: Cache | None = None,
) -> mtf.Tensor:
    """Runs an LSTM over the length, like Keras's `LSTM` with `return_sequences=True`.

    `x` is [batch..., length, width], and the result is [batch..., length, new]. `real` and
    `segment` are [batch..., length]. Where `real` is 0, the previous state and output carry over.
    Where `segment` changes, the state restarts from zero. With `stateful`, each row starts from the
    state in which that row of the previous batch ended.

    The recurrence is never split: all devices that share a row compute it.
    """
    if stateful and segment is not None:
        raise MeshformerError(
            "stateful=True continues each row in the next batch, and packed rows restart with "
            "each example. Give rows without a segmentation, or set stateful=False."
        )
    (*batch, _, width), mesh = x.shape.dims, x.mesh
    units, previous = (mtf.Dimension(dim, new.size) for dim in ("lstm_units", "lstm_previous"))
    state_dims = [*batch, STATE_PARTS, units]
    with tf1.variable_scope(name):
        kernel, recurrent = (
            normal_weight(mesh, part, [dim, GATES, units], dim.size**-0.5, truncated=True)
            for part, dim in {"kernel": width, "recurrent_kernel": previous}.items()
        )
        mark_matrix(kernel, [width], [GATES, units])
        mark_matrix(recurrent, [previous], [GATES, units])
        z = linear(x, kernel, [width], weight(mesh, "bias", [GATES, units], _OPEN_FORGET_GATE))
        initial = cache.previous("states") if cache else None
        if stateful:
            initial = zeros_variable(mesh, "carried_state", state_dims, Role.RECURRENT_STATE)
        y, states = recurrence(z, recurrent, real, segment, initial)
        if stateful:
            carry_over(initial, ops.local(_last_state, [states], state_dims, tf.float32), batch)
        if cache:
            cache.remember("states", states, any_step=True)
    return mtf.rename_dimension(y, units.name, new.name)


@LAYERS.register
@repeatable
def lstm(x: mtf.Tensor, context: Context) -> mtf.Tensor:
    """An LSTM layer, which reads from left to right even in an encoder.

    Decoding starts from a state of zeros, even if the model is `stateful`.
    """
    tokens = context.tokens
    stateful = context.hparams[TransformerConfig].stateful and not is_decoding(x.mesh)
    real = None if context.cache else tokens.real
    return run_lstm(x, context.dims.d_model, real, tokens.segment, stateful, cache=context.cache)

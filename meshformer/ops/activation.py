"""Activation functions. Each runs as one fused kernel, and so does its gradient."""

from collections.abc import Callable
from dataclasses import dataclass

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, LaidOut, Op, like, to_float32
from meshformer.ops.fusion import fused

FUNCTIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "relu": tf.nn.relu,
    "gelu": tf.nn.gelu,
    "gelu_tanh": lambda x: tf.nn.gelu(x, approximate=True),
    "swish": lambda x: x * tf.sigmoid(x),
}


@dataclass(frozen=True)
class ClampedSwiglu:
    """gpt-oss's gated unit. It clamps its inputs at `limit`, and adds one to the linear input."""

    limit: float
    alpha: float

    def __call__(self, x: tf.Tensor, linear: tf.Tensor) -> tf.Tensor:
        x, linear = tf.minimum(x, self.limit), tf.clip_by_value(linear, -self.limit, self.limit)
        return x * tf.sigmoid(self.alpha * x) * (linear + 1)


# A name from `FUNCTIONS`, or a gated unit that has settings.
Activation = str | ClampedSwiglu


def apply_activation(
    function: Activation, x: tf.Tensor, linear: tf.Tensor | None = None
) -> tf.Tensor:
    """Computes `activate` on one device's slices, in float32, and returns the type of `x`."""
    if isinstance(function, ClampedSwiglu):
        return tf.cast(function(to_float32(x), to_float32(linear)), x.dtype)
    y = FUNCTIONS[function](to_float32(x))
    return tf.cast(y if linear is None else y * to_float32(linear), x.dtype)


@fused
def activation_gradients(
    function: Activation, dy: tf.Tensor, *xs: tf.Tensor
) -> tuple[tf.Tensor, ...]:
    """Returns the gradients of the inputs `xs` of `apply_activation`, which it recomputes."""
    xs = tuple(map(tf.identity, xs))
    return tuple(tf.gradients(apply_activation(function, *xs), list(xs), dy))


activated = fused(apply_activation)


def _name(function: Activation) -> str:
    return function if isinstance(function, str) else "clamped_swiglu"


class _Activate(Op):
    def __init__(self, function: Activation, x: mtf.Tensor, linear: mtf.Tensor | None) -> None:
        super().__init__(_name(function), [x, linear], [like(x)])
        self._function = function

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return _ActivateGradient(self._function, dy, self.inputs).outputs

    def compute(self, on: Devices, x: LaidOut, linear: LaidOut) -> LaidOut:
        return on.map(activated, self._function, x, linear)


class _ActivateGradient(Op):
    def __init__(self, function: Activation, dy: mtf.Tensor, xs: list[mtf.Tensor]) -> None:
        super().__init__(f"{_name(function)}_gradient", [dy, *xs], [like(x) for x in xs])
        self._function = function

    def compute(self, on: Devices, dy: LaidOut, *xs: LaidOut) -> LaidOut:
        return on.map(activation_gradients, self._function, dy, *xs)


def _relu_gradient(op: mtf.Operation, dy: mtf.Tensor) -> list[mtf.Tensor]:
    def relu_gradient(dy: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.ReluGrad(gradients=dy, features=y)

    return [mtf.cwise(relu_gradient, [dy, op.outputs[0]], name="relu_gradient")]


def activate(name: Activation, x: mtf.Tensor, linear: mtf.Tensor | None = None) -> mtf.Tensor:
    """Applies the activation `name` to `x`. A gated unit multiplies the result by `linear`."""
    if name == "relu" and linear is None:
        # ReLU's gradient needs only the result, so the input does not have to be kept.
        return mtf.cwise(tf.nn.relu, [x], grad_function=_relu_gradient, name="relu")
    return _Activate(name, x, linear).output

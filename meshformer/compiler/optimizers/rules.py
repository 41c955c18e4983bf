"""The update rules of SGD, Adam and AdamW, which work on each device's stored slices.

`program.scalars` computes their learning rates and decay rates on the host.
"""

from dataclasses import dataclass

from meshformer.compat import mtf, tf
from meshformer.compiler.meshes.base import ResourceVariable, SlicedVariable
from meshformer.config.groups import OptimizerConfig
from meshformer.ops.base import Devices, LaidOut
from meshformer.ops.variables import is_vector

Scalars = dict[str, LaidOut]


@dataclass(frozen=True)
class Parameter:
    variable: mtf.Variable
    weight: SlicedVariable
    slots: dict[str, SlicedVariable]
    grad: LaidOut


class Optimizer:
    """Plain gradient descent, and the base class of the other optimizers."""

    # Whether `apply` takes the weights of a loop's blocks at once, stacked on a first axis.
    takes_stacks = True

    def __init__(self, config: OptimizerConfig) -> None:
        self.config = config

    def slots(self, weight: mtf.Variable) -> dict[str, list[mtf.Dimension]]:
        """The name and dimensions of each tensor of optimizer state that a weight needs."""
        return {}

    def apply(self, on: Devices, parameters: list[Parameter], scalars: Scalars) -> None:
        for p in parameters:
            p.weight.subtract(on.map(tf.multiply, p.grad, scalars["rate"]))


class Adam(Optimizer):
    def slots(self, weight: mtf.Variable) -> dict[str, list[mtf.Dimension]]:
        return {"m": weight.shape.dims, "v": weight.shape.dims}

    def apply(self, on: Devices, parameters: list[Parameter], scalars: Scalars) -> None:
        def in_place(*arguments: tf.Tensor) -> tf.Operation:
            names = "var", "m", "v", "grad", "lr", "beta1", "beta2", "epsilon"
            return tf.raw_ops.ResourceApplyAdam(
                **dict(zip(names, arguments, strict=True)),
                # The learning rate already includes the bias correction.
                beta1_power=0.0,
                beta2_power=0.0,
            )

        settings = [scalars[name] for name in ("rate", "m_decay", "v_decay", "epsilon")]
        for p in parameters:
            self._decay(on, p, scalars)
            state = p.weight, p.slots["m"], p.slots["v"]
            if handles := [x.handles for x in state if isinstance(x, ResourceVariable)]:
                on.map(in_place, *handles, p.grad, *settings)
            else:
                values = on.map(self._updated, *(x.read() for x in state), p.grad, *settings)
                for variable, value in zip(state, values, strict=True):
                    variable.assign(value)

    def _updated(self, *arguments: tf.Tensor) -> tuple[tf.Tensor, ...]:
        weight, m, v, grad, rate, m_decay, v_decay, epsilon = arguments
        m += (grad - m) * (1 - m_decay)
        v += (tf.square(grad) - v) * (1 - v_decay)
        return weight - rate * m / (tf.sqrt(v) + epsilon), m, v

    def _decay(self, on: Devices, parameter: Parameter, scalars: Scalars) -> None:
        pass


class AdamW(Adam):
    def _decay(self, on: Devices, parameter: Parameter, scalars: Scalars) -> None:
        if not is_vector(parameter.variable):
            weight = parameter.weight
            weight.subtract(on.map(tf.multiply, weight.read(), scalars["shrink_rate"]))

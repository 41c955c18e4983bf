"""The end of a training step: it sums, scales and clips the gradients, and updates the weights."""

import collections
import dataclasses
import functools
from collections.abc import Callable

from meshformer.checkpoint.roles import AVERAGE_SLOT, Role
from meshformer.compat import mtf, tf
from meshformer.compiler.loops import block_of
from meshformer.compiler.optimizers.adafactor import Adafactor
from meshformer.compiler.optimizers.gradients import global_norm, summed_together
from meshformer.compiler.optimizers.muon import Muon
from meshformer.compiler.optimizers.rules import Adam, AdamW, Optimizer, Parameter
from meshformer.config.groups import OptimizerConfig, PrecisionConfig
from meshformer.config.hparams import HParams
from meshformer.ops.base import Devices, LaidOut, Op
from meshformer.ops.fusion import fused
from meshformer.ops.loop import Blocks, Stacked, blocks_of
from meshformer.ops.variables import slot_variable


def make_optimizer(hparams: HParams) -> Optimizer:
    config = hparams[OptimizerConfig]
    if config.optimizer == "Muon":
        return Muon(config, hparams[PrecisionConfig])
    kinds = {"SGD": Optimizer, "Adam": Adam, "AdamW": AdamW, "Adafactor": Adafactor}
    return kinds[config.optimizer](config)


@fused
def _scaled_or_zero(grad: tf.Tensor, factor: tf.Tensor, finite: tf.Tensor) -> tf.Tensor:
    return tf.where(finite, grad * factor, 0.0)


@fused
def _towards(average: tf.Tensor, weight: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
    return (weight - average) * rate


class Update(Op):
    """Applies the optimizer to all weights, after scaling the gradients by `factor` if given.

    The outputs are the gradients' global norm, and whether the update was applied. It is applied
    only if `proceed` is positive and the norm is finite.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        grads: dict[mtf.Variable, mtf.Tensor],
        scalars: dict[str, mtf.Tensor],
        factor: mtf.Tensor | None,
        proceed: mtf.Tensor,
    ) -> None:
        inputs = [factor, proceed, *scalars.values(), *grads.values()]
        super().__init__("update", inputs, [([], tf.float32)] * 2)
        self._optimizer, self._scalar_names = optimizer, list(scalars)
        self._slots = {
            weight: {
                name: slot_variable(weight, name, dims)
                for name, dims in optimizer.slots(weight).items()
            }
            for weight in grads
        }
        self._averages = {
            weight: slot_variable(weight, AVERAGE_SLOT, weight.shape.dims, Role.AVERAGE)
            for weight in grads
            if optimizer.config.ema_decay
        }

    def compute(self, on: Devices, factor: LaidOut, proceed: LaidOut, *inputs: LaidOut) -> LaidOut:
        config, count = self._optimizer.config, len(self._scalar_names)
        scalars = dict(zip(self._scalar_names, inputs[:count], strict=True))
        grads = summed_together(
            on, [x.value if isinstance(x, Stacked) else x for x in inputs[count:]]
        )
        weights = [on.variable(weight) for weight in self._slots]

        factor = on.map(tf.ones, []) if factor is None else factor
        norm = on.map(tf.multiply, global_norm(on, grads, weights), factor)
        if limit := config.clip_grad_norm:
            factor = on.map(lambda by, norm: by * limit / tf.maximum(norm, limit), factor, norm)
        finite = on.map(lambda x, proceed: tf.math.is_finite(x) & (proceed > 0), norm, proceed)
        grads = [on.map(_scaled_or_zero, grad, factor, finite) for grad in grads]
        # With rates of 0 and decays of 1, a skipped update changes nothing and needs no branch.
        scalars = {
            name: on.map(tf.where, finite, value, 0.0 if name.endswith("rate") else 1.0)
            for name, value in scalars.items()
        }

        parameters = [
            Parameter(variable, weight, {n: on.variable(s) for n, s in slots.items()}, grad)
            for (variable, slots), weight, grad in zip(
                self._slots.items(), weights, grads, strict=True
            )
        ]
        apply = functools.partial(self._optimizer.apply, on, scalars=scalars)
        groups: dict[Blocks | None, list[Parameter]] = collections.defaultdict(list)
        for p in parameters:
            groups[None if self._optimizer.takes_stacks else blocks_of(p.variable)].append(p)
        for blocks, group in groups.items():
            if blocks:
                _block_by_block(on, blocks, group, apply)
            else:
                apply(group)
        for weight, variable in self._averages.items():
            average, value = on.variable(variable), on.variable(weight).read()
            average.add(on.map(_towards, average.read(), value, scalars["average_rate"]))
        return norm, on.map(tf.cast, finite, tf.float32)


def _block_by_block(
    on: Devices, blocks: Blocks, stacks: list[Parameter], apply: Callable[[list[Parameter]], None]
) -> None:
    """Applies the optimizer to a loop's stacked weights one block at a time, in a loop."""

    def iteration(index: tf.Tensor, _: tuple[()]) -> tuple[tuple[()], ...]:
        grads = [block_of(on.impl, Stacked(p.grad), index) for p in stacks]
        apply([dataclasses.replace(p, grad=grad) for p, grad in zip(stacks, grads, strict=True)])
        return (), (), ()

    on.impl.scan(blocks.held, iteration, (), over_blocks=True)

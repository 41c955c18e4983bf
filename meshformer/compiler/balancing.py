"""Adjusts the routers' biases at the end of a training step, to even out the experts' loads."""

import collections

from meshformer.compat import mtf, tf
from meshformer.compiler.optimizers.gradients import Collect, summed_together
from meshformer.ops.base import Devices, LaidOut, Op
from meshformer.ops.loop import Stacked
from meshformer.ops.routing import BiasedLoads
from meshformer.ops.variables import is_trained, slot_variable
from meshformer.program import Role

Loads = dict[mtf.Variable, list[mtf.Tensor]]


def collect_loads(graph: mtf.Graph, accumulates: bool, last: bool) -> Loads:
    """Returns the experts' loads in each forward pass, for each router bias that is not frozen.

    Like gradients, loads are summed over devices and microbatches. So the lists are empty except in
    the `last` microbatch.
    """
    passes: Loads = collections.defaultdict(list)
    for op in graph.operations:
        if isinstance(op, BiasedLoads) and is_trained(op.bias):
            passes[op.bias].append(op.output)

    def collected(bias: mtf.Variable, index: int, loads: mtf.Tensor) -> list[mtf.Tensor]:
        name, dims = f"load_sum_{index}", loads.shape.dims
        total = slot_variable(bias, name, dims, Role.SCRATCH) if accumulates else None
        return Collect(loads, bias, total, last).outputs

    return {
        bias: [x for index, loads in enumerate(each) for x in collected(bias, index, loads)]
        for bias, each in passes.items()
    }


def _change(rate: float, applied: tf.Tensor, *passes: tf.Tensor) -> tf.Tensor:
    """Computes `rate * sign(mean - load)` in integers, so that rounding cannot flip a sign."""
    loads = tf.cast(tf.add_n(passes), tf.int32)
    total, experts = tf.reduce_sum(loads, -1, keepdims=True), loads.shape[-1]
    is_below, is_above = loads < (total + experts - 1) // experts, loads > total // experts
    signs = tf.cast(is_below, tf.float32) - tf.cast(is_above, tf.float32)
    return tf.where(applied > 0, rate * signs, 0.0)


class Balance(Op):
    """Raises the bias of each expert whose load is below the mean, and lowers those above it.

    Each bias moves by `rate`, and only if the optimizer's update was `applied`.
    """

    def __init__(self, loads: Loads, rate: float, applied: mtf.Tensor) -> None:
        super().__init__("balance", [applied, *(x for each in loads.values() for x in each)], [])
        self._passes, self._rate = {bias: len(each) for bias, each in loads.items()}, rate

    def compute(self, on: Devices, applied: LaidOut, *loads: LaidOut) -> LaidOut:
        sums = iter(summed_together(on, [x.value if isinstance(x, Stacked) else x for x in loads]))
        for bias, count in self._passes.items():
            passes = [next(sums) for _ in range(count)]
            on.variable(bias).add(on.map(_change, self._rate, applied, *passes))
        return ()

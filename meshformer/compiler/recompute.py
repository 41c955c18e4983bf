"""Activation checkpointing, in which the backward pass recomputes the forward pass's results."""

import copy
from collections.abc import Sequence

from meshformer.compat import mtf, rewire
from meshformer.ops.base import Devices, LaidOut, Op, like
from meshformer.ops.graph import graph_state
from meshformer.ops.loop import Begin, Border, End, blocks_of
from meshformer.ops.quantized import bytes_per_value


class _Barrier(Op):
    """An optimization barrier, without which XLA would reuse the forward pass's result."""

    def __init__(self, inputs: Sequence[mtf.Tensor], variables: list[str]) -> None:
        super().__init__("barrier", inputs, [like(x) for x in inputs])
        self._variables = variables

    def compute(self, on: Devices, *inputs: LaidOut) -> LaidOut:
        return tuple(on.impl.barrier(inputs, self._variables))


def _repeatable(forward: list[mtf.Operation], regather: bool) -> set[mtf.Operation]:
    """Finds the forward operations that the backward pass should repeat.

    They are those marked as recomputable, and the reads and casts of weights whose results would
    take extra memory if they were kept.
    """
    repeatable = set()
    from_weights: set[mtf.Operation] = set()
    for op in forward:
        if isinstance(op, Border | mtf.RandomOperation):
            continue
        if isinstance(op, mtf.Variable):
            # A variable that holds state may have changed since, so it is never read again.
            if not op.trainable:
                continue
            derived = regather or bool(blocks_of(op)) or bytes_per_value(op) < 4
        else:
            derived = bool(op.inputs) and all(x.operation in from_weights for x in op.inputs)
        if derived:
            from_weights.add(op)
        if derived or op in graph_state(op.graph).recomputable:
            repeatable.add(op)
    return repeatable


def _fence(op: mtf.Operation, repeats: list[mtf.Operation], gradient: mtf.Tensor) -> _Barrier:
    """Adds a barrier that delays the `repeats` until the `gradient` that `op` reads exists."""
    sources = (x for repeat in repeats for x in repeat.inputs if x.operation not in repeats)
    inputs = list(dict.fromkeys([gradient, *sources]))
    barrier = _Barrier(inputs, [x.name for x in repeats if isinstance(x, mtf.Variable)])
    passed = dict(zip(inputs, barrier.outputs, strict=True))
    for user in (*repeats, op):
        rewire(user, [passed.get(x, x) for x in user.inputs])
    return barrier


def recompute_for_backward(graph: mtf.Graph, start: int, regather: bool, fences: bool) -> None:
    """Inserts copies of forward operations just before the backward pass first needs them.

    The backward pass is the graph's operations from index `start` on. With `regather`, weights are
    also read and all-gathered again. `fences` adds the barriers that XLA needs.
    """
    repeatable, backward = _repeatable(graph.operations[:start], regather), graph.operations[start:]
    gradients = {x for op in backward for x in op.outputs}
    copies: dict[mtf.Tensor, mtf.Tensor] = {}
    repeats: list[mtf.Operation] = []

    def again(x: mtf.Tensor) -> mtf.Tensor:
        op = x.operation
        if op in repeatable and x not in copies:
            repeated = copy.copy(op)
            rewire(repeated, [again(y) for y in op.inputs], fresh_outputs=True)
            copies.update(zip(op.outputs, repeated.outputs, strict=True))
            repeats.append(repeated)
        return copies.get(x, x)

    scheduled, in_loop = [], False
    for op in backward:
        in_loop = isinstance(op, Begin) or (in_loop and not isinstance(op, End))
        rewire(op, [again(x) for x in op.inputs])
        gradient = next(filter(gradients.__contains__, op.inputs), None)
        # No barrier is needed in a backward loop, since XLA does not merge it with the forward
        # loop.
        if fences and repeats and gradient and not in_loop:
            scheduled.append(_fence(op, repeats, gradient))
        scheduled += [*repeats, op]
        repeats.clear()
    graph.operations[start:] = scheduled

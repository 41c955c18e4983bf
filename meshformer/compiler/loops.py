"""Lowers the operations between a `Begin` and its `End` as the body of one while loop."""

import collections
from collections.abc import Sequence
from typing import Any

from meshformer.compat import mtf, tf
from meshformer.compiler.meshes.xla import take
from meshformer.ops.base import LaidOut
from meshformer.ops.loop import Begin, End, Stacked, Sum


def block_of(impl: mtf.MeshImpl, x: Any, index: tf.Tensor) -> Any:
    """Within a loop: its turn's part of a `Stacked` value. Any other is the same for all."""
    if not isinstance(x, Stacked):
        return x
    return tf.nest.map_structure(lambda part: impl.slicewise(take, part, index), x.value)


def _reduced(x: Any) -> Any:
    """An all-reduce that a loop's body took would run in each turn, and be lost outside it."""
    return x.to_laid_out_tensor() if isinstance(x, mtf.LazyAllreduceSum) else x


class _While:
    """Stands in the list of operations for a loop. `users` gives those that read each tensor.

    A tensor of the body that is read after the loop is kept for every block, as the backward pass
    needs activations and the update needs gradients, unless only its `Sum` is wanted.
    """

    outputs = ()

    def __init__(self, operations: list[mtf.Operation], users: dict[mtf.Tensor, list]) -> None:
        self._begin, *self._body, self._end = operations
        self.name, inside = self._begin.name, set(operations)
        read = (x for op in operations for x in op.inputs)
        self._outer = list(dict.fromkeys(x for x in read if x.operation not in inside))
        made = [x for op in operations[:-1] for x in op.outputs]
        later = [op for x in made for op in users[x] if op not in inside]
        self._sums = [op for op in later if isinstance(op, Sum)]
        self._kept = [x for x in made if set(users[x]).difference(inside, self._sums)]

    def lower(self, lowering: mtf.Lowering) -> None:
        begin, tensors, impl = self._begin, lowering.tensors, lowering.mesh_impl(self._begin)
        outer = {x: _reduced(tensors[x]) for x in self._outer}

        def turn(index: tf.Tensor, carry: LaidOut) -> tuple[LaidOut, list, list]:
            tensors.update({x: block_of(impl, value, index) for x, value in outer.items()})
            tensors[begin.output] = carry
            for op in self._body:
                with tf.name_scope(op.name):
                    op.lower(lowering)
            kept, summed = self._kept, [op.inputs[0] for op in self._sums]
            last = tensors[self._end.inputs[0]]
            return last, [tensors[x] for x in kept], [tensors[x] for x in summed]

        first = outer[begin.inputs[0]]
        last, kept, sums = impl.scan(len(begin.blocks), turn, first, True, begin.reverse)
        tensors.update(outer | {self._end.output: last})
        tensors.update(zip(self._kept, map(Stacked, kept), strict=True))
        tensors.update(zip((op.output for op in self._sums), sums, strict=True))


def nest_loops(operations: Sequence[mtf.Operation]) -> list[Any]:
    users = collections.defaultdict(list)
    for op in operations:
        for x in op.inputs:
            users[x].append(op)
    nested: list[Any] = []
    loop: list[mtf.Operation] = []
    for op in operations:
        if loop or isinstance(op, Begin):
            loop.append(op)
        elif not isinstance(op, Sum):
            nested.append(op)
        if isinstance(op, End):
            nested.append(_While(loop, users))
            loop = []
    return nested

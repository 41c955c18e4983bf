"""Lowers the operations between a `Begin` and its `End` as the body of one while loop."""

from meshformer.compat import mtf, tf
from meshformer.compiler.meshes.single_program import Addend
from meshformer.ops.base import LaidOut
from meshformer.ops.loop import Stacked, Sum

Users = dict[mtf.Tensor, list[mtf.Operation]]


def block_of(impl: mtf.MeshImpl, x: Stacked | LaidOut, index: tf.Tensor) -> LaidOut:
    """Within a loop: this block's part of a `Stacked` value, or an unstacked value as it is."""
    if not isinstance(x, Stacked):
        return x
    return tf.nest.map_structure(lambda part: impl.slicewise(impl.take, part, index), x.value)


def reduced(x: LaidOut) -> LaidOut:
    """Runs a deferred all-reduce now. Inside a loop it would run in every iteration."""
    return x.to_laid_out_tensor() if isinstance(x, mtf.LazyAllreduceSum) else x


def lower_all(operations: list[mtf.Operation], lowering: mtf.Lowering) -> None:
    for op in operations:
        with tf.name_scope(op.name):
            op.lower(lowering)


class Loop:
    """Stands in the list of operations for a loop. `users` gives those that read each tensor.

    A tensor of the body that is read after the loop is kept for every block, as the backward pass
    needs activations and the update needs gradients, unless only its `Sum` is wanted.
    """

    outputs = ()

    def __init__(self, operations: list[mtf.Operation], users: Users) -> None:
        self._begin, *self._body, self._end = operations
        self.name, inside = self._begin.name, set(operations)
        read = (x for op in operations for x in op.inputs)
        self._outer = list(dict.fromkeys(x for x in read if x.operation not in inside))
        made = [x for op in operations[:-1] for x in op.outputs]
        later = [op for x in made for op in users[x] if op not in inside]
        self._sums = [op for op in later if isinstance(op, Sum)]
        # The tensors that are read after the loop, each with its readers.
        self._kept = {x: ops for x in made if (ops := set(users[x]) - inside - {*self._sums})}

    def lower(self, lowering: mtf.Lowering) -> None:
        begin, tensors, impl = self._begin, lowering.tensors, lowering.mesh_impl(self._begin)
        outer = {x: reduced(tensors[x]) for x in self._outer}

        count, stride = len(begin.blocks), -1 if begin.reverse else 1
        weights = (op for op in self._body if isinstance(op, mtf.Variable) and op.trainable)
        stored = {op: x for op in weights if (x := impl.LaidOutVariable(op, impl)).storage_cuts}

        def gathered(block: tf.Tensor) -> list[LaidOut]:
            return [x.gathered(x.read_block(block)) for x in stored.values()]

        def iteration(index: tf.Tensor, carry: list[LaidOut]) -> tuple[list, list, list]:
            # Prefetches the next block's weights, so that their all-gather overlaps with compute.
            ahead = gathered((index + stride) % count)
            tensors.update({x: block_of(impl, value, index) for x, value in outer.items()})
            tensors.update(zip((op.outputs[0] for op in (begin, *stored)), carry, strict=True))
            lower_all([op for op in self._body if op not in stored], lowering)
            terms = [Addend(tensors[op.inputs[0]]) for op in self._sums]
            return [tensors[self._end.inputs[0]], *ahead], [tensors[x] for x in self._kept], terms

        first = [outer[begin.inputs[0]], *gathered(tf.constant((count - 1) * begin.reverse))]
        (last, *_), kept, sums = impl.scan(count, iteration, first, True, begin.reverse)
        tensors.update(outer | {self._end.output: last})
        tensors.update(zip(self._kept, map(Stacked, kept), strict=True))
        tensors.update(zip((op.output for op in self._sums), sums, strict=True))

"""Lowers the operations between a `Begin` and its `End` as the body of one while loop."""

from collections.abc import Iterable, Mapping, Sequence

from meshformer.compat import mtf, tf
from meshformer.compiler.meshes.single_program import Addend
from meshformer.compiler.optimizers.gradients import Collect
from meshformer.ops.base import Devices, Dims, LaidOut, unreduced
from meshformer.ops.loop import Stacked, Sum

Users = dict[mtf.Tensor, list[mtf.Operation]]


def block_of(impl: mtf.MeshImpl, x: Stacked | LaidOut, index: tf.Tensor) -> LaidOut:
    """Inside a loop, the entry `index` of a `Stacked` value. Other values pass unchanged."""
    if not isinstance(x, Stacked):
        return x
    return tf.nest.map_structure(lambda part: impl.slicewise(impl.take, part, index), x.value)


def reduced(x: LaidOut) -> LaidOut:
    """Runs a deferred all-reduce now, so that a loop does not run it in every iteration."""
    return x.to_laid_out_tensor() if isinstance(x, mtf.LazyAllreduceSum) else x


def lower_all(operations: list[mtf.Operation], lowering: mtf.Lowering) -> None:
    for op in operations:
        with tf.name_scope(op.name):
            op.lower(lowering)


class _LateGradients:
    """Delays each block's gradient all-reduce by one iteration, to overlap it with compute.

    A collective must finish within its iteration, and by the time that a gradient exists, its own
    iteration has little compute left. So the loop carries each device's unreduced gradients into
    the next iteration. The first iteration all-reduces zeros.
    """

    def __init__(self, on: Devices, kept: Iterable[mtf.Tensor], tokens: Dims) -> None:
        collected = [x for x in kept if isinstance(x.operation, Collect)]
        zeros = {
            x: x.operation.zeros_to_reduce(on, tokens) for x in collected if on.target.reduces_late
        }
        self.first = {x: value for x, value in zeros.items() if value is not None}
        self._on, self._axes = on, list[list[int]]()

    def unreduced_terms(self, tensors: Mapping[mtf.Tensor, LaidOut]) -> list[LaidOut]:
        """Returns the gradients to carry on, and records the mesh axes to sum them over."""
        pairs = [unreduced(tensors[x]) for x in self.first]
        self._axes = [axes for _, axes in pairs]
        return [terms for terms, _ in pairs]

    def summed(self, terms: Sequence[LaidOut]) -> list[LaidOut]:
        return [reduced(self._on.pending(*pair)) for pair in zip(terms, self._axes, strict=True)]


class Loop:
    """Replaces a loop's operations in the graph, and lowers them as the body of a scan.

    `users` maps each tensor to the operations that read it. If a tensor of the body is read after
    the loop, its value is kept for every block: the backward pass needs the activations, and the
    update needs the gradients. A tensor that only a `Sum` reads is added up instead.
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

        late = _LateGradients(Devices(impl), self._kept, begin.output.shape.dims)
        kept = [x for x in self._kept if x not in late.first]

        def iteration(index: tf.Tensor, carry: tuple[list, list]) -> tuple[tuple, list, list]:
            (given, *fetched), earlier = carry
            # Prefetches the next block's weights, so that their all-gather overlaps with compute.
            ahead = gathered((index + stride) % count)
            tensors.update({x: block_of(impl, value, index) for x, value in outer.items()})
            tensors[begin.output] = given
            for (op, weight), held in zip(stored.items(), fetched, strict=True):
                tensors[op.value] = weight.decoded(held)
            lower_all([op for op in self._body if op not in stored], lowering)
            passed = [tensors[self._end.inputs[0]], *ahead], late.unreduced_terms(tensors)
            terms = [Addend(tensors[op.inputs[0]]) for op in self._sums]
            grads = [Addend(x, (index - stride) % count, count) for x in late.summed(earlier)]
            return passed, [tensors[x] for x in kept], terms + grads

        start = count - 1 if begin.reverse else 0
        first = [outer[begin.inputs[0]], *gathered(tf.constant(start))], list(late.first.values())
        ((last, *_), left), stacks, sums = impl.scan(count, iteration, first, True, begin.reverse)
        tensors.update(outer | {self._end.output: last})
        tensors.update(zip(kept, map(Stacked, stacks), strict=True))
        sums, grads = sums[: len(self._sums)], sums[len(self._sums) :]
        tensors.update(zip((op.output for op in self._sums), sums, strict=True))
        for x, stack, grad in zip(late.first, grads, late.summed(left), strict=True):
            end = tf.constant(count - 1 - start)
            tensors[x] = Stacked(impl.slicewise(impl.put, stack, end, grad))

"""What the SIMD and XLA meshes share: one trace for all devices, and loops in it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from meshformer.compat import mtf, tf
from meshformer.compiler.flops import graph_flops
from meshformer.compiler.meshes.base import Block, LaidOutTensor, SlicedMesh
from meshformer.config.mesh import MeshSpec
from meshformer.ops.base import Devices, LaidOut
from meshformer.ops.fusion import fused
from meshformer.program import Target


@dataclass
class Cell:
    """The newest value of an array, on a mesh whose programs are pure functions."""

    value: tf.Tensor
    is_stack: bool


@dataclass(frozen=True)
class Term:
    """What a turn of a loop adds to a sum or, with an `index`, to one of `count` stacked sums."""

    value: LaidOut
    index: tf.Tensor | None = None
    count: int = 1


def own(x: LaidOut) -> tf.Tensor:
    return x.to_laid_out_tensor().tensor_list[0]


def flat(nest: Any) -> list[tf.Tensor]:
    return [own(x) for x in tf.nest.flatten(nest) if x is not None]


def packed(like: Any, tensors: Sequence[tf.Tensor]) -> Any:
    given = iter(tensors)
    return tf.nest.map_structure(lambda x: x and LaidOutTensor([next(given)]), like)


@fused
def _added_if(total: tf.Tensor, term: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    # Not a product with zero: what an idle turn computes need not be finite.
    return tf.where(counts, total + term, total)


class SingleProgramMesh(SlicedMesh):
    """All of a SIMD mesh but its collectives and its variables."""

    def __init__(self, spec: MeshSpec, target: Target, device: tf.Tensor) -> None:
        super().__init__(spec, target)
        self._device = device
        self.cells: dict[str, Cell] = {}
        sizes = self.shape.to_integer_list
        self._strides = [math.prod(sizes[axis + 1 :]) for axis in range(self.ndims)]
        self._coordinates = [
            device // stride % size for stride, size in zip(self._strides, sizes, strict=True)
        ]

    def slicewise(self, fn: Callable[..., Any], *inputs: Any) -> Any:
        arguments = mtf.convert_args_to_laid_out_tensors(inputs)
        result = fn(*(x.tensor_list[0] if isinstance(x, LaidOutTensor) else x for x in arguments))
        if isinstance(result, tuple):
            return tuple(LaidOutTensor([x]) for x in result)
        return LaidOutTensor([result])

    def laid_out_pnum(self) -> LaidOut:
        return LaidOutTensor([self._device])

    def laid_out_pcoord(self, mesh_axis: int) -> LaidOut:
        return LaidOutTensor([self._coordinates[mesh_axis]])

    def export_to_tf_tensor(self, x: mtf.Tensor, laid_out_x: LaidOut) -> tf.Tensor:
        """The whole tensor, on every device."""
        for axis, mesh_axis in enumerate(self.tensor_layout(x)):
            if mesh_axis is not None:
                laid_out_x = self.allconcat(laid_out_x, mesh_axis, axis)
        return laid_out_x.tensor_list[0]

    def _from_source(
        self, parts: tf.Tensor, mesh_axis: int, sources: list[int | None]
    ) -> tf.Tensor:
        """Of the `parts` of all devices along an axis, that of this one's source."""
        x = parts[tf.gather([source or 0 for source in sources], self._coordinates[mesh_axis])]
        return self._unless_sourceless(x, mesh_axis, sources)

    def _unless_sourceless(self, x: tf.Tensor, mesh_axis: int, sources: list[Any]) -> tf.Tensor:
        if None not in sources:
            return x
        has_none = tf.gather([source is None for source in sources], self._coordinates[mesh_axis])
        return tf.where(has_none, tf.zeros_like(x), x)

    def put(self, stack: Any, index: tf.Tensor, x: tf.Tensor) -> Any:
        """The stack with `x` as one entry."""
        raise NotImplementedError

    def _zeros(self, count: int, like: tf.Tensor) -> Any:
        """A stack that a loop can change an entry of without copying the rest."""
        return tf.zeros([count, *like.shape], like.dtype)

    def _dense(self, stack: Any) -> tf.Tensor:
        return stack

    def _in_order(self, results: Any) -> Any:
        """The results of a loop's body, whose operations run in turn where that is ours to say."""
        return results

    def scan(
        self,
        count: int,
        turn: Callable[[tf.Tensor, Any], tuple[Any, Any, Sequence[Term]]],
        carry: Any,
        over_blocks: bool = False,
        reverse: bool = False,
        idle: int = 0,
    ) -> tuple[Any, Any, list[LaidOut]]:
        """A loop of `carry, x, terms = turn(index, carry)`, which is traced once.

        Gives the last `carry`, the `x` of all turns for `take`, and the sums of the terms. The
        first two may be nests of laid-out tensors. If `over_blocks`, a variable in `turn` is that
        of the block `index`, unless `turn` sets `block` itself. It may so make `idle` of the turns
        inactive, and those add nothing.
        """
        cells = [cell for cell in self.cells.values() if cell.is_stack and over_blocks]
        stacks, written = [cell.value for cell in cells], list[int]()
        outer_traffic, outer_flops, outer_block = self.traffic, self.loop_flops, self.block
        self.traffic, self.loop_flops = [], 0
        nests: list[Any] = []

        def traced(index: tf.Tensor, given: list[tf.Tensor], values: list[tf.Tensor]) -> Any:
            for cell, value in zip(cells, values, strict=True):
                cell.value = value
            self.block = Block(index) if over_blocks else outer_block
            nests[:] = after, x, terms = turn(index, packed(carry, given))
            written[:] = [i for i, cell in enumerate(cells) if cell.value is not values[i]]
            # A pending all-reduce is taken once, of the sum.
            addends = flat([getattr(y.value, "laid_out_input", y.value) for y in terms])
            counts = [self.block.is_active] if self.block and idle else []
            places = [y.index for y in terms if y.count > 1]
            changed = [cells[i].value for i in written]
            return self._in_order((flat(after), flat(x), addends, counts, places, changed))

        # Traced ahead of the loop, whose variables depend on what it gives and assigns to.
        first = flat(carry)
        function = tf.function(traced, autograph=False).get_concrete_function(
            tf.constant(0), first, stacks
        )
        self.traffic, self.block = outer_traffic + count * self.traffic, outer_block
        inner_flops = self.loop_flops + graph_flops(function.graph)
        self.loop_flops = outer_flops + (count - idle) * inner_flops
        terms: Sequence[Term] = nests[2]

        def body(step: tf.Tensor, given: list, xs: list, sums: list, changed: list) -> Any:
            index = count - 1 - step if reverse else step
            newest = dict(enumerate(stacks)) | dict(zip(written, changed, strict=True))
            given, x, ys, counts, places, changed = function(index, given, list(newest.values()))
            xs = [self.put(stack, index, part) for stack, part in zip(xs, x, strict=True)]
            add, places = _added_if if counts else tf.add, iter(places)

            def added(term: Term, total: Any, y: tf.Tensor) -> Any:
                if term.count == 1:
                    return add(total, y, *counts)
                place = next(places)
                return self.put(total, place, add(self.take(total, place), y, *counts))

            return step + 1, given, xs, list(map(added, terms, sums, ys)), changed

        _, xs, ys, *_ = function.structured_outputs
        sums = [
            self._zeros(term.count, y) if term.count > 1 else tf.zeros(y.shape, y.dtype)
            for term, y in zip(terms, ys, strict=True)
        ]
        xs = [self._zeros(count, x) for x in xs]
        start = tf.constant(0), first, xs, sums, [stacks[i] for i in written]
        _, last, xs, sums, changed = tf.while_loop(
            lambda step, *_: step < count, body, start, parallel_iterations=1
        )

        newest = dict(enumerate(stacks)) | dict(zip(written, changed, strict=True))
        for cell, value in zip(cells, newest.values(), strict=True):
            cell.value = value
        return packed(carry, last), packed(nests[1], xs), list(map(self._total, terms, sums))

    def _total(self, term: Term, total: Any) -> LaidOut:
        if term.index is not None:
            total = self._dense(total) if term.count > 1 else total[None]
        return Devices(self).pending(LaidOutTensor([total]), getattr(term.value, "mesh_axes", ()))

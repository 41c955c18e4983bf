"""The XLA mesh: the SIMD program as a pure function, from which TensorFlow makes StableHLO.

Variables go in as arguments and come out as results. Collectives and attention are left as named
custom calls, "holes", which the back end fills with what JAX lowers for its platform.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from meshformer.compat import mtf, tf, tf2xla
from meshformer.compiler.flops import graph_flops
from meshformer.compiler.meshes.base import LaidOutTensor, SlicedVariable, Turn
from meshformer.compiler.meshes.simd import SingleProgramMesh
from meshformer.config.mesh import MeshSpec
from meshformer.ops.base import Devices, LaidOut
from meshformer.program import Target
from meshformer.program.program import HOLE_PREFIX


def _own(x: LaidOut) -> tf.Tensor:
    return x.to_laid_out_tensor().tensor_list[0]


def _corner(stack: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    return tf.stack([index, *[0] * (stack.shape.rank - 1)])


def take(stack: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    shape = stack.shape.as_list()[1:]
    return tf.reshape(tf2xla().dynamic_slice(stack, _corner(stack, index), [1, *shape]), shape)


def _put(stack: tf.Tensor, index: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return tf2xla().dynamic_update_slice(stack, tf.expand_dims(x, 0), _corner(stack, index))


@dataclass
class Cell:
    """The newest value of an array. Within a loop, `block` says which part of a stack is meant."""

    value: tf.Tensor
    is_stack: bool
    block: tf.Tensor | None = None


class _CellVariable(SlicedVariable):
    def __init__(self, variable: mtf.Variable, impl: "XlaMesh") -> None:
        super().__init__(variable, impl)
        self._cell = impl.cells[variable.name]

    def read(self) -> LaidOut:
        return self.read_block(self._cell.block)

    def read_block(self, block: tf.Tensor | None) -> LaidOut:
        value = self._cell.value
        return LaidOutTensor([value if block is None else take(value, block)])

    def assign(self, value: LaidOut) -> None:
        cell, new = self._cell, tf.cast(_own(value), self.dtype)
        cell.value = new if cell.block is None else _put(cell.value, cell.block, new)

    def add(self, value: LaidOut) -> None:
        self.assign(LaidOutTensor([_own(self.read()) + tf.cast(_own(value), self.dtype)]))

    def subtract(self, value: LaidOut) -> None:
        self.assign(LaidOutTensor([_own(self.read()) - tf.cast(_own(value), self.dtype)]))

    def scatter(self, indices: LaidOut, rows: LaidOut, limit: int | None) -> None:
        # XLA drops what is out of range.
        cell, places = self._cell, _own(indices)
        if cell.block is not None:
            places = tf.concat([tf.fill([places.shape[0], 1], cell.block), places], 1)
        cell.value = tf.tensor_scatter_nd_update(cell.value, places, _own(rows))


class XlaMesh(SingleProgramMesh):
    LaidOutVariable = _CellVariable

    def __init__(
        self, spec: MeshSpec, target: Target, cells: dict[str, Cell], device: tf.Tensor
    ) -> None:
        super().__init__(spec, target, device)
        self.cells = cells
        # Those in loops, which the graph's own count leaves out.
        self.loop_flops = 0

    def opaque(self, x: LaidOut) -> LaidOut:
        """`x`, of which the compiler may assume nothing."""
        return self.barrier([x])[0]

    def barrier(self, xs: Sequence[LaidOut], variables: Sequence[str] = ()) -> list[LaidOut]:
        """What is computed from the results, or from those variables, waits for all of `xs`."""
        cells = [self.cells[name] for name in variables]
        given = [*map(_own, xs), *(cell.value for cell in cells)]
        passed = tf2xla().optimization_barrier(*given)
        for x, before in zip(passed, given, strict=True):
            x.set_shape(before.shape)
        for cell, value in zip(cells, passed[len(xs) :], strict=True):
            cell.value = value
        return [LaidOutTensor([x]) for x in passed[: len(xs)]]

    def import_tf_tensor(self, x: mtf.Tensor, tf_x: tf.Tensor) -> LaidOut:
        # Rotary tables and masks would be folded into constants, at the length of a whole row.
        return self.opaque(super().import_tf_tensor(x, tf_x))

    def scan(
        self,
        count: int,
        turn: Callable[[tf.Tensor, Any], tuple[Any, Any, Any]],
        carry: Any,
        over_blocks: bool = False,
        reverse: bool = False,
    ) -> tuple[Any, Any, Any]:
        """A loop of `carry, x, y = turn(index, carry)`, which is traced once.

        Gives the last `carry`, the `x` of all turns stacked, and the sum of their `y`. Each may be
        a nest of laid-out tensors. If `over_blocks`, a variable in `turn` is that block's.
        """
        cells = [cell for cell in self.cells.values() if cell.is_stack and over_blocks]
        stacks, written = [cell.value for cell in cells], list[int]()
        outer_traffic, outer_flops = self.traffic, self.loop_flops
        self.traffic, self.loop_flops = [], 0
        nests: list[Any] = []

        def traced(index: tf.Tensor, given: list[tf.Tensor], values: list[tf.Tensor]) -> Any:
            for cell, value in zip(cells, values, strict=True):
                cell.value, cell.block = value, index
            nests[:] = turn(index, _packed(carry, given))
            written[:] = [i for i, cell in enumerate(cells) if cell.value is not values[i]]
            # A pending all-reduce is taken once, of the sum.
            terms = [getattr(y, "laid_out_input", y) for y in tf.nest.flatten(nests[2])]
            changed = [cells[i].value for i in written]
            return _flat(nests[0]), _flat(nests[1]), _flat(terms), changed

        # Traced ahead of the loop, whose variables depend on what it gives and assigns to.
        first = _flat(carry)
        function = tf.function(traced, autograph=False).get_concrete_function(
            tf.constant(0), first, stacks
        )
        self.traffic = outer_traffic + count * self.traffic
        self.loop_flops = outer_flops + count * (self.loop_flops + graph_flops(function.graph))

        def body(step: tf.Tensor, given: list, xs: list, sums: list, changed: list) -> Any:
            index = count - 1 - step if reverse else step
            newest = dict(enumerate(stacks)) | dict(zip(written, changed, strict=True))
            given, x, y, changed = function(index, given, list(newest.values()))
            xs = [_put(stack, index, part) for stack, part in zip(xs, x, strict=True)]
            return step + 1, given, xs, list(map(tf.add, sums, y)), changed

        _, xs, ys, _ = function.structured_outputs
        xs = [tf.zeros([count, *x.shape], x.dtype) for x in xs]
        sums = [tf.zeros(y.shape, y.dtype) for y in ys]
        start = tf.constant(0), first, xs, sums, [stacks[i] for i in written]
        _, last, xs, sums, changed = tf.while_loop(lambda step, *_: step < count, body, start)

        newest = dict(enumerate(stacks)) | dict(zip(written, changed, strict=True))
        for cell, value in zip(cells, newest.values(), strict=True):
            cell.value, cell.block = value, None
        totals = tf.nest.map_structure(
            lambda total, y: Devices(self).pending(total, getattr(y, "mesh_axes", ())),
            _packed(nests[2], sums),
            nests[2],
        )
        return _packed(carry, last), _packed(nests[1], xs), totals

    def repeat_while(self, turn: Turn, carry: list[LaidOut], changed: list[str]) -> list[LaidOut]:
        cells = [self.cells[name] for name in changed]

        def hold(values: list[tf.Tensor]) -> None:
            for cell, value in zip(cells, values, strict=True):
                cell.value = value

        def body(_: tf.Tensor, given: list[tf.Tensor], values: list[tf.Tensor]) -> Any:
            hold(values)
            goes_on, after = turn(_packed(carry, given))
            return _own(goes_on), _flat(after), [cell.value for cell in cells]

        first = True, _flat(carry), [cell.value for cell in cells]
        _, last, values = tf.while_loop(lambda goes_on, *_: goes_on, body, first)
        hold(values)
        return _packed(carry, last)

    def hole(
        self, kind: str, operands: list[tf.Tensor], results: list[tf.TensorSpec], **settings: Any
    ) -> list[tf.Tensor]:
        # In hexadecimal, which no printer of StableHLO escapes.
        config = json.dumps(settings).encode().hex()
        return tf2xla().custom_call_v2(HOLE_PREFIX + kind, operands, results, backend_config=config)

    def _collective(
        self, kind: str, x: LaidOut, scales: dict[int, float], **settings: Any
    ) -> LaidOut:
        """`scales` say by how much the result's axes are longer than those of `x`."""
        given = _own(x)
        shape = [round(size * scales.get(axis, 1)) for axis, size in enumerate(given.shape)]
        result = tf.TensorSpec(shape, given.dtype)
        return LaidOutTensor([self.hole(kind, [given], [result], **settings)[0]])

    def _allreduce(self, x: LaidOut, axes: list[int], reduction: str) -> LaidOut:
        names = [self.shape[axis].name for axis in axes]
        return self._collective("all_reduce", x, {}, over=names, reduction=reduction)

    def _allconcat(self, x: LaidOut, mesh_axis: int, axis: int) -> LaidOut:
        name, size = self.shape[mesh_axis]
        return self._collective("all_gather", x, {axis: size}, over=name, axis=axis)

    def _reduce_scatter(self, x: LaidOut, mesh_axis: int, axis: int) -> LaidOut:
        name, size = self.shape[mesh_axis]
        return self._collective("reduce_scatter", x, {axis: 1 / size}, over=name, axis=axis)

    def _alltoall(self, x: LaidOut, mesh_axis: int, split: int, concat: int) -> LaidOut:
        name, size = self.shape[mesh_axis]
        scales = {} if split == concat else {split: 1 / size, concat: size}
        return self._collective("all_to_all", x, scales, over=name, split=split, concat=concat)

    def _receive(self, x: LaidOut, mesh_axis: int, sources: list[int | None]) -> LaidOut:
        pairs = [(source, own) for own, source in enumerate(sources) if source is not None]
        if len({source for source, _ in pairs}) == len(pairs):
            return self._collective("permute", x, {}, over=self.shape[mesh_axis].name, pairs=pairs)
        # A permute cannot send to several devices.
        parts = self._allconcat(self.slicewise(tf.expand_dims, x, 0), mesh_axis, 0)
        return self.slicewise(lambda parts: self._from_source(parts, mesh_axis, sources), parts)


def _flat(nest: Any) -> list[tf.Tensor]:
    return [_own(x) for x in tf.nest.flatten(nest) if x is not None]


def _packed(like: Any, tensors: Sequence[tf.Tensor]) -> Any:
    given = iter(tensors)
    return tf.nest.map_structure(lambda x: x and LaidOutTensor([next(given)]), like)

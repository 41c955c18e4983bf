"""Equal blocks as one loop, so that a deep stack is built and compiled as one block.

The graph stays flat. It holds the first block between a `Begin` and an `End`, and each tensor that
crosses that border passes through an operation that says how. The gradient of each such operation
is another, so `mtf.gradients` builds the backward loop as if the block ran once.

A pipeline is such a loop whose blocks lie on different devices. Its body sees one microbatch.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from meshformer.compat import mtf, rewire, tf
from meshformer.config.mesh import LAYERS_DIM, MICROBATCH_DIM
from meshformer.errors import MeshformerError
from meshformer.ops import sums
from meshformer.ops.base import Devices, Dims, LaidOut, Op, like
from meshformer.ops.blocks import Blocks
from meshformer.ops.graph import graph_state
from meshformer.ops.reshaping import unstack
from meshformer.ops.slicewise import give_gradient
from meshformer.ops.variables import variable_info


def blocks_of(variable: mtf.Variable) -> Blocks | None:
    """The blocks for which a variable stands, if it or its owner was made in a loop."""
    return variable_info(variable_info(variable).owner or variable).blocks


@dataclass(frozen=True)
class Stacked:
    """The lowering of a tensor that has a value for each block, on a first axis of its own."""

    value: LaidOut

    @property
    def slice_shape(self) -> list[int]:
        return self.value.slice_shape[1:]


@dataclass(frozen=True)
class Microbatches(Stacked):
    """The same, with a value for each microbatch."""


def microbatch_of(x: mtf.Tensor) -> mtf.Dimension | None:
    return next((dim for dim in x.shape.dims[:1] if dim.name == MICROBATCH_DIM), None)


def all_microbatches(on: Devices, x: LaidOut, tensor: mtf.Tensor) -> LaidOut:
    """Each stage sees every microbatch of a `tensor`, on a first axis."""
    if not (dim := microbatch_of(tensor)):
        return on.map(tf.expand_dims, x, 0)
    return x if (axis := on.axis(dim)) is None else on.impl.allconcat(x, axis, 0)


class Border(Op):
    """An operation at the edge of a loop."""

    def __init__(self, x: mtf.Tensor, blocks: Blocks, dims: Dims | None = None) -> None:
        name = type(self).__name__.strip("_").lower()
        super().__init__(name, [x], [like(x) if dims is None else (dims, x.dtype)])
        self.blocks = blocks

    def _opposite(self, kind: type["Border"], dy: mtf.Tensor) -> list[mtf.Tensor]:
        return [kind(dy, self.blocks, self.inputs[0].shape.dims).output]


class Begin(Border):
    """The tensor that each block gets from the one before it; if `reverse`, after it."""

    reverse = False

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return self._opposite(End, dy)


class End(Border):
    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        (dx,) = self._opposite(Begin, dy)
        dx.operation.reverse = True
        return [dx]


class _Shared(Border):
    """Before a loop: a tensor that all blocks read."""

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return self._opposite(Sum, dy)

    def compute(self, on: Devices, x: LaidOut) -> LaidOut:
        return x


class Sum(Border):
    """After a loop: the sum of a tensor over the blocks, which the loop itself takes."""

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return self._opposite(_Shared, dy)


class _Microbatch(Border):
    """Before a pipeline: the part of a tensor that goes with the microbatch at hand."""

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return self._opposite(SumByMicrobatch, dy)

    def compute(self, on: Devices, x: LaidOut) -> Microbatches:
        return Microbatches(all_microbatches(on, x, self.inputs[0]))


class SumByMicrobatch(Sum):
    """After a pipeline: that sum for each microbatch."""


class _Cut(Border):
    """Before a loop: each block's equal part of a tensor's first dimension."""

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return self._opposite(_Joined, dy)

    def compute(self, on: Devices, x: LaidOut) -> LaidOut:
        shape = [len(self.blocks), *on.impl.slice_shape(self.output.shape)]
        return Stacked(on.map(tf.reshape, x, shape))


class _Joined(Border):
    """After a loop: each block's value of a tensor, one after the other."""

    def compute(self, on: Devices, x: Stacked) -> LaidOut:
        shape, stages = on.impl.slice_shape(self.output.shape), self.blocks.stages
        if (axis := self.blocks.stage_axis(on)) is None:
            return on.map(tf.reshape, x.value, shape)

        def among_zeros(own: tf.Tensor, stage: tf.Tensor) -> tf.Tensor:
            is_own = tf.equal(tf.range(stages), stage)[:, None]
            own = tf.reshape(own, [self.blocks.held // self.blocks.depth, 1, -1])
            return tf.reshape(tf.where(is_own, own, tf.zeros_like(own)), shape)

        stage = on.impl.laid_out_pcoord(axis)
        return sums.selected(on, on.map_linear(among_zeros, x.value, stage), [axis])


def each_block(x: mtf.Tensor, blocks: Blocks) -> list[mtf.Tensor]:
    """After a loop: the values that a tensor had in it. No gradient passes through them."""
    return unstack(_Joined(x, blocks, [mtf.Dimension("blocks", len(blocks)), *x.shape]).output)


def loops_of(operations: Sequence[mtf.Operation]) -> list[list[mtf.Operation]]:
    """The operations from each `Begin` to its `End`."""
    borders = [index for index, op in enumerate(operations) if isinstance(op, Begin | End)]
    return [list(operations[i : j + 1]) for i, j in zip(borders[::2], borders[1::2], strict=True)]


def carried_inputs(graph: mtf.Graph, weights: Sequence[mtf.Tensor]) -> list[mtf.Tensor]:
    """The inputs of the loops that `weights` act on.

    A block passes a gradient to the one before it, even if nothing before the loop needs one.
    """
    reached, inputs = set(weights), []
    for op in graph.operations:
        if isinstance(op, Begin):
            first = op.inputs[0]
        if op.has_gradient and not reached.isdisjoint(op.inputs):
            reached.update(op.outputs)
            if isinstance(op, End):
                inputs.append(first)
    return inputs


def _differs_by_iteration(op: mtf.Operation) -> bool:
    # A model that runs its stack twice finds the variables of the first loop.
    is_stack = isinstance(op, mtf.Variable) and bool(blocks_of(op))
    return is_stack or isinstance(op, _Cut | _Microbatch)


class LayerLoop:
    """Builds one loop."""

    def __init__(self, blocks: Blocks, mesh: mtf.Mesh) -> None:
        self.blocks, self._mesh = blocks, mesh
        self._operations = mesh.graph.operations
        self._start = len(self._operations)
        self._microbatches: dict[mtf.Tensor, mtf.Tensor] = {}

    @contextlib.contextmanager
    def _before_loop(self) -> Iterator[None]:
        count = len(self._operations)
        yield
        made, self._operations[count:] = self._operations[count:], []
        self._operations[self._start : self._start] = made
        self._start += len(made)

    def part(self, x: mtf.Tensor) -> mtf.Tensor:
        """In the body: this block's part of the first dimension of a tensor from outside."""
        first, *rest = x.shape.dims
        with self._before_loop():
            part = mtf.Dimension(first.name, first.size // len(self.blocks))
            return _Cut(x, self.blocks, [part, *rest]).output

    def microbatch(self, x: mtf.Tensor) -> mtf.Tensor:
        """For the body: the rows of a tensor from outside that the block is working on."""
        if self.blocks.stages > 1 and microbatch_of(x) and x not in self._microbatches:
            with self._before_loop():
                self._microbatches[x] = _Microbatch(x, self.blocks, x.shape.dims[1:]).output
            if x in (counted := graph_state(x.graph).counted_segments):
                counted.append(self._microbatches[x])
        return self._microbatches.get(x, x)

    def constant(self, values: Sequence[int]) -> mtf.Tensor:
        """In the body: this block's uint32."""
        with self._before_loop():
            array = np.array(values, np.uint32)
            table = mtf.import_tf_tensor(self._mesh, array, [("blocks", len(array))])
            return _Cut(table, self.blocks, []).output

    def _check(self, op: mtf.Operation) -> None:
        is_tied = isinstance(op, mtf.Variable) and len(set(self.blocks.names(op.name))) == 1
        if is_tied:
            cause = "is a variable outside its own layer's scope"
        elif isinstance(op, mtf.RandomOperation):
            cause = "would draw the same random numbers in every layer"
        else:
            return
        if self.blocks.stages > 1:
            remedy = f"Remove the layout's rule for {LAYERS_DIM}."
        else:
            remedy = "Remove @mf.layers.repeatable from that layer, or set scan_layers=false."
        raise MeshformerError(f"{op.name} {cause}, so its layer cannot run in a loop. {remedy}")

    def _check_reuse(self, inside: list[mtf.Operation]) -> None:
        """A loop gets an earlier loop's weights iteration by iteration, so the two must match."""
        read = {x.operation for op in inside for x in op.inputs}
        for earlier in loops_of(self._operations[: self._start]):
            if not any(isinstance(op, mtf.Variable) and op in read for op in earlier):
                continue
            if earlier[0].blocks != self.blocks:
                raise MeshformerError(
                    "the model runs two different lists of layers that share weights, which loops "
                    f"cannot do. Set scan_layers=false, and remove any rule for {LAYERS_DIM}."
                )
            first, second = (microbatch_of(loop[0].inputs[0]) for loop in (earlier, inside))
            if first != second:
                counts = " and ".join(str(dim.size if dim else 1) for dim in (first, second))
                raise MeshformerError(
                    f"the model runs its pipeline twice, with {counts} microbatches. Give both "
                    "passes the same number of rows, or join their rows into one pass."
                )

    def run(self, body: Callable[[mtf.Tensor], mtf.Tensor], x: mtf.Tensor) -> mtf.Tensor:
        """`x = body(x)` for each block. Each variable that `body` makes is one for each block."""
        state = graph_state(self._mesh.graph)
        state.loop = self
        has_microbatches = self.blocks.stages > 1 and microbatch_of(x) is not None
        dims = x.shape.dims[1:] if has_microbatches else x.shape.dims
        end = End(body(Begin(x, self.blocks, dims).output), self.blocks, x.shape.dims)
        state.loop = None
        inside = self._operations[self._start :]
        self._check_reuse(inside)
        known = {y: y for op in inside for y in op.outputs}
        for op in inside[1:]:
            self._check(op)
            give_gradient(op)
            if isinstance(op, mtf.Variable):
                variable_info(op).blocks = self.blocks
            for y in op.inputs:
                if y not in known and not _differs_by_iteration(y.operation):
                    with self._before_loop():
                        known[y] = _Shared(y, self.blocks).output
            rewire(op, [known.get(y, y) for y in op.inputs])
        return end.output

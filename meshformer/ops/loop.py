"""Runs equal blocks of layers as one loop, so that a deep stack is compiled as a single block.

The graph stays a flat list of operations, and holds only the first block, between a `Begin` and an
`End`. Each tensor that enters or leaves the loop passes through a `Border` operation, which says
whether it is shared by the blocks, cut into their parts, or summed over them. The gradient of each
`Border` is another `Border`, so `mtf.gradients` builds the backward loop as if the block ran once.

A pipeline is such a loop with its blocks on different devices. Its body sees one microbatch.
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
    """Returns the blocks of the loop in which a variable, or a slot's weight, was made, or None."""
    return variable_info(variable_info(variable).owner or variable).blocks


@dataclass(frozen=True)
class Stacked:
    """The lowering of a tensor that has a value for each block, stacked on an extra first axis."""

    value: LaidOut

    @property
    def slice_shape(self) -> list[int]:
        return self.value.slice_shape[1:]


@dataclass(frozen=True)
class Microbatches(Stacked):
    """The lowering of a tensor that has a value for each microbatch, stacked on a first axis."""


def microbatch_of(x: mtf.Tensor) -> mtf.Dimension | None:
    """Returns the first dimension of `x` if it counts microbatches, and otherwise None."""
    return next((dim for dim in x.shape.dims[:1] if dim.name == MICROBATCH_DIM), None)


def all_microbatches(on: Devices, x: LaidOut, tensor: mtf.Tensor) -> LaidOut:
    """Gives each stage all microbatches of `x`, the lowering of `tensor`, on a first axis."""
    if not (dim := microbatch_of(tensor)):
        return on.map(tf.expand_dims, x, 0)
    return x if (axis := on.axis(dim)) is None else on.impl.allconcat(x, axis, 0)


class Border(Op):
    """The base class of the operations through which a tensor enters or leaves a loop."""

    def __init__(self, x: mtf.Tensor, blocks: Blocks, dims: Dims | None = None) -> None:
        name = type(self).__name__.strip("_").lower()
        super().__init__(name, [x], [like(x) if dims is None else (dims, x.dtype)])
        self.blocks = blocks

    def _opposite(self, kind: type["Border"], dy: mtf.Tensor) -> list[mtf.Tensor]:
        return [kind(dy, self.blocks, self.inputs[0].shape.dims).output]


class Begin(Border):
    """Begins a loop. Its output is the tensor that each block gets from the previous block.

    The backward pass's loop has `reverse` set, and runs the blocks from the last to the first.
    """

    reverse = False

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return self._opposite(End, dy)


class End(Border):
    """Ends a loop. Its input goes to the next block, and its output is the last block's result."""

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        (dx,) = self._opposite(Begin, dy)
        dx.operation.reverse = True
        return [dx]


class _Shared(Border):
    """Passes a tensor into a loop, where all blocks read the same value."""

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return self._opposite(Sum, dy)

    def compute(self, on: Devices, x: LaidOut) -> LaidOut:
        return x


class Sum(Border):
    """Passes a tensor out of a loop, summed over the blocks. The loop's lowering takes the sum."""

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return self._opposite(_Shared, dy)


class _Microbatch(Border):
    """Passes a tensor into a pipeline, where the body sees only the current microbatch's part."""

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return self._opposite(SumByMicrobatch, dy)

    def compute(self, on: Devices, x: LaidOut) -> Microbatches:
        return Microbatches(all_microbatches(on, x, self.inputs[0]))


class SumByMicrobatch(Sum):
    """Passes a tensor out of a pipeline, summed over the blocks separately for each microbatch."""


class _Cut(Border):
    """Passes a tensor into a loop, where each block sees an equal part of its first dimension."""

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return self._opposite(_Joined, dy)

    def compute(self, on: Devices, x: LaidOut) -> LaidOut:
        shape = [len(self.blocks), *on.impl.slice_shape(self.output.shape)]
        return Stacked(on.map(tf.reshape, x, shape))


class _Joined(Border):
    """Passes a tensor out of a loop, with the blocks' values concatenated in order."""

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
    """Returns the value that `x`, a tensor of a loop's body, had in each block.

    No gradient passes through the results.
    """
    return unstack(_Joined(x, blocks, [mtf.Dimension("blocks", len(blocks)), *x.shape]).output)


def loops_of(operations: Sequence[mtf.Operation]) -> list[list[mtf.Operation]]:
    """Returns the operations of each loop, from its `Begin` to its `End`."""
    borders = [index for index, op in enumerate(operations) if isinstance(op, Begin | End)]
    return [list(operations[i : j + 1]) for i, j in zip(borders[::2], borders[1::2], strict=True)]


def carried_inputs(graph: mtf.Graph, weights: Sequence[mtf.Tensor]) -> list[mtf.Tensor]:
    """Returns the input of each loop whose result depends on any of `weights`.

    Their gradients must be requested along with those of the weights. Each block passes a gradient
    to the previous one, even if nothing before the loop needs it.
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
    # If a model runs its stack twice, the second loop reads the first loop's variables.
    is_stack = isinstance(op, mtf.Variable) and bool(blocks_of(op))
    return is_stack or isinstance(op, _Cut | _Microbatch)


class LayerLoop:
    """Builds one loop over `blocks`. `run` builds the body, which may call the other methods."""

    def __init__(self, blocks: Blocks, mesh: mtf.Mesh) -> None:
        self.blocks, self._mesh = blocks, mesh
        self._operations = mesh.graph.operations
        self._start = len(self._operations)
        self._microbatches: dict[mtf.Tensor, mtf.Tensor] = {}

    @contextlib.contextmanager
    def _before_loop(self) -> Iterator[None]:
        """Moves the operations that are built in this context to just before the loop."""
        count = len(self._operations)
        yield
        made, self._operations[count:] = self._operations[count:], []
        self._operations[self._start : self._start] = made
        self._start += len(made)

    def part(self, x: mtf.Tensor) -> mtf.Tensor:
        """Returns the current block's part of the first dimension of `x`, a tensor from outside."""
        first, *rest = x.shape.dims
        with self._before_loop():
            part = mtf.Dimension(first.name, first.size // len(self.blocks))
            return _Cut(x, self.blocks, [part, *rest]).output

    def microbatch(self, x: mtf.Tensor) -> mtf.Tensor:
        """Returns the current microbatch of `x`, a tensor from outside, or `x` if it has none."""
        if self.blocks.stages > 1 and microbatch_of(x) and x not in self._microbatches:
            with self._before_loop():
                self._microbatches[x] = _Microbatch(x, self.blocks, x.shape.dims[1:]).output
            if x in (counted := graph_state(x.graph).counted_segments):
                counted.append(self._microbatches[x])
        return self._microbatches.get(x, x)

    def constant(self, values: Sequence[int]) -> mtf.Tensor:
        """Returns a uint32 scalar that is `values[i]` in block i."""
        with self._before_loop():
            array = np.array(values, np.uint32)
            table = mtf.import_tf_tensor(self._mesh, array, [("blocks", len(array))])
            return _Cut(table, self.blocks, []).output

    def _check(self, op: mtf.Operation) -> None:
        """Refuses an operation that would mean something else in a loop than in unrolled layers."""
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
        """Refuses to share weights with an earlier loop that has other blocks or microbatches.

        A loop reads an earlier loop's weights iteration by iteration, so the two must match.
        """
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
        """Builds the loop that runs `x = body(x)` for each block, and returns the last `x`.

        `body` is called once. Each variable that it creates stands for one variable in each block.
        """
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

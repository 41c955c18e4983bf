"""One device's traced program, read op by op: its work, and the buffers that it holds."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from meshformer.compat import mtf, tf, tf1
from meshformer.compiler.flops import elements, flops_of
from meshformer.compiler.lowering import lower
from meshformer.compiler.step_graph import StepGraph
from meshformer.config.errors import MeshformerError
from meshformer.config.mesh import join_pairs
from meshformer.planning.hardware import Work, total
from meshformer.program import Target

_GIVEN = {"Const", "Placeholder", "ReadVariableOp"}
_VIEWS = {"Reshape", "ExpandDims", "Squeeze", "Identity", "Bitcast", "StopGradient"}
# These are views too, where they cut the first axis only.
_CUTS = {"Slice", "StridedSlice", "Split", "SplitV", "Unpack"}
# These write over an input that nothing reads afterwards.
_IN_PLACE = {
    *("AddV2", "AddN", "Sub", "Mul", "RealDiv", "Neg", "Square", "Sqrt", "Rsqrt", "Exp", "Log"),
    *("Maximum", "Minimum", "Relu", "ReluGrad", "Tanh", "Sigmoid", "SelectV2"),
    "CollectiveReduceV2",
}


@dataclass
class Buffer:
    """Memory that is held from one op of the program to another, both included."""

    bytes: int
    first: int
    last: int
    maker: mtf.Operation | None


class OpTrace:
    """A step's TensorFlow ops in running order, each with the operation that was lowered to it."""

    def __init__(self, step: StepGraph) -> None:
        spans: list[tuple[mtf.Operation, int, int]] = []

        def noting(op: mtf.Operation) -> Callable[[mtf.Lowering], None]:
            def noted(lowering: mtf.Lowering) -> None:
                start = tf1.get_default_graph().version
                type(op).lower(op, lowering)
                spans.append((op, start, tf1.get_default_graph().version))

            return noted

        def build(features: dict[str, tf.Tensor], mesh: mtf.Mesh) -> dict[str, mtf.Tensor]:
            outputs = step.build(features, mesh)
            for op in mesh.graph.operations:
                op.lower = noting(op)
            return outputs

        try:
            traced = lower(dataclasses.replace(step, build=build), Target())
        except (ValueError, NotImplementedError) as error:
            # A user's operation may refuse a split only now.
            layout = join_pairs(step.mesh.layout.items())
            raise MeshformerError(
                f'the model cannot run with layout "{layout}": {error}'
            ) from error
        self.traffic = traced.traffic
        graph = traced.code.graph
        made = graph.get_operations()
        makers = {op: maker for maker, start, stop in spans for op in made[start:stop]}
        running = {x.op for x in graph.outputs}
        for op in reversed(made):
            if op in running:
                running.update(op.control_inputs, (x.op for x in op.inputs))
        self.ops = [(op, makers.get(op)) for op in made if op in running and op.type not in _GIVEN]

    def work(self) -> Iterator[tuple[mtf.Operation | None, Work]]:
        for maker, ops in itertools.groupby(self.ops, key=lambda pair: pair[1]):
            yield maker, total([_work(op) for op, _ in ops])

    def buffers(self) -> list[Buffer]:
        """Everything but the variables and the batch."""
        held: dict[str, Buffer] = {}
        made: list[tuple[tf.Operation, Buffer]] = []
        for time, (op, maker) in enumerate(self.ops):
            for x in op.inputs:
                if x.name in held:
                    held[x.name].last = time
            viewed = _viewed(op)
            for x in op.outputs:
                if viewed is None:
                    held[x.name] = Buffer(_bytes(x), time, time, maker)
                    made.append((op, held[x.name]))
                elif viewed.name in held:
                    held[x.name] = held[viewed.name]
        for op, new in made:
            if op.type in _IN_PLACE:
                for old in filter(None, (held.get(x.name) for x in op.inputs)):
                    if old.last == new.first and old.bytes == new.bytes:
                        old.last -= 1
                        break
        return [buffer for _, buffer in made]


def _bytes(x: tf.Tensor) -> int:
    """Handles, and the rare tensors whose shape is known only as they run, count as nothing."""
    return 0 if x.dtype in (tf.resource, tf.variant) else elements(x) * x.dtype.size


def _viewed(op: tf.Operation) -> tf.Tensor | None:
    """The input whose memory the outputs share."""
    if op.type in _VIEWS:
        return op.inputs[0]
    if op.type not in _CUTS:
        return None
    whole, part = op.inputs[op.type == "Split"], op.outputs[0]
    if not (whole.shape.is_fully_defined() and part.shape.is_fully_defined()):
        return None
    return whole if whole.shape[1:] in (part.shape[1:], part.shape) else None


def _work(op: tf.Operation) -> Work:
    if _viewed(op) is not None or op.type.startswith("Collective"):
        return Work(ops=1)
    read, written = (sum(map(_bytes, tensors)) for tensors in (op.inputs, op.outputs))
    if op.type in _CUTS or op.type == "GatherV2":
        read = written
    # An update reads and writes each of its variables.
    written += 2 * read * sum(x.dtype == tf.resource for x in op.inputs)
    is_kernel = op.type.startswith("__inference")
    return Work(flops_of(op), read + written, ops=not is_kernel, kernels=is_kernel)

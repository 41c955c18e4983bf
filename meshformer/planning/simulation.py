"""Steps through a traced program as its runtime would, for its work and the buffers that it holds.

TensorFlow writes out the result of every op. XLA fuses those that only cheap ops read, so they take
no memory and no time of their own.
"""

import collections
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from meshformer.compat import inner_graph, is_loop, tf, trip_count
from meshformer.compiler.flops import elements, flops_of
from meshformer.compiler.optimizers.gradients import Collect
from meshformer.planning.hardware import Work
from meshformer.planning.op_trace import (
    Maker,
    OpTrace,
    hole_of,
    inputs_of,
    is_nested,
    running,
)
from meshformer.program.attention import Block

_GIVEN = {"Const", "Placeholder", "ReadVariableOp", "NoOp"}
_VIEWS = {"Reshape", "ExpandDims", "Squeeze", "Identity", "Bitcast", "StopGradient"}
# These are views too, where they cut the first axis only.
_CUTS = {"Slice", "StridedSlice", "Split", "SplitV", "Unpack", "XlaDynamicSlice"}
# These write over an input that nothing reads afterwards.
_ELEMENTWISE = {
    *("AddV2", "AddN", "Sub", "Mul", "RealDiv", "Neg", "Square", "Sqrt", "Rsqrt", "Exp", "Log"),
    *("Maximum", "Minimum", "Relu", "ReluGrad", "Tanh", "Sigmoid", "SelectV2"),
}
# These change a part of their first input.
_UPDATES = {"XlaDynamicUpdateSlice", "TensorScatterAdd", "InplaceAdd", "TensorListSetItem"}
_FUSIBLE = _ELEMENTWISE | _CUTS | _VIEWS
_FUSIBLE |= {"Cast", "Transpose", "Fill", "ZerosLike", "BroadcastTo", "ConcatV2", "Pack", "Pad"}
_FUSING = _FUSIBLE | {"Sum", "Max", "L2Loss", "GatherV2", "XlaDynamicUpdateSlice"}
# A fused attention kernel takes this many times as long as products of the same FLOPs.
_ATTENTION_SLOWDOWN = 1.4


@dataclass(eq=False)
class Buffer:
    """Memory that is held from one moment of the program to another, both included."""

    bytes: int
    first: int
    last: int
    maker: Maker


class _Value(NamedTuple):
    """The buffers that a tensor lies in or, if fused, comes from, and the bytes that it reads."""

    buffers: tuple[Buffer, ...]
    read: int
    maker: Maker = None


def _bytes(x: tf.Tensor) -> int:
    """Handles, and the rare tensors whose shape is known only as they run, count as nothing."""
    if x.op.type == "TensorListReserve":
        shape, count = map(tf.get_static_value, x.op.inputs)
        return int(count * np.prod(shape)) * x.op.get_attr("element_dtype").size
    return 0 if x.dtype in (tf.resource, tf.variant) else elements(x) * x.dtype.size


def _is_kernel(op: tf.Operation) -> bool:
    return op.type.startswith("__inference")


def _is_view(op: tf.Operation, of_cuts: bool) -> bool:
    if op.type not in _CUTS or not of_cuts:
        return op.type in _VIEWS or op.type == "TensorListGetItem"
    whole, part = op.inputs[op.type == "Split"], op.outputs[0]
    is_known = whole.shape.is_fully_defined() and part.shape.is_fully_defined()
    return not is_known or whole.shape[1:] in (part.shape[1:], part.shape)


def _is_fused(x: tf.Tensor, live: set[tf.Operation], outputs: set[tf.Operation]) -> bool:
    """Whether XLA computes it within each op that reads it."""

    def fuses(reader: tf.Operation) -> bool:
        if reader.type in _VIEWS:
            return _is_fused(reader.outputs[0], live, outputs)
        if reader.type in _UPDATES and reader.inputs[0] is x:
            return False
        return reader.type in _FUSING or (_is_kernel(reader) and not flops_of(reader))

    readers = (op for op in x.consumers() if op in live)
    return x.op not in outputs and all(map(fuses, readers))


def _attention_flops(kind: str, block: Block) -> float:
    keys = min(block.memory_length, block.window or block.memory_length)
    seen = keys / 2 if block.causal and keys == block.memory_length else keys
    # Two products forward, and five backward.
    products = 2 if kind == "attention" else 5
    return 2 * products * block.rows * block.heads * block.length * seen * block.d_kv


class Simulation:
    """`moments` lists the operation of each time step. Variables and the batch have no buffers."""

    def __init__(self, program: OpTrace) -> None:
        self._makers, self._fuses = program.makers, program.target.mesh_impl == "xla"
        self._overlaps = program.target.overlaps
        self.moments: list[Maker] = []
        self.buffers: list[Buffer] = []
        self._works: dict[Maker, np.ndarray] = collections.defaultdict(
            lambda: np.zeros(len(Work()))
        )
        self._overwrites: list[tuple[Buffer, list[Buffer]]] = []
        given = [_Value((), _bytes(x)) for x in program.graph.inputs]
        for value in self._run(program.graph, given, 1, None):
            for buffer in value.buffers if self._fuses else ():
                # A variable's new value takes the memory of the old one.
                buffer.bytes = 0
        for new, inputs in self._overwrites:
            for old in [x for x in inputs if x.last == new.first and x.bytes == new.bytes][:1]:
                old.last -= 1

    @property
    def works(self) -> dict[Maker, Work]:
        return {maker: Work(*work) for maker, work in self._works.items()}

    def _touch(self, values: list[_Value], maker: Maker) -> int:
        self.moments.append(maker)
        for buffer in (buffer for value in values for buffer in value.buffers):
            buffer.last = len(self.moments) - 1
        return len(self.moments) - 1

    def _run(
        self, graph: tf.Graph, given: list[_Value], times: float, outer: Maker
    ) -> list[_Value]:
        values = {x.name: value for x, value in zip(graph.inputs, given, strict=True)}
        ops, outputs = running(graph), {x.op for x in graph.outputs}
        live, deferred = set(ops), list[_Value]()
        for op in ops:
            maker = self._makers.get(op, outer)
            inputs = [values.get(x.name) or _Value((), _bytes(x)) for x in inputs_of(op)]
            if op.type in _GIVEN:
                continue
            if is_nested(op):
                results = self._run(inner_graph(op), inputs, times * trip_count(op)[0], maker)
                if is_loop(op):
                    self._touch(inputs + results, maker)
                    results = inputs
            elif (
                self._fuses
                and op.type in _FUSIBLE - _VIEWS
                and all(_is_fused(x, live, outputs) for x in op.outputs)
            ):
                sources = tuple({buffer: 0 for value in inputs for buffer in value.buffers})
                read = sum(value.read for value in inputs)
                results = [
                    _Value(sources, _bytes(x) if op.type in _CUTS else read, maker)
                    for x in op.outputs
                ]
            else:
                results = self._step(op, inputs, times, maker)
                if self._overlaps and hole_of(op) and isinstance(maker, Collect):
                    deferred += inputs
                for x, value in zip(op.outputs, results, strict=True) if _is_kernel(op) else ():
                    if self._fuses and live.isdisjoint(x.consumers()):
                        value.buffers[0].bytes = 0
            values.update(zip((x.name for x in op.outputs), results, strict=True))
        if deferred:
            # The gradients' collectives are combined, and so wait for the last of them.
            self._touch(deferred, self.moments[-1])
        return [values.get(x.name) or _Value((), _bytes(x)) for x in graph.outputs]

    def _step(
        self, op: tf.Operation, inputs: list[_Value], times: float, maker: Maker
    ) -> list[_Value]:
        hole = hole_of(op)
        if op.type == "XlaOptimizationBarrier" or (hole and hole.block and not hole.is_fused):
            return inputs
        if _is_view(op, of_cuts=not self._fuses):
            self._works[maker] += Work(ops=times * (not self._fuses))
            whole = inputs[op.type == "Split"]
            return [whole if self._fuses else whole._replace(read=_bytes(x)) for x in op.outputs]
        now, written = self._touch(inputs, maker), sum(map(_bytes, op.outputs))
        read = sum(value.read for value in inputs)
        if op.type in _UPDATES:
            for buffer in inputs[0].buffers:
                buffer.maker = buffer.maker or next((x.maker for x in inputs[1:] if x.maker), None)
            self._works[maker] += np.multiply(Work(0, 2 * (read - inputs[0].read), 1), times)
            return inputs[:1]
        if op.type in _CUTS or op.type == "GatherV2":
            read = written
        # An update reads and writes each of its variables.
        written += 2 * read * sum(x.dtype == tf.resource for x in op.inputs)
        work = Work(flops_of(op), read + written, not _is_kernel(op), _is_kernel(op))
        if hole and hole.block:
            work = Work(_ATTENTION_SLOWDOWN * _attention_flops(hole.kind, hole.block), kernels=1)
        elif hole or op.type.startswith(("Collective", "TensorList")):
            work = Work(ops=1)
        self._works[maker] += np.multiply(work, times)

        made = [Buffer(_bytes(x), now, now, maker) for x in op.outputs]
        self.buffers += made
        is_reduce = op.type == "CollectiveReduceV2" or (hole and hole.kind == "all_reduce")
        if made and (op.type in _ELEMENTWISE or is_reduce or (self._fuses and _is_kernel(op))):
            self._overwrites.append((made[0], [b for value in inputs for b in value.buffers]))
        return [_Value((buffer,), buffer.bytes, maker) for buffer in made]

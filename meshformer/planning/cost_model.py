"""A rough cost of any layout, from the Mesh TensorFlow graph alone: thousands in a second.

It only decides which layouts are worth tracing. What each operation does is learnt from one
traced step, and scaled with the slices that it has under another layout.
"""

import collections
import math
from typing import NamedTuple

import numpy as np

from meshformer.compat import mtf
from meshformer.compiler.optimizers.gradients import Collect
from meshformer.compiler.optimizers.update import Update
from meshformer.compiler.schedule import hoisted
from meshformer.compiler.step_graph import StepGraph
from meshformer.config.mesh import MeshSpec
from meshformer.ops.attention_kernel import Pattern
from meshformer.planning.costs import dims_of, operations, parts
from meshformer.planning.hardware import Hardware, Work
from meshformer.planning.memory import OVERHEAD
from meshformer.planning.op_trace import OpTrace
from meshformer.program import Transfer


class Term(NamedTuple):
    """The dimensions that something grows with. `stored` things follow the storage layout too."""

    dims: tuple[mtf.Dimension, ...]
    stored: bool = False

    def elements(self, mesh: MeshSpec) -> float:
        axes = {mesh.layout.get(name) for name, _ in self.dims}
        if self.stored:
            axes |= {mesh.storage.get(name) for name, _ in self.dims}
        whole = math.prod(size for _, size in self.dims)
        return whole / math.prod(mesh.axes[axis] for axis in axes if axis)


def _term(x: mtf.Tensor) -> Term:
    return Term(tuple(x.shape.dims), isinstance(x.operation, Collect))


class OpCost(NamedTuple):
    """An operation's work: `inner` for each combination of its dimensions, and `passes` over its
    inputs and outputs."""

    inner: Work
    passes: float
    starts: Work


def measure_op_costs(step: StepGraph) -> dict[str, OpCost]:
    """By the name of the operation."""
    op_costs = {}
    for op, work in OpTrace(step).work():
        if op is not None:
            ends = sum(_term(x).elements(step.mesh) * x.dtype.size for x in op.inputs + op.outputs)
            # Only products have anything larger inside than what goes in and out.
            inside = max(0, work.moved - 2 * ends) if work.flops else 0
            volume = Term(tuple(dims_of(op))).elements(step.mesh)
            op_costs[op.name] = OpCost(
                Work(work.flops / volume, inside / volume),
                (work.moved - inside) / max(ends, 1),
                Work(ops=work.ops, kernels=work.kernels),
            )
    return op_costs


class CostModel:
    """A graph as sums over few terms. It holds for any mesh and layout."""

    def __init__(self, step: StepGraph, op_costs: dict[str, OpCost], microbatches: int) -> None:
        self._terms: dict[Term, int] = {}
        ops = hoisted(operations(step))
        works: dict[int, np.ndarray] = collections.defaultdict(lambda: np.zeros(len(Work())))
        # How often a step sums a term over some dimensions, gathers it, or passes it round.
        self._sums: collections.Counter[tuple[int, tuple[str, ...]]] = collections.Counter()
        self._gathers: collections.Counter[tuple[int, int]] = collections.Counter()
        self._rings: collections.Counter[tuple] = collections.Counter()
        weight_dims = {dim for weight in step.graph.trainable_variables for dim in weight.shape}

        for op in ops:
            times = 1 if isinstance(op, Update) else microbatches
            if cost := op_costs.get(op.name):
                works[self._index(Term(()))] += np.multiply(cost.starts, times)
                if cost.inner.flops:
                    works[self._index(Term(tuple(dims_of(op))))] += np.multiply(cost.inner, times)
                for x in op.inputs + op.outputs:
                    moved = times * cost.passes * x.dtype.size
                    works[self._index(_term(x))] += Work(moved=moved)
            self._note_traffic(op, times, weight_dims)
        self._held = self._lifetimes(step, ops)
        self._work = np.array([works[index] for index in range(len(self._terms))])

    def _index(self, term: Term) -> int:
        return self._terms.setdefault(term, len(self._terms))

    def _note_traffic(self, op: mtf.Operation, times: int, weight_dims: set) -> None:
        if isinstance(op, mtf.Variable) and op.trainable:
            dims = tuple(op.shape.dims)
            self._gathers[self._index(Term(dims)), self._index(Term(dims, True))] += times
        elif isinstance(pattern := getattr(op, "pattern", None), Pattern):
            keys = op.inputs[1]
            length = keys.shape[-2]
            # Keys and values go round twice, and their gradients once.
            ring = self._index(_term(keys)), keys.dtype.size, pattern.window or length.size
            self._rings[(*ring, length)] += 6 * times
        elif not isinstance(op, Update):
            read = {name for x in op.inputs for name in x.shape.dimension_names}
            for x in op.outputs:
                if dropped := tuple(sorted(read - set(x.shape.dimension_names))):
                    # The sum of a weight's gradient waits for the last microbatch.
                    waits = weight_dims.issuperset(x.shape.dims)
                    self._sums[self._index(_term(x)), dropped] += 1 if waits else times

    def _lifetimes(self, step: StepGraph, ops: list[mtf.Operation]) -> np.ndarray:
        """Bytes for each element of each term, at each moment."""
        ends = {x: time for time, op in enumerate(ops) for x in op.outputs + op.inputs}
        spans = [
            (Term(tuple(v.shape.dims), True), v.slice_dtype.size, 0, len(ops))
            for v in step.graph.all_variables
        ]
        for time, op in enumerate(ops):
            if step.mesh.storage or not isinstance(op, mtf.Variable):
                spans += [(_term(x), x.dtype.size, time, ends[x] + 1) for x in op.outputs]
        columns = [self._index(term) for term, *_ in spans]
        held = np.zeros((len(ops), len(self._terms)))
        for column, (_, size, start, stop) in zip(columns, spans, strict=True):
            held[start:stop, column] += size
        return held

    def estimate(self, mesh: MeshSpec, hardware: Hardware, half: bool) -> tuple[float, float]:
        """Seconds for a step, and bytes at its peak."""
        sizes = [term.elements(mesh) for term in self._terms]
        transfers: collections.Counter[Transfer] = collections.Counter()
        for (term, dims), count in self._sums.items():
            if axes := {mesh.layout[dim] for dim in dims if dim in mesh.layout}:
                transfers[Transfer("allreduce", tuple(sorted(axes)), int(4 * sizes[term]))] += count
        for (term, stored), count in self._gathers.items():
            if sizes[stored] < sizes[term]:
                over = tuple(sorted(set(mesh.storage.values())))
                transfers[Transfer("allconcat", over, int(4 * sizes[stored]))] += count
        starts = 0
        for (term, width, window, length), count in self._rings.items():
            if (blocks := parts(mesh, [length])) > 1:
                shifts = count * min(blocks - 1, math.ceil(window * blocks / length.size))
                over = (mesh.layout[length.name],)
                transfers[Transfer("shift", over, int(width * sizes[term]))] += shifts
                starts += shifts
        work = Work(*(sizes @ self._work + Work(ops=4 * starts, kernels=starts)))
        seconds = hardware.compute_seconds(work, half)
        seconds += sum(n * hardware.transfer_seconds(t, mesh) for t, n in transfers.items())
        return float(seconds), (1 + OVERHEAD) * float((self._held @ sizes).max())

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
from meshformer.compiler.pipeline import Schedule
from meshformer.compiler.schedule import users_of
from meshformer.compiler.step_graph import StepGraph
from meshformer.config.mesh import LAYERS_DIM, MICROBATCH_DIM, MeshSpec
from meshformer.ops.attention_kernel import Pattern
from meshformer.ops.loop import Begin, Border, Sum, blocks_of, loops_of
from meshformer.ops.variables import is_trained
from meshformer.planning.costs import block_counts, dims_of, hidden_seconds, operations
from meshformer.planning.hardware import Hardware, Work
from meshformer.planning.memory import OVERHEAD
from meshformer.planning.op_trace import OpTrace
from meshformer.planning.simulation import Simulation
from meshformer.program import Target, Transfer

# Microbatches and pipeline stages scale these parts of a step differently: what happens once, the
# blocks' weights, the passes outside the blocks (embedding and loss), and those through them.
_ONCE, _BLOCK_WEIGHTS, _OUTSIDE, _BLOCKS = range(4)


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


def measure_op_costs(step: StepGraph, target: Target) -> dict[str, OpCost]:
    """By the name of the operation, from a step without a pipeline."""
    op_costs: dict[str, OpCost] = {}
    counts = {op.name: n for op, n in block_counts(step).items()}
    for op, work in Simulation(OpTrace(step, target)).works.items():
        if op is not None:
            work = Work(*np.divide(work, counts.get(op.name, 1)))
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
    """The graph of a whole batch as sums over few terms, for any mesh, microbatches and stages."""

    def __init__(self, step: StepGraph, op_costs: dict[str, OpCost], target: Target) -> None:
        self._terms: dict[Term, int] = {}
        self._target, ops = target, operations(step)
        self._counts = block_counts(step)
        works: dict[tuple[int, int], np.ndarray] = collections.defaultdict(
            lambda: np.zeros(len(Work()))
        )
        # Counts of possible collectives: all-reduces, all-gathers of weights, and ring attention's.
        self._sums: collections.Counter[tuple] = collections.Counter()
        self._gathers: collections.Counter[tuple] = collections.Counter()
        self._rings: collections.Counter[tuple] = collections.Counter()
        self._carried = [
            (self._index(_term(op.output)), op.output.dtype.size)
            for op in ops
            if isinstance(op, Begin)
        ]
        self._width = min((size for _, size in self._carried), default=4)
        weight_dims = {dim for weight in step.graph.trainable_variables for dim in weight.shape}

        for op in ops:
            part, times = _BLOCKS if op in self._counts else _OUTSIDE, self._counts.get(op, 1)
            if isinstance(op, Update | Border):
                continue
            if cost := op_costs.get(op.name):
                works[part, self._index(Term(()))] += np.multiply(cost.starts, times)
                if cost.inner.flops:
                    inner = Term(tuple(dims_of(op)))
                    works[part, self._index(inner)] += np.multiply(cost.inner, times)
                for x in op.inputs + op.outputs:
                    moved = times * cost.passes * x.dtype.size
                    works[part, self._index(_term(x))] += Work(moved=moved)
            self._note_traffic(op, part, times, weight_dims)
        variables = [self._stored(variable) for variable in step.graph.all_variables]
        self._trained = [self._stored(x) for x in step.graph.trainable_variables if is_trained(x)]
        for part, term, size in variables + self._trained:
            # The update reads and writes them, and their gradients.
            works[part, term] += Work(moved=2 * size)
        self._held = self._lifetimes(ops, variables, bool(step.mesh.storage))
        self._work = np.zeros((4, len(self._terms), len(Work())))
        for place, work in works.items():
            self._work[place] = work
        has_rows = [
            any(name in ("batch", "inner_batch") for name, _ in x.dims) for x in self._terms
        ]
        self._has_rows, self._sizes = np.array(has_rows), dict[str, np.ndarray]()

    def _index(self, term: Term) -> int:
        return self._terms.setdefault(term, len(self._terms))

    def _stored(self, variable: mtf.Variable) -> tuple[int, int, int]:
        """Its part, its term, and the bytes for each element of that."""
        blocks, term = blocks_of(variable), self._index(Term(tuple(variable.shape.dims), True))
        size = variable.slice_dtype.size
        return (_BLOCK_WEIGHTS, term, size * len(blocks)) if blocks else (_ONCE, term, size)

    def _note_traffic(self, op: mtf.Operation, part: int, times: int, weight_dims: set) -> None:
        if isinstance(op, mtf.Variable) and op.trainable:
            dims = tuple(op.shape.dims)
            self._gathers[part, self._index(Term(dims)), self._index(Term(dims, True))] += times
        elif isinstance(pattern := getattr(op, "pattern", None), Pattern):
            keys = op.inputs[1]
            length = keys.shape[-2]
            # Keys and values go round twice, and their gradients once.
            ring = self._index(_term(keys)), keys.dtype.size, pattern.window or length.size
            self._rings[(part, *ring, length)] += 6 * times
        else:
            read = {name for x in op.inputs for name in x.shape.dimension_names}
            for x in op.outputs:
                if dropped := tuple(sorted(read - set(x.shape.dimension_names))):
                    is_gradient = weight_dims.issuperset(x.shape.dims)
                    self._sums[part, self._index(_term(x)), dropped, is_gradient] += times

    def _lifetimes(
        self, ops: list[mtf.Operation], variables: list[tuple[int, int, int]], gathers: bool
    ) -> np.ndarray:
        """Bytes for each element of each term of each part, at each moment."""
        times, users = {op: time for time, op in enumerate(ops)}, users_of(ops)
        loops = {op: (times[loop[0]], times[loop[-1]]) for loop in loops_of(ops) for op in loop}
        spans = [(*variable, 0, len(ops)) for variable in variables]
        for op in ops:
            if isinstance(op, mtf.Variable) and not gathers:
                continue
            for x in op.outputs:
                start, size = times[op], x.dtype.size
                readers = [y for y in users[x] if not isinstance(y, Sum)]
                later = [y for y in readers if loops.get(y) != loops.get(op)]
                stop = max(
                    [
                        start,
                        *(loops.get(y, (0, times[y]))[1] for y in later),
                        *(times[y] for y in readers),
                    ]
                )
                part = _OUTSIDE if "length" in x.shape.dimension_names else _ONCE
                if op in loops and later and op is not ops[loops[op][1]]:
                    part = _BLOCK_WEIGHTS if isinstance(op, Collect) else _BLOCKS
                    start, size = loops[op][0], size * self._counts[op]
                elif op in loops:
                    part = _ONCE
                spans.append((part, self._index(_term(x)), size, start, stop + 1))
        held = np.zeros((len(ops), 4, len(self._terms)))
        for part, term, size, start, stop in spans:
            held[start:stop, part, term] += size
        return held.reshape(len(ops), -1)

    def estimate(
        self, mesh: MeshSpec, hardware: Hardware, half: bool, microbatches: int, rounds: int
    ) -> tuple[float, float]:
        """Seconds for a step, and bytes at its peak."""
        if (key := str(mesh)) not in self._sizes:
            self._sizes[key] = np.array([term.elements(mesh) for term in self._terms])
        sizes = self._sizes[key] / np.where(self._has_rows, microbatches, 1)
        # For each part, how often it runs, and how many copies of its tensors are live.
        runs, held = np.array([1, 1, microbatches, microbatches], float), np.ones(4)
        transfers: collections.Counter[Transfer] = collections.Counter()
        if (stages := mesh.parts(LAYERS_DIM)) > 1:
            ticks = Schedule(stages, rounds, microbatches).ticks
            outside = microbatches / mesh.parts(MICROBATCH_DIM)
            runs = held = np.array([1, 1 / stages, outside, ticks / rounds / stages])
            for term, width in self._carried:
                over = (mesh.layout[LAYERS_DIM],)
                transfers[Transfer("shift", over, int(width * sizes[term]))] += ticks
        starts = self._add_traffic(transfers, mesh, sizes, runs)
        work = Work(*(np.einsum("p,t,ptw->w", runs, sizes, self._work) + starts))
        seconds = hardware.compute_seconds(work, half)
        timed = [(x, count * hardware.transfer_seconds(x, mesh)) for x, count in transfers.items()]
        seconds += (
            sum(n for _, n in timed) - hidden_seconds(timed, mesh, seconds) * self._target.overlaps
        )

        memory = (self._held @ np.outer(held, sizes).ravel()).max()
        if microbatches > 1 and stages == 1:
            memory += sum(size * sizes[term] for _, term, size in self._trained)
        return float(seconds), float(memory) * (1 + OVERHEAD[self._target.mesh_impl])

    def _add_traffic(
        self,
        transfers: collections.Counter[Transfer],
        mesh: MeshSpec,
        sizes: np.ndarray,
        runs: np.ndarray,
    ) -> Work:
        """Adds to `transfers`, and gives the kernel launches that ring attention adds."""
        stored_over = tuple(sorted(set(mesh.storage.values())))
        for (part, term, dims, is_gradient), count in self._sums.items():
            axes, size = {mesh.layout[dim] for dim in dims if dim in mesh.layout}, 4 * sizes[term]
            times = count * runs[part]
            if is_gradient:
                if scattered := tuple(sorted(axes.intersection(stored_over))):
                    transfers[Transfer("reduce_scatter", scattered, int(size))] += times
                    axes, size = (
                        axes - {*scattered},
                        size / math.prod(mesh.axes[axis] for axis in scattered),
                    )
                # The rest of its sum waits for the last microbatch.
                times = count * runs[_BLOCK_WEIGHTS if part == _BLOCKS else _ONCE]
            if axes:
                transfers[Transfer("allreduce", tuple(sorted(axes)), int(size))] += times
        for (part, term, stored), count in self._gathers.items():
            if sizes[stored] < sizes[term]:
                gather = Transfer("allconcat", stored_over, int(self._width * sizes[stored]))
                transfers[gather] += count * runs[part]
        starts = 0
        for (part, term, width, window, length), count in self._rings.items():
            if (blocks := mesh.parts(length.name)) > 1:
                shifts = (
                    count * runs[part] * min(blocks - 1, math.ceil(window * blocks / length.size))
                )
                over = (mesh.layout[length.name],)
                transfers[Transfer("shift", over, int(width * sizes[term]))] += shifts
                starts += shifts
        return Work(ops=4 * starts, kernels=starts)

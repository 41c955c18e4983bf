"""The one estimator of a step's memory and time, which both the search and the report use.

It takes the Mesh TensorFlow graph and the cost of each operation, and writes the step as sums over
a few terms. Evaluating those for any mesh, layout and microbatches needs no other graph.
"""

import collections

import numpy as np

from meshformer.compiler.optimizers.update import Update
from meshformer.planning.hardware import Work
from meshformer.planning.memory import KINDS, Lifetimes, Memory, description, variable_buffers
from meshformer.planning.op_costs import OpCost
from meshformer.planning.terms import Scope, Split, StepTerms, Term, dims_of
from meshformer.program import Target

# Gaps between buffers, and the compiled program, as a share of the buffers, by mesh_impl.
_OVERHEAD = {"simd": 0.12, "xla": 0.05}
# An operation runs once a step, once for each pass over a part of the batch, or for each block.
_ONCE, _EACH_PASS, _EACH_BLOCK = range(3)
# How many of the largest tensors a plan names.
_LARGEST = 4


class Estimator:
    """Estimates a step under any split. The `costs` may come from the lowering of another one."""

    def __init__(self, terms: StepTerms, costs: dict[str, OpCost], target: Target) -> None:
        self._overhead = _OVERHEAD[target.mesh_impl]
        variables, tensors = variable_buffers(terms), Lifetimes(terms, costs, target).buffers()
        self._variables, self._buffers = variables, variables + tensors

        works: list[tuple[int, Term, Work]] = []
        for op in terms.operations:
            if cost := costs.get(op.name):
                often = _ONCE if isinstance(op, Update) else _EACH_PASS
                often, times = _EACH_BLOCK if op in terms.loops else often, terms.blocks(op)
                works.append((often, Term(size=times), cost.starts))
                works.append((often, terms.term(dims_of(op), op), Work(times * cost.flops)))
                for x in op.inputs + op.outputs:
                    moved = times * cost.passes * x.dtype.size
                    works.append((often, terms.tensor(x, op), Work(moved=moved)))
        for buffer in tensors:
            if buffer.term.scope in (Scope.TAPE, Scope.STACK):
                # What a loop keeps of each block is copied into a stack, and out again.
                each = buffer.term._replace(scope=Scope.SINGLE)
                works.append((_EACH_BLOCK, each, Work(moved=4 * buffer.width)))
        for buffer in variables:
            often = _EACH_PASS if buffer.kind == "gradients" else _ONCE
            works.append((often, buffer.term, Work(moved=2 * buffer.width)))

        used = [term for _, term, _ in works] + [buffer.term for buffer in self._buffers]
        index = {term: number for number, term in enumerate(dict.fromkeys(used))}
        self._terms, self._work = list(index), np.zeros((3, len(index), len(Work())))
        for often, term, work in works:
            self._work[often, index[term]] += work
        # For each kind, the bytes that each element of each term takes at each operation.
        self._held = np.zeros((len(KINDS), len(terms.operations) + 1, len(index)))
        for x in self._buffers:
            self._held[KINDS.index(x.kind), x.first : x.last + 1, index[x.term]] += x.width

    def estimate(self, split: Split) -> tuple[Work, float]:
        """One device's work in a step, and the bytes that it holds at its peak."""
        sizes = np.array([term.elements(split) for term in self._terms])
        runs = np.array([1, split.passes, split.block_runs])
        peak = (self._held @ sizes).sum(0).max()
        return Work(*map(float, runs @ (sizes @ self._work))), float(peak) * (1 + self._overhead)

    def memory(self, split: Split) -> Memory:
        """What one device holds, by kind and by name."""
        held = self._held @ np.array([term.elements(split) for term in self._terms])
        peak = held.sum(0).argmax()
        named: collections.Counter[str] = collections.Counter()
        described: collections.Counter[tuple[str, str]] = collections.Counter()
        for x in self._buffers:
            if x.first <= peak <= x.last:
                size = round(x.width * x.term.elements(split))
                named[f"{x.kind} {x.origin}"] += size
                described[description(x, self._variables), x.kind] += size
        at_peak = dict(zip(KINDS, map(round, held[:, peak]), strict=True))
        most = dict(zip(KINDS, map(round, held.max(1)), strict=True))
        gaps = {"overhead": round(self._overhead * sum(at_peak.values()))}
        largest = dict(named.most_common(_LARGEST)), dict(described.most_common(_LARGEST))
        return Memory(most | gaps, at_peak | gaps, *largest)

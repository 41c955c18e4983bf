"""What one device holds during a step."""

import collections
import re
from dataclasses import dataclass

import numpy as np

from meshformer.compiler.optimizers.gradients import Collect
from meshformer.compiler.optimizers.update import Update
from meshformer.compiler.step_graph import StepGraph
from meshformer.planning.simulation import Buffer, Simulation
from meshformer.program import Role, VariableSpec

KINDS = ("weights", "optimizer", "gradients", "activations")
# Gaps between buffers, and the compiled program, as a share of the buffers, by mesh_impl.
OVERHEAD = {"simd": 0.12, "xla": 0.05}


@dataclass(frozen=True)
class Memory:
    """Bytes by kind. Gradients grow while activations shrink, so the `most` of each kind add up
    to more than is held `at_peak`. `largest` names what is held then."""

    most: dict[str, int]
    at_peak: dict[str, int]
    largest: dict[str, int]

    @property
    def peak(self) -> int:
        return sum(self.at_peak.values())


def family(name: str) -> str:
    """One name for the same tensor of every layer."""
    return re.sub(r"_\d+(?=/|$)", "", name).removeprefix("transformer/")


def _kind_of(spec: VariableSpec) -> str:
    if spec.role == Role.SCRATCH:
        return "gradients"
    return "optimizer" if spec.owner else "weights"


def _held(buffers: list[Buffer], length: int) -> np.ndarray:
    changes = np.zeros(length + 1)
    for buffer in buffers:
        changes[buffer.first] += buffer.bytes
        changes[buffer.last + 1] -= buffer.bytes
    return changes.cumsum()


def memory_of(step: StepGraph, program: Simulation, overhead: float) -> Memory:
    """Whatever ends its life in the update, the update's own scratch too, counts as gradients."""
    stored = dict.fromkeys(KINDS, 0)
    named: collections.Counter[str] = collections.Counter()
    for spec in step.variables.values():
        stored[_kind_of(spec)] += spec.slice_bytes
        named[f"{_kind_of(spec)} of {family(spec.owner or spec.name)}"] += spec.slice_bytes

    buffers: dict[str, list[Buffer]] = {kind: [] for kind in KINDS}
    for buffer in program.buffers:
        is_gradient = isinstance(program.moments[buffer.last], Update | Collect)
        buffers["gradients" if is_gradient else "activations"].append(buffer)
    held = {kind: stored[kind] + _held(buffers[kind], len(program.moments)) for kind in KINDS}
    peak = int(np.argmax(sum(held.values())))
    for kind in KINDS:
        for buffer in buffers[kind]:
            if buffer.maker and buffer.first <= peak <= buffer.last:
                named[f"{kind} from {family(buffer.maker.name)}"] += buffer.bytes
    at_peak = {kind: int(held[kind][peak]) for kind in KINDS}
    gaps = {"overhead": int(overhead * sum(at_peak.values()))}
    return Memory(
        {kind: int(held[kind].max()) for kind in KINDS} | gaps,
        at_peak | gaps,
        dict(named.most_common(4)),
    )

"""What one device holds during a step: its variables, and each tensor until its last use."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from meshformer.compat import mtf
from meshformer.compiler.optimizers.gradients import Collect
from meshformer.compiler.optimizers.update import Update
from meshformer.compiler.schedule import gathered_dtypes, users_of
from meshformer.ops.loop import Begin, End, Sum
from meshformer.ops.quantized import QuantizedWeight, bytes_per_value
from meshformer.ops.variables import is_trained, roles, variable_info
from meshformer.planning import words
from meshformer.planning.op_costs import OpCost
from meshformer.planning.terms import Scope, StepTerms, Term, expert_kernel
from meshformer.program import Role, Target

KINDS = ("weights", "optimizer", "gradients", "activations")


@dataclass(frozen=True)
class Memory:
    """The bytes that one device holds, by kind.

    Gradients grow while activations shrink, so the `most` of each kind add up to more than is held
    `at_peak`. `largest` has the largest tensors at the peak by their names in the graph, and
    `largest_in_words` has them by a description and a kind.
    """

    most: dict[str, int]
    at_peak: dict[str, int]
    largest: dict[str, int]
    largest_in_words: dict[tuple[str, str], int]

    @property
    def peak(self) -> int:
        return sum(self.at_peak.values())


@dataclass
class Buffer:
    """Memory that is held from the `first` operation to the `last`, both included."""

    term: Term
    # Bytes for each element of the term.
    width: float
    first: int
    last: int
    # Such as "of decoder/att/q" for a variable, or "from decoder/att/attention" for a tensor.
    origin: str
    kind: str = "activations"


def family(name: str) -> str:
    """One name for the same tensor of every layer."""
    return re.sub(r"_\d+(?=/|$)", "", name).removeprefix("transformer/")


def description(buffer: Buffer, variables: list[Buffer]) -> str:
    """What a buffer holds, in the words that the picture of a plan uses."""
    preposition, _, path = buffer.origin.partition(" ")
    if preposition == "of":
        return words.weight(path)
    if not buffer.term.dims:
        return words.SCRATCH
    # A gradient or a gathered copy is named after its operation, but has its weight's dimensions.
    alike = (x for x in variables if x.kind == "weights" and x.term.dims == buffer.term.dims)
    weights = dict.fromkeys(description(x, []) for x in alike)
    return " or ".join(weights) or words.activation(path, buffer.term.dims)


def variable_buffers(terms: StepTerms) -> list[Buffer]:
    """The weights, the optimizer's state, and the sums of the microbatches' gradients."""
    buffers, end = [], len(terms.operations)
    for variable, role in roles(terms.step.graph).items():
        owner, term = variable_info(variable).owner or variable, terms.variable(variable)
        origin, kind = f"of {family(owner.name)}", "weights" if owner is variable else "optimizer"
        # The sums follow from the split, whether or not this graph was built with them.
        if role != Role.SCRATCH:
            buffers.append(Buffer(term, bytes_per_value(variable), 0, end, origin, kind))
        if is_trained(variable):
            buffers.append(Buffer(term._replace(accumulated=True), 4, 0, end, origin, "gradients"))
    return buffers


class Lifetimes:
    """Finds the buffer of each tensor, and how long it is held."""

    def __init__(self, terms: StepTerms, costs: dict[str, OpCost], target: Target) -> None:
        self._terms, self._costs, self._target = terms, costs, target
        self._times = {op: time for time, op in enumerate(terms.operations)}
        self._users = users_of(terms.operations)
        self._gathered_dtypes = gathered_dtypes(terms.operations, ())

    def buffers(self) -> list[Buffer]:
        """The buffers of all that the operations make."""
        buffers: list[Buffer] = []
        homes: dict[mtf.Tensor, Buffer] = {}
        for op in self._terms.operations:
            buffers += self._temporaries(op)
            for index, x in enumerate(op.outputs):
                if own := self._own_buffer(x):
                    homes[x] = own
                    buffers.append(own)
                elif op.inputs:
                    # A barrier passes on each of its inputs, and a split parts of its only one.
                    viewed = op.inputs[index if len(op.inputs) == len(op.outputs) else 0]
                    if viewed in homes:
                        homes[x] = homes[viewed]
        for x, home in homes.items():
            later = self._later_readers(x)
            for reader in self._users[x]:
                # Another loop reads the tensor in every iteration.
                last = self._span(reader)[1] if reader in later else self._times[reader]
                home.last = max(home.last, last)
                if isinstance(reader, Collect | Update):
                    home.kind = "gradients"
        return buffers

    def _span(self, op: mtf.Operation) -> tuple[int, int]:
        """When the loop round an operation begins and ends. Outside a loop, when it runs."""
        first, *_, last = self._terms.loops.get(op, [op, op])
        return self._times[first], self._times[last]

    def _later_readers(self, x: mtf.Tensor) -> list[mtf.Operation]:
        """The readers that are not in the same loop as its maker. A `Sum` is taken by the loop."""
        loops, readers = self._terms.loops, (y for y in self._users[x] if not isinstance(y, Sum))
        return [y for y in readers if loops.get(y) is not loops.get(x.operation)]

    def _temporaries(self, op: mtf.Operation) -> Iterator[Buffer]:
        """What an operation holds besides its outputs."""
        terms, now, origin = self._terms, self._times[op], f"from {family(op.name)}"
        if (cost := self._costs.get(op.name)) and cost.scratch:
            kind = "gradients" if isinstance(op, Update) else "activations"
            yield Buffer(Term(), cost.scratch, now, now, origin, kind)
        if cost and cost.scratch_width:
            yield Buffer(terms.tensor(op.outputs[0], op), cost.scratch_width, now, now, origin)
        if cost and (width := cost.kernel_scratch_width):
            yield Buffer(terms.tensor(expert_kernel(op), op), width, now, now, origin)
        for x, term in terms.exchanged(op):
            # Results are summed in float32.
            yield Buffer(term, 4 if x.operation is op else x.dtype.size, now, now, origin)
        if isinstance(op, Begin):
            inbox = terms.tensor(op.output, op)._replace(scope=Scope.INBOX)
            yield Buffer(inbox, op.output.dtype.size, *self._span(op), origin)
        if isinstance(op, Collect) and self._target.overlaps:
            # XLA combines the gradients' reduce-scatters, so they wait for the last of them.
            whole = terms.tensor(op.inputs[0], op)._replace(gathered=True)
            last = self._span(op)[1] if op in terms.loops else len(terms.operations)
            yield Buffer(whole, 4, now + 1, last, origin, "gradients")

    def _own_buffer(self, x: mtf.Tensor) -> Buffer | None:
        """The buffer of a tensor, or None if it is a view of one of its operation's inputs."""
        terms, op, now = self._terms, x.operation, self._times[x.operation]
        term, cost = terms.tensor(x, op), self._costs.get(op.name)
        origin = f"from {family(op.name)}"
        width = cost.widths.get(x.name, x.dtype.size) if cost else x.dtype.size
        if isinstance(op, QuantizedWeight):
            # Its values are made anew for each use, whether or not it is gathered.
            return Buffer(term, self._gathered_dtypes.get(op, x.dtype).size, now, now, origin)
        if isinstance(op, mtf.Variable):
            # A loop gathers the next block's weights while it works on this one's.
            term = term._replace(gathered=True, size=term.size * (2 if op in terms.loops else 1))
            width = self._gathered_dtypes.get(op, x.dtype).size
            return Buffer(term, width, *self._span(op), origin)
        if terms.is_in_body(op) and (later := self._later_readers(x)):
            scope = Scope.TAPE if any(y in terms.loops for y in later) else Scope.STACK
            term = term._replace(size=term.size * terms.blocks(op), scope=scope)
            return Buffer(term, width, *self._span(op), origin)
        if isinstance(op, Collect | Begin | End) or (cost and not cost.is_view):
            # The result of an operation without products can take the place of its input.
            return Buffer(term, width, now if cost and cost.flops else now + 1, now, origin)
        return None

"""Lowers a loop whose blocks lie on different devices, as MaxText and Praxis run a pipeline.

Time is divided into ticks. In each tick, every stage runs one group of its blocks on one
microbatch, and passes the result to the next stage of a ring. A stage that has several groups runs
them in successive rounds. The backward pass takes the same ticks in reverse.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from meshformer.compat import mtf, tf
from meshformer.compiler.loops import Loop, Users, block_of, lower_all, reduced
from meshformer.compiler.meshes.base import BlockIndex
from meshformer.compiler.meshes.single_program import Addend, Ticks, own
from meshformer.ops import sums
from meshformer.ops.base import Devices, LaidOut, unreduced
from meshformer.ops.loop import (
    Microbatches,
    Stacked,
    SumByMicrobatch,
    all_microbatches,
    microbatch_of,
)


class Work(NamedTuple):
    """What a stage does in one tick. An idle stage also runs a group, and discards the result."""

    round: tf.Tensor
    microbatch: tf.Tensor
    is_active: tf.Tensor


@dataclass(frozen=True)
class Schedule:
    """Says which round and microbatch each stage works on in each tick."""

    stages: int
    rounds: int
    microbatches: int

    @property
    def period(self) -> int:
        """The ticks from one round to the next. A microbatch must first pass all the stages."""
        return max(self.microbatches, self.stages)

    @property
    def ticks(self) -> int:
        return (self.rounds - 1) * self.period + self.microbatches + self.stages - 1

    @property
    def idle(self) -> int:
        """The number of ticks in which a stage has nothing to do."""
        return self.ticks - self.rounds * self.microbatches

    def at(self, tick: tf.Tensor, stage: tf.Tensor) -> Work:
        round_, place = (tick - stage) // self.period, (tick - stage) % self.period
        is_active = (round_ >= 0) & (round_ < self.rounds) & (place < self.microbatches)
        round_ = tf.clip_by_value(round_, 0, self.rounds - 1)
        return Work(round_, tf.minimum(place, self.microbatches - 1), is_active)


class Tapes:
    """The activations that forward pipelines save in each tick for the backward pipelines.

    `inside` holds the operations of all of the graph's loops.
    """

    def __init__(self, inside: set[mtf.Operation]) -> None:
        self.inside = inside
        self.values: dict[mtf.Tensor, Stacked] = {}


def _over_stages(on: Devices, x: LaidOut, tensor: mtf.Tensor, axis: int) -> LaidOut:
    """Sums `x`, of shape [microbatches, ...], over the stages, and lays it out like `tensor`."""
    x, others = unreduced(x)
    if not (dim := microbatch_of(tensor)):
        return on.pending(sums.selected(on, on.map(tf.squeeze, x, 0), [axis]), others)
    x, left = on.scattered(x, [axis], [(split, 0) for split in on.axes([dim])])
    return on.pending(x, others + left)


Run: TypeAlias = tuple["Pipeline", mtf.Lowering]


class Pipeline(Loop):
    """A `Loop` whose blocks are spread over the stages of a pipeline.

    Activations are saved for each tick. A tensor that is read outside all loops, such as a weight's
    gradient, is summed over the microbatches first, and only that sum is all-reduced.
    """

    def __init__(self, operations: list[mtf.Operation], users: Users, tapes: Tapes) -> None:
        super().__init__(operations, users)
        self._tapes, blocks = tapes, self._begin.blocks
        self._taped = [x for x, readers in self._kept.items() if readers & tapes.inside]
        self._by_block = [x for x, readers in self._kept.items() if readers - tapes.inside]
        dim = microbatch_of(self._begin.inputs[0])
        self.schedule = Schedule(blocks.stages, blocks.held // blocks.depth, dim.size if dim else 1)

    def lower(self, lowering: mtf.Lowering, later: Sequence[Run] = ()) -> None:
        """Lowers the pipeline.

        In exact mode, `later` holds the same pipeline from the graph of each later microbatch, and
        they all run as one.
        """
        # Gradients must be summed starting with this microbatch. It goes last, since the backward
        # pass runs in reverse.
        runs = [*reversed(later), (self, lowering)]
        begin, tensors = self._begin, lowering.tensors
        schedule = replace(self.schedule, microbatches=len(runs)) if later else self.schedule
        impl, tapes, stages = lowering.mesh_impl(begin), self._tapes.values, schedule.stages
        on = Devices(impl)
        axis = begin.blocks.stage_axis(on)
        outer = {x: reduced(tensors[x]) for x in self._outer if x not in tapes}
        given = dict(outer)
        if later:
            outer |= {
                x: self._stacked_over_runs(on, runs, x)
                for x in outer
                if not isinstance(outer[x], Stacked)
            }
        stage, stride = own(impl.laid_out_pcoord(axis)), -1 if begin.reverse else 1

        def iteration(index: tf.Tensor, carry: list[LaidOut]) -> tuple[list, list, list[Addend]]:
            work, within = schedule.at(index // depth, stage), index % depth
            impl.block = block = BlockIndex(work.round * depth + within, work.is_active)
            for x in self._outer:
                value, entry = outer.get(x), (work.round * stages + stage) * depth + within
                if x in tapes:
                    value, entry = tapes[x], index
                elif isinstance(value, Microbatches):
                    entry = work.microbatch
                tensors[x] = block_of(impl, value, entry)
            tensors[begin.output], inbox = carry
            lower_all(self._body, lowering)
            taped, terms = (
                [tensors[x] for x in self._taped],
                self._terms(tensors, work, block, len(runs)),
            )
            return [tensors[self._end.inputs[0]], inbox], taped, terms

        def next_input(inbox: LaidOut, tick: tf.Tensor | int) -> list[LaidOut]:
            return [on.map(impl.take, inbox, schedule.at(tick, stage).microbatch), inbox]

        def pass_on(tick: tf.Tensor, carry: list[LaidOut]) -> list[LaidOut]:
            sources = [(place - stride) % stages for place in range(stages)]
            x, inbox = own(impl.receive(carry[0], axis, sources)), own(carry[1])
            sent = schedule.at(tick, (stage - stride) % stages)
            x = tf.where(sent.is_active, x, impl.take(inbox, sent.microbatch))
            return next_input(on.map(impl.put, inbox, sent.microbatch, x), tick + stride)

        # The inbox holds each microbatch's next input. When the loop ends, the first stage's inbox
        # holds the results.
        x = outer[begin.inputs[0]]
        inbox = x.value if later else all_microbatches(on, x, begin.inputs[0])
        first_tick = schedule.ticks - 1 if begin.reverse else 0
        first, depth = next_input(inbox, first_tick), begin.blocks.depth
        ticks = Ticks(depth, pass_on, schedule.idle)
        (_, inbox), taped, totals = impl.scan(
            schedule.ticks * depth, iteration, first, True, begin.reverse, ticks
        )
        is_first = tf.equal(stage, stages - 1 if begin.reverse else 0)
        results = on.map(lambda x: tf.where(is_first, x, tf.zeros([], x.dtype)), inbox)
        tensors.update(given)
        tapes.update(zip(self._taped, map(Stacked, taped), strict=True))
        if not later:
            return self._finish(on, tensors, results, totals)
        parts = (on.map(lambda x: tuple(tf.split(x, len(runs))), x) for x in (results, *totals))
        for (twin, its), (result, *own_totals) in zip(runs, zip(*parts, strict=True), strict=True):
            own_totals[: len(self._sums)] = (
                on.map(tf.squeeze, x, 0) for x in own_totals[: len(self._sums)]
            )
            twin._finish(on, its.tensors, result, own_totals)
        return None

    def _stacked_over_runs(self, on: Devices, runs: Sequence[Run], x: mtf.Tensor) -> Microbatches:
        """Stacks the values that a tensor from outside the loop has in each microbatch's graph."""
        place = self._outer.index(x)
        values = (lowering.tensors[twin._outer[place]] for twin, lowering in runs)
        return Microbatches(on.map(lambda *xs: tf.stack(xs), *values))

    def _finish(
        self, on: Devices, tensors: dict[mtf.Tensor, LaidOut], results: LaidOut, totals: list
    ) -> None:
        """Sets the tensors that are read after the loop, by combining the stages' results."""
        axis = self._begin.blocks.stage_axis(on)
        tensors[self._end.output] = _over_stages(on, results, self._end.output, axis)
        for op, total in zip(self._sums, totals, strict=False):
            if isinstance(op, SumByMicrobatch):
                tensors[op.output] = _over_stages(on, total, op.output, axis)
            elif on.target.exact:
                tensors[op.output] = sums.across(on, total, [axis])
            else:
                tensors[op.output] = on.pending(total, [axis])
        tensors.update(zip(self._by_block, map(Stacked, totals[len(self._sums) :]), strict=True))

    def _terms(
        self, tensors: dict[mtf.Tensor, LaidOut], work: Work, block: BlockIndex, graphs: int
    ) -> list[Addend]:
        """What an iteration adds to the loop's sums. Each of the `graphs` has separate sums."""
        held, terms = self._begin.blocks.held, []
        for op in self._sums:
            count = self.schedule.microbatches if isinstance(op, SumByMicrobatch) else graphs
            is_apart = isinstance(op, SumByMicrobatch) or graphs > 1
            terms.append(
                Addend(tensors[op.inputs[0]], work.microbatch if is_apart else None, count)
            )
        place = work.microbatch * held + block.position if graphs > 1 else block.position
        return terms + [Addend(tensors[x], place, graphs * held) for x in self._by_block]

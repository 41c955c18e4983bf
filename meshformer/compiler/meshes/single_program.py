"""What the SIMD and XLA meshes share: one trace for all devices, and loops in it."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from meshformer.compat import expect_trips, mtf, tf
from meshformer.compiler.meshes.base import Arrays, BlockIndex, LaidOutTensor, SlicedMesh
from meshformer.config.mesh import MeshSpec
from meshformer.ops.base import Devices, LaidOut, unreduced
from meshformer.program import Target

Stack: TypeAlias = tf.Tensor | tf.TensorArray


@dataclass(frozen=True)
class Addend:
    """A term that an iteration adds to a sum or, with an `index`, to one of `count` sums."""

    value: LaidOut
    index: tf.Tensor | None = None
    count: int = 1


def own(x: LaidOut) -> tf.Tensor:
    """The slice of `x` on the device that runs the program, after any deferred all-reduce."""
    return x.to_laid_out_tensor().tensor_list[0]


def flat(nest: Any) -> list[tf.Tensor]:
    """Flattens a nest of laid-out tensors into a list of this device's slices."""
    return [own(x) for x in tf.nest.flatten(nest) if x is not None]


def packed(like: Any, tensors: Sequence[tf.Tensor]) -> Any:
    """The inverse of `flat`: puts `tensors` into the structure of `like`."""
    given = iter(tensors)
    return tf.nest.map_structure(lambda x: x and LaidOutTensor([next(given)]), like)


class Ticks(NamedTuple):
    """Groups a loop's iterations into a pipeline's ticks, of `length` iterations each.

    After each tick, the loop runs `carry = between(tick, carry)`. `idle` is the number of ticks in
    which the iterations mark their block as inactive, and so add nothing to the sums.
    """

    length: int
    between: Callable[[tf.Tensor, Any], Any]
    idle: int


class SingleProgramMesh(SlicedMesh):
    """A mesh whose devices all run one program. Subclasses add collectives and variables."""

    def __init__(self, spec: MeshSpec, target: Target, device: tf.Tensor) -> None:
        super().__init__(spec, target)
        self._device = device
        # The names of those `arrays` that hold a loop's blocks, stacked on a first axis.
        self._stacked: list[str] = []
        sizes = self.shape.to_integer_list
        self._strides = [math.prod(sizes[axis + 1 :]) for axis in range(self.ndims)]
        self._coordinates = [
            device // stride % size for stride, size in zip(self._strides, sizes, strict=True)
        ]

    def slicewise(self, fn: Callable[..., Any], *inputs: Any) -> Any:
        arguments = mtf.convert_args_to_laid_out_tensors(inputs)
        result = fn(*(x.tensor_list[0] if isinstance(x, LaidOutTensor) else x for x in arguments))
        if isinstance(result, tuple):
            return tuple(LaidOutTensor([x]) for x in result)
        return LaidOutTensor([result])

    def laid_out_pnum(self) -> LaidOut:
        return LaidOutTensor([self._device])

    def laid_out_pcoord(self, mesh_axis: int) -> LaidOut:
        return LaidOutTensor([self._coordinates[mesh_axis]])

    def export_to_tf_tensor(self, x: mtf.Tensor, laid_out_x: LaidOut) -> tf.Tensor:
        """The whole tensor, on every device."""
        for axis, mesh_axis in enumerate(self.tensor_layout(x)):
            if mesh_axis is not None:
                laid_out_x = self.allconcat(laid_out_x, mesh_axis, axis)
        return laid_out_x.tensor_list[0]

    def _from_source(
        self, parts: tf.Tensor, mesh_axis: int, sources: list[int | None]
    ) -> tf.Tensor:
        """Picks the part of this device's source from the `parts` of all devices on an axis."""
        x = parts[tf.gather([source or 0 for source in sources], self._coordinates[mesh_axis])]
        return self._unless_sourceless(x, mesh_axis, sources)

    def _unless_sourceless(
        self, x: tf.Tensor, mesh_axis: int, sources: list[int | None]
    ) -> tf.Tensor:
        """Returns `x`, or zeros on a device whose source is None."""
        if None not in sources:
            return x
        has_none = tf.gather([source is None for source in sources], self._coordinates[mesh_axis])
        return tf.where(has_none, tf.zeros_like(x), x)

    def put(self, stack: Stack, index: tf.Tensor, x: tf.Tensor) -> Stack:
        """Returns the stack with its entry `index` replaced by `x`."""
        raise NotImplementedError

    def _stack(self, count: int, like: tf.Tensor) -> Stack:
        """Makes a stack into which a loop can `put` an entry without copying the others."""
        return tf.zeros([count, *like.shape], like.dtype)

    def _sums(self, count: int, like: tf.Tensor) -> tf.Tensor:
        return tf.zeros([count, *like.shape], like.dtype)

    def _added(
        self, sums: tf.Tensor, index: tf.Tensor, y: tf.Tensor, counts: tf.Tensor | None
    ) -> tf.Tensor:
        # An idle iteration may compute NaN, so multiplying its term by zero would not remove it.
        before = self.take(sums, index)
        return self.put(
            sums, index, before + y if counts is None else tf.where(counts, before + y, before)
        )

    def scan(
        self,
        count: int,
        iteration: Callable[[tf.Tensor, Any], tuple[Any, Any, Sequence[Addend]]],
        carry: Any,
        over_blocks: bool = False,
        reverse: bool = False,
        ticks: Ticks | None = None,
    ) -> tuple[Any, Any, list[LaidOut]]:
        """Runs `carry, x, terms = iteration(index, carry)` `count` times, and traces it once.

        Returns the last `carry`, every iteration's `x` as a stack for `take`, and the sums of the
        terms. `carry` and `x` may be nests of laid-out tensors. With `over_blocks`, a variable in
        the body refers to block `index`, unless the body sets `self.block` itself.
        """
        stacks = {name: self.arrays[name] for name in self._stacked if over_blocks}
        outer_block, nests = self.block, list[Any]()

        def traced(index: tf.Tensor, given: list[tf.Tensor], before: Arrays) -> Any:
            self.arrays.update(before)
            self.block = BlockIndex(index) if over_blocks else outer_block
            nests[:] = after, x, terms = iteration(index, packed(carry, given))
            # A deferred all-reduce runs once on the sum, instead of on every term.
            addends = flat([unreduced(y.value)[0] for y in terms])
            counts = [self.block.is_active] if self.block and ticks else []
            places = [tf.constant(0) if y.index is None else y.index for y in terms]
            changed = {n: self.arrays[n] for n in before if self.arrays[n] is not before[n]}
            return self._in_order((flat(after), flat(x), addends, counts, places, changed))

        # The body is traced first: the loop's state depends on what it returns and assigns to.
        first = flat(carry)
        with self._repeating(count):
            function = tf.function(traced, autograph=False).get_concrete_function(
                tf.constant(0), first, stacks
            )
        self.block, terms = outer_block, nests[2]

        def one_iteration(step: tf.Tensor, given: list, xs: list, sums: list, changed: dict) -> Any:
            index = count - 1 - step if reverse else step
            given, x, ys, counts, places, changed = function(index, given, stacks | changed)
            xs = [self.put(stack, index, part) for stack, part in zip(xs, x, strict=True)]
            add = functools.partial(self._added, counts=next(iter(counts), None))
            return given, xs, list(map(add, sums, places, ys)), changed

        def one_tick(tick: tf.Tensor, *state: Any) -> Any:
            assert ticks
            given, *rest = _for_loop(
                ticks.length, lambda i, *xs: one_iteration(tick * ticks.length + i, *xs), state
            )
            with self._repeating(count // ticks.length):
                tick = count // ticks.length - 1 - tick if reverse else tick
                return self._in_order((flat(ticks.between(tick, packed(carry, given))), *rest))

        _, xs, ys, *_, written = function.structured_outputs
        sums = [self._sums(term.count, y) for term, y in zip(terms, ys, strict=True)]
        start = first, [self._stack(count, x) for x in xs], sums, {n: stacks[n] for n in written}
        last, xs, sums, changed = (
            _for_loop(count // ticks.length, one_tick, start, ticks.idle)
            if ticks
            else _for_loop(count, one_iteration, start)
        )
        self.arrays.update(stacks | changed)
        return packed(carry, last), packed(nests[1], xs), list(map(self._total, terms, sums))

    @contextlib.contextmanager
    def _repeating(self, count: int) -> Iterator[None]:
        """Records each collective that is traced in this context `count` times in `traffic`."""
        before, self.traffic = self.traffic, []
        yield
        self.traffic = before + count * self.traffic

    def _total(self, term: Addend, sums: tf.Tensor) -> LaidOut:
        total = LaidOutTensor([tf.squeeze(sums, 0) if term.index is None else sums])
        return Devices(self).pending(total, unreduced(term.value)[1])


def _for_loop(count: int, body: Callable[..., Any], state: Sequence[Any], idle: int = 0) -> Any:
    """Runs `state = body(step, *state)` `count` times. FLOP counts leave out `idle` of them."""
    end, *state = tf.while_loop(
        lambda step, *_: step < count,
        lambda step, *state: (step + 1, *body(step, *state)),
        (tf.constant(0), *state),
        parallel_iterations=1,
    )
    expect_trips(end, count, idle)
    return state

"""Decodes several tokens in one program, by running one token's graph in a while loop."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from meshformer import ops
from meshformer.compat import mtf, tf
from meshformer.compiler.loops import lower_all, reduced
from meshformer.compiler.meshes.base import SlicedMesh
from meshformer.compiler.nesting import nest_loops
from meshformer.compiler.step_graph import partition_of
from meshformer.layers.cache import STEP_DIM, CacheEntries
from meshformer.models.base import Features
from meshformer.models.transformer import MtfTransformer
from meshformer.ops import guessing
from meshformer.ops.base import Devices, LaidOut, Op, like
from meshformer.ops.graph import graph_state
from meshformer.ops.loop import Begin, End, Stacked
from meshformer.ops.sampling import Sampler, choose_tokens
from meshformer.program.scalars import PREFIX


class _State(NamedTuple):
    """The state of each row, which the loop carries from one iteration to the next."""

    # The row's token ids, the position of its last token, and how many more it may generate.
    history: mtf.Tensor
    position: mtf.Tensor
    remaining: mtf.Tensor
    # The tokens generated in this call, their log-probabilities, and their number.
    tokens: mtf.Tensor
    log_probs: mtf.Tensor
    count: mtf.Tensor


class _Iteration(Op):
    """Marks the start of the loop's body. Its outputs are the state before an iteration."""

    def __init__(self, first: list[mtf.Tensor]) -> None:
        super().__init__("iteration", first, [like(x) for x in first])


class _Repeat(Op):
    """Marks the end of the loop's body. Its outputs are the state after the last iteration."""

    def __init__(self, after: _State, goes_on: mtf.Tensor) -> None:
        super().__init__("repeat", [*after, goes_on], [like(x) for x in after])


def _written(before: tf.Tensor, new: tf.Tensor, place: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Returns `before` with each row's first `count` values of `new` written at `place`."""
    offsets = tf.range(before.shape[-1]) - place[..., None]
    for offset, values in enumerate(tf.split(new, new.shape[-1], -1)):
        before = tf.where(tf.equal(offsets, offset) & (offset < count[..., None]), values, before)
    return before


def generate(
    model: MtfTransformer, features: Features, mesh: mtf.Mesh, entries: CacheEntries
) -> _State:
    """Builds a loop that decodes while at least `least_open` rows are unfinished.

    A row finishes when it generates one of its `ends`, or has used up its `remaining` tokens. For
    speculative decoding, which is always greedy, the width of the feature `guesses` is the number
    of tokens that one iteration may guess.
    """
    graph_state(mesh.graph).reuses_weights = True
    imported = functools.partial(model.import_feature, mesh)
    uniform, ends = imported(features["uniform"], "steps"), imported(features["ends"], "ends")
    least_open, *settings = (
        mtf.import_tf_tensor(mesh, features[PREFIX + name])
        for name in ("least_open", *Sampler._fields)
    )
    given = (
        imported(features["history"], "history"),
        *map(imported, (features["position"], features["remaining"])),
    )
    empty = (mtf.zeros(mesh, uniform.shape, dtype) for dtype in (tf.int32, tf.float32))
    state = _State(*_Iteration([*given, *empty, mtf.zeros_like(given[1])]).outputs)

    step = mtf.Dimension(
        STEP_DIM, 1 + (features["guesses"].shape[1] if "guesses" in features else 0)
    )
    ids, positions = guessing.propose(state.history, state.position, state.remaining, step)
    logits = model.decoding_step(ids, positions, features, entries)
    logits = mtf.reshape(logits, [*ids.shape, logits.shape[-1]])

    def own_number(uniform: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """Picks each row's random number for its next token."""
        index = tf.minimum(count, uniform.shape[-1] - 1)
        return tf.gather(uniform, index, batch_dims=count.shape.rank)

    def left(remaining: tf.Tensor, count: tf.Tensor, has_ended: tf.Tensor) -> tf.Tensor:
        """The number of tokens that each row may still generate after this iteration."""
        return tf.where(has_ended, 0, remaining - count)

    number = ops.local(own_number, [uniform, state.count], state.count.shape, tf.float64)
    size = model.problem.vocab_size["targets"]
    chosen, log_probs = choose_tokens(
        logits, state.history, number, Sampler(*settings), size, is_greedy=step.size > 1
    )
    count, has_ended = guessing.accept(ids, positions, chosen, ends)

    def written(before: mtf.Tensor, new: mtf.Tensor, place: mtf.Tensor) -> mtf.Tensor:
        return ops.local(_written, [before, new, place, count], *like(before))

    after = _State(
        written(state.history, chosen, state.position + 1),
        state.position + count,
        ops.local(left, [state.remaining, count, has_ended], *like(count)),
        written(state.tokens, chosen, state.count),
        written(state.log_probs, log_probs, state.count),
        state.count + count,
    )
    # The count is summed over the mesh, so that all devices leave the loop together.
    open_rows = mtf.reduce_sum(mtf.sign(after.remaining))
    return _State(*_Repeat(after, mtf.greater_equal(open_rows, least_open)).outputs)


class _While:
    """Replaces the decoding loop's operations in the graph, and lowers them as a while loop."""

    name, outputs = "generate", ()

    def __init__(self, operations: list[mtf.Operation]) -> None:
        self._iteration, *body, self._repeat = operations
        inside = set(operations)
        read = dict.fromkeys(x for op in operations for x in op.inputs)
        self._outer = [x for x in read if x.operation not in inside]
        changed = (getattr(op, "variables", [getattr(op, "variable", None)]) for op in body)
        self._changed = list({x.name: None for xs in changed for x in xs if x is not None})
        self._body = nest_loops(body)

    def lower(self, lowering: mtf.Lowering) -> None:
        tensors, impl = lowering.tensors, lowering.mesh_impl(self._iteration)
        on, ready = Devices(impl), [x for x in self._outer if not isinstance(tensors[x], Stacked)]
        # Without a barrier, XLA would move cheap-looking operations back into the loop.
        tensors.update(zip(ready, on.after([reduced(tensors[x]) for x in ready]), strict=True))

        def iteration(carry: list[LaidOut]) -> tuple[LaidOut, list[LaidOut]]:
            tensors.update(zip(self._iteration.outputs, carry, strict=True))
            lower_all(self._body, lowering)
            *after, goes_on = (tensors[x] for x in self._repeat.inputs)
            return goes_on, after

        last = impl.repeat_while(
            iteration, [tensors[x] for x in self._iteration.inputs], self._changed
        )
        tensors.update(zip(self._repeat.outputs, last, strict=True))


def nest_generation(operations: Sequence[mtf.Operation], impl: SlicedMesh) -> list[mtf.Operation]:
    """Nests all of a graph's loops, including the decoding loop if it has one.

    Operations whose result is the same for every token, such as a weight's cast, are moved in front
    of the decoding loop.
    """
    if not any(isinstance(op, _Repeat) for op in operations):
        return nest_loops(operations)

    def is_read_anew(op: mtf.Operation) -> bool:
        if not isinstance(op, mtf.Variable):
            return False
        # Weights that are sharded in storage might not fit if all were gathered at once.
        stored, computed = partition_of(op, impl.spec), impl.spec.partition(op.shape.dims)
        return not op.trainable or stored.axes != computed.axes

    end = next(index for index, op in enumerate(operations) if isinstance(op, _Repeat)) + 1
    before, loop, in_blocks = [], dict[mtf.Operation, None](), False
    for op in operations[:end]:
        in_blocks |= isinstance(op, Begin)
        varies = isinstance(op, _Iteration) or is_read_anew(op) or not op.outputs
        if varies or in_blocks or any(x.operation in loop for x in op.inputs):
            loop[op] = None
        else:
            before.append(op)
        in_blocks &= not isinstance(op, End)
    return [*before, _While(list(loop)), *operations[end:]]

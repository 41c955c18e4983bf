"""The gated delta rule of Gated DeltaNet, computed in chunks and in float32.

Each value head has a state S of [d_k, d_v]. Each token decays the state, corrects the value that it
holds for the token's key, and reads it with the query:

    S = exp(log_decay) S;  u = strength (v - k S);  S = S + k^T u;  y = q S

The corrections u of a chunk's tokens depend on each other through a triangular system. So one
matrix inverse gives them all from the state before the chunk (Yang et al., 2025). Only that state
is passed on in a loop, and the rest is matrix products over all chunks at once.

Inside this file a tensor is [chunks, rows x key heads, group, position in the chunk, width].
`group` counts the value heads of one key head, and has the size 1 for queries and keys.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, LaidOut, Op, like, to_float32
from meshformer.ops.fusion import fused

# The exponential of this is exactly zero in float32, so a token with this `log_decay` erases the
# whole state.
FORGET = -128.0
# Sums of multiples of 1 / 128 are exact in float32, for up to 1,024 values above `FORGET`.
_GRID = 128.0


@fused
def _in_chunks(x: tf.Tensor, size: int) -> tf.Tensor:
    """Rearranges [rows, length, heads, group, width] into float32 chunks of `size` positions.

    The last chunk is padded with zeros, which do not change the state.
    """
    rows, length, heads, group, width = x.shape
    x = tf.pad(to_float32(x), [[0, 0], [0, -length % size], [0, 0], [0, 0], [0, 0]])
    x = tf.transpose(tf.reshape(x, [rows, -1, size, heads, group * width]), [1, 0, 3, 2, 4])
    x = tf.reshape(x, [-1, rows * heads, size, group, width])
    return tf.transpose(x, [0, 1, 3, 2, 4])


@fused
def _in_rows(x: tf.Tensor, rows: int, length: int, dtype: tf.DType) -> tf.Tensor:
    """Undoes `_in_chunks`, and returns [rows, length, heads x group, width]."""
    chunks, *_, size, width = x.shape
    x = tf.transpose(tf.reshape(x, [chunks, rows, -1, size, width]), [1, 0, 3, 2, 4])
    return tf.cast(tf.reshape(x, [rows, chunks * size, -1, width])[:, :length], dtype)


def _distances(size: int) -> tf.Tensor:
    """Returns the [size, size] matrix whose entry (i, j) is i - j."""
    return tf.range(size)[:, None] - tf.range(size)


def _transposed(x: tf.Tensor) -> tf.Tensor:
    return tf.linalg.matrix_transpose(x)


def _row_sums(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(x, -1, keepdims=True)


def _group_sums(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(x, -3, keepdims=True)


class _Decays(NamedTuple):
    """The factors by which the state decays over ranges of tokens within a chunk."""

    # From each token to each later one, as [size, size].
    between: tf.Tensor
    # From the chunk's start to each token, and from each token to the chunk's end.
    entering: tf.Tensor
    leaving: tf.Tensor
    # Over the whole chunk.
    across: tf.Tensor


@fused
def _decays(log_decay: tf.Tensor) -> _Decays:
    """Computes the `_Decays` of each chunk from its tokens' `log_decay`.

    The log-decay of a range is the difference of two cumulative sums, and one large term before the
    range would cost that difference its precision. So each term is split into a coarse part, whose
    sums are exact, and a small remainder, and the two are summed separately.
    """
    log_decay = tf.maximum(log_decay, FORGET)
    rounded = tf.floor(log_decay * _GRID + 0.5) * (1 / _GRID)
    coarse, fine = tf.cumsum(rounded, -2), tf.cumsum(log_decay - rounded, -2)
    spans = (coarse - _transposed(coarse)) + (fine - _transposed(fine))
    between = tf.exp(tf.where(_distances(spans.shape[-1]) >= 0, spans, FORGET))
    entering = tf.exp(coarse + fine)
    leaving = tf.exp((coarse[..., -1:, :] - coarse) + (fine[..., -1:, :] - fine))
    return _Decays(between, entering, leaving, entering[..., -1:, :])


def _unit_inverse(a: tf.Tensor) -> tf.Tensor:
    """Inverts the identity plus the strictly lower triangle of `a`.

    `a` is [count, size, size], and the size is a power of two. The two diagonal blocks of every
    matrix are inverted in one recursive call, and their inverses give the block below the diagonal.
    """
    half = a.shape[-1] // 2
    if not half:
        return tf.ones_like(a)
    blocks = tf.concat([a[:, :half, :half], a[:, half:, half:]], 0)
    first, second = tf.split(_unit_inverse(blocks), 2)
    below = -(second @ a[:, half:, :half] @ first)
    return tf.concat([tf.pad(first, [[0, 0], [0, 0], [0, half]]), tf.concat([below, second], 2)], 1)


@fused
def _solver(overlaps: tf.Tensor, between: tf.Tensor, strength: tf.Tensor) -> tf.Tensor:
    """Returns the matrix that solves a chunk's triangular system. `overlaps` is k k^T.

    It turns the corrections that the tokens would each make alone, which `_errors` gives, into
    those that they make one after another.
    """
    a = strength * overlaps * between
    return tf.reshape(_unit_inverse(tf.reshape(a, [-1, *a.shape[-2:]])), a.shape)


@fused
def _errors(v: tf.Tensor, held: tf.Tensor, entering: tf.Tensor, strength: tf.Tensor) -> tf.Tensor:
    """Returns each token's correction if it were alone in its chunk.

    `held` is k S, with the state S from before the chunk.
    """
    return strength * (v - entering * held)


@fused
def _scaled_sum(x: tf.Tensor, factor: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    return x * factor + y


def _scan(
    step: Callable[..., tuple[tf.Tensor, ...]],
    state: tf.Tensor,
    inputs: list[tf.Tensor],
    like_result: tf.Tensor,
    reverse: bool = False,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Runs `state, result = step(state, *inputs)` for each chunk of the `inputs`.

    Returns the last state, the state that each chunk started from, and the stacked results.
    """
    if (count := like_result.shape[0]) == 1:
        last, result = step(state, *(x[0] for x in inputs))
        return last, state[None], result[None]

    def body(done: tf.Tensor, state: tf.Tensor, states: Any, results: Any) -> tuple[Any, ...]:
        index = count - 1 - done if reverse else done
        after, result = step(state, *(tf.gather(x, index) for x in inputs))
        return done + 1, after, states.write(index, state), results.write(index, result)

    shapes = state.shape, like_result.shape[1:]
    stacks = (tf.TensorArray(tf.float32, count, element_shape=shape) for shape in shapes)
    _, last, states, results = tf.while_loop(
        lambda done, *_: done < count,
        body,
        (0, state, *stacks),
        parallel_iterations=1,
        maximum_iterations=count,
    )
    return last, states.stack(), results.stack()


def _chunked(size: int, rank: int, *xs: tf.Tensor) -> list[tf.Tensor]:
    """Applies `_in_chunks` to slices that have `rank` batch axes.

    `xs` are q, k, v, log_decay and strength, and then any further tensors with the shape of v.
    """
    (*batch, length, heads), group = xs[0].shape[: rank + 2], xs[2].shape[-2]
    groups = [1, 1, *[group] * (len(xs) - 2)]
    return [
        _in_chunks(tf.reshape(x, [math.prod(batch), length, heads, count, -1]), size)
        for x, count in zip(xs, groups, strict=True)
    ]


def _shaped_as(x: tf.Tensor, given: tf.Tensor, rank: int, dtype: tf.DType) -> tf.Tensor:
    """Rearranges the chunks `x` into the shape of `given`, which has `rank` batch axes."""
    rows, length = math.prod(given.shape[:rank]), given.shape[rank]
    return tf.reshape(_in_rows(x, rows, length, dtype), given.shape)


def _by_head(x: tf.Tensor, rank: int) -> tf.Tensor:
    """Merges the batch axes and the heads of a tensor that the forward pass has saved."""
    return tf.reshape(x, [x.shape[0], math.prod(x.shape[1 : rank + 2]), *x.shape[rank + 2 :]])


def _forward(size: int, initial: tf.Tensor | None, *given: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Computes the outputs of `_DeltaRule` from slices of q, k, v, log_decay and strength."""
    *batch, _, heads, group, d_v = given[2].shape
    q, k, v, log_decay, strength = _chunked(size, len(batch), *given)
    decays, shape = _decays(log_decay), [k.shape[1], group, k.shape[-1], d_v]
    solver = _solver(tf.matmul(k, k, transpose_b=True), decays.between, strength)

    def step(state: tf.Tensor, *inputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
        k, v, solver, strength, entering, leaving, across = inputs
        written = solver @ _errors(v, k @ state, entering, strength)
        added = tf.matmul(k, leaving * written, transpose_a=True)
        return _scaled_sum(state, across, added), written

    first = tf.zeros(shape) if initial is None else tf.reshape(initial, shape)
    last, states, written = _scan(step, first, [k, v, solver, strength, *decays[1:]], v)
    weights = tf.matmul(q, k, transpose_b=True) * decays.between
    y = _scaled_sum(q @ states, decays.entering, weights @ written)
    kept = (
        tf.reshape(x, [x.shape[0], *batch, heads, *x.shape[2:]]) for x in (states, solver, written)
    )
    y = _shaped_as(y, given[2], len(batch), tf.float32)
    return y, tf.reshape(last, [*batch, heads, *shape[1:]]), *kept


@fused
def _pair_gradients(
    dweights: tf.Tensor,
    dsystem: tf.Tensor,
    scores: tf.Tensor,
    overlaps: tf.Tensor,
    between: tf.Tensor,
    strength: tf.Tensor,
) -> tuple[tf.Tensor, ...]:
    """Returns the parts of the gradients that come from pairs of tokens within a chunk.

    They are the gradients of q k^T, of k k^T, of the cumulative sum of log_decay and of the
    strength. `dsystem` is the negative of the gradient of the triangular system's matrix.
    """
    is_earlier = _distances(between.shape[-1]) > 0
    dscores, dsystem = dweights * between, tf.where(is_earlier, -dsystem * between, 0.0)
    doverlaps = dsystem * strength
    dspans = tf.where(is_earlier, dscores * scores, 0.0) + doverlaps * overlaps
    doverlaps = _group_sums(doverlaps)
    dsums = _row_sums(dspans) - tf.reduce_sum(dspans, -2)[..., None]
    dstrength = _row_sums(dsystem * overlaps)
    return _group_sums(dscores), doverlaps + _transposed(doverlaps), dsums, dstrength


@fused
def _token_gradients(
    inputs: tuple[tf.Tensor, ...],
    decays: tuple[tf.Tensor, ...],
    through_states: tuple[tf.Tensor, ...],
    within: tuple[tf.Tensor, ...],
) -> tuple[tf.Tensor, ...]:
    """Returns the gradients of q, k, v, log_decay and strength.

    It adds the parts that pass through the chunks' states to those from `within` each chunk.
    """
    (q, k, v, strength, derrors, states, dlater), (entering, leaving, across) = inputs, decays
    (by_query, by_error, by_write), (dq, dk, dsums, dstrength) = through_states, within
    dheld = entering * _row_sums(by_error * k)
    dsums += entering * _row_sums(by_query * q) - strength * dheld
    dlog_decay = (
        tf.cumsum(dsums, -2, reverse=True)
        + tf.cumsum(leaving * _row_sums(by_write * k), -2, exclusive=True)
        + across * tf.reduce_sum(states * dlater, [-2, -1], keepdims=True)
    )
    return (
        dq + _group_sums(entering * by_query),
        dk + _group_sums(leaving * by_write - entering * strength * by_error),
        strength * derrors,
        dlog_decay,
        dstrength + _row_sums(derrors * v) - dheld,
    )


def _backward(size: int, dy: tf.Tensor, *others: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Computes the gradients from slices of `dy`, the three saved tensors and the five inputs."""
    rank, given = dy.shape.rank - 4, others[3:]
    states, solver, written = (_by_head(x, rank) for x in others[:3])
    q, k, v, log_decay, strength, dy = _chunked(size, rank, *given, dy)
    decays = _decays(log_decay)
    scores, overlaps = (tf.matmul(x, k, transpose_b=True) for x in (q, k))

    def step(dlater: tf.Tensor, *inputs: tf.Tensor) -> tuple[tf.Tensor, ...]:
        k, dwritten, dread, solver, loss, leaving, across = inputs
        derrors = tf.matmul(solver, _scaled_sum(k @ dlater, leaving, dwritten), transpose_a=True)
        dstate = dread + tf.matmul(k, loss * derrors, transpose_a=True)
        return _scaled_sum(dlater, across, dstate), derrors

    dwritten = tf.matmul(scores * decays.between, dy, transpose_a=True)
    dread = tf.matmul(q, decays.entering * dy, transpose_a=True)
    inputs = [k, dwritten, dread, solver, -decays.entering * strength, *decays[2:]]
    _, dlater, derrors = _scan(step, tf.zeros(states.shape[1:]), inputs, v, reverse=True)

    dweights, dsystem = (tf.matmul(x, written, transpose_b=True) for x in (dy, derrors))
    dscores, doverlaps, *dgates = _pair_gradients(
        dweights, dsystem, scores, overlaps, decays.between, strength
    )
    pairs = (dy, states), (derrors, states), (written, dlater)
    grads = _token_gradients(
        (q, k, v, strength, derrors, states, dlater),
        tuple(decays[1:]),
        tuple(tf.matmul(x, y, transpose_b=True) for x, y in pairs),
        (dscores @ k, doverlaps @ k + tf.matmul(dscores, q, transpose_a=True), *dgates),
    )
    return tuple(_shaped_as(grad, x, rank, x.dtype) for grad, x in zip(grads, given, strict=True))


class _DeltaRule(Op):
    """Outputs the result, the last state, and three tensors that the backward pass needs.

    Those are each chunk's first state, its `_solver` matrix and its tokens' corrections.
    """

    why_whole = "The delta rule can be split only by heads and by batch. "
    is_untiled = True

    def __init__(self, size: int, initial: mtf.Tensor | None, *inputs: mtf.Tensor) -> None:
        (*batch, length, heads, group, d_v), d_k = inputs[2].shape.dims, inputs[0].shape[-1]
        self._size = size = min(size, 1 << (length.size - 1).bit_length())
        chunks = mtf.Dimension("delta_chunks", math.ceil(length.size / size))
        rows, columns = (mtf.Dimension(f"delta_chunk_{x}", size) for x in ("rows", "columns"))
        state, each = [*batch, heads, group, d_k, d_v], [chunks, *batch, heads, group, rows]
        shapes = inputs[2].shape.dims, state, [chunks, *state], [*each, columns], [*each, d_v]
        super().__init__(
            "delta_rule",
            [*inputs, initial],
            [(dims, tf.float32) for dims in shapes],
            whole=[length, group, d_k, d_v, chunks, rows, columns],
        )

    def backward(self, dy: mtf.Tensor, *_: None) -> list[mtf.Tensor]:
        return _DeltaRuleGradient(self._size, dy, self.outputs[2:], self.inputs).outputs

    def compute(self, on: Devices, *inputs: LaidOut) -> LaidOut:
        return on.map(_forward, self._size, inputs[-1], *inputs[:-1])


class _DeltaRuleGradient(Op):
    is_untiled = True

    def __init__(
        self, size: int, dy: mtf.Tensor, kept: list[mtf.Tensor], inputs: list[mtf.Tensor]
    ) -> None:
        super().__init__("delta_rule_gradient", [dy, *kept, *inputs], [like(x) for x in inputs])
        self._size = size

    def compute(self, on: Devices, *inputs: LaidOut) -> LaidOut:
        return on.map(_backward, self._size, *inputs)


def delta_rule(
    q: mtf.Tensor,
    k: mtf.Tensor,
    v: mtf.Tensor,
    log_decay: mtf.Tensor,
    strength: mtf.Tensor,
    chunk_size: int,
    initial: mtf.Tensor | None = None,
) -> list[mtf.Tensor]:
    """Runs the gated delta rule, and returns its float32 outputs and its last state.

    `q` and `k` are [batch..., length, heads, d_k]. `v` and the outputs are
    [batch..., length, heads, group, d_v]. `log_decay` and `strength` are
    [batch..., length, heads, group], and a token for which both are zero leaves the state
    unchanged. The state is [batch..., heads, group, d_k, d_v].

    `chunk_size` must be a power of two. With an `initial` state the operation has no gradient.
    """
    return _DeltaRule(chunk_size, initial, q, k, v, log_decay, strength).outputs[:2]

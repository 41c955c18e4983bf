"""The recurrence of an LSTM, in float32. Each device runs whole rows, with no communication."""

from meshformer.compat import mtf, tf
from meshformer.ops import sums
from meshformer.ops.base import Devices, LaidOut, Op, like, to_float32
from meshformer.ops.fusion import fused
from meshformer.program.exact import ON_GRID

# The gates are in Keras's order: input, forget, candidate, output.
GATES = mtf.Dimension("lstm_gates", 4)
# A state is the output h and the cell c.
STATE_PARTS = mtf.Dimension("lstm_parts", 2)

Pair = tuple[tf.Tensor, tf.Tensor]


def _by_time(x: tf.Tensor, length: int, width: int) -> tf.Tensor:
    """Rearranges [batch..., length, ...] into float32 [length, rows, width]."""
    return tf.transpose(tf.reshape(to_float32(x), [-1, length, width]), [1, 0, 2])


def _by_row(x: tf.Tensor, shape: list[int]) -> tf.Tensor:
    return tf.reshape(tf.transpose(x, [1, 0, 2]), shape)


def _arranged(
    z: tf.Tensor,
    kernel: tf.Tensor,
    real: tf.Tensor | None,
    segment: tf.Tensor | None,
    initial: tf.Tensor | None,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor, Pair]:
    """Returns `z`, `kernel`, two masks and the initial (h, c), arranged for a scan over time.

    The mask `active` is 0 where the state stays unchanged, and `keep` is 0 where it is reset.
    """
    *_, length, gates, units = z.shape
    z = _by_time(z, length, gates * units)
    active = keep = tf.ones([length, z.shape[1], 1])
    if real is not None:
        active = to_float32(_by_time(real, length, 1) > 0)
    if segment is not None:
        segment = tf.transpose(tf.reshape(segment, [-1, length, 1]), [1, 0, 2])
        keep = to_float32(tf.equal(segment, tf.concat([segment[:1], segment[:-1]], 0)))
    h = c = tf.zeros([z.shape[1], units])
    if initial is not None:
        h, c = tf.unstack(tf.reshape(initial, [-1, STATE_PARTS.size, units]), axis=1)
    return z, tf.reshape(kernel, [units, gates * units]), active, keep, (h, c)


def _gates(z: tf.Tensor) -> tuple[tf.Tensor, ...]:
    i, f, g, o = tf.split(z, GATES.size, -1)
    return tf.sigmoid(i), tf.sigmoid(f), tf.tanh(g), tf.sigmoid(o)


@fused
def _forward(given: tf.Tensor, *others: tf.Tensor) -> Pair:
    z, kernel, active, keep, initial = _arranged(given, *others)

    def step(state: Pair, inputs: tuple[tf.Tensor, ...]) -> Pair:
        z, active, keep = inputs
        h, c = (keep * part for part in state)
        i, f, g, o = _gates(z + h @ kernel)
        cell = f * c + i * g
        return tf.where(active > 0, o * tf.tanh(cell), h), tf.where(active > 0, cell, c)

    shape = [*given.shape[:-2], given.shape[-1]]
    h, c = (_by_row(x, shape) for x in tf.scan(step, (z, active, keep), initial))
    return tf.cast(h, given.dtype), tf.stack([h, c], -3)


@fused
def _backward(
    dy: tf.Tensor, states: tf.Tensor, given: tf.Tensor, *others: tf.Tensor
) -> tuple[tf.Tensor, ...]:
    """Returns the gradient of `given`, and the two float32 factors of the kernel's gradient."""
    z, kernel, active, keep, initial = _arranged(given, *others)
    length, units = dy.shape[-2:]
    # All states are known by now, so one matrix product gives the gates of all positions.
    h, c = (
        keep * tf.concat([first[None], _by_time(part, length, units)[:-1]], 0)
        for first, part in zip(initial, tf.unstack(states, axis=-3), strict=True)
    )
    h = tf.reshape(h, [-1, units])
    i, f, g, o = _gates(z + tf.reshape(h @ kernel, z.shape))
    squashed = tf.tanh(f * c + i * g)
    slopes = [g * i * (1 - i), c * f * (1 - f), i * (1 - g * g), squashed * o * (1 - o)]

    def step(later: tuple[tf.Tensor, ...], inputs: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
        dy, slopes, cell_to_h, f, active, keep = inputs
        dh, dc = later[0] + dy, later[1]
        dcell = dc + dh * cell_to_h
        dz = active * slopes * tf.concat([dcell, dcell, dcell, dh], -1)
        dh = tf.where(active > 0, tf.matmul(dz, kernel, transpose_b=True), dh)
        return keep * dh, keep * tf.where(active > 0, dcell * f, dc), dz

    inputs = _by_time(dy, length, units), tf.concat(slopes, -1), o * (1 - squashed**2), f
    last = tuple(tf.zeros_like(x) for x in (*initial, z[0]))
    dz = tf.scan(step, (*inputs, active, keep), last, reverse=True)[-1]
    return tf.cast(_by_row(dz, given.shape), given.dtype), h, tf.reshape(dz, [h.shape[0], -1])


@fused
def _kernel_gradient(h: tf.Tensor, dz: tf.Tensor) -> tf.Tensor:
    # A fused kernel does not inherit the name scope that `sums.total` opens.
    with tf.name_scope(ON_GRID):
        return tf.reshape(tf.matmul(h, dz, transpose_a=True), [h.shape[1], GATES.size, -1])


class _Recurrence(Op):
    why_whole = "Each position of an LSTM needs the whole state of the previous position. "

    def __init__(self, z: mtf.Tensor, kernel: mtf.Tensor, *others: mtf.Tensor | None) -> None:
        *batch, length, _, units = z.shape.dims
        super().__init__(
            "lstm_recurrence",
            [z, kernel, *others],
            [
                ([*batch, length, units], z.dtype),
                ([*batch, STATE_PARTS, length, units], tf.float32),
            ],
            whole=[length, STATE_PARTS, *kernel.shape.dims],
        )

    def backward(self, dy: mtf.Tensor, _: None) -> list[mtf.Tensor]:
        return _RecurrenceGradient(dy, self.outputs[1], *self.arguments).outputs

    def compute(self, on: Devices, *inputs: LaidOut) -> LaidOut:
        return on.map(_forward, *inputs)


class _RecurrenceGradient(Op):
    def __init__(
        self,
        dy: mtf.Tensor,
        states: mtf.Tensor,
        z: mtf.Tensor,
        kernel: mtf.Tensor,
        *others: mtf.Tensor | None,
    ) -> None:
        inputs = [dy, states, z, kernel, *others]
        super().__init__("lstm_recurrence_gradient", inputs, [like(z), like(kernel)])

    def compute(self, on: Devices, *inputs: LaidOut) -> LaidOut:
        (dz, *factors), over = on.map(_backward, *inputs), on.axes(self.output.shape.dims[:-3])
        dkernel = sums.total(on, _kernel_gradient, over, *(sums.Factor(x, [0]) for x in factors))
        return dz, dkernel


def recurrence(
    z: mtf.Tensor,
    kernel: mtf.Tensor,
    real: mtf.Tensor | None = None,
    segment: mtf.Tensor | None = None,
    initial: mtf.Tensor | None = None,
) -> list[mtf.Tensor]:
    """Runs an LSTM over the length, and returns its outputs and its states at every position.

    The outputs are [batch..., length, units], and the states (h, c) are
    [batch..., 2, length, units]. No gradient passes through the returned states.

    `z` [batch..., length, 4, units] is the inputs' contribution to the gates, and `kernel`
    [units, 4, units] is the recurrent weight. The state begins as `initial` or as zeros. It stays
    unchanged where `real` is 0, and is reset to zeros where `segment` changes.
    """
    return _Recurrence(z, kernel, real, segment, initial).outputs

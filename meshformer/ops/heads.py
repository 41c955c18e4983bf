"""Operations on [batch..., heads, length, d_kv]: rotary positions, and grouped heads."""

from meshformer.compat import mtf, tf
from meshformer.ops import sums
from meshformer.ops.base import Devices, LaidOut, Op, aligned, like, to_float32
from meshformer.ops.fusion import fused


@fused
def _rotate(x: tf.Tensor, cos: tf.Tensor, sin: tf.Tensor, direction: float) -> tf.Tensor:
    width = cos.shape[-1]
    part = to_float32(x if width == x.shape[-1] else x[..., :width])
    first, second = tf.split(part, 2, -1)
    turned = tf.cast(part * cos + tf.concat([second, first], -1) * (direction * sin), x.dtype)
    return turned if width == x.shape[-1] else tf.concat([turned, x[..., width:]], -1)


class _Rotate(Op):
    def __init__(self, x: mtf.Tensor, cos: mtf.Tensor, sin: mtf.Tensor, direction: float) -> None:
        super().__init__("rotate", [x, cos, sin], [like(x)], whole=[x.shape[-1]])
        self._direction = direction

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        _, cos, sin = self.inputs
        return [_Rotate(dy, cos, sin, -self._direction).output]

    def compute(self, on: Devices, x: LaidOut, *tables: LaidOut) -> LaidOut:
        target, dims, _ = (tensor.shape.dims for tensor in self.inputs)
        target = [*target[:-1], dims[-1]]
        cos, sin = (on.map(aligned, table, dims, target) for table in tables)
        return on.map(_rotate, x, cos, sin, self._direction)


def rotate(x: mtf.Tensor, cos: mtf.Tensor, sin: mtf.Tensor) -> mtf.Tensor:
    """Applies rotary position embeddings to `x`, with the tables of `layers.rotary`.

    If the tables are narrower than a head, only that many leading entries of each head are rotated.
    """
    return _Rotate(x, cos, sin, 1.0).output


class _Halves(Op):
    def __init__(self, x: mtf.Tensor, half: mtf.Dimension) -> None:
        outputs = [([*x.shape.dims[:-1], half], x.dtype)] * 2
        super().__init__("halves", [x], outputs, whole=[x.shape[-1], half])

    def backward(self, first: mtf.Tensor, second: mtf.Tensor) -> list[mtf.Tensor]:
        return [_JoinHalves(first, second, self.inputs[0]).output]

    def compute(self, on: Devices, x: LaidOut) -> LaidOut:
        return on.map(lambda x: tuple(tf.split(x, 2, -1)), x)


class _JoinHalves(Op):
    def __init__(self, first: mtf.Tensor, second: mtf.Tensor, x: mtf.Tensor) -> None:
        super().__init__("join_halves", [first, second], [like(x)])

    def compute(self, on: Devices, *parts: LaidOut) -> LaidOut:
        return on.map(lambda *parts: tf.concat(parts, -1), *parts)


def halves(x: mtf.Tensor, half: mtf.Dimension) -> list[mtf.Tensor]:
    """Splits each head into its first and second half, both with the last dimension `half`."""
    return _Halves(x, half).outputs


def _sources(on: Devices, heads: mtf.Dimension, memory_heads: mtf.Dimension) -> LaidOut:
    """Returns, for each query head of a device, the local index of its key and value head."""
    if on.axis(memory_heads) not in (None, on.axis(heads)):
        raise ValueError(
            "the layout may split memory_heads only over the mesh axis that splits heads."
        )
    group = heads.size // memory_heads.size
    return on.map(lambda i, first: i // group - first, on.indices(heads), on.offset(memory_heads))


def for_each_head(
    on: Devices, x: LaidOut, heads: mtf.Dimension, memory_heads: mtf.Dimension
) -> LaidOut:
    """Copies keys or values from `memory_heads` to each of a device's query `heads`."""
    sources = _sources(on, heads, memory_heads)
    return on.map(lambda x, sources: tf.gather(x, sources, axis=-3), x, sources)


def for_each_group(
    on: Devices, dy: LaidOut, heads: mtf.Dimension, memory_heads: mtf.Dimension
) -> LaidOut:
    """Sums `dy` over the query heads of each memory head. It is the gradient of `for_each_head`."""

    def add_up(dy: tf.Tensor, sources: tf.Tensor) -> tf.Tensor:
        *batch, count, length, d_kv = dy.shape
        groups = tf.one_hot(sources, on.size(memory_heads), axis=0, dtype=dy.dtype)
        total = tf.matmul(groups[None], tf.reshape(dy, [-1, count, length * d_kv]))
        return tf.reshape(total, [*batch, groups.shape[0], length, d_kv])

    # Exact mode uses one grid for all heads, so the grid does not depend on which devices hold a
    # group's heads.
    total = sums.total(
        on,
        add_up,
        on.axes([heads] if on.axis(memory_heads) is None else []),
        sums.Factor(on.map(to_float32, dy), [-3], on.axes([heads])),
        others=[_sources(on, heads, memory_heads)],
        terms=heads.size,
    )
    return on.map_linear(tf.cast, total, on.dtype(dy))


class _RepeatHeads(Op):
    def __init__(self, x: mtf.Tensor, heads: mtf.Dimension) -> None:
        *batch, _, length, d_kv = x.shape.dims
        super().__init__("repeat_heads", [x], [([*batch, heads, length, d_kv], x.dtype)])

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        return [_SumHeads(dy, self.inputs[0]).output]

    def compute(self, on: Devices, x: LaidOut) -> LaidOut:
        return for_each_head(on, x, self.output.shape[-3], self.inputs[0].shape[-3])


class _SumHeads(Op):
    def __init__(self, dy: mtf.Tensor, x: mtf.Tensor) -> None:
        super().__init__("sum_heads", [dy], [like(x)])

    def compute(self, on: Devices, dy: LaidOut) -> LaidOut:
        return for_each_group(on, dy, self.inputs[0].shape[-3], self.output.shape[-3])


def repeat_heads(x: mtf.Tensor, heads: mtf.Dimension) -> mtf.Tensor:
    """Repeats the keys or values of grouped-query attention, so each of `heads` has its own."""
    return x if x.shape[-3] == heads else _RepeatHeads(x, heads).output

"""Embedding look-up as a gather. Mesh TensorFlow's own multiplies by a one-hot matrix."""

from meshformer.compat import mtf, tf
from meshformer.ops import sums
from meshformer.ops.base import Devices, LaidOut, Op, like, to_float32, unreduced
from meshformer.ops.reshaping import as_held, cast


class _Lookup(Op):
    def __init__(self, table: mtf.Tensor, ids: mtf.Tensor) -> None:
        dims = ids.shape.dims + table.shape.dims[1:]
        super().__init__("lookup", [table, ids], [(dims, table.dtype)])

    def backward(self, dy: mtf.Tensor) -> list[mtf.Tensor]:
        table, ids = self.inputs
        return [_Scatter(dy, ids, table).output]

    def compute(self, on: Devices, table: LaidOut, ids: LaidOut) -> LaidOut:
        rows = self.inputs[0].shape[0]
        if on.axis(rows) is None:
            return on.map(tf.gather, table, ids)

        def own_rows(table: tf.Tensor, ids: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
            wanted = ids - offset
            held = tf.clip_by_value(wanted, 0, table.shape[0] - 1)
            mask = tf.cast(tf.equal(wanted, held), table.dtype)
            mask = tf.reshape(mask, [*ids.shape, *[1] * (table.shape.rank - 1)])
            return tf.gather(table, held) * mask

        own = on.map(own_rows, table, ids, on.offset(rows))
        return sums.selected(on, own, on.axes([rows]))


class _Scatter(Op):
    """The gradient of `_Lookup`, which adds each token's `dy` to its row of the table."""

    def __init__(self, dy: mtf.Tensor, ids: mtf.Tensor, table: mtf.Tensor) -> None:
        super().__init__("scatter", [dy, ids], [like(table)])

    def compute(self, on: Devices, dy: LaidOut, ids: LaidOut) -> LaidOut:
        rows = self.output.shape[0]
        count = on.size(rows)

        def own_ids(ids: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
            # Rows of other devices get negative ids, which `unsorted_segment_sum` drops.
            return tf.where(ids - offset < count, ids - offset, -1)

        # If the table's rows are split, a pending sum of `dy` may be over the same mesh axis. It
        # must then be completed before each device drops the other devices' rows.
        dy, over = unreduced(dy) if on.axis(rows) is None else (dy, [])
        if on.axis(rows) is not None:
            ids = on.map(own_ids, ids, on.offset(rows))
        tokens = self.inputs[1].shape.dims
        total = sums.total(
            on,
            lambda dy, ids: tf.math.unsorted_segment_sum(dy, ids, count),
            over + on.axes(tokens),
            sums.Factor(on.map(to_float32, dy), range(len(tokens))),
            others=[ids],
        )
        return on.map_linear(tf.cast, total, self.output.dtype)


def lookup(table: mtf.Tensor, ids: mtf.Tensor) -> mtf.Tensor:
    """Returns `table[ids]`, with the dimensions of `ids` followed by those of one row.

    Every id must be that of a row. As in JAX, this is not checked on the devices.
    """
    return cast(_Lookup(as_held(table), ids).output, table.dtype)

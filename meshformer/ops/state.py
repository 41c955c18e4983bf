"""Changes to state: a KV cache of [batch..., heads, length, d_kv], and recurrent state."""

import math

import numpy as np

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, Dims, LaidOut, Op, aligned, like, local
from meshformer.ops.graph import graph_state


class _StateOp(Op):
    """Changes its variable in place: a value read beforehand would force a copy."""

    def __init__(self, name: str, state: mtf.Tensor, inputs: list[mtf.Tensor], read: bool) -> None:
        super().__init__(name, inputs, [like(state)] * read)
        self.variable = state.operation


class _Fill(_StateOp):
    def compute(self, on: Devices, x: LaidOut) -> LaidOut:
        shape = on.impl.slice_shape(self.variable.shape)

        padding = [[0, size - own] for size, own in zip(shape, x.slice_shape, strict=True)]
        on.variable(self.variable).assign(on.map(lambda x: tf.pad(x, padding), x))
        return ()


def fill(state: mtf.Tensor, x: mtf.Tensor) -> None:
    """Sets a variable to `x`, padded with zeros along dimensions that are not split."""
    _Fill("fill", state, [x], read=False)


class _Write(_StateOp):
    def compute(self, on: Devices, x: LaidOut, position: LaidOut) -> LaidOut:
        length = self.variable.shape[-2]
        *leading, size, _ = on.impl.slice_shape(self.variable.shape)
        grid = np.moveaxis(np.indices(leading, np.int32), 0, -1)

        def locate(x: tf.Tensor, position: tf.Tensor, offset: int) -> tuple[tf.Tensor, tf.Tensor]:
            place = tf.broadcast_to(position[..., None] - offset, [*leading, 1])
            indices = tf.reshape(tf.concat([grid, place], -1), [math.prod(leading), -1])
            return indices, tf.reshape(x, [math.prod(leading), -1])

        stored = on.variable(self.variable)
        indices, rows = on.map(locate, x, position, on.offset(length))
        stored.scatter(indices, rows, None if on.axis(length) is None else size)
        return stored.laid_out_tensor if self.outputs else ()


def write(state: mtf.Tensor, x: mtf.Tensor, position: mtf.Tensor) -> mtf.Tensor:
    """Puts one position's `x` at each row's `position` [batch..., 1], and gives the whole cache."""
    return _Write("write", state, [x, position], read=True).output


def put(state: mtf.Tensor, x: mtf.Tensor, position: mtf.Tensor) -> None:
    """As `write`, for its effect alone."""
    _Write("put", state, [x, position], read=False)


def before(state: mtf.Tensor, position: mtf.Tensor) -> mtf.Tensor:
    """[batch..., heads, d_kv] from just before each row's `position`; zeros before the first."""
    *leading, _, width = state.shape.dims

    def read_before(state: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
        index = tf.maximum(position[..., 0] - 1, 0)
        found = tf.gather(state, index, axis=len(leading), batch_dims=len(leading) - 1)
        return tf.where(position[..., None] > 0, found, tf.zeros_like(found))

    return local(read_before, [state, position], [*leading, width], state.dtype)


class _Reorder(_StateOp):
    def compute(self, on: Devices, moves: LaidOut) -> LaidOut:
        def reorder(x: tf.Tensor, moves: tf.Tensor) -> tf.Tensor:
            rows = moves.shape.num_elements()
            sources = tf.range(rows) + tf.reshape(moves, [rows])
            # The caches of a loop's blocks are stacked on a first axis.
            blocks = x.shape[: x.shape.rank - self.variable.shape.ndims]
            by_row = tf.reshape(x, [*blocks, rows, -1])
            return tf.reshape(tf.gather(by_row, sources, axis=len(blocks)), x.shape)

        stored = on.variable(self.variable)
        stored.assign(on.map(reorder, stored.read(), moves))
        return ()


def reorder(state: mtf.Tensor, moves: mtf.Tensor) -> None:
    """Row i takes the state of row i + moves[i], which must lie on the same device."""
    _Reorder("reorder", state, [moves], read=False)


def carry_over(state: mtf.Tensor, new: mtf.Tensor, batch: Dims) -> None:
    """Sets the state of each real row. One that only fills the batch keeps what it had."""
    if (row_mask := graph_state(state.graph).row_mask) is not None:
        shape = mtf.Shape(list(batch))
        real = tf.repeat(row_mask, shape.size // row_mask.shape[0])
        real = mtf.import_tf_tensor(state.mesh, tf.reshape(real, shape.to_integer_list), shape)

        def real_rows(real: tf.Tensor, new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
            return tf.where(aligned(real, batch, state.shape.dims) > 0, new, old)

        new = local(real_rows, [real, new, state], *like(state))
    mtf.assign(state, new)

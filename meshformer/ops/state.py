"""Operations that read and write state: the entries of a decoding cache, and recurrent state.

An entry of the cache is a variable of [batch..., ..., length, ...], or a recurrent state, which has
no length. A step may have fewer rows than the cache. Its `slot` [batch...] then maps each of its
rows to a row of the cache on the same device, as an index into that device's part of the last batch
dimension. A slot or a position of -1 marks an unused row or token.
"""

import numpy as np

from meshformer.compat import mtf, tf
from meshformer.ops import sums
from meshformer.ops.base import Devices, Dims, LaidOut, Op, aligned, like, local
from meshformer.ops.graph import graph_state


class _StateOp(Op):
    """The base of the operations that use a state variable in place.

    The variable is not an input, because reading its value beforehand would force a copy.
    """

    def __init__(
        self, state: mtf.Tensor, inputs: list[mtf.Tensor | None], dims: Dims | None = None
    ) -> None:
        outputs = [] if dims is None else [(dims, state.dtype)]
        super().__init__(type(self).__name__.strip("_").lower(), inputs, outputs)
        self.variable = state.operation


def _indices(
    shape: list[int], slot: tf.Tensor | None, position: tf.Tensor | None = None
) -> tf.Tensor:
    """Returns the index into a cache entry of each element of a step, as [*shape, len(shape)].

    `shape` ends with the step's dimension if there is a `position`, and otherwise with the last
    batch dimension.
    """
    columns = list(np.indices(shape, np.int32))
    if slot is not None:
        ones = [1] * (len(shape) - slot.shape.rank)
        columns[slot.shape.rank - 1] = tf.reshape(slot, [*slot.shape, *ones])
    if position is not None:
        ones = [1] * (len(shape) - position.shape.rank)
        columns[-1] = tf.reshape(position, [*position.shape[:-1], *ones, shape[-1]])
    return tf.stack([tf.broadcast_to(x, shape) for x in columns], -1)


def _scatter(stored: LaidOut, on: Devices, indices: LaidOut, x: LaidOut, limit: int) -> None:
    def flat(indices: tf.Tensor, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        rank = indices.shape[-1]
        return tf.reshape(indices, [-1, rank]), tf.reshape(x, [-1, *x.shape[rank:]])

    stored.scatter(*on.map(flat, indices, x), limit)


class _Fill(_StateOp):
    def compute(self, on: Devices, x: LaidOut, slot: LaidOut | None) -> LaidOut:
        stored, shape = on.variable(self.variable), on.impl.slice_shape(self.variable.shape)
        rank = 0 if slot is None else self.inputs[1].shape.ndims
        sizes = on.impl.slice_shape(self.inputs[0].shape)
        missing = [0] * rank + [a - b for a, b in zip(shape[rank:], sizes[rank:], strict=True)]
        x = on.map(lambda x: tf.pad(x, [[0, count] for count in missing]), x)
        if slot is None:
            stored.assign(x)
        else:
            rows = on.map(lambda slot: _indices(sizes[:rank], slot), slot)
            _scatter(stored, on, rows, x, shape[rank - 1])
        return ()


def fill(state: mtf.Tensor, x: mtf.Tensor, slot: mtf.Tensor | None) -> None:
    """Overwrites whole rows of `state` with `x`.

    `x` may be shorter along dimensions that are not split, and is padded with zeros there.
    """
    _Fill(state, [x, slot])


class _AtPositions(_StateOp):
    """The base of the operations whose first inputs are `position` [batch..., step] and `slot`."""

    def locate(
        self, on: Devices, position: LaidOut, slot: LaidOut | None, shape: mtf.Shape
    ) -> tuple[LaidOut, mtf.Dimension]:
        """Returns where a step of `shape` lies in each device's slice, and the entry's length."""
        axis = shape.dims.index(self.inputs[0].shape[-1])
        length, sizes = self.variable.shape[axis], on.impl.slice_shape(shape)[: axis + 1]

        def indices(position: tf.Tensor, slot: tf.Tensor | None, offset: int) -> tf.Tensor:
            return _indices(sizes, slot, position - offset)

        return on.map(indices, position, slot, on.offset(length)), length


class _Write(_AtPositions):
    def compute(self, on: Devices, position: LaidOut, slot: LaidOut | None, x: LaidOut) -> LaidOut:
        indices, length = self.locate(on, position, slot, self.inputs[-1].shape)
        _scatter(on.variable(self.variable), on, indices, x, on.size(length))
        return ()


def write(state: mtf.Tensor, x: mtf.Tensor, position: mtf.Tensor, slot: mtf.Tensor | None) -> None:
    """Stores `x` in `state` at each `position`. `x` has the step's dimension for the length."""
    _Write(state, [position, slot, x])


class _Read(_AtPositions):
    def compute(self, on: Devices, position: LaidOut, slot: LaidOut | None) -> LaidOut:
        indices, length = self.locate(on, position, slot, self.output.shape)

        def read(state: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
            rank = indices.shape[-1]
            held = tf.clip_by_value(indices, 0, np.array(state.shape[:rank], np.int32) - 1)
            found, is_held = tf.gather_nd(state, held), tf.reduce_all(held == indices, -1)
            is_held = tf.reshape(is_held, [*is_held.shape, *[1] * (state.shape.rank - rank)])
            return tf.where(is_held, found, tf.zeros_like(found))

        own = on.map(read, on.variable(self.variable).read(), indices)
        return sums.selected(on, own, on.axes([length]))


def read(state: mtf.Tensor, axis: int, position: mtf.Tensor, slot: mtf.Tensor | None) -> mtf.Tensor:
    """Returns what `state` holds at each `position` along `axis`, or zeros for a negative one."""
    (*batch, step), dims = position.shape.dims, state.shape.dims
    dims = [*batch, *dims[len(batch) : axis], step, *dims[axis + 1 :]]
    return _Read(state, [position, slot], dims).output


class Rows(_StateOp):
    """Outputs the whole rows of a cache entry that a step uses. A kernel may read them in place."""

    def __init__(self, state: mtf.Tensor, position: mtf.Tensor, slot: mtf.Tensor | None) -> None:
        batch = position.shape.dims[:-1]
        # The position is an input so that a loop over positions reads the rows again each time.
        super().__init__(state, [position, slot], [*batch, *state.shape.dims[len(batch) :]])
        self.slot = slot

    def compute(self, on: Devices, _: LaidOut, slot: LaidOut | None) -> LaidOut:
        def rows(state: tf.Tensor, slot: tf.Tensor) -> tf.Tensor:
            axis = slot.shape.rank - 1
            return tf.gather(state, tf.maximum(slot, 0), axis=axis, batch_dims=axis)

        state = on.variable(self.variable).read()
        return state if slot is None else on.map(rows, state, slot)


def recall(state: mtf.Tensor, position: mtf.Tensor, slot: mtf.Tensor | None) -> mtf.Tensor:
    """Returns the rows of a recurrent state that a step uses, with zeros for rows at position 0."""

    def unless_new(rows: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
        ones = [1] * (rows.shape.rank - position.shape.rank + 1)
        first = tf.reshape(position[..., 0], [*position.shape[:-1], *ones])
        return tf.where(tf.equal(first, 0), tf.zeros_like(rows), rows)

    rows = Rows(state, position, slot).output
    return local(unless_new, [rows, position], *like(rows))


class _Copy(_StateOp):
    def compute(self, on: Devices, source: LaidOut, slot: LaidOut) -> LaidOut:
        stored, batch = on.variable(self.variable), on.impl.slice_shape(self.inputs[0].shape)
        whole = stored.read()
        # The entries of a loop's blocks are stacked on a first axis.
        blocks = whole.slice_shape[: len(whole.slice_shape) - self.variable.shape.ndims]

        def indices(slot: tf.Tensor) -> tf.Tensor:
            return _indices([*blocks, *batch], tf.broadcast_to(slot, [*blocks, *batch]))

        rows = on.map(lambda x, y: tf.gather_nd(x, indices(tf.maximum(y, 0))), whole, source)
        limit = on.size(self.variable.shape[len(batch) - 1])
        _scatter(stored, on, on.map(indices, slot), rows, limit)
        return ()


def copy(state: mtf.Tensor, source: mtf.Tensor, slot: mtf.Tensor) -> None:
    """Copies the rows `source` of `state` to the rows `slot`."""
    _Copy(state, [source, slot])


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
    """Gives row i the state of row `i + moves[i]`, which must be on the same device."""
    _Reorder(state, [moves])


def carry_over(state: mtf.Tensor, new: mtf.Tensor, batch: Dims) -> None:
    """Assigns `new` to `state` for the next batch. A row that only pads the batch is unchanged."""
    if (row_mask := graph_state(state.graph).row_mask) is not None:
        shape = mtf.Shape(list(batch))
        real = tf.repeat(row_mask, shape.size // row_mask.shape[0])
        real = mtf.import_tf_tensor(state.mesh, tf.reshape(real, shape.to_integer_list), shape)

        def real_rows(real: tf.Tensor, new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
            return tf.where(aligned(real, batch, state.shape.dims) > 0, new, old)

        new = local(real_rows, [real, new, state], *like(state))
    mtf.assign(state, new)

"""Expert capacity: decides which of the tokens' choices their experts accept, and which drop."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from meshformer.compat import mtf, tf
from meshformer.ops.base import Devices, Dims, LaidOut, Op, like, to_float32
from meshformer.ops.capabilities import Index


@dataclass(frozen=True)
class Groups:
    """The groups of tokens that compete for the experts' capacity.

    Tokens are numbered along the rows, with consecutive rows beginning `stride` apart, and each
    `size` consecutive numbers form a group. An expert accepts at most `capacity` tokens from each
    group.
    """

    size: int
    stride: int
    capacity: int

    def numbers(self, shape: list[int]) -> NDArray[np.int64]:
        """Returns the group number of each token, for a `shape` of [batch..., length]."""
        *batch, length = shape
        rows = np.arange(math.prod(batch)).reshape([*batch, 1])
        return (rows * self.stride + np.arange(length)) // self.size

    def slots(self, on: Devices, tokens: Dims) -> int:
        """Returns the largest number of tokens that any device can send to one expert."""
        if self.stride % self.size == 0:
            # All rows are grouped alike, so one stands for the rest.
            rows, tokens = math.prod(map(on.size, tokens[:-1])), tokens[-1:]
        else:
            rows = 1
        parts = self.numbers([dim.size for dim in tokens])[None]
        for axis, dim in enumerate(tokens, 1):
            parts = np.concatenate(np.split(parts, dim.size // on.size(dim), axis))
        sizes = (np.unique(part, return_counts=True)[1] for part in parts)
        return rows * max(int(np.minimum(size, self.capacity).sum()) for size in sizes)


def queue_positions(queues: tf.Tensor, goes_last: tf.Tensor | int = 0) -> tf.Tensor:
    """Returns each entry's position in its queue, given the vector of the entries' queue numbers.

    A queue keeps the entries' order, except that those with a 1 in `goes_last` follow all others.
    """
    order, index = tf.argsort(2 * queues + goes_last, stable=True), tf.range(queues.shape[0])
    # This avoids `tf.searchsorted`, for which XLA compares every entry with every other.
    ordered = tf.gather(queues, order)
    begins = tf.pad(tf.cast(ordered[1:] > ordered[:-1], tf.int32), [[1, 0]])
    queue = tf.cumsum(begins)
    starts = tf.math.unsorted_segment_sum(index * begins, queue, queues.shape[0])
    places = index - tf.gather(starts, queue)
    return tf.scatter_nd(order[:, None], places, queues.shape)


def local_experts(
    choices: tf.Tensor, experts: Dims, sizes: Sequence[int], offsets: Sequence[Index]
) -> tf.Tensor:
    """Returns a flat vector of each choice's index among one device's experts, or -1.

    The device holds `sizes` entries of the dimensions `experts`, beginning at `offsets`. A choice
    gets -1 if it was dropped, or if another device holds its expert.
    """
    choices = tf.reshape(choices, [-1])
    is_held, number, stride = choices >= 0, 0, mtf.Shape(list(experts)).size
    for dim, size, offset in zip(experts, sizes, offsets, strict=True):
        stride //= dim.size
        index = choices // stride % dim.size - offset
        is_held &= (index >= 0) & (index < size)
        number = number * size + index
    return tf.where(is_held, number, -1)


class BiasedLoads(Op):
    """Passes the experts' `loads` through, and records that they balance the router's `bias`.

    `compiler.balancing` finds these operations, and updates the bias after each training step.
    """

    has_gradient = False

    def __init__(self, loads: mtf.Tensor, bias: mtf.Tensor) -> None:
        super().__init__("biased_loads", [loads], [like(loads)])
        self.bias: mtf.Variable = bias.operation

    def compute(self, on: Devices, loads: LaidOut) -> LaidOut:
        return loads


class _Admit(Op):
    has_gradient = False

    def __init__(
        self, choices: mtf.Tensor, real: mtf.Tensor, experts: Dims, groups: Groups
    ) -> None:
        shares = [*choices.shape.dims[:-1], experts[-1]], tf.float32
        super().__init__("admit", [choices, real], [like(choices), shares], whole=experts[-1:])
        self._count, self._width = mtf.Shape(list(experts)).size, experts[-1].size
        self._groups = groups

    def compute(self, on: Devices, *inputs: LaidOut) -> LaidOut:
        # Only the choices and the padding mask are all-gathered, and only along the mesh axes that
        # may cut through a group.
        tokens, groups = self.inputs[1].shape.dims, self._groups
        shared = tokens if groups.stride % groups.size else tokens[-1:]
        cuts = [(on.axis(dim), tokens.index(dim)) for dim in shared if on.axis(dim) is not None]
        for cut in cuts:
            inputs = tuple(on.impl.allconcat(x, *cut) for x in inputs)
        results = on.map(self._admit, *inputs)
        for cut in cuts:
            results = tuple(on.impl.allsplit(x, *cut) for x in results)
        return results

    def _admit(self, choices: tf.Tensor, real: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        shape, count, width = choices.shape.as_list(), self._count, self._width
        numbers = self._groups.numbers(real.shape.as_list()).astype(np.int32).ravel()
        # The transpose puts all first choices ahead of all second choices in the queues.
        choices = tf.transpose(tf.reshape(choices, [len(numbers), -1, shape[-1]]))
        real = tf.reshape(real, [-1]) * to_float32(choices >= 0)
        queues = tf.where(choices >= 0, numbers * count + choices, -1)
        places = queue_positions(
            tf.reshape(queues, [-1]), tf.reshape(tf.cast(real < 1, tf.int32), [-1])
        )
        admitted = tf.where(tf.reshape(places, queues.shape) < self._groups.capacity, choices, -1)

        is_real = tf.cast(real[0], tf.int32)
        firsts = tf.math.unsorted_segment_sum(is_real, queues[0], (numbers[-1] + 1) * count)
        firsts = tf.reshape(to_float32(firsts), [-1, width])
        shares = tf.math.divide_no_nan(firsts, tf.reduce_sum(firsts, -1, keepdims=True))
        shares = tf.gather(shares, tf.transpose(tf.maximum(queues[0], 0) // width))
        shares *= tf.transpose(real[0])[..., None]
        return tf.reshape(tf.transpose(admitted), shape), tf.reshape(shares, [*shape[:-1], width])


def admit(choices: mtf.Tensor, real: mtf.Tensor, experts: Dims, groups: Groups) -> list[mtf.Tensor]:
    """Applies the experts' capacity, and returns `choices` with -1 for each dropped choice.

    `choices` is [batch..., length, choice...]. It holds indices into the flattened `experts`, or -1
    for no choice. Padding tokens, where `real` is 0, get only the capacity that real tokens leave.

    The second result is for the balance loss. For each real token, it has the fractions of its
    group's first choices that go to each entry of the last of `experts`.
    """
    return _Admit(choices, real, experts, groups).outputs

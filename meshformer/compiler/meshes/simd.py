"""The SIMD mesh: one program that every device runs, with TensorFlow's collectives in between.

Its devices are the logical CPU devices of one process. Each device gets its own number as an
argument, so the size of the trace does not depend on the size of the mesh.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from meshformer.compat import tf
from meshformer.compiler.meshes.single_program import SingleProgramMesh, Stack
from meshformer.config.mesh import MeshSpec
from meshformer.ops.base import LaidOut
from meshformer.program import Target

# TensorFlow's all-to-all names each message by joining two ranks without a separator. With twelve
# or more devices, (1, 11) and (11, 1) get the same name, and the result is silently wrong.
_LARGEST_CPU_ALL_TO_ALL = 11
_MERGE_OPS = {"SUM": "Add", "MAX": "Max", "MIN": "Min"}
# Some collectives refuse these types, so each is sent as another type of the same size.
_CARRIERS = {tf.bfloat16: tf.float16, tf.uint32: tf.int32}
# TensorFlow matches the devices' calls of a collective by a group key and an instance key. It
# aborts if a group key is reused for other devices, or an instance key for another shape, so all
# programs of a process draw their keys from the same counters. These start far above the keys of
# tf.distribute, which may be in use in the same process.
_FIRST_KEY = 2**24
_instance_keys = itertools.count(_FIRST_KEY)
_group_keys: dict[Hashable, range] = {}


def _in_supported_dtype(move: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """Applies the collective `move` to `x`, converting it to a supported type and back."""
    if x.dtype == tf.bool:
        return tf.cast(move(tf.cast(x, tf.int32)), tf.bool)
    if x.dtype in _CARRIERS:
        return tf.bitcast(move(tf.bitcast(x, _CARRIERS[x.dtype])), x.dtype)
    return move(x)


def _powers_of_two_below(count: int) -> list[int]:
    return [2**bit for bit in range((count - 1).bit_length())]


def _stack_parts(x: tf.Tensor, count: int, axis: int) -> tf.Tensor:
    """Splits `x` into `count` parts along `axis`, and stacks them on a new first axis."""
    shape = x.shape.as_list()
    shape[axis] //= count
    if math.prod(shape[:axis]) == 1:
        return tf.reshape(x, [count, *shape])
    return tf.stack(tf.split(x, count, axis))


def _join_parts(parts: tf.Tensor, axis: int) -> tf.Tensor:
    count, *shape = parts.shape.as_list()
    shape[axis] *= count
    if math.prod(shape[:axis]) == 1:
        return tf.reshape(parts, shape)
    return tf.concat(tf.unstack(parts), axis)


class SimdMesh(SingleProgramMesh):
    def __init__(
        self, spec: MeshSpec, target: Target, handles: dict[str, LaidOut], device: tf.Tensor
    ) -> None:
        super().__init__(spec, target, device)
        self.handles = handles
        self._group = functools.cache(self._make_group)

    def take(self, stack: Stack, index: tf.Tensor) -> tf.Tensor:
        return stack.read(index) if isinstance(stack, tf.TensorArray) else stack[index]

    def put(self, stack: Stack, index: tf.Tensor, x: tf.Tensor) -> Stack:
        if isinstance(stack, tf.TensorArray):
            return stack.write(index, x)
        return tf.tensor_scatter_nd_update(stack, tf.reshape(index, [1, 1]), x[None])

    def _stack(self, count: int, like: tf.Tensor) -> tf.TensorArray:
        return tf.TensorArray(like.dtype, count, element_shape=like.shape, clear_after_read=False)

    def _sums(self, count: int, like: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.Empty(shape=[count, *like.shape], dtype=like.dtype, init=True)

    def _added(
        self, sums: tf.Tensor, index: tf.Tensor, y: tf.Tensor, counts: tf.Tensor | None
    ) -> tf.Tensor:
        rows = 1 if counts is None else tf.cast(counts, tf.int32)
        return tf.raw_ops.InplaceAdd(x=sums, i=index[None][:rows], v=y[None][:rows])

    def _first_key(self, *how: Hashable) -> int:
        """Reserves one group key for each device, and returns the first.

        Meshes of the same shape that group their devices in the same way get the same keys.
        """
        free = _FIRST_KEY + sum(map(len, _group_keys.values()))
        grouping = tuple(self.spec.axes.values()), *how
        return _group_keys.setdefault(grouping, range(free, free + self.size)).start

    def _make_group(self, graph: tf.Graph, *axes: int) -> dict[str, Any]:
        """The size and key of this device's group along `axes`. The key is its first device's.

        `graph` only separates the cached results, since a loop's body needs a key tensor of its
        own.
        """
        leader = self._device - sum(self._coordinates[axis] * self._strides[axis] for axis in axes)
        return {
            "group_size": math.prod(self.shape[axis].size for axis in axes),
            "group_key": self._first_key(axes) + leader,
        }

    def _collective(
        self, op: Callable[..., tf.Tensor], x: tf.Tensor, axes: list[int], **attributes: Any
    ) -> tf.Tensor:
        return op(
            input=x,
            instance_key=next(_instance_keys),
            ordering_token=[],
            communication_hint="ring",
            **self._group(x.graph, *axes),
            **attributes,
        )

    def _allreduce(self, x: LaidOut, axes: list[int], reduction: str) -> LaidOut:
        def reduce(x: tf.Tensor) -> tf.Tensor:
            op, merge_op = tf.raw_ops.CollectiveReduceV2, _MERGE_OPS[reduction]
            return self._collective(op, x, axes, merge_op=merge_op, final_op="Id")

        return self.slicewise(reduce, x)

    def _gathered(self, x: tf.Tensor, mesh_axis: int) -> tf.Tensor:
        def gather(x: tf.Tensor) -> tf.Tensor:
            return self._collective(tf.raw_ops.CollectiveGatherV2, x, [mesh_axis])

        parts = _in_supported_dtype(gather, tf.expand_dims(x, 0))
        parts.set_shape([self.shape[mesh_axis].size, *x.shape])
        return parts

    def _allconcat(self, x: LaidOut, mesh_axis: int, axis: int) -> LaidOut:
        return self.slicewise(lambda x: _join_parts(self._gathered(x, mesh_axis), axis), x)

    def _needs_pairwise(self, mesh_axis: int) -> bool:
        return self.shape[mesh_axis].size > _LARGEST_CPU_ALL_TO_ALL

    def _in_ring_order(self, parts: tf.Tensor, mesh_axis: int, direction: int = 1) -> tf.Tensor:
        """Reorders one part for each device, to go round the ring starting at this device."""
        places = self._coordinates[mesh_axis] + direction * tf.range(parts.shape[0])
        return tf.gather(parts, places % parts.shape[0])

    def _exchanged_by_pairs(self, parts: tf.Tensor, mesh_axis: int) -> tf.Tensor:
        """Bruck's all-to-all, in which a part makes one hop for each set bit of its distance."""
        parts, distances = self._in_ring_order(parts, mesh_axis), np.arange(parts.shape[0])
        for step in _powers_of_two_below(len(distances)):
            moves = distances & step > 0
            received = self._rotated(tf.gather(parts, distances[moves]), mesh_axis, step)
            places = np.where(moves, len(distances) + moves.cumsum() - 1, distances)
            parts = tf.gather(tf.concat([parts, received], 0), places)
        return self._in_ring_order(parts, mesh_axis, -1)

    def _summed_by_pairs(self, parts: tf.Tensor, mesh_axis: int) -> tf.Tensor:
        """A reduce-scatter in which each step passes on the farther half of the parts left."""
        parts = self._in_ring_order(parts, mesh_axis)
        for step in reversed(_powers_of_two_below(parts.shape[0])):
            received = self._rotated(parts[step:], mesh_axis, step)
            count = received.shape[0]
            parts = tf.concat([parts[:count] + received, parts[count:step]], 0)
        return parts[0]

    def _exchanged(self, x: tf.Tensor, mesh_axis: int, axis: int) -> tf.Tensor:
        """An all-to-all. Returns this device's part of every group member's `x`, stacked."""
        parts = _stack_parts(x, self.shape[mesh_axis].size, axis)
        if self._needs_pairwise(mesh_axis):
            return _in_supported_dtype(
                lambda parts: self._exchanged_by_pairs(parts, mesh_axis), parts
            )
        op = tf.raw_ops.CollectiveAllToAllV2
        return _in_supported_dtype(lambda parts: self._collective(op, parts, [mesh_axis]), parts)

    def _alltoall(self, x: LaidOut, mesh_axis: int, split_axis: int, concat_axis: int) -> LaidOut:
        return self.slicewise(
            lambda x: _join_parts(self._exchanged(x, mesh_axis, split_axis), concat_axis), x
        )

    def _reduce_scatter(self, x: LaidOut, mesh_axis: int, split_axis: int) -> LaidOut:
        def reduce_scatter(x: tf.Tensor) -> tf.Tensor:
            if not self._needs_pairwise(mesh_axis):
                return tf.reduce_sum(self._exchanged(x, mesh_axis, split_axis), 0)
            parts = _stack_parts(x, self.shape[mesh_axis].size, split_axis)
            return self._summed_by_pairs(parts, mesh_axis)

        return self.slicewise(reduce_scatter, x)

    def _receive(self, x: LaidOut, mesh_axis: int, sources: list[int | None]) -> LaidOut:
        count = len(sources)
        steps = {(i - source) % count for i, source in enumerate(sources) if source is not None}

        def receive(x: tf.Tensor) -> tf.Tensor:
            if len(steps) == 1 and 0 not in steps:
                x = _in_supported_dtype(lambda x: self._rotated(x, mesh_axis, *steps), x)
                return self._unless_sourceless(x, mesh_axis, sources)
            return self._from_source(self._gathered(x, mesh_axis), mesh_axis, sources)

        return self.slicewise(receive, x)

    def _rotated(self, x: tf.Tensor, mesh_axis: int, step: int) -> tf.Tensor:
        """Sends `x` to the device `step` places on in the ring, and returns what arrives.

        Each transfer is a broadcast within a group of two, which has the sender's key.
        """
        own, first = self._coordinates[mesh_axis], self._first_key(mesh_axis, step)
        behind = (own - step) % self.shape[mesh_axis].size - own
        to_key = first + self._device
        from_key = to_key + behind * self._strides[mesh_axis]
        pair = {"group_size": 2, "instance_key": next(_instance_keys)}
        flat = tf.reshape(x, [-1])
        tf.raw_ops.CollectiveBcastSendV2(input=flat, group_key=to_key, **pair)
        received = tf.raw_ops.CollectiveBcastRecvV2(
            group_key=from_key, shape=flat.shape.as_list(), T=x.dtype, **pair
        )
        return tf.reshape(received, x.shape)

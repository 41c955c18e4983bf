"""What all three meshes share: variables that exist only as slices, and a log of collectives."""

import abc
import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from meshformer.compat import mtf, tf, tf1
from meshformer.compiler.schedule import serialize
from meshformer.compiler.step_graph import partition_of
from meshformer.config.mesh import MeshSpec
from meshformer.ops.base import LaidOut
from meshformer.ops.capabilities import Capabilities
from meshformer.ops.loop import blocks_of
from meshformer.ops.quantized import QuantizedWeight, dequantize
from meshformer.program import Target, Transfer
from meshformer.program.nf4 import WORD, Nf4

LaidOutTensor = mtf.placement_mesh_impl.PlacementMeshImpl.LaidOutTensor
Iteration = Callable[[list[LaidOut]], tuple[LaidOut, list[LaidOut]]]
Arrays = dict[str, tf.Tensor]
_OUT_OF_RANGE = 2**30


class BlockIndex(NamedTuple):
    """The block that a loop's iteration works on. If it is not active, writes are dropped."""

    position: tf.Tensor
    is_active: tf.Tensor | None = None


class SlicedVariable(abc.ABC):
    """Our version of Mesh TensorFlow's `LaidOutVariable`, which needs no unsplit master copy."""

    def __init__(self, variable: mtf.Variable, impl: "SlicedMesh") -> None:
        self._impl, self._name, self.dtype = impl, variable.name, variable.slice_dtype
        self._gathered_dtype = impl.gathered_dtypes.get(variable, self.dtype)
        self.partition = partition_of(variable, impl.spec)
        self._is_stack = bool(blocks_of(variable))
        computed = impl.spec.partition(variable.shape.dims)
        # A (mesh axis, tensor axis) pair for each split that only `storage_layout` makes.
        self.storage_cuts = [
            (impl.axis_index(stored), index)
            for index, stored in enumerate(self.partition.axes)
            if stored and stored != computed.axes[index]
        ]
        self._nf4: Nf4 | None = None
        if isinstance(variable, QuantizedWeight):
            cut = self.partition
            self._nf4 = Nf4(variable.matrices(cut), cut.shape, cut.slice_shape)
            self.dtype = self._gathered_dtype = tf.as_dtype(WORD)

    @property
    def _block(self) -> BlockIndex | None:
        return self._impl.block if self._is_stack else None

    def _unless_idle(self, new: tf.Tensor, stack: Callable[[], tf.Tensor]) -> tf.Tensor:
        """Returns `new`, or the current block's old value if this pipeline stage is idle."""
        assert self._block
        position, is_active = self._block
        if is_active is None:
            return new
        return tf.where(is_active, new, self._impl.take(stack(), position))

    @abc.abstractmethod
    def read_all(self) -> LaidOut:
        """The stored slices. For a variable of a loop, they include all of its blocks."""

    def read_block(self, position: tf.Tensor) -> LaidOut:
        return self._impl.slicewise(self._impl.take, self.read_all(), position)

    def read(self) -> LaidOut:
        """The stored slices. Inside a loop, they are those of the current block."""
        return self.read_block(self._block.position) if self._block else self.read_all()

    def in_place(self) -> tuple[LaidOut, tf.Tensor | int]:
        """The array that holds the stored slices, and the current block's index in it."""
        return self.read_all(), self._block.position if self._block else 0

    @abc.abstractmethod
    def assign(self, value: LaidOut) -> None: ...

    def _combine(self, op: Callable[..., tf.Tensor], value: LaidOut) -> None:
        value = self._impl.slicewise(tf.cast, value, self.dtype)
        self.assign(self._impl.slicewise(op, self.read(), value))

    def add(self, value: LaidOut) -> None:
        self._combine(tf.add, value)

    def subtract(self, value: LaidOut) -> None:
        self._combine(tf.subtract, value)

    @abc.abstractmethod
    def scatter(self, indices: LaidOut, rows: LaidOut, limit: int | None) -> None:
        """Writes rows. With a `limit`, it skips those whose last index is not in [0, limit)."""

    @property
    def laid_out_tensor(self) -> LaidOut:
        """The slices that the model computes with, gathered anew for each use."""
        return self.decoded(self.gathered(self.read()))

    def gathered(self, value: LaidOut) -> LaidOut:
        """All-gathers what `storage_layout` has split. Quantized slices stay quantized."""
        for mesh_axis, axis in self.storage_cuts:
            value = self._impl.slicewise(tf.cast, value, self._gathered_dtype)
            value = self._impl.allconcat(value, mesh_axis, 0 if self._nf4 else axis)
        return value

    def decoded(self, value: LaidOut) -> LaidOut:
        """Dequantizes a result of `gathered`, if the variable is quantized."""
        if not (held := self._nf4):
            return value
        cuts = [(self._impl.shape[over].size, axis) for over, axis in reversed(self.storage_cuts)]
        return self._impl.slicewise(lambda words: dequantize(words, held, cuts), value)

    def assign_to_slices(
        self, assign_fn: Callable[..., tf.Operation], values: list[tf.Tensor]
    ) -> list[tf.Operation]:
        value = LaidOutTensor(values)
        for mesh_axis, axis in self.storage_cuts:
            value = self._impl.allsplit(value, mesh_axis, axis)
        {
            mtf.assign_slice: self.assign,
            mtf.assign_add_slice: self.add,
            mtf.assign_sub_slice: self.subtract,
        }[assign_fn](value)
        return []


class ResourceVariable(SlicedVariable):
    """Slices that TensorFlow's runtime changes in place."""

    @property
    def handles(self) -> LaidOut:
        return self._impl.handles[self._name]

    def _read(self, handle: tf.Tensor) -> tf.Tensor:
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=self.dtype)

    def read_all(self) -> LaidOut:
        return self._impl.slicewise(self._read, self.handles)

    def _change(self, op: Callable[..., tf.Operation], value: LaidOut) -> None:
        def change(handle: tf.Tensor, x: tf.Tensor) -> tf.Operation:
            return op(resource=handle, value=tf.cast(x, self.dtype))

        self._impl.slicewise(change, self.handles, value)

    def assign(self, value: LaidOut) -> None:
        if not (block := self._block):
            return self._change(tf.raw_ops.AssignVariableOp, value)

        def assign(resource: tf.Tensor, value: tf.Tensor) -> None:
            value = self._unless_idle(value, lambda: self._read(resource))
            _update_rows(resource, tf.reshape(block.position, [1, 1]), value[None])

        return self._change(assign, value)

    def _combine(self, op: Callable[..., tf.Tensor], value: LaidOut) -> None:
        if self._block:
            return super()._combine(op, value)
        in_place = {
            tf.add: tf.raw_ops.AssignAddVariableOp,
            tf.subtract: tf.raw_ops.AssignSubVariableOp,
        }
        return self._change(in_place[op], value)

    def scatter(self, indices: LaidOut, rows: LaidOut, limit: int | None) -> None:
        def scatter(handle: tf.Tensor, indices: tf.Tensor, rows: tf.Tensor) -> None:
            if self._block:
                indices = in_block(indices, self._block)
            if limit is not None or self._block:
                last = indices[:, -1]
                own = tf.where((last >= 0) & (last < (limit or _OUT_OF_RANGE)))[:, 0]
                indices, rows = tf.gather(indices, own), tf.gather(rows, own)
            _update_rows(handle, indices, rows)

        self._impl.slicewise(scatter, self.handles, indices, rows)


def _update_rows(handle: tf.Tensor, indices: tf.Tensor, rows: tf.Tensor) -> None:
    tf.raw_ops.ResourceScatterNdUpdate(ref=handle, indices=indices, updates=rows)
    # A sparse update would otherwise make every later read copy the whole variable.
    tf.raw_ops.DisableCopyOnRead(resource=handle)


def in_block(indices: tf.Tensor, block: BlockIndex) -> tf.Tensor:
    """Prepends the block's position to [rows, axes] indices, which then index the whole stack.

    The indices of an idle block are put out of range, so that nothing is written.
    """
    indices = tf.concat([tf.fill([indices.shape[0], 1], block.position), indices], 1)
    return indices if block.is_active is None else tf.where(block.is_active, indices, _OUT_OF_RANGE)


class SlicedMesh(mtf.MeshImpl, Capabilities):
    """The base of the meshes.

    A subclass defines `slicewise`, the devices' coordinates, and the collectives `_allreduce`,
    `_allconcat`, `_alltoall`, `_reduce_scatter` and `_receive`.
    """

    LaidOutTensor = LaidOutTensor
    LaidOutVariable: type[SlicedVariable] = ResourceVariable
    # Each `ResourceVariable`'s handles, by its name.
    handles: dict[str, LaidOut]

    def __init__(self, spec: MeshSpec, target: Target) -> None:
        super().__init__(list(spec.axes.items()), list(spec.layout.items()))
        self.spec, self.target = spec, target
        self.traffic: list[Transfer] = []
        # The seed of Mesh TensorFlow's own random operations, if the step's feed has one.
        self.step_seed: tf.Tensor = None
        self._draws: collections.Counter[str] = collections.Counter()
        self.block: BlockIndex | None = None
        # On the XLA mesh, whose programs are pure functions, this has each array's newest value.
        self.arrays: Arrays = {}
        self.gathered_dtypes: dict[mtf.Variable, tf.DType] = {}

    def take(self, stack: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
        """Returns the entry `index` along the first axis of a device's slice."""
        return stack[index]

    def axis_index(self, name: str) -> int:
        return list(self.spec.axes).index(name)

    def _communicate(
        self, kind: str, x: LaidOut, axes: Sequence[int], run: Callable[[LaidOut], LaidOut]
    ) -> LaidOut:
        """Runs a collective, and records it in `traffic`.

        Reductions of 16-bit floats run in float32, since they would otherwise lose the small terms.
        """
        x = x.to_laid_out_tensor()
        dtype = x.tensor_list[0].dtype
        if math.prod(self.shape[axis].size for axis in axes) == 1:
            return x
        if "reduce" in kind and dtype in (tf.float16, tf.bfloat16):
            x = self.slicewise(tf.cast, x, tf.float32)
        names = tuple(self.shape[axis].name for axis in axes)
        size = math.prod(x.slice_shape) * x.tensor_list[0].dtype.size
        self.traffic.append(Transfer(kind, names, size))
        return self.slicewise(tf.cast, run(x), dtype)

    def allreduce(self, x: LaidOut, mesh_axes: Sequence[int], reduction_fn_string: str) -> LaidOut:
        axes = sorted(mesh_axes)
        return self._communicate(
            "allreduce", x, axes, lambda x: self._allreduce(x, axes, reduction_fn_string)
        )

    def allconcat(self, x: LaidOut, mesh_axis: int, concat_axis: int) -> LaidOut:
        return self._communicate(
            "allconcat", x, [mesh_axis], lambda x: self._allconcat(x, mesh_axis, concat_axis)
        )

    def alltoall(self, x: LaidOut, mesh_axis: int, split_axis: int, concat_axis: int) -> LaidOut:
        def run(x: LaidOut) -> LaidOut:
            return self._alltoall(x, mesh_axis, split_axis, concat_axis)

        return self._communicate("alltoall", x, [mesh_axis], run)

    def reduce_scatter(self, x: LaidOut, mesh_axis: int, split_axis: int) -> LaidOut:
        def run(x: LaidOut) -> LaidOut:
            return self._reduce_scatter(x, mesh_axis, split_axis)

        return self._communicate("reduce_scatter", x, [mesh_axis], run)

    def receive(self, x: LaidOut, mesh_axis: int, source_pcoord: list[int | None]) -> LaidOut:
        if source_pcoord == [None]:
            return self.slicewise(tf.zeros_like, x)
        return self._communicate(
            "shift", x, [mesh_axis], lambda x: self._receive(x, mesh_axis, source_pcoord)
        )

    def _in_order(self, results: Any) -> Any:
        """Chains the ops that lead to the results of a loop's body, so that they run in turn."""

        def is_tensor(x: object) -> bool:
            return isinstance(x, tf.Tensor)

        ends = serialize(tf1.get_default_graph(), list(filter(is_tensor, tf.nest.flatten(results))))
        with tf.control_dependencies(ends):
            return tf.nest.map_structure(lambda x: tf.identity(x) if is_tensor(x) else x, results)

    def repeat_while(
        self, iteration: Iteration, carry: list[LaidOut], changed: list[str]
    ) -> list[LaidOut]:
        """Repeats `goes_on, carry = iteration(carry)` until `goes_on` is false.

        The body runs at least once. It may assign to the variables that `changed` names.
        """

        def state(carry: list[LaidOut]) -> tuple[list[list[tf.Tensor]], Arrays]:
            slices = [x.to_laid_out_tensor().tensor_list for x in carry]
            return slices, {name: x for name, x in self.arrays.items() if name in changed}

        def body(_: tf.Tensor, slices: list[list[tf.Tensor]], arrays: Arrays) -> Any:
            self.arrays.update(arrays)
            goes_on, after = iteration(list(map(LaidOutTensor, slices)))
            any_goes_on = functools.reduce(tf.logical_or, goes_on.tensor_list)
            return self._in_order((any_goes_on, *state(after)))

        _, last, arrays = tf.while_loop(
            lambda goes_on, *_: goes_on, body, (True, *state(carry)), parallel_iterations=1
        )
        self.arrays.update(arrays)
        return list(map(LaidOutTensor, last))

    def import_tf_tensor(self, x: mtf.Tensor, tf_x: tf.Tensor) -> LaidOut:
        value = self.slicewise(lambda: tf_x)
        for axis, mesh_axis in enumerate(self.tensor_layout(x)):
            if mesh_axis is not None:
                value = self.allsplit(value, mesh_axis, axis)
        return value

    def random(
        self, shape: mtf.Shape, tf_fn: Callable[..., tf.Tensor], kwargs: dict[str, Any]
    ) -> LaidOut:
        """Draws the whole tensor on every device, which is slow but the same on every mesh."""
        stateless = {
            tf.random.uniform: tf.random.stateless_uniform,
            tf.random.normal: tf.random.stateless_normal,
        }[tf_fn]
        # A reference model has a stream of its own, so it does not change the model's draws.
        stream = kwargs.get("stream", "model")
        self._draws[stream] += 1
        seed = [0 if self.step_seed is None else self.step_seed, self._draws[stream]]
        kwargs = {name: value for name, value in kwargs.items() if name not in ("seed", "stream")}
        return self.import_tf_tensor(shape, stateless(shape.to_integer_list, seed, **kwargs))

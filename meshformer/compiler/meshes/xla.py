"""The XLA mesh: the SIMD program as a pure function, from which TensorFlow makes StableHLO.

Variables go in as arguments and come out as results. Collectives and attention are left as named
custom calls, which the back end replaces with what JAX lowers for its platform.
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

from meshformer.compat import after_all, mtf, tf, tf2xla
from meshformer.compiler.meshes.base import Arrays, LaidOutTensor, SlicedVariable, in_block
from meshformer.compiler.meshes.single_program import SingleProgramMesh, own
from meshformer.config.mesh import MeshSpec
from meshformer.ops.capabilities import Carry, Index, LaidOut
from meshformer.program import Target
from meshformer.program.program import CUSTOM_CALL_PREFIX


def _corner(stack: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    return tf.stack([index, *[0] * (stack.shape.rank - 1)])


class _ArrayVariable(SlicedVariable):
    """A variable that is one of the mesh's `arrays`. Each change replaces it with a new value."""

    def read_all(self) -> LaidOut:
        return LaidOutTensor([self._impl.arrays[self._name]])

    def assign(self, value: LaidOut) -> None:
        old, new = own(self.read_all()), tf.cast(own(value), self.dtype)
        if block := self._block:
            new = self._impl.put(old, block.position, self._unless_idle(new, lambda: old))
        self._impl.arrays[self._name] = new

    def scatter(self, indices: LaidOut, rows: LaidOut, limit: int | None) -> None:
        # `limit` needs no check, since XLA drops updates whose indices are out of range.
        places = in_block(own(indices), self._block) if self._block else own(indices)
        old = own(self.read_all())
        self._impl.arrays[self._name] = tf.tensor_scatter_nd_update(old, places, own(rows))


class XlaMesh(SingleProgramMesh):
    LaidOutVariable = _ArrayVariable

    def __init__(
        self, spec: MeshSpec, target: Target, arrays: Arrays, stacked: list[str], device: tf.Tensor
    ) -> None:
        super().__init__(spec, target, device)
        self.arrays, self._stacked = dict(arrays), stacked

    def take(self, stack: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
        shape = stack.shape.as_list()[1:]
        return tf.reshape(tf2xla().dynamic_slice(stack, _corner(stack, index), [1, *shape]), shape)

    def put(self, stack: tf.Tensor, index: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        return tf2xla().dynamic_update_slice(stack, tf.expand_dims(x, 0), _corner(stack, index))

    def repeat(self, count: int, iteration: Callable[[Index, Carry], Carry], carry: Carry) -> Carry:
        """Makes a loop of more than two iterations, so that XLA compiles the body only once."""
        if count <= 2:
            return super().repeat(count, iteration, carry)
        return self.scan(count, lambda *xs: (iteration(*xs), (), ()), carry)[0]

    def barrier(self, xs: Sequence[LaidOut], variables: Sequence[str] = ()) -> list[LaidOut]:
        """Returns `xs`, such that no use of them or of `variables` starts before all exist."""
        passed = after_all(*map(own, xs), *(self.arrays[name] for name in variables))
        self.arrays.update(zip(variables, passed[len(xs) :], strict=True))
        return [LaidOutTensor([x]) for x in passed[: len(xs)]]

    def import_tf_tensor(self, x: mtf.Tensor, tf_x: tf.Tensor) -> LaidOut:
        # Without a barrier, rotary tables and masks would be folded into huge constants.
        return self.barrier([super().import_tf_tensor(x, tf_x)])[0]

    def _in_order(self, results: Any) -> Any:
        """Returns the results unchanged, since XLA chooses the order of the ops itself."""
        return results

    def custom_call(
        self, kind: str, operands: list[tf.Tensor], results: list[tf.TensorSpec], **settings: Any
    ) -> list[tf.Tensor]:
        # The settings are in hexadecimal, so that no printer of StableHLO has to escape them.
        config = json.dumps(settings).encode().hex()
        return tf2xla().custom_call_v2(
            CUSTOM_CALL_PREFIX + kind, operands, results, backend_config=config
        )

    def _collective(
        self, kind: str, x: LaidOut, scales: dict[int, float], **settings: Any
    ) -> LaidOut:
        """Emits a collective's custom call. `scales` has the factor by which each axis grows."""
        given = own(x)
        shape = [round(size * scales.get(axis, 1)) for axis, size in enumerate(given.shape)]
        result = tf.TensorSpec(shape, given.dtype)
        return LaidOutTensor([self.custom_call(kind, [given], [result], **settings)[0]])

    def _allreduce(self, x: LaidOut, axes: list[int], reduction: str) -> LaidOut:
        names = [self.shape[axis].name for axis in axes]
        return self._collective("all_reduce", x, {}, over=names, reduction=reduction)

    def _allconcat(self, x: LaidOut, mesh_axis: int, axis: int) -> LaidOut:
        name, size = self.shape[mesh_axis]
        return self._collective("all_gather", x, {axis: size}, over=name, axis=axis)

    def _reduce_scatter(self, x: LaidOut, mesh_axis: int, axis: int) -> LaidOut:
        name, size = self.shape[mesh_axis]
        return self._collective("reduce_scatter", x, {axis: 1 / size}, over=name, axis=axis)

    def _alltoall(self, x: LaidOut, mesh_axis: int, split: int, concat: int) -> LaidOut:
        name, size = self.shape[mesh_axis]
        scales = {} if split == concat else {split: 1 / size, concat: size}
        return self._collective("all_to_all", x, scales, over=name, split=split, concat=concat)

    def _receive(self, x: LaidOut, mesh_axis: int, sources: list[int | None]) -> LaidOut:
        pairs = [(source, place) for place, source in enumerate(sources) if source is not None]
        if len({source for source, _ in pairs}) == len(pairs):
            return self._collective("permute", x, {}, over=self.shape[mesh_axis].name, pairs=pairs)
        # A permute cannot send to several devices.
        parts = self._allconcat(self.slicewise(tf.expand_dims, x, 0), mesh_axis, 0)
        return self.slicewise(lambda parts: self._from_source(parts, mesh_axis, sources), parts)

"""The placement mesh: one graph that holds a copy of each op for each device."""

from collections.abc import Callable
from typing import Any

from meshformer.compat import mtf, tf
from meshformer.compiler.meshes.base import LaidOutTensor, SlicedMesh
from meshformer.config.mesh import MeshSpec
from meshformer.ops.base import LaidOut
from meshformer.program import Target


class PlacementMesh(SlicedMesh):
    """Uses the collectives of Mesh TensorFlow's placement mesh with our sliced variables."""

    def __init__(self, spec: MeshSpec, target: Target, handles: dict[str, LaidOut]) -> None:
        super().__init__(spec, target)
        self.handles = handles
        self._stock = mtf.placement_mesh_impl.PlacementMeshImpl(
            self.shape, self.layout_rules, list(target.device_names)
        )

    def slicewise(self, fn: Callable[..., Any], *inputs: Any) -> Any:
        arguments = mtf.convert_args_to_laid_out_tensors(inputs)
        results = []
        for index, device in enumerate(self._stock.devices):
            own = [x.tensor_list[index] if isinstance(x, LaidOutTensor) else x for x in arguments]
            with tf.device(device):
                results.append(fn(*own))
        if isinstance(results[0], tuple):
            return tuple(LaidOutTensor(list(slices)) for slices in zip(*results, strict=True))
        return LaidOutTensor(results)

    def laid_out_pnum(self) -> LaidOut:
        return self._stock.laid_out_pnum()

    def laid_out_pcoord(self, mesh_axis: int) -> LaidOut:
        name = self.shape[mesh_axis].name
        return LaidOutTensor([self.spec.coordinates(device)[name] for device in range(self.size)])

    def export_to_tf_tensor(self, x: mtf.Tensor, laid_out_x: LaidOut) -> tf.Tensor:
        return self._stock.export_to_tf_tensor(x, laid_out_x)

    def _allreduce(self, x: LaidOut, axes: list[int], reduction: str) -> LaidOut:
        return self._stock.allreduce(x, axes, reduction)

    def _allconcat(self, x: LaidOut, mesh_axis: int, axis: int) -> LaidOut:
        return self._stock.allconcat(x, mesh_axis, axis)

    def _receive(self, x: LaidOut, mesh_axis: int, sources: list[int | None]) -> LaidOut:
        return self._stock.receive(x, mesh_axis, sources)

    def _alltoall(self, x: LaidOut, mesh_axis: int, split_axis: int, concat_axis: int) -> LaidOut:
        return self._exchange(x, mesh_axis, split_axis, lambda parts: tf.concat(parts, concat_axis))

    def _reduce_scatter(self, x: LaidOut, mesh_axis: int, split_axis: int) -> LaidOut:
        return self._exchange(x, mesh_axis, split_axis, tf.add_n)

    def _exchange(
        self, x: LaidOut, mesh_axis: int, axis: int, combine: Callable[[list[tf.Tensor]], tf.Tensor]
    ) -> LaidOut:
        """Gives device i of each group part i of every member's slice, to `combine`."""
        parts = self.slicewise(lambda x: tf.split(x, self.shape[mesh_axis].size, axis), x)
        received: list[Any] = [None] * self.size
        for group in mtf.processor_groups(self.shape, [mesh_axis]):
            for index, device in enumerate(group):
                received[device] = [parts.tensor_list[member][index] for member in group]
        return self.slicewise(combine, LaidOutTensor(received))

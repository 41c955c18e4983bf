"""Small programs of collectives alone, which TensorFlow's meshes run at start-up."""

from collections.abc import Callable

from meshformer.compat import Function, eagerly, tf, tf1
from meshformer.compiler.meshes.base import SlicedMesh
from meshformer.compiler.meshes.placement import PlacementMesh
from meshformer.compiler.meshes.simd import PROCESS_KEYS, SimdMesh
from meshformer.compiler.schedule import serialize
from meshformer.config.mesh import MeshSpec
from meshformer.ops.base import LaidOut
from meshformer.program import Target
from meshformer.program.self_check import probe_values

Probe = Callable[[SlicedMesh, int], list[LaidOut]]


def member_order(impl: SlicedMesh, axis: int) -> list[LaidOut]:
    """The coordinates of a group's members, in the order in which they are gathered."""
    own = impl.slicewise(lambda x: tf.cast([x], tf.float32), impl.laid_out_pcoord(axis))
    return [impl.allconcat(own, axis, 0)]


def collectives(impl: SlicedMesh, axis: int) -> list[LaidOut]:
    """One of each kind, on the values and in the order that `self_check` expects."""
    size = impl.shape[axis].size
    x = impl.slicewise(
        lambda device: tf.cast(probe_values(device, tf.range(size)), tf.float32),
        impl.laid_out_pnum(),
    )
    return [
        impl.allreduce(x, [axis], "SUM"),
        impl.allreduce(x, [axis], "MAX"),
        impl.allconcat(impl.slicewise(lambda x: x[:1], x), axis, 0),
        impl.reduce_scatter(x, axis, 0),
        impl.alltoall(x, axis, 0, 0),
        impl.receive(x, axis, [(place - 1) % size for place in range(size)]),
    ]


def lower_probe(probe: Probe, mesh: MeshSpec, target: Target, axis: str) -> Function:
    """A function of the device's number. Under placement it gives each device's results in turn."""

    def program(device: tf.Tensor) -> list[tf.Tensor]:
        impl: SlicedMesh
        if target.mesh_impl == "placement":
            impl = PlacementMesh(mesh, target, {})
        else:
            impl = SimdMesh(mesh, target, {}, device, PROCESS_KEYS)
        slices = [x.tensor_list for x in probe(impl, impl.axis_index(axis))]
        results = [x for own in zip(*slices, strict=True) for x in own]
        with tf.control_dependencies(serialize(tf1.get_default_graph(), results)):
            return list(map(tf.identity, results))

    with eagerly():
        return tf1.wrap_function(program, [tf.TensorSpec([], tf.int32)])

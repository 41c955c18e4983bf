"""Makes a logical CPU device for each device of a mesh."""

from meshformer import process
from meshformer.compat import eager_context, eagerly, hide_gpus, runtime_has_started, tf
from meshformer.errors import MeshformerError

MAX_PLACEMENT_DEVICES = 64


def find_devices(count: int, mesh_impl: str) -> list[str]:
    """Makes the mesh's `count` logical CPU devices, and returns TensorFlow's names for them."""
    _check_count(count, mesh_impl)
    process.tune_allocator()
    hide_gpus()
    if not runtime_has_started():
        process.configure_cpu(tf, count)
    with eagerly():
        if len(_cpu_names()) == 1 < count:
            # The user's own code started TensorFlow first.
            eager_context().set_logical_cpu_devices(max(count, process.SPARE_CPU_DEVICES))
        names = _cpu_names()
    if len(names) < count and mesh_impl == "simd":
        raise MeshformerError(
            f"the mesh needs {count} logical CPU devices, but TensorFlow has started with "
            f"{len(names)}. Create this Trainer before anything else uses TensorFlow, or set "
            "mesh_impl=placement."
        )
    return [names[index % len(names)] for index in range(count)]


def _check_count(count: int, mesh_impl: str) -> None:
    if mesh_impl == "placement" and count > MAX_PLACEMENT_DEVICES:
        raise MeshformerError(
            f"mesh_impl=placement traces each of {count:,} devices, and its limit is "
            f"{MAX_PLACEMENT_DEVICES}. Use mesh_impl=simd."
        )
    if count > process.MAX_CPU_DEVICES:
        raise MeshformerError(
            f"the mesh needs {count:,} devices here, and the limit for logical CPU devices is "
            f"{process.MAX_CPU_DEVICES}. Choose a smaller mesh_shape, or add workers."
        )


def _cpu_names() -> list[str]:
    return [device.name for device in tf.config.list_logical_devices("CPU")]

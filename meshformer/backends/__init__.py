"""The back ends, which hold the devices, the variables and the cluster, and run programs.

Each runtime is imported only when it is chosen. The TensorFlow back end serves one process on a
CPU. The XLA back end serves every case, and is the only one for GPUs, TPUs and several workers.
"""

import functools
import logging

from meshformer.backends.accelerators import device_memory, warn_of_unused_gpus, xla_platform
from meshformer.backends.cluster_spec import cluster_spec
from meshformer.config.mesh import parse_mesh_shape
from meshformer.program import Backend, Cluster

__all__ = ["cluster_spec", "leave_cluster", "open_backend", "resolve_mesh_impl"]

log = logging.getLogger(__name__)

# The cluster of several workers that this process has joined, if any.
_joined: set[Cluster] = set()


def resolve_mesh_impl(mesh_impl: str) -> str:
    """The mesh implementation that this process uses when the hparam has this value."""
    if (workers := cluster_spec().size) > 1:
        setting = f"there are {workers} workers"
    elif platform := xla_platform():
        setting = f"this machine has a {platform.upper()} (JAX_PLATFORMS=cpu hides it)"
    else:
        return "simd" if mesh_impl == "auto" else mesh_impl
    if mesh_impl not in ("auto", "xla"):
        _log_once(f"Using mesh_impl=xla: {mesh_impl} is for one process on a CPU, and {setting}.")
    return "xla"


@functools.cache
def _log_once(message: str) -> None:
    log.info(message)


def open_backend(
    mesh_shape: str, mesh_impl: str, seed: int = 0, deterministic: bool = False
) -> Backend:
    """Opens the back end for a mesh, and returns once all workers have started.

    Each worker takes an equal share of the mesh's devices.
    """
    axes, mesh_impl = parse_mesh_shape(mesh_shape), resolve_mesh_impl(mesh_impl)
    backend: Backend
    if mesh_impl == "xla":
        from meshformer.backends.xla.backend import XlaBackend

        backend = XlaBackend(axes, seed, deterministic)
    else:
        from meshformer.backends.tensorflow.backend import TensorFlowBackend

        backend = TensorFlowBackend(axes, mesh_impl, seed)
    if backend.cluster.size > 1:
        _joined.add(backend.cluster)
    if backend.target.platform == "cpu":
        warn_of_unused_gpus()
    devices_here = len(backend.devices) * cluster_spec().local_size
    backend.memory = device_memory(backend.target.platform, devices_here)
    return backend


def leave_cluster() -> None:
    """Waits for all workers. After that, a worker can exit without being reported as lost."""
    for cluster in _joined:
        cluster.leave()

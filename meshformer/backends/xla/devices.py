"""Arranges JAX's devices as a mesh. It uses GPUs or TPUs if there are any, and else the CPU."""

import importlib
import math
import os
from collections.abc import Sequence

import numpy as np

from meshformer import process
from meshformer.backends.accelerators import VISIBLE_GPUS_VARIABLE, visible_gpus, xla_platform
from meshformer.backends.cluster_spec import ClusterSpec, cluster_spec
from meshformer.backends.xla import compilation_cache, internals
from meshformer.backends.xla.cluster import XlaCluster, join
from meshformer.backends.xla.runtime import jax
from meshformer.errors import MeshformerError
from meshformer.io.units import agreeing, counted

# A single worker makes at least this many CPU devices, in case a later trainer needs them. Each
# adds a thread to XLA's pool, so many more would slow every run down.
_SPARE_CPU_DEVICES = 8


def device_grid(shape: tuple[int, ...], devices: Sequence[jax.Device]) -> np.ndarray:
    """Arranges devices with the last axis varying fastest, or on TPUs along the chips' links.

    TPU slices are connected only by the data centre's slow network, so the first mesh axes are the
    ones that span slices.
    """
    if devices[0].platform != "tpu":
        return np.array(devices).reshape(shape)
    mesh_utils = importlib.import_module("jax.experimental.mesh_utils")
    # JAX gives a device this attribute only where there may be several slices.
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    if slices == 1:
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    across: list[int] = []
    for size in shape:
        across.append(math.gcd(size, slices // math.prod(across)))
    within = [size // parts for size, parts in zip(shape, across, strict=True)]
    return mesh_utils.create_hybrid_device_mesh(
        within, across, devices, allow_split_physical_axes=True
    )


def mesh_of(axes: dict[str, int], devices: Sequence[jax.Device]) -> jax.sharding.Mesh:
    # JAX needs at least one axis, even for a single device.
    axes = axes or {"one": 1}
    return jax.sharding.Mesh(device_grid(tuple(axes.values()), devices), tuple(axes))


def require_safe_cublas(device: jax.Device) -> None:
    """Refuses the versions of cuBLAS that free a Blackwell GPU's tensor memory twice.

    That corrupts data when another kernel runs at the same time. XLA runs collectives and the
    branches of a CUDA graph at the same time as products, so one GPU is at risk too.
    """
    version = internals.cuda_library_version("cublas") if device.platform == "gpu" else None
    if version and (12, 8) <= version < (13, 2) and 10 <= float(device.compute_capability) < 12:
        raise MeshformerError(
            f"cuBLAS {version[0]}.{version[1]} can corrupt results without an error on this GPU "
            f"({device.device_kind}). Run `pip install 'jax[cuda13]' 'nvidia-cublas>=13.2'`, "
            "which needs driver 580 or later, and uninstall jax-cuda12-plugin and jax-cuda12-pjrt "
            "if they are installed."
        )


def claim_gpus(count: int, spec: ClusterSpec) -> None:
    """If several workers share this machine, hides all GPUs but this worker's own `count`."""
    if spec.local_size == 1 or xla_platform() != "gpu":
        return
    gpus, sees_all = visible_gpus(), VISIBLE_GPUS_VARIABLE not in os.environ
    if len(gpus) >= count * spec.local_size:
        os.environ[VISIBLE_GPUS_VARIABLE] = ",".join(gpus[count * spec.local_index :][:count])
    elif spec.sees_shared_gpus or (sees_all and len(gpus) > count):
        raise MeshformerError(
            f"{spec.local_size} workers here need {counted(count, 'GPU')} each, "
            f"and there {agreeing(len(gpus), 'is', 'are')} {len(gpus)}. Choose a smaller "
            f"mesh_shape, or hide the GPUs ({VISIBLE_GPUS_VARIABLE}=) to use the CPU."
        )


def find_mesh(axes: dict[str, int]) -> tuple[jax.sharding.Mesh, XlaCluster | None]:
    """Starts JAX, and joins the other workers if there are any."""
    # This must happen before XLA starts its threads. Each would otherwise keep a malloc arena that
    # maps a step's memory anew every time.
    process.tune_allocator()
    count = cluster_spec().devices_each(axes)
    if not internals.has_started():
        claim_gpus(count, cluster_spec())
    if not internals.has_started() and jax.config.jax_num_cpu_devices < 0:
        spare = _SPARE_CPU_DEVICES if cluster_spec().size == 1 else 0
        if "xla_force_host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
            jax.config.update(
                "jax_num_cpu_devices", min(max(count, spare), process.MAX_CPU_DEVICES)
            )
    compilation_cache.turn_on()
    cluster = join()
    by_worker: dict[int, list[jax.Device]] = {}
    for device in sorted(jax.devices(), key=lambda device: (device.process_index, device.id)):
        by_worker.setdefault(device.process_index, []).append(device)
    if (found := min(map(len, by_worker.values()))) < count:
        raise MeshformerError(_too_few(count, found, jax.default_backend()))
    devices = [device for own in by_worker.values() for device in own[:count]]
    require_safe_cublas(jax.local_devices()[0])
    return mesh_of(axes, devices), cluster


def _too_few(count: int, found: int, platform: str) -> str:
    remedy = "Choose a smaller mesh_shape, or add workers."
    if platform != "cpu":
        remedy += " JAX_PLATFORMS=cpu runs any mesh on the CPU."
    elif count <= process.MAX_CPU_DEVICES:
        remedy = (
            "Create this Trainer before anything else uses JAX, or set "
            f"JAX_NUM_CPU_DEVICES={count}."
        )
    return (
        f"the mesh needs {counted(count, platform.upper() + ' device')} here, "
        f"and JAX has {found}. {remedy}"
    )

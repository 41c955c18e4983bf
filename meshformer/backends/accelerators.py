"""Finds this machine's GPUs and TPUs without starting a runtime, which would reserve them."""

import functools
import importlib.metadata
import importlib.util
import itertools
import logging
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from meshformer import process
from meshformer.backends import cuda_driver
from meshformer.backends.cuda_driver import VISIBLE_GPUS_VARIABLE
from meshformer.errors import MeshformerError

log = logging.getLogger(__name__)

# The newest version of CUDA that JAX has a plugin for. Older drivers get the one before it.
_NEWEST_CUDA = 13
_GOOGLE_PCI_VENDOR = "0x1ae0"


class Gpu(NamedTuple):
    name: str
    # The size in bytes, or None if the driver does not report it.
    memory: int | None


@functools.cache
def installed_gpus() -> list[Gpu]:
    """The GPUs that NVIDIA's driver lists. There are none without a working driver."""
    import pynvml

    def describe(index: int) -> Gpu:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        name = pynvml.nvmlDeviceGetName(handle)
        try:
            return Gpu(name, pynvml.nvmlDeviceGetMemoryInfo(handle).total)
        except pynvml.NVMLError:
            # A GPU that shares the host's memory, or is partitioned, reports no memory size.
            return Gpu(name, None)

    try:
        pynvml.nvmlInit()
        gpus = [describe(index) for index in range(pynvml.nvmlDeviceGetCount())]
        pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        # NVML comes with nvidia-smi, so a container that is only allowed to compute has neither.
        return [Gpu(*gpu) for gpu in cuda_driver.list_gpus()]
    return gpus


def visible_gpus() -> list[str]:
    """The GPUs that this process may use, named as in CUDA_VISIBLE_DEVICES."""
    if VISIBLE_GPUS_VARIABLE not in os.environ:
        return [str(index) for index in range(len(installed_gpus()))]
    listed = [gpu.strip() for gpu in os.environ[VISIBLE_GPUS_VARIABLE].split(",")]
    # CUDA stops reading the list at the first entry that names no GPU.
    listed = list(itertools.takewhile(lambda gpu: gpu not in ("", "-1"), listed))
    return listed if listed and installed_gpus() else []


def has_tpu() -> bool:
    devices = [*Path("/dev").glob("accel[0-9]*"), *Path("/dev/vfio").glob("[0-9]*")]
    vendors = (path.read_text().strip() for path in Path("/sys/bus/pci/devices").glob("*/vendor"))
    return bool(devices) and _GOOGLE_PCI_VENDOR in vendors


def _cuda_plugins() -> list[int]:
    """The major version of CUDA of each of JAX's plugins that is installed."""
    names = (entry.name for entry in importlib.metadata.entry_points(group="jax_plugins"))
    return [int(found[1]) for name in names if (found := re.search(r"cuda(\d+)", name))]


def xla_platform() -> str | None:
    """Returns "gpu" or "tpu" if JAX is installed for such a device and may use it, else None."""
    if os.environ.get("JAX_PLATFORMS") == "cpu":
        return None
    if visible_gpus() and _cuda_plugins():
        return "gpu"
    return "tpu" if has_tpu() and importlib.util.find_spec("libtpu") else None


def device_memory(platform: str, devices_here: int) -> float:
    """The bytes of memory of one device, or infinity if that is unknown."""
    if platform == "cpu":
        return process.machine_memory() / devices_here
    return max((gpu.memory or math.inf for gpu in installed_gpus()), default=math.inf)


def warn_of_unused_gpus() -> None:
    """Warns if a run is on the CPU although the machine has a GPU, and says how to use it.

    It raises an error instead if JAX has only CUDA plugins that are too new for the driver, since
    the run was then meant for the GPU.
    """
    if not visible_gpus():
        return
    name, plugins = installed_gpus()[0].name, _cuda_plugins()
    driver = min(cuda_driver.cuda_version() or _NEWEST_CUDA, _NEWEST_CUDA)
    install = f"pip install 'jax[cuda{max(driver, _NEWEST_CUDA - 1)}]'"
    if xla_platform() == "gpu" and driver < (plugin := min(plugins)):
        remedy = "Update the driver"
        if driver == _NEWEST_CUDA - 1:
            remove = f"pip uninstall jax-cuda{plugin}-plugin jax-cuda{plugin}-pjrt"
            remedy += f", or run `{remove}` and `{install}`"
        raise MeshformerError(
            f"JAX is installed for CUDA {plugin}, but the driver of this machine's GPU ({name}) "
            f"only runs CUDA {driver}. {remedy}. To run on the CPU, set JAX_PLATFORMS=cpu."
        )
    if plugins:
        remedy = (
            "JAX did not use the GPU: check JAX_PLATFORMS, and that the driver suits JAX's CUDA"
        )
    else:
        remedy = f"To use the GPU, run `{install}`"
    log.warning(
        f"this machine has a GPU ({name}), but this run uses the CPU. {remedy}. "
        f"To hide the GPU, set {VISIBLE_GPUS_VARIABLE}= (empty)."
    )

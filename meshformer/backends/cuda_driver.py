"""Asks CUDA's driver library about the GPUs. Every container that can use a GPU has that library.

Listing the GPUs starts CUDA, after which a process can neither hide GPUs from itself nor fork. So
`list_gpus` runs this file as a script in another process, and the file imports only the standard
library.
"""

import ctypes
import json
import os
import subprocess
import sys

VISIBLE_GPUS_VARIABLE = "CUDA_VISIBLE_DEVICES"
_LIBRARY = "libcuda.so.1"


def cuda_version() -> int | None:
    """The newest major version of CUDA that the driver runs, or None if there is no driver."""
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    version = ctypes.c_int()
    failed = driver.cuDriverGetVersion(ctypes.byref(version))
    return None if failed else version.value // 1000


def list_gpus() -> list[tuple[str, int]]:
    """The name and the bytes of memory of each GPU, including those hidden from this process."""
    if not cuda_version():
        return []
    environment = {name: x for name, x in os.environ.items() if name != VISIBLE_GPUS_VARIABLE}
    command = [sys.executable, "-I", __file__, _LIBRARY]
    listing = subprocess.run(command, env=environment, capture_output=True, check=False)
    return [] if listing.returncode else json.loads(listing.stdout)


def _describe_gpus(driver: ctypes.CDLL) -> list[tuple[str, int]]:
    count, device, memory = ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    gpus, name = [], ctypes.create_string_buffer(256)
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceGetName(name, len(name), device)
        driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
        gpus.append((name.value.decode(), memory.value))
    return gpus


if __name__ == "__main__":
    json.dump(_describe_gpus(ctypes.CDLL(sys.argv[1])), sys.stdout)

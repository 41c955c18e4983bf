"""The fastest rate of matrix products that devices reach, in FLOP/s."""

import functools
import math
import timeit

import numpy as np

from meshformer import process

# The makers' dense TFLOP/s in half precision and in float32, by part of a device's name. The
# first match counts. A TPU takes six passes over a float32 product.
_TERAFLOPS = {
    "H100 PCIe": (756, 51),
    "H100 NVL": (835, 60),
    "H200 NVL": (835, 60),
    "H100": (989, 67),
    "H200": (989, 67),
    "GB200": (2500, 80),
    "B200": (2250, 75),
    "A100-": (312, 19.5),
    "A100 ": (312, 19.5),
    "L40S": (362, 91.6),
    "L40": (181, 90.5),
    "L4": (121, 30.3),
    "TPU v4": (275, 275 / 6),
    "TPU v5 lite": (197, 197 / 6),
    "TPU v5": (459, 459 / 6),
    "TPU v6 lite": (918, 918 / 6),
}


def accelerator_peak(device_kind: str, dtype: str) -> float | None:
    """Of one device. None for one that is unknown."""
    rates = next((x for name, x in _TERAFLOPS.items() if name in device_kind), None)
    return rates and 1e12 * rates[dtype == "float32"]


@functools.cache
def cpu_peak() -> float:
    """Of this machine in float32, by timing one large product."""
    side = min(4096, 512 * math.ceil(math.sqrt(process.cores())))
    x = np.ones((side, side), np.float32)
    return 2 * side**3 / min(timeit.repeat(lambda: x @ x, number=1, repeat=4))


def mesh_peak(device_kind: str, devices: int, machines: float, dtype: str) -> float | None:
    if "CPU" in device_kind:
        return machines * cpu_peak() if dtype == "float32" else None
    peak = accelerator_peak(device_kind, dtype)
    return peak and devices * peak

"""The fastest rate of matrix products that devices reach, in FLOP/s."""

import re
import timeit
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from meshformer import process
from meshformer.backends.cluster_spec import cluster_spec
from meshformer.program import Backend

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
    "A100": (312, 19.5),
    "L40S": (362, 91.6),
    "L40": (181, 90.5),
    "L4": (121, 30.3),
    "TPU v4": (275, 275 / 6),
    "TPU v5 lite": (197, 197 / 6),
    "TPU v5": (459, 459 / 6),
    "TPU v6 lite": (918, 918 / 6),
}
_cpu_peaks: dict[type[Backend], float] = {}


def maker_name(device_kind: str) -> str | None:
    """`L4` is no `L40`, and an `H100 PCIe` is slower than an `H100`."""
    found = (name for name in _TERAFLOPS if re.search(rf"{name}(?!\d)", device_kind))
    return next(found, None)


def accelerator_peak(device_kind: str, dtype: str) -> float | None:
    """Of one device. None for one that is unknown."""
    rates = _TERAFLOPS.get(maker_name(device_kind) or "")
    return rates and 1e12 * rates[dtype == "float32"]


def _cpu_peak(backend: Backend) -> float:
    """Of this machine in float32, from a product on each core at once. They are the back end's
    own products, since NumPy's reach only half their rate on some CPUs."""
    if type(backend) not in _cpu_peaks:
        side, cores = 1024, process.cores()
        square = backend.squaring(np.ones((side, side), np.float32))
        with ThreadPoolExecutor(cores) as pool:
            times = timeit.repeat(
                lambda: list(pool.map(lambda _: square(), range(cores))), number=1, repeat=8
            )
        _cpu_peaks[type(backend)] = cores * 2 * side**3 / min(times)
    return _cpu_peaks[type(backend)]


def mesh_peak(backend: Backend, dtype: str) -> float | None:
    spec = cluster_spec()
    if "CPU" in backend.device_kind:
        return spec.size / spec.local_size * _cpu_peak(backend) if dtype == "float32" else None
    peak = accelerator_peak(backend.device_kind, dtype)
    return peak and len(backend.devices) * spec.size * peak

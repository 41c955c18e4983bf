"""The fastest rate of matrix products that devices reach, in FLOP/s."""

import time
import timeit
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from meshformer import process
from meshformer.backends.chips import TERAFLOPS, maker_name
from meshformer.backends.cluster_spec import cluster_spec
from meshformer.program import Backend

_cpu_peaks: dict[type[Backend], float] = {}


def accelerator_peak(device_kind: str, dtype: str) -> float | None:
    """Peak FLOP/s of one device, or None if the device is unknown."""
    rates = TERAFLOPS.get(maker_name(device_kind) or "")
    if not rates:
        return None
    half, single = rates
    return 1e12 * (single if dtype == "float32" else half)


def _timed_cpu_peak(backend: Backend) -> float:
    """Measures this machine's peak float32 FLOP/s, with a product on every core at once.

    It times the back end's own products, since NumPy's are only half as fast on some CPUs. It
    counts this process's CPU time instead of wall time, so that other processes, such as workers
    that are still compiling, do not lower the result.
    """
    side, cores = 1024, process.cores()
    square = backend.squaring(np.ones((side, side), np.float32))
    with ThreadPoolExecutor(cores) as pool:
        cpu_seconds = timeit.repeat(
            lambda: list(pool.map(lambda _: square(), range(cores))),
            timer=time.process_time,
            number=1,
            repeat=8,
        )
    return cores * 2 * side**3 / (min(cpu_seconds) / cores)


def mesh_peak(backend: Backend, dtype: str, reached: float = 0.0) -> float | None:
    """Peak FLOP/s of all of the mesh's devices, or None if it is unknown.

    A CPU's peak is measured, and its clock speed varies. So if training steps have `reached` a
    higher rate than the measurement, that rate becomes the peak.
    """
    spec, kind = cluster_spec(), type(backend)
    if "CPU" not in backend.device_kind:
        peak = accelerator_peak(backend.device_kind, dtype)
        return peak and len(backend.devices) * spec.size * peak
    if dtype != "float32":
        return None
    known = _cpu_peaks.get(kind) or spec.size / spec.local_size * _timed_cpu_peak(backend)
    _cpu_peaks[kind] = max(known, reached)
    return _cpu_peaks[kind]

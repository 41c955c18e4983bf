"""Warns when the CPU only emulates half precision, which is then slower than float32."""

import functools
import logging
from pathlib import Path

log = logging.getLogger(__name__)

# The CPU flags that indicate native multiplication in each type, on x86 and on Arm.
NATIVE_FLAGS = {
    "bfloat16": {"avx512_bf16", "amx_bf16", "bf16"},
    "float16": {"avx512_fp16", "amx_fp16", "asimdhp"},
}


@functools.cache
def cpu_flags() -> frozenset[str]:
    """Returns the words of /proc/cpuinfo, or an empty set on a system without that file."""
    try:
        return frozenset(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return frozenset()


def is_emulated(dtype: str) -> bool:
    return dtype in NATIVE_FLAGS and not NATIVE_FLAGS[dtype] & cpu_flags()


def warn_if_emulated(dtype: str) -> None:
    if is_emulated(dtype):
        log.warning(
            f"found no native {dtype} on this CPU, so float32 would be faster. "
            "Set activation_dtype=float32, unless memory is short."
        )

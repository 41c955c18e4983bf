"""The options for XLA's compiler. Except in exact mode, the user's own flags take precedence."""

import os
import re
from typing import Any

from meshformer.backends.chips import chip_of_kind
from meshformer.backends.xla.runtime import jax

# These options overlap collectives with compute, and combine small ones.
_OVERLAP: dict[str, dict[str, Any]] = {
    "gpu": {
        "xla_gpu_enable_latency_hiding_scheduler": True,
        "xla_gpu_enable_highest_priority_async_stream": True,
        # A GPU runs one collective at a time, so one all-gather for a block's weights is fastest.
        "xla_gpu_all_gather_combine_threshold_bytes": 2**31,
        "xla_gpu_enable_all_gather_combine_by_dim": False,
    },
    "tpu": {
        "xla_enable_async_all_gather": "true",
        "xla_enable_async_collective_permute": "true",
        "xla_tpu_enable_data_parallel_all_reduce_opt": "true",
        "xla_tpu_data_parallel_opt_different_sized_ops": "true",
    },
}
# libtpu supports collectives that are fused with products on v5e. Later chips refuse these flags,
# or can give NaNs with them, so every other chip keeps its compiler's defaults.
_OVERLAP_BY_CHIP = {
    "tpu_v5e": {
        "xla_tpu_enable_async_collective_fusion": "true",
        "xla_tpu_enable_async_collective_fusion_fuse_all_gather": "true",
        "xla_tpu_enable_async_collective_fusion_multiple_steps": "true",
        "xla_tpu_overlap_compute_collective_tc": "true",
    },
}
# On a CPU, XLA would remove our barriers before it orders the operations, and then hold all chunks
# of the logits in memory at once.
_KEEPS_BARRIERS = {"xla_disable_hlo_passes": "cse_barrier_expander"}
# These rule out atomics, in cuDNN's attention too, and kernels that are chosen by timing them.
DETERMINISTIC = {
    "xla_gpu_deterministic_ops": True,
    "xla_gpu_enable_scatter_determinism_expander": True,
}
# Exact mode needs these, whatever the environment says. On a CPU, the library that XLA uses for
# large tensors rounds functions differently, so it is limited to products and reductions.
_EXACT = {
    "xla_allow_excess_precision": False,
    "xla_cpu_enable_fast_math": False,
    "xla_cpu_experimental_ynn_fusion_type": (
        "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_REDUCE"
    ),
}


def compiled(
    lowered: jax.stages.Lowered,
    platform: str,
    deterministic: bool,
    devices: int = 1,
    device_kind: str = "",
    exact: bool = False,
    **more: Any,
) -> jax.stages.Compiled:
    """Compiles a lowered program with our options for this hardware, and any `more` options.

    An option that this version of XLA refuses is dropped.
    """
    overlap = _OVERLAP.get(platform, {}) | _OVERLAP_BY_CHIP.get(chip_of_kind(device_kind) or "", {})
    # The latency-hiding scheduler needs more memory, and gains nothing on a single device.
    options = (overlap if devices > 1 else {}) | more
    options = options | (DETERMINISTIC if deterministic and platform == "gpu" else {})
    options = options | (_KEEPS_BARRIERS if platform == "cpu" else {})
    flags = " ".join(os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS"))
    given = re.findall(r"--(?:no)?(\w+)", flags)
    options = {name: value for name, value in options.items() if name not in given}
    options |= _EXACT if exact else {}
    while True:
        try:
            return lowered.compile(options)
        except jax.errors.JaxRuntimeError as error:
            # XLA removes a flag once it is the default.
            unknown = re.search(r"No such compile option: '(\w+)'", str(error))
            refused = unknown and unknown[1]
            if "opt-barrier" in str(error):
                # JAX 0.11 cannot compile some of the barriers that are kept.
                (refused,) = _KEEPS_BARRIERS
            if not refused or refused not in options:
                raise
            del options[refused]

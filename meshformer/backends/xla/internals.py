"""The only file that reaches into JAX's private modules."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Literal

from meshformer.backends.xla.runtime import jax


def _private(module: str) -> ModuleType:
    return importlib.import_module(f"jax._src.{module}")


def has_started() -> bool:
    """Whether JAX has made its devices, after which their number and the cluster are fixed."""
    return bool(_private("xla_bridge").backends_are_initialized())


def distributed_state() -> Any:
    """JAX's distributed state, with the key-value store's `client` and `coordinator_address`."""
    return _private("distributed").global_state


def detect_cluster() -> tuple[str | None, int, int]:
    """Asks JAX to detect the chief's address, the number of workers and this worker's index."""
    detect = _private("clusters").ClusterEnv.auto_detect_unset_distributed_params
    # JAX would wait five minutes for the chief's name to resolve, even on a single host.
    if detect("unused", None, None, None, None, 0)[1] in (None, 1):
        return None, 1, 0
    return detect(None, None, None, None, None, 300)[:3]


def bind_cpu_collectives(host: str) -> None:
    """Makes Gloo listen at `host`, instead of at whatever the machine's name resolves to."""
    extension = _private("lib")._jax
    make = extension.make_gloo_tcp_collectives
    extension.make_gloo_tcp_collectives = functools.partial(make, hostname=host)


@contextmanager
def profiling(folder: str) -> Iterator[None]:
    def sparing_tensorflow(switch: Callable[..., None], *arguments: str) -> None:
        """Calls `switch`, and restores TensorFlow's `trace.enabled`, which JAX 0.8.2 overwrites."""
        trace: Any = sys.modules.get("tensorflow.python.profiler.trace")
        enabled = trace and trace.enabled
        switch(*arguments)
        if trace:
            trace.enabled = enabled

    sparing_tensorflow(jax.profiler.start_trace, folder)
    try:
        yield
    finally:
        sparing_tensorflow(jax.profiler.stop_trace)


def cuda_library_version(library: Literal["cublas", "cudnn"]) -> tuple[int, int] | None:
    """The major and minor version of the library that JAX has loaded, or None without CUDA."""
    versions = _private("lib").cuda_versions
    return versions and divmod(getattr(versions, f"{library}_get_version")() // 100, 100)


def cudnn_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, *kept: jax.Array, causal: bool, **given: Any
) -> list[jax.Array]:
    """Calls cuDNN's attention primitive, forward or backward.

    The forward pass returns the output and the log sums. If `kept` has the log sums, the output and
    dy, this returns the gradients instead. JAX's public function can neither pack by offsets nor
    take the log sums back.
    """
    cudnn, way = _private("cudnn.fused_attention_stablehlo"), "bwd" if kept else "fwd"
    names = "bias", "q_seqlen", "kv_seqlen", "q_offsets", "kv_offsets", "page_k", "page_v"
    operands = [given.get(name, q.reshape(-1)[:0]) for name in names]
    given |= {
        "scale": 1.0,
        "seed": 0,
        "dropout_rate": 0.0,
        # Whether there is a bias, and whether its gradient is wanted.
        "variadic_args": ("bias" in given, False),
        "mask_type": cudnn.MaskType.CAUSAL if causal else cudnn.MaskType.NO_MASK,
        "layout": cudnn.AttentionLayout.BTNH.value,
        "is_training": True,
    }
    # Later versions have more settings, for features that None turns off.
    prefix = f"_dot_product_attention_{way}"
    rules = [getattr(cudnn, f"{prefix}_{rule}") for rule in ("abstract", "cuda_lowering")]
    settings = {x: given.get(x) for rule in rules for x in inspect.getfullargspec(rule).kwonlyargs}
    return getattr(cudnn, f"{prefix}_p").bind(q, k, v, *operands, *kept, **settings)

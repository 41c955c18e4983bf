"""The only file that reaches into JAX's private modules."""

import functools
import importlib
from typing import Any


def _private(module: str) -> Any:
    return importlib.import_module(f"jax._src.{module}")


def has_started() -> bool:
    """Whether the devices are made, after which their number and the cluster are fixed."""
    return bool(_private("xla_bridge").backends_are_initialized())


def distributed_state() -> Any:
    """Its `client` is that of the chief's key-value store, at its `coordinator_address`."""
    return _private("distributed").global_state


def detect_cluster() -> tuple[str | None, int, int]:
    """The chief's address, the number of workers and this one's, as a TPU's cloud tells them."""
    detect = _private("clusters").ClusterEnv.auto_detect_unset_distributed_params
    return detect(None, None, None, None, None, 300)[:3]


def bind_cpu_collectives(host: str) -> None:
    """Gloo would listen at whatever the machine's name resolves to."""
    extension = _private("lib")._jax
    make = extension.make_gloo_tcp_collectives
    extension.make_gloo_tcp_collectives = functools.partial(make, hostname=host)


def with_64_bits() -> Any:
    """JAX would cut a program's 64-bit arguments down."""
    return _private("config").enable_x64(True)

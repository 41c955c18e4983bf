"""The only module that imports JAX. It first sets the defaults that the user has not set."""

import os
from importlib.metadata import entry_points

from meshformer import process
from meshformer.backends.accelerators import has_tpu
from meshformer.backends.chips import GPU_MEMORY_SHARE

if not has_tpu():
    # libtpu would otherwise look for a cloud's metadata server as it loads.
    os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault(process.LOG_LEVEL_VARIABLE, process.ERRORS_ONLY)
if "XLA_CLIENT_MEM_FRACTION" not in os.environ:
    # JAX's default of three quarters would leave much of a large GPU's memory unused.
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", str(GPU_MEMORY_SHARE))

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

if not (has_tpu() or jax.config.jax_platforms or entry_points(group="jax_plugins")):
    # JAX would try libtpu, which fails loudly where it is installed only for `--topology`.
    jax.config.update("jax_platforms", "cpu")

__all__ = ["Primitive", "ir", "jax", "mlir"]

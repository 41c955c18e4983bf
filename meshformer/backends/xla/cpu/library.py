"""Compiles the C kernels for this machine's CPU, caches them, and registers them with XLA."""

import ctypes
import functools
import logging
import os
import shlex
import subprocess
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from meshformer import process
from meshformer.backends.cluster_spec import cluster_spec
from meshformer.backends.xla.runtime import jax
from meshformer.data.store.cache import digest, locked, make_once, user_cache
from meshformer.errors import MeshformerError

log = logging.getLogger(__name__)

# The kinds of custom call that `ops.cpu_kernels` makes, and the C function for each.
KERNELS = {"cpu_product": "meshformer_product", "cpu_attention": "meshformer_attention"}
_SOURCES = Path(__file__).parent
_FLAGS = ["-O2", "-march=native", "-ffp-contract=fast", "-ftree-vectorize", "-fPIC"]


def _compiler(*arguments: str | Path) -> str:
    command = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def _built() -> Path:
    def build(folder: Path) -> None:
        source, library = _SOURCES / "kernels.c", folder / "kernels.so"
        _compiler("-shared", "-I", jax.ffi.include_dir(), source, "-lm", "-o", library)

    # Machines may share a cache, so its key includes the compiler's macros, which name its version
    # and the CPU's instruction sets.
    macros = sorted(_compiler("-dM", "-E", "-x", "c", os.devnull).splitlines())
    sources = [path.read_text(encoding="utf-8") for path in sorted(_SOURCES.glob("*.[ch]"))]
    folder = user_cache() / "kernels" / digest(macros, sources, _FLAGS, jax.__version__)[:16]
    with locked(folder.parent):
        make_once(folder, build)
    return folder / "kernels.so"


@functools.cache
def start_building() -> Future[Path]:
    """Builds the kernels on another thread, since the first build takes two seconds."""
    return ThreadPoolExecutor(1).submit(_built)


@functools.cache
def load() -> bool:
    """Registers the kernels, and returns whether that worked. They need a C compiler."""
    try:
        library = ctypes.CDLL(str(start_building().result()))
    except (OSError, subprocess.CalledProcessError, MeshformerError) as error:
        reason = error.stderr if isinstance(error, subprocess.CalledProcessError) else error
        log.warning(
            "decoding on a CPU is much faster with kernels that need a C compiler, and they could "
            f"not be built: {str(reason).strip()[:300]}\nInstall gcc or clang, or name one in CC."
        )
        return False
    library.meshformer_set_threads(max(1, process.cores() // cluster_spec().local_size))
    for name in KERNELS.values():
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return True


def call(kind: str, *operands: jax.Array, shapes: list[list[int]]) -> Sequence[jax.Array]:
    results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    return jax.ffi.ffi_call(KERNELS[kind], results)(*operands)

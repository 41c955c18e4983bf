"""Turns on JAX's cache of compiled programs, and repairs what a killed process left in it."""

import contextlib
import os
from pathlib import Path

import filelock

from meshformer.backends.cluster_spec import cluster_spec
from meshformer.backends.xla.runtime import jax
from meshformer.data.store.cache import user_cache

_CACHE_BYTES = 2**32
_LOCK_SECONDS = 10
# By default JAX caches only programs that took a second to compile, so a chat would have to compile
# its small steps at every start.
_WORTH_KEEPING_SECONDS = 0.2


def turn_on() -> None:
    """Sets the cache's folder and size, unless the user has set them.

    Only worker 0 writes to the cache. If only worker 0 could read it, it would skip the autotuning
    that the other workers wait for. So a job on several machines has no cache unless
    JAX_COMPILATION_CACHE_DIR names a folder on a shared disk.
    """
    own = user_cache() / "xla"
    if jax.config.jax_compilation_cache_dir is None and cluster_spec().shares_machine:
        jax.config.update("jax_compilation_cache_dir", str(own))
        if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
            jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
            jax.config.update("jax_persistent_cache_min_compile_time_secs", _WORTH_KEEPING_SECONDS)
    folder = jax.config.jax_compilation_cache_dir
    if folder and jax.config.jax_compilation_cache_max_size > 0 and os.path.isdir(folder):
        # JAX carries on without a cache that is read-only or stays locked, and so do we.
        with contextlib.suppress(OSError):
            _repair(Path(folder), is_own=Path(folder) == own)


def _repair(folder: Path, is_own: bool) -> None:
    """Repairs the cache entries that lack the file with their time of last use.

    JAX writes an entry first, and that file second. If it is killed in between, the entry may be
    incomplete, and JAX 0.10 fails on every later write as it looks for the oldest entry.
    """
    # JAX holds this lock while it writes the two files.
    with filelock.FileLock(folder / ".lockfile", timeout=_LOCK_SECONDS):
        names = set(os.listdir(folder))
        for entry in (name for name in names if name.endswith("-cache")):
            if (last_use := entry.removesuffix("-cache") + "-atime") in names:
                continue
            if is_own:
                (folder / entry).unlink()
            else:
                # A program that sets no size limit writes no times, so this entry may be intact. An
                # empty file marks it as the oldest.
                (folder / last_use).touch()

"""Folders that are made once, whole or not at all, by one process at a time."""

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from meshformer.config.errors import MeshformerError
from meshformer.config.files import sync


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "meshformer")


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other processes out of a folder. A read-only one cannot change and needs no lock."""
    from filelock import FileLock

    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MeshformerError(
            f"cannot create {folder}: {error.strerror}. Choose another --data_dir."
        ) from error
    with FileLock(folder / ".lock") if os.access(folder, os.W_OK) else contextlib.nullcontext():
        yield


def make_once(folder: Path, write: Callable[[Path], object]) -> None:
    """Has `write` fill the folder unless it exists. The caller holds the lock of its parent."""
    if folder.is_dir():
        return
    partial = folder.with_name(f"{folder.name}.partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)  # What a killed process left.
        partial.mkdir()
        write(partial)
        for path in partial.iterdir():
            sync(path)
        partial.rename(folder)
        sync(folder.parent)
    except OSError as error:
        if error.filename and not str(error.filename).startswith(str(folder.parent)):
            raise MeshformerError(f"cannot use {error.filename}: {error.strerror}.") from error
        raise MeshformerError(
            f"cannot write {folder}: {error.strerror or error}. Make room there, or choose "
            "another --data_dir."
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)

"""Folders that are made once, whole or not at all, by one process at a time."""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from meshformer.config.errors import MeshformerError
from meshformer.config.files import sync
from meshformer.config.locks import holding


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "meshformer")


def digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other processes out of a folder. A read-only one cannot change and needs no lock."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MeshformerError(
            f"cannot create {folder}: {error.strerror}. Choose another --data_dir."
        ) from error
    lock = holding(folder, wait=True) if os.access(folder, os.W_OK) else contextlib.nullcontext()
    with lock as is_alone:
        # What a killed process left.
        for partial in folder.glob("*.partial") if is_alone else ():
            shutil.rmtree(partial, ignore_errors=True)
        yield


def make_once(folder: Path, write: Callable[[Path], object]) -> None:
    """Has `write` fill the folder unless it exists. The caller holds the lock of its parent."""
    if folder.is_dir():
        return
    partial = folder.with_name(f"{folder.name}.{uuid.uuid4().hex}.partial")
    try:
        partial.mkdir()
        write(partial)
        for path in partial.iterdir():
            sync(path)
        # Where there are no locks, another process may have been faster.
        if not folder.is_dir():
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

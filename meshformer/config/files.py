"""Stored files: written whole or not at all, and read with their format version."""

import contextlib
import errno
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from meshformer.config.errors import MeshformerError

MAX_JSON_BYTES = 256 * 2**20
# With one slash too, since `Path` folds the two.
_URL = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)


def local_path(path: str | Path) -> Path:
    if _URL.match(str(path)):
        raise MeshformerError(
            f"{re.sub(':/+', '://', str(path), count=1)} is a URL, and only local paths are read "
            "and written. Mount the bucket, or copy the files to a disk."
        )
    return Path(os.path.expanduser(path))


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on disk."""
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP)):
            raise
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as file:
        file.write(data)


def write_safetensors(path: Path, arrays: Mapping[str, Any], **metadata: str) -> None:
    """With the mode of any other new file. The library gives its own 0600, whatever the umask."""
    import safetensors.numpy

    path.touch()
    mode = path.stat().st_mode
    safetensors.numpy.save_file(dict(arrays), path, metadata or None)
    if path.stat().st_mode != mode:
        path.chmod(mode)


def write_json(path: Path, document: dict[str, Any], version: int) -> None:
    text = json.dumps({"format_version": version, **document}, indent=1)
    write_atomically(path, f"{text}\n".encode())


def read_json(path: Path, version: int | None = None) -> dict[str, Any]:
    """The object in a file. With `version`, its format must be that one or an earlier one."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise MeshformerError(f"it is larger than {MAX_JSON_BYTES >> 20} MiB")
        document = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise MeshformerError(f"cannot read {path}: {reason}.") from error
    if not isinstance(document, dict):
        raise MeshformerError(f"cannot read {path}: it holds no JSON object.")
    if version is not None:
        found = document.get("format_version")
        if not isinstance(found, int) or found < 1:
            raise MeshformerError(f"{path} has no format_version, so meshformer did not write it.")
        if found > version:
            raise NewerFormatError(
                f"{path} has format {found}, and this release reads up to {version}. "
                "Upgrade meshformer."
            )
    return document


class NewerFormatError(MeshformerError):
    """A file is not damaged, but comes from a later release."""

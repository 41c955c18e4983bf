"""Files from the web, fetched once and checked."""

import hashlib
import logging
import os
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from meshformer.config.errors import MeshformerError

logger = logging.getLogger(__name__)

RETRY_DELAYS = (1.0, 4.0, 10.0)
_TIMEOUT = 30.0
_BLOCK_SIZE = 2**16


@dataclass(frozen=True)
class Download:
    """`unpacked_sha256` lets a .gz file's unpacked copy stand in for it."""

    url: str
    sha256: str
    unpacked_sha256: str | None = None

    def fetch(self, tmp_dir: str | Path) -> Path:
        """The file in `tmp_dir`, downloaded unless it is there already."""
        *_, parent, name = self.url.split("/")
        destination = Path(tmp_dir, name)
        copies = {name.removesuffix(".gz"): self.unpacked_sha256, name: self.sha256}
        # A copy of the source's own tree has the file one folder down.
        for folder in (Path(tmp_dir), Path(tmp_dir, parent)):
            for copy, sha256 in copies.items():
                if sha256 and (folder / copy).is_file() and _sha256(folder / copy) == sha256:
                    return folder / copy
        if destination.exists():
            raise MeshformerError(
                f"{destination} is not the file that {self.url} serves: its SHA-256 differs. "
                "Delete it, or choose another --tmp_dir."
            )

        partial = destination.with_name(f".{name}.{uuid.uuid4().hex}.partial")
        try:
            destination.parent.mkdir(parents=True, exist_ok=True)
            partial.touch()
        except OSError as error:
            raise MeshformerError(
                f"cannot download {name} to {tmp_dir}: {error.strerror}. Choose another --tmp_dir."
            ) from error
        try:
            self._download_with_retries(partial, destination)
            os.replace(partial, destination)
        finally:
            partial.unlink(missing_ok=True)
        return destination

    def _download_with_retries(self, partial: Path, destination: Path) -> None:
        from http.client import HTTPException
        from urllib.error import HTTPError

        for delay in (*RETRY_DELAYS, None):
            try:
                self._download(partial, destination.name)
                if _sha256(partial) == self.sha256:
                    return
                reason = "what arrived has the wrong SHA-256"
            except (OSError, HTTPException) as error:
                reason = str(error)
                if isinstance(error, HTTPError) and error.code in (401, 403, 404, 410):
                    break
            if delay is not None:
                logger.warning("%s: %s. Trying again in %g s.", self.url, reason, delay)
                time.sleep(delay)
        raise MeshformerError(
            f"cannot download {self.url}: {reason}. Fetch it another way and save it as "
            f"{destination}, or name a folder that holds it with --tmp_dir."
        )

    def _download(self, path: Path, label: str) -> None:
        from urllib.request import urlopen

        from rich.console import Console
        from rich.progress import DownloadColumn, Progress

        logger.info("Downloading %s.", self.url)
        console = Console(stderr=True)
        columns = (*Progress.get_default_columns(), DownloadColumn())
        bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
        with urlopen(self.url, timeout=_TIMEOUT) as response, open(path, "wb") as file, bar:
            task = bar.add_task(label, total=getattr(response, "length", None))
            while block := response.read(_BLOCK_SIZE):
                file.write(block)
                bar.advance(task, len(block))


def _sha256(path: Path) -> str:
    content = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(_BLOCK_SIZE):
            content.update(block)
    return content.hexdigest()

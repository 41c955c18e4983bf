"""A run's folder: which files are the run's own, its lock, its settings and its log of metrics."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from meshformer import process
from meshformer.checkpoint import migrate, open_store
from meshformer.checkpoint.pretrained import Pretrained
from meshformer.checkpoint.settings import FORMAT_VERSION, RunSettings
from meshformer.data import Vocabulary, load_vocabulary
from meshformer.errors import MeshformerError, RunError
from meshformer.io.files import (
    AnyPath,
    append_bytes,
    as_path,
    read_json,
    write_atomically,
    write_json,
)
from meshformer.io.guards import LEASE_FOLDER, identity
from meshformer.io.lease import leasing
from meshformer.io.locks import holding

# What a run.yaml of ours begins with. The number of its format follows.
REQUEST_HEADER = "# Written by meshformer, format "
_OWN_FILE = re.compile(
    r"(meshformer_)?(hparams\.json|run\.yaml)|metrics\.jsonl|\.lock"
    r"|(wandb|mlflow)_(run|evaluator)\.json"
    r"|(checkpoints|pretrained|programs|\.lease)/.*|(train|eval)/events\.out\..*"
)


def json_line(record: Mapping[str, Any]) -> str:
    """A record as one line of JSON, with null in the place of NaN and infinity."""
    is_bad = lambda value: isinstance(value, float) and not math.isfinite(value)  # noqa: E731
    return json.dumps({name: None if is_bad(value) else value for name, value in record.items()})


def _is_record(x: object) -> bool:
    kinds = {"step": int, "split": str, "loss": int | float | None}
    return isinstance(x, dict) and all(isinstance(x.get(n, ...), k) for n, k in kinds.items())


def is_request(path: AnyPath) -> bool:
    """Whether a file is a run.yaml that we wrote, and not a user's own."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(REQUEST_HEADER)) == REQUEST_HEADER.encode()


def _files_beside(
    vocabulary: Vocabulary | None, pretrained: Pretrained | None
) -> dict[str, Callable[[], bytes]]:
    """The files of a vocabulary and a pretrained model, as functions that return their bytes."""
    stored = vocabulary.stored_files() if vocabulary else {}
    files: dict[str, Callable[[], bytes]] = {
        name: functools.partial(bytes, content) for name, content in stored.items()
    }
    return files | (pretrained.stored_files() if pretrained else {})


class RunFolder:
    def __init__(self, path: str | AnyPath) -> None:
        self.path = as_path(path)
        self.checkpoints = open_store(self.path / "checkpoints")
        self._settings, self._metrics = self.path / "hparams.json", self.path / "metrics.jsonl"
        # A run that goes on in Tensor2Tensor's folder leaves that program's files as they are.
        try:
            has_indexes = any(self.path.glob("*.index"))
        except OSError as error:
            raise RunError(
                f"cannot list {self.path}: {error.strerror}. Check its name, the credentials and "
                "the connection."
            ) from error
        self.began_in_t2t = (
            has_indexes
            and self._settings.is_file()
            and "format_version" not in read_json(self._settings)
        )
        if self.began_in_t2t:
            self._settings = self.path / "meshformer_hparams.json"

    @property
    def identity(self) -> str:
        """A name for this folder that is the same however its path is spelled."""
        return identity(self.path)

    def exists(self) -> bool:
        return self._settings.exists()

    def has_begun(self) -> bool:
        """Whether a trainer has used this folder, even if it died before writing settings."""
        return self.exists() or any((self.path / x).exists() for x in (".lock", LEASE_FOLDER))

    def holds_run(self) -> bool:
        """Whether the settings are there and are ours, and not another program's hparams.json."""
        return self.exists() and b'"format_version"' in self._settings.read_bytes()

    @property
    def request_file(self) -> AnyPath:
        """Where the run's flags are kept: in run.yaml, unless that name is taken."""
        usual, other = self.path / "run.yaml", self.path / "meshformer_run.yaml"
        return other if is_request(other) or (usual.exists() and not is_request(usual)) else usual

    @functools.cached_property
    def vocabulary(self) -> Vocabulary | None:
        return load_vocabulary(self.path)

    def read_settings(self) -> RunSettings:
        if self.began_in_t2t and not self.exists():
            raise MeshformerError(
                f"{self.path} is Tensor2Tensor's, and holds no checkpoint of ours yet."
            )
        if not self.exists():
            raise MeshformerError(f"{self.path} is not a run's folder: it has no hparams.json.")
        document = read_json(self._settings, FORMAT_VERSION)
        request = self.request_file if is_request(self.request_file) else None
        try:
            document = migrate.upgrade_settings(document, request, lambda: self.vocabulary)
            return RunSettings.from_json(document, self.path)
        except (KeyError, TypeError, AttributeError, MeshformerError) as error:
            raise MeshformerError(f"cannot read {self._settings}: {error}") from error

    def write(self, settings: RunSettings, vocabulary: Vocabulary | None) -> None:
        """Writes the settings, after the files that they need. Call `require_free` first."""
        with self.writing():
            for name, make in _files_beside(vocabulary, settings.pretrained).items():
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                write_atomically(self.path / name, make())
            write_json(self._settings, settings.to_json(), FORMAT_VERSION)
        self.vocabulary = vocabulary or self.vocabulary

    def _own_files(self) -> set[str]:
        """The names of the files that depend on this run's vocabulary and its pretrained model."""
        if not self.exists():
            return set()
        return set(_files_beside(self.vocabulary, self.read_settings().pretrained))

    def require_free(
        self, vocabulary: Vocabulary | None = None, pretrained: Pretrained | None = None
    ) -> None:
        """Refuses a folder in which a run would replace or delete a file that is not its own."""
        if self.path.is_file():
            raise MeshformerError(f"{self.path} is a file. Name a folder for the run.")
        taken = [x for x in ("checkpoints", "train", "eval") if (self.path / x).is_file()]
        if self.request_file.exists() and not is_request(self.request_file):
            taken.append(self.request_file.name)
        if self.exists() and not self.holds_run():
            taken.append(self._settings.name)
        elif not self.exists():
            taken += [f"checkpoints/{name}" for name in self.checkpoints.names_in_use()]
            # Callbacks may log here before the run has settings.
            if self._metrics.exists() and self._metrics.stat().st_size and not self.read_metrics():
                taken.append(self._metrics.name)
        own = self._own_files() if not taken and (vocabulary or pretrained) else set()
        for name, make in _files_beside(vocabulary, pretrained).items():
            path = self.path / name
            if (
                name not in own
                and path.exists()
                and not (path.is_file() and path.read_bytes() == make())
            ):
                taken.append(name)
        if taken:
            raise self._taken(taken)

    def require_own_log(self) -> None:
        """Refuses a metrics.jsonl that predates the run, since starting would overwrite it."""
        if not self.exists() and self._metrics.exists():
            raise self._taken([self._metrics.name])

    def _taken(self, names: list[str]) -> MeshformerError:
        return MeshformerError(
            f"{self.path} holds {', '.join(names[:5])}, which a run would replace and did not "
            "write. Choose another --output_dir, or move that away."
        )

    def owns(self, path: Path) -> bool:
        """Whether a file in or below this folder, by its resolved path, belongs to the run."""
        name = path.relative_to(self.identity).as_posix()
        return bool(_OWN_FILE.fullmatch(name)) or name in self._own_files()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise RunError(
                f"cannot write to {self.path}: {error.strerror}. Checkpoints are left as they were."
            ) from error

    @contextlib.contextmanager
    def locked(self) -> Iterator[int | None]:
        """Locks the folder against a second trainer, with `flock` or else with a lease.

        It yields the lease's number, or None if `flock` is used.
        """
        path, lease = self.path, None
        with contextlib.ExitStack() as stack:
            with self.writing():
                try:
                    if not (isinstance(path, Path) and stack.enter_context(holding(path, False))):
                        lease = stack.enter_context(leasing(path, process.worker_timeout()))
                except BlockingIOError as error:
                    raise MeshformerError(
                        f"another trainer is running in {path}. {error.strerror}. Wait for it, or "
                        "choose another --output_dir. --schedule=continuous_eval may run beside it."
                    ) from None
            yield lease

    def append_metrics(self, step: int, split: str, metrics: Mapping[str, Any]) -> None:
        line = json_line({"step": step, "split": split, **metrics}) + "\n"
        with self.writing():
            append_bytes(self._metrics, line.encode())

    def read_metrics(self) -> list[dict[str, Any]]:
        records = []
        for line in self._metrics.read_bytes().splitlines() if self._metrics.exists() else ():
            # A crash can leave half a line.
            with contextlib.suppress(ValueError, RecursionError):
                records.append(json.loads(line))
        return list(filter(_is_record, records))

    def forget_metrics_after(self, step: int) -> None:
        """Drops the metrics logged after `step`, since a resumed run repeats those steps."""
        if self._metrics.exists():
            lines = [json_line(r) + "\n" for r in self.read_metrics() if r["step"] <= step]
            with self.writing():
                write_atomically(self._metrics, "".join(lines).encode())

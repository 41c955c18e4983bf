"""A run's checkpoints. One is written under a hidden name, and exists once it has been renamed."""

import contextlib
import logging
import math
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshformer.checkpoint.index import (
    FILE_NAME,
    FORMAT_VERSION,
    DamagedCheckpointError,
    frozen_folder_name,
    read_error,
    read_index,
    write_index,
)
from meshformer.checkpoint.reader import Checkpoint
from meshformer.checkpoint.writer import write_error
from meshformer.config.errors import MeshformerError
from meshformer.config.files import read_json, sync

log = logging.getLogger(__name__)


def _costs(state: dict[str, Any]) -> dict[str, float]:
    """A checkpoint's metrics, such that lower is better. The run went by the last of them."""
    costs = {"loss": state.get("eval_loss")}
    if metric := state.get("eval_metric"):
        costs[metric["name"]] = metric["value"] * (-1 if metric["best"] == "max" else 1)
    return {name: x for name, x in costs.items() if isinstance(x, float) and math.isfinite(x)}


class CheckpointStore:
    def __init__(self, root: Path) -> None:
        self.root = root

    def folder(self, step: int) -> Path:
        return self.root / f"step-{step:08}"

    def partial_folder(self, step: int) -> Path:
        return self.root / f".step-{step:08}.partial"

    def steps(self) -> list[int]:
        try:
            names = [re.fullmatch(r"step-(\d{8,})", name) for name in os.listdir(self.root)]
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise read_error(self.root, self.root, error) from error
        return sorted(int(name[1]) for name in names if name)

    def open(self, step: int) -> Checkpoint:
        if step not in (steps := self.steps()):
            listed = ", ".join(map(str, steps)) or "none"
            raise MeshformerError(
                f"{self.root} has no checkpoint of step {step}. It has: {listed}."
            )
        return Checkpoint(self.folder(step))

    def best_step(self) -> int | None:
        """The checkpoint with the best value of what the latest evaluation went by, if any."""
        results: dict[int, dict[str, float]] = {}
        for step in self.steps():
            with contextlib.suppress(DamagedCheckpointError):
                if costs := _costs(read_index(self.folder(step)).state):
                    results[step] = costs
        if not results:
            return None
        *_, metric = results[max(results)]
        steps = [step for step in results if metric in results[step]]
        return min(steps, key=lambda step: (results[step][metric], results[step].get("loss", 0)))

    def _tensors(self, partial: Path, workers: int) -> dict[str, Any]:
        """From the lists that all workers have written, which are then removed."""
        tensors: dict[str, Any] = {}
        for part in (partial / f"worker-{worker:05}.json" for worker in range(workers)):
            if not part.exists():
                raise MeshformerError(f"{part} is missing. All workers must share {self.root}.")
            for name, entry in read_json(part, FORMAT_VERSION)["tensors"].items():
                tensors.setdefault(name, {**entry, "pieces": []})["pieces"] += entry["pieces"]
            part.unlink()
        return tensors

    def frozen_partial_folder(self, step: int) -> Path:
        return self.partial_folder(step) / "frozen"

    def has_frozen(self, name: str) -> bool:
        return (self.root / name / FILE_NAME).exists()

    def commit_frozen(self, step: int, workers: int) -> str:
        """Gives the frozen weights a folder of their own, which later checkpoints can name too."""
        partial = self.frozen_partial_folder(step)
        try:
            tensors = self._tensors(partial, workers)
            (final := self.root / frozen_folder_name(tensors)).mkdir(exist_ok=True)
            for file in list(partial.iterdir()):
                file.replace(final / file.name)
            write_index(final, 0, {}, tensors)
            sync(final)
            partial.rmdir()
        except OSError as error:
            raise write_error(partial.parent, error) from error
        return final.name

    def commit(self, step: int, state: dict[str, Any], workers: int) -> None:
        """Makes a checkpoint of the parts that all workers have finished writing."""
        partial, final = self.partial_folder(step), self.folder(step)
        try:
            write_index(partial, step, state, self._tensors(partial, workers))
            sync(partial)
            if final.exists():
                final.rename(self._replaced(step))
            partial.rename(final)
            sync(self.root)
        except OSError as error:
            raise write_error(partial, error) from error
        shutil.rmtree(self._replaced(step), ignore_errors=True)

    def _replaced(self, step: int) -> Path:
        return self.root / f".step-{step:08}.replaced"

    def prune(self, keep: int) -> None:
        """Keeps the newest `keep` (all, if 0) and the best."""
        with self._removing():
            old = self.steps()[:-keep]
            for step in set(old) - {self.best_step()} if old else ():
                # Renamed first, so that no reader finds half of it.
                with self._removing():
                    self.folder(step).rename(self.partial_folder(step))
        unused = {*self.root.glob(".step-*.partial")}
        if frozen := set(self.root.glob("frozen-*")):
            with self._removing():
                named = {read_index(self.folder(step)).frozen for step in self.steps()}
                unused |= {folder for folder in frozen if folder.name not in named}
        for folder in unused:
            with self._removing():
                shutil.rmtree(folder)

    @contextlib.contextmanager
    def _removing(self) -> Iterator[None]:
        """On NFS, a file that another machine has open cannot be removed yet."""
        try:
            yield
        except (OSError, MeshformerError) as error:
            log.warning(f"an old checkpoint stays until a later save: {error}")

    def set_aside(self, step: int) -> None:
        """Keeps a damaged checkpoint for inspection, under a name that is never read."""
        damaged = self.folder(step).with_suffix(".damaged")
        shutil.rmtree(damaged, ignore_errors=True)
        self.folder(step).rename(damaged)

    def clean_up(self) -> None:
        """Mends what a crash left behind. Only for the holder of the run's lock."""
        for folder in self.root.glob(".step-*"):
            final = self.root / folder.stem.lstrip(".")
            if folder.suffix == ".replaced" and not final.exists():
                folder.rename(final)
            else:
                with self._removing():
                    shutil.rmtree(folder)

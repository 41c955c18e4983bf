"""The files that `meshformer plan` writes: a page, a config file and a Slurm script."""

import logging
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from meshformer.checkpoint.run_folder import RunFolder
from meshformer.config.run_config import RunConfig
from meshformer.errors import MeshformerError
from meshformer.interop.huggingface.files import INDEX_FILE, WEIGHTS_FILE
from meshformer.io.files import as_path, create_exclusively, write_atomically
from meshformer.runs.config_file import as_yaml
from meshformer.runs.planned import lacking_flags, train_command

if TYPE_CHECKING:
    from meshformer.planning import Duration, Plan

log = logging.getLogger(__name__)

_CONFIG_HEADER = """\
# Written by `meshformer plan`. Each key is a flag of `meshformer train`.
# Run it with `meshformer train --config=FILE`. Flags on the command line win over these.
"""


@dataclass(frozen=True)
class PlanFiles:
    """The paths that a plan is written to. Only `overwrite` replaces a file that is no page."""

    html: Path | None
    config: Path | None
    slurm: Path | None
    overwrite: bool

    def check(self, run: RunConfig) -> None:
        """Refuses paths that cannot be written, before the slow search starts."""
        named = {"--html": self.html, "--write_config": self.config, "--write_slurm": self.slurm}
        taken = {}
        if run.output_dir and isinstance(own := RunFolder(run.output_dir).request_file, Path):
            taken[own.resolve()] = "the run in --output_dir"
        for flag, path in named.items():
            if not path:
                continue
            if not path.parent.is_dir():
                raise MeshformerError(
                    f"{flag} names the folder {path.parent}, which does not exist."
                )
            if (other := taken.setdefault(path.resolve(), flag)) != flag:
                raise MeshformerError(f"{other} writes {path} too. Give {flag} another name.")
            exists = path.exists() or path.is_symlink()
            if exists and not self.overwrite and (flag != "--html" or _holds_other_work(path)):
                raise MeshformerError(
                    f"{path} exists. Give {flag} another name, or add --overwrite to replace it."
                )
        if run.problem and run.train_data:
            raise MeshformerError("--problem and --train_data both name the data. Give only one.")
        if self.slurm and (lacking := lacking_flags(run.specified())):
            raise MeshformerError(
                f"--write_slurm needs {' and '.join(lacking)}, or the job would fail when it "
                "starts. Give paths as the cluster sees them: they need not exist here."
            )

    def next_step(self, flags: dict[str, Any]) -> tuple[str, str]:
        """An instruction for the user, and the command that trains with `flags`."""
        lacking = " and ".join(lacking_flags(flags))
        instruction = f"add {lacking} to this command" if lacking else "run"
        command = (
            shlex.join(["sbatch", str(self.slurm)])
            if self.slurm
            else train_command(flags, self.config)
        )
        return f"To train with this plan, {instruction}:", command

    def write_page(self, text: str) -> None:
        assert self.html
        try:
            self.html.write_text(text, encoding="utf-8", errors="replace")
        except OSError as error:
            raise MeshformerError(f"cannot write {self.html}: {error.strerror}.") from None

    def write_run(self, flags: dict[str, Any], plan: "Plan", duration: "Duration | None") -> None:
        """Writes the config file and the script, if they were asked for."""
        from meshformer.planning import slurm

        if not (paths := [str(path) for path in (self.config, self.slurm) if path]):
            return
        if plan.missing:
            raise MeshformerError(
                f"the plan does not fit in memory, so {' and '.join(paths)} cannot be written. "
                "Plan with more --devices, or with a smaller batch_size or max_length."
            )
        if model := flags.get("warm_start_from"):
            _warn_without_weights(model)
        if self.config:
            self._write(self.config, _CONFIG_HEADER + as_yaml(flags))
        if self.slurm:
            name, command = as_path(flags["output_dir"]).name, train_command(flags, self.config)
            self._write(self.slurm, slurm.script(plan, duration, name, command))

    def _write(self, path: Path, text: str) -> None:
        write = write_atomically if self.overwrite else create_exclusively
        try:
            write(path, text.encode(errors="surrogateescape"))
        except OSError as error:
            raise MeshformerError(f"cannot write {path}: {error.strerror}.") from None
        log.info(f"Wrote {path}.")


def _holds_other_work(path: Path) -> bool:
    """Whether a file holds anything but the page of a plan, which the next plan may replace."""
    if not (path.is_file() and os.access(path, os.R_OK)):
        return path.is_file()
    with path.open("rb") as file:
        start = file.read(1024)
    return bool(start) and not (start.startswith(b"<!doctype html>") and b"<title>Plan " in start)


def _warn_without_weights(model: str) -> None:
    folder = as_path(model)
    has_weights = any((folder / name).is_file() for name in (WEIGHTS_FILE, INDEX_FILE))
    if folder.is_dir() and not (has_weights or RunFolder(folder).exists()):
        log.warning(
            f"{folder} holds no weights, and `train` needs them. Put them there, or set "
            "warm_start_from to the model's hub name."
        )

"""Writes a run's model for other programs."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from meshformer.checkpoint.run_folder import RunFolder
from meshformer.config.options import Origin
from meshformer.config.run_config import FLAGS, RunConfig
from meshformer.errors import MeshformerError, RunError, either
from meshformer.io.files import AnyPath, as_path, staged
from meshformer.io.progress import Activity
from meshformer.runs.opening import open_run, source_of
from meshformer.tracebacks import shortening_tracebacks
from meshformer.training.restoring import Purpose

FORMATS = ("huggingface", "peft", "saved_model")
# The file of each format that its readers open first.
_ENTRIES = ("config.json", "adapter_config.json", "saved_model.pb")
# An export needs none of the devices that the model was trained on. Its rows stand alone, and it
# has no loss.
_ONE_DEVICE: dict[str, Any] = {
    "mesh_impl": "simd",
    "mesh_shape": "",
    "layout": "",
    "storage_layout": "",
    "outer_batch_size": 0,
    "num_microbatches": 1,
    "stateful": False,
    "task": "",
}


@shortening_tracebacks
def export(
    output_dir: str | Path, export_dir: str | Path, *, format: str = "saved_model", **flags: Any
) -> int:
    """Runs `meshformer export` into a new or empty folder, and returns the exported step."""
    config = RunConfig.of(flags | {"output_dir": output_dir}, FLAGS["export"])
    return run_export(config, as_path(export_dir), format)


def run_export(config: RunConfig, folder: AnyPath, format: str) -> int:
    if format not in FORMATS:
        raise MeshformerError(f"format must be {either(FORMATS)}, not {format!r}.")
    if folder.is_dir() and any(folder.iterdir()):
        raise MeshformerError(f"{folder} is not empty. Delete it, or name a new --export_dir.")
    if format == "saved_model":
        from meshformer.interop.saved_model import export_saved_model

        trainer, source = open_run(config, needs_loss=False, **_ONE_DEVICE)
        source.restore(trainer, Purpose.DECODING)
        with _whole_or_nothing(folder) as partial, Activity("Exporting"):
            export_saved_model(trainer, partial)
        return trainer.step

    from meshformer.interop.huggingface.card import CARD_FILE, ModelCard, own_log
    from meshformer.interop.huggingface.export import Exporter

    source, _ = source_of(config)
    hparams = source.hparams(config.hparams, keeps_mesh=True)
    exporter = Exporter(source, hparams.assign(Origin.DERIVED, **_ONE_DEVICE))
    with _whole_or_nothing(folder) as partial, Activity("Exporting"):
        write = exporter.write_adapter if format == "peft" else exporter.write_model
        step = write(partial)
        log = own_log(RunFolder(str(config.output_dir)), step)
        # The folder was empty at first, but a large export leaves a user time to write a card.
        if not (folder / CARD_FILE).exists():
            ModelCard(partial, str(folder.absolute()), source.settings, step, log).write()
    return step


@contextlib.contextmanager
def _whole_or_nothing(folder: AnyPath) -> Iterator[Path]:
    from meshformer.compat import tf

    try:
        with _renamed(folder) if isinstance(folder, Path) else staged(folder, _ENTRIES) as partial:
            yield partial
    except (OSError, SafetensorError, tf.errors.ResourceExhaustedError) as error:
        raise RunError(f"cannot write {folder}: {error}.") from error


@contextlib.contextmanager
def _renamed(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder, whose files move to `folder` once all are written.

    A folder that exists is filled and not replaced, since a shell may be in it.
    """
    folder = folder.resolve()
    exists, name = folder.is_dir(), f".{folder.name}.{os.getpid()}.partial"
    partial = folder / name if exists else folder.with_name(name)
    try:
        partial.mkdir(parents=True)
        yield partial
        if not exists:
            partial.replace(folder)
        for path in sorted(partial.iterdir(), key=lambda x: x.name in _ENTRIES) if exists else ():
            path.replace(folder / path.name)
    finally:
        shutil.rmtree(partial, ignore_errors=True)

"""Writes a run's model for other programs."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from meshformer.config.errors import MeshformerError, RunError, either
from meshformer.config.files import local_path
from meshformer.runs.flags import Overrides, data_spec
from meshformer.runs.opening import open_run

FORMATS = ("huggingface", "saved_model")
# An export needs none of the devices that the model was trained on. Its rows stand alone.
_ONE_DEVICE: dict[str, Any] = {
    "mesh_impl": "simd",
    "mesh_shape": "",
    "layout": "",
    "storage_layout": "",
    "outer_batch_size": 0,
    "num_microbatches": 1,
    "stateful": False,
}


def export(
    output_dir: str | Path,
    export_dir: str | Path,
    *,
    format: str = "saved_model",
    hparams: Overrides = "",
    checkpoint_step: int | None = None,
    t2t_usr_dir: str | Path | None = None,
    **data: Any,
) -> int:
    """`meshformer export`, into a new or empty folder. Gives the step that was exported."""
    folder = local_path(export_dir)
    if format not in FORMATS:
        raise MeshformerError(f"format must be {either(FORMATS)}, not {format!r}.")
    if folder.is_dir() and any(folder.iterdir()):
        raise MeshformerError(f"{folder} is not empty. Delete it, or name a new --export_dir.")

    from meshformer.interop.huggingface.export import export_huggingface
    from meshformer.interop.saved_model import export_saved_model

    trainer, source = open_run(
        output_dir, hparams, data_spec(data), checkpoint_step, t2t_usr_dir, **_ONE_DEVICE
    )
    source.restore(trainer, weights_only=True)
    with _whole_or_nothing(folder) as partial:
        (export_huggingface if format == "huggingface" else export_saved_model)(trainer, partial)
    return trainer.step


@contextlib.contextmanager
def _whole_or_nothing(folder: Path) -> Iterator[Path]:
    from meshformer.compat import tf

    folder = folder.resolve()
    partial = folder.with_name(f".{folder.name}.{os.getpid()}.partial")
    try:
        partial.mkdir(parents=True)
        yield partial
        partial.replace(folder)
    except (OSError, SafetensorError, tf.errors.ResourceExhaustedError) as error:
        raise RunError(f"cannot write {folder}: {error}.") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)

"""meshformer export"""

import json
from pathlib import Path
from typing import Any

import click

import meshformer as mf
from meshformer.cli.command import say
from meshformer.cli.data_flags import vocabulary_flags
from meshformer.cli.flags import (
    hparams_flag,
    json_flag,
    output_dir_flag,
    run_usr_dir_flag,
    step_flag,
)
from meshformer.cli.t2t_flags import T2TCommand


@click.command("export", cls=T2TCommand)
@output_dir_flag
@click.option(
    "--export_dir",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="A new or empty folder for the result.",
)
@click.option(
    "--format",
    type=click.Choice(["huggingface", "peft", "saved_model"]),
    default="saved_model",
    show_default=True,
    help="A model for transformers, a LoRA adapter for peft, or a SavedModel for TensorFlow.",
)
@hparams_flag
@step_flag
@vocabulary_flags
@run_usr_dir_flag
@json_flag
def command(export_dir: Path, as_json: bool, **flags: Any) -> None:
    """Write a model for transformers or peft, or as a SavedModel."""
    step = mf.export(export_dir=export_dir, **flags)
    report = {"step": step, "format": flags["format"], "export_dir": str(export_dir)}
    say(json.dumps(report) if as_json else f"Exported step {step} to {export_dir}.")

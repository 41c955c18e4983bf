"""meshformer train"""

from pathlib import Path
from typing import Any

import click

import meshformer as mf
from meshformer.checkpoint.run_folder import json_line
from meshformer.cli.command import say
from meshformer.cli.data_flags import data_flags
from meshformer.cli.evaluate import eval_metric_flag, show_metrics
from meshformer.cli.flags import (
    Flag,
    combined,
    hparams_flag,
    json_flag,
    precompiled_flag,
    run_usr_dir_flag,
    switch,
)
from meshformer.cli.listing import show_registry
from meshformer.cli.t2t_flags import T2TCommand
from meshformer.cli.workers import worker_flags
from meshformer.runs import usr_dir
from meshformer.runs.flags import SCHEDULES, TrainFlags
from meshformer.runs.signals import Interrupted


def _count(name: str, text: str, low: int = 1) -> Flag:
    default = getattr(TrainFlags, name.lstrip("-"))
    return click.option(
        name, type=click.IntRange(low), default=default, show_default=True, metavar="N", help=text
    )


training_flags = combined(
    click.option("--config", metavar="FILE", help="Flags in a YAML file. Those given here win."),
    click.option(
        "--output_dir",
        type=click.Path(file_okay=False, path_type=Path),
        help="The run's folder. The same command resumes it.",
    ),
    click.option(
        "--hparams_set", metavar="NAME", help="A named set; `meshformer list` shows them."
    ),
    hparams_flag,
    click.option("--model", metavar="NAME", help="A registered model. Default: mtf_transformer."),
    data_flags,
    _count("--train_steps", "The step to reach. Default: the set's train_steps.", low=0),
    click.option("--epochs", type=float, metavar="N", help="Stop after N passes over the data."),
    _count("--eval_steps", "Most batches in an evaluation."),
    _count("--local_eval_frequency", "Steps between evaluations and checkpoints."),
    _count("--log_step_count_steps", "Steps between lines of the log."),
    _count(
        "--keep_checkpoint_max",
        "Checkpoints kept beside the best; 0 keeps all. Default: 20, or what the run had.",
        low=0,
    ),
    eval_metric_flag,
    _count("--eval_early_stopping_steps", "Stop after this many steps without a better metric."),
    click.option(
        "--eval_timeout_mins",
        type=float,
        default=TrainFlags.eval_timeout_mins,
        show_default=True,
        help="How long continuous_eval waits for a checkpoint; below 0, for ever.",
    ),
    click.option(
        "--schedule", type=click.Choice(SCHEDULES), default=SCHEDULES[0], help="What to do."
    ),
    click.option(
        "--random_seed", type=int, help="Seeds weights, dropout and data order. Default: 0."
    ),
    click.option(
        "--warm_start_from",
        metavar="SOURCE",
        help="Begin from a run, a Tensor2Tensor or Hugging Face folder, or a hub name.",
    ),
    switch(
        "--generate_data", "For Tensor2Tensor's scripts: missing data is always prepared.", False
    ),
    switch("--profile", "Write a TensorBoard trace of three steps."),
    precompiled_flag,
    run_usr_dir_flag,
)


@click.command("train", cls=T2TCommand)
@training_flags
@switch("--registry_help", "The same as `meshformer list`.")
@json_flag
@worker_flags
def command(registry_help: bool, as_json: bool, **flags: Any) -> int:
    """Train a model, or resume a run."""
    if registry_help:
        usr_dir.load(flags["t2t_usr_dir"])
        show_registry(as_json)
        return 0
    if "train" not in flags["schedule"]:
        mf.train(**flags, callbacks=_shows_evaluations(as_json))
        return 0
    try:
        trainer, status = mf.train(**flags), 0
    except Interrupted as stop:
        trainer, status = stop.trainer, 128 + stop.number
    if as_json and trainer.backend.cluster.is_chief:
        last = {name: values[-1] for name, values in trainer.history.history.items()}
        say(json_line({"step": trainer.step} | last))
    return status


def _shows_evaluations(as_json: bool) -> "mf.callbacks.Callback":
    class Show(mf.callbacks.Callback):
        def on_test_end(self, logs: dict[str, float]) -> None:
            show_metrics({"step": self.model.step} | logs, as_json)

    return Show()

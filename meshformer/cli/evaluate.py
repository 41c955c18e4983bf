"""meshformer eval"""

from collections.abc import Mapping
from typing import Any

import click

import meshformer as mf
from meshformer.backends import cluster_spec
from meshformer.checkpoint.run_folder import json_line
from meshformer.cli.command import say
from meshformer.cli.data_flags import data_flags
from meshformer.cli.flags import (
    hparams_flag,
    json_flag,
    output_dir_flag,
    precompiled_flag,
    run_usr_dir_flag,
    step_flag,
)
from meshformer.cli.t2t_flags import T2TCommand
from meshformer.cli.workers import worker_flags
from meshformer.runs.flags import EVAL_METRICS

eval_metric_flag = click.option(
    "--eval_metric",
    type=click.Choice(EVAL_METRICS),
    help="Reported too, and ranks checkpoints. Default: the run's own, or loss.",
)


def show_metrics(metrics: Mapping[str, float], as_json: bool) -> None:
    if cluster_spec().index == 0:
        width = max(22, *map(len, metrics))
        lines = (
            f"{n:{width}} {x:{',' if isinstance(x, int) else '.4f'}}" for n, x in metrics.items()
        )
        say(json_line(metrics) if as_json else "\n".join(lines))


@click.command("eval", cls=T2TCommand)
@output_dir_flag
@hparams_flag
@step_flag
@data_flags
@click.option("--eval_steps", type=click.IntRange(1), help="Most batches to read. Default: all.")
@eval_metric_flag
@precompiled_flag
@run_usr_dir_flag
@json_flag
@worker_flags
def command(as_json: bool, **flags: Any) -> None:
    """Report a run's loss, perplexity and accuracy."""
    show_metrics(mf.evaluate(**flags), as_json)

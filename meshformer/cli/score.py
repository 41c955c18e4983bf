"""meshformer score"""

from pathlib import Path
from typing import Any

import click

from meshformer.backends import cluster_spec
from meshformer.checkpoint.run_folder import json_line
from meshformer.cli.command import say
from meshformer.cli.data_flags import special_tokens_flag, table_flags, vocabulary_flags
from meshformer.cli.flags import (
    hparams_flag,
    json_flag,
    output_dir_flag,
    run_usr_dir_flag,
    step_flag,
)
from meshformer.cli.t2t_flags import T2TCommand
from meshformer.cli.workers import worker_flags


@click.command("score", cls=T2TCommand)
@output_dir_flag
@click.option(
    "--score_file",
    required=True,
    metavar="FILE",
    help="A table of pairs or conversations, or a language model's texts, one a line.",
)
@table_flags
@special_tokens_flag
@hparams_flag
@step_flag
@vocabulary_flags
@run_usr_dir_flag
@json_flag
@worker_flags
def command(
    output_dir: Path,
    score_file: str,
    hparams: str,
    checkpoint_step: int | None,
    checkpoint_path: str | None,
    t2t_usr_dir: Path | None,
    as_json: bool,
    **data: Any,
) -> None:
    """Give the log-probability of each target: a line of JSON for each."""
    from meshformer.runs.flags import chosen_step
    from meshformer.runs.scoring import scores

    step, lines = chosen_step(checkpoint_step, checkpoint_path), list[str]()
    for chunk in scores(output_dir, score_file, hparams, step, t2t_usr_dir, data):
        if as_json:
            lines += map(json_line, chunk)
        elif cluster_spec().index == 0:
            say("\n".join(map(json_line, chunk)))
    if as_json and cluster_spec().index == 0:
        say(f"[{', '.join(lines)}]")

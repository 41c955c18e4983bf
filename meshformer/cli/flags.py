"""Flags that several commands share."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from meshformer.config.options import merged
from meshformer.runs import usr_dir

# A decorator of a command.
Flag = Callable[[Any], Any]


def combined(*flags: Flag) -> Flag:
    return lambda command: functools.reduce(lambda x, flag: flag(x), reversed(flags), command)


def overrides_flag(name: str, text: str) -> Flag:
    def merge(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> str:
        return texts[0] if len(texts) == 1 else merged(*texts)

    return click.option(name, multiple=True, callback=merge, help=f"{text} May repeat.")


_usr_dir_flag = functools.partial(
    click.option,
    "--t2t_usr_dir",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder of Python that registers your own problems, sets, models or layers.",
)
# For a command that works on a run, which may bring its own folder.
run_usr_dir_flag = _usr_dir_flag()
usr_dir_flag = _usr_dir_flag(
    callback=lambda _, __, folder: usr_dir.load(folder), expose_value=False, is_eager=True
)
json_flag = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
hparams_flag = overrides_flag("--hparams", "Overrides, as 'mesh_shape=all:2,layout=batch:all'.")
output_dir_flag = click.option(
    "--output_dir",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The run's folder.",
)
step_flag = combined(
    click.option(
        "--checkpoint_step",
        type=click.IntRange(0),
        help="The checkpoint to use. Default: the newest that is whole.",
    ),
    click.option(
        "--checkpoint_path", metavar="best", help="Use the one with the best --eval_metric."
    ),
)


def switch(name: str, text: str, is_used: bool = True) -> Flag:
    """A boolean flag that, as in Tensor2Tensor, also takes `=true` or `=false`."""
    return click.option(
        name,
        type=bool,
        is_flag=False,
        flag_value=True,
        default=False,
        metavar="",
        help=text,
        expose_value=is_used,
    )


precompiled_flag = switch(
    "--precompiled", "Run the programs that `meshformer compile` stored. Needs no TensorFlow."
)

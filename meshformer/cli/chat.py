"""meshformer chat"""

import logging
import sys
from typing import Any

import click

from meshformer.cli.command import Command
from meshformer.cli.data_flags import vocabulary_flags
from meshformer.cli.flags import (
    hparams_flag,
    output_dir_flag,
    overrides_flag,
    precompiled_flag,
    run_usr_dir_flag,
    step_flag,
)
from meshformer.cli.workers import worker_flags
from meshformer.config.errors import printable
from meshformer.data import read_lines

log = logging.getLogger(__name__)

_CLEAR = "/clear"


@click.command("chat", cls=Command)
@output_dir_flag
@click.option("--system", metavar="TEXT", help="A system message to begin with.")
@overrides_flag("--decode_hparams", "As 'top_p=0.9,max_new_tokens=200'.")
@hparams_flag
@step_flag
@vocabulary_flags
@precompiled_flag
@run_usr_dir_flag
@worker_flags
def command(system: str | None, **flags: Any) -> None:
    """Talk to a language model: a line in, and its answer out as it is made."""
    from meshformer.runs.decoding import Decoder

    decoder = Decoder(**flags)
    decoder.check_chat()
    cluster, lines, is_typed = decoder.cluster, read_lines(sys.stdin.buffer), sys.stdin.isatty()
    if is_typed:
        log.info(f"Type a message and press Enter. {_CLEAR} begins anew, and Ctrl-D ends.")

    def next_line() -> str | None:
        if is_typed and cluster.is_chief:
            print("> ", end="", file=sys.stderr, flush=True)
        return cluster.exchange(next(lines, None) if cluster.is_chief else None)[0]

    def write(text: str) -> None:
        if cluster.is_chief:
            sys.stdout.buffer.write((printable(text) if sys.stdout.isatty() else text).encode())
            sys.stdout.buffer.flush()

    first = [{"role": "system", "content": system}] if system else []
    history = list(first)
    while (line := next_line()) is not None:
        if line.strip() == _CLEAR:
            history = list(first)
        elif line.strip():
            history.append({"role": "user", "content": line})
            history.append({"role": "assistant", "content": decoder.chat(history, write)})
            write("\n")

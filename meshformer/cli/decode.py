"""meshformer decode"""

import contextlib
import functools
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from meshformer.cli.data_flags import vocabulary_flags
from meshformer.cli.flags import (
    hparams_flag,
    output_dir_flag,
    precompiled_flag,
    run_usr_dir_flag,
    step_flag,
    switch,
)
from meshformer.cli.t2t_flags import T2TCommand
from meshformer.cli.workers import worker_flags
from meshformer.config.errors import MeshformerError, RunError
from meshformer.config.files import write_atomically
from meshformer.data import read_lines
from meshformer.decoding.options import DecodeOptions

log = logging.getLogger(__name__)

Advance = Callable[[int], None] | None

# Whatever some tool takes for the end of a line.
_LINE_ENDS = "\n\r\v\f\x1c-\x1e\x85\u2028\u2029"


def output_line(beams: list[tuple[str, float]], options: DecodeOptions) -> str:
    """One line for an input: its beams and their scores between tabs, with line ends escaped."""
    has_fields = options.return_beams or options.write_beam_scores
    unsafe = f"[{_LINE_ENDS}\t]" if has_fields else f"[{_LINE_ENDS}]"
    fields = []
    for text, score in beams:
        fields.append(re.sub(unsafe, lambda m: m[0].encode("unicode_escape").decode(), text))
        if options.write_beam_scores:
            fields.append(f"{score:.4f}")
    return "\t".join(fields) + "\n"


@click.command("decode", cls=T2TCommand)
@output_dir_flag
@click.option(
    "--decode_from_file",
    metavar="FILE",
    help="Inputs or prompts, one a line. Default: standard input.",
)
@click.option(
    "--decode_to_file",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Default: standard output.",
)
@click.option(
    "--decode_hparams",
    default="",
    help=f"As 'beam_size=4,alpha=0.6'. Of: {', '.join(DecodeOptions().names())}.",
)
@switch("--decode_interactive", "Answer each line as it is typed.")
@click.option("--encoding", metavar="NAME", help="The input's encoding, if it is not UTF-8.")
@hparams_flag
@step_flag
@vocabulary_flags
@precompiled_flag
@run_usr_dir_flag
@worker_flags
def command(
    decode_from_file: str | None,
    decode_to_file: Path | None,
    decode_interactive: bool,
    encoding: str | None,
    **flags: Any,
) -> None:
    """Translate lines, or continue prompts: one line out for each line in."""
    if decode_interactive and (decode_from_file or decode_to_file):
        raise MeshformerError("--decode_interactive reads and writes the terminal, not files.")
    if decode_to_file:
        _check_destination(decode_to_file, decode_from_file)
    lines = (
        list(read_lines(decode_from_file, encoding))
        if decode_from_file not in (None, "-")
        else None
    )

    from meshformer.runs.decoding import Decoder

    decoder = Decoder(**flags)
    cluster = decoder.cluster

    def decode(lines: list[str], advance: Advance) -> str:
        return "".join(output_line(beams, decoder.options) for beams in decoder(lines, advance))

    typed = (
        read_lines(sys.stdin.buffer, encoding) if lines is None and cluster.is_chief else iter(())
    )
    is_terminal = lines is None and sys.stdin.isatty() and not decode_to_file
    if cluster.exchange(decode_interactive or is_terminal)[0]:
        log.info("Type a line and press Enter. Ctrl-D ends.")
        while (line := cluster.exchange(_ask(typed))[0]) is not None:
            _write(decode([line], None), None, cluster.is_chief)
        return
    shared = cluster.exchange((lines or list(typed)) if cluster.is_chief else None)[0]
    with _progress(len(shared), cluster.is_chief) as advance:
        text = decode(shared, advance)
    _write(text, decode_to_file, cluster.is_chief)


def _check_destination(path: Path, source: str | None) -> None:
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise MeshformerError(f"cannot write {path}: its folder is missing, or not writable.")
    if source and path.exists() and os.path.exists(source) and path.samefile(source):
        raise MeshformerError(f"{path} is both the input and the output. Choose another output.")


def _ask(typed: Iterator[str]) -> str | None:
    if sys.stdin.isatty():
        print("> ", end="", file=sys.stderr, flush=True)
    return next(typed, None)


@contextlib.contextmanager
def _progress(total: int, is_chief: bool) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import Progress

    hidden = not (is_chief and sys.stderr.isatty())
    with Progress(console=Console(stderr=True), transient=True, disable=hidden) as bar:
        yield functools.partial(bar.advance, bar.add_task("decoding", total=total))


def _write(text: str, path: Path | None, is_chief: bool) -> None:
    if not is_chief:
        return
    if path is None:
        sys.stdout.buffer.write(text.encode())
        sys.stdout.buffer.flush()
        return
    try:
        # A device or a pipe must be written to, not replaced.
        if path.exists() and not path.is_file():
            path.write_bytes(text.encode())
        else:
            write_atomically(path.resolve(), text.encode())
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}.") from error

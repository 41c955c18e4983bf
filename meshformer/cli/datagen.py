"""meshformer datagen"""

import json
from pathlib import Path
from typing import Any

import click

from meshformer.cli.command import say
from meshformer.cli.data_flags import data_flags
from meshformer.cli.flags import json_flag, usr_dir_flag
from meshformer.cli.t2t_flags import T2TCommand
from meshformer.config.registry import HPARAMS
from meshformer.data import DataSpec, prepare
from meshformer.data.preparation import describe
from meshformer.data.readers.own_files import (
    JSON_SUFFIXES,
    TABLE_SUFFIXES,
    MissingFilesError,
    find_files,
    listed,
    suffix_of,
)


@click.command("datagen", cls=T2TCommand)
@data_flags
@click.option(
    "--hparams_set",
    metavar="NAME",
    help="The set that will train on it, which says whether files hold text or pairs. "
    "Without it, their suffix does.",
)
@usr_dir_flag
@json_flag
def command(hparams_set: str | None, as_json: bool, **flags: Any) -> None:
    """Download and tokenise data ahead of training."""
    data = DataSpec(**flags)
    prepared = prepare(data, _has_inputs(data, hparams_set))
    vocabulary = prepared.vocabulary
    if as_json:
        report = {
            "has_inputs": prepared.has_inputs,
            "vocab_size": vocabulary.size,
            "train": prepared.train.counts(),
            "eval": prepared.eval.counts(),
            "fingerprint": prepared.fingerprint,
        }
        say(json.dumps(report))
    else:
        say(f"vocabulary  {data.vocab_or_default}, {vocabulary.size:,} ids")
        say(f"train       {describe(prepared.train)}")
        say(f"eval        {describe(prepared.eval)}")


def _has_inputs(data: DataSpec, hparams_set: str | None) -> bool:
    if hparams_set:
        return bool(HPARAMS.get(hparams_set)().transformer_type != "decoder")
    if data.has_inputs is not None:
        return data.has_inputs
    if data.target_column or not data.train_data:
        return False
    try:
        path = find_files(data.to_json()["train_data"])[0]
    except MissingFilesError:  # Its prepared copy may remain.
        path = Path(listed(data.train_data)[0])
    return suffix_of(path) in (*TABLE_SUFFIXES, *JSON_SUFFIXES)

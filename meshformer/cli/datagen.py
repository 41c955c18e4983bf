"""meshformer datagen"""

import json
from typing import Any

import click

from meshformer.cli.command import say
from meshformer.cli.data_flags import data_flags
from meshformer.cli.flags import json_flag, usr_dir_flag
from meshformer.cli.t2t_flags import T2TCommand
from meshformer.config.registry import HPARAMS
from meshformer.data import DataSpec, prepare
from meshformer.data.preparation import describe
from meshformer.data.readers.files import MissingFilesError
from meshformer.data.readers.own_files import OwnFiles


@click.command("datagen", cls=T2TCommand)
@data_flags
@click.option(
    "--hparams_set",
    metavar="NAME",
    help="The set that will train on it, which says whether files hold text or pairs. "
    "Without it, the files do.",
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
            **prepared.held,
        }
        say(json.dumps(report))
    else:
        say(f"vocabulary  {data.vocab_or_default}, {vocabulary.size:,} ids")
        if (documents := prepared.held.get("documents", 0)) > 1:
            say(f"documents   {documents:,}")
        say(f"train       {describe(prepared.train)}")
        say(f"eval        {describe(prepared.eval)}")


def _has_inputs(data: DataSpec, hparams_set: str | None) -> bool:
    if hparams_set:
        return bool(HPARAMS.get(hparams_set)().transformer_type != "decoder")
    if data.has_inputs is not None:
        return data.has_inputs
    if data.target_column or data.target_template or not data.train_data:
        return False
    pairs, texts = (data.sources(has_inputs)[0][0] for has_inputs in (True, False))
    try:
        return isinstance(pairs.problem, OwnFiles) and pairs.problem.holds_pairs()
    except MissingFilesError:  # Its prepared copy may remain.
        return pairs.folder.is_dir() or not texts.folder.is_dir()

"""Reads a pretrained model's hparams without its weights or its tokenizer."""

from meshformer.checkpoint.run_folder import RunFolder
from meshformer.config import fine_tuning_defaults
from meshformer.config.hparams import HParams
from meshformer.config.options import Origin
from meshformer.config.overrides import Overrides, split_overrides
from meshformer.errors import MeshformerError
from meshformer.interop.huggingface.files import CONFIG_FILE, download, is_hub_name
from meshformer.interop.huggingface.source import read_config
from meshformer.io.files import as_path


def hparams_of(model: str, overrides: Overrides = "") -> tuple[HParams, bool]:
    """The hparams that a run from `model` starts with, and whether `model` is a run of ours.

    A Hugging Face model may be named by its folder, its hub name or its config.json. Only that file
    is read.
    """
    path = as_path(model)
    if path.is_dir() and (run := RunFolder(path)).exists():
        return _fine_tuned(run.read_settings().hparams, overrides), True
    if not path.exists() and not is_hub_name(model):
        raise MeshformerError(
            f"{model} is not a folder, a {CONFIG_FILE}, or a hub name with its owner, such as "
            "HuggingFaceTB/SmolLM2-135M."
        )
    path = path if path.exists() else download(model, CONFIG_FILE)
    *_, hparams = read_config(path / CONFIG_FILE if path.is_dir() else path)
    return _fine_tuned(hparams.attributed_to(Origin.SOURCE), overrides), False


def _fine_tuned(base: HParams, overrides: Overrides) -> HParams:
    hparams = base.copy().parse(overrides)
    return fine_tuning_defaults.for_model(base, hparams, split_overrides(overrides))

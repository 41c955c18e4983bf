"""Writes a transformer as a folder that transformers loads."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from meshformer.compat import tf
from meshformer.config.errors import MeshformerError
from meshformer.config.hparams import ARCHITECTURE, HParams
from meshformer.interop.huggingface.families import FAMILIES
from meshformer.interop.huggingface.family import Family
from meshformer.interop.huggingface.files import CONFIG_FILE, write_document, write_tensors
from meshformer.interop.huggingface.mappings import by_weight
from meshformer.interop.huggingface.tokenizer import write_tokenizer
from meshformer.interop.source import transformer_of
from meshformer.models.transformer import MtfTransformer
from meshformer.training.trainer import Trainer

log = logging.getLogger(__name__)

_OTHER_WAY = "--format=saved_model takes any transformer."


def family_of(hparams: HParams) -> Family:
    """The family that computes exactly what these hparams do."""
    by_positions = {family.shared["position_encoding"]: family for family in FAMILIES.values()}
    family = by_positions.get(hparams.position_encoding, FAMILIES["llama"])
    if hparams.transformer_type != "decoder":
        family = FAMILIES["t5"]
    ours: dict[str, Any] = hparams.values() | {
        f"{s}_layers": hparams.stack_layers(s) for s in ("encoder", "decoder")
    }
    if hparams.num_memory_heads == hparams.num_heads:
        ours["num_memory_heads"] = 0
    if not hparams.shared_embedding_and_softmax_weights:
        ours["scale_shared_logits"] = False
    theirs = family.read(family.write(hparams))
    # A shared table can always be written twice.
    del theirs["shared_embedding_and_softmax_weights"]
    differences = [
        f"{name}={ours[name]} (it has {value})"
        for name, value in theirs.items()
        if name in ARCHITECTURE and ours[name] != value
    ]
    if differences:
        raise MeshformerError(
            f"transformers has no such model. The nearest, {family.model_type}, cannot have "
            f"{', '.join(differences)}.\n{_OTHER_WAY}"
        )
    return family


def export_huggingface(trainer: Trainer, folder: Path) -> None:
    hparams, model = trainer.hparams, transformer_of(trainer)
    if type(model) is not MtfTransformer:
        raise MeshformerError(f"transformers has no {type(model).__name__}. {_OTHER_WAY}")
    family, problem = family_of(hparams), model.problem
    if hparams.transformer_type == "encdec" and not model.has_encoder:
        raise MeshformerError(f"transformers has no T5 without an encoder. {_OTHER_WAY}")
    size, dtype = problem.vocab_size["targets"], hparams.master_dtype
    config = family.write(hparams) | {
        "vocab_size": size,
        "decoder_start_token_id" if model.has_encoder else "bos_token_id": problem.start_id,
        "eos_token_id": problem.end_ids or problem.eos_id,
        "pad_token_id": problem.pad_id,
        "dtype": dtype,
        "torch_dtype": dtype,
    }
    mappings = by_weight(family.all_mappings(hparams, size, bool(config["tie_word_embeddings"])))
    if dtype != "float32":
        log.info(
            f"Rounding the weights to {dtype}. --hparams=master_dtype=float32 keeps them whole."
        )

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for name in mappings:
            with np.errstate(over="ignore"):
                weight = trainer.backend.whole(name).astype(tf.as_dtype(dtype).as_numpy_dtype)
            if not np.isfinite(weight).all():
                raise MeshformerError(f"{name} does not fit {dtype}. Set master_dtype=float32.")
            yield from ((mapping.theirs, mapping.take(weight)) for mapping in mappings[name])

    write_tensors(folder, tensors())
    write_document(folder / CONFIG_FILE, config)
    if not write_tokenizer(folder, trainer.vocabulary, model.has_encoder):
        log.warning("the model has no vocabulary that transformers can read, so none is written.")

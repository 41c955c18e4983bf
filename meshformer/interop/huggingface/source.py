"""A Hugging Face folder as a source of hparams, a vocabulary and weights."""

import functools
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np

from meshformer.checkpoint.run_folder import RunSettings
from meshformer.checkpoint.snapshot import Snapshot, check_shapes
from meshformer.config.errors import MeshformerError
from meshformer.config.files import read_json
from meshformer.config.hparams import HParams
from meshformer.config.mesh import Region
from meshformer.config.problem_hparams import ProblemHParams
from meshformer.config.roles import Role
from meshformer.data import TokenizerVocabulary
from meshformer.data.vocabularies.special_ids import SpecialIds
from meshformer.data.vocabularies.tokenizer import TOKENIZER_FILE, read_tokenizer
from meshformer.interop.huggingface.families import family_named
from meshformer.interop.huggingface.family import OUTPUT_TABLE, Config
from meshformer.interop.huggingface.files import CONFIG_FILE, Tensors
from meshformer.interop.huggingface.mappings import by_weight
from meshformer.interop.source import ForeignSource
from meshformer.training.restoring import weight_shapes
from meshformer.training.trainer import Trainer

log = logging.getLogger(__name__)

# Tables are compared this many rows at a time.
_ROWS = 4096
# What a config.json does not say: one device, full precision, and a cautious way to fine-tune.
FINE_TUNING = {
    "mesh_shape": "",
    "batch_size": 8,
    "activation_dtype": "float32",
    "master_dtype": "float32",
    "label_smoothing": 0.0,
    "layer_prepostprocess_dropout": 0.0,
    "relu_dropout": 0.0,
    "layer_prepostprocess_dropout_broadcast_dims": "",
    "attention_dropout_broadcast_dims": "",
    "relu_dropout_broadcast_dims": "",
    "optimizer": "AdamW",
    "optimizer_adam_beta1": 0.9,
    "optimizer_adam_beta2": 0.999,
    "optimizer_adam_epsilon": 1e-8,
    "weight_decay": 0.0,
    "clip_grad_norm": 1.0,
    "learning_rate_schedule": "constant",
    "learning_rate_constant": 1e-4,
    "train_steps": 1000,
}


def _ids_and_vocabulary(
    folder: Path, name: str, config: Config
) -> tuple[dict[str, Any], TokenizerVocabulary | None]:
    """The fields of `ProblemHParams` that name special ids, and the tokenizer if there is one."""
    path, size = folder / TOKENIZER_FILE, config["vocab_size"]
    definition, tokenizer = read_tokenizer(path) if path.is_file() else ("", None)
    found = SpecialIds(folder, tokenizer, size, config)
    found.warn_of_contradictions(name)
    ids = found.model_ids(has_encoder=config["model_type"] == "t5")
    if ids["eos_id"] is None:
        log.warning(f"{name} has no eos_token_id in its vocabulary, so the last id ends a text.")
        ids |= {role: size - 1 for role in ("eos_id", "start_id") if ids[role] is None}
    if not tokenizer:
        return {role: value for role, value in ids.items() if role != "prefix"}, None
    try:
        vocabulary = TokenizerVocabulary(definition, **ids, **found.chat())
    except MeshformerError as error:
        raise MeshformerError(f"{path} does not fit {CONFIG_FILE}: {error}") from error
    if vocabulary.size > size:
        raise MeshformerError(f"{path} has {vocabulary.size:,} ids, and its model only {size:,}.")
    return vocabulary.special_ids(), vocabulary


class HuggingFaceSource(ForeignSource):
    def __init__(self, folder: Path, name: str) -> None:
        self.name, given = name, read_json(folder / CONFIG_FILE)
        self._family = family = family_named(given.get("model_type"))
        hparams, config = (
            HParams().update(**FINE_TUNING | family.read(given)),
            family.defaults | given,
        )
        sides = ["inputs", "targets"][hparams.transformer_type == "decoder" :]
        self._size = ProblemHParams({"targets": config["vocab_size"]}).vocab_size["targets"]
        ids, self.vocabulary = _ids_and_vocabulary(folder, name, config)
        hparams.problem_hparams = ProblemHParams(dict.fromkeys(sides, self._size), **ids)
        self.settings = RunSettings(hparams, "mtf_transformer", seed=0)

        self._tensors = Tensors(folder)
        # Each weight's name in the files, by its name in the whole model.
        self._keys = {
            key if key == OUTPUT_TABLE else family.prefix + key.removeprefix(family.prefix): key
            for key in self._tensors.shapes
            if not re.search(family.unused, key)
        }
        self._settle_tables(hparams)
        hparams.settled()

    def _read(self, name: str, region: Region) -> np.ndarray:
        return self._tensors.read(self._keys[name], region)

    def _are_equal(self, first: str, second: str) -> bool:
        shape, *others = {self._tensors.shapes[self._keys[name]] for name in (first, second)}
        parts = [(slice(i, min(i + _ROWS, shape[0])),) for i in range(0, shape[0], _ROWS)]
        return not others and all(
            np.array_equal(self._read(first, part), self._read(second, part)) for part in parts
        )

    def _settle_tables(self, hparams: HParams) -> None:
        """Files differ in the names under which they store a shared table, and how often."""
        family, keys = self._family, self._keys
        is_tied = hparams.shared_embedding_and_softmax_weights
        for name in filter(keys.__contains__, [*family.copies, *[OUTPUT_TABLE] * is_tied]):
            keys.setdefault(family.embedding, keys[name])
            if self._are_equal(name, family.embedding):
                del keys[name]
        if OUTPUT_TABLE in keys:
            hparams.shared_embedding_and_softmax_weights = False
            if hparams.scale_shared_logits:
                reason = f"it scales the logits, and has an {OUTPUT_TABLE} of its own"
                raise family.refusal("tie_word_embeddings", is_tied, reason)

    def snapshot(self, trainer: Trainer) -> Snapshot:
        own, wanted = self.settings.hparams, trainer.hparams
        if own.position_encoding == "learned" and wanted.max_length > own.max_length:
            raise MeshformerError(
                f"max_length is {wanted.max_length}, and {self.name} has learned only "
                f"{own.max_length} positions. Lower max_length."
            )
        tied = own.shared_embedding_and_softmax_weights
        mappings = by_weight(self._family.all_mappings(own, self._size, tied))
        shapes = weight_shapes(trainer.engine)
        check_shapes({name: shapes.get(name, ()) for name in mappings}, shapes, self.name)
        check_shapes(
            {name: self._tensors.shapes[key] for name, key in self._keys.items()},
            {
                mapping.theirs: mapping.their_shape(shapes[name])
                for name in mappings
                for mapping in mappings[name]
            },
            self.name,
        )

        def read(name: str, region: Region) -> np.ndarray:
            values = np.zeros([part.stop - part.start for part in region], np.float32)
            for mapping in mappings[name]:
                theirs = functools.partial(self._read, mapping.theirs)
                mapping.put(values, region, shapes[name], theirs)
            return values

        return Snapshot(self.name, shapes, dict.fromkeys(shapes, Role.WEIGHT), read)

"""Vocabularies of the tokenizers library: our own byte-level BPE, and those of other models."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from meshformer.config.errors import MeshformerError
from meshformer.config.files import read_json
from meshformer.data.readers.hub import naming_hub_failures
from meshformer.data.vocabularies.base import Vocabulary

if TYPE_CHECKING:
    from tokenizers import Tokenizer

TOKENIZER_FILE = "tokenizer.json"
# Where a model's folder names its special tokens. An earlier file overrules a later one.
_CONFIG_FILES = ("config.json", "tokenizer_config.json", "special_tokens_map.json")
_USUAL_SPELLINGS = {
    "eos": ("<eos>", "</s>", "<|endoftext|>", "<|end_of_text|>", "[EOS]", "[SEP]"),
    "bos": ("<bos>", "<s>", "<|begin_of_text|>", "[BOS]", "[CLS]"),
    "pad": ("<pad>", "[PAD]"),
}


class TokenizerVocabulary(Vocabulary):
    """A tokenizer.json, given as text. It keeps its own ids, so a pretrained model can use it."""

    kind = "tokenizer"

    def __init__(self, definition: str, *, start_id: int, eos_id: int, pad_id: int | None) -> None:
        self.definition = definition
        self._tokenizer = _parse(definition)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True
        self.size = max(self._tokenizer.get_vocab().values(), default=-1) + 1
        self.start_id, self.eos_id, self.pad_id = start_id, eos_id, pad_id
        for role, value in self._settings().items():
            if value is not None and not 0 <= value < self.size:
                raise MeshformerError(f"{role} is {value}, but the tokenizer has {self.size} ids.")

        added = self._tokenizer.get_added_tokens_decoder()
        special = {i for i, token in added.items() if token.special}
        self._special = special | {start_id, eos_id} | ({pad_id} if pad_id is not None else set())

    @classmethod
    def learn_bpe(cls, texts: Iterable[str], size: int) -> "TokenizerVocabulary":
        """Merges of bytes, with nothing normalised, so that any text comes back as it was."""
        from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=size,
            special_tokens=["<pad>", "<eos>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        tokenizer.train_from_iterator(map(_without_surrogates, texts), trainer)
        return cls(tokenizer.to_str(), start_id=0, eos_id=1, pad_id=0)

    @classmethod
    def from_path(cls, path: str | Path) -> "TokenizerVocabulary":
        """A tokenizer.json or its folder. The special ids come from the files there."""
        path = Path(path, TOKENIZER_FILE) if Path(path).is_dir() else Path(path)
        try:
            definition = path.read_text("utf-8-sig")
            tokenizer = _parse(definition)
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise MeshformerError(
                f"cannot read {path}: {reason}. It should be a tokenizer.json of the tokenizers "
                "library."
            ) from error
        beside = (path.with_name(name) for name in _CONFIG_FILES)
        configs = [read_json(file) for file in beside if file.is_file()]
        start, bos, eos, pad = (
            _special_id(role, tokenizer, configs) for role in ("decoder_start", "bos", "eos", "pad")
        )
        if eos is None:
            tokenizer.add_special_tokens(["<eos>"])
            definition, eos = tokenizer.to_str(), int(tokenizer.get_vocab()["<eos>"])
        start = next(i for i in (start, bos, pad, eos) if i is not None)
        return cls(definition, start_id=start, eos_id=eos, pad_id=None if pad == eos else pad)

    @classmethod
    def from_hub(cls, name: str) -> "TokenizerVocabulary":
        from huggingface_hub import errors, hf_hub_download

        with naming_hub_failures(f"{name} is no local file, and its {TOKENIZER_FILE}"):
            path = hf_hub_download(name, TOKENIZER_FILE)
            for config in _CONFIG_FILES:
                with contextlib.suppress(errors.EntryNotFoundError):
                    hf_hub_download(name, config)
        return cls.from_path(path)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        texts = [_without_surrogates(text) for text in texts]
        encodings = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [
            np.array(self._as_plain_text(encoding.ids, text), np.int32)
            for encoding, text in zip(encodings, texts, strict=True)
        ]

    def _as_plain_text(self, ids: list[int], text: str) -> list[int]:
        """Spells out the special tokens that a unigram model finds as ordinary pieces."""
        for special in self._special.intersection(ids):
            spelling = self._tokenizer.id_to_token(special)
            # Otherwise it is the unknown token, which stands for other text.
            if spelling and spelling in text:
                model = self._tokenizer.model
                letters = [token.id for letter in spelling for token in model.tokenize(letter)]
                if special not in letters:
                    ids = [new for old in ids for new in (letters if old == special else [old])]
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        kept = [int(i) for i in ids if 0 <= i < self.size and i not in self._special]
        return self._tokenizer.decode(kept)

    @classmethod
    def restore(cls, settings: dict[str, Any], folder: Path) -> "TokenizerVocabulary":
        ids = {role: settings[role] for role in ("start_id", "eos_id", "pad_id")}
        return cls((folder / TOKENIZER_FILE).read_text("utf-8"), **ids)

    def _settings(self) -> dict[str, Any]:
        return {"start_id": self.start_id, "eos_id": self.eos_id, "pad_id": self.pad_id}

    def _files(self) -> dict[str, bytes]:
        return {TOKENIZER_FILE: self.definition.encode()}


def _parse(definition: str) -> "Tokenizer":
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_str(definition)
    except Exception as error:  # The library raises nothing more specific.
        raise MeshformerError(f"it defines no tokenizer ({error})") from error


def _special_id(role: str, tokenizer: "Tokenizer", configs: list[dict[str, Any]]) -> int | None:
    for config in configs:
        value = config.get(f"{role}_token_id", config.get(f"{role}_token"))
        if isinstance(value, list) and value:
            value = value[0]
        if isinstance(value, dict):
            value = value.get("content")
        if isinstance(value, str):
            value = tokenizer.token_to_id(value)
        if isinstance(value, int) and 0 <= value < tokenizer.get_vocab_size():
            return value
    added = tokenizer.get_added_tokens_decoder()
    special = {token.content: i for i, token in added.items() if token.special}
    return next((special[name] for name in _USUAL_SPELLINGS.get(role, ()) if name in special), None)


def _without_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()

"""What a vocabulary is, and the two that need no library: bytes and characters."""

import hashlib
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from meshformer.config.files import write_atomically, write_json
from meshformer.config.problem_hparams import ProblemHParams

logger = logging.getLogger(__name__)

FILE_NAME = "vocabulary.json"
FORMAT_VERSION = 1


class Vocabulary(ABC):
    """Text to ids and back. `pad_id` is None where every id is a real token."""

    kind: ClassVar[str]
    size: int
    start_id: int = 0
    eos_id: int = 1
    pad_id: int | None = 0

    def encode(self, text: str) -> list[int]:
        """The ids of a text, without an end token. Text that spells a special token stays text."""
        return self.encode_batch([text])[0].tolist()

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        """`encode` for many texts at once, as arrays."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of ids. Special ids are dropped, and broken characters become U+FFFD."""

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps([self.kind, self._settings()]).encode())
        for content in self._files().values():
            digest.update(content)
        return digest.hexdigest()

    def problem_hparams(self, has_inputs: bool) -> ProblemHParams:
        features = ["inputs", "targets"] if has_inputs else ["targets"]
        return ProblemHParams(
            dict.fromkeys(features, self.size), self.start_id, self.eos_id, self.pad_id
        )

    def save(self, folder: str | Path) -> None:
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in self._files().items():
            write_atomically(folder / name, content)
        write_json(folder / FILE_NAME, {"kind": self.kind, **self._settings()}, FORMAT_VERSION)

    @classmethod
    @abstractmethod
    def restore(cls, settings: dict[str, Any], folder: Path) -> "Vocabulary":
        """The vocabulary that `save` wrote to `folder`."""

    def _settings(self) -> dict[str, Any]:
        return {}

    def _files(self) -> dict[str, bytes]:
        """Files to store beside the settings, by name."""
        return {}


class ByteVocabulary(Vocabulary):
    """The bytes of UTF-8, after the ids for padding and the end."""

    kind = "bytes"
    _FIRST = 2
    size = _FIRST + 256

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        encoded = (np.frombuffer(text.encode(errors="replace"), np.uint8) for text in texts)
        return [values.astype(np.int32) + self._FIRST for values in encoded]

    def decode(self, ids: Iterable[int]) -> str:
        values = bytes(int(i) - self._FIRST for i in ids if self._FIRST <= i < self.size)
        return values.decode(errors="replace")

    @classmethod
    def restore(cls, settings: dict[str, Any], folder: Path) -> "ByteVocabulary":
        return cls()


class CharVocabulary(Vocabulary):
    """The given characters, after the ids for padding, the end, and any other character."""

    kind = "chars"
    _UNKNOWN = 2

    def __init__(self, characters: Iterable[str]) -> None:
        self._characters = "".join(sorted(set(characters)))
        self._spellings = ["", "", "\ufffd", *self._characters]
        self.size = len(self._spellings)
        # By code point. The last entry stands for all that are larger than the known ones.
        points = [ord(character) for character in self._characters]
        self._ids = np.full(max(points, default=0) + 2, self._UNKNOWN, np.int32)
        self._ids[points] = np.arange(self._UNKNOWN + 1, self.size)
        self._has_warned = False

    @classmethod
    def learn(cls, texts: Iterable[str]) -> "CharVocabulary":
        characters: set[str] = set()
        for text in texts:
            characters.update(text)
        return cls(characters)

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [self._encode(text) for text in texts]

    def _encode(self, text: str) -> np.ndarray:
        points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
        ids = self._ids.take(points, mode="clip")
        if not self._has_warned and self._UNKNOWN in ids:
            self._has_warned = True
            logger.warning(
                "%r is not among the vocabulary's characters. It and any others like it are read "
                "as U+FFFD; the vocabularies bytes and bpe:N can spell any text.",
                text[int(np.argmax(ids == self._UNKNOWN))],
            )
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        return "".join(self._spellings[i] for i in ids if 0 <= i < self.size)

    @classmethod
    def restore(cls, settings: dict[str, Any], folder: Path) -> "CharVocabulary":
        return cls(settings["characters"])

    def _settings(self) -> dict[str, Any]:
        return {"characters": self._characters}

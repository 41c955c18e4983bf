"""The stored form of a split: flat arrays of ids and offsets, and an index."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from meshformer.config.errors import MeshformerError
from meshformer.config.files import read_json, write_json
from meshformer.data.problem import EncodedProblem
from meshformer.data.store.checked import CheckedArray, damage, write_checksums
from meshformer.data.store.source import FORMAT_VERSION, TextSource
from meshformer.data.store.splits import PairSplit, Split, TextSplit
from meshformer.data.vocabularies.base import Vocabulary

# Text is tokenised in groups of this size, which bounds the memory that preparing takes.
_GROUP_CHARACTERS = 2**19
_GROUP_TEXTS = 2**13

# A text, and whether EOS follows it.
Piece = tuple[str, bool]


def write_split(folder: Path, source: TextSource, vocabulary: Vocabulary) -> None:
    has_inputs = bool(source.problem.has_inputs)
    dtype = "<u2" if vocabulary.size <= 2**16 else "<u4"
    content, tokens, sequences = hashlib.sha256(), 0, 0
    with open(folder / "tokens.bin", "wb") as ids_file, open(folder / "offsets.bin", "wb") as file:
        file.write(np.zeros(1, "<i8").data)
        for block, ends in _blocks(source, vocabulary):
            ids = block.astype(dtype)
            ids_file.write(ids.data)
            file.write((tokens + ends).astype("<i8").data)
            content.update(ids.data)
            tokens, sequences = tokens + len(ids), sequences + len(ends)
    for name in ("tokens.bin", "offsets.bin"):
        write_checksums(folder / name)
    index = {
        "kind": "pairs" if has_inputs else "text",
        "dtype": dtype,
        "tokens": tokens,
        "sequences": sequences,
        "sha256": content.hexdigest(),
    }
    write_json(folder / "index.json", index, FORMAT_VERSION)


def open_split(folder: Path, name: str, vocabulary: Vocabulary) -> Split:
    try:
        index = read_json(folder / "index.json", FORMAT_VERSION)
        kind, dtype, sha256 = (index[name] for name in ("kind", "dtype", "sha256"))
        sizes = index["tokens"], index["sequences"] + 1
    except (KeyError, TypeError, ValueError) as error:
        raise damage(folder, error) from error
    tokens = CheckedArray(folder / "tokens.bin", dtype, sha256)
    offsets = CheckedArray(folder / "offsets.bin", "<i8")
    if (len(tokens), len(offsets)) != sizes:
        raise damage(folder, "its files are not the size that its index gives")
    if kind == "pairs":
        return PairSplit(name, sha256, tokens, offsets, folder)
    return TextSplit(name, sha256, tokens, zero_is_padding=vocabulary.pad_id == 0)


def _blocks(source: TextSource, vocabulary: Vocabulary) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Runs of ids, each with the offsets in it at which sequences end."""
    problem = source.problem
    if isinstance(problem, EncodedProblem) and problem.is_encoded_by(vocabulary):
        stored = (
            ids for sample in problem.encoded_samples(source.split) for ids in sample.values()
        )
        while sequences := list(itertools.islice(stored, _GROUP_TEXTS)):
            ids, lengths = np.concatenate(sequences), [len(ids) for ids in sequences]
            if not (min(lengths) and 0 <= ids.min() <= ids.max() < vocabulary.size):
                raise MeshformerError(
                    f"{source.name} holds an empty sequence, or an id outside its vocabulary of "
                    f"{vocabulary.size:,}. Give the vocabulary that it was generated with."
                )
            yield ids, np.cumsum(lengths)
        return
    for group in _groups(_pair_pieces(source) if problem.has_inputs else _text_pieces(source)):
        encoded = vocabulary.encode_batch([text for text, _ in group])
        ends = np.cumsum([len(ids) for ids in encoded])[np.array([ended for _, ended in group])]
        ids = np.insert(np.concatenate(encoded), ends, vocabulary.eos_id)
        yield ids, ends + np.arange(1, len(ends) + 1)


def _pair_pieces(source: TextSource) -> Iterator[Piece]:
    return ((text, True) for pair in source.pairs() for text in pair)


def _text_pieces(source: TextSource) -> Iterator[Piece]:
    for document in source.documents():
        has_text = False
        for segment in document:
            has_text = has_text or not segment.isspace()
            if has_text:
                yield segment, False
        if has_text and source.problem.ends_documents:
            yield "", True


def _groups(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    group: list[Piece] = []
    characters = 0
    for piece in pieces:
        group.append(piece)
        characters += len(piece[0])
        if characters >= _GROUP_CHARACTERS or len(group) == _GROUP_TEXTS:
            yield group
            group, characters = [], 0
    if group:
        yield group

"""The rows of each kind of split, as features that may be shorter than `max_length`."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from meshformer.data.batching.packing import PackedRows, rows_in_order
from meshformer.data.store.labels import LabelSplit
from meshformer.data.store.splits import ExampleSplit, PairSplit, Split, TextSplit

Row = dict[str, np.ndarray]

# What a language model reads before an example's first target, in place of the start id.
START = "targets_start"
LABEL = "label"


class Rows(Protocol):
    def __len__(self) -> int:
        """The rows of an epoch of training."""

    def keys(self, training: bool) -> list[str]:
        """The features that a batch needs. A row may offer more."""

    def get(self, index: int, epoch_key: int) -> Row:
        """One of an epoch's rows."""

    def in_order(self) -> Iterator[Row]:
        """All of the split, once."""


def rows_of(
    split: Split, max_length: int, pack: bool, start_id: int = 0, labels: Sequence[str] = ()
) -> Rows:
    if isinstance(split, TextSplit):
        return _TextRows(split, max_length, start_id)
    split.report_cuts(max_length)
    if isinstance(split, LabelSplit):
        return _LabelRows(split, max_length, labels)
    kind = _ExampleRows if isinstance(split, ExampleSplit) else _PairRows
    return kind(split, max_length, pack)


def packed(feature: str, sequences: Sequence[np.ndarray], max_length: int) -> Row:
    """One row. A sequence that is cut loses its EOS, so that the model learns no false ending."""
    kept = [tokens[:max_length] for tokens in sequences]
    lengths = np.array([len(tokens) for tokens in kept])
    segments = np.repeat(np.arange(len(kept)), lengths)
    position = np.arange(len(segments)) - (lengths.cumsum() - lengths)[segments]
    row = np.zeros((3, max_length), np.int32)
    row[:, : len(segments)] = np.concatenate(kept), segments + 1, position
    return {feature: row[0], f"{feature}_segmentation": row[1], f"{feature}_position": row[2]}


class _TextRows:
    def __init__(self, split: TextSplit, max_length: int, start_id: int) -> None:
        self._split, self._max_length, self._start_id = split, max_length, start_id
        # With a pretrained tokenizer no start id is added, so the first token is no target.
        self._skipped = int(split.prefix is not None and split.previous is None)

    def __len__(self) -> int:
        return -(-len(self._split) // self._max_length)

    def keys(self, training: bool) -> list[str]:
        split, length = self._split, self._max_length
        is_padded = len(split) < length if training else len(split) % length > 0
        needs_segments = is_padded or not split.zero_is_padding
        return [
            "targets",
            *["targets_segmentation"] * needs_segments,
            *[START] * (split.prefix is not None),
        ]

    def get(self, index: int, epoch_key: int) -> Row:
        """The text is read as a ring, so that the cuts can move and every row is still full."""
        tokens, length = self._split.tokens, self._max_length
        if len(tokens) <= length:
            return self._row(tokens[self._skipped :], self._skipped)
        start = (epoch_key + index * length) % len(tokens)
        head = tokens[start : start + length]
        return self._row(np.concatenate([head, tokens[: length - len(head)]]), start)

    def in_order(self) -> Iterator[Row]:
        for start in range(self._skipped, len(self._split), self._max_length):
            yield self._row(self._split.tokens[start : start + self._max_length], start)

    def _row(self, tokens: np.ndarray, start: int) -> Row:
        split, first = self._split, self._start_id
        if split.prefix and tokens[:1].tolist() != [split.prefix[0]]:
            # A model that always saw its start token reads badly without one.
            first = split.prefix[0]
        elif split.prefix is not None:
            is_inside = start or split.previous is None
            first = int(split.tokens[start - 1]) if is_inside else split.previous or 0
        ones = np.ones(len(tokens), np.int32)
        real = {"targets_segmentation": ones, "targets_mask": ones}
        return {
            "targets": tokens,
            "targets_position": np.arange(len(tokens)),
            START: first * ones,
        } | real


class _PairRows:
    def __init__(self, split: PairSplit, max_length: int, pack: bool) -> None:
        self._split, self._max_length, self._packs = split, max_length, pack

    @cached_property
    def _plan(self) -> PackedRows:
        return PackedRows(self._split, self._max_length)

    def __len__(self) -> int:
        return len(self._plan if self._packs else self._split)

    def keys(self, training: bool) -> list[str]:
        suffixes = ["", "_segmentation", "_position"][: 2 + self._packs]
        return [feature + suffix for feature in ("inputs", "targets") for suffix in suffixes]

    def get(self, index: int, epoch_key: int) -> Row:
        return self._row(self._plan[index] if self._packs else [index])

    def in_order(self) -> Iterator[Row]:
        alone = ([index] for index in range(len(self._split)))
        return map(
            self._row, rows_in_order(self._split, self._max_length) if self._packs else alone
        )

    def _row(self, indices: list[int]) -> Row:
        inputs, targets = zip(*(self._split[index] for index in indices), strict=True)
        if self._split.prefix and not self._packs:
            # An encoder alone needs each target at its input's position.
            targets = tuple(np.insert(ids, 0, self._split.prefix) for ids in targets)
        length = self._max_length
        return packed("inputs", inputs, length) | packed("targets", targets, length)


class _ExampleRows(_PairRows):
    _split: ExampleSplit

    def keys(self, training: bool) -> list[str]:
        return ["targets", "targets_segmentation", "targets_position", "targets_mask", START]

    def _row(self, indices: list[int]) -> Row:
        ids, counted = zip(*map(self._split.example, indices), strict=True)
        row = packed("targets", [x[1:] for x in ids], self._max_length)
        row["targets_mask"] = np.concatenate([x[1:][: self._max_length] for x in counted])
        return row | {START: np.array([0, *(x[0] for x in ids)])[row["targets_segmentation"]]}


class _LabelRows(_PairRows):
    def __init__(self, split: LabelSplit, max_length: int, labels: Sequence[str]) -> None:
        super().__init__(split, max_length, pack=False)
        self._classes = np.array(split.classes(labels))

    def keys(self, training: bool) -> list[str]:
        return ["inputs", "inputs_segmentation", LABEL]

    def _row(self, indices: list[int]) -> Row:
        (ids, label), room = self._split[indices[0]], self._max_length
        if len(ids) > room and self._split.source.problem.has_inputs:
            # An encoder was trained to find its end token.
            ids = np.concatenate([ids[: room - 1], ids[-1:]])
        return packed("inputs", [ids], room) | {LABEL: self._classes[label]}

"""Batches of int32 arrays [rows, max_length], zero wherever there is no token."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from meshformer.data.batching.packing import PackedRows, rows_in_order
from meshformer.data.batching.shuffling import random_integer, shuffled
from meshformer.data.store.checked import CheckedArray
from meshformer.data.store.splits import PairSplit, Split, TextSplit

Batch = dict[str, np.ndarray]


class TrainBatches:
    """An endless run of shuffled epochs, in which any step's batch can be had directly."""

    def __init__(
        self, split: Split, batch_size: int, max_length: int, seed: int, pack: bool = True
    ) -> None:
        self._split = split
        self._batch_size = batch_size
        self._max_length = max_length
        self._seed = seed
        self._packed_rows: PackedRows | None = None
        if isinstance(split, TextSplit):
            self._keys = _text_keys(split, is_padded=len(split) < max_length)
            self.rows_per_epoch = -(-len(split) // max_length)
        else:
            split.report_long_pairs(max_length)
            self._keys = _pair_keys(pack)
            self._packed_rows = PackedRows(split, max_length) if pack else None
            self.rows_per_epoch = len(self._packed_rows or split)

    def get(self, step: int, rows: Sequence[int] | None = None) -> Batch:
        """The batch of a step, counted from 0. With `rows`, the other rows are left zero."""
        batch = _zeros(self._keys, self._batch_size, self._max_length)
        for row in range(self._batch_size) if rows is None else rows:
            epoch, place = divmod(int(step) * self._batch_size + int(row), self.rows_per_epoch)
            key = random_integer(self._seed, epoch)
            index = shuffled(place, self.rows_per_epoch, key)
            if isinstance(self._split, TextSplit):
                _put_text(batch, row, self._text_row(self._split.tokens, index, shift=key))
            else:
                pairs = self._packed_rows[index] if self._packed_rows else [index]
                _put_pairs(batch, row, self._split, pairs)
        return batch

    def _text_row(self, tokens: CheckedArray, index: int, shift: int) -> np.ndarray:
        """The text is read as a ring, so that the cuts can move and every row is still full."""
        if len(tokens) <= self._max_length:
            return tokens[:]
        start = (shift + index * self._max_length) % len(tokens)
        head = tokens[start : start + self._max_length]
        return np.concatenate([head, tokens[: self._max_length - len(head)]])


def eval_batches(
    split: Split, batch_size: int, max_length: int, pack: bool = True
) -> Iterator[Batch]:
    """Every pair, or every token of a text, once and in order. The last batch may be short."""
    if isinstance(split, TextSplit):
        keys = _text_keys(split, is_padded=len(split) % max_length > 0)
        all_starts = range(0, len(split), max_length)
        for first in range(0, len(all_starts), batch_size):
            starts = all_starts[first : first + batch_size]
            batch = _zeros(keys, len(starts), max_length)
            for row, start in enumerate(starts):
                _put_text(batch, row, split.tokens[start : start + max_length])
            yield batch
        return

    split.report_long_pairs(max_length)
    all_rows = rows_in_order(split, max_length) if pack else ([i] for i in range(len(split)))
    while rows := list(itertools.islice(all_rows, batch_size)):
        batch = _zeros(_pair_keys(pack), len(rows), max_length)
        for row, pairs in enumerate(rows):
            _put_pairs(batch, row, split, pairs)
        yield batch


def _text_keys(split: TextSplit, is_padded: bool) -> list[str]:
    if is_padded or not split.zero_is_padding:
        return ["targets", "targets_segmentation"]
    return ["targets"]


def _pair_keys(pack: bool) -> list[str]:
    suffixes = ["", "_segmentation", "_position"] if pack else ["", "_segmentation"]
    return [feature + suffix for feature in ("inputs", "targets") for suffix in suffixes]


def _zeros(keys: list[str], rows: int, max_length: int) -> Batch:
    return {key: np.zeros((rows, max_length), np.int32) for key in keys}


def _put_text(batch: Batch, row: int, tokens: np.ndarray) -> None:
    batch["targets"][row, : len(tokens)] = tokens
    if "targets_segmentation" in batch:
        batch["targets_segmentation"][row, : len(tokens)] = 1


def packed(feature: str, sequences: Sequence[np.ndarray], max_length: int) -> Batch:
    """One row. A sequence that is cut loses its EOS, so that the model learns no false ending."""
    kept = [tokens[:max_length] for tokens in sequences]
    lengths = np.array([len(tokens) for tokens in kept])
    segments = np.repeat(np.arange(len(kept)), lengths)
    position = np.arange(len(segments)) - (lengths.cumsum() - lengths)[segments]
    row = np.zeros((3, max_length), np.int32)
    row[:, : len(segments)] = np.concatenate(kept), segments + 1, position
    return {feature: row[0], f"{feature}_segmentation": row[1], f"{feature}_position": row[2]}


def _put_pairs(batch: Batch, row: int, split: PairSplit, pairs: list[int]) -> None:
    sides = zip(*(split[index] for index in pairs), strict=True)
    for feature, sequences in zip(("inputs", "targets"), sides, strict=True):
        for name, values in packed(feature, sequences, batch["targets"].shape[1]).items():
            if name in batch:
                batch[name][row] = values

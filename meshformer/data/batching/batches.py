"""Batches of int32 arrays [rows, max_length], zero wherever there is no token."""

import itertools
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from meshformer.data.batching.mixing import Interleaving
from meshformer.data.batching.rows import LABEL, Row, rows_of
from meshformer.data.batching.shuffling import random_integer, shuffled
from meshformer.data.store.splits import Mixture, Split, parts_of

Batch = dict[str, np.ndarray]


class TrainBatches:
    """An endless run of shuffled epochs, in which any step's batch can be had directly."""

    def __init__(
        self,
        data: Split | Mixture,
        batch_size: int,
        max_length: int,
        seed: int,
        pack: bool = True,
        start_id: int = 0,
        labels: Sequence[str] = (),
    ) -> None:
        self._batch_size, self._max_length, self._seed = batch_size, max_length, seed
        self._sources = [rows_of(x, max_length, pack, start_id, labels) for x in parts_of(data)]
        weights = data.weights if isinstance(data, Mixture) else [Fraction(1)]
        self._order = Interleaving(weights)
        self._keys = list(dict.fromkeys(key for x in self._sources for key in x.keys(True)))
        self._sizes = [len(source) for source in self._sources]
        self.rows_per_epoch = sum(itertools.compress(self._sizes, weights))

    def get(self, step: int, rows: Sequence[int] | None = None) -> Batch:
        """The batch of a step, counted from 0. With `rows`, the other rows are left zero."""
        batch = _zeros(self._keys, self._batch_size, self._max_length)
        for row in range(self._batch_size) if rows is None or LABEL in batch else rows:
            source, given = self._order.place(int(step) * self._batch_size + int(row))
            epoch, place = divmod(given, self._sizes[source])
            key = random_integer(self._seed, epoch, *[source] * (source > 0))
            index = shuffled(place, self._sizes[source], key)
            _put(batch, row, self._sources[source].get(index, key))
        return _trimmed(batch)

    def epochs(self, steps: int) -> list[float]:
        """How often so many steps read each source."""
        counts = self._order.counts(steps * self._batch_size)
        return [count / size for count, size in zip(counts, self._sizes, strict=True)]


def eval_batches(
    split: Split,
    batch_size: int,
    max_length: int,
    pack: bool = True,
    start_id: int = 0,
    labels: Sequence[str] = (),
) -> Iterator[Batch]:
    """Every pair, or every token of a text, once and in order. The last batch may be short."""
    source = rows_of(split, max_length, pack, start_id, labels)
    all_rows = source.in_order()
    while rows := list(itertools.islice(all_rows, batch_size)):
        batch = _zeros(source.keys(False), len(rows), max_length)
        for number, row in enumerate(rows):
            _put(batch, number, row)
        yield _trimmed(batch)


def _trimmed(batch: Batch) -> Batch:
    """Labelled texts are not packed, so a batch is as long as its longest, on every worker."""
    if LABEL not in batch:
        return batch
    labels, length = batch.pop(LABEL)[:, 0], max(1, batch["inputs_segmentation"].sum(1).max())
    return {name: array[:, :length] for name, array in batch.items()} | {"targets": labels}


def _zeros(keys: list[str], rows: int, max_length: int) -> Batch:
    return {key: np.zeros((rows, max_length), np.int32) for key in keys}


def _put(batch: Batch, number: int, row: Row) -> None:
    for key, array in batch.items():
        array[number, : len(row[key])] = row[key]

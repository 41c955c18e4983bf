"""Tokenised data, mapped from disk: running text, pairs, or a language model's examples."""

import dataclasses
import itertools
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

import numpy as np

from meshformer.data.problem import Sample
from meshformer.data.store.cache import digest
from meshformer.data.store.checked import CheckedArray
from meshformer.data.store.source import TextSource
from meshformer.data.vocabularies.base import Vocabulary
from meshformer.io.units import agreeing, counted

log = logging.getLogger(__name__)

# Without evaluation data, one part in this many is held out.
HOLD_OUT_PERIOD = 20


def _name_of_part(name: str, part: str) -> str:
    """What messages call the part of a source that is kept for training, or the held-out part."""
    return f"{name} ({'training part' if part == 'kept' else 'evaluation part'})"


@dataclass(frozen=True)
class StoredTokens:
    """A data source's opened token files, from which its task makes a split."""

    source: TextSource
    vocabulary: Vocabulary
    folder: Path
    index: dict[str, Any]
    tokens: CheckedArray
    offsets: CheckedArray
    # Whether --train_on=all puts the loss on prompts too.
    trains_on_all: bool

    def as_pairs(self, kind: type["P"], **more: Any) -> "P":
        arrays = self.tokens, self.offsets, self.folder
        return kind(self.source.name, self.index["sha256"], *arrays, source=self.source, **more)


@dataclass(frozen=True, eq=False)
class TextSplit:
    """One stream of tokens. Its length counts them.

    `previous` is the token before the first, in a later part of a stream. It is None where the
    vocabulary begins each row with its start id.
    """

    name: str
    fingerprint: str
    tokens: CheckedArray
    zero_is_padding: bool
    vocabulary: Vocabulary
    previous: int | None = None

    def __len__(self) -> int:
        return len(self.tokens)

    def counts(self) -> dict[str, int]:
        return {"target_tokens": len(self)}

    def has_rows(self, max_length: int) -> bool:
        return True

    def most_rows(self, max_length: int) -> int:
        return -(-len(self) // max_length)

    @property
    def held_out_share(self) -> str:
        return f"the last {100 / HOLD_OUT_PERIOD:g}% of the text"

    def hold_out(self) -> tuple["TextSplit", "TextSplit"]:
        """Splits the text into its start, for training, and its end, for evaluation."""
        cut = len(self) - max(1, len(self) // HOLD_OUT_PERIOD)
        return self._part("kept", slice(cut)), self._part("held out", slice(cut, None))

    def _part(self, part: str, cut: slice) -> "TextSplit":
        fingerprint, tokens = digest(self.fingerprint, part, HOLD_OUT_PERIOD), self.tokens.part(cut)
        name, needs_previous = _name_of_part(self.name, part), not self.vocabulary.starts_rows
        previous = int(self.tokens[cut.start - 1]) if cut.start and needs_previous else None
        return TextSplit(name, fingerprint, tokens, self.zero_is_padding, self.vocabulary, previous)


@dataclass(frozen=True, eq=False)
class PairSplit:
    """Pairs of token sequences, each ended by EOS. Its length counts the pairs.

    Stored pair i has its inputs from offsets[2i] and its targets from offsets[2i + 1]. The inputs
    begin with `prefix`.
    """

    # What messages call one of them.
    unit: ClassVar[str] = "pair"
    name: str
    fingerprint: str
    tokens: CheckedArray
    offsets: CheckedArray
    folder: Path
    part: Literal["all", "kept", "held out"] = "all"
    prefix: tuple[int, ...] = ()
    source: TextSource = field(kw_only=True)
    _reported_lengths: set[int] = field(default_factory=set, init=False, repr=False)

    def __len__(self) -> int:
        held_out = self._stored_count // self._period
        if self.part == "held out":
            return held_out
        return self._stored_count - (held_out if self.part == "kept" else 0)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """The inputs and the targets of a pair."""
        if not 0 <= index < len(self):
            raise IndexError(index)
        start, middle, end = self._bounds(index)
        return self.tokens[start:middle], self.tokens[middle:end]

    def samples(self, count: int) -> list[Sample]:
        """The first `count` samples from the data source, since decoding their ids may be lossy."""
        wanted = set(np.asarray(self._stored(np.arange(min(count, len(self))))).tolist())
        read = itertools.islice(enumerate(self.source.examples()), max(wanted, default=-1) + 1)
        return [sample for number, sample in read if number in wanted]

    def _bounds(self, index: int) -> list[int]:
        first = 2 * self._stored(int(index))
        return self.offsets[first : first + 3].tolist()

    def lengths(self, window: int = 2**16) -> Iterator[np.ndarray]:
        """The lengths of the inputs and the targets, as arrays [pairs, 2] of `window` pairs."""
        for start in range(0, len(self), window):
            first = 2 * self._stored(np.arange(start, min(start + window, len(self))))
            yield np.diff(self.offsets[np.add.outer(first, np.arange(3))])

    def row_lengths(self, max_length: int, window: int = 2**16) -> Iterator[np.ndarray]:
        """As `lengths`, but after truncation to a row. Pairs of length 0 are left out of rows."""
        return (np.minimum(block, max_length) for block in self.lengths(window))

    def longest(self) -> int:
        """The length of the shortest row that would cut nothing."""
        return max((int(block.max()) for block in self.row_lengths(2**31)), default=0)

    def counts(self) -> dict[str, int]:
        inputs, targets = sum((block.sum(0) for block in self.lengths()), np.zeros(2, np.int64))
        return {"pairs": len(self), "input_tokens": int(inputs), "target_tokens": int(targets)}

    def has_rows(self, max_length: int) -> bool:
        """Whether anything is left to train on in rows of this length."""
        return True

    def most_rows(self, max_length: int) -> int:
        """An upper bound on the rows of one epoch, which ignores packing."""
        return len(self)

    @property
    def held_out_share(self) -> str:
        return f"one {self.unit} in {min(HOLD_OUT_PERIOD, len(self))}"

    def hold_out(self) -> tuple["PairSplit", "PairSplit"]:
        """Splits the pairs into those for training and those for evaluation.

        The held-out pairs are spread evenly, since corpora are often sorted.
        """
        return self._part("kept"), self._part("held out")

    def report_cuts(self, max_length: int) -> None:
        """Warns, once for each `max_length`, of what does not fit a row."""
        if max_length not in self._reported_lengths:
            self._reported_lengths.add(max_length)
            self._report_cuts(max_length)

    def _report_cuts(self, max_length: int) -> None:
        count = longest = 0
        for block in self.lengths():
            count += int((block.max(1) > max_length).sum())
            longest = max(longest, int(block.max()))
        if count:
            log.warning(
                f"{count:,} of {counted(len(self), 'pair')} in {self.name} "
                f"{agreeing(count, 'has', 'have')} a side that is longer than max_length "
                f"({max_length}) and is cut there. The longest has {longest:,} tokens."
            )

    def _part(self, part: Literal["kept", "held out"]) -> "PairSplit":
        fingerprint = digest(self.fingerprint, part, HOLD_OUT_PERIOD)
        name = _name_of_part(self.name, part)
        return dataclasses.replace(self, name=name, fingerprint=fingerprint, part=part)

    @property
    def _stored_count(self) -> int:
        return len(self.offsets) // 2

    @property
    def _period(self) -> int:
        return max(2, min(HOLD_OUT_PERIOD, self._stored_count))

    def _stored(self, index: int | np.ndarray) -> int | np.ndarray:
        if self.part == "held out":
            return (index + 1) * self._period - 1
        return index + index // (self._period - 1) if self.part == "kept" else index


Split = TextSplit | PairSplit
P = TypeVar("P", bound=PairSplit)


@dataclass(frozen=True, eq=False)
class Mixture:
    """Several splits by their short names. In training, each has its weight's share of the rows."""

    parts: dict[str, Split]
    weights: tuple[Fraction, ...] = ()

    @property
    def fingerprint(self) -> str:
        return digest([part.fingerprint for part in self.parts.values()], self.weights)

    def counts(self) -> dict[str, int]:
        counts = Counter[str]()
        for part in self.parts.values():
            counts.update(part.counts())
        return dict(counts)


def named_parts(data: Split | Mixture) -> dict[str, Split]:
    """The parts of a mixture by name. A single split has an empty name."""
    return data.parts if isinstance(data, Mixture) else {"": data}


def parts_of(data: Split | Mixture) -> list[Split]:
    return list(named_parts(data).values())

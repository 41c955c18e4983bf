"""Tokenised data, mapped from disk: running text, or pairs."""

import dataclasses
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from meshformer.data.store.cache import digest
from meshformer.data.store.checked import CheckedArray

logger = logging.getLogger(__name__)

# Without evaluation data, one part in this many is held out.
HOLD_OUT_PERIOD = 20


@dataclass(frozen=True, eq=False)
class TextSplit:
    """One stream of tokens. Its length counts them."""

    name: str
    fingerprint: str
    tokens: CheckedArray
    zero_is_padding: bool

    def __len__(self) -> int:
        return len(self.tokens)

    def counts(self) -> dict[str, int]:
        return {"target_tokens": len(self)}

    def hold_out(self) -> tuple["TextSplit", "TextSplit"]:
        """The start of the text, and its end."""
        cut = len(self) - max(1, len(self) // HOLD_OUT_PERIOD)
        return self._part("kept", slice(cut)), self._part("held out", slice(cut, None))

    def _part(self, part: str, cut: slice) -> "TextSplit":
        fingerprint, tokens = digest(self.fingerprint, part, HOLD_OUT_PERIOD), self.tokens.part(cut)
        return TextSplit(f"{self.name} ({part})", fingerprint, tokens, self.zero_is_padding)


@dataclass(frozen=True, eq=False)
class PairSplit:
    """Pairs of token sequences, each ended by EOS. Its length counts the pairs.

    Stored pair i has its inputs from offsets[2i] and its targets from offsets[2i + 1].
    """

    name: str
    fingerprint: str
    tokens: CheckedArray
    offsets: CheckedArray
    folder: Path
    part: Literal["all", "kept", "held out"] = "all"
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
        first = 2 * self._stored(int(index))
        start, middle, end = self.offsets[first : first + 3].tolist()
        return self.tokens[start:middle], self.tokens[middle:end]

    def lengths(self, window: int = 2**16) -> Iterator[np.ndarray]:
        """The lengths of the inputs and the targets, as arrays [pairs, 2] of `window` pairs."""
        for start in range(0, len(self), window):
            first = 2 * self._stored(np.arange(start, min(start + window, len(self))))
            yield np.diff(self.offsets[np.add.outer(first, np.arange(3))])

    def counts(self) -> dict[str, int]:
        inputs, targets = sum((block.sum(0) for block in self.lengths()), np.zeros(2, np.int64))
        return {"pairs": len(self), "input_tokens": int(inputs), "target_tokens": int(targets)}

    def hold_out(self) -> tuple["PairSplit", "PairSplit"]:
        """Most pairs, and the rest. These are spread evenly, since corpora are often sorted."""
        return self._part("kept"), self._part("held out")

    def report_long_pairs(self, max_length: int) -> None:
        """Warns, once for each `max_length`, of the pairs that will be cut."""
        if max_length in self._reported_lengths:
            return
        self._reported_lengths.add(max_length)
        count = longest = 0
        for block in self.lengths():
            count += int((block.max(1) > max_length).sum())
            longest = max(longest, int(block.max()))
        if count:
            logger.warning(
                f"{count:,} of {len(self):,} pairs in {self.name} have a side that is longer than "
                f"max_length ({max_length}) and is cut there. The longest has {longest:,} tokens."
            )

    def _part(self, part: Literal["kept", "held out"]) -> "PairSplit":
        fingerprint = digest(self.fingerprint, part, HOLD_OUT_PERIOD)
        name = f"{self.name} ({part})"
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

"""Text that does not become the ids that its writer may expect."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from meshformer.data.vocabularies.base import Vocabulary

log = logging.getLogger(__name__)

_SHOWN = 5


@dataclass
class Findings:
    """Special tokens that were read as text, by spelling, and what the vocabulary cannot spell."""

    spelt: dict[str, int] = field(default_factory=dict)
    unknown: int = 0
    unknown_texts: list[str] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        vocabulary: Vocabulary,
        texts: Sequence[str],
        ids: np.ndarray,
        parse: bool,
        shows: bool = True,
    ) -> "Findings":
        found = cls()
        if not parse:
            found.spelt = dict(Counter(vocabulary.special_pattern.findall("\n".join(texts))))
        if vocabulary.unknown_id is not None:
            found.unknown = int(np.count_nonzero(ids == vocabulary.unknown_id))
        # Finding where they are means encoding again, so a few must do.
        for text in texts if found.unknown and shows else ():
            found._show(vocabulary.unknown_in(text))
            if len(found.unknown_texts) >= min(_SHOWN, found.unknown):
                break
        return found

    def _show(self, texts: Iterable[str]) -> None:
        self.unknown_texts = [*self.unknown_texts, *(text[:30] for text in texts)][: 4 * _SHOWN]

    def add(self, other: "Findings") -> None:
        self.spelt = dict(Counter(self.spelt) + Counter(other.spelt))
        self.unknown += other.unknown
        self._show(other.unknown_texts)

    def warn(self, name: str, switch: str) -> None:
        if self.spelt:
            commonest = ", ".join(x for x, _ in Counter(self.spelt).most_common(_SHOWN))
            log.warning(
                f"{sum(self.spelt.values()):,} special token(s) are spelt out in {name} "
                f"({commonest}), and are read as plain text. To read them as tokens, give {switch}."
            )
        if self.unknown:
            shown = ", ".join(map(repr, list(dict.fromkeys(self.unknown_texts))[:_SHOWN]))
            log.warning(
                f"{self.unknown:,} token(s) in {name} are unknown to the vocabulary, so their text "
                f"is lost: {shown}. The vocabularies bytes and bpe:N can spell any text."
            )

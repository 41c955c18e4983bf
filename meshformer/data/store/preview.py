"""A source's first example, as the model will see it."""

import itertools
import logging

import numpy as np

from meshformer.data.problem import Kind
from meshformer.data.store.encoding import TokenBlock
from meshformer.data.vocabularies.base import Vocabulary

log = logging.getLogger(__name__)

# Each part's role and its text.
Preview = list[tuple[str, str]]

_CHARACTERS, _PARTS, _TEXT_TOKENS = 400, 12, 128


def preview_of(block: TokenBlock, kind: Kind, vocabulary: Vocabulary, labels: list[str]) -> Preview:
    ids, ends = block.ids.tolist(), block.ends[:2].tolist()
    if kind == Kind.LABELS:
        return [("input", _shortened(vocabulary.spell(ids[: ends[0]]))), ("label", labels[0])]
    if kind == Kind.PAIRS:
        sides = {"input": ids[: ends[0]], "loss": ids[ends[0] : ends[1]]}
        return [(role, _shortened(vocabulary.spell(side))) for role, side in sides.items()]
    if block.answers is None:
        length = min([*ends, len(ids)])
        return [
            (
                "loss",
                vocabulary.spell(ids[: min(length, _TEXT_TOKENS)])
                + " ..." * (length > _TEXT_TOKENS),
            )
        ]
    cuts = [0, *(np.flatnonzero(np.diff(block.answers[: ends[1]])) + 1).tolist(), ends[1]]
    parts = []
    for start, end in itertools.pairwise(cuts[: _PARTS + 1]):
        # Some tokenizers drop the space before a first word, so a part is spelt in its place.
        text = vocabulary.spell(ids[:end])[len(vocabulary.spell(ids[:start])) :]
        parts.append(("loss" if block.answers[start] else "no loss", _shortened(text)))
    return parts


def _shortened(text: str) -> str:
    half = _CHARACTERS // 2
    return text if len(text) <= _CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def show(preview: Preview, name: str, trains_on_all: bool) -> None:
    parts = [("loss" if trains_on_all and role == "no loss" else role, x) for role, x in preview]
    lines = "".join(f"\n  {role:8}{text!r}" for role, text in parts)
    log.info("The first example of %s, as the model sees it:%s", name, lines)

"""Which columns of a table hold the text, and whether a row is a header."""

import logging
import re
from collections.abc import Mapping, Sequence

from meshformer.config.errors import MeshformerError, either

logger = logging.getLogger(__name__)

# What the user asked for, by feature: a name, a number counted from 1, or None for the default.
Columns = Mapping[str, str | None]

FLAGS = {"inputs": "--input_column", "targets": "--target_column"}

# In order of preference: "source" may also say where an example came from.
_USUAL_NAMES = {
    "inputs": ("inputs", "input", "prompt", "question", "article", "document", "src", "source"),
    "targets": (
        "targets",
        "target",
        "completion",
        "response",
        "answer",
        "output",
        "summary",
        "tgt",
    ),
}
_ROW_LABEL = re.compile(r"|(.*[ _.])?(id|idx|index)|unnamed: 0", re.IGNORECASE)
_OTHER_HEADER_WORDS = """
    text sentence sentences words translation original reference label title content trg id index
    lang language column col ar cs de en es fr hi it ja ko nl pl pt ro ru sv tr uk zh cmn deu eng
    fra spa arabic chinese czech deutsch dutch english french german hindi italian japanese korean
    polish portuguese russian spanish swedish turkish
"""
_HEADER_WORDS = {*_USUAL_NAMES["inputs"], *_USUAL_NAMES["targets"], *_OTHER_HEADER_WORDS.split()}


def by_name(column: str | None) -> bool:
    return column is not None and not re.fullmatch(r"[0-9]{1,9}", column)


def find_name(name: str, names: Sequence[str]) -> int | None:
    """The place of a name, spelt exactly or else apart from case and surrounding spaces."""
    if name in names:
        return names.index(name)
    folded = [known.strip().casefold() for known in names]
    name = name.strip().casefold()
    return folded.index(name) if name in folded else None


def is_usual_name(cell: str) -> bool:
    """Whether a cell reads like "source", "Target text" or "sentence_1"."""
    words = re.findall(r"[^\W\d_]+", cell.casefold())
    return 0 < len(words) <= 3 and _HEADER_WORDS.issuperset(words) and cell[-1] not in ".!?"


def choose_columns(
    columns: Columns, names: Sequence[str], text_columns: Sequence[int], where: str
) -> dict[str, int]:
    """The place of each feature among `names`. Defaults are taken from `text_columns`."""
    chosen = {
        feature: _place_of(column, FLAGS[feature], names, where)
        for feature, column in columns.items()
        if column is not None
    }
    if len(set(chosen.values())) < len(chosen):
        raise MeshformerError(
            f"{where}: --input_column and --target_column are the same column. Name two."
        )
    missing = [feature for feature in columns if feature not in chosen]
    free = [
        place
        for place, name in enumerate(names)
        if place not in chosen.values() and not _ROW_LABEL.fullmatch(name)
    ]
    usual = [
        _usual_place(_USUAL_NAMES[f] if "inputs" in columns else ["text"], names, free)
        for f in missing
    ]
    candidates = [place for place in usual if place is not None]
    if len(candidates) < len(missing):
        candidates = [place for place in free if place in text_columns]
    if len(candidates) < len(missing):
        candidates = free
    if "inputs" not in columns and len(candidates) != len(missing):
        raise MeshformerError(
            f"{where}: a language model reads one column. Choose {_listed(names)} with "
            "--target_column, or use an encoder-decoder hparams set to train on pairs."
        )
    if len(candidates) < len(missing):
        raise MeshformerError(
            f"{where}: pairs need two columns of text, and it has {_listed(names)}. Add the other "
            "side, or name the columns with --input_column and --target_column."
        )

    chosen.update(zip(missing, candidates, strict=False))
    reading = " and ".join(f"{feature} from {names[chosen[feature]]!r}" for feature in columns)
    if len(candidates) > len(missing):
        logger.warning(
            "%s: reading %s. Choose others with --input_column and --target_column.", where, reading
        )
    else:
        logger.info("%s: reading %s.", where, reading)
    return {feature: chosen[feature] for feature in columns}


def _usual_place(usual_names: Sequence[str], names: Sequence[str], free: list[int]) -> int | None:
    places = (find_name(name, names) for name in usual_names)
    return next((place for place in places if place in free), None)


def _place_of(column: str, flag: str, names: Sequence[str], where: str) -> int:
    place = find_name(column, names) if by_name(column) else int(column) - 1
    if place is None or not 0 <= place < len(names):
        raise MeshformerError(
            f"{where}: there is no column {column!r} for {flag}. Choose {_listed(names)}, or a "
            f"number from 1 to {len(names)}."
        )
    return place


def _listed(names: Sequence[str]) -> str:
    return either(repr(name[:30]) for name in names[:20]) if names else "none"

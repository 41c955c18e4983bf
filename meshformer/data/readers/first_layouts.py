"""The columns that the first release chose, for its runs to go on with."""

import re

from meshformer.data.readers.columns import holds_text
from meshformer.data.readers.records import Table, find_name

_USUAL_NAMES = (
    "inputs input prompt question article document src source",
    "targets target completion response answer output summary tgt",
)
_ROW_LABEL = re.compile(r" *|(.*[ _.])?(id|idx|index)|unnamed: 0", re.IGNORECASE)


def first_choice(table: Table, given: list[str | None]) -> list[str | None]:
    """`given` has the flags' column for each side. It comes back as it is if none can be chosen."""
    names = list(table.probe[0])
    free = [name for name in names if name not in given and not _ROW_LABEL.fullmatch(name)]
    sides = zip(given, _USUAL_NAMES if len(given) == 2 else ["text"], strict=True)
    places = [[find_name(x, free) for x in usual.split()] for side, usual in sides if not side]
    usual = [free[x[0]] for found in places if (x := [i for i in found if i is not None])]
    texts = [name for name in free if holds_text(table, name)]
    chosen = next((x for x in (usual, texts, free) if len(x) >= len(places)), [])
    has_lists = any(isinstance(table.probe[0][name], list) for name in chosen[: len(places)])
    if has_lists or not chosen or (len(given) == 1 and len(chosen) > 1):
        return given
    return [side or chosen.pop(0) for side in given]

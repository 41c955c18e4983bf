"""Joins several microbatches into one feed, for a pipeline in exact mode.

Each microbatch keeps the graph that it would have alone, and so gives the same bits. The first
one's features and outputs keep their names, and those of the others get a prefix.
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar

Value = TypeVar("Value")

_PREFIX = "microbatch/"


def join(parts: Sequence[Mapping[str, Value]]) -> dict[str, Value]:
    first, *others = parts
    prefixed = (
        (f"{_PREFIX}{number}/{name}", x)
        for number, part in enumerate(others, 1)
        for name, x in part.items()
    )
    return {**first, **dict(prefixed)}


def split(joined: Mapping[str, Value]) -> list[dict[str, Value]]:
    """Undoes `join`. Any name without a prefix belongs to the first part."""
    parts: dict[int, dict[str, Value]] = {0: {}}
    for key, x in joined.items():
        _, number, name = key.split("/", 2) if key.startswith(_PREFIX) else ("", "0", key)
        parts.setdefault(int(number), {})[name] = x
    return [parts[number] for number in sorted(parts)]

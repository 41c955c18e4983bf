"""The errors that users are meant to read."""

import difflib
import numbers
from collections.abc import Iterable
from typing import Any


class MeshformerError(ValueError):
    """A mistake that the user can mend. The message names the cause and the remedy."""


class RunError(MeshformerError):
    """A run that was set up correctly cannot go on: it diverged, or lost a worker or its disk."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known names nearest to `name`, or all of them if they are few."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name[:200], names, n=3, cutoff=0.6)
    if nearest:
        return f"Did you mean {either(nearest)}?"
    if 0 < len(names) <= 16:
        return f"Choose from {', '.join(names)}."
    return "`meshformer list` shows the choices."


def either(choices: Iterable[object]) -> str:
    """'a, b or c'."""
    *most, last = map(str, choices)
    return f"{', '.join(most)} or {last}" if most else last


def check_count(argument: str, value: Any, least: int = 1) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise MeshformerError(
            f"{argument} must be a whole number of at least {least}, and is {value!r}."
        )

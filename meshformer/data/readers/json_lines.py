"""Examples from JSON Lines files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from meshformer.config.errors import MeshformerError
from meshformer.data.readers.columns import Columns, choose_columns, find_name
from meshformer.data.readers.lines import read_lines


def read_json_lines(
    path: Path, columns: Columns, encoding: str | None
) -> Iterator[tuple[int, dict[str, str]]]:
    """The line number and the chosen fields of each record. The first record settles the keys."""
    keys: dict[str, str] = {}
    for number, line in enumerate(read_lines(path, encoding), 1):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        record = _parse(line, where)
        if not keys:
            names = list(record)
            texts = [place for place, name in enumerate(names) if isinstance(record[name], str)]
            places = choose_columns(columns, names, texts, where)
            keys = {feature: names[place] for feature, place in places.items()}
        yield number, {feature: _text(record, key, where) for feature, key in keys.items()}


def _parse(line: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(line, strict=False)
        if isinstance(record, list) and not any(isinstance(item, dict) for item in record):
            return {f"column {place}": value for place, value in enumerate(record, 1)}
        if isinstance(record, dict):
            return dict(_flatten(record))
        reason = "it is no object"
    except (ValueError, RecursionError) as error:
        reason = f"it is not valid JSON ({getattr(error, 'msg', error)})"
    raise MeshformerError(
        f"{where}: {reason}. JSON Lines has one whole object on each line, such as "
        '{"inputs": "Hello", "targets": "Hallo"}.'
    )


def _flatten(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """{"translation": {"en": ...}} has the column "translation.en"."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _text(record: dict[str, Any], key: str, where: str) -> str:
    if key not in record:
        place = find_name(key, list(record))
        if place is None:
            raise MeshformerError(
                f"{where}: it has no key {key!r}, which the first record has. Add the key, or "
                "delete the line."
            )
        key = list(record)[place]
    value = record[key]
    if isinstance(value, list):
        raise MeshformerError(
            f"{where}: {key!r} holds a list, not text. Choose other keys with --input_column "
            "and --target_column."
        )
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value)

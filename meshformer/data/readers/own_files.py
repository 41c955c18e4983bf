"""The problem that the flags --train_data and --eval_data describe."""

import glob
import itertools
import logging
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from meshformer.config.errors import MeshformerError, suggestion
from meshformer.data.problem import DatasetSplit, Problem, Sample
from meshformer.data.readers.columns import Columns
from meshformer.data.readers.json_lines import read_json_lines
from meshformer.data.readers.lines import read_lines, read_text
from meshformer.data.readers.tables import read_table

logger = logging.getLogger(__name__)

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".tsv", ".csv")

# A path, a glob or a folder, or several.
Files = str | tuple[str, ...]
Numbered = Iterator[tuple[int, dict[str, str]]]


class MissingFilesError(MeshformerError):
    """A path or a pattern names no file."""


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def find_files(patterns: Files) -> list[Path]:
    return [path for pattern in listed(patterns) for path in _matches(pattern)]


def _matches(pattern: str) -> list[Path]:
    """The file, the files that match the glob, or the visible files below the folder, sorted."""
    matches = [pattern] if os.path.exists(pattern) else glob.glob(pattern, recursive=True)
    for folder in list(filter(os.path.isdir, matches)):
        matches += glob.glob(os.path.join(glob.escape(folder), "**"), recursive=True)
    files = sorted({Path(match) for match in matches if os.path.isfile(match)})
    if files:
        return files
    if os.path.isdir(pattern):
        raise MissingFilesError(f"the folder {pattern} holds no files.")
    if matches:
        raise MeshformerError(
            f"{pattern} is not a regular file. The data is read more than once, so save it first."
        )
    folder, name = os.path.split(pattern)
    neighbours = glob.glob("*", root_dir=folder or ".")
    hint = suggestion(name, neighbours)
    hint = hint if hint.startswith("Did you mean") else "Check the path."
    raise MissingFilesError(f"there is no file {pattern}. {hint}")


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@dataclass
class OwnFiles(Problem):
    """One split: `data` alone, or `data` aligned line by line with `targets`."""

    data: Files
    targets: Files | None = None
    has_inputs: bool = True
    input_column: str | None = None
    target_column: str | None = None
    encoding: str | None = None

    def source_files(self) -> list[Path]:
        return find_files(self.data) + (find_files(self.targets) if self.targets else [])

    def revision(self) -> str:
        # Raise it when the readers come to read a file differently.
        return "1"

    def generate_samples(
        self, data_dir: str, tmp_dir: str, dataset_split: DatasetSplit
    ) -> Iterator[Sample]:
        files = find_files(self.data)
        if self.targets is None:
            for path in files:
                yield from self._read(path)
            return
        target_files = find_files(self.targets)
        if len(files) != len(target_files):
            raise MeshformerError(
                f"{self.data} names {len(files)} file(s) and {self.targets} names "
                f"{len(target_files)}. They are paired in sorted order, so give as many of each."
            )
        for inputs, targets in zip(files, target_files, strict=True):
            yield from _complete(_aligned_lines(inputs, targets, self.encoding), inputs)

    def _read(self, path: Path) -> Iterator[Sample]:
        suffix = suffix_of(path)
        columns: Columns = {"targets": self.target_column}
        if self.has_inputs:
            columns = {"inputs": self.input_column, **columns}
        is_table = self.has_inputs or self.target_column is not None

        if suffix in JSON_SUFFIXES or (is_table and _starts_like_json(path, self.encoding)):
            yield from _complete(read_json_lines(path, columns, self.encoding), path)
        elif is_table:
            yield from _complete(read_table(path, suffix, columns, self.encoding), path)
        else:
            if suffix in TABLE_SUFFIXES:
                logger.warning(
                    "%s is read as running text, because the model is decoder-only. Choose one "
                    "column with --target_column, or an encoder-decoder set for pairs.",
                    path,
                )
            yield {"targets": _with_final_newline(read_text(path, self.encoding))}


def _starts_like_json(path: Path, encoding: str | None) -> bool:
    with closing(line.strip() for line in read_lines(path, encoding)) as lines:
        first = next(filter(None, lines), "")
    return first.startswith('{"') and first.endswith("}") and "\t" not in first


def _with_final_newline(pieces: Iterator[str]) -> Iterator[str]:
    piece = "\n"
    for piece in pieces:
        yield piece
    if not piece.endswith("\n"):
        yield "\n"


def _aligned_lines(inputs: Path, targets: Path, encoding: str | None) -> Numbered:
    pairs = itertools.zip_longest(read_lines(inputs, encoding), read_lines(targets, encoding))
    counts, is_aligned = [0, 0], True
    for number, (source, target) in enumerate(pairs, 1):
        counts[0] += source is not None
        counts[1] += target is not None
        if source is not None and target is not None:
            yield number, {"inputs": source.strip(), "targets": target.strip()}
        elif (source or target or "").strip():  # Blank lines at one file's end shift nothing.
            is_aligned = False
    if not is_aligned:
        raise MeshformerError(
            f"{inputs} has {counts[0]:,} lines and {targets} has {counts[1]:,}, so line "
            f"{min(counts) + 1:,} has no partner. Each line must belong to the same line of the "
            "other file: look for one that is missing or was split in two."
        )


def _complete(examples: Numbered, path: Path) -> Iterator[Sample]:
    """Leaves out empty rows, and with a warning the pairs that lack one side."""
    halves, first = 0, 0
    for number, example in examples:
        filled = [bool(text.strip()) for text in example.values()]
        if all(filled):
            yield example
        elif any(filled):
            halves, first = halves + 1, first or number
    if halves:
        logger.warning(
            "%s: dropped %d pair(s) with one empty side, the first on line %d.", path, halves, first
        )

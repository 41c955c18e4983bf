"""Examples from TSV and CSV files."""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from meshformer.config.errors import MeshformerError
from meshformer.data.readers.columns import (
    Columns,
    by_name,
    choose_columns,
    find_name,
    is_usual_name,
)
from meshformer.data.readers.lines import MAX_LINE_LENGTH, read_lines

logger = logging.getLogger(__name__)

# The delimiter, the header and the columns are decided from this many rows.
_PROBE_ROWS = 200
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_NUMBER = re.compile(r"[-+]?[\d.,]*")
_IDENTIFIER = re.compile(r"[^\W\d]\w*")


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def read_table(
    path: Path, suffix: str, columns: Columns, encoding: str | None
) -> Iterator[tuple[int, dict[str, str]]]:
    """The line number and the chosen cells of each row below the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
    lines = read_lines(path, encoding)
    head = list(itertools.islice(lines, _PROBE_ROWS))
    delimiter = _delimiter(head, suffix, len(columns))
    if delimiter is None:
        raise MeshformerError(
            f"{path} has one column, and this model trains on pairs. Give the other side with "
            "--train_targets (--eval_targets for --eval_data), or use a TSV, CSV or JSON Lines "
            "file. For plain text, choose a decoder-only set, such as mtf_transformer_tiny_lm."
        )
    lines = itertools.chain(head, lines)
    if delimiter == "\t":
        rows = _tsv_rows(lines, _quotes_cells(head))
    else:
        rows = _csv_rows(lines, delimiter, path)
    rows = (row for row in rows if row.filled)
    probe = list(itertools.islice(rows, _PROBE_ROWS))
    if not probe:
        return

    header, probe = _split_header(probe, columns, suffix, path)
    width = len(header.cells) if header else _usual_width(probe)
    names = header.cells if header else [f"column {place + 1}" for place in range(width)]
    places = choose_columns(columns, names, _text_columns(probe, width), str(path))

    for row in itertools.chain(probe, rows):
        if header and row.cells == header.cells:
            continue
        if len(row.cells) <= max(places.values()) or any(row.cells[width:]):
            remedy = "Remove the stray tab" if delimiter == "\t" else "Put quotes around the text"
            raise MeshformerError(
                f"{path}, line {row.line}: it has {len(row.cells)} column(s) where the table has "
                f"{width}. {remedy if len(row.cells) > width else 'Complete the row'}, or delete "
                "the line."
            )
        yield row.line, {feature: row.cells[place] for feature, place in places.items()}


def _delimiter(lines: list[str], suffix: str, min_width: int) -> str | None:
    """The delimiter that gives the most rows of one width, or None if there are too few columns."""
    lines = [line.replace("\r", " ") for line in lines if line.strip()]

    def regular_rows(delimiter: str) -> int:
        quote = None if delimiter == "\t" else '"'
        try:
            rows = list(csv.reader(lines, delimiter=delimiter, quotechar=quote))
        except csv.Error:
            return 0
        widths = Counter(len(row) for row in rows if len(row) > 1)
        # A title has no delimiter, and prose has one here and there.
        is_common = widths.total() >= max(len(rows) / 2, 1) or suffix == ".csv"
        return max(widths.values(), default=0) if is_common else 0

    if regular_rows("\t") and suffix != ".csv":
        return "\t"
    # On a tie, the delimiter that is rarer in prose wins.
    best = max("\t;|," if suffix in (".csv", ".tsv") else "\t", key=regular_rows)
    if regular_rows(best):
        return best
    if min_width == 1 or not lines:
        return "," if suffix == ".csv" else "\t"
    return None


def _quotes_cells(lines: list[str]) -> bool:
    """Whether a program wrote this TSV with CSV's quoting. Otherwise quotes are text."""
    cells = [cell for line in lines if "\t" in line for cell in line.split("\t") if cell]
    quoted = [cell for cell in cells if '"' in cell]
    if not all(_QUOTED.fullmatch(cell) for cell in quoted):
        return False
    return len(quoted) == len(cells) or any('""' in cell[1:-1] for cell in quoted)


def _tsv_rows(lines: Iterable[str], quotes_cells: bool) -> Iterator[Row]:
    """One row a line, so that an unmatched quote cannot swallow the rows below it."""

    def unquote(cell: str) -> str:
        if (quotes_cells or '""' in cell[1:-1]) and _QUOTED.fullmatch(cell):
            return cell[1:-1].replace('""', '"').strip()
        return cell

    for number, line in enumerate(lines, 1):
        cells = [cell.strip() for cell in line.split("\t")]
        yield Row(number, list(map(unquote, cells)) if '"' in line else cells)


def _csv_rows(lines: Iterable[str], delimiter: str, path: Path) -> Iterator[Row]:
    # The csv module would end a row at a lone CR. No line holds a lone surrogate.
    hidden = (line.replace("\r", "\ud800") + "\n" for line in lines)
    reader = csv.reader(hidden, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            yield Row(number, [cell.replace("\ud800", "\r").strip() for cell in cells])
            number = reader.line_num + 1
    except csv.Error as error:
        raise MeshformerError(
            f"{path}, line {number}: its quotes do not match ({error}). Put quotes around the "
            "whole cell, and double the quotes inside it."
        ) from error


def _split_header(
    rows: list[Row], columns: Columns, suffix: str, path: Path
) -> tuple[Row | None, list[Row]]:
    """The header, if there is one, and the rows of data. Titles above them are left out."""
    start = _find_header(rows, columns)
    has_header = start is not None
    if start is None:
        needed = min(2, _usual_width(rows))
        start = next((i for i, row in enumerate(rows) if row.filled >= needed), 0)
        # A name that matched no row is reported against the row where the header would be.
        has_header = any(map(by_name, columns.values()))
    first, rest = rows[start], rows[start + 1 :]
    for title in rows[:start]:
        logger.warning("%s, line %d: skipped as a title above the table.", path, title.line)

    if not has_header and _is_words(first) and _has_row_numbers(rest):
        has_header = True
    if not has_header and _is_words(first) and sum(map(_is_words, rest)) < len(rest) / 4:
        # CSV files nearly always have a header, and tab-separated corpora seldom do.
        has_header = suffix == ".csv"
        logger.warning(
            "%s, line %d: %s is read as %s.",
            path,
            first.line,
            first.cells,
            "a header. If it is an example, add a header above it"
            if has_header
            else "an example. If it is a header, name its columns with --input_column and "
            "--target_column",
        )
    return (first, rest) if has_header else (None, [first, *rest])


def _find_header(rows: list[Row], columns: Columns) -> int | None:
    named = [column for column in columns.values() if column and by_name(column)]
    width = _usual_width(rows)
    for index, row in enumerate(rows):
        if named:
            if all(find_name(name, row.cells) is not None for name in named):
                return index
        elif len({cell for cell in row.cells if is_usual_name(cell)}) >= min(len(columns), width):
            if len(row.cells) >= width:
                return index
        elif row.filled >= width:
            break
    return None


def _is_words(row: Row) -> bool:
    return all(_IDENTIFIER.fullmatch(cell) for cell in row.cells if cell)


def _has_row_numbers(rows: list[Row]) -> bool:
    return len(rows) > 1 and all(row.cells[0].isdecimal() for row in rows)


def _usual_width(rows: list[Row]) -> int:
    """The commonest number of cells, apart from titles where there is more than one column."""
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (width > 1, widths[width], -width), default=0)


def _text_columns(rows: list[Row], width: int) -> list[int]:
    """The columns that hold more than row numbers or blanks."""
    return [
        place
        for place in range(width)
        if not all(_NUMBER.fullmatch(row.cells[place]) for row in rows if place < len(row.cells))
    ]

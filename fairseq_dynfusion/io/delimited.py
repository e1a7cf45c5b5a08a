"""Splits TSV and CSV text into rows, as scripts and spreadsheet programs write it."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..errors import InputError

SAMPLE_SIZE = 200  # rows from which the dialect is inferred
TRIPLE_BAR = "|||"  # the delimiter of fast_align's corpora and OpenNMT's lexicons

_DELIMITER_DIRECTIVE = re.compile(r'"?sep=(.)"?\s*')  # Excel's optional first line
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*"')
_ESCAPED_CELL = re.compile(r'"((?:[^"]*"")+[^"]*)"')


class TableRow(NamedTuple):
    line_number: int
    cells: list[str]


def parse_table(lines: Iterable[str], name: object) -> Iterator[TableRow]:
    """Yield the non-empty rows of ``lines``, inferring the delimiter and the quoting.

    ``lines`` have no line endings, and ``name`` identifies them in error messages. A quoted cell
    may span several lines.
    """
    lines = (line.replace("\r", " ") for line in lines)
    sample = list(itertools.islice(lines, SAMPLE_SIZE))
    if directive := _DELIMITER_DIRECTIVE.fullmatch(sample[0] if sample else ""):
        delimiter, sample[0] = directive[1], ""
    else:
        delimiter = _infer_delimiter(sample)
    if delimiter == TRIPLE_BAR or (delimiter == "\t" and not _has_csv_quoting(sample)):
        numbered_lines = enumerate(itertools.chain(sample, lines), 1)
        rows: Iterable[TableRow] = (
            TableRow(line_number, [_unescape_cell(cell) for cell in line.split(delimiter)])
            for line_number, line in numbered_lines
        )
    else:
        rows = _parse_csv(itertools.chain(sample, lines), delimiter, name)
    return (row for row in rows if "".join(row.cells).strip())


def _infer_delimiter(lines: Sequence[str]) -> str:
    """Return the delimiter that splits the most rows into the same number of cells."""
    lines = [line for line in lines if line.strip()]
    for delimiter in ("\t", TRIPLE_BAR):  # unlike punctuation, these are rare within sentences
        if 2 * sum(delimiter in line for line in lines) > len(lines):
            return delimiter

    def count_consistent_rows(delimiter: str) -> int:
        try:
            rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            return 0
        return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)

    delimiter = max("\t;|,", key=count_consistent_rows)
    return delimiter if 2 * count_consistent_rows(delimiter) >= min(len(lines), 4) else ","


def _has_csv_quoting(lines: Sequence[str]) -> bool:
    """Whether the quotes in tab-separated ``lines`` delimit cells, rather than being text."""
    reader = csv.reader((f"{line}\n" for line in lines), delimiter="\t", strict=True)
    try:
        parsed_widths = {len(row) for row in reader if len(row) > 1}
    except csv.Error:
        if reader.line_num < SAMPLE_SIZE:  # otherwise the sample ends within a cell
            return False
        parsed_widths = set()
    rows = [line.split("\t") for line in lines if line.strip()]
    cells = [cell for row in rows for cell in row]
    if any(map(_ESCAPED_CELL.fullmatch, cells)):
        return True
    if any(len(row) > 1 and all(map(_QUOTED_CELL.fullmatch, row)) for row in rows[:1]):
        return not any(" " in cell for cell in rows[0]) or all(map(_QUOTED_CELL.fullmatch, cells))
    # A line break or tab within a cell leaves an unclosed quote and a row of the wrong width.
    width = max(parsed_widths, default=0)
    if any(len(row) != width and any(cell.count('"') % 2 for cell in row) for row in rows):
        return True
    # Excel quotes the cells that contain a comma; other programs quote every text cell.
    with_commas = [cell for cell in cells if "," in cell]
    with_quotes = [cell for cell in cells if '"' in cell]
    return (len(with_commas) > 1 or 2 * len(with_quotes) > len(cells) > 4) and all(
        map(_QUOTED_CELL.fullmatch, with_commas + with_quotes)
    )


def _unescape_cell(cell: str) -> str:
    """Only a spreadsheet program doubles the quotes within a quoted cell."""
    match = _ESCAPED_CELL.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def _parse_csv(lines: Iterable[str], delimiter: str, name: object) -> Iterator[TableRow]:
    reader = csv.reader(
        (f"{line}\n" for line in lines), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    line_number = 1
    try:
        for cells in reader:
            yield TableRow(line_number, [cell.replace("\n", " ") for cell in cells])
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {line_number}: invalid quoting ({error}); enclose the whole cell in "
            'quotes and double each " within it.'
        ) from None

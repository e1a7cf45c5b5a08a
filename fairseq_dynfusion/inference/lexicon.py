"""The bilingual lexicon that translates the source words which replace ``<unk>``."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..errors import InputError
from ..io.delimited import TRIPLE_BAR, TableRow, parse_table
from ..io.lines import PathLike, normalize, read_lines
from ..preparing.columns import find_header, is_header
from ..preparing.corpus import SAMPLE_SIZE, Format, detect_format
from ..text.direction import find_reversed_entry
from ..text.tokenization_levels import WORDS, detect_subword_type

_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|-inf")
_NULL_WORDS = ("NULL", "<eps>")  # Moses and fast_align pair unaligned words with these


class _ScoredEntry(NamedTuple):
    word: str
    translation: str
    score: float


def read_lexicon(
    path: PathLike, encoding: str = "utf-8", languages: Sequence[str] = ("src", "tgt")
) -> dict[str, str]:
    """Read a mapping from source words to translations. A word's first entry takes precedence.

    Fields are separated by tabs, ``|||`` or spaces, or as in CSV. A header may select the columns
    by the names of ``languages``. If every row has a numeric third field, as an aligner's table
    does, the entry with the highest score takes precedence.
    """
    rows = _apply_header(_read_rows(path, encoding, languages), languages, path)
    if not rows:
        raise InputError(f"the lexicon {path} is empty; omit it to copy the source words.")
    for line_number, cells in rows:
        if len(cells) < 2 or not all(cells[:2]):
            raise InputError(
                f"{path}, line {line_number}: {''.join(cells)[:40]!r} has no translation; write a "
                "source word, a tab or a space, and its translation."
            )
    if all(len(cells) == 3 and _NUMBER.fullmatch(cells[2]) for _, cells in rows):
        lexicon = _select_best([_ScoredEntry(c[0], c[1], float(c[2])) for _, c in rows])
    elif row := next((row for row in rows if len(row.cells) > 2), None):
        raise InputError(
            f"{path}, line {row.line_number}: the extra column {row.cells[2][:40]!r} follows the "
            "translation; give every line two fields or a numeric third field, or add a header "
            "that names the source and target columns."
        )
    else:
        lexicon = {word: translation for _, (word, translation) in reversed(rows)}
    _check_entries(lexicon, path)
    return lexicon


def check_lexicon(
    lexicon: Mapping[str, str], source: Iterable[str], target: Iterable[str], name: object
) -> None:
    """Raise ``InputError`` if the samples ``source`` and ``target`` show swapped columns."""
    if entry := find_reversed_entry(list(lexicon.items()), source, target):
        word, text = entry
        raise InputError(
            f"the lexicon {name} translates from the target language, as in {word!r} to {text!r}; "
            "swap its columns, or give the aligner's table of the other direction (Moses: lex.f2e)."
        )


def _read_rows(path: PathLike, encoding: str, languages: Sequence[str]) -> list[TableRow]:
    """Return the non-empty rows with normalized cells."""
    lines = list(read_lines(path, encoding, keep_tabs=True))
    for line_number, line in enumerate(lines[:SAMPLE_SIZE], 1):
        if line.count(TRIPLE_BAR) > 1:
            raise InputError(
                f"{path}, line {line_number}: this is a phrase table; give a word translation "
                "table, such as Moses's lex.f2e."
            )
    file_format = detect_format(lines[:SAMPLE_SIZE], path)
    if file_format in (Format.JSONL, Format.TMX):
        raise InputError(
            f"the lexicon {path} is {file_format.value}; export it as a two-column TSV or CSV file."
        )
    if file_format is Format.TABLE:
        rows = list(parse_table(lines, path))
    else:
        rows = [TableRow(n, [line]) for n, line in enumerate(lines, 1) if line.strip()]
    has_scores = all(
        _NUMBER.fullmatch(cells[-1].rpartition(" ")[2]) for _, cells in rows[1:] or rows
    )
    rows = [
        TableRow(n, _split_line(cells[0], has_scores) if len(cells) == 1 else cells)
        for n, cells in rows
    ]
    return [TableRow(n, list(map(normalize, cells))) for n, cells in rows]


def _split_line(line: str, has_scores: bool) -> list[str]:
    """Split a line of a file that has no uniform delimiter. Translations may contain spaces."""
    if TRIPLE_BAR in line:
        return line.split(TRIPLE_BAR)
    if "\t" in line:
        cells = line.split("\t")
        return [c[1:-1].replace('""', '"') if re.fullmatch('".+"', c) else c for c in cells]
    fields = line.split()
    if len(fields) < 3 or has_scores or ("." in fields[-1] and _NUMBER.fullmatch(fields[-1])):
        return fields
    return [fields[0], " ".join(fields[1:])]


def _apply_header(rows: list[TableRow], languages: Sequence[str], path: PathLike) -> list[TableRow]:
    """Drop the header and empty cells, and order the columns as source, target and score."""
    header = find_header(rows, languages, path)
    if header is None:
        if rows and is_header(rows[0].cells) and max(map(len, rows[0].cells)) > 3:
            raise InputError(
                f"{path}, line {rows[0].line_number}: the header {rows[0].cells!r} does not name "
                f"{' and '.join(languages)}; rename its columns source and target, or remove it."
            )
        return [TableRow(line_number, list(filter(None, cells))) for line_number, cells in rows]
    columns = list(header.columns)
    for index, label in enumerate(rows[header.row_index].cells):
        if re.fullmatch("(log.?)?(p|prob|probability)|score|count", label.lower()):
            columns[2:] = [index]
    return [
        TableRow(line_number, [cells[i] for i in columns if i < len(cells)])
        for line_number, cells in rows[header.row_index + 1 :]
    ]


def _select_best(entries: Sequence[_ScoredEntry]) -> dict[str, str]:
    """Return each word's highest-scoring translation.

    Moses and Marian write the translation first. That order is detected from the column over
    whose values the probabilities sum to 1.
    """
    first_sums, second_sums = _sum_scores(entries, 0), _sum_scores(entries, 1)
    is_distribution = len(second_sums) < len(entries) and max(second_sums) < 1.01
    if is_distribution and max(first_sums) > 1.01 and sum(second_sums) > 0.8 * len(second_sums):
        entries = [_ScoredEntry(word, translation, score) for translation, word, score in entries]
    ranked = sorted(entries, key=lambda entry: -entry.score)
    return {
        word: translation
        for word, translation, _ in reversed(ranked)
        if word not in _NULL_WORDS and translation not in _NULL_WORDS
    }


def _sum_scores(entries: Sequence[_ScoredEntry], column: int) -> list[float]:
    sums: dict[object, float] = defaultdict(float)
    for entry in entries:
        sums[entry[column]] += entry.score
    return list(sums.values())


def _check_entries(lexicon: Mapping[str, str], path: PathLike) -> None:
    if (subword_type := detect_subword_type([*lexicon, *lexicon.values()])) != WORDS:
        raise InputError(f"the lexicon {path} contains {subword_type}; align whole words instead.")
    if len(lexicon) > 20 and all(map(_NUMBER.fullmatch, lexicon.values())):
        raise InputError(
            f"the lexicon {path} has numbers as translations, like a dict.txt; write a source "
            "word, a tab or a space, and its translation."
        )

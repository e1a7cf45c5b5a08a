"""Finds each language among the columns of a table, or the variants of a translation unit."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..errors import InputError
from ..io.delimited import SAMPLE_SIZE, TableRow
from ..io.lines import normalize
from ..text.language import LanguageTag, match_language, parse_language_name, parse_language_tag

type Record = tuple[str, ...]  # one sentence per requested language

MAX_TITLE_ROWS = 10

_ROLE_WORDS = {
    "source": "source|src|original|input|原文|源文|quelle|quelltext|ausgangstext",
    "target": "target|tgt|trg|translation|translated|reference|ref|output|訳文|翻訳|译文|ziel"
    "|zieltext|übersetzung|traduction|traducción",
    "text": "text|sentence|segment|term|word|content",
}
_ROLE_PATTERNS = {
    role: re.compile(rf"(?<![^\W_])(?:{words})s?(?![^\W_])") for role, words in _ROLE_WORDS.items()
}
_IDENTIFIER = re.compile(r"[!-~]*\d[!-~]*|[\d-]+[ T][\d:]+")  # also scores and timestamps
_LANGUAGE_CODE = re.compile(r"(__)?([a-z]{2,3}|[A-Z]{2})([-_][A-Za-z0-9]{2,4}){0,2}(__)?")


class TranslationUnit(NamedTuple):
    line_number: int
    labels: list[str]  # the language of each text
    texts: list[str]


class Header(NamedTuple):
    row_index: int
    columns: tuple[int, ...]  # the index of each requested language


class _Label(NamedTuple):
    tag: LanguageTag | None
    role: str | None


def select_columns(
    rows: Iterator[TableRow], languages: Sequence[str], name: object
) -> Iterator[Record]:
    """Yield the cells of ``rows`` that are in ``languages``, in that order.

    They are identified by a header, else by columns of language codes, else by position among the
    columns that hold text. ``name`` identifies the table in error messages.
    """
    sample = list(itertools.islice(rows, SAMPLE_SIZE))
    if not sample:
        return
    width = Counter(len(row.cells) for row in sample).most_common(1)[0][0]
    full_rows = [[cell.strip() for cell in row.cells] for row in sample if len(row.cells) == width]
    values = [list(filter(None, column)) for column in zip(*full_rows)]
    min_count = min(len(full_rows), 2)  # the header of an empty column is not a value
    code_columns, text_columns = [], []
    for index, column in enumerate(values):
        if len(column) >= min_count and _contains_language_codes(column, languages):
            code_columns.append(index)
        elif column and not _contains_ids(column, width > len(languages)):
            text_columns.append(index)
    header = find_header(sample, languages, name, code_columns)
    header_cells = [sample[header.row_index].cells[i] for i in header.columns] if header else []
    if code_columns and not any(_parse_label(cell).tag for cell in header_cells):
        if len(code_columns) < len(text_columns) and len(languages) == 1:
            text_columns = [i + 1 for i in code_columns if i + 1 in text_columns]
        if len(code_columns) == len(text_columns) >= len(languages):
            last_column = max(*code_columns, *text_columns)
            table = _check_widths(itertools.chain(sample, rows), last_column, width, name)
            units = (
                TranslationUnit(
                    line_number,
                    [cells[i].strip() for i in code_columns],
                    [cells[i] for i in text_columns],
                )
                for line_number, cells in table
            )
            yield from select_variants(units, languages, name)
            return
    if header:
        columns, width = header.columns, len(sample[header.row_index].cells)
        sample = sample[header.row_index + 1 :]
    else:
        _check_headerless(sample[0], text_columns, languages, name)
        columns = tuple(text_columns)
    for _, cells in _check_widths(itertools.chain(sample, rows), max(columns), width, name):
        record = tuple(cells[i] for i in columns)
        if not header_cells or list(record) != header_cells:  # concatenated files repeat it
            yield record


def select_variants(
    units: Iterable[TranslationUnit], languages: Sequence[str], name: object
) -> Iterator[Record]:
    """Yield the texts in ``languages`` of each unit that has all of them."""
    seen_labels: dict[tuple[str, ...], tuple[int, ...]] = {}
    first_labels: dict[str, str] = {}
    for line_number, labels, texts in units:
        if (key := tuple(labels)) not in seen_labels:
            location = f"{name}, line {line_number}"
            distinct = tuple(dict.fromkeys(labels))  # of alternative translations, use the first
            selected = [distinct[i] for i in match_labels(distinct, languages, location)]
            seen_labels[key] = tuple(map(labels.index, selected))
            for lang, label in zip(languages, selected):
                _check_same_variant(first_labels, lang, label, location)
        if indices := seen_labels[key]:
            yield tuple(texts[i] for i in indices)
    if not any(seen_labels.values()):
        available = ", ".join(sorted(set().union(*seen_labels))[:20]) or "none"
        raise InputError(
            f"{name} has no translation unit in {' and '.join(languages)}; its languages are: "
            f"{available}. Check the language options, which take _ in place of -."
        )


def find_header(
    rows: Sequence[TableRow],
    languages: Sequence[str],
    name: object,
    ignored_columns: Sequence[int] = (),
) -> Header | None:
    """Find the row that names a column for each of ``languages``, below any title rows."""
    for row_index, (line_number, cells) in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        labels = ["" if i in ignored_columns else cell for i, cell in enumerate(cells)]
        tags = [_parse_label(label).tag for label in labels if label.strip()]
        if len(tags) > 1 and len(set(tags)) == 1 and tags[0]:
            continue  # a translation of a language's name
        if columns := match_labels(labels, languages, f"{name}, line {line_number}"):
            if all(_is_title(row.cells, cells) for row in rows[:row_index]):
                return Header(row_index, columns)
            if len(languages) > 1:
                raise InputError(
                    f"{name}, line {line_number} is a header, but the lines above it look like "
                    "data; remove them, or move the header to line 1."
                )
    return None


def is_header(cells: Sequence[str]) -> bool:
    """Whether ``cells`` name two different languages, or a source and a target."""
    labels = {label for label in map(_parse_label, cells) if _is_plausible(label)}
    return len(labels) > 1


def match_labels(labels: Sequence[str], languages: Sequence[str], location: str) -> tuple[int, ...]:
    """Return the index in ``labels`` of each of ``languages``, or () unless all are present.

    A label is a language code or name, or else a role such as ``source``. A single language has
    the role of the target. Raises ``InputError``, citing ``location``, if labels tie.
    """
    candidates = _find_candidates(tuple(labels), tuple(languages))
    if not all(candidates):
        return ()
    for lang, indices in zip(languages, candidates):
        if len(indices) > 1:
            raise InputError(
                f"{location}: {' and '.join(repr(labels[i]) for i in indices)} each match the "
                f"language {lang}; keep only one of them in the file, or specify the variant in "
                "the language option, as in en_GB."
            )
    columns = tuple(indices[0] for indices in candidates)
    return columns if len(set(columns)) == len(columns) else ()


@functools.lru_cache(maxsize=256)
def _find_candidates(labels: tuple[str, ...], languages: tuple[str, ...]) -> list[list[int]]:
    keys = [label.strip().lower().replace("-", "_") for label in labels]
    roles = [("source",), ("target",)] if len(languages) == 2 else [("text", "target")]
    candidates = []
    for lang, lang_roles in zip(languages, roles):
        indices = [i for i, key in enumerate(keys) if key == lang.lower()]
        if not indices:
            tags, label_roles = zip(*map(_parse_label, labels)) if labels else ((), ())
            indices = match_language(tags, lang)
            for role in lang_roles:
                unlabeled = (i for i, tag in enumerate(tags) if tag is None)
                indices = indices or [i for i in unlabeled if label_roles[i] == role]
        candidates.append(indices)
    return candidates


@functools.lru_cache(maxsize=4096)
def _parse_label(label: str) -> _Label:
    """Parse a column name such as ``en-US``, ``Japanese``, ``Source (en)`` or ``text_ja``."""
    remainder, role = normalize(label).lower().replace("[", "(").replace("]", ")"), None
    for candidate_role, pattern in _ROLE_PATTERNS.items():
        remainder, count = pattern.subn("", remainder)
        role = role or (candidate_role if count else None)
    remainder = remainder.strip(' _-:"')
    if remainder.startswith("(") and remainder.endswith(")"):
        remainder = remainder[1:-1]
    if not remainder:
        return _Label(None, role)
    if role and remainder == "id":  # source_id is not Indonesian
        return _Label(None, None)
    return _Label(parse_language_name(remainder), None)


def _is_plausible(label: _Label) -> bool:
    """Many short words are codes or names of rare languages, so require an ISO 639-1 code."""
    if label.tag is None or len(label.tag.language) > 2:
        return label.role is not None
    import langcodes

    return langcodes.tag_is_valid(label.tag.language)


def _is_title(cells: Sequence[str], header_cells: Sequence[str]) -> bool:
    filled, header_filled = ([c for c in row if c.strip()] for row in (cells, header_cells))
    return len(filled) < len(header_filled) or filled[0].endswith(":") or filled[0][0] == "#"


def _contains_language_codes(values: Sequence[str], languages: Sequence[str]) -> bool:
    values = values[1:] or values  # the first may be a header
    if not values or not all(map(_LANGUAGE_CODE.fullmatch, values)):
        return False
    tags = list(map(parse_language_tag, set(values)))
    is_multilingual = 3 <= len(tags) <= len(values) / 4
    return is_multilingual or any(match_language(tags, lang) for lang in languages)


def _contains_ids(values: Sequence[str], has_extra_columns: bool) -> bool:
    has_evidence = has_extra_columns or len(values) > 3
    return has_evidence and all(map(_IDENTIFIER.fullmatch, values[1:] or values))


def _check_headerless(
    first_row: TableRow, text_columns: Sequence[int], languages: Sequence[str], name: object
) -> None:
    """Raise ``InputError`` unless the position of the text columns identifies their language."""
    line_number, cells = first_row
    location = f"{name}, line {line_number}"
    example = " and ".join(languages)
    texts = [cell for i, cell in enumerate(cells) if i in text_columns]
    tags = [_parse_label(text).tag for text in texts]
    names_language = len(set(tags)) > 1 and any(match_language(tags, lang) for lang in languages)
    if names_language or is_header(texts):
        raise InputError(
            f"{location}: the header {cells!r} does not name a column for each of {example}; "
            "rename its columns, or check the language options."
        )
    if len(texts) > 1 and not "".join(texts[1:]).strip():
        raise InputError(
            f"{location}: {texts[0][:60]!r} may be a title or a sentence without a translation; "
            f"remove it, or add a header line that names the columns of {example}."
        )
    if len(text_columns) != len(languages):
        raise InputError(
            f"{location}: {len(text_columns)} column(s) of text in {[c[:30] for c in cells]!r}, "
            f"but expected {len(languages)}; add a header line that names the columns of {example}."
        )


def _check_widths(
    rows: Iterable[TableRow], last_column: int, width: int, name: object
) -> Iterator[TableRow]:
    for row in rows:
        if len(row.cells) <= last_column or "".join(row.cells[width:]).strip():
            raise InputError(
                f"{name}, line {row.line_number}: {len(row.cells)} column(s) in "
                f"{[cell[:30] for cell in row.cells]!r}, but expected {width}; give every row the "
                "same columns, and quote any cell that contains the delimiter."
            )
        yield row


def _check_same_variant(first_labels: dict[str, str], lang: str, label: str, location: str) -> None:
    """Reject a mixture of scripts, such as zh-CN and zh-TW, under one language option."""
    if (tag := _parse_label(label).tag) and tag.script:
        first_label = first_labels.setdefault(lang, label)
        if (first_tag := _parse_label(first_label).tag) and first_tag.script != tag.script:
            raise InputError(
                f"{location}: {label!r} and the earlier {first_label!r} both match the language "
                f"{lang} but differ in script; keep only one of them in the file, or specify the "
                f"variant in the language option, as in {first_label.replace('-', '_')}."
            )

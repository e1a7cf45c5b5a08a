"""The reader of every text input: plain files, tables (TSV or CSV), JSONL and TMX.

It detects the format, selects the requested languages and checks that the text is in them.
"""

import enum
import itertools
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from ..documents.subtitles import detect_subtitle_format
from ..errors import InputError
from ..io import lines as line_io
from ..io.delimited import TRIPLE_BAR, parse_table
from ..io.lines import (
    COMPRESSION_SUFFIXES,
    PathLike,
    open_bytes,
    read_aligned,
    read_lines,
    to_path_list,
)
from ..text.language import match_language, parse_language_name
from ..text.language_id import check_language
from .columns import (
    MAX_TITLE_ROWS,
    Record,
    is_header,
    match_labels,
    select_columns,
    select_variants,
)
from .tmx import parse_tmx

logger = logging.getLogger(__name__)

SAMPLE_SIZE = 1000  # leading lines from which the format and the language are detected
MIN_TABLE_FRACTION = 0.75  # of the lines, with the same number of delimiters

_JSON_OBJECT = re.compile(r'\{\s*"[^"]*"\s*:')
_JSON_ARRAY = re.compile(r'\s*\[\s*\{\s*"[^"]*"\s*:')
_TMX_START = re.compile(r"\W*(<[?!].*)?<(!DOCTYPE )?tmx\b", re.DOTALL)
_XML_START = re.compile(r"\s*<(\?xml|xliff|(src|ref|tst)set)\b")
_LIST_MARKER = re.compile(r"^(\(?\w{1,3}[.)]|[\d.]+\.\d*|[^\w\s])\t(?=[^\t]*$)")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Format(enum.Enum):
    TEXT = "plain text"
    TABLE = "a table (TSV or CSV)"
    JSONL = "JSONL"
    TMX = "TMX"


_FORMAT_BY_SUFFIX = {
    **dict.fromkeys((".tsv", ".csv"), Format.TABLE),
    **dict.fromkeys((".jsonl", ".ndjson"), Format.JSONL),
    ".tmx": Format.TMX,
}


def read_pairs(
    prefix_or_file: PathLike,
    languages: Sequence[str],
    encoding: str = "utf-8",
    normalize: bool = True,
) -> Iterator[tuple[str, str]]:
    """Yield the sentence pairs of ``PREFIX.LANG`` files, or of a table, JSONL or TMX file."""
    records = read_records(find_files(prefix_or_file, languages), languages, encoding, normalize)
    return ((source, target) for source, target in records)


def read_mono(
    paths: PathLike | Iterable[PathLike], lang: str, encoding: str = "utf-8", normalize: bool = True
) -> Iterator[str]:
    """Yield the sentences in ``lang`` of each of ``paths``, whatever its format."""
    for path in to_path_list(paths):
        yield from (line for (line,) in read_records([path], [lang], encoding, normalize))


def read_side(
    path: PathLike,
    languages: Sequence[str | None],
    side: int,
    encoding: str = "utf-8",
    normalize: bool = True,
) -> list[str]:
    """Return the sources (``side=0``) or the targets (``side=1``) of a parallel set.

    ``path`` is a plain file of that side, or a table, JSONL or TMX file with both ``languages``.
    If one of ``languages`` is None (unknown), it must be a plain file.
    """
    file_format, lines = _open_corpus(path, encoding)
    if file_format is not Format.TEXT:
        if len(pair := list(filter(None, languages))) < 2:
            raise _build_format_error(path, file_format)
        records = _parse_records(file_format, lines, path, pair)
        return [record[side] for record in _check_records(records, [path], pair, normalize)]
    sentences = list(map(line_io.normalize, lines) if normalize else lines)
    check_language(sentences, languages[side], path, languages[1 - side])
    return sentences


def stream_sources(
    path: PathLike, languages: Sequence[str], encoding: str, is_stdin_ready: Callable[[], bool]
) -> tuple[list[str], Iterator[str]]:
    """Check the leading lines of the text to translate; return them, and all unnormalized lines.

    A table, JSONL or TMX raises ``InputError``; text that is not in the source language is logged.
    For standard input, only the lines that arrive while ``is_stdin_ready()`` holds are checked.
    """
    is_stdin = os.fspath(path) == "-"
    name = "standard input" if is_stdin else path
    lines = read_lines(path, encoding, normalize=False)
    sample: list[str] = []
    try:
        for line in lines:
            sample.append(line)
            if len(sample) == SAMPLE_SIZE or (is_stdin and not is_stdin_ready()):
                break
    except InputError as error:
        return sample, _yield_then_raise(sample, error)
    text = sample
    if detect_subtitle_format(sample):
        text = [line for line in sample if "-->" not in line and not line.isdigit()]
    else:
        check_plain_text(sample, name)
    try:
        check_language(text, languages[0], name, languages[1])
    except InputError as error:
        logger.warning("%s", error)
    return sample, itertools.chain(sample, lines)


def _yield_then_raise(lines: Iterable[str], error: InputError) -> Iterator[str]:
    """The ``lines`` before an unreadable one are still translated."""
    yield from lines
    raise error


def read_records(
    paths: Sequence[PathLike], languages: Sequence[str], encoding: str, normalize: bool = True
) -> Iterator[Record]:
    """Yield one sentence per language from ``paths``, as returned by ``find_files``."""
    if len(paths) == 1:
        file_format, lines = _open_corpus(paths[0], encoding)
        records = _parse_records(file_format, lines, paths[0], languages)
    else:
        sample, records = _peek(read_aligned(paths, encoding, normalize=False))
        for path, side_lines in zip(paths, zip(*sample)):
            check_plain_text(side_lines, path)
    yield from _check_records(records, paths, languages, normalize)


def check_plain_text(lines: Sequence[str], name: object) -> None:
    """Raise ``InputError`` if the unnormalized ``lines`` are a table, JSONL or TMX."""
    if (file_format := detect_format(lines[:SAMPLE_SIZE], name)) is not Format.TEXT:
        raise _build_format_error(name, file_format)


def detect_format(lines: Sequence[str], name: object) -> Format:
    """Detect a file's format from its leading unnormalized ``lines``, else from its ``name``."""
    lines = [line.strip() for line in lines if line.strip()]
    start = "\n".join(line[:1000] for line in lines[:20])
    if _TMX_START.match(start):
        return Format.TMX
    if _XML_START.match(start) or _JSON_ARRAY.match(start):
        kind = "XML other than TMX" if start[0] == "<" else "a JSON array"
        raise InputError(
            f"{name} is {kind}, starting with {start[:60]!r}; convert it to plain text, TSV, CSV, "
            "TMX or JSONL (one object per line)."
        )
    if 2 * sum(bool(_JSON_OBJECT.match(line)) for line in lines) > len(lines):
        return Format.JSONL
    return get_declared_format(name) or (Format.TABLE if _is_table(lines) else Format.TEXT)


def find_files(
    prefix_or_file: PathLike, languages: Sequence[str], option: str = "the option"
) -> list[PathLike]:
    """Return one file per language, or the single file that contains all ``languages``."""
    prefix = os.fspath(prefix_or_file)
    paths = {lang: find_language_file(prefix, lang) for lang in languages}
    is_file = os.path.exists(prefix) and not os.path.isdir(prefix)
    if all(paths.values()) and not (is_file and get_declared_format(prefix)):
        return list(filter(None, paths.values()))
    if is_file and _get_suffix(prefix)[1:] not in map(str.lower, languages):
        return [prefix]
    lang = next(lang for lang, path in paths.items() if not path)
    raise InputError(
        f"found no {prefix}.{lang}, plain or compressed; {option} takes the path without its "
        f"language suffix, such as data/dev for data/dev.{lang}, or a TSV, CSV, JSONL or TMX file."
    )


def find_language_file(prefix: PathLike, lang: str) -> str | None:
    paths = (f"{os.fspath(prefix)}.{lang}{suffix}" for suffix in ("", *COMPRESSION_SUFFIXES))
    return next(filter(os.path.exists, paths), None)


def is_multilingual_file(path: PathLike, encoding: str) -> bool:
    """Whether ``path`` is a regular file that contains a table, JSONL or TMX."""
    return os.path.isfile(path) and _open_corpus(path, encoding)[0] is not Format.TEXT


def get_declared_format(name: object) -> Format | None:
    """Return the format that the suffix of the file ``name`` declares, if any."""
    return _FORMAT_BY_SUFFIX.get(_get_suffix(name))


def _build_format_error(name: object, file_format: Format) -> InputError:
    return InputError(
        f"{name} is {file_format.value}, but must be plain text; extract the sentences of one "
        "language into a .txt file, one per line and without columns."
    )


def _get_suffix(name: object) -> str:
    path = Path(str(name).lower())
    return Path(path.stem).suffix if path.suffix in COMPRESSION_SUFFIXES else path.suffix


def _peek[Item](items: Iterator[Item]) -> tuple[list[Item], Iterator[Item]]:
    """Return the first ``SAMPLE_SIZE`` items, and an iterator that still yields all of them."""
    sample = list(itertools.islice(items, SAMPLE_SIZE))
    return sample, itertools.chain(sample, items)


def _open_corpus(path: PathLike, encoding: str) -> tuple[Format, Iterator[str]]:
    """Return the format and the unnormalized lines of ``path``. A pipe is read only once."""
    lines = read_lines(path, encoding, normalize=False)
    if os.path.isfile(path):  # TMX declares its own encoding, so test it before decoding
        with open_bytes(path) as file:
            if _TMX_START.match(file.read(4096).replace(b"\0", b"").decode("ascii", "ignore")):
                return Format.TMX, lines
    sample, lines = _peek(lines)
    return detect_format(sample, path), lines


def _is_table(lines: Sequence[str]) -> bool:
    lines = [_LIST_MARKER.sub("", line) for line in lines]
    for delimiter in ("\t", TRIPLE_BAR):
        counts = Counter(line.count(delimiter) for line in lines if delimiter in line)
        if max(counts.values(), default=0) >= max(2, MIN_TABLE_FRACTION * len(lines)):
            return True
    # Commas and semicolons are common in sentences, so they also require a header.
    return any(
        2 * sum(delimiter in row for row in lines[index + 1 :]) > len(lines) - index - 1
        and is_header(line.split(delimiter))
        for index, line in enumerate(lines[: MAX_TITLE_ROWS + 1])
        for delimiter in "\t,;"
        if delimiter in line
    )


def _parse_records(
    file_format: Format, lines: Iterator[str], path: PathLike, languages: Sequence[str]
) -> Iterator[Record]:
    match file_format:
        case Format.TABLE:
            yield from select_columns(parse_table(lines, path), languages, path)
        case Format.JSONL:
            yield from _parse_jsonl(lines, path, languages)
        case Format.TMX if os.path.isfile(path):
            with open_bytes(path) as file:
                chunks = iter(lambda: file.read(1 << 16), b"")
                yield from select_variants(parse_tmx(chunks, path), languages, path)
        case Format.TMX:
            units = parse_tmx((f"{line}\n" for line in lines), path)
            yield from select_variants(units, languages, path)
        case Format.TEXT if len(languages) == 1:
            yield from zip(lines)
        case _:
            raise InputError(
                f"{path} is plain text, but must contain both {' and '.join(languages)}; give a "
                f"TSV, CSV, JSONL or TMX file, or the PREFIX of PREFIX.{languages[0]} and "
                f"PREFIX.{languages[1]}. In a table, add a header line that names the languages."
            )


def _check_records(
    records: Iterator[Record], paths: Sequence[PathLike], languages: Sequence[str], normalize: bool
) -> Iterator[Record]:
    """Check the language of each side of ``records``, and return them one line per sentence."""
    sample, records = _peek(records)
    for side, (lang, lines) in enumerate(zip(languages, zip(*sample))):
        name = paths[side] if len(paths) == len(languages) else f"the {lang} side of {paths[0]}"
        check_language(lines, lang, name, languages[1 - side] if len(languages) == 2 else None)
    if normalize:
        return (tuple(map(line_io.normalize, record)) for record in records)
    return (tuple(text.rstrip("\n").replace("\n", " ") for text in record) for record in records)


def _parse_jsonl(
    lines: Iterable[str], path: PathLike, languages: Sequence[str]
) -> Iterator[Record]:
    """Each line is an object whose keys, or those of its ``translation``, name the languages."""
    for line_number, line in enumerate(lines, 1):
        if not (line := line.lstrip("\ufeff").strip()):
            continue
        location = f"{path}, line {line_number}"
        try:
            record = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            cause = "nested too deeply" if isinstance(error, RecursionError) else error
            raise InputError(
                f"{location}: not JSON ({cause}); write one complete object per line."
            ) from None
        record = record if isinstance(record, dict) else {}
        if isinstance(record.get("translation"), dict):
            record = record["translation"]
        keys = tuple(record)
        selected_keys = [keys[i] for i in match_labels(keys, languages, location)]
        declared_lang = record.get("lang", record.get("language"))
        if selected_keys == ["text"] and isinstance(declared_lang, str):
            tag = parse_language_name(declared_lang)
            is_comparable = tag and parse_language_name(languages[0])
            if is_comparable and not match_language([tag], languages[0]):
                continue
        texts = ["" if record[key] is None else record[key] for key in selected_keys]
        if not texts or not all(isinstance(t, str) and not _SURROGATE.search(t) for t in texts):
            example = json.dumps(dict.fromkeys(languages, "..."))
            raise InputError(
                f"{location}: no valid text for {' and '.join(languages)} in {line[:60]!r}; write "
                f"each line as {example}."
            )
        yield tuple(texts)

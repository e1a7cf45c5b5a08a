"""Reads a glossary from a TSV or CSV file or a mapping, and validates its direction."""

import logging
from collections.abc import Iterable, Mapping, Sequence

from ..errors import InputError
from ..io.delimited import parse_table
from ..io.lines import PathLike, normalize, read_lines
from ..preparing.columns import select_columns
from ..preparing.corpus import SAMPLE_SIZE, Format, detect_format
from ..text.direction import find_reversed_entry
from .matching import Entry

logger = logging.getLogger(__name__)

type GlossarySource = PathLike | Mapping[str, str]


def read_glossary(
    source: GlossarySource,
    languages: Sequence[str],
    samples: tuple[Iterable[str], Iterable[str]],
    encoding: str = "utf-8",
) -> list[Entry]:
    """Return the entries of ``source`` that have both a term and a translation.

    ``samples`` are words or sentences in each of ``languages``, which reveal swapped columns.
    """
    if isinstance(source, Mapping):
        name, rows = "the glossary", list(source.items())
    else:
        name, rows = f"the glossary {source}", _read_rows(source, languages, encoding)
    rows = [(normalize(term), normalize(translation)) for term, translation in rows]
    entries = list(filter(all, rows))
    if not entries:
        raise InputError(f"{name} has no entry; give a term and its translation in each row.")
    if incomplete := ["".join(row) for row in rows if any(row) and not all(row)]:
        message = "%s: rows without a term or a translation are ignored: %d, such as %r"
        logger.warning(message, name, len(incomplete), incomplete[0])
    if entry := find_reversed_entry(entries, *samples):
        raise InputError(
            f"{name} translates from the target language, as in {entry[0]!r} to {entry[1]!r}; "
            "swap its columns, or add a header line that names their languages."
        )
    return entries


def _read_rows(path: PathLike, languages: Sequence[str], encoding: str) -> list[Entry]:
    try:
        lines = list(read_lines(path, encoding, normalize=False))
    except InputError as error:
        raise InputError(str(error).replace("--encoding", "--glossary-encoding")) from None
    if (file_format := detect_format(lines[:SAMPLE_SIZE], path)) in (Format.JSONL, Format.TMX):
        raise InputError(f"the glossary {path} is {file_format.value}; export it as TSV or CSV.")
    records = select_columns(parse_table(lines, path), languages, path)
    return [(term, translation) for term, translation in records]

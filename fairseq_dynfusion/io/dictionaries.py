"""Parses fairseq's ``dict.txt`` without importing torch."""

import re
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from .lines import PathLike

_ENTRY = re.compile(r"(.*) (-?\d+)( #fairseq:overwrite)?\s*")


class DictionaryEntry(NamedTuple):
    token: str
    frequency: int
    overwrite: bool


def read_entries(path: PathLike) -> list[DictionaryEntry]:
    """Parse ``path`` as fairseq does, but ignore a byte-order mark and blank lines."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"cannot read the dictionary {path} ({error}); give the one that fairseq-preprocess "
            "wrote for the model."
        ) from None
    entries = []
    for line_number, line in enumerate(lines, 1):
        if match := _ENTRY.fullmatch(line):
            entries.append(DictionaryEntry(match[1], int(match[2]), bool(match[3])))
        elif line.strip():
            raise InputError(
                f"cannot read the dictionary {path}, line {line_number}: {line[:40]!r} is not a "
                "token and its count; copy the dictionary of fairseq-preprocess again."
            )
    if not entries:
        raise InputError(f"cannot read the dictionary {path}: it is empty; copy it again.")
    return entries

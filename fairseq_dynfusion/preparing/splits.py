"""The input files of a split, and the statistics of its kept and rejected lines."""

from __future__ import annotations

import copy
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..io.lines import PathLike
from ..io.parallel import track_progress
from .corpus import Record, find_files, find_language_file, is_multilingual_file, read_records

Row = tuple[int, Record]  # a line number, and that line in each language; the target is last
Reject = tuple[int, str]  # a line number, and the reason

BATCH_SIZE = 2000  # rows per worker task
MAX_HELD_OUT_LINES = 1000
MIN_HELD_OUT_STRIDE = 20  # lines; larger for a large corpus


@dataclass
class SplitStatistics:
    """``dropped`` lines are removed; ``blanked`` ones (valid and test) become empty sentences."""

    read: int = 0
    kept: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    blanked: dict[str, int] = field(default_factory=dict)
    first_line: dict[str, int] = field(default_factory=dict)  # of each reason
    tokens: dict[str, int] = field(default_factory=dict)  # of each dataset
    unknown: dict[str, int] = field(default_factory=dict)

    def add_rejects(self, rejects: Iterable[Reject], blanked: bool = False) -> None:
        counts = self.blanked if blanked else self.dropped
        for line_number, reason in rejects:
            counts[reason] = counts.get(reason, 0) + 1
            self.first_line[reason] = min(line_number, self.first_line.get(reason, line_number))
        self.kept = self.read - sum(self.dropped.values())


class Split:
    """A sequence of corpora. Regular files are validated on construction, before any slow work."""

    def __init__(
        self,
        name: str,
        corpora: Sequence[Sequence[PathLike]],
        languages: Sequence[str],
        encoding: str,
    ) -> None:
        """Each of ``corpora`` is a list of aligned files."""
        self.name = name
        self.languages = languages
        self.statistics = SplitStatistics()
        self._corpora = corpora
        self._encoding = encoding
        self._stride = 0  # the sampling stride of a held-out split
        sizes = [self._count_records(paths) for paths in corpora if not any(map(_is_stream, paths))]
        self.size = sum(sizes) if len(sizes) == len(corpora) else None

    def __str__(self) -> str:
        return " and ".join(str(path) for paths in self._corpora for path in paths)

    @classmethod
    def from_option(
        cls, name: str, path: PathLike, languages: Sequence[str], encoding: str, lm_only: bool
    ) -> Split:
        """Return the split of the option ``--NAME path``. With ``lm_only``, targets suffice."""
        if lm_only and not (
            is_multilingual_file(path, encoding) or find_language_file(path, languages[0])
        ):
            languages = languages[1:]
            if os.path.isfile(path):
                return cls(name, [[path]], languages, encoding)
        return cls(name, [find_files(path, languages, f"--{name}")], languages, encoding)

    def hold_out(self) -> Split:
        """Return a valid set of evenly spaced lines, which the caller excludes from training."""
        if self.size is None or self.size < 2:
            raise InputError(f"cannot hold lines of {self} out for validation; give --valid.")
        stride = max(MIN_HELD_OUT_STRIDE, math.ceil(self.size / MAX_HELD_OUT_LINES))
        valid = copy.copy(self)
        valid.name, valid.statistics = "valid", SplitStatistics()
        valid.size, valid._stride = None, stride
        return valid

    def batches(self) -> Iterator[Sequence[Row]]:
        records: Iterable[Record] = (x for paths in self._corpora for x in self._read_corpus(paths))
        if self._stride:
            records = itertools.islice(filter(all, records), 0, None, self._stride)
        rows = enumerate(track_progress(records, self.name, self.size), 1)
        for batch in itertools.batched(rows, BATCH_SIZE):
            self.statistics.read += len(batch)
            yield batch

    def require_lines(self) -> None:
        if not self.statistics.kept:
            raise InputError(
                f"all lines of {self} were dropped "
                f"({format_reasons(vars(self.statistics), 'dropped') or 'no lines'})"
                "; provide one sentence per line, and see --max-length and --keep-overlap."
            )

    def _read_corpus(self, paths: Sequence[PathLike]) -> Iterator[Record]:
        return read_records(paths, self.languages, self._encoding)

    def _count_records(self, paths: Sequence[PathLike]) -> int:
        records = track_progress(self._read_corpus(paths), f"checking {self.name}", None)
        size = sum(1 for _ in records)
        if not size:
            names = " and ".join(map(str, paths))
            raise InputError(f"no text in {names}: empty input; check the path.")
        return size


def format_reasons(statistics: dict[str, Any], outcome: str) -> str:
    """Format the reasons for ``outcome``, such as ``3 too long (first at line 7)``."""
    return ", ".join(
        f"{count:,} {reason.replace('_', ' ')} (first at line {statistics['first_line'][reason]})"
        for reason, count in statistics[outcome].items()
    )


def _is_stream(path: PathLike) -> bool:
    """Standard input and pipes can be read only once."""
    return os.fspath(path) == "-" or Path(path).is_fifo() or Path(path).is_char_device()

"""Opens plain and compressed files, and decodes and normalizes their lines."""

import contextlib
import io
import itertools
import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

from xopen import xopen

from ..errors import InputError

type PathLike = str | os.PathLike[str]

COMPRESSION_SUFFIXES = (".gz", ".xz", ".bz2", ".zst")

_INVISIBLE = re.compile("[\ufeff\u200b\u2060]")  # BOM, zero-width space, word joiner
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f]")
_UNDECODED = re.compile("[\udc80-\udcff]")  # produced by errors="surrogateescape"
_ISO_2022_JP = "\x1b$B"  # escape sequence of an encoding that is also valid ASCII
_ARCHIVE = re.compile("PK\x03\x04|.{100,257}\0ustar", re.DOTALL)  # zip and tar signatures
_MAX_CR_COUNT = 100  # per line; more indicate a concatenated file with CR line endings


def normalize(line: str) -> str:
    """Return ``line`` in NFC, with single ASCII spaces and without control characters or BOMs."""
    if not line.isprintable():
        line = _CONTROL.sub(" ", _INVISIBLE.sub("", line))
    return " ".join(unicodedata.normalize("NFC", line).split())


_normalize = normalize  # the readers have a parameter of the same name


def to_path_list(paths: PathLike | Iterable[PathLike] | None) -> list[PathLike]:
    return [paths] if isinstance(paths, (str, os.PathLike)) else list(paths or ())


def read_lines(
    path: PathLike, encoding: str = "utf-8", keep_tabs: bool = False, normalize: bool = True
) -> Iterator[str]:
    """Yield the lines of a plain or compressed file, or of standard input for ``-``.

    Only LF ends a line, so that no other character can shift a sentence pair. With
    ``normalize=False``, only the line ending and a leading byte-order mark are removed.
    """
    line_number = 0
    with _open_text(path, encoding) as file:
        try:
            for line_number, line in enumerate(_iterate_lines(file, path), 1):
                text = line.rstrip("\r\n")
                if not text.isprintable():
                    _validate_line(line, path, line_number, encoding)
                if not normalize:
                    yield text.removeprefix("\ufeff")
                elif keep_tabs:
                    yield "\t".join(map(_normalize, text.split("\t")))
                else:
                    yield _normalize(text)
        except UnicodeError:
            raise _build_decoding_error(path, line_number + 1, encoding) from None


def read_aligned(
    paths: Sequence[PathLike], encoding: str = "utf-8", normalize: bool = True
) -> Iterator[tuple[str, ...]]:
    """Yield one tuple per line of ``paths``. Raise ``InputError`` if their line counts differ."""
    readers = (read_lines(path, encoding, normalize=normalize) for path in paths)
    rows = itertools.zip_longest(*readers)
    for row_index, row in enumerate(rows):
        if None in row:
            counts = [row_index] * len(paths)
            for remaining_row in itertools.chain([row], rows):
                counts = [count + (line is not None) for count, line in zip(counts, remaining_row)]
            sizes = " but ".join(f"{path} has {n} lines" for path, n in zip(paths, counts))
            raise InputError(
                f"{sizes}; the files must match line for line, with a blank line for any "
                "empty sentence and no others, even at the end."
            )
        yield row


@contextlib.contextmanager
def open_bytes(path: PathLike) -> Iterator[IO[bytes]]:
    """Open ``path``, or standard input for ``-``, as a decompressed binary stream."""
    with contextlib.ExitStack() as stack:
        try:
            is_stdin = os.fspath(path) == "-"
            raw = sys.stdin.buffer if is_stdin else stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; check the path.") from None
        stream = xopen(raw, "rb", threads=0)
        if stream is raw:
            yield raw
            return
        try:
            yield stack.enter_context(stream)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # each of xopen's decompressors has error classes of its own
            raise InputError(
                f"{path} is truncated or not compressed as its name says ({error}); copy or "
                "compress it again."
            ) from error


@contextlib.contextmanager
def _open_text(path: PathLike, encoding: str) -> Iterator[IO[str]]:
    with open_bytes(path) as stream, contextlib.ExitStack() as stack:
        try:
            file = io.TextIOWrapper(stream, encoding, errors="surrogateescape", newline="\n")
        except LookupError:
            raise InputError(
                f"unknown encoding {encoding!r}; give --encoding a name such as utf-8, cp932, "
                "euc-jp or utf-16."
            ) from None
        stack.callback(file.detach)  # leaves standard input open
        yield file


def _iterate_lines(file: IO[str], path: PathLike) -> Iterator[str]:
    """Iterate over ``file``, rejecting it if it is a single line that contains several CRs."""
    head = list(itertools.islice(file, 1))
    if head and "\r" in head[0].strip() and head[0].count("\r") > 1:
        head += itertools.islice(file, 1)
        if not "".join(head[1:]).strip():
            raise _build_cr_error(path, 1)
    return itertools.chain(head, file)


def _validate_line(line: str, path: PathLike, line_number: int, encoding: str) -> None:
    if line_number == 1 and _ARCHIVE.match(line):
        raise InputError(
            f"{path} is a zip or tar archive; extract the text file, or save a spreadsheet as "
            f"CSV. Compressed files ({', '.join(COMPRESSION_SUFFIXES)}) are read directly."
        )
    if _UNDECODED.search(line) or _ISO_2022_JP in line:
        raise _build_decoding_error(path, line_number, encoding)
    if "\0" in line:
        raise InputError(
            f"{path}, line {line_number}: contains a NUL character; remove it or, if the file is "
            "UTF-16, pass --encoding utf-16-le."
        )
    if line.count("\r") > _MAX_CR_COUNT:
        raise _build_cr_error(path, line_number)


def _build_cr_error(path: PathLike, line_number: int) -> InputError:
    return InputError(
        f"{path}, line {line_number}: the lines end in CR alone; convert them with tr '\\r' '\\n'."
    )


def _build_decoding_error(path: PathLike, line_number: int, encoding: str) -> InputError:
    return InputError(
        f"{path}, line {line_number}: not {encoding.upper()} text; name the file's encoding with "
        "--encoding (such as cp932, euc-jp or utf-16), or convert it to UTF-8."
    )


def sample_evenly[Line](lines: Sequence[Line], max_count: int) -> list[Line]:
    """Return at most ``max_count`` of ``lines``, in order and evenly spaced."""
    count = min(len(lines), max_count)
    return [lines[index * len(lines) // count] for index in range(count)]

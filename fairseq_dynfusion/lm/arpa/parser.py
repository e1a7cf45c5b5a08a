"""A parser for ARPA files as written by SRILM, IRSTLM and KenLM.

Lines are parsed as bytes, because only ASCII whitespace separates fields: U+3000 can be a token.
"""

import codecs
import io
import itertools
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...io.lines import COMPRESSION_SUFFIXES, open_bytes
from ...io.parallel import track_progress

END_MARKER = b"\\end\\"
LOG10_ZERO = -99.0  # the ARPA convention for log10(0)
CHUNK_BYTES = 2**17  # of whole lines that are parsed at once

_USE_ARPA_SOURCE = "Use the ARPA file that it was built from"
_UNSUPPORTED_FORMATS = {
    b"mmap lm ": f"a KenLM binary. {_USE_ARPA_SOURCE}",
    b"SRILM_BINARY": "an SRILM binary. Convert it with ngram -order N -lm FILE -write-lm OUT.arpa",
    b"blmt": "an IRSTLM binary. Convert it with compile-lm --text=yes FILE OUT.arpa",
    b"iARPA": "in IRSTLM's iARPA format. Convert it with compile-lm --text=yes FILE OUT.arpa",
    b"qARPA": f"quantized by IRSTLM. {_USE_ARPA_SOURCE}",
    b"Qblmt": f"quantized by IRSTLM. {_USE_ARPA_SOURCE}",
}
_HEADER_PATTERN = re.compile(rb"\n[^\S\n]*\\")
_COUNT_PATTERN = re.compile(rb"ngram\s+(\d+)\s*=\s*(\d+)")


class NgramTable(NamedTuple):
    """N-grams of one order, with base-10 logarithms as in the file."""

    words: np.ndarray  # (count, order) indices into the vocabulary
    log_probs: np.ndarray
    backoffs: np.ndarray


def is_ngram_file(path: str) -> bool:
    """Return whether the extension or the first bytes of ``path`` indicate an n-gram model."""
    if os.path.splitext(path)[1].lower() in (".arpa", *COMPRESSION_SUFFIXES):
        return True
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        head = file.read(4096).removeprefix(codecs.BOM_UTF8)
    return b"\\data\\" in head.split() or head.lstrip().startswith(tuple(_UNSUPPORTED_FORMATS))


def read_arpa(path: str) -> tuple[list[str], Iterator[NgramTable]]:
    """Return the vocabulary (the unigrams in file order), and tables that are parsed on demand.

    The first table holds all unigrams. Each higher order follows in one or more tables.
    """
    parser = _ArpaParser(path)
    tables = parser.parse()
    unigrams = next(tables)
    return [word.decode() for word in parser.word_to_id], itertools.chain([unigrams], tables)


class _ArpaParser:
    def __init__(self, path: str) -> None:
        self.path = path
        self.chunk = io.BytesIO()
        self.line_number = 0  # of the last line that was read
        self.header = b""  # the last section header
        self.word_to_id: dict[bytes, int] = {}

    def parse(self) -> Iterator[NgramTable]:
        with open_bytes(self.path) as file:
            chunks = iter(lambda: file.read(CHUNK_BYTES) + file.readline(), b"")
            self.chunks = iter(track_progress(chunks, "reading n-grams", None, unit=" blocks"))
            self._skip_preamble()
            unigram_count, *counts = self._parse_counts()
            yield NgramTable(*map(np.concatenate, zip(*self._parse_section(1, unigram_count))))
            for order, count in enumerate(counts, 2):
                yield from self._parse_section(order, count)
            self._expect_header(END_MARKER)
            for line in self._read_lines():  # reading to EOF verifies a compressed file
                if line.strip() == b"\\data\\":
                    raise self._build_error("a second model starts here. Store one model per file")

    def _read_lines(self) -> Iterator[bytes]:
        while True:
            if not (line := self.chunk.readline()):
                self.chunk = io.BytesIO(next(self.chunks, b""))
                if not (line := self.chunk.readline()):
                    return
            self.line_number += 1
            yield line

    def _skip_preamble(self) -> None:
        for line in self._read_lines():
            line = line.removeprefix(codecs.BOM_UTF8).strip()
            if line == b"\\data\\":
                return
            for signature, description in _UNSUPPORTED_FORMATS.items():
                if line.startswith(signature):
                    raise InputError(f"{self.path} is {description}.")
        raise InputError(
            f"{self.path} is truncated or not an ARPA file: it has no line '\\data\\'. Expected an "
            "n-gram model as UTF-8 text with LF or CRLF line ends (plain or compressed), or an "
            "uncompressed fairseq checkpoint."
        )

    def _parse_counts(self) -> list[int]:
        counts: list[int] = []
        for line in self._read_lines():
            if not line.endswith(b"\n"):
                break
            text = line.strip()
            if counts and text.startswith(b"\\"):
                self.header = text
                return counts
            match = _COUNT_PATTERN.fullmatch(text)
            if match and int(match[1]) == len(counts) + 1:
                counts.append(int(match[2]))
            elif text:
                raise self._build_error(f"expected 'ngram {len(counts) + 1}=N'. Correct it")
        raise self._build_truncation_error()

    def _parse_section(self, order: int, count: int) -> Iterator[NgramTable]:
        self._expect_header(b"\\%d-grams:" % order)
        actual_count, is_last_chunk = 0, False
        while not is_last_chunk:
            text = self.chunk.read() or next(self.chunks, b"")
            header = _HEADER_PATTERN.search(b"\n" + text) if b"\\" in text else None
            end = header.start() if header else text.rfind(b"\n") + 1
            self.chunk, is_last_chunk = io.BytesIO(text[end:]), end < len(text) or not text
            table = self._parse_chunk(order, text[:end])
            actual_count += len(table.words)
            yield table
        line = next(self._read_lines(), b"")
        self.header = b" ".join(line.split())
        if not line.endswith(b"\n") and self.header != END_MARKER:
            raise self._build_truncation_error()
        if actual_count != count:
            raise InputError(
                f"{self.path} declares {count} {order}-grams but lists {actual_count}. Copy "
                f"it again or, if it was edited, correct the line 'ngram {order}={count}'."
            )

    def _parse_chunk(self, order: int, text: bytes) -> NgramTable:
        """Parse the whole lines in ``text``, or raise ``InputError`` with an invalid one."""
        first_line_number = self.line_number + 1
        if order == 1:
            for self.line_number, line in enumerate(io.BytesIO(text), first_line_number):
                if len(fields := line.split()) > 1:
                    self._add_word(fields[1])
        try:
            table = self._parse_ngrams(order, text)
        except (KeyError, ValueError):
            for self.line_number, line in enumerate(io.BytesIO(text), first_line_number):
                self._validate_line(order, line)
            raise
        self.line_number = first_line_number - 1 + text.count(b"\n")
        return table

    def _parse_ngrams(self, order: int, text: bytes) -> NgramTable:
        """Raise ``KeyError`` for an unknown word, and ``ValueError`` for another invalid line."""
        codes = np.frombuffer(b"\n" + text, np.uint8)
        is_space = (codes == ord(" ")) | ((codes >= ord("\t")) & (codes <= ord("\r")))
        field_offsets = np.flatnonzero(is_space[:-1] > is_space[1:])
        line_starts = field_offsets.searchsorted(np.flatnonzero(codes == ord("\n")))
        field_counts = np.diff(line_starts)
        line_starts, field_counts = (x[field_counts > 0] for x in (line_starts[:-1], field_counts))
        has_backoff = field_counts == order + 2
        if not (has_backoff | (field_counts == order + 1)).all():
            raise ValueError
        fields = np.fromiter(text.split(), object, len(field_offsets))
        log_probs, backoffs = fields[line_starts].astype(float), np.zeros(len(line_starts))
        backoffs[has_backoff] = fields[line_starts[has_backoff] + order + 1].astype(float)
        # Rounding can make a log-probability slightly positive, so the limit is 1.
        if not ((log_probs < 1) & (backoffs < 1000)).all():
            raise ValueError
        words = fields[line_starts[:, None] + np.arange(1, order + 1)]
        word_ids = np.fromiter(map(self.word_to_id.__getitem__, words.flat), np.int32, words.size)
        return NgramTable(
            word_ids.reshape(-1, order), log_probs.clip(LOG10_ZERO), backoffs.clip(LOG10_ZERO)
        )

    def _validate_line(self, order: int, line: bytes) -> None:
        try:
            self._parse_ngrams(order, line)
        except KeyError as error:
            word = error.args[0].decode(errors="replace")
            raise self._build_error(f"{word!r} is not among the 1-grams. Add it") from None
        except ValueError:
            expected = f"a log-probability, {order} word(s) and at most a back-off weight"
            raise self._build_error(f"expected {expected}. Correct it") from None

    def _add_word(self, word: bytes) -> None:
        try:
            text = word.decode()
        except UnicodeDecodeError:
            raise self._build_error("not UTF-8 text. Convert the file with iconv") from None
        if word in self.word_to_id:
            raise self._build_error(f"{text!r} is listed twice. Remove one")
        self.word_to_id[word] = len(self.word_to_id)

    def _expect_header(self, expected_header: bytes) -> None:
        if self.header != expected_header:
            raise self._build_error(f"expected '{expected_header.decode()}'. Correct it")

    def _build_error(self, problem: str) -> InputError:
        return InputError(f"{self.path}, line {self.line_number}: {problem}.")

    def _build_truncation_error(self) -> InputError:
        return InputError(
            f"{self.path} is truncated: it ends before the line '\\end\\'. Copy or build it again."
        )

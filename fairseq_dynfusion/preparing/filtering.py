"""Filters training lines by length and by overlap with held-out text."""

import hashlib
import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from ..text.pipeline import MAX_LINE_CHARS, Pipeline
from .splits import Reject, Row

EMPTY = "empty"
TOO_LONG = "too_long"

# Shorter held-out sentences, such as "Thank you.", occur inside unrelated lines by chance.
MIN_SENTENCE_LENGTH = 12  # to match a complete sentence of a line: about three words
MIN_SUBSTRING_LENGTH = 24  # to match anywhere in a line: about five words
_PREFIX_LENGTH = MIN_SUBSTRING_LENGTH // 3
_PREFIX_HASH_BITS = 20
_SENTENCE = re.compile(r"""[^.!?。।؟]+[.!?。।؟]*["'”’»」』)]*""")


def compute_overlap_key(line: str) -> str:
    """Return the comparison key of a normalized ``line``: it ignores case, spacing and width."""
    return unicodedata.normalize("NFKC", line).casefold().replace(" ", "")


def pretokenize_rows(
    rows: Iterable[Row], pipelines: Sequence[Pipeline], max_length: int
) -> tuple[list[Row], list[Reject]]:
    """Tokenize ``rows``, rejecting those with a side that is empty or exceeds ``max_length``."""
    kept, rejects = [], []
    for line_number, lines in rows:
        if not all(lines):
            rejects.append((line_number, EMPTY))
        elif max(map(len, lines)) > MAX_LINE_CHARS:  # before MeCab, which is slow on long lines
            rejects.append((line_number, TOO_LONG))
        else:
            lengths, texts = zip(*(p.pretokenize(line) for p, line in zip(pipelines, lines)))
            if max(lengths) > max_length:
                rejects.append((line_number, TOO_LONG))
            else:
                kept.append((line_number, texts))
    return kept, rejects


class SentenceIndex:
    """Detects held-out sentences inside longer lines, given ``compute_overlap_key`` of each.

    Lookup time is linear in the length of the line: candidates are found by their prefix.
    """

    def __init__(self) -> None:
        self._sentences: set[str] = set()
        self._substrings: set[str] = set()
        self._lengths_by_prefix: dict[str, set[int]] = {}
        self._is_prefix_hash = np.zeros(2**_PREFIX_HASH_BITS, bool)

    def add(self, key: str) -> None:
        """Index the line ``key`` and, if it is a paragraph, each of its long sentences."""
        if _measure_length(key) >= MIN_SENTENCE_LENGTH:
            self._sentences.add(key)
        for text in {key, *_SENTENCE.findall(key)}:
            if _measure_length(text) >= MIN_SUBSTRING_LENGTH:
                self._substrings.add(text)
                self._lengths_by_prefix.setdefault(text[:_PREFIX_LENGTH], set()).add(len(text))

    def find_matches(self, keys: Sequence[str]) -> np.ndarray:
        """Return whether each of the lines ``keys`` contains an indexed sentence."""
        matches = [not self._sentences.isdisjoint(_SENTENCE.findall(key)) for key in keys]
        text, ends = "".join(keys), np.cumsum([0, *map(len, keys)])[1:]
        starts = np.flatnonzero(self._is_prefix_hash[_hash_windows(text)])
        indices = ends.searchsorted(starts, "right")
        for index, start, end in zip(indices.tolist(), starts.tolist(), ends[indices].tolist()):
            for length in self._lengths_by_prefix.get(text[start : start + _PREFIX_LENGTH], ()):
                if start + length <= end and text[start : start + length] in self._substrings:
                    matches[index] = True
        return np.array(matches, bool)

    def freeze(self) -> None:
        """Apply all additions to ``find_matches``."""
        prefixes = "".join(self._lengths_by_prefix)
        self._is_prefix_hash[_hash_windows(prefixes)[::_PREFIX_LENGTH]] = True


class OverlapFilter:
    """The sentences that are excluded from training text, grouped by reason and side.

    A side is 0 for the source and -1 for the target, which is also the text of a monolingual row.
    """

    def __init__(self) -> None:
        self._hash_chunks: dict[tuple[str, int], list[np.ndarray]] = {}
        self._sorted_hashes: dict[tuple[str, int], np.ndarray] = {}
        self._indices: dict[tuple[str, int], SentenceIndex] = defaultdict(SentenceIndex)

    def add(self, reason: str, side: int, hashes: np.ndarray) -> None:
        """Exclude exact duplicates of the lines with these ``hashes``, at eight bytes per line."""
        if len(hashes):
            self._hash_chunks.setdefault((reason, side), []).append(hashes)

    def add_held_out(self, reason: str, side: int, lines: Iterable[str]) -> None:
        """Exclude duplicates of the dev or test ``lines``, and longer lines that contain one."""
        keys = list(map(compute_overlap_key, lines))
        self.add(reason, side, _hash_keys(keys))
        for key in keys:
            self._indices[reason, side].add(key)

    def freeze(self) -> None:
        """Apply all additions to later filtering. Reasons that were added first take precedence."""
        self._sorted_hashes = {
            group: np.sort(np.concatenate(chunks)) for group, chunks in self._hash_chunks.items()
        }
        for index in self._indices.values():
            index.freeze()

    def filter_overlap(self, rows: Sequence[Row]) -> tuple[list[Row], list[Reject]]:
        """Split raw ``rows`` into those that are kept and those with an excluded side."""
        sides = (0, -1)[-len(rows[0][1]) :] if rows and self._sorted_hashes else ()
        keys = {side: [compute_overlap_key(lines[side]) for _, lines in rows] for side in sides}
        hashes = {side: _hash_keys(keys[side]) for side in sides}
        rejects: dict[int, str] = {}
        for (reason, side), excluded in self._sorted_hashes.items():
            if side not in sides:
                continue
            nearest = excluded.take(excluded.searchsorted(hashes[side]), mode="clip")
            matches = nearest == hashes[side]
            if index := self._indices.get((reason, side)):
                matches |= index.find_matches(keys[side])
            for line_number, lines in itertools.compress(rows, matches):
                if all(lines):  # a row with an empty side is rejected as EMPTY instead
                    rejects.setdefault(line_number, reason)
        return [row for row in rows if row[0] not in rejects], list(rejects.items())


def hash_lines(lines: Iterable[str]) -> np.ndarray:
    """Return a 64-bit hash of the ``compute_overlap_key`` of each of ``lines``."""
    return _hash_keys(map(compute_overlap_key, lines))


def _hash_keys(keys: Iterable[str]) -> np.ndarray:
    hashes = (hashlib.blake2b(key.encode(), digest_size=8).digest() for key in keys)
    return np.frombuffer(b"".join(hashes), np.uint64)


def _hash_windows(text: str) -> np.ndarray:
    """Return a short hash of each substring of ``_PREFIX_LENGTH`` characters in ``text``."""
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    hashes = np.zeros(max(len(codes) - _PREFIX_LENGTH + 1, 0), np.uint32)
    for offset in range(_PREFIX_LENGTH):
        hashes += codes[offset : offset + len(hashes)]
        hashes *= 0x9E3779B1  # Fibonacci hashing: the high bits depend on all others
    return hashes >> (32 - _PREFIX_HASH_BITS)


def _measure_length(key: str) -> int:
    """Return the character count of ``key``, with a CJK character counted as three letters."""
    return len(key) + 2 * sum(unicodedata.east_asian_width(char) == "W" for char in key)

"""Writes dictionaries and mmap datasets, byte for byte as ``fairseq-preprocess`` does.

This avoids importing torch and storing a second copy of the corpus as text.
"""

import functools
import itertools
from array import array
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..text.binarized import DTYPE_CODES, INDEX_HEADER, INDEX_SHAPE, read_vocabulary
from ..text.escaping import SPECIAL_TOKENS, UNKNOWN_TOKEN
from ..text.pipeline import MAX_LINE_TOKENS, Pipeline
from ..text.subwords import Subwords
from .filtering import TOO_LONG
from .splits import Reject, Row, SplitStatistics

_EOS = SPECIAL_TOKENS.index("</s>")
_UNK = SPECIAL_TOKENS.index(UNKNOWN_TOKEN)


def serialize_dictionary(counts: Mapping[str, int], limit: int | None = None) -> bytes:
    """Return a ``dict.txt`` of the ``limit`` most frequent tokens, padded to a multiple of 8."""
    tokens = sorted(counts.keys() - SPECIAL_TOKENS, key=lambda s: (-counts[s], s))
    kept = {token: counts[token] for token in tokens[:limit]}
    padding_tokens = (f"madeupword{index:04d}" for index in itertools.count())
    while (len(SPECIAL_TOKENS) + len(kept)) % 8:
        kept.setdefault(next(padding_tokens), 0)
    return "".join(f"{token} {count}\n" for token, count in kept.items()).encode()


class Vocabulary:
    """Encodes words as token ids, after splitting them with ``subwords``."""

    def __init__(self, dictionary: Path, subwords: Subwords) -> None:
        tokens = read_vocabulary(dictionary)
        self.size = len(tokens)
        self.ids = {token: i for i, token in enumerate(tokens)}
        self._subwords = subwords
        self.typecode = "H" if self.size < 65500 else "I"
        self.id_bytes = array(self.typecode).itemsize
        self._eos_bytes = array(self.typecode, [_EOS]).tobytes()
        self._encode_cached = functools.lru_cache(maxsize=1 << 17)(self._encode_word)

    def encode(self, words: Sequence[str]) -> bytes:
        """Return the token ids of ``words`` and ``</s>``, in the layout of a ``.bin`` file."""
        return b"".join(map(self._encode_cached, words)) + self._eos_bytes

    def _encode_word(self, word: str) -> bytes:
        ids = [self.ids.get(subword, _UNK) for subword in self._subwords.split(word)]
        return array(self.typecode, ids).tobytes()


class EncodedBatch(NamedTuple):
    rows: list[list[bytes]]  # each row's ids for every dataset
    rejects: list[Reject]


class BinarizedSplit(NamedTuple):
    """One side of a split, encoded with one vocabulary."""

    name: str  # in the report
    prefix: str  # relative to the output directory, with {} for the split
    side: int
    pipeline: Pipeline
    vocabulary: Vocabulary
    held_out: dict[bytes, str]  # ids that are excluded from training, with the reason

    def encode(self, pretokenized_lines: Sequence[str]) -> bytes:
        return self.vocabulary.encode(self.pipeline.truecase_words(pretokenized_lines[self.side]))

    def get_reject_reason(self, ids: bytes) -> str | None:
        """Return why ``ids`` are excluded, if they are. ``<unk>`` can make distinct lines equal."""
        is_within_limit = len(ids) <= (MAX_LINE_TOKENS + 1) * self.vocabulary.id_bytes
        return self.held_out.get(ids) if is_within_limit else TOO_LONG


def encode_rows(
    rows: Iterable[Row], datasets: Sequence[BinarizedSplit], blank: bool = False
) -> EncodedBatch:
    """Encode ``rows``. A rejected row is dropped or, with ``blank``, has that side emptied."""
    batch = EncodedBatch([], [])
    for line_number, pretokenized_lines in rows:
        sentences = [dataset.encode(pretokenized_lines) for dataset in datasets]
        reasons = list(map(BinarizedSplit.get_reject_reason, datasets, sentences))
        if reason := next(filter(None, reasons), None):
            batch.rejects.append((line_number, reason))
            if not blank:
                continue
            sentences = [
                dataset.vocabulary.encode([]) if is_rejected else ids
                for dataset, ids, is_rejected in zip(datasets, sentences, reasons)
            ]
        batch.rows.append(sentences)
    return batch


def write_split(
    output_directory: Path,
    split: str,
    datasets: Sequence[BinarizedSplit],
    batches: Iterable[EncodedBatch],
    statistics: SplitStatistics,
    blank: bool = False,
) -> None:
    writers = [
        DatasetWriter(output_directory / d.prefix.format(split), d.vocabulary) for d in datasets
    ]
    for rows, rejects in batches:
        statistics.add_rejects(rejects, blank)
        for writer, sentences in zip(writers, zip(*rows)):
            writer.extend(sentences)
    for dataset, writer in zip(datasets, writers):
        counts = writer.finish()
        statistics.tokens[dataset.name] = counts["tokens"]
        statistics.unknown[dataset.name] = counts["unknown"]


class DatasetWriter:
    """Appends sentences to ``PREFIX.bin``, and writes ``PREFIX.idx`` at the end."""

    def __init__(self, prefix: Path, vocabulary: Vocabulary) -> None:
        self._prefix = prefix
        self._vocabulary = vocabulary
        self._sizes = array("i")
        self._unknown = 0

    def extend(self, sentences: Sequence[bytes]) -> None:
        data = b"".join(sentences)
        with open(f"{self._prefix}.bin", "ab") as file:
            file.write(data)
        self._sizes.extend(len(sentence) // self._vocabulary.id_bytes for sentence in sentences)
        self._unknown += int((np.frombuffer(data, self._vocabulary.typecode) == _UNK).sum())

    def finish(self) -> dict[str, int]:
        """Write the index. Return the counts of tokens, without ``</s>``, and of unknown tokens."""
        sizes = np.frombuffer(self._sizes, np.int32)
        offsets = (sizes.cumsum(dtype=np.int64) - sizes) * self._vocabulary.id_bytes
        shape = INDEX_SHAPE.pack(DTYPE_CODES[self._vocabulary.typecode], len(sizes))
        with open(f"{self._prefix}.idx", "wb") as file:
            file.writelines([INDEX_HEADER, shape, sizes.tobytes(), offsets.tobytes()])
        return {"tokens": int(sizes.sum()) - len(sizes), "unknown": self._unknown}

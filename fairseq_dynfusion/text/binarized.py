"""Reads the dictionaries and datasets of ``fairseq-preprocess`` without importing torch."""

from __future__ import annotations

import itertools
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..io.dictionaries import read_entries
from .escaping import SPECIAL_TOKENS, UNKNOWN_TOKEN

INDEX_HEADER = b"MMIDIDX\x00\x00" + struct.pack("<Q", 1)  # --dataset-impl mmap
INDEX_SHAPE = struct.Struct("<BQ")  # the dtype code of the token ids, and the sentence count
DTYPE_CODES = {"i": 4, "q": 5, "H": 8, "I": 9}  # fairseq's codes for the dtypes of token ids

# IndicTrans2 names its files by side, and starts each source sentence with two language tags.
SIDE_NAMES = ("SRC", "TGT")

_LAZY_HEADER = b"TNTIDX\x00\x00" + struct.pack("<Q", 1)  # --dataset-impl lazy or cached
_LAZY_SHAPE = struct.Struct("<4Q")  # dtype code, item size, sentence count, dimension count
_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


@dataclass(frozen=True)
class Dataset:
    """One side of a binarized split. Each sentence is an array of ids that ends in ``</s>``."""

    stored_ids: np.ndarray
    starts: np.ndarray  # the index of each sentence in stored_ids
    sizes: np.ndarray
    id_offset: int = 0  # the lazy format counts token ids from 1

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> np.ndarray:
        start = self.starts[index]
        return self.stored_ids[start : start + self.sizes[index]] - self.id_offset

    def select(self, indices: Sequence[int], skip_count: int = 0) -> Dataset:
        """Return the sentences at ``indices``, each without its first ``skip_count`` tokens."""
        rows = np.asarray(indices, dtype=np.int64)
        starts, sizes = self.starts[rows] + skip_count, self.sizes[rows] - skip_count
        return Dataset(self.stored_ids, starts, sizes, self.id_offset)


def read_vocabulary(path: Path) -> list[str]:
    """Read the tokens of a ``dict.txt`` in the order of their ids, special tokens included."""
    return [*SPECIAL_TOKENS, *(entry.token for entry in read_entries(path))]


def find_datasets(directory: Path, split: str, lang: str) -> list[Path]:
    """Return the path prefixes of the datasets of ``lang`` in ``split``, for any language pair."""
    pattern = f"{split}.*-*.{lang}"
    indexed = (path.with_suffix("") for path in directory.glob(f"{pattern}.idx"))
    return sorted({*indexed, *directory.glob(pattern)})


def open_dataset(
    prefix: Path, vocabulary: Sequence[str], max_count: int | None = None
) -> Dataset | None:
    """Open the first ``max_count`` sentences at ``prefix``, in any ``--dataset-impl``.

    Returns None if there is no dataset. ``vocabulary`` encodes a raw one, which is a text file.
    """
    index_path, data_path = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
    if not (index_path.is_file() and data_path.is_file()):
        return _encode_raw_dataset(prefix, vocabulary, max_count) if prefix.is_file() else None
    try:
        if (index := _read_index(index_path, max_count)) is None:
            return None
        dtype, sizes, id_offset = index
        token_count = int(sizes.sum())
        ids = np.memmap(data_path, dtype, "r", shape=token_count) if token_count else sizes
    except (ValueError, KeyError, struct.error):
        raise InputError(
            f"the dataset {prefix} is truncated or corrupt; copy the whole directory again."
        ) from None
    return Dataset(np.asarray(ids), sizes.cumsum() - sizes, sizes, id_offset)


def read_sentences(
    prefix: Path, vocabulary: Sequence[str], max_count: int = 300
) -> list[list[str]]:
    """Read the tokens of the first ``max_count`` sentences of the dataset at ``prefix``, if any."""
    if (dataset := open_dataset(prefix, vocabulary, max_count)) is None:
        return []
    try:
        return [[vocabulary[i] for i in dataset[row][:-1]] for row in range(len(dataset))]
    except IndexError:
        raise InputError(
            f"{prefix}.bin was binarized with a larger dictionary than the one beside it; copy "
            "the whole directory again."
        ) from None


def _read_index(path: Path, max_count: int | None) -> tuple[str, np.ndarray, int] | None:
    """Return ``(dtype, sentence sizes, id offset)``, or None for an unknown file format."""
    with open(path, "rb") as file:
        if file.read(len(INDEX_HEADER)) == INDEX_HEADER:
            code, count = INDEX_SHAPE.unpack(file.read(INDEX_SHAPE.size))
            size_dtype, id_offset = "<i4", 0
        else:
            file.seek(0)
            if file.read(len(_LAZY_HEADER)) != _LAZY_HEADER:
                return None
            code, _, count, _ = _LAZY_SHAPE.unpack(file.read(_LAZY_SHAPE.size))
            file.seek(2 * 8 * (count + 1), os.SEEK_CUR)  # two tables of 64-bit offsets
            size_dtype, id_offset = "<i8", 1
        count = count if max_count is None else min(count, max_count)
        sizes = np.fromfile(file, size_dtype, count).reshape(count)
    return _DTYPES[code], sizes.astype(np.int64), id_offset


def _encode_raw_dataset(path: Path, vocabulary: Sequence[str], max_count: int | None) -> Dataset:
    ids = {token: index for index, token in enumerate(vocabulary)}
    unk = ids[UNKNOWN_TOKEN]
    with open(path, encoding="utf-8") as file:  # with universal newlines, as fairseq reads it
        lines = ([*line.split(), "</s>"] for line in itertools.islice(file, max_count))
        rows = [np.array([ids.get(token, unk) for token in line], np.int32) for line in lines]
    sizes = np.array(list(map(len, rows)), dtype=np.int64)
    return Dataset(np.concatenate(rows) if rows else sizes, sizes.cumsum() - sizes, sizes)

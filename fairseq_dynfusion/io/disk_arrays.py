"""Arrays in temporary files, and an external sort that groups their elements by key.

Memory use is a multiple of ``BLOCK_SIZE``, whatever the length of the arrays. The files have no
name, so the kernel deletes them however the process ends.
"""

import contextlib
import errno
import itertools
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..errors import InputError
from .lines import PathLike

BLOCK_SIZE = 2**21  # elements that are processed at once
MAX_SPOOLED_BYTES = 2**22  # a smaller array stays in memory
SAMPLES_PER_BLOCK = 1024  # keys that are sampled to choose the shard boundaries


@contextlib.contextmanager
def use_temporary_storage(path: PathLike) -> Iterator[Path | None]:
    """Yield the directory for the arrays that belong to the file ``path``, and report a full disk.

    It is the directory of ``path``, because the system's is often small or in memory. None selects
    the system's, for a pipe or a read-only directory.
    """
    parent = next(parent for parent in Path(path).resolve().parents if parent.exists())
    is_file = os.path.isfile(path) or not os.path.exists(path)
    directory = parent if is_file and os.access(parent, os.W_OK) else None
    try:
        yield directory
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise InputError(
            f"not enough disk space in {directory or tempfile.gettempdir()} to process {path} "
            f"({error.strerror}); free some, or "
            f"{'keep that file on' if directory else 'set TMPDIR to'} a larger disk."
        ) from None


def split_range(start: int, stop: int) -> list[slice]:
    """Split the indices from ``start`` to ``stop`` into slices of at most ``BLOCK_SIZE``."""
    return [slice(i, min(i + BLOCK_SIZE, stop)) for i in range(start, stop, BLOCK_SIZE)]


class DiskArray:
    """A growable one-dimensional array of ``length`` zeros, in a file in ``directory``."""

    def __init__(self, directory: Path | None, dtype: DTypeLike, length: int = 0) -> None:
        self.directory, self.dtype, self.length = directory, np.dtype(dtype), length
        name = str(directory) if directory else None
        self._file = tempfile.SpooledTemporaryFile(MAX_SPOOLED_BYTES, dir=name)  # noqa: SIM115
        weakref.finalize(self, _close_file, self._file)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, block: slice) -> np.ndarray:
        """Return a copy of a contiguous ``block``."""
        start, stop, _ = block.indices(self.length)
        values = np.zeros(stop - start, self.dtype)
        self._file.seek(start * self.dtype.itemsize)
        self._file.readinto(values.data)
        return values

    def read_blocks(self) -> Iterator[np.ndarray]:
        return (self[block] for block in split_range(0, self.length))

    def append(self, values: ArrayLike) -> None:
        self._write(self.length, values)

    def take(self, sorted_indices: np.ndarray) -> np.ndarray:
        """Return the elements at ``sorted_indices``."""
        values = np.empty(len(sorted_indices), self.dtype)
        for part, block in _split_indices(sorted_indices):
            values[part] = self[block][sorted_indices[part] - block.start]
        return values

    def put(self, sorted_indices: np.ndarray, values: np.ndarray) -> None:
        """Set the elements at ``sorted_indices`` to ``values``."""
        for part, block in _split_indices(sorted_indices):
            elements = self[block]
            elements[sorted_indices[part] - block.start] = values[part]
            self._write(block.start, elements)

    def to_numpy(self) -> np.ndarray:
        """Return all elements, memory-mapped copy-on-write unless the array is small."""
        if (byte_count := self.length * self.dtype.itemsize) <= MAX_SPOOLED_BYTES:
            return self[:]
        self._file.truncate(byte_count)
        return np.asarray(np.memmap(self._file, self.dtype, "c"))

    def _write(self, start: int, values: ArrayLike) -> None:
        elements = np.ascontiguousarray(values, self.dtype)
        self._file.seek(start * self.dtype.itemsize)
        self._file.write(elements.data)
        self.length = max(self.length, start + len(elements))


class ExternalGroups:
    """Groups rows by an integer key, like ``np.unique``, and reduces the columns of each group.

    ``columns`` holds the dtype and the reduction of each column, which starts from zero. Each call
    of ``add`` stores a sorted run. ``merge`` splits the key range into shards of about
    ``BLOCK_SIZE`` rows, and sorts one shard of all runs at a time.
    """

    def __init__(
        self, directory: Path | None, *columns: tuple[DTypeLike, np.ufunc], keep_inverse: bool
    ) -> None:
        """``keep_inverse`` stores the group of each row, which ``broadcast`` requires."""
        self._directory, self._columns, self._keep_inverse = directory, columns, keep_inverse
        self._runs = self._create_arrays()
        self._run_inverse, self._shard_inverse = (DiskArray(directory, np.int32) for _ in range(2))
        self._run_blocks: list[slice] = []  # of each run, in ``_runs``
        self._row_blocks: list[slice] = []  # of each run, in ``_run_inverse``
        self._group_blocks: list[slice] = []  # of each shard, in the result of ``merge``
        self._sample_stride = max(BLOCK_SIZE // SAMPLES_PER_BLOCK, 1)
        self._samples = [np.empty(0, np.int64)]

    def add(self, keys: np.ndarray, *columns: np.ndarray | int) -> None:
        """Add about ``BLOCK_SIZE`` rows or fewer. A column may be one value for all of them."""
        start = len(self._run_inverse)
        distinct_keys, block = self._append_groups(self._runs, self._run_inverse, keys, *columns)
        self._run_blocks.append(block)
        self._row_blocks.append(slice(start, len(self._run_inverse)))
        self._samples.append(distinct_keys[:: self._sample_stride].copy())

    def merge(self) -> list[DiskArray]:
        """Return the sorted distinct keys, followed by the reduced columns. Call it once."""
        runs, self._runs = self._runs, []
        step = BLOCK_SIZE // self._sample_stride
        splitters = np.sort(np.concatenate(self._samples))[step::step]
        # (runs, shards + 1): the index in ``runs`` at which each shard of each run starts.
        self._bounds = np.empty((len(self._run_blocks), len(splitters) + 2), np.int64)
        for bounds, block in zip(self._bounds, self._run_blocks):
            bounds[0], bounds[-1] = block.start, block.stop
            bounds[1:-1] = block.start + runs[0][block].searchsorted(splitters)
        groups = self._create_arrays()
        for starts, stops in itertools.pairwise(self._bounds.T):
            shard = (_read_ranges(array, starts, stops) for array in runs)
            self._group_blocks.append(self._append_groups(groups, self._shard_inverse, *shard)[1])
        return groups

    def broadcast(self, get_values: Callable[[slice], np.ndarray], dtype: DTypeLike) -> DiskArray:
        """Return the value of each added row's group. ``get_values`` takes a slice of groups."""
        by_shard, by_row = (DiskArray(self._directory, dtype) for _ in range(2))
        sizes = np.diff(self._bounds).T  # (shards, runs), the layout of ``by_shard``
        for block, size in zip(self._group_blocks, sizes.sum(1).tolist()):
            inverse = self._shard_inverse[len(by_shard) : len(by_shard) + size]
            by_shard.append(get_values(block).astype(dtype, copy=False).take(inverse))
        stops = sizes.cumsum().reshape(sizes.shape)
        for block, run_starts, run_stops in zip(self._row_blocks, (stops - sizes).T, stops.T):
            run_values = _read_ranges(by_shard, run_starts, run_stops)
            by_row.append(run_values.take(self._run_inverse[block]))
        return by_row

    def _create_arrays(self) -> list[DiskArray]:
        dtypes = np.int64, *(dtype for dtype, _ in self._columns)
        return [DiskArray(self._directory, dtype) for dtype in dtypes]

    def _append_groups(
        self,
        outputs: list[DiskArray],
        inverse_output: DiskArray,
        keys: np.ndarray,
        *columns: np.ndarray | int,
    ) -> tuple[np.ndarray, slice]:
        """Group rows in memory; return the distinct keys, and their slice of ``outputs``."""
        distinct_keys, inverse = find_unique(keys)
        start = len(outputs[0])
        outputs[0].append(distinct_keys)
        for output, (dtype, reduction), column in zip(outputs[1:], self._columns, columns):
            reduced = np.zeros(len(distinct_keys), dtype)
            reduction.at(reduced, inverse, np.asarray(column, dtype))
            output.append(reduced)
        if self._keep_inverse:
            inverse_output.append(inverse)
        return distinct_keys, slice(start, len(outputs[0]))


def find_unique(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return ``np.unique(keys, return_inverse=True)`` for non-negative integers, but faster."""
    keys = keys.astype(np.int64, copy=False)
    order: np.ndarray | slice = slice(None)
    if (keys[1:] < keys[:-1]).any():
        min_key, index_bits = keys.min(), (len(keys) - 1).bit_length()
        if int(keys.max() - min_key).bit_length() + index_bits > 64:
            return np.unique(keys, return_inverse=True)
        # Sorting keys with their indices in the low bits is several times as fast as argsort.
        packed = (keys - min_key).view(np.uint64)
        packed <<= index_bits
        packed |= np.arange(len(keys), dtype=np.uint64)
        packed.sort()
        order = (packed & (2**index_bits - 1)).view(np.int64)
        packed >>= index_bits
        keys = packed.view(np.int64)
        keys += min_key
    is_first = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=is_first[1:])
    inverse = np.empty(len(keys), np.int32)
    inverse[order] = is_first.cumsum(dtype=np.int32) - 1
    return keys.compress(is_first), inverse


def _read_ranges(array: DiskArray, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    ranges = zip(starts.tolist(), stops.tolist())
    return np.concatenate([array[:0], *(array[i:j] for i, j in ranges if i < j)])


def _split_indices(sorted_indices: np.ndarray) -> Iterator[tuple[slice, slice]]:
    """Yield slices of ``sorted_indices``, each with the block of elements that it spans."""
    start = 0
    while start < len(sorted_indices):
        first_index = int(sorted_indices[start])
        stop = int(sorted_indices.searchsorted(first_index + BLOCK_SIZE))
        yield slice(start, stop), slice(first_index, int(sorted_indices[stop - 1]) + 1)
        start = stop


def _close_file(file: tempfile.SpooledTemporaryFile) -> None:
    with contextlib.suppress(OSError):  # on a full disk, flushing the discarded data fails
        file.close()

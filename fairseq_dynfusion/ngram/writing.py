"""Write an ARPA file from arrays."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..io.disk_arrays import DiskArray
from ..io.files import atomic_write
from ..io.lines import PathLike
from ..io.parallel import track_progress

BLOCK_SIZE = 2**14  # n-grams formatted per block


class ArpaSection(NamedTuple):
    """The n-grams of one order, with base-10 logarithms between -99 and 0."""

    keys: DiskArray  # row of the context in the next lower order * vocabulary size + last token ID
    is_kept: DiskArray  # False for pruned n-grams
    kept_count: int
    log_probs: DiskArray
    backoffs: DiskArray  # one per row of the next lower order


def write_arpa(
    path: PathLike, vocabulary: Sequence[str], tables: Sequence[ArpaSection], overwrite: bool
) -> None:
    """Write ``tables`` atomically to ``path``, whose suffix selects the compression."""
    with atomic_write(path, "w", overwrite) as file:
        file.writelines(_format_arpa(vocabulary, tables))


def _format_arpa(vocabulary: Sequence[str], tables: Sequence[ArpaSection]) -> Iterator[str]:
    first_tokens, later_tokens = (
        np.array([separator + token for token in vocabulary], object) for separator in "\t "
    )
    yield "\\data\\\n"
    yield from (f"ngram {n}={table.kept_count}\n" for n, table in enumerate(tables, 1))
    for n, table in enumerate(tables, 1):
        yield f"\n\\{n}-grams:\n"
        starts = range(0, len(table.keys), BLOCK_SIZE)
        for start in track_progress(starts, f"writing {n}-grams", len(starts), unit=" blocks"):
            rows = block = start + np.flatnonzero(table.is_kept[start : start + BLOCK_SIZE])
            words: list[np.ndarray] = []
            for lower_table in reversed(tables[:n]):
                tokens = first_tokens if lower_table is tables[0] else later_tokens
                keys = lower_table.keys.take(rows)
                rows = keys // len(vocabulary)
                words.insert(0, tokens[keys - rows * len(vocabulary)])
            log_probs = _format_decimals(table.log_probs.take(block))
            fields: list[np.ndarray | str] = [*log_probs, *words]
            if n < len(tables):
                fields += ["\t", *_format_decimals(tables[n].backoffs.take(block))]
            cells = np.empty((len(block), len(fields) + 1), object)
            for column, field in enumerate([*fields, "\n"]):
                cells[:, column] = field
            yield "".join(cells.ravel().tolist())
    yield "\n\\end\\\n"


def _format_decimals(log_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Format ``log_values`` to six decimals by table lookup, as arrays of prefixes and suffixes."""
    high, low = np.divmod(np.rint(log_values.astype(float) * -1e6).astype(np.int64).clip(0), 10_000)
    prefixes, suffixes = _build_digit_tables()
    return prefixes[high], suffixes[low]


@functools.cache
def _build_digit_tables() -> tuple[np.ndarray, np.ndarray]:
    prefixes = [f"-{n / 100:.2f}" for n in range(10_000)]
    return np.array(prefixes, object), np.array([f"{n:04d}" for n in range(10_000)], object)

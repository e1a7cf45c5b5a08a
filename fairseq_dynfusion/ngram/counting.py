"""Counts the n-grams of a corpus in bounded memory."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..io.disk_arrays import DiskArray, ExternalGroups, split_range
from ..io.parallel import track_progress

SPECIAL_TOKENS = ("<unk>", "<s>", "</s>")
UNK, BOS, EOS = range(3)
ENCODING_BUFFER_SIZE = 2**16  # token IDs


class NgramCounts(NamedTuple):
    """The distinct n-grams of one order, sorted. A row is an index into such a table.

    The context of an n-gram omits its last token, and the suffix its first. Both are rows of the
    order below; order 0 has one row.
    """

    keys: DiskArray  # context * vocabulary size + ID of the last token
    occurrences: DiskArray
    suffix_groups: ExternalGroups  # the n-grams, grouped by suffix
    suffixes: DiskArray  # of each group
    suffix_counts: DiskArray  # the size of each group


def encode_sentences(
    sentences: Iterable[Sequence[str]], vocabulary: Iterable[str], directory: Path | None
) -> tuple[DiskArray, list[str]]:
    """Return concatenated token IDs, with ``BOS`` and ``EOS`` per sentence, and the vocabulary."""
    ids = {token: i for i, token in enumerate(dict.fromkeys([*SPECIAL_TOKENS, *vocabulary]))}
    is_open_vocabulary = len(ids) == len(SPECIAL_TOKENS)
    ids.update(dict.fromkeys(SPECIAL_TOKENS, UNK))  # a literal <s> or </s> is not a boundary
    token_ids, buffer = DiskArray(directory, np.int32), array("i")
    for sentence in sentences:
        if is_open_vocabulary:
            sentence_ids = [ids.setdefault(token, len(ids)) for token in sentence]
        else:
            sentence_ids = [ids.get(token, UNK) for token in sentence]
        buffer.fromlist([BOS, *sentence_ids, EOS])
        if len(buffer) >= ENCODING_BUFFER_SIZE:
            token_ids.append(buffer)
            buffer = array("i")
    token_ids.append(buffer)
    return token_ids, list(ids)


def count_ngrams(token_ids: DiskArray, vocabulary_size: int, order: int) -> list[NgramCounts]:
    """Return the table of each order up to ``order``. Every token ID is a unigram."""
    directory = token_ids.directory
    dtype = np.int32 if len(token_ids) < 2**31 else np.int64
    keys, occurrences = DiskArray(directory, np.int64), DiskArray(directory, dtype)
    keys.append(np.arange(vocabulary_size))
    occurrences.append(
        sum(np.bincount(block, minlength=vocabulary_size) for block in token_ids.read_blocks())
    )
    tables = [_group_suffixes(keys, occurrences, DiskArray(directory, dtype, vocabulary_size))]
    # The row and the last token of each n-gram of the current order, in corpus order.
    rows = last_tokens = token_ids
    for n in range(2, order + 1):
        groups = ExternalGroups(
            directory, (dtype, np.add), (dtype, np.maximum), keep_inverse=n < order
        )
        next_last_tokens = DiskArray(directory, np.int32)
        for contexts, words, suffixes in _extend_ngrams(rows, last_tokens, n):
            groups.add(contexts.astype(np.int64) * vocabulary_size + words, 1, suffixes)
            if n < order:
                next_last_tokens.append(words)
        tables.append(_group_suffixes(*groups.merge()))
        if n < order:
            rows = groups.broadcast(lambda block: np.arange(block.start, block.stop), dtype)
            last_tokens = next_last_tokens
    return tables


def _extend_ngrams(
    rows: DiskArray, last_tokens: DiskArray, n: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield blocks of the context, last token and suffix of each occurrence of order ``n``.

    These are the pairs of consecutive occurrences of the order below, within a sentence.
    """
    blocks = split_range(0, len(rows) - 1)
    for block in track_progress(blocks, f"counting {n}-grams", len(blocks), unit=" blocks"):
        block_rows, tokens = (array[block.start : block.stop + 1] for array in (rows, last_tokens))
        has_next = tokens[:-1] != EOS
        yield block_rows[:-1][has_next], tokens[1:][has_next], block_rows[1:][has_next]


def _group_suffixes(keys: DiskArray, occurrences: DiskArray, suffixes: DiskArray) -> NgramCounts:
    groups = ExternalGroups(keys.directory, (occurrences.dtype, np.add), keep_inverse=True)
    for block in suffixes.read_blocks():
        groups.add(block, 1)
    return NgramCounts(keys, occurrences, groups, *groups.merge())

"""Interpolated modified Kneser-Ney (Chen and Goodman, 1998), with the conventions of ``lmplz``."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..errors import InputError, validate_range
from ..io.disk_arrays import DiskArray, find_unique, split_range, use_temporary_storage
from ..io.lines import PathLike
from .counting import BOS, EOS, UNK, NgramCounts, count_ngrams, encode_sentences
from .writing import ArpaSection, write_arpa

FALLBACK_DISCOUNTS = (0.5, 1.0, 1.5)
FIRST_PRUNED_ORDER = 3
MAX_ORDER = 32  # ample even for character LMs; time and disk use grow with the order


class EstimationReport(NamedTuple):
    """Corpus and LM statistics. ``ngrams`` and ``discounts`` have one entry per order."""

    sentences: int
    tokens: int  # without sentence boundaries
    unknown: int
    ngrams: list[int]
    discounts: list[tuple[float, ...]]  # for counts of 1, 2, and 3 or more


def estimate_arpa(
    sentences: Iterable[Sequence[str]],
    out: PathLike,
    order: int = 4,
    vocabulary: Iterable[str] = (),
    *,
    prune: bool = False,
    overwrite: bool = True,
) -> EstimationReport:
    """Estimate an LM from tokenized ``sentences``; write it to ``out``, compressed by its suffix.

    Every token of ``vocabulary`` is a unigram, and any other token counts as ``<unk>``. By default
    the vocabulary is that of ``sentences``. ``prune`` drops singleton n-grams of order 3 and above.
    """
    validate_range("order", order, 1, MAX_ORDER)
    with use_temporary_storage(out) as directory:
        token_ids, tokens_by_id = encode_sentences(sentences, vocabulary, directory)
        if not len(token_ids):
            raise InputError("cannot estimate an n-gram LM from 0 sentences; pass non-empty text.")
        tables = count_ngrams(token_ids, len(tokens_by_id), order)
        unknown_count, sentence_count = tables[0].occurrences[:][[UNK, EOS]].tolist()
        token_count = len(token_ids) - 2 * sentence_count
        sections, all_discounts = [], []
        probs = DiskArray(directory, float)
        probs.append([1 / (len(tokens_by_id) - 1)])  # order 0 is uniform over all but <s>
        for n in range(1, order + 1):
            table = tables.pop(0)  # its files are deleted once it is unreferenced
            counts = _compute_adjusted_counts(table, tables[0] if tables else None)
            if n == 1:
                counts.put(np.array([BOS]), np.array([0]))
            all_discounts.append(discounts := _compute_discounts(counts))
            min_occurrences = 2 if prune and n >= FIRST_PRUNED_ORDER else 0
            section, probs = _interpolate_order(
                table, counts, discounts, min_occurrences, probs, len(tokens_by_id)
            )
            sections.append(section)
        del token_ids, table, counts, probs  # frees their disk space for the output
        # ARPA's value for probability 0: <s> is never predicted.
        sections[0].log_probs.put(np.array([BOS]), np.array([-99]))
        write_arpa(out, tokens_by_id, sections, overwrite)
    ngram_counts = [section.kept_count for section in sections]
    return EstimationReport(sentence_count, token_count, unknown_count, ngram_counts, all_discounts)


def _interpolate_order(
    table: NgramCounts,
    adjusted_counts: DiskArray,
    discounts: tuple[float, ...],
    min_occurrences: int,
    lower_probs: DiskArray,
    vocabulary_size: int,
) -> tuple[ArpaSection, DiskArray]:
    """Return the section of ``table`` and its probabilities, given those of the order below."""
    directory = table.keys.directory
    suffix_probs = table.suffix_groups.broadcast(
        lambda block: lower_probs.take(table.suffixes[block]), float
    )
    probs, log_probs, kept_mask = (DiskArray(directory, x) for x in (float, np.float32, bool))
    log_backoffs, kept_count = DiskArray(directory, np.float32, len(lower_probs)), 0
    for block, context_rows in _split_by_context(table.keys, vocabulary_size):
        distinct_rows, contexts = find_unique(context_rows)
        counts, is_kept = adjusted_counts[block], table.occurrences[block] >= min_occurrences
        retained = (counts - np.array([0, *discounts])[np.minimum(counts, 3)]) * is_kept
        # The discounted mass, and the whole count of pruned n-grams, backs off to the lower order.
        totals = np.bincount(contexts, counts)
        backoffs = np.bincount(contexts, counts - retained) / totals
        block_probs = suffix_probs[block] * backoffs[contexts] + retained / totals[contexts]
        probs.append(block_probs)
        log_probs.append(np.log10(block_probs))
        log_backoffs.put(distinct_rows, np.log10(backoffs))
        kept_mask.append(is_kept)
        kept_count += int(is_kept.sum())
    return ArpaSection(table.keys, kept_mask, kept_count, log_probs, log_backoffs), probs


def _split_by_context(keys: DiskArray, vocabulary_size: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield blocks of ``keys`` that end at a context boundary, each with its context rows."""
    start = 0
    for block in split_range(0, len(keys)):
        contexts = keys[start : block.stop] // vocabulary_size
        if block.stop < len(keys):  # the last context may continue in the next block
            contexts = contexts[: contexts.searchsorted(contexts[-1])]
        if len(contexts):
            yield slice(start, start + len(contexts)), contexts
        start += len(contexts)


def _compute_adjusted_counts(table: NgramCounts, higher_table: NgramCounts | None) -> DiskArray:
    """Return continuation counts: the number of distinct tokens that precede each n-gram.

    N-grams of the highest order, and those that start a sentence, keep their raw counts.
    """
    counts = DiskArray(table.keys.directory, table.occurrences.dtype)
    for occurrences in table.occurrences.read_blocks():
        counts.append(occurrences)
    if higher_table:
        for block in split_range(0, len(higher_table.suffixes)):
            counts.put(higher_table.suffixes[block], higher_table.suffix_counts[block])
    return counts


def _compute_discounts(counts: DiskArray) -> tuple[float, ...]:
    """Apply Chen and Goodman's equation 26, or fall back if the result is not positive."""
    histograms = (np.bincount(np.minimum(block, 5), minlength=6) for block in counts.read_blocks())
    n = sum(histograms, np.zeros(6, int)).tolist()  # n[k] n-grams have count k
    if not all(n[1:4]):
        return FALLBACK_DISCOUNTS
    y = n[1] / (n[1] + 2 * n[2])
    discounts = tuple(k - (k + 1) * y * n[k + 1] / n[k] for k in (1, 2, 3))
    return discounts if min(discounts) > 0 else FALLBACK_DISCOUNTS

"""Builds a shortlist from binarized parallel text, with IBM Model 1 (Brown et al., 1993)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .decoding.model_loader import Languages, load_task
from .errors import InputError
from .io.files import atomic_write, check_output
from .io.lines import PathLike, normalize
from .io.parallel import track_progress
from .models.validation_sample import ValidationSample
from .text.data_directory import DataDirectory

FREQUENT, BEST = 500, 20
ITERATIONS = 4
MAX_PAIRS = 2_000_000  # of a larger corpus, evenly spaced ones are read
MAX_OCCURRENCES = 1000  # of one target token; its counts are scaled up from so many
MIN_PROBABILITY = 0.002


class Links(NamedTuple):
    """How often each source token is expected to have been translated as each target token."""

    sources: np.ndarray
    targets: np.ndarray
    counts: np.ndarray


def build_shortlist(
    data: PathLike,
    out: PathLike,
    *,
    frequent: int = FREQUENT,
    best: int = BEST,
    languages: Languages = (None, None),
    overwrite: bool = False,
) -> int:
    """Write the ``best`` translations of each source token. Returns the number of pairs read.

    The ``frequent`` most frequent target tokens are always allowed. Every other is also listed
    under its most likely source token, so that no rare one is unreachable.
    """
    if frequent < 0 or best < 1:
        raise InputError("give a --frequent of 0 or more, and a --best of 1 or more.")
    check_output(out, overwrite)
    directory = DataDirectory(data, languages=languages)
    task = load_task(directory)
    if not (sides := ValidationSample.from_task(task).open_split("train")) or not len(sides[0]):
        raise InputError(
            f"{directory.binarized} has no binarized train set to learn a shortlist from."
        )
    sampled = _sample_evenly(len(sides[0]), MAX_PAIRS).tolist()
    sources, targets = (_Sentences(side, sampled) for side in sides)
    source_tokens, target_tokens = task.source_dictionary.symbols, task.target_dictionary.symbols

    counts = np.bincount(targets.tokens)
    always = np.argsort(-counts, kind="stable")[: min(frequent, np.count_nonzero(counts))]
    rows = [("", always)] + [
        (source_tokens[source], listed)
        for source, listed in _find_best_translations(align_corpus(sources, targets), always, best)
        if source != task.source_dictionary.eos() and normalize(source_tokens[source])
    ]
    with atomic_write(out, overwrite=overwrite) as file:
        for key, listed in rows:
            file.write(f"{key}\t{' '.join(target_tokens[i] for i in listed)}\n")
    return len(sampled)


class _Sentences:
    """One side of a corpus, as one array. Each sentence ends in ``</s>``."""

    def __init__(self, dataset: Any, sampled: Sequence[int]) -> None:
        self.lengths = np.asarray(dataset.sizes, dtype=np.int64)[sampled]
        self.starts = self.lengths.cumsum() - self.lengths
        self.tokens = np.empty(self.lengths.sum(), dtype=np.int32)
        for i, start, length in zip(sampled, self.starts, self.lengths):
            self.tokens[start : start + length] = dataset[i]

    def gather(self, sentences: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the tokens of ``sentences``, their start offsets and their lengths."""
        lengths = self.lengths[sentences]
        starts = lengths.cumsum() - lengths
        indices = np.arange(lengths.sum()) + np.repeat(self.starts[sentences] - starts, lengths)
        return self.tokens[indices], starts, lengths

    def find_occurrences(self) -> list[np.ndarray]:
        """For each token ID, the sentence index of each of its occurrences."""
        sentences = np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths)
        ends = np.bincount(self.tokens).cumsum()
        return np.split(sentences[np.argsort(self.tokens, kind="stable")], ends[:-1])


def align_corpus(sources: _Sentences, targets: _Sentences) -> Links:
    """Expectation maximization, a target token at a time. ``</s>`` serves as the empty word."""
    size = sources.tokens.max() + 1
    occurrences = {t: rows for t, rows in enumerate(targets.find_occurrences()) if len(rows)}
    expected: dict[int, tuple[np.ndarray, np.ndarray]] = {}
    totals = np.ones(size)
    for _ in track_progress(range(ITERATIONS), "aligning", ITERATIONS, " iterations"):
        new_totals = np.zeros(size)
        for target, sentences in occurrences.items():
            read = sentences[_sample_evenly(len(sentences), MAX_OCCURRENCES)]
            words, starts, lengths = sources.gather(read)
            probs = np.ones(size)
            if target in expected:
                partners, counts = expected[target]
                probs[partners] = counts / totals[partners]
            shares = probs[words]
            shares /= np.repeat(np.add.reduceat(shares, starts), lengths)
            counts = np.bincount(words, shares) * (len(sentences) / len(read))
            partners = np.flatnonzero(counts > 0)
            expected[target] = partners, counts[partners]
            new_totals[partners] += counts[partners]
        totals = new_totals
    all_partners, all_counts = zip(*expected.values())
    of_target = np.repeat(list(expected), list(map(len, all_partners)))
    return Links(np.concatenate(all_partners), of_target, np.concatenate(all_counts))


def _find_best_translations(
    links: Links, always: np.ndarray, best: int
) -> Iterator[tuple[int, np.ndarray]]:
    """Each source token, with its target tokens that are not ``always`` there, best first."""
    probs = links.counts / np.bincount(links.sources, links.counts)[links.sources]
    largest = np.zeros(links.targets.max() + 1)
    np.maximum.at(largest, links.targets, links.counts)
    is_likeliest = links.counts == largest[links.targets]
    kept = np.flatnonzero(
        (is_likeliest | (probs >= MIN_PROBABILITY)) & ~np.isin(links.targets, always)
    )
    kept = kept[np.lexsort((-probs[kept], links.sources[kept]))]
    sources, starts = np.unique(links.sources[kept], return_index=True)
    for source, link_indices in zip(sources, np.split(kept, starts[1:])):
        yield (
            source,
            links.targets[
                link_indices[is_likeliest[link_indices] | (np.arange(len(link_indices)) < best)]
            ],
        )


def _sample_evenly(n: int, max_count: int) -> np.ndarray:
    """Up to ``max_count`` evenly spaced indices below ``n``."""
    return np.arange(min(n, max_count)) * n // min(n, max_count)

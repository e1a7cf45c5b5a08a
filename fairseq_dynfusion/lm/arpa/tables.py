"""Compiles n-gram tables into a trie of contexts, each with the tokens that it predicts."""

import itertools
import logging
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...errors import InputError
from ...io.disk_arrays import DiskArray, ExternalGroups, find_unique, split_range
from ..base import Spec
from .parser import LOG10_ZERO, NgramTable

logger = logging.getLogger(__name__)


class _Level(NamedTuple):
    """The n-grams of one order n, in file order, with natural logarithms."""

    words: DiskArray  # word n of these n-grams, and then of those of each higher order
    log_probs: DiskArray  # NaN for <s>, which is never predicted
    backoffs: DiskArray


def compile_ngrams(
    path: str, vocabulary: list[str], tables: Iterator[NgramTable], directory: Path | None
) -> tuple[Spec, dict[str, DiskArray]]:
    """Return the spec and the natural-log weights of an ``NgramLanguageModel``, in ``directory``.

    Context 0 is empty. Every other context has the key ``parent * V + word``, where ``parent`` is
    the context without its last word. Context ids follow the order of the keys. A context need not
    be an n-gram of the file, because pruning may have removed it.
    """
    vocabulary, unigrams = _ensure_unknown_word(path, list(vocabulary), next(tables))
    for marker in ("<s>", "</s>"):
        if marker not in vocabulary:
            raise InputError(
                f"{path} has no {marker}, so it does not model whole sentences. Build it from text "
                "with sentence boundaries (in IRSTLM, add-start-end.sh adds them)."
            )
    levels = _store_levels(itertools.chain([unigrams], tables), vocabulary, directory)
    trie = _Trie(path, [word for word in vocabulary if word != "<s>"], directory)
    contexts = DiskArray(directory, np.int64, len(levels[0].words))
    while levels:  # the files of a level are deleted once it is unreferenced
        trie.add_ngrams(levels[0], contexts)
        if len(levels) > 1:
            contexts = trie.add_contexts(levels[0], contexts)
        del levels[0]
    trie.backoffs.append([0])  # for a context that is not in the file
    spec = {
        "kind": "arpa",
        "symbols": trie.vocabulary,
        "key_steps": trie.compute_key_steps(),
        "fan_outs": trie.fan_outs,
        "words": trie.words,
        "widest": trie.max_fan_outs,
    }
    return spec, {"log_probs": trie.log_probs, "backoffs": trie.backoffs}


class _Trie:
    """The tables of an ``NgramLanguageModel``, which grow by one order at a time.

    The argument ``contexts`` holds the id of the context that precedes each of ``level.words``.
    """

    def __init__(self, path: str, vocabulary: list[str], directory: Path | None) -> None:
        self.path, self.vocabulary, self.directory = path, vocabulary, directory
        self.keys = DiskArray(directory, np.int64)
        self.keys.append([-1])
        self.fan_outs = DiskArray(directory, np.int32, 1)
        self.backoffs = DiskArray(directory, np.float32, 1)
        self.words = DiskArray(directory, np.int32)
        self.log_probs = DiskArray(directory, np.float32)
        self.max_fan_outs: list[int] = []

    def add_ngrams(self, level: _Level, contexts: DiskArray) -> None:
        """Append the n-grams of ``level``, sorted by context and word."""
        groups = ExternalGroups(
            self.directory, (np.int32, np.add), (np.float32, np.add), keep_inverse=False
        )
        for block in split_range(0, len(level.log_probs)):
            is_predicted = ~np.isnan(log_probs := level.log_probs[block])
            ngram_keys = self._compute_keys(level, contexts, block)
            groups.add(ngram_keys[is_predicted], 1, log_probs[is_predicted])
        max_fan_out = 0
        for keys, counts, log_probs in zip(*(array.read_blocks() for array in groups.merge())):
            if len(duplicates := keys[counts > 1]):
                ngram = self._format_ngram(int(duplicates[0]))
                raise InputError(f"{self.path} lists the n-gram {ngram!r} twice. Remove one.")
            parents, words = np.divmod(keys, len(self.vocabulary))
            parents, inverse = find_unique(parents)
            fan_outs = self.fan_outs.take(parents) + np.bincount(inverse)
            self.fan_outs.put(parents, fan_outs)
            self.words.append(words)
            self.log_probs.append(log_probs)
            max_fan_out = max(max_fan_out, int(fan_outs.max()))
        self.max_fan_outs.append(max_fan_out)

    def add_contexts(self, level: _Level, contexts: DiskArray) -> DiskArray:
        """Append the contexts that end in ``level.words``; return ``contexts`` of the next level.

        They are the prefixes of longer n-grams, and the n-grams that have a back-off weight.
        """
        groups = ExternalGroups(self.directory, (np.float32, np.add), keep_inverse=True)
        for block in split_range(len(level.backoffs), len(level.words)):
            groups.add(self._compute_keys(level, contexts, block), 0)
        for block in split_range(0, len(level.backoffs)):
            has_backoff = (backoffs := level.backoffs[block]) != 0
            ngram_keys = self._compute_keys(level, contexts, block)
            groups.add(ngram_keys[has_backoff], backoffs[has_backoff])
        first_id = len(self.keys)
        for keys, backoffs in zip(*(array.read_blocks() for array in groups.merge())):
            self.keys.append(keys)
            self.backoffs.append(backoffs)
        self.fan_outs.length = len(self.keys)
        return groups.broadcast(
            lambda block: first_id + np.arange(block.start, block.stop),
            np.min_scalar_type(len(self.keys)),
        )

    def compute_key_steps(self) -> DiskArray:
        """Return the differences of consecutive keys, which compress well in a checkpoint."""
        steps, previous_key = DiskArray(self.directory, np.int64), 0
        for keys in self.keys.read_blocks():
            steps.append(np.diff(keys, prepend=previous_key))
            previous_key = keys[-1]
        return steps

    def _compute_keys(self, level: _Level, contexts: DiskArray, block: slice) -> np.ndarray:
        return contexts[block].astype(np.int64) * len(self.vocabulary) + level.words[block]

    def _format_ngram(self, key: int) -> str:
        words: list[str] = []
        while key >= 0:
            parent, word = divmod(key, len(self.vocabulary))
            words.insert(0, self.vocabulary[word])
            key = int(self.keys[parent : parent + 1][0])
        return " ".join(["<s>" if words[0] == "</s>" else words[0], *words[1:]])


def _store_levels(
    tables: Iterable[NgramTable], vocabulary: list[str], directory: Path | None
) -> list[_Level]:
    """Write ``tables`` to temporary files, with the word ids of the vocabulary without ``<s>``."""
    bos, eos = vocabulary.index("<s>"), vocabulary.index("</s>")
    # As in fairseq, </s> is both the first input and the last prediction of a sentence.
    id_map = np.insert(np.arange(len(vocabulary) - 1, dtype=np.int32), bos, eos - (eos > bos))
    levels: list[_Level] = []
    for table in tables:
        words, log_probs, backoffs = _drop_cross_sentence_ngrams(table, bos, eos)
        if words.shape[1] > len(levels):
            dtypes = np.int32, np.float32, np.float32
            levels.append(_Level(*(DiskArray(directory, dtype) for dtype in dtypes)))
        for level, column in zip(levels, words.T):
            level.words.append(id_map[column])
        levels[-1].log_probs.append(np.where(words[:, -1] == bos, np.nan, log_probs * math.log(10)))
        levels[-1].backoffs.append(np.where(words[:, -1] == eos, 0, backoffs * math.log(10)))
    return levels


def _ensure_unknown_word(
    path: str, vocabulary: list[str], unigrams: NgramTable
) -> tuple[list[str], NgramTable]:
    """Ensure that ``<unk>`` has a probability, so that out-of-vocabulary words remain possible."""
    if "<unk>" not in vocabulary and "<UNK>" in vocabulary:
        vocabulary[vocabulary.index("<UNK>")] = "<unk>"
    if "<unk>" not in vocabulary:
        words, log_probs, backoffs = unigrams
        words = np.concatenate([words, np.array([[len(vocabulary)]], words.dtype)])
        unigrams = NgramTable(words, np.append(log_probs, LOG10_ZERO), np.append(backoffs, 0))
        vocabulary.append("<unk>")
    log_probs, unk = unigrams.log_probs, vocabulary.index("<unk>")
    if log_probs[unk] <= LOG10_ZERO:
        log_probs[unk] = log_probs[log_probs > LOG10_ZERO].min(initial=0)
        logger.info("%s has no probability for <unk>; using the lowest unigram probability", path)
    return vocabulary, unigrams


def _drop_cross_sentence_ngrams(table: NgramTable, bos: int, eos: int) -> NgramTable:
    """Drop unreachable n-grams such as ``<s> <s> a``, which IRSTLM writes."""
    crosses_boundary = (table.words[:, 1:] == bos) | (table.words[:, :-1] == eos)
    if not crosses_boundary.any():
        return table
    return NgramTable(*(column[~crosses_boundary.any(1)] for column in table))

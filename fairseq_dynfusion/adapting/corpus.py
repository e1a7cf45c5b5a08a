"""The training text of ``adapt``: the memory, the raw text, and general pairs like the domain's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from ..decoding.batching import TokenIds
from ..decoding.teacher_forcing import get_max_lengths
from ..errors import InputError
from ..evaluation.metrics import Evaluator
from ..inference.text_translator import TextTranslator, encode_tokens
from ..io.lines import PathLike, normalize, sample_evenly
from ..models.validation_sample import Pair, ValidationSample
from ..preparing.corpus import read_mono
from ..preparing.filtering import OverlapFilter
from ..preparing.like import read_held_out_lines
from ..text.data_directory import DataDirectory
from ..tuning.dev_set import RawSet

type TextPair = tuple[str, str]

MIN_PAIRS_TO_SPLIT = 200
MAX_DEV_PAIRS = 1000
DEV_BLOCK_COUNT = 5
MAX_SENTENCE_TOKENS = 200
MAX_GENERAL_CANDIDATES = 300_000
_FEATURE_COUNT = 1 << 20  # hash buckets of unigrams and bigrams


def build_raw_set(pairs: Sequence[TextPair], data: DataDirectory) -> RawSet:
    references: list[Sequence[str]] = [[normalize(target) for _, target in pairs]]
    sources = [source for source, _ in pairs]
    return RawSet(sources, references, Evaluator(references, **data.scoring_options))


def select_dev_pairs(memory: Sequence[TextPair]) -> list[TextPair]:
    """Return a quarter of ``memory``, or nothing if it is too small.

    The pairs come in a few consecutive blocks, so that few share a document with a training pair.
    """
    pairs = [pair for pair in dict.fromkeys(memory) if all(map(str.strip, pair))]
    if len(pairs) < MIN_PAIRS_TO_SPLIT:
        return []
    block_size = min(len(pairs) // 4, MAX_DEV_PAIRS) // DEV_BLOCK_COUNT
    ends = (len(pairs) * (index + 1) // DEV_BLOCK_COUNT for index in range(DEV_BLOCK_COUNT))
    return [pair for end in ends for pair in pairs[end - block_size : end]]


class HeldOutFilter:
    """Drops text that contains a sentence of ``sets``, or of the valid or test set of ``data``."""

    def __init__(self, data: DataDirectory, sets: Iterable[RawSet]) -> None:
        self._overlap = OverlapFilter()
        sides = [list(read_held_out_lines(data, lang)) for lang in data.languages]
        for pairs in sets:
            sides = [[*sides[0], *pairs.sources], [*sides[1], *pairs.references[0]]]
        for side, lines in zip((0, -1), sides):
            self._overlap.add_held_out("held_out", side, map(normalize, lines))
        self._overlap.freeze()

    def find_kept_indices(self, rows: Iterable[Sequence[str]]) -> list[int]:
        """Each of ``rows`` is a pair, or a target alone. One with an empty side is dropped too."""
        normalized = [(i, tuple(map(normalize, row))) for i, row in enumerate(rows)]
        return [i for i, row in self._overlap.filter_overlap(normalized)[0] if all(row)]


def sample_mono(
    paths: Sequence[PathLike],
    lang: str,
    encoding: str,
    max_count: int,
    held_out: HeldOutFilter,
    side: int = 1,
) -> list[str]:
    """Return the distinct training lines among ``max_count`` evenly spaced lines of ``paths``.

    They are targets, or with ``side=0`` sources.
    """
    line_count = sum(1 for _ in read_mono(paths, lang, encoding))
    indices = set(sample_evenly(range(line_count), max_count))
    lines = [line for i, line in enumerate(read_mono(paths, lang, encoding)) if i in indices]
    kept = held_out.find_kept_indices(zip(lines) if side else zip(lines, lines))
    return list(dict.fromkeys(lines[i] for i in kept))


def encode_line(translator: TextTranslator, side: int, line: str) -> TokenIds:
    """Return the IDs of a source (``side=0``) or target ``line``, or none if it is too long."""
    pipeline, dictionary = (
        (translator.source, translator.ensemble.source_dictionary),
        (translator.target, translator.ensemble.target_dictionary),
    )[side]
    try:
        ids = encode_tokens(pipeline.encode(line), dictionary)
    except InputError:
        return []
    return ids if len(ids) <= MAX_SENTENCE_TOKENS else []


def encode_sources(translator: TextTranslator, lines: Iterable[str]) -> dict[str, TokenIds]:
    """Return the IDs of each distinct line that is neither empty nor too long to translate."""
    limit = get_max_lengths(translator.ensemble.models)[0]
    encoded = {line: encode_line(translator, 0, line) for line in lines}
    return {line: ids for line, ids in encoded.items() if 0 < len(ids) <= limit}


def encode_pairs(translator: TextTranslator, pairs: Iterable[TextPair]) -> list[Pair]:
    """Encode raw ``pairs``, without those that have an empty or overlong side."""
    encoded = (
        (encode_line(translator, 0, source), encode_line(translator, 1, target))
        for source, target in pairs
    )
    return [pair for pair in encoded if all(pair)]


def decode_pairs(translator: TextTranslator, pairs: Iterable[Pair]) -> list[TextPair]:
    vocabulary = translator.ensemble.source_dictionary.symbols
    return [
        (translator.source.decode([vocabulary[i] for i in source]), translator.decode(target))
        for source, target in pairs
    ]


def select_general_pairs(
    translator: TextTranslator, domain: Sequence[TokenIds], count: int, held_out: HeldOutFilter
) -> list[Pair]:
    """Return the ``count`` training pairs whose targets are most like ``domain``, best first.

    The score is the cross-entropy difference of Moore and Lewis (2010), on unigrams and bigrams.
    """
    ensemble = translator.ensemble
    datasets = ValidationSample.from_task(ensemble.task).open_split("train")
    if datasets is None or not len(datasets[0]) or not domain:
        return []
    sources, targets = datasets
    rows = sample_evenly(range(len(targets)), MAX_GENERAL_CANDIDATES)
    features = [_hash_ngrams(targets[i][:-1]) for i in rows]
    domain_counts, general_counts = (
        np.bincount(np.concatenate(sentences), minlength=_FEATURE_COUNT)
        for sentences in (list(map(_hash_ngrams, domain)), features)
    )
    scale = int(domain_counts.sum()) / max(int(general_counts.sum()), 1)
    weights = np.log((domain_counts + 1) / (scale * general_counts + 1))
    scores = np.array([weights[row].sum() / (len(row) + 6) for row in features])
    best_rows = (rows[index] for index in np.argsort(-scores, kind="stable")[:count])
    pairs = [(sources[i][:-1].tolist(), targets[i][:-1].tolist()) for i in best_rows]
    return [pairs[i] for i in held_out.find_kept_indices(decode_pairs(translator, pairs))]


def _hash_ngrams(sentence: TokenIds | np.ndarray) -> np.ndarray:
    ids = np.asarray(sentence, dtype=np.int64)
    return np.concatenate([ids, (ids[:-1] + 1) * 1_000_003 + ids[1:] * 7919]) % _FEATURE_COUNT

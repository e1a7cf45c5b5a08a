"""Validates a reverse model, and back-translates raw target text with it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from ..decoding.batching import TokenIds
from ..decoding.builder import build_pipeline
from ..decoding.channel import ChannelModel
from ..decoding.config import DecodingConfig
from ..decoding.ensemble import CheckpointEnsemble
from ..inference.text_translator import TextTranslator
from ..io.lines import sample_evenly
from ..models.validation_sample import Pair
from ..text.escaping import UNKNOWN_TOKEN
from .cache import translate_shards
from .corpus import HeldOutFilter, TextPair, encode_pairs, encode_sources
from .directory import hash_system
from .mixing import load_translator
from .progress import StageLog

BEAM = 3
SHARD_LINES = 20_000
BATCH_LINES = 640  # lines of similar length, which share a length limit
MAX_LENGTH_FACTOR = 1.6  # the most that an output's length may differ from the expected, either way
LENGTH_MARGIN = 3  # tokens, which exempt short sentences from MAX_LENGTH_FACTOR
MAX_EXTRA_REPETITION = 0.1
MIN_ACCURACY = 0.75  # chance level is 0.5
MAX_VALIDATION_PAIRS = 300


def compute_matching_accuracy(channel: ChannelModel, pairs: Sequence[Pair]) -> float:
    """Return how often a source is likelier given its target than another of similar length.

    A model that ignores its input scores about 0.5, however low its perplexity is.
    """
    sample = sample_evenly(pairs, MAX_VALIDATION_PAIRS)
    sources, targets = zip(*sorted(sample, key=lambda pair: len(pair[1])))
    other_targets = [*targets[1:], targets[0]]
    return float(np.mean(channel.score(sources, targets) > channel.score(sources, other_targets)))


def load_reverse_model(
    ensemble: CheckpointEnsemble, decoding: DecodingConfig, log: StageLog
) -> TextTranslator | None:
    """Return the channel of ``decoding`` as a translator, if there is one that reads raw text."""
    if (channel := build_pipeline(ensemble, decoding).channel) is None:
        return None
    if not channel.data.reads_raw_text and decoding.channel_data:
        log.record_skip(
            "Back-translation was skipped, since --channel-data has no tokenizer; make it a "
            "prepared directory, with dynfusion prepare --like."
        )
        return None
    return load_translator([str(decoding.channel_model)], channel.data, ensemble)


def back_translate(
    reverse: TextTranslator,
    lines: Sequence[str],
    dev: Iterable[TextPair],
    held_out: HeldOutFilter,
    work_directory: Path,
) -> list[TextPair]:
    """Return a (synthetic source, line) pair for each of ``lines`` that has a usable translation.

    The (source, target) pairs ``dev`` give the expected lengths. The translations are cached, and
    those that match ``held_out`` are dropped.
    """
    pairs = encode_pairs(reverse, (pair[::-1] for pair in dev))
    input_count, output_count = (sum(len(pair[i]) for pair in pairs) for i in (0, 1))
    length_ratio = output_count / input_count if input_count else 1.0
    synthetic = translate_shards(
        lambda shard: _back_translate_shard(reverse, shard, length_ratio),
        lines,
        SHARD_LINES,
        work_directory / "back-translations",
        hash_system(reverse.ensemble, DecodingConfig()),
        length_ratio,
    )
    return [synthetic[i] for i in held_out.find_kept_indices(synthetic)]


def _back_translate_shard(
    reverse: TextTranslator, lines: Sequence[str], length_ratio: float
) -> list[TextPair]:
    """``length_ratio`` is the expected number of output tokens for each input token."""
    encoded, pairs = encode_sources(reverse, lines), []
    for batch in itertools.batched(sorted(encoded, key=lambda x: len(encoded[x])), BATCH_LINES):
        inputs = [encoded[line] for line in batch]
        expected_length = length_ratio * len(inputs[-1]) + LENGTH_MARGIN
        pipeline = reverse.get_pipeline(
            beam=BEAM, max_length=int(MAX_LENGTH_FACTOR * expected_length) + 1
        )
        for line, ids, hypotheses in zip(batch, inputs, pipeline.translate(inputs)):
            outputs = (h.ids for h in hypotheses if not is_degenerate(h.ids, ids, length_ratio))
            if (source := reverse.decode(next(outputs, ()))) not in ("", line):
                pairs.append((source, line))
    return [pair for pair in pairs if UNKNOWN_TOKEN not in pair[0]]


def is_degenerate(output: TokenIds, sentence: TokenIds, length_ratio: float) -> bool:
    """Whether ``output``, a translation of ``sentence``, loops or has an implausible length."""
    factor = (len(output) + LENGTH_MARGIN) / (length_ratio * len(sentence) + LENGTH_MARGIN)
    if not 1 / MAX_LENGTH_FACTOR < factor < MAX_LENGTH_FACTOR:
        return True
    return _compute_repetition(output) > _compute_repetition(sentence) + MAX_EXTRA_REPETITION


def _compute_repetition(ids: TokenIds) -> float:
    """Return the fraction of trigrams that repeat an earlier one."""
    trigrams = list(zip(ids, ids[1:], ids[2:]))
    return 1 - len(set(trigrams)) / len(trigrams) if trigrams else 0.0

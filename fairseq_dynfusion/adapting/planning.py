"""Estimates the duration of each stage of ``adapt`` from the model's measured speed."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ..decoding.ensemble import CheckpointEnsemble
from ..decoding.features import Candidates
from ..decoding.pipeline import DecodingPipeline
from ..decoding.teacher_forcing import score_translator, sum_token_scores
from ..models.validation_sample import Pair
from .fine_tuning import BATCH_TOKENS
from .mixing import Mix
from .stages import LMBuildConfig
from .training import SAMPLED_TOKENS, Hyperparameters, get_update_count

# Costs of a token, as multiples of its cost under teacher forcing.
TRAINING_COST = 1.6
PLAIN_COST, CHANNEL_COST = 5, 40  # of a search: one for each hypothesis, and again to rerank it
TEXT_LM_COST, LM_TRAINING_COST = 5, 2.5  # of an n-best list and of an update, in scored sentences
TEXT_LM_SAMPLE_SIZE = 16
SEARCHES_PER_TUNING = 10
JOB_START_SECONDS = 12
NGRAM_SECONDS_PER_TOKEN = 2e-5
BYTES_PER_TOKEN = 4


@dataclass(frozen=True)
class CostModel:
    """Each ``estimate_`` method returns seconds."""

    token_seconds: float  # to score a target token with the whole ensemble
    sentence_tokens: float
    parameter_count: int
    vocabulary_size: int  # of the source, which the reverse model predicts

    @staticmethod
    def measure(ensemble: CheckpointEnsemble, pairs: Sequence[Pair]) -> CostModel:
        """Time ``ensemble`` on ``pairs``, which must not be empty."""
        sources, targets = zip(*pairs)
        durations = []
        for _ in range(2):  # the first call also initializes the kernels
            start_time = time.monotonic()
            sum_token_scores(ensemble.models, sources, targets, [score_translator])
            durations.append(time.monotonic() - start_time)
        token_count = sum(len(target) + 1 for target in targets)
        return CostModel(
            min(durations) / token_count,
            token_count / len(pairs),
            sum(weight.numel() for model in ensemble.models for weight in model.parameters()),
            len(ensemble.source_dictionary),
        )

    def estimate_search(self, sentence_count: float, cost: float = PLAIN_COST) -> float:
        return sentence_count * self.sentence_tokens * cost * self.token_seconds

    def estimate_tuning(self, sentence_count: int, has_channel: bool) -> float:
        cost = SEARCHES_PER_TUNING * PLAIN_COST + CHANNEL_COST * has_channel
        return self.estimate_search(sentence_count, cost)

    def estimate_lm(self, config: LMBuildConfig, memory_count: int) -> float:
        byte_count = sum(map(os.path.getsize, config.mono))
        token_count = round(byte_count / BYTES_PER_TOKEN + memory_count * self.sentence_tokens)
        if config.kind == "neural":
            return self.estimate_training(Hyperparameters.select(token_count), config.flags)
        return token_count * NGRAM_SECONDS_PER_TOKEN

    def estimate_lm_fine_tuning(self, sentence_seconds: float, token_count: int) -> float:
        return sentence_seconds * LM_TRAINING_COST * token_count / self.sentence_tokens

    def estimate_training(self, parameters: Hyperparameters, flags: Sequence[str]) -> float:
        """Estimate the training of a new LSTM, whose cost is scaled by its parameter count."""
        embed_dim = parameters.embed_dim
        output_size = 2 * SAMPLED_TOKENS if "--output-sampling" in flags else self.vocabulary_size
        size_ratio = embed_dim * (3 * output_size + 30 * embed_dim) / self.parameter_count
        token_count = get_update_count(flags, parameters.update_count) * parameters.batch_tokens
        return JOB_START_SECONDS + token_count * size_ratio * TRAINING_COST * self.token_seconds

    def estimate_fine_tuning(
        self,
        mixes: Sequence[Mix],
        synthetic_count: int,
        memory_count: int,
        dev_count: int,
        flags: Sequence[str],
    ) -> float:
        """Estimate the case in which every round is kept."""
        seconds = 0.0
        for mix in mixes:
            pair_count = synthetic_count * mix.synthetic_repeats + memory_count * mix.memory_repeats
            token_count = pair_count * (1 + mix.general_ratio) * self.sentence_tokens
            trained_tokens = get_update_count(flags, mix.count_updates(token_count)) * BATCH_TOKENS
            round_seconds = JOB_START_SECONDS + trained_tokens * TRAINING_COST * self.token_seconds
            round_seconds += self.estimate_search(dev_count)
            seconds += bool(pair_count) * mix.max_rounds * round_seconds
        return seconds


def measure_text_lms(pipeline: DecodingPipeline, pairs: Sequence[Pair]) -> float:
    """Return the seconds in which the text LMs of ``pipeline`` score one target of ``pairs``."""
    if not pipeline.text_lm_names:
        return 0.0
    sources, targets = zip(*pairs[:TEXT_LM_SAMPLE_SIZE])
    start_time = time.monotonic()
    pipeline.compute_features(
        Candidates(pipeline.ensemble, sources, targets), pipeline.text_lm_names
    )
    return (time.monotonic() - start_time) / len(targets)

"""Validates on sample text that a model has the vocabulary that it was trained with.

A stock checkpoint stores no vocabulary, and accepts any dictionary of the right size. With a wrong
one, its loss is far above the recorded validation loss. Out-of-domain text also raises the loss,
but the model then still ranks each reference token above the tokens with adjacent ids.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .stored import get_options

MAX_LOSS_INCREASE = math.log(1.5)  # increase of the loss, in nats per token
MIN_RANKING_ACCURACY = 0.65  # chance level is 0.5
MIN_TRAINED_UPDATES = 1000  # after this many updates, a model should outperform a unigram model
_FIRST_WORD_ID = 4  # fairseq's special tokens have lower ids
_BATCH_SIZE = 10


@dataclass(frozen=True)
class TrainingRecord:
    """The training metadata in a checkpoint."""

    path: str
    data: str | None  # the directory of its dictionaries
    languages: tuple[str | None, str | None]
    loss: float | None  # validation loss in nats per token; label smoothing only raises it
    updates: int

    @staticmethod
    def from_checkpoint(checkpoint: dict[str, Any], path: object) -> TrainingRecord:
        task = get_options(checkpoint, "task")
        data = task.get("data")
        data = data[0] if isinstance(data, list) else data  # a list before fairseq 0.8
        history = checkpoint.get("optimizer_history") or [{}]
        return TrainingRecord(
            path=str(path),
            data=str(data).split(os.pathsep)[0] if data else None,
            languages=(task.get("source_lang"), task.get("target_lang")),
            loss=_get_validation_loss(checkpoint),
            updates=history[-1].get("num_updates") or 0,
        )

    def get_expected_loss(self, sentences: Sequence[Sequence[int]]) -> float | None:
        """Return the recorded loss, or else the unigram entropy of ``sentences``.

        Return None for a nearly untrained model, whose loss does not depend on the dictionary.
        """
        if self.loss is not None or self.updates < MIN_TRAINED_UPDATES:
            return self.loss
        _, counts = torch.tensor([i for ids in sentences for i in ids]).unique(return_counts=True)
        return float(torch.special.entr(counts / counts.sum()).sum())


class ValidationMetrics(NamedTuple):
    """Metrics of a model on sample text. ``loss`` and ``entropy`` are in nats per token."""

    loss: float
    entropy: float  # of the predicted distributions
    ranking_accuracy: float  # how often a token outscores the adjacent ids, of similar frequency

    def has_vocabulary_mismatch(self, expected_loss: float) -> bool:
        is_loss_high = self.loss > expected_loss + MAX_LOSS_INCREASE
        return is_loss_high and self.ranking_accuracy < MIN_RANKING_ACCURACY


@torch.no_grad()
def compute_validation_metrics(
    predict: Callable[[slice], tuple[Tensor, Tensor]], sentence_count: int
) -> ValidationMetrics:
    """``predict`` maps a slice of sentences to (N, V) log-probabilities and (N,) token ids."""
    batches = []
    for start in range(0, sentence_count, _BATCH_SIZE):
        log_probs, tokens = predict(slice(start, start + _BATCH_SIZE))
        token_ids = tokens[:, None] + tokens.new_tensor([0, -1, 1])
        token_ids = token_ids.clamp(0, log_probs.size(1) - 1)
        scores, *adjacent_scores = log_probs.gather(1, token_ids).float().T
        accuracy = sum((scores > adjacent).float() for adjacent in adjacent_scores) / 2
        entropy = torch.special.entr(log_probs.float().exp()).sum(1)
        batches.append((tokens, scores, entropy, accuracy))
    tokens, scores, entropy, accuracy = (torch.cat(column).cpu() for column in zip(*batches))
    # Weight token types equally: the most frequent ones have the same ids in any dictionary.
    weights = (tokens >= _FIRST_WORD_ID) / tokens.bincount()[tokens]
    ranking_accuracy = (accuracy * weights).sum() / weights.sum().clamp(min=1)
    return ValidationMetrics(-float(scores.mean()), float(entropy.mean()), float(ranking_accuracy))


def format_perplexity(loss: float) -> str:
    return f"{math.exp(min(loss, 30)):,.0f}"


def _get_validation_loss(checkpoint: dict[str, Any]) -> float | None:
    value = (checkpoint.get("extra_state") or {}).get("val_loss")
    metric = get_options(checkpoint, "checkpoint").get("best_checkpoint_metric") or "loss"
    if value is None or not 0 < float(value) < math.inf:
        return None
    if metric == "ppl":
        return math.log(value)
    is_per_token = not get_options(checkpoint, "optimization").get("sentence_avg")
    is_bits = metric == "nll_loss" or (metric == "loss" and is_per_token)
    return float(value) * math.log(2) if is_bits else None

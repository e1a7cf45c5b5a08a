"""Detects a dictionary mismatch for a stock translator, whose checkpoint has no vocabulary."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ..checkpoint.dictionaries import verify_training_dictionary
from ..checkpoint.vocabulary_validation import (
    MAX_LOSS_INCREASE,
    TrainingRecord,
    ValidationMetrics,
    compute_validation_metrics,
    format_perplexity,
)
from ..errors import InputError
from .language_tags import PAD, LanguageTags
from .validation_sample import Pair, ValidationSample

MIN_SOURCE_GAIN = 0.2  # the loss that the right source must save, over the loss increase


def validate_vocabulary(model: Any, record: TrainingRecord, task: Any) -> None:
    """Raise ``InputError`` if ``model`` was not trained with the dictionaries of ``task``."""
    sample = ValidationSample.from_task(task)
    if _has_training_dictionaries(record, sample.languages, task):
        return
    max_length = min(model.max_positions()) - 2
    pairs = [pair for pair in sample.pairs if max(map(len, pair)) <= max_length]
    expected_loss = record.get_expected_loss([target for _, target in pairs]) if pairs else None
    if expected_loss is None:
        return
    was_training, tags = model.training, LanguageTags.from_task(task)
    side, loss = _find_mismatched_side(model.eval(), pairs, tags, expected_loss)
    if was_training:
        model.train()
    if side:
        raise InputError(
            f"{record.path} was not trained with the {side} dictionary in {sample.directory}, or "
            f"not on these languages: its perplexity there is {format_perplexity(loss)}, where "
            f"about {format_perplexity(expected_loss)} is expected. Use the data directory that it "
            "was trained on, or binarize again with its dictionaries (fairseq-preprocess "
            "--srcdict, --tgtdict)."
        )


def _has_training_dictionaries(record: TrainingRecord, languages: Sequence[Any], task: Any) -> bool:
    if record.data is None or LanguageTags.from_task(task) != LanguageTags():
        return False  # a multilingual task adds its tags to the file's vocabulary
    dictionaries = task.source_dictionary, task.target_dictionary
    if None in record.languages and dictionaries[0] == dictionaries[1]:
        return False  # only text shows the direction
    verified = [
        verify_training_dictionary(
            record.path, Path(record.data, f"dict.{trained_lang or lang}.txt"), dictionary.symbols
        )
        for trained_lang, lang, dictionary in zip(record.languages, languages, dictionaries)
    ]
    return all(verified)


def _find_mismatched_side(
    model: Any, pairs: list[Pair], tags: LanguageTags, expected_loss: float
) -> tuple[str | None, float]:
    metrics = _compute_metrics(model, pairs, tags)
    if metrics.has_vocabulary_mismatch(expected_loss):
        return "target", metrics.loss
    if (loss_increase := metrics.loss - expected_loss) > MAX_LOSS_INCREASE and len(pairs) > 1:
        # With the wrong source dictionary, any sentence of the same length gives the same loss.
        pairs = sorted(pairs, key=lambda pair: len(pair[0]))
        shuffled = [(pairs[i - 1 if i else 1][0], target) for i, (_, target) in enumerate(pairs)]
        source_gain = _compute_metrics(model, shuffled, tags).loss - metrics.loss
        if source_gain < MIN_SOURCE_GAIN * loss_increase:
            return "source", metrics.loss
    return None, metrics.loss


def _compute_metrics(model: Any, pairs: list[Pair], tags: LanguageTags) -> ValidationMetrics:
    pairs = sorted(pairs, key=lambda pair: -len(pair[0]))  # as fairseq's lstm requires
    device = next(model.parameters()).device

    def predict(batch_slice: slice) -> tuple[Tensor, Tensor]:
        sources, targets = zip(*pairs[batch_slice])
        source, previous, target = tags.build_batch(sources, targets, device)
        output = model(source, (source != PAD).sum(1), previous)
        return model.get_normalized_probs(output, True)[target != PAD], target[target != PAD]

    return compute_validation_metrics(predict, len(pairs))

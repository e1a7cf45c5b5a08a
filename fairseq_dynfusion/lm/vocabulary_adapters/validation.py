"""Validates that an LM matches the language, tokenization and subwords of the target text."""

import copy
import logging
import math
import statistics
from collections.abc import Sequence

import torch
from fairseq.data import Dictionary
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...checkpoint.vocabulary_validation import (
    ValidationMetrics,
    compute_validation_metrics,
    format_perplexity,
)
from ...errors import InputError
from ...nn.precision import log_softmax
from ...text.tokenization_levels import WORDS, detect_subword_type, join_subwords
from ..base import LanguageModel, TextOnlyLMError
from .base import VocabularyAdapter
from .surface_forms import get_surface_form, is_text_token
from .token_matching import TokenMatchingAdapter
from .word_level import WordLevelAdapter

logger = logging.getLogger(__name__)

EncodedSentences = Sequence[Sequence[int]]  # target token ids, without </s>

MIN_COVERAGE = 0.5
MAX_LENGTH_RATIO = 3
MIN_SUBWORD_OVERLAP = 0.75
WARNING_SUBWORD_OVERLAP = 0.95
UNIFORM_LOSS_MARGIN = 0.5  # nats per token below the loss of a uniform distribution
ENTROPY_MARGIN = 1.5  # nats per token above the LM's entropy


@torch.no_grad()
def validate_lm(
    adapter: VocabularyAdapter, target_dict: Dictionary, sentences: EncodedSentences, lm_path: str
) -> float:
    """Raise ``InputError`` if the LM does not match the target text; return its token coverage.

    Without ``sentences``, only the counts of ``target_dict`` are available. They may be
    placeholders or include the source language, so the LM is then rejected only if its predictions
    also fall outside the target vocabulary.
    """
    network, subword_type = adapter.network, detect_subword_type(target_dict.symbols)
    counted_dict = _recount_dictionary(target_dict, sentences) if sentences else target_dict
    coverage = adapter.compute_coverage(counted_dict)
    if isinstance(adapter, WordLevelAdapter):
        _check_word_segmentation(network, counted_dict, subword_type, lm_path)
    has_subwords = isinstance(adapter, TokenMatchingAdapter) and subword_type != WORDS
    if coverage < MIN_COVERAGE and (
        sentences or _compute_target_mass(network, target_dict) < MIN_COVERAGE
    ):
        error = _build_low_coverage_error(lm_path, coverage)
        raise TextOnlyLMError(*error.args) if has_subwords else error
    if has_subwords and network.spec["kind"] != "hf":
        target_mass = _compute_target_mass(network, target_dict)
        _check_subword_overlap(coverage if sentences else 1.0, target_mass, lm_path)
    if sentences and adapter.predicts_target:
        join_type = subword_type if isinstance(adapter, WordLevelAdapter) else WORDS
        lm_ids = []
        for sentence in sentences:
            line = "".join(get_surface_form(target_dict[i], join_type) for i in sentence)
            lm_ids.append([network.index.get(token, network.unk) for token in line.split()])
        validate_predictions(network, lm_ids, lm_path)
    return coverage


def validate_alphabet(
    tokens: Sequence[str], frequencies: Sequence[float], vocabulary: Sequence[str], lm_path: str
) -> None:
    """Reject an LM whose ``tokens`` mostly have letters that the target ``vocabulary`` lacks."""

    def get_letters(subwords: Sequence[str], subword_type: str) -> set[str]:
        words = join_subwords(list(filter(is_text_token, subwords)), subword_type)
        return set(filter(str.isalpha, "".join(words).lower()))

    alphabet = get_letters(vocabulary, detect_subword_type(vocabulary))
    lm_type, rows = detect_subword_type(tokens), zip(tokens, frequencies)
    coverage = sum(x for token, x in rows if get_letters([token], lm_type) <= alphabet)
    if coverage < MIN_COVERAGE:
        raise _build_low_coverage_error(lm_path, coverage)


def _recount_dictionary(target_dict: Dictionary, sentences: EncodedSentences) -> Dictionary:
    counted_dict = copy.copy(target_dict)
    tokens = torch.tensor([token_id for sentence in sentences for token_id in sentence])
    counted_dict.count = tokens.bincount(minlength=len(target_dict)).tolist()
    return counted_dict


@torch.no_grad()
def validate_predictions(network: LanguageModel, sentences: list[list[int]], lm_path: str) -> None:
    """Raise ``InputError`` if the loss on ``sentences`` (LM token ids) is implausibly high."""
    sentences = [sentence[: network.max_positions - 1] for sentence in sentences]
    tokens = [token_id for sentence in sentences for token_id in sentence]
    unknown_rate = tokens.count(network.unk) / max(len(tokens), 1)
    if unknown_rate > 1 - MIN_COVERAGE:
        raise _build_low_coverage_error(lm_path, 1 - unknown_rate)
    metrics, record = _evaluate_lm(network, sentences), network.unverified_record
    expected_loss = record and record.get_expected_loss(sentences)
    if expected_loss and metrics.has_vocabulary_mismatch(expected_loss):
        raise InputError(
            f"The language model {lm_path} does not match its dictionary: its perplexity on the "
            f"target text is {format_perplexity(metrics.loss)} (expected about "
            f"{format_perplexity(expected_loss)}), and it does not distinguish adjacent token ids. "
            "Pass the dict.txt used in its training as --fusion-lm-dict (in decoding, "
            "shallow_lm_dict), and check its language."
        )
    uniform_loss = math.log(len(network.symbols))
    loss = metrics.loss + unknown_rate * uniform_loss  # <unk> does not identify the word
    if loss > max(uniform_loss - UNIFORM_LOSS_MARGIN, metrics.entropy + ENTROPY_MARGIN):
        raise InputError(
            f"The language model {lm_path} predicts the translator's target text no better than "
            f"chance: its perplexity is {format_perplexity(loss)}, with {len(network.symbols):,} "
            "tokens. Train it on the target language, tokenized and cased in the same way."
        )


def _evaluate_lm(network: LanguageModel, sentences: list[list[int]]) -> ValidationMetrics:
    def predict(batch_slice: slice) -> tuple[Tensor, Tensor]:
        rows = [torch.tensor([network.eos, *ids, network.eos]) for ids in sentences[batch_slice]]
        tokens = pad_sequence(rows, batch_first=True, padding_value=-1)
        is_token = tokens[:, 1:] >= 0
        features = network(tokens[:, :-1].masked_fill(~is_token, network.eos))[is_token]
        return log_softmax(network.logits(features)), tokens[:, 1:][is_token]

    return compute_validation_metrics(predict, len(sentences))


def _compute_target_mass(network: LanguageModel, target_dict: Dictionary) -> float:
    """Return the fraction of the LM's probability mass on tokens of ``target_dict``."""
    adapter = TokenMatchingAdapter(network, target_dict)
    contexts = torch.tensor([[target_dict.eos(), i] for i in range(min(len(target_dict), 64))])
    probs = log_softmax(network.logits(adapter(contexts)[0].flatten(0, 1))).exp()
    return float(probs[:, adapter.target_to_lm_ids.unique()].sum(1).mean())


def _build_low_coverage_error(lm_path: str, coverage: float) -> InputError:
    return InputError(
        f"The dictionaries barely overlap: the language model {lm_path} covers "
        f"{coverage:.0%} of the target text. Train it on the target language, tokenized and "
        "cased in the same way, and check --fusion-lm-dict."
    )


def _check_word_segmentation(
    network: LanguageModel, target_dict: Dictionary, subword_type: str, lm_path: str
) -> None:
    """Reject subwords of unsegmented text, such as Japanese, which join into whole sentences."""
    surface_forms = [get_surface_form(token, subword_type) for token in target_dict.symbols]
    form_counts = [x for x in zip(surface_forms, target_dict.count) if is_text_token(x[0].strip())]
    word_count = sum(count * form.count(" ") for form, count in form_counts)
    character_count = sum(count * len(form.strip()) for form, count in form_counts)
    target_length = character_count / max(word_count, 1)
    lm_length = statistics.fmean(map(len, network.symbols))
    if target_length > MAX_LENGTH_RATIO * lm_length:
        raise TextOnlyLMError(
            f"The target text has a different word segmentation than the language model {lm_path}: "
            f"the mean word length is {target_length:.0f} characters, and the LM's is "
            f"{lm_length:.0f}. Tokenize the text before subword segmentation (dynfusion "
            "prepare does), or train the LM on the translator's subwords."
        )


def _check_subword_overlap(coverage: float, target_mass: float, lm_path: str) -> None:
    """Check coverage in both directions, because any two subword models share short subwords."""
    overlap = (
        f"it covers {coverage:.0%} of the target text, and assigns {target_mass:.0%} of its "
        "probability to subwords in the target vocabulary"
    )
    if min(coverage, target_mass) < MIN_SUBWORD_OVERLAP:
        raise TextOnlyLMError(
            f"The language model {lm_path} was trained with other subwords than the translator: "
            f"{overlap}. Train it on text segmented with the translator's subword model, or on "
            "whole words."
        )
    if min(coverage, target_mass) < WARNING_SUBWORD_OVERLAP:
        logger.warning("%s appears to use a different subword model: %s", lm_path, overlap)

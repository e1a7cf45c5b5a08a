"""Convert hypotheses to the text format of their references, where that is unambiguous."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from ..errors import InputError
from ..text.binarized import read_vocabulary
from ..text.data_directory import DataDirectory
from ..text.language import detect_unspaced_language
from ..text.markers import has_markers, restore_spacing
from ..text.mecab import MecabTokenizer
from ..text.pipeline import MAX_LINE_TOKENS, Pipeline
from ..text.postprocessing import detect_tokenization_level, detokenize_line
from ..text.tokenization_levels import (
    WORDS,
    describe_format_mismatch,
    detect_text_subword_type,
    is_segmented,
    join_subwords_in_lines,
    sample_lines,
)
from .bleu import BLEU
from .metrics import get_bleu_tokenizer

logger = logging.getLogger(__name__)

MIN_ROUND_TRIP_BLEU = 99.5  # of a perfect hypothesis after rule-based detokenization


def match_reference_format(
    lines: Sequence[str],
    reference: Sequence[str],
    name: object,
    data_directory: DataDirectory | None = None,
    lowercase: bool = False,
) -> list[str]:
    """Detokenize `lines` with the pipeline of `data_directory`, or else by their own markers.

    `compare` rejects any remaining mismatch with `reference`. `name` is used in messages.
    """
    if data_directory is None or not data_directory.reads_raw_text:
        return _remove_segmentation(join_subwords_and_markers(lines, name), reference, name)
    lang = data_directory.languages[1]
    pipeline = data_directory.get_pipeline(lang)
    vocabulary = set(read_vocabulary(data_directory.get_dictionary_path(lang)))
    level = detect_tokenization_level(lines, pipeline, vocabulary)
    if level == "raw" or (
        level == "words" and not describe_format_mismatch(lines, reference, lowercase)
    ):
        return list(lines)
    if level.startswith("words") and pipeline.marked:
        _validate_round_trip(reference, pipeline, name)
    logger.info("%s is detokenized from %s", name, level)
    return [detokenize_line(line, level, pipeline) for line in lines]


def join_subwords_and_markers(lines: Sequence[str], name: object) -> list[str]:
    """Join the subwords in `lines` and apply their spacing markers. Both are unambiguous."""
    if (subword_type := detect_text_subword_type(lines)) != WORDS:
        logger.info("%s has its %s joined", name, subword_type)
        lines = join_subwords_in_lines(lines, subword_type)
    if any(map(has_markers, lines)):
        logger.info("%s is detokenized according to its spacing markers", name)
        return [restore_spacing(line.split()) for line in lines]
    return list(lines)


def _remove_segmentation(lines: list[str], reference: Sequence[str], name: object) -> list[str]:
    """Remove spaces between Japanese or Chinese words if `reference` is unsegmented."""
    is_cjk = detect_unspaced_language(sample_lines(reference)) in ("ja", "zh")
    if is_cjk and is_segmented(reference) is False and is_segmented(lines):
        logger.info("%s is desegmented to match the unsegmented reference", name)
        return [MecabTokenizer().join(line.split()) for line in lines]
    return lines


def _validate_round_trip(reference: Sequence[str], pipeline: Pipeline, name: object) -> None:
    lines = [line for line in sample_lines(reference, 500) if len(line) < MAX_LINE_TOKENS / 4]
    round_trip = [
        pipeline.detokenize(pipeline.get_scored_words(pipeline.encode(line))) for line in lines
    ]
    tokenizer = get_bleu_tokenizer(pipeline.lang)
    bleu = BLEU(pipeline.settings.lowercase, force=True, tokenize=tokenizer, effective_order=True)
    if lines and (score := bleu.corpus_score(round_trip, [lines]).score) < MIN_ROUND_TRIP_BLEU:
        raise InputError(
            f"{name} is tokenized but lacks the spacing markers of the data directory; without "
            f"them a perfect translation would score {score:.1f} BLEU. Pass the output of "
            "dynfusion translate, or of fairseq-generate without --remove-bpe."
        )

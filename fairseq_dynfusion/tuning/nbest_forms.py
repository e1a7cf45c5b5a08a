"""Converts the candidates of an n-best list, at any tokenization level, to a model's tokens."""

from __future__ import annotations

from typing import NamedTuple

from ..text.escaping import UNKNOWN_TOKEN, escape
from ..text.pipeline import HuggingFacePipeline, Pipeline
from ..text.postprocessing import (
    detokenize_line,
    join_external_subwords,
    split_unescaped_words,
)

# Placeholders for <unk>, which a tokenizer or a subword model would split.
_UNKNOWN_WORD, _UNKNOWN_CHARACTER = "xunkx", "\ue000"


class ParsedCandidate(NamedTuple):
    tokens: list[str]
    text: str  # detokenized


def parse_candidate(text: str, form: str, pipeline: Pipeline) -> ParsedCandidate:
    """``form`` is the tokenization level of the whole list, as given or detected."""
    text, form = join_external_subwords(text, form)
    detokenized = detokenize_line(text, form, pipeline)
    if form == "pieces":
        return ParsedCandidate(text.split(), detokenized)
    if isinstance(pipeline, HuggingFacePipeline):
        return ParsedCandidate(pipeline.encode(detokenized), detokenized)
    if form == "words" and not (
        pipeline.marked or pipeline.pretokenizes_subwords
    ):  # keep the list's words
        line = " ".join(split_unescaped_words(text.replace(UNKNOWN_TOKEN, _UNKNOWN_WORD), pipeline))
        words = pipeline.truecase_words(
            escape(line.lower() if pipeline.settings.lowercase else line)
        )
    else:
        words = pipeline.words(detokenized.replace(UNKNOWN_TOKEN, _UNKNOWN_WORD))
    line = " ".join(words).replace(_UNKNOWN_WORD, _UNKNOWN_CHARACTER)
    tokens = pipeline.subwords.split_line(line)
    return ParsedCandidate(
        [token.replace(_UNKNOWN_CHARACTER, UNKNOWN_TOKEN) for token in tokens], detokenized
    )

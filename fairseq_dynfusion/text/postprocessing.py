"""Detokenize system output of any tokenization level with the pipeline of a data directory."""

from collections.abc import Container, Sequence

from ..errors import InputError
from .escaping import unescape
from .markers import has_markers, restore_spacing
from .pipeline import HuggingFacePipeline, Pipeline
from .tokenization_levels import (
    WORDS,
    detect_text_subword_type,
    is_segmented,
    is_tokenized,
    join_subwords_in_lines,
    sample_lines,
    unescape_moses,
)

TOKENIZATION_LEVELS = "raw", "words", "pieces"  # detokenized, tokenized, the directory's subwords
MARKED_WORDS = "marked words"  # with the joiners of lossless tokenization or OpenNMT

_SUBWORD_TYPE_SEPARATOR = " in "  # for external subwords: "words in BPE pieces (@@)"
_SAMPLE_LINE_COUNT = 200  # lines that are detokenized to test whether they change


def detect_tokenization_level(
    texts: Sequence[str], pipeline: Pipeline, vocabulary: Container[str]
) -> str:
    """Return the tokenization level of ``texts``, followed by the type of any external subwords.

    The level is "pieces" if ``texts`` has subwords that are all in ``vocabulary``, "words" if
    detokenization changes it, ``MARKED_WORDS`` if it has joiners, and otherwise "raw".
    """
    rows = [text.split() for text in texts]
    is_in_vocabulary = all(token in vocabulary for row in rows for token in row)
    if is_in_vocabulary and any(pipeline.join(row) != row for row in rows):
        return "pieces"
    subword_type = detect_text_subword_type(texts)
    level = _detect_word_level(join_subwords_in_lines(texts, subword_type), pipeline, vocabulary)
    return level if subword_type == WORDS else level + _SUBWORD_TYPE_SEPARATOR + subword_type


def join_external_subwords(text: str, level: str) -> tuple[str, str]:
    """Join any external subwords in ``text``, and return it with its new tokenization level."""
    level, _, subword_type = level.partition(_SUBWORD_TYPE_SEPARATOR)
    return (join_subwords_in_lines([text], subword_type)[0] if subword_type else text), level


def detokenize_line(text: str, level: str, pipeline: Pipeline) -> str:
    """Detokenize ``text`` from tokenization ``level`` to the format of ``dynfusion translate``."""
    text, level = join_external_subwords(text, level)
    if level == "pieces":
        return pipeline.decode(text.split())
    if level == MARKED_WORDS:
        words = pipeline.truecaser.undo(text.split())
        return restore_spacing(words, lambda word: unescape(word, marks=True))
    return pipeline.detokenize(split_unescaped_words(text, pipeline)) if level == "words" else text


def split_unescaped_words(text: str, pipeline: Pipeline) -> list[str]:
    """Split tokenized ``text`` into words, reverting Moses escapes and numeric entities."""
    if isinstance(pipeline, HuggingFacePipeline):
        raise InputError(
            "the text is tokenized, but the subword model of this data directory expects "
            "detokenized text; detokenize it."
        )
    if not pipeline.settings.pretokenized:  # pretokenized training text retains its Moses escapes
        text = unescape_moses(text)
    return unescape(text).split()


def _detect_word_level(texts: Sequence[str], pipeline: Pipeline, vocabulary: Container[str]) -> str:
    if not pipeline.settings.pretokenized and any(map(has_markers, texts)):
        return MARKED_WORDS
    lines = sample_lines(texts, _SAMPLE_LINE_COUNT)
    if isinstance(pipeline, HuggingFacePipeline):
        is_split = is_tokenized(lines) or is_segmented(lines)
        return "words" if is_split and not pipeline.settings.pretokenized else "raw"
    detokenized = [detokenize_line(line, "words", pipeline) for line in lines]
    respaced_count = sum(a.count(" ") != b.count(" ") for a, b in zip(lines, detokenized))
    recased_count = sum(a[:1] != b[:1] for a, b in zip(lines, detokenized))
    if respaced_count <= len(lines) / 2 and recased_count <= len(lines) / 3:
        return "raw"

    def compute_encoding_cost(texts: Sequence[str]) -> int:
        words = (word for text in texts for word in pipeline.words(text))
        subwords = pipeline.subwords.split_line(" ".join(words))
        return len(subwords) + sum(subword not in vocabulary for subword in subwords)

    # Lossless tokenization preserves the spacing of an already tokenized corpus. Its subword
    # model then encodes tokenized text more cheaply, and that text counts as "raw".
    is_raw = pipeline.marked and compute_encoding_cost(lines) < compute_encoding_cost(detokenized)
    return "raw" if is_raw else "words"

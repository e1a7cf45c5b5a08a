"""Splits a line into sentences, and joins translated sentences."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable

import sentencex

from ..text.markers import CJK_CHARACTER

type Span = tuple[int, int]  # character offsets: start, and end (exclusive)

MAX_QUOTATION_CHARS = 200  # a longer quotation or parenthesis is split into its sentences

# Languages that write an ordinal number with a period: "das 19. Jahrhundert".
_ORDINAL_PERIOD_LANGUAGES = {"bs", "cs", "da", "de", "et", "fi", "hr", "hu", "is", "lv", "nb"}
_ORDINAL_PERIOD_LANGUAGES |= {"nn", "no", "pl", "sk", "sl", "sr", "tr"}
_ORDINAL = re.compile(r"(?<![\d.,:])\d{1,3}\.$")
_QUOTATIVE = re.compile("[」』）](?:[とっをがはの、]|など)")  # 「行く。」と言った。
# sentencex finds no boundary before a digit or a Latin letter, as in "開業。1952年".
_CJK_SENTENCE_START = re.compile(r"(?<=[。！？])[\dA-Za-z]")
_OPENING_QUOTE = re.compile(r"""[(\[「『（]|(?<!\S)["'“„‘«»](?=\w)""")
_CLOSING_QUOTE = re.compile(r"""[)\]」』）"'“”’«»]""")


def find_sentences(text: str, lang: str, pretokenized: bool = False) -> list[Span]:
    """Return the sentences of ``text``, without outer white space. ``lang`` is an ISO 639 code.

    A ``pretokenized`` text is split only after a token that consists of punctuation.
    """
    offsets = [0]
    for start, end in itertools.pairwise([*_find_boundaries(text, lang), len(text)]):
        left, right = text[offsets[-1] : start], text[start:end]
        if _is_boundary(left, right, lang, pretokenized):
            offsets.append(start)
    spans = []
    for start, end in itertools.pairwise([*offsets, len(text)]):
        if sentence := text[start:end].strip():
            start = text.index(sentence, start)
            spans.append((start, start + len(sentence)))
    return spans


def get_separator(left: str, pretokenized: bool = False) -> str:
    """Return what follows the sentence ``left``: nothing after CJK punctuation, else a space."""
    is_cjk_punctuation = CJK_CHARACTER.match(left[-1:]) and not left[-1].isalnum()
    return "" if not left or (is_cjk_punctuation and not pretokenized) else " "


def join_sentences(sentences: Iterable[str], pretokenized: bool = False) -> str:
    text = ""
    for sentence in filter(None, sentences):
        text += get_separator(text, pretokenized) + sentence
    return text


def _find_boundaries(text: str, lang: str, split_quotations: bool = True) -> list[int]:
    """Return the offset of each sentence but the first. sentencex keeps quotations whole."""
    offsets = []
    for segment in sentencex.get_sentence_boundaries(lang, _CJK_SENTENCE_START.sub("字", text)):
        start, end = segment["start_index"], segment["end_index"]
        offsets.append(start)
        if split_quotations and end - start > MAX_QUOTATION_CHARS:
            unquoted = _CLOSING_QUOTE.sub(" ", _OPENING_QUOTE.sub("A", text[start:end]))
            offsets += [start + offset for offset in _find_boundaries(unquoted, lang, False)]
    return offsets[1:]


def _is_boundary(left: str, right: str, lang: str, pretokenized: bool) -> bool:
    """Reject the boundaries of sentencex that would cut a list number or a phrase off."""
    if not (any(map(str.isalpha, left)) and any(map(str.isalpha, right))):
        return False
    if pretokenized:
        is_between_tokens = left[-1].isspace() or right[0].isspace()
        return is_between_tokens and not any(map(str.isalnum, left.split()[-1]))
    left, right = left.rstrip(), right.lstrip()
    if lang in ("ja", "zh"):  # their rules know no Latin abbreviations, such as "No. 5"
        is_abbreviation = left[-1] == "." and not CJK_CHARACTER.match(left[-2:])
        return not (is_abbreviation or _QUOTATIVE.match(left[-1] + right[:2]))
    if right[0] == "(" and right[1:2].islower():
        return False
    return not (lang in _ORDINAL_PERIOD_LANGUAGES and _ORDINAL.search(left[-5:]))

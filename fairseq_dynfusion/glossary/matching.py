"""Finds a glossary's terms in a sentence, in time that is independent of the glossary's size."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import regex

from ..text.language import UNSPACED_LETTER, get_language_code
from .inflection import list_base_forms

type Entry = tuple[str, str]  # a term and its translation

# A segment is a word, a run of katakana, or one other character with its combining marks.
# Korean particles are written without a space, so each Hangul syllable is a segment too.
_SEGMENT = regex.compile(
    r"[\p{Katakana}ーｰﾞﾟ\u3099\u309a]+"
    rf"|[[\p{{L}}\p{{M}}\p{{N}}]--{UNSPACED_LETTER}--[\p{{Han}}\p{{Hangul}}\p{{Katakana}}]]+"
    r"|[^\s\p{Cf}]\p{M}*",
    regex.VERSION1,
)


class TermMatch(NamedTuple):
    start: int  # character offsets in the sentence
    end: int
    translations: tuple[str, ...]  # any one of them is correct


class TermCounts(NamedTuple):
    used: int
    total: int


class Glossary:
    """An index of ``entries``, from the first of ``languages`` into the second.

    A term matches whole segments, in any character width, and with an inflected last word. Its
    lowercase letters match either case, and its capitals only capitals.
    """

    def __init__(self, entries: Iterable[Entry], languages: Sequence[str]) -> None:
        self.source_language, self.target_language = map(get_language_code, languages)
        self._entries: dict[str, list[Entry]] = {}  # by lowercase key
        self._max_lengths: dict[str, int] = {}  # in segments, by a term's first segment
        for term, translation in entries:
            key = _build_key(_SEGMENT.findall(term))
            lowercase_key = key.lower()
            self._entries.setdefault(lowercase_key, []).append((key, translation))
            first, *rest = lowercase_key.split(" ")
            self._max_lengths[first] = max(self._max_lengths.get(first, 1), 1 + len(rest))

    def find_terms(self, sentence: str) -> list[TermMatch]:
        """Return the matches from left to right. Of those that overlap, the longest wins."""
        segments = list(_SEGMENT.finditer(sentence))
        keys = [_build_key([segment[0]]) for segment in segments]
        matches = []
        for first, key in enumerate(keys):
            max_length = self._max_lengths.get(key.lower(), 1)
            for last in range(first, min(first + max_length, len(keys))):
                if translations := self._get_translations(" ".join(keys[first : last + 1])):
                    start, end = segments[first].start(), segments[last].end()
                    matches.append(TermMatch(start, end, translations))
        selected: list[TermMatch] = []
        for match in sorted(matches, key=lambda match: match.start - match.end):
            if all(match.end <= other.start or other.end <= match.start for other in selected):
                selected.append(match)
        return sorted(selected)

    def locate_translations(
        self, terms: Sequence[TermMatch], translation: str, lowercase: bool = False
    ) -> list[TermMatch]:
        """Return the occurrences in ``translation`` of the translations of ``terms``."""
        texts = (text for term in terms for text in term.translations)
        entries = ((text.lower() if lowercase else text, text) for text in texts)
        return Glossary(entries, [self.target_language] * 2).find_terms(translation)

    def count_terms(self, source: str, translation: str, lowercase: bool = False) -> TermCounts:
        """Count the terms of ``source``, and those that ``translation`` renders as prescribed."""
        if not (terms := self.find_terms(source)):
            return TermCounts(0, 0)
        expected = Counter(term.translations for term in terms)
        matches = self.locate_translations(terms, translation, lowercase)
        actual = [set(match.translations) for match in matches]
        used_count = sum(
            min(count, sum(not found.isdisjoint(texts) for found in actual))
            for texts, count in expected.items()
        )
        return TermCounts(used_count, expected.total())

    def _get_translations(self, key: str) -> tuple[str, ...]:
        """An exact entry takes precedence over one in another case, and that over a base form."""
        lowercase_key = key.lower()
        for form in (lowercase_key, *list_base_forms(lowercase_key, self.source_language)):
            if entries := self._entries.get(form):
                exact = [text for term, text in entries if key.startswith(term)]
                compatible = [text for term, text in entries if _has_capitals_of(key, term)]
                if compatible:
                    return tuple(dict.fromkeys(exact or compatible))
        return ()


def _build_key(segments: list[str]) -> str:
    key = unicodedata.normalize("NFKC", " ".join(segments))
    return key.replace("’", "'").replace("‐", "-")


def _has_capitals_of(text: str, term: str) -> bool:
    return not any(expected.isupper() and actual.islower() for actual, expected in zip(text, term))

"""Truecasing: convert the first word of a line to its most frequent non-initial case."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from .markers import LOWERCASE_MARKER


class Truecaser:
    """Changes only the first letter of the first word, preserving ``US`` and ``iPhone``.

    With ``marked``, a line that ``undo`` would wrongly capitalize is prefixed with a case marker.
    """

    def __init__(self, lowercase_words: Iterable[str] = (), marked: bool = False) -> None:
        self._marked = marked
        self.lowercase_words = sorted(lowercase_words)
        self._capitalized = {word: _capitalize(word) for word in self.lowercase_words}
        self._lowercased = {capitalized: word for word, capitalized in self._capitalized.items()}

    @classmethod
    def learn(
        cls, counts: Counter[str], first_word_counts: Counter[str], marked: bool
    ) -> Truecaser:
        """Train on all word ``counts`` and on the line-initial ``first_word_counts``."""
        capitalized_count = sum(n for word, n in first_word_counts.items() if word[0].isupper())
        lowercase_count = sum(n for word, n in first_word_counts.items() if word[0].islower())
        if capitalized_count <= lowercase_count:
            return cls()  # the corpus does not capitalize its lines
        non_initial_counts = counts - first_word_counts
        lowercase_words = (
            word
            for word, count in non_initial_counts.items()
            if word.islower() and count > non_initial_counts[_capitalize(word)]
        )
        return cls(lowercase_words, marked)

    def apply(self, words: Sequence[str]) -> list[str]:
        if self._marked and self._capitalized and self._needs_marker(find_first_word(words)):
            return [LOWERCASE_MARKER, *words]
        return _replace_first_word(words, self._lowercased)

    def undo(self, words: Sequence[str]) -> list[str]:
        if self._marked and words and words[0] == LOWERCASE_MARKER:
            return list(words[1:])
        return _replace_first_word(words, self._capitalized)

    def truecase_counts(
        self, counts: Counter[str], first_word_counts: Counter[str]
    ) -> Counter[str]:
        """Return the word counts of the corpus after truecasing."""
        counts = counts - first_word_counts
        for word, count in first_word_counts.items():
            counts[self._lowercased.get(word, word)] += count
            if self._marked and self._needs_marker(word):
                counts[LOWERCASE_MARKER] += count
        return counts

    def _needs_marker(self, word: str) -> bool:
        return self._capitalized.get(word, word) != word


def find_first_word(words: Iterable[str]) -> str:
    """Return the first word after any opening quotes and brackets, or an empty string."""
    return next((word for word in words if any(map(str.isalnum, word))), "")


def _replace_first_word(words: Sequence[str], replacements: dict[str, str]) -> list[str]:
    result = list(words)
    if replacements and (word := find_first_word(words)) in replacements:
        result[result.index(word)] = replacements[word]
    return result


def _capitalize(word: str) -> str:
    capital = word[0].upper()
    return capital + word[1:] if capital.lower() == word[0] else word  # not ß, which becomes SS

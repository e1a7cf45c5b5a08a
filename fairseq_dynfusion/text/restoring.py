"""Restores the spacing and case of text from a corpus that came tokenized or lowercased."""

import functools
import re
from collections.abc import Callable, Sequence

from .data_directory import DataDirectory
from .markers import CJK_CHARACTER
from .moses_detokenizer import detokenize
from .tokenization_levels import unescape_moses

MAX_CAPITALIZED_RATIO = 0.01  # of a lowercased vocabulary, whose placeholders may have capitals

_WORD = re.compile(r"(?<![\w'’])[^\W\d_]+")
_FIRST_LETTER = re.compile(r"(?:^\W*|(?<=[.?!] )[\"“(]?)[^\W\d_]+")
_SPLIT_NEGATION = re.compile(r" (?=n't\b)")  # the Penn Treebank's do n't
_SPACE_IN_CJK = re.compile(f"(?<={CJK_CHARACTER.pattern}) | (?={CJK_CHARACTER.pattern})")


def is_lowercased(vocabulary: Sequence[str]) -> bool:
    """Return whether the tokens that have case are lowercase, apart from a few."""
    capitalized_count = sum(token != token.lower() for token in vocabulary)
    cased_count = sum(token.lower() != token.upper() for token in vocabulary)
    return capitalized_count <= MAX_CAPITALIZED_RATIO * cased_count


class TextRestorer:
    """Converts target text of ``data`` to the form on which a pretrained LM was trained.

    If ``vocabulary`` is lowercased, the LM's ``tokenize`` serves as the truecaser: a subword model
    gives the most frequent form of a word the fewest tokens, and the lowest IDs.
    """

    def __init__(
        self,
        data: DataDirectory,
        vocabulary: Sequence[str],
        tokenize: Callable[[str], Sequence[int]],
    ) -> None:
        settings, tools = data.settings, data.tools
        self._lang, self._tokenize = settings.get_language_code(settings.target_lang), tokenize
        self._is_tokenized = settings.pretokenized or tools is not None
        self._is_lowercased = settings.lowercase or is_lowercased(vocabulary)
        self._select_case = functools.lru_cache(1 << 16)(self._select_frequent_case)

    def restore_text(self, text: str) -> str:
        if self._is_tokenized:
            words = unescape_moses(text.replace(" @-@ ", "-")).split()
            text = _SPLIT_NEGATION.sub("", _SPACE_IN_CJK.sub("", detokenize(words, self._lang)))
        if self._is_lowercased:
            text = _WORD.sub(lambda match: self._select_case(match[0]), text)
        if self._is_tokenized or self._is_lowercased:
            count = 0 if self._is_lowercased else 1  # a truecaser changes the first word alone
            text = _FIRST_LETTER.sub(
                lambda x: x[0].title() if x[0].islower() else x[0], text, count
            )
        return text

    def _select_frequent_case(self, word: str) -> str:
        def compute_cost(form: str) -> tuple[int, int]:
            ids = self._tokenize(f" {form}")
            return len(ids), ids[0] if len(ids) == 1 else 0

        if not word.islower():
            return word
        return min((word, word.capitalize(), word.upper()), key=compute_cost)

"""Japanese word segmentation with MeCab and IPAdic, and rule-based detokenization."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from ..errors import InputError

_LOWERCASE = "a-zß-öø-ÿāēīōū"
_LETTER = "A-Za-zÀ-ÖØ-öø-ɏḀ-ỿ"
_WIDE_LETTER = "Ａ-Ｚａ-ｚА-я"  # some of these are single-character IPAdic entries

# MeCab does not split a run of letters or digits, so two adjacent runs had a space between them.
# The other rules follow the most common orthography.
_PRESERVED_SPACE = re.compile(
    rf"""
      (?<=[{_LETTER}])\ (?=[{_LETTER}])                         # New York
    | (?<=[0-9])\ (?=[0-9])
    | (?<=[{_WIDE_LETTER}]{{2}})\ (?=[{_WIDE_LETTER}]{{2}})                   # Ｎｅｗ Ｙｏｒｋ
    | (?<=[{_LETTER}]{{2}}[{_LOWERCASE}])\ (?=[0-9])                # iPhone 15, but CO2
    | (?<=[0-9])\ (?=[A-Z][{_LOWERCASE}]{{2}})                      # 15 Pro, but 10km
    | (?<=[{_LETTER}]\ [,;:])\ (?=[{_LETTER}])                  # Kyoto, Japan
    | (?<=[{_LOWERCASE}]\ [.!?])\ (?=[A-Z])                         # Mr. Smith, but example.com
    """,
    re.VERBOSE,
)
# In a longer run, MeCab emits the last 25 characters as one token and the others one by one.
_LONG_RUN = re.compile(rf"(?<!\S)(?:(?:[{_LETTER}] )+[{_LETTER}]{{25}}|(?:[0-9] )+[0-9]{{25}})")


class MecabTokenizer:
    """Japanese tokenizer. Only ``split`` requires MeCab."""

    def split(self, text: str) -> list[str]:
        return self._tagger.parse(text).split()

    def join(self, words: Sequence[str]) -> str:
        text = _LONG_RUN.sub(lambda run: run[0].replace(" ", ""), " ".join(words))
        return " ".join(part.replace(" ", "") for part in _PRESERVED_SPACE.split(text))

    @functools.cached_property
    def _tagger(self) -> Any:
        try:
            import ipadic
            import MeCab
        except ImportError:
            raise InputError(
                "Japanese word segmentation requires MeCab; pip install mecab-python3 ipadic."
            ) from None
        # Select IPAdic explicitly: MeCab defaults to UniDic if that is installed.
        return MeCab.Tagger(f"{ipadic.MECAB_ARGS} -Owakati")

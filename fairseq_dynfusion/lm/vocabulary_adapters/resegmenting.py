"""Segments text into the tokens of an LM whose vocabulary is known, but not its subword model."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from fairseq.data import Dictionary

from ...text.markers import CJK_CHARACTER
from ...text.tokenization_levels import (
    BPE,
    BYTE_LEVEL,
    SENTENCEPIECE,
    WORDPIECE,
    WORDS,
    detect_subword_type,
    encode_byte_level,
)
from .surface_forms import is_text_token

MIN_FREQUENCY = 1e-7
UNKNOWN_CHARACTER_COST = math.log(100)  # <unk> does not say which characters it stands for


class Segmentation(NamedTuple):
    cost: float  # the negative log-probability under the unigram model
    ids: tuple[int, ...]
    unknown_length: int  # the count of characters that became <unk>

    def concatenate(self, other: "Segmentation") -> "Segmentation":
        unknown_length = self.unknown_length + other.unknown_length
        return Segmentation(self.cost + other.cost, self.ids + other.ids, unknown_length)


_EMPTY = Segmentation(0.0, (), 0)


class UnigramSegmenter:
    """Finds the most probable segmentation, given each token's entry in ``frequencies``."""

    def __init__(self, dictionary: Dictionary, frequencies: Sequence[float]) -> None:
        self._subword_type, self._unk = detect_subword_type(dictionary.symbols), dictionary.unk()
        self._tokens = {
            token: Segmentation(-math.log(frequency + MIN_FREQUENCY), (token_id,), 0)
            for token_id, (token, frequency) in enumerate(zip(dictionary.symbols, frequencies))
            if is_text_token(token)
        }
        self._max_token_length = max(map(len, self._tokens), default=1)
        self._segment_cached = functools.lru_cache(1 << 16)(self._segment_word)

    def segment_words(self, words: Sequence[str]) -> Segmentation:
        if self._subword_type == SENTENCEPIECE:
            words = [f"▁{word}" for word in words]
        elif self._subword_type == BYTE_LEVEL:
            words = [encode_byte_level(" " * bool(i) + word) for i, word in enumerate(words)]
        return functools.reduce(Segmentation.concatenate, map(self._segment_cached, words), _EMPTY)

    def _segment_word(self, word: str) -> Segmentation:
        """Run the Viterbi algorithm. A vocabulary of words splits only Chinese and Japanese."""
        if self._subword_type == WORDS and not CJK_CHARACTER.search(word):
            return self._tokens.get(word) or self._build_unknown(len(word))
        best = [_EMPTY]
        for end in range(1, len(word) + 1):
            candidates = [best[-1].concatenate(self._build_unknown(1))]
            suffix = "@@" * (self._subword_type == BPE and end < len(word))
            for start in range(max(end - self._max_token_length, 0), end):
                prefix = "##" * (self._subword_type == WORDPIECE and start > 0)
                if token := self._tokens.get(prefix + word[start:end] + suffix):
                    candidates.append(best[start].concatenate(token))
            best.append(min(candidates))
        return best[-1]

    def _build_unknown(self, length: int) -> Segmentation:
        cost = length * UNKNOWN_CHARACTER_COST - math.log(MIN_FREQUENCY)
        return Segmentation(cost, (self._unk,), length)

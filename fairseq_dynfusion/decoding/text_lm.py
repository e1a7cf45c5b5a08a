"""Text LMs: those that cannot read the translator's tokens, and score finished texts instead."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
import torch
from fairseq.data import Dictionary

from ..lm.base import LanguageModel
from ..lm.hf.text_model import PretrainedTextModel
from ..lm.vocabulary_adapters.resegmenting import (
    UNKNOWN_CHARACTER_COST,
    Segmentation,
    UnigramSegmenter,
)
from ..lm.vocabulary_adapters.sampling import estimate_token_frequencies, validate_lm_language
from ..lm.vocabulary_adapters.token_matching import TokenMatchingAdapter
from ..lm.vocabulary_adapters.validation import validate_alphabet, validate_predictions
from ..text.data_directory import DataDirectory
from ..text.markers import strip_markers
from ..text.restoring import TextRestorer, is_lowercased
from .teacher_forcing import score_with_lm

_WORD_OR_PUNCTUATION = re.compile(r"'?\w+|\S")


class TextLM:
    def score_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return the log-probability of each of ``texts``, which are as the translator writes."""
        raise NotImplementedError


class PretrainedTextLM(TextLM):
    """A Hugging Face LM, for the target text of ``data`` and its ``vocabulary``."""

    def __init__(
        self, model: PretrainedTextModel, data: DataDirectory, vocabulary: Sequence[str]
    ) -> None:
        self.model = model
        self.restore_text = TextRestorer(data, vocabulary, model.tokenize).restore_text

    def score_texts(self, texts: Sequence[str]) -> np.ndarray:
        return self.model.score_texts(list(map(self.restore_text, texts)))


class ResegmentingTextLM(TextLM):
    """An ARPA or fairseq LM, ``network``, with other subwords than the target text of ``data``."""

    def __init__(self, network: LanguageModel, data: DataDirectory) -> None:
        self._dictionary = Dictionary()
        for token in network.symbols:
            self._dictionary.add_symbol(token)
        self._lm = TokenMatchingAdapter(network, self._dictionary)
        self._frequencies = estimate_token_frequencies(self._lm, self._dictionary).tolist()
        self._segmenter = UnigramSegmenter(self._dictionary, self._frequencies)
        self._is_lowercased, self._lang = is_lowercased(network.symbols), data.languages[1]
        self._split_words = (
            data.get_pipeline(self._lang).words if data.reads_raw_text else str.split
        )

    def validate(self, texts: Sequence[str], vocabulary: Sequence[str], source: str) -> None:
        """Reject an LM that does not fit the sample ``texts``, or else the ``vocabulary``."""
        if texts:
            to_lm_ids = self._lm.target_to_lm_ids.tolist()
            sentences = [[to_lm_ids[i] for i in self.segment_text(text).ids] for text in texts]
            validate_predictions(self._lm.network, sentences, source)
        else:
            validate_alphabet(self._dictionary.symbols, self._frequencies, vocabulary, source)
            validate_lm_language(self._lm, self._dictionary, self._lang, source)

    def move_to(self, device: torch.device) -> ResegmentingTextLM:
        self._lm.to(device)
        return self

    def segment_text(self, text: str) -> Segmentation:
        """Try each word tokenization that the LM may have been trained on, and keep the best."""
        text = text.lower() if self._is_lowercased else text
        words = self._split_words(text)
        forms = words, strip_markers(words), text.split(), _WORD_OR_PUNCTUATION.findall(text)
        return min(map(self._segmenter.segment_words, set(map(tuple, forms))))

    def score_texts(self, texts: Sequence[str]) -> np.ndarray:
        segmentations, device = list(map(self.segment_text, texts)), self._lm.unk_log_share.device
        totals = score_with_lm(self._lm, [x.ids for x in segmentations], 0, device)
        return totals - UNKNOWN_CHARACTER_COST * np.array([x.unknown_length for x in segmentations])

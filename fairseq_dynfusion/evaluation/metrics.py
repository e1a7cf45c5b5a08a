"""Compute sufficient statistics of hypotheses against a fixed set of references."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from sacrebleu.metrics import CHRF

from ..errors import InputError
from ..io.lines import normalize
from ..text.language import UNSPACED_LANGUAGES, detect_unspaced_language, get_language_code
from ..text.tokenization_levels import is_segmented, is_tokenized, sample_lines
from . import statistics
from .bleu import BLEU
from .ribes import format_ribes_signature, sentence_ribes

REFERENCE_UNKNOWN_TOKEN = "<<unk>>"  # fairseq's unknown token in references; it never matches

_TOKENIZERS = {**dict.fromkeys(UNSPACED_LANGUAGES, "char"), "ja": "ja-mecab", "zh": "zh"}


def get_bleu_tokenizer(lang: str) -> str:
    """Return the name of the sacreBLEU tokenizer for detokenized text in `lang`."""
    return _TOKENIZERS.get(get_language_code(lang), "13a")


class Evaluator:
    """Scores hypotheses against pretokenized references. RIBES uses the tokens of BLEU.

    `references` has one list of sentences per reference translation. With `tokenized`, text is
    split at whitespace and `lang` is optional.
    """

    def __init__(
        self,
        references: Sequence[Sequence[str]],
        lang: str | None = None,
        tokenized: bool = False,
        lowercase: bool = False,
    ) -> None:
        _validate_references(references)
        if lang is None and not tokenized:
            raise InputError("the target language is unknown; pass --lang, or --tokenized.")
        self.lowercase = lowercase
        self.references = [self._normalize_lines(reference) for reference in references]
        tokenizer = "none" if tokenized else get_bleu_tokenizer(str(lang))
        self._bleu = BLEU(tokenize=tokenizer, lowercase=lowercase, references=self.references)
        self._chrf = CHRF(lowercase=lowercase, references=self.references)
        self._reference_words = [
            [self._bleu.tokenizer(line).split() for line in lines]
            for lines in zip(*self.references)
        ]
        if tokenizer not in _TOKENIZERS.values():
            _validate_segmented(self.references[0])

    @classmethod
    def for_text(cls, references: Sequence[Sequence[str]], lang: str | None) -> Evaluator:
        """Build an evaluator for `references` of unknown format, such as a decoded binarized split.

        Tokenized text is scored unchanged; detokenized text uses the tokenizer of its language.
        `lang` may be any name, because the language of unsegmented text is detected from its
        script.
        """
        masked_references = [
            [line.replace(REFERENCE_UNKNOWN_TOKEN, "\ufffd") for line in lines]
            for lines in references
        ]
        segmented = is_segmented(masked_references[0])
        if segmented is False:
            is_unspaced_language = get_language_code(lang or "") in UNSPACED_LANGUAGES
            return cls(
                masked_references,
                lang
                if is_unspaced_language
                else detect_unspaced_language(sample_lines(masked_references[0])),
            )
        if segmented is None and is_tokenized(masked_references[0]) is False:
            return cls(masked_references, lang or "")
        return cls(references, tokenized=True)

    def __len__(self) -> int:
        return len(self._reference_words)

    @property
    def signatures(self) -> dict[str, str]:
        """The sacreBLEU-style signature of each metric."""
        reference_count, tokenizer = len(self.references), self._bleu.tokenizer_signature
        return {
            "bleu": self._bleu.get_signature().format(),
            "ribes": format_ribes_signature(reference_count, tokenizer, self.lowercase),
            "chrf": self._chrf.get_signature().format(),
        }

    def statistics(
        self, hypotheses: Sequence[str], ids: Sequence[int] | None = None, ribes: bool = True
    ) -> np.ndarray:
        """Return sufficient statistics, a row per hypothesis, for the `statistics` module.

        `ids` has the zero-based sentence index of each hypothesis, as in an n-best list. By default
        there is one hypothesis per sentence, in order. ``ribes=False`` skips RIBES and sets its
        column to NaN.
        """
        ids = range(len(self)) if ids is None else ids
        _validate_hypothesis_count(hypotheses, len(ids))
        rows = [
            self._compute_row(line, index, ribes)
            for line, index in zip(self._normalize_lines(hypotheses), ids)
        ]
        return np.array(rows, dtype=np.float64).reshape(-1, statistics.COLUMN_COUNT)

    def chrf(self, hypotheses: Sequence[str]) -> float:
        """Return the corpus chrF2 of `hypotheses`, from 0 to 100."""
        return float(statistics.chrf(self.statistics(hypotheses, ribes=False).sum(axis=0)))

    def _normalize_lines(self, lines: Sequence[str]) -> list[str]:
        return [normalize(line.lower() if self.lowercase else line) for line in lines]

    def _compute_row(self, hypothesis: str, sentence_index: int, ribes: bool) -> list[float]:
        words = self._bleu.tokenizer(hypothesis)
        return [
            *_compute_segment_statistics(self._bleu, words, sentence_index),
            sentence_ribes(words.split(), self._reference_words[sentence_index])
            if ribes
            else np.nan,
            1,
            *_compute_segment_statistics(self._chrf, hypothesis, sentence_index),
        ]


def _compute_segment_statistics(
    metric: BLEU | CHRF, hypothesis: str, sentence_index: int
) -> list[int]:
    """Use sacreBLEU's reference cache: ``sentence_score`` recounts reference n-grams per call."""
    assert metric._ref_cache is not None
    return metric._compute_segment_statistics(hypothesis, metric._ref_cache[sentence_index])


def _validate_references(references: Sequence[Sequence[str]]) -> None:
    if any(isinstance(reference, str) for reference in references):
        raise InputError(
            "references must have a list of sentences for each reference; for one reference, "
            "pass [sentences]."
        )
    line_counts = [len(reference) for reference in references]
    if len(set(line_counts)) > 1:
        raise InputError(f"the references have {line_counts} sentences; the counts must be equal.")
    if not any(line.strip() for reference in references for line in reference):
        raise InputError("the references are empty; provide one translation per line.")


def _validate_hypothesis_count(hypotheses: Sequence[str], expected_count: int) -> None:
    if isinstance(hypotheses, str):
        raise InputError("pass the hypotheses as a list of sentences, not as one string.")
    if len(hypotheses) != expected_count:
        raise InputError(
            f"there are {len(hypotheses)} translations for {expected_count} references; "
            "keep empty translations as empty strings."
        )


def _validate_segmented(lines: Sequence[str]) -> None:
    """Reject unsegmented `lines`, which score near 0 under whitespace tokenization."""
    if is_segmented(lines) is False and any(
        len(word) > 5 for line in lines for word in line.split()
    ):
        raise InputError(
            "the reference has no spaces between its words; pass --lang "
            f"{detect_unspaced_language(sample_lines(lines))}, and omit --tokenized."
        )

"""Checks an LM's training text against the target vocabulary of a data directory."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from ..errors import InputError
from ..text.binarized import read_vocabulary
from ..text.data_directory import DataDirectory

MAX_MISMATCH_FRACTION = 0.75  # of the lines or characters; out-of-domain text stays well below
MARGIN = 0.1  # in nats per feature, so that two sides in the same language never trigger
SMOOTHING = 1e-5  # additive smoothing of the relative frequencies

_NON_LETTERS = re.compile(r"<[^<> ]+>|&\w+;|madeupword\d+|[\W\d_]")


class LanguageCheck:
    """Detects text that is out of the target vocabulary, or that resembles the source side.

    It complements ``text.language_id``, because it needs no valid language code. Resemblance is
    measured by character unigram and bigram frequencies, which also works for a joint vocabulary.
    """

    def __init__(self, data_directory: DataDirectory) -> None:
        self._data_directory = data_directory
        languages = data_directory.languages
        self._vocabulary = set(read_vocabulary(data_directory.get_dictionary_path(languages[1])))
        source, target = (_compute_feature_frequencies(data_directory, lang) for lang in languages)
        self._log_ratios = {
            feature: math.log((source[feature] + SMOOTHING) / (target[feature] + SMOOTHING))
            for feature in {*source, *target}
        }

    def count_evidence(self, sentences: Sequence[Sequence[str]]) -> Counter[str]:
        """Return counts over tokenized ``sentences``, to be summed and passed to ``check``."""
        counts = Counter(lines=len(sentences))
        for tokens in sentences:
            ratios = [self._log_ratios.get(feature, 0) for feature in _extract_features(tokens)]
            counts["source_lines"] += sum(ratios) > MARGIN * len(ratios)
            counts["characters"] += sum(map(len, tokens))
            counts["unknown"] += sum(len(x) for x in tokens if x not in self._vocabulary)
        return counts

    def check(self, counts: Counter[str], name: str) -> None:
        source, target = self._data_directory.languages
        if counts["source_lines"] > MAX_MISMATCH_FRACTION * counts["lines"]:
            raise InputError(
                f"{name} looks like {source}, the source language of {self._data_directory.root}; "
                f"an LM needs text in the target language, {target}."
            )
        if counts["unknown"] > MAX_MISMATCH_FRACTION * counts["characters"]:
            raise InputError(
                f"{counts['unknown'] / counts['characters']:.0%} of {name} is unknown to "
                f"{self._data_directory.get_dictionary_path(target)}; give text in {target}, and "
                "tokenize it first if the directory's text was pretokenized."
            )


def _compute_feature_frequencies(data_directory: DataDirectory, lang: str) -> dict[str, float]:
    """Return the relative feature frequencies in the datasets of ``lang``, else its dictionary."""
    vocabulary = read_vocabulary(data_directory.get_dictionary_path(lang))
    sentences = data_directory.read_sentences(("train", "valid", "test"), lang)
    sentences = sentences or [[token] for token in vocabulary]
    counts = Counter(feature for tokens in sentences for feature in _extract_features(tokens))
    total = counts.total()
    return defaultdict(float, {feature: count / total for feature, count in counts.items()})


def _extract_features(tokens: Sequence[str]) -> list[str]:
    letters = _NON_LETTERS.sub("", " ".join(tokens).casefold())
    return [*letters, *map(str.__add__, letters, letters[1:])]

"""Learns the truecaser, subword model and dictionaries of one language from parallel text."""

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ..text.manifest import get_model_path
from ..text.pipeline import HuggingFacePipeline, Pipeline
from ..text.subwords import TRAINABLE_SUBWORD_TYPES
from ..text.truecasing import Truecaser, find_first_word
from .binarizing import serialize_dictionary


class TextModelLearner:
    """Accumulates word counts, learns the text models from them, and builds the dictionaries."""

    def __init__(self, pipeline: Pipeline, output_directory: Path) -> None:
        self._pipeline = pipeline
        self._output_directory = output_directory
        self._settings = settings = pipeline.settings
        self._subword_type = settings.get_subword_type(pipeline.lang)
        self._truecased = settings.is_truecased(pipeline.lang)
        self._counts: Counter[str] = Counter()
        self._first_counts: Counter[str] = Counter()

    def count_words(self, lines: Sequence[str]) -> tuple[Counter[str], Counter[str]]:
        """Count all words and sentence-initial words, without side effects (workers run this)."""
        sentences = [line.split() for line in lines]
        first_words = filter(None, map(find_first_word, sentences)) if self._truecased else ()
        return Counter(itertools.chain.from_iterable(sentences)), Counter(first_words)

    def add_counts(self, counts: Counter[str], first_counts: Counter[str]) -> None:
        self._counts.update(counts)
        self._first_counts.update(first_counts)

    def learn_models(self) -> dict[str, bytes]:
        """Return the serialized model of each type. Has no side effects, so workers can run it."""
        truecaser = Truecaser.learn(self._counts, self._first_counts, self._pipeline.marked)
        models = {"truecase": "".join(f"{word}\n" for word in truecaser.lowercase_words).encode()}
        if self._subword_type in TRAINABLE_SUBWORD_TYPES:
            counts = truecaser.truecase_counts(self._counts, self._first_counts)
            learn = TRAINABLE_SUBWORD_TYPES[self._subword_type].learn
            models[self._subword_type] = learn(counts, self._settings.subword_size)
        return models

    def save_models(self, models: dict[str, bytes]) -> None:
        """Save the result of ``learn_models``, and load it into the pipeline."""
        for model_type, content in models.items():
            path = get_model_path(self._output_directory, model_type, self._pipeline.lang)
            path.write_bytes(content)
        self._pipeline.load_models(self._output_directory)
        self._counts = self._pipeline.truecaser.truecase_counts(self._counts, self._first_counts)

    def build_word_dictionary(self) -> bytes:
        return serialize_dictionary(self._counts, self._settings.max_words)

    def build_dictionary(self) -> bytes:
        """Return the ``dict.txt`` of the translation model's subwords."""
        if self._subword_type == "none":
            return self.build_word_dictionary()
        subword_counts: Counter[str] = Counter()
        if isinstance(self._pipeline, HuggingFacePipeline):
            subword_counts.update(dict.fromkeys(self._pipeline.pretrained.get_vocabulary(), 0))
        for word, count in self._counts.items():
            for subword in self._pipeline.subwords.split(word):
                subword_counts[subword] += count
        return serialize_dictionary(subword_counts)

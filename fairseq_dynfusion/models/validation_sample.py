"""A sample of a data directory's binarized text, for validating models and LMs at load time."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..text.binarized import SIDE_NAMES, Dataset, open_dataset
from .language_tags import LanguageTags

Pair = tuple[Sequence[int], Sequence[int]]  # a source and its target, without </s>

MAX_SENTENCES = 100
MAX_TOKENS = 100  # per sentence


class ValidationSample:
    """Read on first use. A directory without datasets gives no pairs."""

    def __init__(self, task: Any) -> None:
        config = getattr(task, "args", None) or task.cfg
        self.directory = str(getattr(config, "data", "")).split(os.pathsep)[0]
        self.languages = getattr(config, "source_lang", None), getattr(config, "target_lang", None)
        # Copies, because --remove-bpe adds words to the task's dictionary during decoding.
        self._vocabularies = task.source_dictionary.symbols[:], task.target_dictionary.symbols[:]
        self._text_tags = list(LanguageTags.from_task(task).text_tags)

    @staticmethod
    def from_task(task: Any) -> ValidationSample:
        """Return the sample of ``task``, which all its models share."""
        if "sample_text" not in vars(task):
            task.sample_text = ValidationSample(task)
        return task.sample_text

    @cached_property
    def pairs(self) -> list[Pair]:
        splits = (self.open_split(split) for split in ("valid", "train", "test"))
        sources, targets = next((pair for pair in splits if pair and len(pair[0])), ((), ()))
        rows = _sample_indices(min(len(sources), len(targets)))
        pairs: list[Pair] = [(sources[i].tolist()[:-1], targets[i].tolist()[:-1]) for i in rows]
        pairs = _filter_by_length(pairs)
        sizes = list(map(len, self._vocabularies))
        if any(max(ids) >= size for pair in pairs for ids, size in zip(pair, sizes)):
            raise InputError(
                f"The datasets in {self.directory} use token ids that its dictionaries lack. "
                "Restore the dictionaries that they were binarized with, or binarize the text "
                "again."
            )
        return pairs

    @property
    def targets(self) -> list[Sequence[int]]:
        return [target for _, target in self.pairs]

    def set_pairs(self, pairs: Sequence[Pair]) -> None:
        """Validate on ``pairs`` instead, such as a dev set that was read as raw text."""
        self.pairs = _filter_by_length([pairs[i] for i in _sample_indices(len(pairs))])

    def open_split(self, split: str) -> list[Dataset] | None:
        """Open the source and target datasets, which may be binarized in either direction."""
        labels = SIDE_NAMES if self._text_tags else self.languages
        for first, second in (labels, labels[::-1]):
            prefixes = [Path(self.directory, f"{split}.{first}-{second}.{x}") for x in labels]
            sources, targets = map(open_dataset, prefixes, self._vocabularies)
            if sources is None or targets is None:
                continue
            if not (tags := self._text_tags):
                return [sources, targets]
            rows = [i for i in range(len(sources)) if sources[i][: len(tags)].tolist() == tags]
            return [sources.select(rows, len(tags)), targets.select(rows)]
        return None


def _sample_indices(count: int) -> range:
    return range(0, count, max(count // MAX_SENTENCES, 1))[:MAX_SENTENCES]


def _filter_by_length(pairs: Sequence[Pair]) -> list[Pair]:
    return [pair for pair in pairs if all(0 < len(ids) <= MAX_TOKENS for ids in pair)]

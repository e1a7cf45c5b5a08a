"""Joins subwords into words for fairseq's output and scores.

fairseq's bare ``--remove-bpe`` removes only ``@@``, and its scorers count space-separated strings,
which may be subwords or whole Japanese sentences.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fairseq import utils
from fairseq.data import Dictionary
from fairseq.tasks.fairseq_task import FairseqTask
from torch import Tensor

from ..errors import InputError
from ..evaluation.bleu import BLEU
from ..evaluation.metrics import get_bleu_tokenizer
from ..text.data_directory import DataDirectory
from ..text.escaping import unescape
from ..text.language import detect_unspaced_language
from ..text.markers import strip_markers
from ..text.tokenization_levels import (
    BPE,
    WORDS,
    detect_subword_type,
    is_segmented,
    join_subwords,
    sample_lines,
)
from .tokenizers import PreparedText

_UNKNOWN_TOKEN = re.compile("(<?<unk>>?|UNKNOWNTOKENIN(?:REF|HYP))")  # as fairseq writes it


@dataclass
class SubwordJoiner:
    """Joins one dictionary's subwords into words. Stored as the dictionary's ``joiner``."""

    subword_type: str
    has_markers: bool  # lossless tokenization: words contain markers and escapes
    is_deferred: bool = False  # a --bpe or --tokenizer that runs later requires the subwords
    is_requested: bool = False  # --remove-bpe has been applied

    def __call__(self, subwords: str) -> str:
        # A large BPE vocabulary is classified as word-level, but may still split rare words.
        subword_type = BPE if self.subword_type == WORDS else self.subword_type
        words = join_subwords(subwords.split(), subword_type)
        if self.has_markers:
            return unescape(" ".join(strip_markers(words)), marks=True)
        return " ".join(words)


class WordScorer:
    """Buffers all sentence pairs, detects their tokenization, and passes words to ``scorer``."""

    def __init__(self, scorer: Any, dictionary: Dictionary) -> None:
        self.scorer, self.dictionary = scorer, dictionary
        self.pairs: list[tuple[str, str]] = []
        self.applied_transforms: list[str] = []
        self.accepts_strings = hasattr(scorer, "add_string")
        if self.accepts_strings:  # fairseq-generate checks for this attribute
            self.add_string = lambda *pair: self.pairs.append(pair)

    def add(self, reference: Tensor, hypothesis: Tensor) -> None:
        string = self.dictionary.string
        self.pairs.append((string(reference, escape_unk=True), string(hypothesis)))

    def __getattr__(self, name: str) -> Any:
        """Delegate ``score`` and every other attribute to the wrapped scorer."""
        attribute = getattr(self.__dict__.get("scorer"), name)
        self._flush_pairs()
        return attribute

    def result_string(self) -> str:
        self._flush_pairs()
        return self.scorer.result_string() + "".join(f" [{x}]" for x in self.applied_transforms)

    def _flush_pairs(self) -> None:
        pairs, self.pairs, joiner = self.pairs, [], self.dictionary.joiner
        if not joiner.is_requested and not (self.accepts_strings and joiner.is_deferred):
            pairs = self._transform_pairs(pairs, joiner, "pieces joined")
        tokenizer = _select_segmenting_tokenizer([reference for reference, _ in pairs])
        scorer_tokenizer = getattr(self.scorer, "tokenizer", None)
        signature = "none" if scorer_tokenizer is None else scorer_tokenizer.tokenizer.signature()
        if tokenizer and signature in ("none", "13a", "intl"):
            pairs = self._transform_pairs(pairs, _build_segmenter(tokenizer), f"tok:{tokenizer}")
        words = Dictionary()
        for pair in pairs:
            if self.accepts_strings:
                self.scorer.add_string(*pair)
            else:
                self.scorer.add(*map(words.encode_line, pair))

    def _transform_pairs(
        self, pairs: list[tuple[str, str]], transform: Callable[[str], str], description: str
    ) -> list[tuple[str, str]]:
        transformed_pairs = [(transform(ref), transform(hyp)) for ref, hyp in pairs]
        self.applied_transforms += [description] * (transformed_pairs != pairs)
        return transformed_pairs


class ValidationTokenizer:
    """Wraps the tokenizer of ``--eval-bleu-detok``, so that ``--eval-bleu`` counts words."""

    def __init__(self, tokenizer: Any, joiner: SubwordJoiner, references: Sequence[str]) -> None:
        self.steps: list[Callable[[str], str]] = []
        if not isinstance(tokenizer, PreparedText):
            self.steps.append(joiner)
        if tokenizer:
            self.steps.append(tokenizer.decode)
        if name := _select_segmenting_tokenizer([self.decode(line) for line in references]):
            self.steps.append(_build_segmenter(name))

    def decode(self, text: str) -> str:
        return functools.reduce(lambda text, step: step(text), self.steps, text)


def _select_segmenting_tokenizer(references: Sequence[str]) -> str | None:
    """Return the sacreBLEU tokenizer for ``references``, or None if they are already segmented."""
    lines = [_UNKNOWN_TOKEN.sub("", line) for line in references]
    if is_segmented(lines) is False:
        return get_bleu_tokenizer(str(detect_unspaced_language(sample_lines(lines))))
    return None


def _build_segmenter(tokenizer: str) -> Callable[[str], str]:
    tokenize = BLEU(tokenize=tokenizer).tokenizer
    return lambda text: " ".join(
        part if _UNKNOWN_TOKEN.fullmatch(part) else tokenize(part)
        for part in _UNKNOWN_TOKEN.split(text)
    )


def attach_joiners(task: FairseqTask) -> list[SubwordJoiner]:
    """Return the joiner of each of the task's dictionaries, creating any that is missing.

    A joiner is created only once, because ``--remove-bpe`` later adds words to the dictionary.
    """
    joiners = []
    for side in ("source_dictionary", "target_dictionary"):
        with contextlib.suppress(NotImplementedError):
            dictionary = getattr(task, side, None)
            if isinstance(dictionary, Dictionary):
                if not hasattr(dictionary, "joiner"):
                    subword_type = detect_subword_type(dictionary.symbols)
                    dictionary.joiner = SubwordJoiner(subword_type, _is_lossless(task))
                joiners.append(dictionary.joiner)
    return joiners


def _is_lossless(task: FairseqTask) -> bool:
    """Read the data directory's settings: OpenNMT's subwords use the same marker character."""
    data = getattr(getattr(task, "cfg", None), "data", None)  # a legacy task has no cfg
    try:
        data_directory = DataDirectory(utils.split_paths(data)[0]) if data else None
    except InputError:
        return False
    if data_directory is None or data_directory.tools is not None:
        return False
    settings = data_directory.settings
    return settings.tokenization == "lossless" and not settings.pretokenized

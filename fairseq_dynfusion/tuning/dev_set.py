"""The dev set on which settings are tuned: raw files, or a directory's binarized valid set."""

from __future__ import annotations

import functools
import gc
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..decoding.batching import TokenIds
from ..decoding.builder import build_pipeline
from ..decoding.config import DecodingConfig
from ..decoding.ensemble import CheckpointEnsemble
from ..decoding.model_loader import Paths, to_path_list
from ..errors import InputError
from ..evaluation.metrics import REFERENCE_UNKNOWN_TOKEN, Evaluator
from ..evaluation.score_files import read_references
from ..evaluation.statistics import COLUMN_COUNT
from ..inference.text_translator import encode_tokens
from ..io.lines import PathLike
from ..io.parallel import count_available_cores, parallel_map, track_progress
from ..preparing.corpus import read_side
from ..text.data_directory import DataDirectory
from ..text.escaping import UNKNOWN_TOKEN
from ..text.tokenization_levels import detect_subword_type, join_subwords

logger = logging.getLogger(__name__)

MAX_WORKERS = 8
OUTPUTS_PER_JOB = 250


class RawSet(NamedTuple):
    sources: list[str]
    references: list[Sequence[str]]
    evaluator: Evaluator


class DevSet(NamedTuple):
    sources: list[TokenIds]
    targets: list[list[str]]  # the tokens of the first reference
    join_subwords: Callable[[Sequence[str]], list[str]]  # tokens to words
    detokenize: Callable[[Sequence[str]], str]  # tokens to the text that is scored
    evaluator: Evaluator
    source_texts: list[str] | None = None  # the raw sources; a binarized set has none


def read_raw_set(
    data: DataDirectory, source: PathLike | None, references: Paths | None, encoding: str
) -> RawSet:
    """Read ``source`` and ``references``, by default the valid set of a prepared directory."""
    references = to_path_list(references)
    if source is None and not references:
        source, reference = (data.get_raw_path("valid", lang) for lang in data.languages)
        references, encoding = to_path_list(reference), "utf-8"
    if source is None or not references:
        default = f", or neither to use the valid set of {data.root}"
        has_valid_set = bool(data.get_raw_path("valid", data.languages[0]))
        raise InputError(
            f"give both the dev sources and their references{default * has_valid_set}."
        )
    sources = read_side(source, data.languages, 0, encoding, normalize=False)
    texts = read_references(references, encoding, data.languages)
    if len(sources) != len(texts[0]):
        raise InputError(
            f"{source} has {len(sources)} lines but {references[0]} has {len(texts[0])}; the "
            "files must match line for line."
        )
    return RawSet(sources, texts, Evaluator(texts, **data.scoring_options))


def encode_raw_set(ensemble: CheckpointEnsemble, raw: RawSet, config: DecodingConfig) -> DevSet:
    """A dev set that is scored as ``dynfusion score`` scores ``dynfusion translate``."""
    source, target = map(ensemble.data.get_pipeline, ensemble.data.languages)

    def encode_source(line: str) -> TokenIds:
        return encode_tokens(source.encode(line), ensemble.source_dictionary)

    def tokenize_target(line: str) -> list[str]:
        try:
            return target.encode(line)
        except InputError:  # too long for any model
            return []

    targets = list(map(tokenize_target, raw.references[0]))
    sources = list(_encode_sources(ensemble, config, raw.sources, encode_source))
    target_ids = [encode_tokens(tokens, ensemble.target_dictionary) for tokens in targets]
    ensemble.validate_on(list(zip(sources, target_ids)))
    return DevSet(sources, targets, target.join, target.decode, raw.evaluator, raw.sources)


def read_binarized_set(ensemble: CheckpointEnsemble, config: DecodingConfig) -> DevSet:
    """The valid set, scored on the directory's words, or by sacreBLEU's tokenizer without any."""
    (sources, target_ids), data = ensemble.read_split("valid"), ensemble.data
    vocabulary, lang = ensemble.target_dictionary.symbols, data.languages[1]
    targets = [[vocabulary[i] for i in ids] for ids in target_ids]
    join = get_words = functools.partial(
        join_subwords, subword_type=detect_subword_type(vocabulary)
    )
    if is_tokenized := data.is_prepared and data.tools is None:
        join, get_words = data.get_pipeline(lang).join, data.get_pipeline(lang).get_scored_words  # type: ignore[assignment]

    def detokenize(tokens: Sequence[str]) -> str:
        return " ".join(get_words(tokens))

    references = [
        [detokenize(target).replace(UNKNOWN_TOKEN, REFERENCE_UNKNOWN_TOKEN) for target in targets]
    ]
    if is_tokenized:
        evaluator = Evaluator(references, tokenized=True)
    else:
        evaluator = Evaluator.for_text(references, lang)
    sources = list(_encode_sources(ensemble, config, sources, list))
    return DevSet(sources, targets, join, detokenize, evaluator)


def compute_statistics[Output](
    evaluator: Evaluator,
    outputs: Sequence[tuple[int, Output]],
    detokenize: Callable[[Output], str],
    workers: int | None,
    ribes: bool = True,
) -> np.ndarray:
    """The sufficient statistics of each (sentence index, output), computed in parallel."""

    def compute_rows(part: Sequence[tuple[int, Output]]) -> np.ndarray:
        return evaluator.statistics([detokenize(x) for _, x in part], [i for i, _ in part], ribes)

    if workers is not None and workers < 1:
        raise InputError(f"--workers is {workers}; give at least 1.")
    parts = list(itertools.batched(outputs, OUTPUTS_PER_JOB))
    rows = parallel_map(compute_rows, parts, workers or min(count_available_cores(), MAX_WORKERS))
    gc.freeze()  # a forked worker must not collect the parent's garbage, which may be on a GPU
    try:
        return np.vstack(
            [np.empty((0, COLUMN_COUNT)), *track_progress(rows, "BLEU", len(parts), " parts")]
        )
    finally:
        gc.unfreeze()


def _encode_sources[Line](
    ensemble: CheckpointEnsemble,
    config: DecodingConfig,
    lines: Sequence[Line],
    encode: Callable[[Line], TokenIds],
) -> Iterator[TokenIds]:
    """A line that is too long to translate becomes empty."""
    pipeline = build_pipeline(
        ensemble, DecodingConfig(beam=config.beam, max_length=config.max_length)
    )
    for number, line in enumerate(lines, 1):
        try:
            pipeline.validate_source(source := encode(line))
        except InputError as error:
            logger.warning("dev line %d counts as untranslated: %s", number, error)
            source = []
        yield source

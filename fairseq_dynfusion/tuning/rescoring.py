"""Computes the features of another system's n-best list."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..decoding.adapted import AdaptedMetadata
from ..decoding.builder import build_pipeline
from ..decoding.config import CHANNEL, LENGTH, TRANSLATOR, DecodingConfig, resolve_path
from ..decoding.ensemble import CheckpointEnsemble
from ..decoding.features import Candidates
from ..decoding.model_loader import Languages, Paths, split_checkpoint_paths
from ..errors import InputError
from ..evaluation.generate_log import NBestEntry
from ..inference.text_translator import encode_sentences, encode_tokens
from ..io.lines import PathLike
from ..io.parallel import track_progress
from ..text.data_directory import TextTools
from ..text.pipeline import MAX_LINE_CHARS, MAX_LINE_TOKENS
from ..text.postprocessing import TOKENIZATION_LEVELS, detect_tokenization_level
from .nbest import read_nbest
from .nbest_forms import ParsedCandidate, parse_candidate

logger = logging.getLogger(__name__)

LIST_SCORE = "list"  # the name of the feature that holds the list's own score


class RescoredList(NamedTuple):
    """The candidates of all sentences, in order."""

    texts: list[str]
    features: dict[str, np.ndarray]
    counts: list[int]  # the number of candidates of each sentence


class Rescorer:
    """Each of ``models`` and ``lms``, and the ``channel_model``, gives one feature.

    ``data`` is a prepared directory, or one of ``fairseq-preprocess`` with its ``tools``.
    ``lm_dict`` is the ``dict.txt`` of stock fairseq LMs whose training data has moved.
    """

    def __init__(
        self,
        data: PathLike | None,
        models: Paths | None = None,
        lms: Paths | None = None,
        *,
        lm_dict: Paths | None = None,
        channel_model: PathLike | None = None,
        channel_data: PathLike | None = None,
        tools: TextTools = TextTools(),  # noqa: B008 (it is frozen)
        languages: Languages = (None, None),
        cpu: bool = False,
        precision: str | None = None,
        batch_size: int | None = None,
    ) -> None:
        if not (models or lms or channel_model):
            raise InputError("nothing is given to rescore with; name a --model or an --lm.")
        paths = split_checkpoint_paths(models) if models else []
        if directory := next(filter(AdaptedMetadata.find, paths), None):
            raise InputError(f"{directory} is an adapted directory; name its checkpoint and LM.")
        options: dict[str, Any] = {"cpu": cpu, "precision": precision, "batch_size": batch_size}
        options.update(tools=tools, languages=languages)
        ensembles: list[CheckpointEnsemble] = []
        for path in [*paths, None]:  # the first decides the direction; the last has no translator
            ensembles.append(
                CheckpointEnsemble(path, ensembles[0].data if ensembles else data, **options)
            )
        *translators, self.ensemble = ensembles
        self.data = self.ensemble.data
        self.source, self.target = map(self.data.get_pipeline, self.data.languages)
        config = DecodingConfig().with_overrides(
            shallow_lm=lms,
            shallow_lm_dict=lm_dict,
            channel_model=channel_model,
            channel_data=channel_data,
        )
        self.pipeline = build_pipeline(self.ensemble, config)
        self.model_pipelines = {
            f"model{number}": build_pipeline(ensemble, DecodingConfig())
            for number, ensemble in enumerate(translators, 1)
        }
        files = dict(zip(self.model_pipelines, paths))
        files |= {lm.name: lm.source for lm in config.lms if lm.source}
        self.fingerprints = {x.paths[0]: x.fingerprints[0] for x in translators}
        if channel := self.pipeline.channel:
            files[CHANNEL] = str(config.channel_model)
            self.fingerprints[files[CHANNEL]] = channel.fingerprint
        self.scorers = {name: resolve_path(path) for name, path in files.items()}
        names = LIST_SCORE, LENGTH, *self.model_pipelines, *self.pipeline.features
        self.feature_names = list(dict.fromkeys(names))

    def rescore(
        self,
        nbest: PathLike,
        sources: Sequence[str] | None,
        form: str | None = None,
        encoding: str = "utf-8",
    ) -> RescoredList:
        """Compute every feature of the distinct candidates in the file ``nbest``."""
        if sources is None and (self.model_pipelines or CHANNEL in self.scorers):
            raise InputError(f"a translator needs the sentences that {nbest} translates: --input.")
        lists = read_nbest(nbest, encoding, None if sources is None else len(sources))
        if sources is not None and len(sources) != len(lists):
            raise InputError(
                f"{nbest} translates {len(lists)} sentences, but there are {len(sources)} "
                "sources; give the whole list, and the file that it was made from."
            )
        ensemble, parsed = self.ensemble, self._parse_candidates(lists, form, nbest)
        counts = list(map(len, lists))
        encoded = encode_sentences(
            sources or [""] * len(lists), self.source, ensemble.source_dictionary
        )
        candidates = Candidates(
            ensemble,
            [source for source, count in zip(encoded, counts) for _ in range(count)],
            [encode_tokens(item.tokens, ensemble.target_dictionary) for item in parsed],
            [item.text for item in parsed],
            sources and [text for text, count in zip(sources, counts) for _ in range(count)],
        )
        features = self.pipeline.compute_features(candidates)
        features[LIST_SCORE] = np.array([item.score for items in lists for item in items])
        for name, pipeline in self.model_pipelines.items():
            features[name] = pipeline.compute_features(candidates, [TRANSLATOR])[TRANSLATOR]
        ordered = {name: features[name] for name in self.feature_names}
        return RescoredList(candidates.target_texts, ordered, counts)

    def _parse_candidates(
        self, lists: list[list[NBestEntry]], form: str | None, path: PathLike
    ) -> list[ParsedCandidate]:
        if form not in (None, *TOKENIZATION_LEVELS):
            raise InputError(f"--form is {form!r}; choose from {', '.join(TOKENIZATION_LEVELS)}.")
        texts = [(i, item.text) for i, items in enumerate(lists) for item in items]
        for index, text in texts:
            if len(text) > MAX_LINE_CHARS or text.count(" ") >= MAX_LINE_TOKENS:
                raise InputError(
                    f"{path}: a candidate for sentence {index} is longer than a model can read "
                    f"({len(text):,} characters); remove it."
                )
        vocabulary = self.ensemble.target_dictionary.indices
        form = form or detect_tokenization_level(
            [text for _, text in texts], self.target, vocabulary
        )
        logger.info("%s is read with --form %s", path, form)
        return [
            parse_candidate(text, form, self.target)
            for _, text in track_progress(texts, "reading", None)
        ]

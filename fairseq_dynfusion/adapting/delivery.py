"""The last stage of ``adapt``: adds routing and the memory, evaluates the result, publishes it."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..decoding.batching import TokenIds
from ..decoding.config import DecodingConfig
from ..errors import InputError
from ..evaluation.comparison import compare
from ..evaluation.metrics import REFERENCE_UNKNOWN_TOKEN, Evaluator
from ..evaluation.statistics import METRICS
from ..inference.routing import get_general_config
from ..inference.text_translator import TextTranslator
from ..models.validation_sample import ValidationSample
from ..text.escaping import UNKNOWN_TOKEN
from ..text.translation_memory import TranslationMemory
from ..tuning.dev_set import RawSet, read_raw_set
from .cache import Outputs, TranslationCache
from .directory import REPORT_PAGE, AdaptedDirectory, AdaptedSystem
from .html_report import render_report
from .router_training import (
    ClassText,
    TrainedRouter,
    sample_sentences,
    train_router,
)
from .summary import ADAPTED, CONTROL, PLAIN, ROUTING_STAGE, UNROUTED, get_scores

logger = logging.getLogger(__name__)


def deliver(
    directory: AdaptedDirectory,
    original: TextTranslator,
    decoding: DecodingConfig,
    report: dict[str, Any],
    *,
    fine_tuned: TextTranslator | None = None,
    control: DecodingConfig | None = None,
    synthetic_sources: Sequence[str] = (),
    memory: Sequence[tuple[str, str]] = (),
    dev: RawSet | None = None,
    general: RawSet | None = None,
    test: RawSet | None = None,
) -> dict[str, Any]:
    """Publish ``decoding`` of ``fine_tuned``, or else of ``original``; return the full report.

    ``general`` defaults to the valid set of the data directory. ``memory`` may contain pairs of
    ``dev``, which is scored without it. ``test`` is translated by the published files, and
    compared with ``original`` under its plain settings and under ``control``.
    """
    start_time = time.monotonic()
    adapted, cache = fine_tuned or original, TranslationCache(directory.work_directory)
    plain = original, get_general_config(decoding)
    systems = {PLAIN: plain, UNROUTED: (adapted, decoding)}
    candidates = {"valid": dev, "general": general or read_general_set(original)}
    sets = {name: pairs for name, pairs in candidates.items() if pairs}
    outputs = {name: cache.translate_systems(systems, name, sets[name]) for name in sets}
    exact_matches = TranslationMemory.from_pairs(memory)
    router, reason = _build_router(
        original, list(exact_matches.entries), synthetic_sources, sets, outputs
    )
    for name in sets:
        routes = router and (router.domain_routes if name == "valid" else router.general_routes)
        outputs[name][ADAPTED] = _merge_outputs(outputs[name], routes)
    # The published files translate these sets. The others keep their cross-validated routes.
    end_to_end_sets = ["test"] * bool(test)
    if "general" in sets and router and not router.is_trained_on_general_set:
        end_to_end_sets.append("general")
    if test:
        baselines = {PLAIN: plain} | ({CONTROL: (original, control)} if control else {})
        sets["test"], outputs["test"] = test, cache.translate_systems(baselines, "test", test)

    system = AdaptedSystem(
        adapted.ensemble,
        decoding,
        original.ensemble.paths if fine_tuned else [],
        router.classifier if router else None,
        exact_matches,
    )
    with directory.stage(system, [dev.sources, *dev.references] if dev else []) as staged:
        if end_to_end_sets:
            logger.info("evaluating the final system")
            published = _load_like(staged.root, original)
            for name in end_to_end_sets:
                outputs[name][ADAPTED] = cache.translate_sources(published, sets[name].sources)
        if test:
            staged.write_translations(outputs["test"])
        report = report | {
            name: _compare_outputs(sets[name], outputs[name]) if name in sets else None
            for name in ("valid", "general", "test")
        }
        report["routing"] = _describe_routing(router, reason)
        report["memory"] = _describe_memory(exact_matches, test)
        stage = _describe_stage(report, time.monotonic() - start_time)
        report["stages"] = [*report.get("stages", ()), stage]
        report["decoding"] = dataclasses.asdict(staged.decoding)
        report["downloads"] = staged.downloads
        (staged.root / REPORT_PAGE).write_text(render_report(report, sets, outputs), "utf-8")
        staged.write_metadata(report)
    return directory.read_report() or report


def read_general_set(translator: TextTranslator) -> RawSet | None:
    """Return the valid set of the data directory: raw, or else detokenized from its dataset."""
    data, ensemble = translator.data, translator.ensemble
    if data.get_raw_path("valid", data.languages[0]):
        return read_raw_set(data, None, None, "utf-8")
    datasets = ValidationSample.from_task(ensemble.task).open_split("valid")
    if not (datasets and len(datasets[0])):
        return None
    source_ids, target_ids = ensemble.read_split("valid")
    vocabulary = ensemble.source_dictionary
    sources = [translator.source.decode([vocabulary[i] for i in ids]) for ids in source_ids]
    targets = (translator.decode(ids) for ids in target_ids)
    references: list[Sequence[str]] = [
        [line.replace(UNKNOWN_TOKEN, REFERENCE_UNKNOWN_TOKEN) for line in targets]
    ]
    return RawSet(sources, references, Evaluator(references, **data.scoring_options))


def _build_router(
    translator: TextTranslator,
    memory_sources: Sequence[str],
    synthetic_sources: Sequence[str],
    sets: dict[str, RawSet],
    outputs: dict[str, Outputs],
) -> tuple[TrainedRouter | None, str | None]:
    """Return the router, or else the reason why there is none."""

    def encode_sources(lines: Sequence[str]) -> list[TokenIds]:
        return [_encode_or_skip(translator, line) for line in lines]

    def build_class(name: str, training: list[list[TokenIds]]) -> ClassText:
        """Validate on the set ``name``, or without it on the first nonempty training text."""
        training = [sentences for sentences in training if sentences]
        if name not in sets:
            validation, *training = training or [[]]
            return ClassText([ids for text in training for ids in text], validation, True)
        pairs = sets[name]
        statistics = [pairs.evaluator.statistics(outputs[name][x]) for x in (PLAIN, UNROUTED)]
        return ClassText(
            [ids for text in training for ids in text],
            encode_sources(pairs.sources),
            name == "valid" or not training,
            np.stack(statistics),
        )

    general = build_class("general", [_sample_training_sources(translator)])
    if general.statistics is not None and general.compute_gain() >= 0:
        return None, "the adapted system is no worse on general text"
    if not general.validation:
        return None, "--data has no train or valid set; give --general"
    texts = [encode_sources(sample_sentences(x)) for x in (memory_sources, synthetic_sources)]
    domain = build_class("valid", texts)
    if not domain.validation:
        return None, "there is no source text of the domain; give --valid or --parallel"
    logger.info("training the router")
    return train_router(domain, general), None


def _encode_or_skip(translator: TextTranslator, line: str) -> TokenIds:
    try:
        return translator.encode(line)
    except InputError:  # too long to translate
        return []


def _sample_training_sources(translator: TextTranslator) -> list[TokenIds]:
    datasets = ValidationSample.from_task(translator.ensemble.task).open_split("train")
    if datasets is None:
        return []
    return [datasets[0][i].tolist()[:-1] for i in sample_sentences(range(len(datasets[0])))]


def _merge_outputs(outputs: Outputs, routes: np.ndarray | None) -> list[str]:
    """Select each line's translation by its route. ``routes=None`` means no routing."""
    if routes is None:
        return outputs[UNROUTED]
    return [outputs[UNROUTED if is_routed else PLAIN][i] for i, is_routed in enumerate(routes)]


def _load_like(path: Path, translator: TextTranslator) -> TextTranslator:
    """Load the adapted directory ``path`` with the runtime options of ``translator``."""
    ensemble = translator.ensemble
    return TextTranslator(
        path,
        languages=translator.data.languages,
        cpu=ensemble.device.type == "cpu",
        precision=ensemble.precision,
        batch_size=ensemble.batch_size,
    )


def _compare_outputs(pairs: RawSet, outputs: Outputs) -> dict[str, Any]:
    baselines = [name for name in (PLAIN, CONTROL) if name in outputs]
    return dataclasses.asdict(compare(pairs.evaluator, outputs, baselines, as_is=True))


def _describe_routing(router: TrainedRouter | None, reason: str | None) -> dict[str, Any]:
    if router is None:
        return {"enabled": False, "reason": reason}
    return {
        "enabled": True,
        "threshold": router.classifier.threshold,
        "domain_fraction": float(router.domain_routes.mean()),
        "general_fraction": float(router.general_routes.mean()),
    }


def _describe_memory(memory: TranslationMemory, test: RawSet | None) -> dict[str, Any] | None:
    if not memory.entries:
        return None
    match_count = sum(memory.get(line) is not None for line in test.sources) if test else None
    return {"entries": len(memory.entries), "test_matches": match_count}


def _describe_stage(report: dict[str, Any], seconds: float) -> dict[str, Any]:
    def get_metrics(name: str) -> dict[str, float] | None:
        scores = get_scores(report, name, ADAPTED)
        return scores and {metric: scores[metric] for metric in METRICS}

    stage = {"name": ROUTING_STAGE, "kept": report["routing"]["enabled"], "seconds": seconds}
    return stage | (get_metrics("valid") or dict.fromkeys(METRICS)) | {"test": get_metrics("test")}

"""Tunes the channel and the LMs on each translator of ``adapt``, and selects the best system."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..decoding.builder import build_pipeline
from ..decoding.config import GLOSSARY_SETTINGS, INTERNAL_LM, DecodingConfig
from ..evaluation.statistics import METRICS
from ..inference.text_translator import TextTranslator
from ..tuning.dev_set import RawSet
from ..tuning.tune import TuningConfig
from .mixing import FineTuningSearch
from .progress import StageLog, StageRecord
from .stages import Stages
from .summary import ADAPTED, CONTROL, PLAIN

UNTUNED_WEIGHT = 0.2  # the sum of the LM weights, and the weight of the internal LM
FINE_TUNING = "fine-tuning"


class AdaptationResult(NamedTuple):
    decoding: DecodingConfig  # of ``fine_tuned``, or else of the original model
    report: dict[str, Any]
    fine_tuned: TextTranslator | None = None
    control: DecodingConfig | None = None  # the original model with its length penalty tuned
    synthetic_sources: Sequence[str] = ()


class TunedSystem(NamedTuple):
    decoding: DecodingConfig
    tuning: dict[str, Any]
    stage: StageRecord


class SystemSelector:
    """``decoding`` names the LMs and the channel, and ``overrides`` has the user's fixed values.

    With ``search``, which a run without training lacks, dev also decides whether loops are blocked.
    """

    def __init__(
        self,
        original: TextTranslator,
        decoding: DecodingConfig,
        overrides: Mapping[str, Any],
        stages: Stages,
        log: StageLog,
        search: FineTuningSearch | None,
    ) -> None:
        self._original, self._stages, self._log, self._search = original, stages, log, search
        if not decoding.channel_model:  # it may have been dropped
            overrides = {key: value for key, value in overrides.items() if key != "channel_weight"}
        self._config = decoding.with_overrides(**overrides)
        self._pipeline = build_pipeline(original.ensemble, self._config)

    def get_untuned_config(self) -> DecodingConfig:
        """The LMs of the search share ``UNTUNED_WEIGHT``, and text LMs keep their defaults."""
        config = self._pipeline.config
        names = [lm.name for lm in config.lms if lm.source and lm.weight]
        shares = {name: UNTUNED_WEIGHT / len(names) for name in names}
        total, weights = sum(shares.values()), config.rerank_weights | shares
        changes: dict[str, Any] = {"ilm_weight": total}
        if config.shallow_lm:
            changes["shallow_weight"] = [shares.get(lm.name, 0.0) for lm in config.lms]
        if config.rerank_lm_weight is not None:
            changes["rerank_lm_weight"] = [weights[lm.name] for lm in config.lms]
            changes["rerank_ilm_weight"] = total - weights[INTERNAL_LM]
        return config.with_overrides(**changes)

    def select_system(
        self, fine_tuned: TextTranslator | None, dev: RawSet, tuning: TuningConfig
    ) -> AdaptationResult:
        """Return the best of the original model, its tuned system, and that of ``fine_tuned``."""
        config, text_lm_count = self._config, len(self._pipeline.text_lm_names)
        if self._search and config.channel_model and len(config.lms) <= 1 + text_lm_count:
            # Reranking tunes the final weights without further searches.
            weights = (UNTUNED_WEIGHT,)
            tuning = dataclasses.replace(tuning, shallow_weights=weights, ilm_weights=weights)
        # Selecting shortcuts takes time, and the fine-tuned system usually wins.
        first_tuning = dataclasses.replace(tuning, max_loss=0) if fine_tuned else tuning
        best = self._tune_system(self._original, dev, first_tuning)
        baseline = best.tuning["stages"]["lenpen"]
        if fine_tuned:
            rival, metric = self._tune_system(fine_tuned, dev, tuning), tuning.metric
            if rival.stage["chrf"] >= baseline["chrf"] and rival.stage[metric] > best.stage[metric]:
                best.stage["kept"], best = False, rival
            else:
                rival.stage["kept"], fine_tuned = False, None
                self._log.stages.remove(best.stage)
                best = self._tune_system(self._original, dev, tuning)

        plain = (
            DecodingConfig()
            if config.channel_model or text_lm_count
            else DecodingConfig(beam=config.beam)
        )
        plain = plain.with_overrides(**{x: getattr(config, x) for x in GLOSSARY_SETTINGS})
        control = plain.with_overrides(lenpen=baseline["lenpen"])
        if fine_tuned or best.stage["kept"]:
            kept, decoding = ADAPTED, best.decoding
        else:
            kept, decoding = PLAIN if control == plain else CONTROL, control
        report = {"tuning": best.tuning, "kept": kept}
        return AdaptationResult(decoding, report, fine_tuned, None if control == plain else control)

    def _tune_system(
        self, translator: TextTranslator, dev: RawSet, config: TuningConfig
    ) -> TunedSystem:
        parts = ["channel"] * bool(self._config.channel_model)
        parts += ["LM"] * bool(self._config.shallow_lm)
        prefix = "" if translator is self._original else f"{FINE_TUNING} + "
        with self._log.record_stage(prefix + " and ".join(parts)) as stage:
            ensemble, decoding = translator.ensemble, self._config
            if self._search:
                size = self._search.select_plain_settings(ensemble, dev)["no_repeat_ngram_size"]
                decoding = dataclasses.replace(decoding, no_repeat_ngram_size=size)
            decoding, tuning = self._stages.tune_weights(ensemble, decoding, dev, config)
            stage |= {name: tuning["best"][name] for name in METRICS}
            stage["kept"] = tuning["best"] != tuning["stages"]["lenpen"]
        return TunedSystem(decoding, tuning, stage)

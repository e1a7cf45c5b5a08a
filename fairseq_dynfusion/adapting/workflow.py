"""Runs the stages of ``adapt`` in order."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from ..decoding.builder import build_pipeline
from ..decoding.config import DecodingConfig, as_tuple
from ..decoding.teacher_forcing import get_max_lengths
from ..errors import InputError
from ..evaluation.statistics import METRICS
from ..inference.text_translator import TextTranslator
from ..io.digest import compute_digest
from ..io.lines import normalize
from ..models.language_tags import LanguageTags
from ..models.validation_sample import Pair, ValidationSample
from ..text.manifest import HF_PREFIX
from ..tuning.dev_set import RawSet
from ..tuning.tune import TuningConfig
from . import corpus
from .back_translation import (
    MIN_ACCURACY,
    back_translate,
    compute_matching_accuracy,
    load_reverse_model,
)
from .cache import TranslationCache
from .corpus import TextPair
from .fine_tuning import find_unsupported_reason
from .lm_fine_tuning import DEFAULT_TOKEN_BUDGETS
from .mixing import (
    FORWARD_MIXES,
    NO_REPEAT_NGRAM_SIZE,
    REVERSE_MIXES,
    FineTuningSearch,
    TrainingText,
)
from .paragraphs import split_paragraphs
from .planning import CHANNEL_COST, PLAIN_COST, TEXT_LM_COST, CostModel, measure_text_lms
from .progress import StageLog
from .selection import FINE_TUNING, AdaptationResult, SystemSelector
from .stages import LMBuildConfig, Stages
from .summary import ADAPTED
from .training import Trainer, find_training_set, plan_channel

LANGUAGE_MODEL, REVERSE_MODEL = "language model", "reverse model"
REVERSE_FINE_TUNING, BACK_TRANSLATION = "reverse fine-tuning", "back-translation"
LM_FINE_TUNING = "LM fine-tuning"
MAX_LM_FINE_TUNING_LINES = 500_000


@dataclasses.dataclass(frozen=True)
class AdaptationConfig:
    """The validated keywords of :func:`.adapt`."""

    decoding: DecodingConfig  # names the user's LMs and channel model
    overrides: Mapping[str, Any]  # the settings that are not tuned
    tuning: TuningConfig
    lm: LMBuildConfig | None
    train: bool
    train_flags: Sequence[str]
    train_channel: bool
    channel_flags: Sequence[str]
    max_back_translations: int
    max_lm_tokens: int | None  # on which each Hugging Face LM is fine-tuned
    encoding: str


class Workflow:
    """One run. ``held_out`` has any of the sets ``valid``, ``test`` and ``general``."""

    def __init__(
        self,
        original: TextTranslator,
        config: AdaptationConfig,
        stages: Stages,
        trainer: Trainer,
        memory: Sequence[TextPair],
        held_out: dict[str, RawSet],
    ) -> None:
        if config.lm:
            options = original.data.settings, config.encoding, trainer.work_directory
            mono = [split_paragraphs(path, *options) for path in config.lm.mono]
            config = dataclasses.replace(config, lm=dataclasses.replace(config.lm, mono=mono))
        self._original, self._config, self._stages = original, config, stages
        self._work_directory, self._held_out = trainer.work_directory, held_out
        self._search = FineTuningSearch(trainer, config.train_flags, config.tuning)
        self._log, self._decoding = StageLog(), config.decoding
        self._report: dict[str, Any] = {"stages": self._log.stages, "skipped": self._log.skipped}
        self._filter = corpus.HeldOutFilter(original.data, held_out.values())
        self._memory = [memory[i] for i in self._filter.find_kept_indices(memory)]
        self._dev = dev = held_out.get("valid")
        self._dev_text = list(zip(dev.sources, dev.references[0])) if dev else []
        self._dev_pairs = corpus.encode_pairs(original, self._dev_text)
        self._trains = config.train and config.lm is not None and bool(self._dev_pairs)
        budget = config.max_lm_tokens
        budget = DEFAULT_TOKEN_BUDGETS[original.ensemble.device.type] if budget is None else budget
        self._lm_token_budget = budget * self._trains
        self._mono: list[str] = []
        if self._trains and config.lm:
            lang, max_count = original.data.languages[1], config.max_back_translations
            self._mono = corpus.sample_mono(
                config.lm.mono, lang, config.encoding, max_count, self._filter
            )

    def run_stages(self) -> AdaptationResult:
        config = self._config
        if config.train and config.lm and not self._trains:
            self._log.record_skip(
                "Fine-tuning was skipped, since no dev set can validate it; give --valid, or a "
                f"--parallel of at least {corpus.MIN_PAIRS_TO_SPLIT} pairs."
            )
        trains_reverse_model = self._plan_reverse_model()
        self._print_plan(trains_reverse_model)
        if config.lm:
            self._fine_tune_lms(config.lm)
            self._build_lm(config.lm)
        if trains_reverse_model:
            self._train_reverse_model()
        elif self._trains and self._decoding.channel_model:
            self._validate_reverse_model()
        if self._dev is None:
            report = self._report | {"tuning": None, "kept": ADAPTED}
            return AdaptationResult(self._build_selector().get_untuned_config(), report)
        text, synthetic = self._prepare_training_text() if self._trains else (None, [])
        fine_tuned = text and self._fine_tune(text, self._dev)
        selector = self._build_selector()
        result = selector.select_system(fine_tuned, self._dev, config.tuning)
        self._mark_unused_stages(result)
        sources = [source for source, _ in synthetic]
        return result._replace(report=self._report | result.report, synthetic_sources=sources)

    def _plan_reverse_model(self) -> bool:
        """Return whether to train a reverse model. A multilingual model is preferred as its own."""
        ensemble = self._original.ensemble
        if self._config.train_channel or self._decoding.channel_model or not self._trains:
            return self._config.train_channel
        if ensemble.tags != LanguageTags():
            decoding = self._decoding.with_overrides(channel_model=ensemble.paths[0])
            with contextlib.suppress(InputError):  # it may not have the reverse direction
                if self._compute_accuracy(decoding) >= MIN_ACCURACY:
                    self._decoding = decoding
                    return False
        if find_training_set(self._original.data):
            return True
        self._log.record_skip(
            "Back-translation and the channel were skipped, since --data has no train and valid "
            "sets for a reverse model; give the complete directory, or --channel-model."
        )
        return False

    def _print_plan(self, trains_reverse_model: bool) -> None:
        config, ensemble = self._config, self._original.ensemble
        max_length = min(get_max_lengths(ensemble.models))
        sample = self._dev_pairs[:100] or ValidationSample.from_task(ensemble.task).pairs
        if not (sample := [pair for pair in sample if max(map(len, pair)) <= max_length]):
            return
        costs, estimates = CostModel.measure(ensemble, sample), {}
        has_channel = trains_reverse_model or bool(self._decoding.channel_model)
        dev_count, memory_count = len(self._dev_text), len(self._memory)
        synthetic_count = len(self._mono) * has_channel
        if config.lm:
            estimates[LANGUAGE_MODEL] = costs.estimate_lm(config.lm, memory_count)
        if trains_reverse_model and find_training_set(self._original.data):
            parameters, flags = plan_channel(self._search.trainer, ensemble, config.channel_flags)
            flags += config.channel_flags
            estimates[REVERSE_MODEL] = costs.estimate_training(parameters, flags)
        if self._trains and has_channel:
            estimates[REVERSE_FINE_TUNING] = costs.estimate_fine_tuning(
                REVERSE_MIXES, 0, memory_count, dev_count, config.train_flags
            )
            estimates[BACK_TRANSLATION] = costs.estimate_search(synthetic_count)
        estimates["tuning the weights"] = costs.estimate_tuning(dev_count, has_channel)
        if self._trains and synthetic_count + memory_count:
            estimates[FINE_TUNING] = len(ensemble.paths) * costs.estimate_fine_tuning(
                FORWARD_MIXES, synthetic_count, memory_count, dev_count, config.train_flags
            )
            estimates["tuning them again"] = estimates["tuning the weights"]
        sentence_count = sum(len(pairs.sources) for pairs in self._held_out.values())
        cost = (CHANNEL_COST if has_channel else PLAIN_COST) * 1.3
        estimates["routing and evaluation"] = costs.estimate_search(sentence_count, cost)
        if config.decoding.shallow_lm:
            pipeline = build_pipeline(ensemble, config.decoding)
            lm_seconds = measure_text_lms(pipeline, sample)
            estimates[LM_FINE_TUNING] = costs.estimate_lm_fine_tuning(
                lm_seconds, self._lm_token_budget
            )
            estimates["scoring with text LMs"] = (
                lm_seconds * TEXT_LM_COST * sentence_count * (1 + self._trains)
            )
        self._log.print_plan({name: seconds for name, seconds in estimates.items() if seconds})

    def _fine_tune_lms(self, config: LMBuildConfig) -> None:
        """Replace each Hugging Face LM by a fine-tuned one, if that predicts the dev set better."""
        sources = list(as_tuple(self._decoding.shallow_lm))
        indices = [i for i, source in enumerate(sources) if source.startswith(HF_PREFIX)]
        if not (indices and self._lm_token_budget):
            return
        options = self._original.data.languages[1], self._config.encoding, MAX_LM_FINE_TUNING_LINES
        texts = corpus.sample_mono(config.mono, *options, self._filter) if config.mono else []
        texts += [normalize(target) for _, target in self._memory]
        dev_texts = [target for _, target in self._dev_text]
        for index in indices if texts else ():
            with self._log.record_stage(LM_FINE_TUNING) as stage:
                adapter, summary = self._stages.fine_tune_lm(
                    sources[index], texts, dev_texts, self._lm_token_budget
                )
                before, after = summary["original_perplexity"], summary["perplexity"]
                stage["kept"] = after < before
                stage["detail"] = (
                    f"{summary['tokens']:,} tokens take the dev perplexity of {sources[index]} "
                    f"from {before:.1f} to {after:.1f}"
                )
            sources[index] = adapter if stage["kept"] else sources[index]
        self._decoding = dataclasses.replace(self._decoding, shallow_lm=tuple(sources))

    def _build_lm(self, config: LMBuildConfig) -> None:
        """Build an LM from ``--mono`` and the memory's targets, and add it to the settings."""
        paths, data = list(config.mono), self._original.data
        if targets := [normalize(target) for _, target in self._memory]:
            path = self._work_directory / f"memory-{compute_digest(targets)}.txt"
            paths.append(self._stages.write_lines(path, targets))
        if not paths:
            raise InputError("--parallel has only dev and test sentences; give other pairs.")
        with self._log.record_stage(LANGUAGE_MODEL):
            lm_path, self._report["lm"] = self._stages.build_lm(
                dataclasses.replace(config, mono=paths), self._held_out
            )
            dictionaries = [lm.dictionary for lm in self._decoding.lms if lm.dictionary]
            if dictionaries and config.kind == "neural":
                dictionaries.append(str(data.get_dictionary_path(data.languages[1])))
            self._decoding = self._decoding.with_overrides(
                shallow_lm=[*as_tuple(self._decoding.shallow_lm), lm_path],
                shallow_lm_dict=dictionaries,
            )
            self._stages.validate_lm(config, self._decoding)

    def _train_reverse_model(self) -> None:
        with self._log.record_stage(REVERSE_MODEL) as stage:
            path = self._stages.train_channel(self._config.channel_flags)
            self._decoding = self._decoding.with_overrides(channel_model=path)
            stage["kept"] = not self._trains or self._validate_reverse_model()

    def _validate_reverse_model(self) -> bool:
        """Remove the reverse model from the settings, and return False, if it ignores its input."""
        if (accuracy := self._compute_accuracy(self._decoding)) >= MIN_ACCURACY:
            return True
        self._log.record_skip(
            "Back-translation and the channel were skipped, since the reverse model has learned "
            f"too little: it matches {accuracy:.0%} of the dev pairs, where chance is 50%; train "
            "it for longer, or give another --channel-model."
        )
        self._decoding = self._decoding.with_overrides(channel_model=None)
        return False

    def _compute_accuracy(self, decoding: DecodingConfig) -> float:
        channel = build_pipeline(self._original.ensemble, decoding).channel
        assert channel is not None
        return compute_matching_accuracy(channel, self._dev_pairs)

    def _prepare_training_text(self) -> tuple[TrainingText, list[TextPair]]:
        """Return the encoded text for fine-tuning, and the raw back-translations."""
        original = self._original
        memory = corpus.encode_pairs(original, self._memory)
        targets = [corpus.encode_line(original, 1, line) for line in self._mono]
        count = max(mix.count_general_pairs(len(targets), len(memory)) for mix in FORWARD_MIXES)
        targets += [target for _, target in memory]
        general = corpus.select_general_pairs(original, targets, count, self._filter)
        synthetic: list[TextPair] = []
        if reverse := load_reverse_model(original.ensemble, self._decoding, self._log):
            if memory and not find_unsupported_reason(reverse.ensemble):
                reverse = self._fine_tune_reverse_model(reverse, general)
            if self._mono:
                synthetic = self._back_translate(reverse)
        return TrainingText(corpus.encode_pairs(original, synthetic), memory, general), synthetic

    def _fine_tune_reverse_model(
        self, reverse: TextTranslator, general: Sequence[Pair]
    ) -> TextTranslator:
        """Return the better of ``reverse`` and its fine-tuned copy, which becomes the channel."""
        count = max(mix.count_general_pairs(0, len(self._memory)) for mix in REVERSE_MIXES)
        with self._log.record_stage(REVERSE_FINE_TUNING) as stage:
            memory, general_text, dev = (
                [(target, source) for source, target in pairs]
                for pairs in (
                    self._memory,
                    corpus.decode_pairs(self._original, general[:count]),
                    self._dev_text,
                )
            )
            text = TrainingText(
                [], corpus.encode_pairs(reverse, memory), corpus.encode_pairs(reverse, general_text)
            )
            raw_dev = corpus.build_raw_set(dev, reverse.data)
            fine_tuned = self._search.run_stage(stage, reverse, text, raw_dev, REVERSE_MIXES)
        if fine_tuned:
            path = fine_tuned.ensemble.paths[0]
            self._decoding = dataclasses.replace(self._decoding, channel_model=path)
        return fine_tuned or reverse

    def _back_translate(self, reverse: TextTranslator) -> list[TextPair]:
        with self._log.record_stage(BACK_TRANSLATION) as stage:
            synthetic = back_translate(
                reverse, self._mono, self._dev_text, self._filter, self._work_directory
            )
            stage["detail"] = f"{len(synthetic):,} of {len(self._mono):,} lines are usable"
            stage["kept"] = bool(synthetic)
        return synthetic

    def _fine_tune(self, text: TrainingText, dev: RawSet) -> TextTranslator | None:
        reason = find_unsupported_reason(self._original.ensemble)
        if not (text.synthetic or text.memory):
            reason = "there are no back-translations and no --parallel pairs"
        if reason:
            self._log.record_skip(f"Fine-tuning was skipped, since {reason}.")
            return None
        if not text.general:
            self._log.record_skip(
                "Fine-tuning had no general pairs, since --data has no train set."
            )
        with self._log.record_stage(FINE_TUNING) as stage:
            fine_tuned = self._search.run_stage(stage, self._original, text, dev, FORWARD_MIXES)
            if kept_rounds := [record for record in stage["rounds"] if record["kept"]]:
                stage |= {name: kept_rounds[-1][name] for name in METRICS}
            if fine_tuned:
                decoding = DecodingConfig(
                    lenpen=kept_rounds[-1]["lenpen"], no_repeat_ngram_size=NO_REPEAT_NGRAM_SIZE
                )
                cache, test = TranslationCache(self._work_directory), self._held_out.get("test")
                stage["test"] = cache.score_system(fine_tuned, decoding, test)
        return fine_tuned

    def _build_selector(self) -> SystemSelector:
        overrides, search = self._config.overrides, self._search if self._trains else None
        return SystemSelector(
            self._original, self._decoding, overrides, self._stages, self._log, search
        )

    def _mark_unused_stages(self, result: AdaptationResult) -> None:
        unused = set()
        if not result.decoding.shallow_lm:
            unused |= {LANGUAGE_MODEL, LM_FINE_TUNING}
        if not result.fine_tuned:
            unused |= {BACK_TRANSLATION, FINE_TUNING}
            if not result.decoding.channel_model:
                unused |= {REVERSE_MODEL, REVERSE_FINE_TUNING}
        for stage in self._log.stages:
            stage["kept"] &= stage["name"] not in unused

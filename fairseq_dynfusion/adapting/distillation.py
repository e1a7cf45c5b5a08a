"""Sequence-level distillation (Kim and Rush, 2016) of a decoding system into its own translator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..decoding.batching import TokenIds
from ..decoding.builder import build_pipeline
from ..decoding.config import GLOSSARY_SETTINGS, DecodingConfig
from ..errors import InputError
from ..inference.text_translator import TextTranslator
from ..io.lines import PathLike
from ..models.validation_sample import Pair
from ..tuning.dev_set import RawSet
from . import corpus
from .back_translation import back_translate, is_degenerate, load_reverse_model
from .cache import TranslationCache, translate_shards
from .directory import hash_system
from .fine_tuning import find_unsupported_reason
from .mixing import FineTuningSearch, Mix, TrainingText, load_translator
from .paragraphs import split_paragraphs
from .progress import StageLog
from .selection import AdaptationResult
from .summary import ADAPTED

SHARD_LINES = 5000
TRAINING_SOURCE_RATIO = 1.0  # sources of the training set, for each sentence of --source
TEACHER_REPEATS = 2  # of each of the teacher's pairs, for one of each back-translation
# With the dropout that suited real pairs, a student underfits the teacher's output.
MIXES = (Mix("the system's output", 1, 6, 0.3, 2, max_rounds=2, max_dropout=0.1),)


class Distillation:
    """One run. ``held_out`` has the set ``valid``, and may have ``test`` and ``general``."""

    def __init__(
        self, teacher: TextTranslator, search: FineTuningSearch, held_out: dict[str, RawSet]
    ) -> None:
        if reason := find_unsupported_reason(teacher.ensemble):
            raise InputError(f"the translator cannot be fine-tuned, since {reason}.")
        self._search, self._held_out, self._log = search, held_out, StageLog()
        self._work_directory, self._decoding = search.trainer.work_directory, teacher.decoding
        self._memory = list(teacher.memory.entries.items())
        # Unlike ``teacher``, this has no router and no memory.
        self._translator = load_translator(teacher.ensemble.paths, teacher.data, teacher.ensemble)
        self._filter = corpus.HeldOutFilter(teacher.data, held_out.values())

    def run_stages(
        self, source_paths: Sequence[PathLike], encoding: str, max_sources: int
    ) -> AdaptationResult:
        translator, dev = self._translator, self._held_out["valid"]
        sources = self._read_sources(source_paths, encoding, max_sources)
        with self._log.record_stage("its translator alone") as start:
            decoding = self._tune_plain_settings(translator)
            start |= self._score_system(translator, decoding) | {"kept": False}
        with self._log.record_stage("the whole system") as teacher:
            text, teacher["detail"] = self._build_training_text(sources, max_sources)
            teacher |= self._score_system(translator, self._decoding) | {"kept": False}
        with self._log.record_stage("distillation") as stage:
            student = self._search.run_stage(stage, translator, text, dev, MIXES)
            decoding = self._tune_plain_settings(student or translator)
            stage |= self._score_system(student or translator, decoding)
        report = {"stages": self._log.stages, "skipped": self._log.skipped, "kept": ADAPTED}
        report["distillation"] = self._compute_share(start, teacher, stage)
        return AdaptationResult(decoding, report, student or translator, None, sources)

    def _read_sources(self, paths: Sequence[PathLike], encoding: str, max_count: int) -> list[str]:
        data = self._translator.data
        paths = [
            split_paragraphs(x, data.settings, encoding, self._work_directory, 0) for x in paths
        ]
        lines = corpus.sample_mono(paths, data.languages[0], encoding, max_count, self._filter, 0)
        if not lines:
            raise InputError("--source is empty, or has only dev and test sentences.")
        return lines

    def _build_training_text(self, sources: list[str], max_count: int) -> tuple[TrainingText, str]:
        """Return the teacher's pairs and the real ones, and a description for the report."""
        translator = self._translator
        memory = [self._memory[i] for i in self._filter.find_kept_indices(self._memory)]
        pairs = self._translate_sources(sources)
        added_count = min(round(TRAINING_SOURCE_RATIO * len(sources)), max_count - len(sources))
        # The back-translations are about twice as many as the teacher's pairs.
        synthetic_count = (TEACHER_REPEATS + 2) * (len(sources) + added_count)
        count = MIXES[0].count_general_pairs(synthetic_count, len(memory))
        targets = [target for _, target in pairs]
        general = corpus.select_general_pairs(
            translator, targets, max(count, added_count), self._filter
        )
        if not general:
            self._log.record_skip("There were no general pairs, since --data has no train set.")
        added = [source for source, _ in corpus.decode_pairs(translator, general[:added_count])]
        pairs += self._translate_sources(added)
        detail = f"translated {len(sources):,} sentences of --source and {len(added):,} of --data"
        if reverse_pairs := self._back_translate([target for _, target in (*pairs, *general)]):
            detail += f"; the channel back-translated {len(reverse_pairs):,} targets"
        synthetic = pairs * TEACHER_REPEATS + reverse_pairs
        return TrainingText(synthetic, corpus.encode_pairs(translator, memory), general), detail

    def _back_translate(self, targets: Sequence[TokenIds]) -> list[Pair]:
        """Pair ``targets`` with sources from the teacher's channel, if it has one."""
        translator, dev = self._translator, self._held_out["valid"]
        if not (reverse := load_reverse_model(translator.ensemble, self._decoding, self._log)):
            return []
        lines = list(dict.fromkeys(map(translator.decode, targets)))
        dev_pairs = zip(dev.sources, dev.references[0])
        pairs = back_translate(reverse, lines, dev_pairs, self._filter, self._work_directory)
        return corpus.encode_pairs(translator, pairs)

    def _translate_sources(self, lines: Sequence[str]) -> list[Pair]:
        """Return the teacher's usable translations of ``lines``, which are cached in shards."""
        system_digest = hash_system(self._translator.ensemble, self._decoding)
        prefix = self._work_directory / "teacher"
        pairs = translate_shards(self._translate_shard, lines, SHARD_LINES, prefix, system_digest)
        ratio = sum(len(y) for _, y in pairs) / max(sum(len(x) for x, _ in pairs), 1)
        unknown_id = self._translator.ensemble.target_dictionary.unk()
        return [
            (x, y) for x, y in pairs if y and unknown_id not in y and not is_degenerate(y, x, ratio)
        ]

    def _translate_shard(self, lines: Sequence[str]) -> list[Pair]:
        pipeline = build_pipeline(self._translator.ensemble, self._decoding)
        usable = corpus.encode_sources(self._translator, lines)
        nbest = pipeline.translate(list(usable.values()), texts=list(usable))
        return [(ids, list(map(int, row[0].ids))) for ids, row in zip(usable.values(), nbest)]

    def _tune_plain_settings(self, translator: TextTranslator) -> DecodingConfig:
        """Return the best settings on dev that need no other model, with the teacher's glossary."""
        glossary = {name: getattr(self._decoding, name) for name in GLOSSARY_SETTINGS}
        settings = self._search.select_plain_settings(translator.ensemble, self._held_out["valid"])
        return DecodingConfig(**settings, **glossary)

    def _score_system(self, translator: TextTranslator, decoding: DecodingConfig) -> dict[str, Any]:
        cache = TranslationCache(self._work_directory)
        dev, test = (
            cache.score_system(translator, decoding, self._held_out.get(x))
            for x in ("valid", "test")
        )
        return (dev or {}) | {"test": test}

    def _compute_share(self, *stages: dict[str, Any]) -> dict[str, Any]:
        """Compare the gains of the teacher and the student over the first of ``stages``."""
        metric, name = self._search.tuning.metric, "test" if "test" in self._held_out else "valid"
        start, teacher, student = ((stage["test"] or stage)[metric] for stage in stages)
        return {
            "set": name,
            "metric": metric,
            "system_gain": teacher - start,
            "student_gain": student - start,
        }

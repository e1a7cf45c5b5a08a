"""Selects the data mix and the length of fine-tuning by translation scores on the dev set.

Fine-tuning runs in rounds. Each one continues from the best model so far, and is discarded unless
it improves the dev score.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..decoding.config import DecodingConfig
from ..decoding.ensemble import CheckpointEnsemble
from ..evaluation.statistics import METRICS
from ..inference.text_translator import TextTranslator
from ..io.digest import compute_digest
from ..io.files import read_json, write_json
from ..models.validation_sample import Pair
from ..text.data_directory import DataDirectory
from ..tuning.dev_set import DevSet, RawSet, encode_raw_set
from ..tuning.selection import compute_metrics, compute_objective
from ..tuning.trials import TrialRunner
from ..tuning.tune import TuningConfig
from .directory import hash_system
from .fine_tuning import BATCH_TOKENS, fine_tune
from .progress import StageRecord, describe_scores
from .training import Trainer, get_update_count

logger = logging.getLogger(__name__)

MIN_UPDATES, MAX_UPDATES = 30, 10_000  # of one round
MIN_GENERAL_PAIRS = 1000
LENPENS = 1.0, 0.7, 1.4, 0.3, 2.0  # in the order of TrialRunner.lenpens: by their distance from 1
RETRY_LEARNING_RATE_SCALE = 0.25
# Rounds are compared without loops. A few of them can hide a gain, and a channel rejects them.
NO_REPEAT_NGRAM_SIZE = 4
MAX_SCORE = 99.99  # of any metric: no round could improve on it


class TrainingText(NamedTuple):
    synthetic: list[Pair]
    memory: list[Pair]
    general: list[Pair]  # those most like the domain come first


class Mix(NamedTuple):
    name: str
    synthetic_repeats: int
    memory_repeats: int
    general_ratio: float  # general pairs for each in-domain one, repeats included
    epoch_count: float
    learning_rate_scale: float = 1.0
    max_rounds: int = 1
    max_dropout: float = 1.0

    def select_pairs(self, text: TrainingText) -> list[Pair]:
        """Return the training set, which is empty if ``text`` has none of the in-domain pairs."""
        domain = text.synthetic * self.synthetic_repeats + text.memory * self.memory_repeats
        general_count = self.count_general_pairs(len(text.synthetic), len(text.memory))
        return domain and domain + text.general[:general_count]

    def count_general_pairs(self, synthetic_count: int, memory_count: int) -> int:
        domain_count = synthetic_count * self.synthetic_repeats + memory_count * self.memory_repeats
        return max(round(self.general_ratio * domain_count), MIN_GENERAL_PAIRS)

    def count_updates(self, token_count: float) -> int:
        """Return the length of a round whose training set has ``token_count`` tokens."""
        update_count = round(self.epoch_count * token_count / BATCH_TOKENS)
        return min(max(update_count, MIN_UPDATES), MAX_UPDATES)


FORWARD_MIXES = (
    Mix("all text", 1, 3, 0.6, 3, max_rounds=2),
    Mix("real pairs", 0, 2, 1.0, 1, 0.25),
)
REVERSE_MIXES = (Mix("real pairs", 0, 3, 1.0, 1.5),)


@dataclass(frozen=True)
class FineTuningSearch:
    """``flags`` are passed to each ``fairseq-train``; ``tuning`` names the metric."""

    trainer: Trainer
    flags: Sequence[str]
    tuning: TuningConfig

    def run_stage(
        self,
        stage: StageRecord,
        original: TextTranslator,
        text: TrainingText,
        dev: RawSet,
        mixes: Sequence[Mix],
    ) -> TextTranslator | None:
        """Return the best model, or None if it is ``original``, and describe it in ``stage``."""
        best, stage["rounds"] = self.run_rounds(original, text, dev, mixes)
        kept = [f"{x['updates']:,} updates on {x['mix']}" for x in stage["rounds"] if x["kept"]]
        stage["kept"], stage["detail"] = bool(kept), ", then ".join(kept) or "no gain on dev"
        return best

    def select_plain_settings(self, ensemble: CheckpointEnsemble, dev: RawSet) -> dict[str, Any]:
        """Return the best ``lenpen`` and ``no_repeat_ngram_size`` for ``ensemble`` on ``dev``."""
        encoded_dev = encode_raw_set(ensemble, dev, DecodingConfig())
        results = {
            x: self._evaluate_model(ensemble, encoded_dev, x) for x in (0, NO_REPEAT_NGRAM_SIZE)
        }
        size = max(results, key=lambda x: float(METRICS[self.tuning.metric](results[x][0])))
        return {"lenpen": results[size][1], "no_repeat_ngram_size": size}

    def run_rounds(
        self, original: TextTranslator, text: TrainingText, dev: RawSet, mixes: Sequence[Mix]
    ) -> tuple[TextTranslator | None, list[dict[str, Any]]]:
        """Return the best model, or None if it is ``original``, and a record of each round.

        Each of ``mixes`` repeats while it gains. If the first round loses, it is retried at a lower
        learning rate.
        """
        encoded_dev = encode_raw_set(original.ensemble, dev, DecodingConfig())
        baseline, _ = self._evaluate_model(original.ensemble, encoded_dev)
        best, best_score = original, self._compute_objective(baseline, baseline)
        logger.info("before fine-tuning: %s", describe_scores(compute_metrics(baseline)))
        rounds: list[dict[str, Any]] = []
        queue, scale = [mix for mix in mixes if mix.select_pairs(text)], 1.0
        while queue and best_score < MAX_SCORE:
            mix = queue.pop(0)
            pairs = mix.select_pairs(text)
            token_count = sum(max(map(len, pair)) + 1 for pair in pairs)
            update_count = get_update_count(self.flags, mix.count_updates(token_count))
            paths = fine_tune(
                original.ensemble,
                pairs,
                update_count,
                self.trainer,
                initial_paths=best.ensemble.paths,
                learning_rate_scale=scale * mix.learning_rate_scale,
                max_dropout=mix.max_dropout,
                flags=self.flags,
            )
            candidate = load_translator(paths, original.data, original.ensemble)
            totals, lenpen = self._evaluate_model(candidate.ensemble, encoded_dev)
            score = self._compute_objective(totals, baseline)
            record = {"mix": mix.name, "pairs": len(pairs), "updates": update_count}
            rounds.append(
                record | {"kept": score > best_score, "lenpen": lenpen} | compute_metrics(totals)
            )
            logger.info("%d updates on %s: %s", update_count, mix.name, describe_scores(rounds[-1]))
            if score > best_score:
                best, best_score = candidate, score
                queue[:0] = [mix._replace(max_rounds=mix.max_rounds - 1)] * (mix.max_rounds > 1)
            elif len(rounds) == 1:
                queue, scale = [mix, *queue], RETRY_LEARNING_RATE_SCALE
        return None if best is original else best, rounds

    def _compute_objective(self, totals: np.ndarray, baseline: np.ndarray) -> float:
        return float(compute_objective(totals, baseline, self.tuning.metric))

    def _evaluate_model(
        self,
        ensemble: CheckpointEnsemble,
        dev: DevSet,
        no_repeat_ngram_size: int = NO_REPEAT_NGRAM_SIZE,
    ) -> tuple[np.ndarray, float]:
        """Return the dev set's summed statistics under the best length penalty, and its value."""
        max_length = min(2 * max(map(len, dev.targets)) + 10, 10_000)
        config = DecodingConfig(max_length=max_length, no_repeat_ngram_size=no_repeat_ngram_size)
        digest = compute_digest(
            hash_system(ensemble, config), dev.sources, dev.evaluator.references, LENPENS
        )
        path = self.trainer.work_directory / f"dev-{digest}.json"
        if not path.exists():
            runner = TrialRunner(ensemble, config, dev, LENPENS, self.tuning.workers)
            write_json(path, {"dev": {"totals": runner.evaluate_point((0.0, 0.0)).sum(1).tolist()}})
        totals = np.array(read_json(path, "dev", "dynfusion adapt")["totals"])
        index = METRICS[self.tuning.metric](totals).argmax()
        return totals[index], LENPENS[index]


def load_translator(
    paths: Sequence[str], data: DataDirectory, like: CheckpointEnsemble
) -> TextTranslator:
    """Load the checkpoints ``paths`` with the device, precision and batch size of ``like``."""
    is_cpu = like.device.type == "cpu"
    return TextTranslator(
        paths,
        data,  # type: ignore[arg-type]
        cpu=is_cpu,
        precision=like.precision,
        batch_size=like.batch_size,
    )

"""Score several systems on one test set, and test their significance against baselines."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from ..errors import InputError
from ..text.tokenization_levels import describe_format_mismatch
from . import statistics
from .bootstrap import (
    DEFAULT_SAMPLE_COUNT,
    DEFAULT_SEED,
    compute_confidence_interval,
    compute_p_value,
    resample,
)
from .metrics import Evaluator


@dataclass
class SystemScores:
    """The scores of one system, averaged over its runs.

    `p_values` and `intervals` (95% confidence) are indexed ``[baseline][metric]``.
    """

    name: str
    bleu: float
    ribes: float
    chrf: float
    length_ratio: float
    runs: int
    p_values: dict[str, dict[str, float]] = field(default_factory=dict)
    intervals: dict[str, dict[str, tuple[float, float]]] = field(default_factory=dict)
    term_accuracy: float | None = None  # the percentage of `Comparison.terms` that it uses


@dataclass
class Comparison:
    """The result of ``dynfusion score``. ``dataclasses.asdict`` returns its JSON form."""

    systems: list[SystemScores]
    baselines: list[str]
    sentences: int
    samples: int
    seed: int
    signatures: dict[str, str]
    terms: int | None = None  # the occurrences of glossary terms in the sources


def compare(
    evaluator: Evaluator,
    systems: Mapping[str, Sequence[str] | Sequence[Sequence[str]]],
    baselines: Sequence[str] | None = None,
    samples: int = DEFAULT_SAMPLE_COUNT,
    seed: int = DEFAULT_SEED,
    as_is: bool = False,
) -> Comparison:
    """Score each of `systems`, and test it against `baselines` (default: the first system).

    A system is a list of hypotheses, or one such list per training run. Raise `InputError` if its
    text format differs from that of the references, unless `as_is` is set.
    """
    names = list(systems)
    baselines = names[:1] if baselines is None else list(baselines)
    for baseline in baselines:
        if baseline not in systems:
            raise InputError(f"the baseline {baseline!r} is not a system; choose from {names}.")
    scores, system_statistics = [], []
    for name in tqdm(names, "scoring", unit="system", delay=2, leave=False, disable=None):
        runs = _get_runs(systems[name])
        system_statistics.append(np.stack([evaluator.statistics(run) for run in runs]))
        if not as_is:
            _validate_format(name, runs, evaluator)
        scores.append(_compute_mean_scores(name, system_statistics[-1].sum(axis=1)))
    if len(names) < 2:
        baselines = []
    if baselines:
        _add_significance_tests(
            scores, dict(zip(names, resample(system_statistics, samples, seed))), baselines
        )
    return Comparison(scores, baselines, len(evaluator), samples, seed, evaluator.signatures)


def _get_runs(system: Sequence) -> Sequence[Sequence[str]]:
    return system if system and not isinstance(system[0], str) else [system]


def _compute_mean_scores(name: str, sums: np.ndarray) -> SystemScores:
    scores = {key: float(metric(sums).mean()) for key, metric in statistics.METRICS.items()}
    ratio = float(statistics.compute_length_ratio(sums).mean())
    return SystemScores(
        name, scores["bleu"], scores["ribes"], scores["chrf"], ratio, runs=len(sums)
    )


def _add_significance_tests(
    systems: Sequence[SystemScores],
    resampled: Mapping[str, Mapping[str, np.ndarray]],
    baselines: Sequence[str],
) -> None:
    for system in systems:
        for baseline in baselines:
            if baseline != system.name:
                scores, baseline_scores = resampled[system.name], resampled[baseline]
                system.p_values[baseline] = {
                    metric: compute_p_value(scores[metric], baseline_scores[metric])
                    for metric in scores
                }
                system.intervals[baseline] = {
                    metric: compute_confidence_interval(scores[metric], baseline_scores[metric])
                    for metric in scores
                }


def _validate_format(name: str, runs: Sequence[Sequence[str]], evaluator: Evaluator) -> None:
    for run in runs:
        mismatches = [
            describe_format_mismatch(run, lines, evaluator.lowercase)
            for lines in evaluator.references
        ]
        if all(mismatches):
            raise InputError(
                f"{name} is {mismatches[0]}, so its scores would be wrong. Convert both to the "
                "same format. --data DIR detokenizes a fairseq-generate log written without "
                "--remove-bpe; --as-is scores the text unchanged."
            )

"""What ``dynfusion tune`` and ``dynfusion rerank`` print."""

from __future__ import annotations

import itertools
import shlex

from ..decoding.config import as_tuple
from ..io.tables import render_table
from .lm_metrics import LMMetrics
from .reranking import RerankerWeights
from .selection import Gain
from .trials import Trial
from .tune import TuningResult

TITLES = {"bleu": "BLEU", "chrf": "chrF2", "ribes": "RIBES"}
_SCORES = (*TITLES.values(), "Length ratio")
_HEADER = ("", "Shallow weight", "ILM weight", "Length penalty", *_SCORES)


def format_tuning_table(tuning: TuningResult) -> str:
    """Each set of weights at its best length penalty; the chosen set at every penalty."""
    rows = []
    for _, group in itertools.groupby(tuning.trials, lambda t: (t.shallow_weight, t.ilm_weight)):
        trials = list(group)
        if tuning.best not in trials:
            trials = [max(trials, key=lambda t: (getattr(t, tuning.metric), -abs(t.lenpen - 1)))]
        rows += [_format_row(trial, "*" * (trial == tuning.best)) for trial in trials]
    if tuning.decoding.reranks:
        label = "with the channel" if tuning.decoding.channel_model else "reranked"
        rows.append(_format_row(tuning.best, f"* {label}"))
    notes = [
        f"* {_describe_selection(tuning.metric, tuning.sentences)}; searches: {tuning.searches}",
        f"{describe_gain(tuning.expected_gain)} over the untuned model",
        *map(describe_lm, tuning.lms),
        *_format_signatures(tuning.signatures),
    ]
    if "channel" in tuning.stages and not tuning.decoding.channel_model:
        notes.insert(1, "the channel model gained nothing, and is left out")
    flags = " ".join(map(_quote_argument, tuning.fairseq_flags))
    return f"{render_table(_HEADER, rows, 'text', notes)}\n\nfairseq-generate flags: {flags}"


def format_reranker_table(result: RerankerWeights) -> str:
    """The dev set's scores before and after reranking, and the weights."""
    rows = [
        ["first in the list", *_format_scores(result.before)],
        ["reranked", *_format_scores(result.after)],
    ]
    notes = [
        f"{_describe_selection(result.metric, result.sentences)}; candidates: {result.candidates}",
        describe_gain(result.expected_gain),
        *(
            f"weight of {name}: {weight:.4g}  {result.scorers.get(name, '')}"
            for name, weight in result.weights.items()
        ),
        *_format_signatures(result.signatures),
    ]
    return render_table(("Dev set", *_SCORES), rows, "text", notes)


def describe_gain(gains: dict[str, Gain]) -> str:
    parts = (
        f"{gain.mean:+.2f} {TITLES[name]} (95% interval {gain.low:+.2f} to {gain.high:+.2f})"
        for name, gain in gains.items()
    )
    return f"cross-validated on the dev set: {' and '.join(parts)}"


def describe_lm(lm: LMMetrics) -> str:
    metrics = []
    if lm.perplexity is not None:
        metrics.append(f"perplexity {lm.perplexity:.2f} a token")
    if lm.oov_rate is not None:
        metrics.append(f"OOV rate {lm.oov_rate:.2%} of {lm.units}")
    return f"{lm.role} LM {lm.name}: {', '.join(metrics) or 'has its own tokenizer'}"


def _describe_selection(metric: str, sentences: int) -> str:
    return f"chosen for {TITLES[metric]} on resamples of {sentences} sentences, losing no chrF"


def _format_row(trial: Trial, mark: str) -> list[str]:
    settings = trial.shallow_weight, trial.ilm_weight, trial.lenpen
    cells = (" ".join(str(float(value)) for value in as_tuple(setting)) for setting in settings)
    return [mark, *cells, *_format_scores(vars(trial))]


def _format_scores(scores: dict[str, float]) -> list[str]:
    return [*(f"{scores[name]:.2f}" for name in TITLES), f"{scores['length_ratio']:.3f}"]


def _format_signatures(signatures: dict[str, str]) -> list[str]:
    return [f"{TITLES[name]}: {signature}" for name, signature in signatures.items()]


def _quote_argument(argument: str) -> str:
    """Quote for a shell. Around a Python dictionary, use double quotes where they are safe."""
    is_safe = "'" in argument and not set(argument) & set('"$`\\!')
    return f'"{argument}"' if is_safe else shlex.quote(argument)

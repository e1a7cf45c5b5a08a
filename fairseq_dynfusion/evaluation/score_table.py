"""Format a `Comparison` as tables, with significance markers and metric signatures."""

from __future__ import annotations

from ..io.tables import render_table
from .comparison import Comparison, SystemScores
from .statistics import METRICS

SIGNIFICANCE_LEVEL = 0.05

_TITLES = {"bleu": "BLEU", "ribes": "RIBES", "chrf": "chrF2"}


def score_table(comparison: Comparison, style: str = "text") -> str:
    """Render the scores, then each gain over the first baseline with its 95% interval.

    The p-value columns refer to the first baseline; the significance markers cover all baselines.
    """
    header = ["System", *(_TITLES[metric] + " " for metric in METRICS), "Length ratio"]
    header += ["Terms (%)"] if comparison.terms else []
    rows = [_format_row(comparison, system) for system in comparison.systems]
    if not comparison.baselines:
        return render_table(header, rows, style, _format_notes(comparison))
    scores_table = render_table(
        [*header, *(f"p ({_TITLES[metric]})" for metric in METRICS)], rows, style
    )
    baseline = next(
        system for system in comparison.systems if system.name == comparison.baselines[0]
    )
    header = [
        f"Gain over {baseline.name}",
        *(f"{_TITLES[metric]} [95% interval]" for metric in METRICS),
    ]
    rows = [
        [system.name, *(_format_gain(system, baseline, metric) for metric in METRICS)]
        for system in comparison.systems
        if system is not baseline
    ]
    return f"{scores_table}\n\n{render_table(header, rows, style, _format_notes(comparison))}"


def _format_score(comparison: Comparison, system: SystemScores, metric: str) -> str:
    """Format a score, followed by the marker of each baseline that it beats significantly."""
    markers = "".join(
        _get_marker(index)
        for index, baseline in enumerate(comparison.baselines)
        if baseline in system.p_values and system.p_values[baseline][metric] < SIGNIFICANCE_LEVEL
    )
    return f"{getattr(system, metric):.2f}{markers:<{max(len(comparison.baselines), 1)}}"


def _format_notes(comparison: Comparison) -> list[str]:
    """Return the legend of the significance markers, and the signature of each metric."""
    legend = [
        (
            f"{_get_marker(index)} better than {baseline} at p < {SIGNIFICANCE_LEVEL} (one-sided "
            f"paired bootstrap, {comparison.samples} samples, seed {comparison.seed})"
        )
        for index, baseline in enumerate(comparison.baselines)
    ]
    if comparison.terms:
        legend.append(f"Terms: of {comparison.terms:,} occurrences of glossary terms in the source")
    return legend + [f"{_TITLES[name]}: {text}" for name, text in comparison.signatures.items()]


def _format_row(comparison: Comparison, system: SystemScores) -> list[str]:
    row = [system.name, *(_format_score(comparison, system, metric) for metric in METRICS)]
    row.append(f"{system.length_ratio:.3f}")
    if comparison.terms:
        row.append(f"{system.term_accuracy:.1f}")
    if comparison.baselines:
        p_values = system.p_values.get(comparison.baselines[0])
        row += [f"{max(p_values[metric], 1e-4):.4f}" if p_values else "" for metric in METRICS]
    return row


def _format_gain(system: SystemScores, baseline: SystemScores, metric: str) -> str:
    low, high = system.intervals[baseline.name][metric]
    return f"{getattr(system, metric) - getattr(baseline, metric):+.2f} [{low:+.2f}, {high:+.2f}]"


def _get_marker(index: int) -> str:
    return "*†‡"[index] if index < 3 else f"({index + 1})"

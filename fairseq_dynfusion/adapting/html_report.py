"""Renders ``report.html``: both domains' scores, and the sentences that changed most."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..analysis.report import render_template
from ..evaluation.statistics import chrf
from ..tuning.dev_set import RawSet
from ..tuning.tables import TITLES
from .summary import ADAPTED, PLAIN, build_stage_table, describe_result, get_scores

EXAMPLE_COUNT = 10  # of improved sentences, and of worsened ones
_SET_TITLES = {"test": "Domain test set", "valid": "Domain dev set", "general": "General text"}


class Example(NamedTuple):
    line_number: int
    source: str
    reference: str
    before: str
    after: str
    change: float  # of sentence-level chrF


def render_report(
    report: dict[str, Any],
    sets: Mapping[str, RawSet],
    outputs: Mapping[str, Mapping[str, Sequence[str]]],
) -> str:
    """Return the page. ``outputs[set][system]`` are the translations of ``sets[set]``."""
    names = [name for name in _SET_TITLES if name in sets]
    scores = {name: [get_scores(report, name, x) for x in (PLAIN, ADAPTED)] for name in names}
    examples = _rank_examples(sets[names[0]], outputs[names[0]]) if names else []
    return render_template(
        "adaptation.html",
        scores=scores,
        sentence_counts={name: len(sets[name].sources) for name in names},
        set_titles=_SET_TITLES,
        metric_titles=TITLES,
        table=build_stage_table(report),
        notes=describe_result(report),
        examples={
            "Most improved": [x for x in examples[::-1] if x.change > 0][:EXAMPLE_COUNT],
            "Most worsened": [x for x in examples if x.change < 0][:EXAMPLE_COUNT],
        },
    )


def _rank_examples(pairs: RawSet, outputs: Mapping[str, Sequence[str]]) -> list[Example]:
    """Return all sentences, from the most worsened to the most improved."""
    before, after = outputs[PLAIN], outputs[ADAPTED]
    old, new = (chrf(pairs.evaluator.statistics(x, ribes=False)) for x in (before, after))
    rows = zip(pairs.sources, pairs.references[0], before, after, (new - old).tolist())
    return sorted((Example(i, *row) for i, row in enumerate(rows, 1)), key=lambda x: x.change)

"""Formats the report of ``dynfusion adapt`` as sentences and one table."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..decoding.config import as_tuple
from ..evaluation.score_table import SIGNIFICANCE_LEVEL
from ..io.tables import render_table
from ..tuning.tables import TITLES

PLAIN, CONTROL, ADAPTED = "plain", "length-penalty-tuned", "adapted"  # the compared systems
UNROUTED = "adapted-without-routing"
ROUTING_STAGE = "routing"

SET_LABELS = {"valid": "Dev", "test": "Test", "general": "General"}
_SYSTEM_LABELS = {PLAIN: "plain model", CONTROL: "plain, length penalty tuned"}
_WEIGHT_LABELS = {
    "shallow_weight": "LM",
    "ilm_weight": "internal LM",
    "channel_weight": "channel",
    "rerank_lm_weight": "reranking LM",
    "rerank_ilm_weight": "reranking internal LM",
    "length_bonus": "length bonus",
    "lenpen": "length penalty",
}

type Scores = dict[str, Any] | None  # has a value, or None, for each key of TITLES


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def format_summary(report: dict[str, Any]) -> str:
    """Return the sentences that describe the result, followed by the table of stages."""
    return "\n".join([*describe_result(report), "", render_table(*build_stage_table(report))])


def get_scores(report: dict[str, Any], set_name: str, system: str) -> Scores:
    """Return the scores of ``system`` on a key of ``SET_LABELS``, if they were measured."""
    systems = report[set_name]["systems"] if report.get(set_name) else ()
    return next((scores for scores in systems if scores["name"] == system), None)


def build_stage_table(report: dict[str, Any]) -> Table:
    """Return a row for the plain model, for each stage, and for the total gain."""

    def get_system_scores(system: str) -> dict[str, Scores]:
        return {name: get_scores(report, name, system) for name in SET_LABELS}

    plain, adapted = get_system_scores(PLAIN), get_system_scores(ADAPTED)
    stages = [stage for stage in report["stages"] if stage["name"] != PLAIN]
    scores = [{"valid": x, "test": x.get("test"), "general": None} for x in stages[:-1]]
    kept_indices = [i for i, x in enumerate(stages[:-1]) if x["kept"] and x["bleu"] is not None]
    if kept_indices:  # the last kept stage is the adapted system without routing
        scores[kept_indices[-1]]["general"] = get_scores(report, "general", UNROUTED)
    columns = [(name, metric) for name in SET_LABELS if plain[name] for metric in TITLES]
    if plain["test"]:
        columns = [(name, x) for name, x in columns if name == "test" or x == "bleu"]

    def format_scores(row: dict[str, Any]) -> list[str]:
        values = (row[name] and row[name].get(metric) for name, metric in columns)
        return ["" if value is None else f"{value:.2f}" for value in values]

    rows = [[_SYSTEM_LABELS[PLAIN], "", *format_scores(plain)]]
    for stage, row in zip(stages, [*scores, adapted]):
        name = stage["name"] + " (not kept)" * (not stage["kept"])
        if row is adapted:
            parts = [ROUTING_STAGE] * stage["kept"] + ["memory"] * bool(report["memory"])
            name = f"published, with {' and '.join(parts)}" if parts else "published"
        rows.append([name, f"{stage['seconds']:.0f}", *format_scores(row)])
    gains = (f"{adapted[name][x] - plain[name][x]:+.2f}" for name, x in columns)  # type: ignore[index]
    rows.append(["total gain", f"{sum(stage['seconds'] for stage in stages):.0f}", *gains])
    return Table(["Stage", "Seconds", *(f"{SET_LABELS[x]} {TITLES[m]}" for x, m in columns)], rows)


def describe_result(report: dict[str, Any]) -> list[str]:
    lines = list(report.get("skipped", ()))
    if lm := report.get("lm"):
        kind = {"ngram": "an n-gram", "neural": "a neural"}[lm["kind"]]
        lines.append(f"Built {kind} LM from {lm['kept']:,} of {lm['read']:,} lines.")
    lines += [f"{x['name']}: {x['detail']}." for x in report["stages"] if x.get("detail")]
    if dev := report["valid"]:
        lines.append(
            f"The {dev['sentences']:,} dev sentences selected the system, so their scores are "
            "optimistic."
        )
    else:
        lines.append("There was no --valid set, so the weights are untuned defaults.")
    lines += [_describe_weights(report), *_describe_routes(report)]
    if names := report.get("downloads"):
        lines.append(
            f"Once moved, the directory downloads {' and '.join(names)} from Hugging Face."
        )
    if gains := report.get("distillation"):
        lines.append(_describe_distillation(gains))
    return [*lines, *_describe_test_gains(report["test"])]


def _describe_weights(report: dict[str, Any]) -> str:
    decoding = report["decoding"]
    if report["kept"] != ADAPTED:
        penalty = f", with a length penalty of {decoding['lenpen']:g}" * (report["kept"] == CONTROL)
        return f"Adapting gained nothing on --valid, so the plain model is kept{penalty}."
    weights = [
        f"{title} {' and '.join(f'{value:g}' for value in as_tuple(decoding[name]))}"
        for name, title in _WEIGHT_LABELS.items()
        if any(as_tuple(decoding[name]))
    ]
    return f"Weights: {', '.join(weights or ['length penalty 0'])}."


def _describe_distillation(gains: dict[str, Any]) -> str:
    system, student = gains["system_gain"], gains["student_gain"]
    share = f" ({student / system:.0%})" if min(system, student) > 0 else ""
    return (
        f"Over its translator alone, the whole system gains {system:+.2f} "
        f"{TITLES[gains['metric']]} on the {SET_LABELS[gains['set']].lower()} set, and the student "
        f"{student:+.2f}{share}."
    )


def _describe_routes(report: dict[str, Any]) -> list[str]:
    routing, memory = report["routing"], report["memory"]
    if routing["enabled"]:
        lines = [
            f"Routing: the adapted system takes {routing['domain_fraction']:.0%} of held-out "
            f"domain sentences and {routing['general_fraction']:.0%} of general ones."
        ]
    else:
        lines = [f"No routing: {routing['reason']}."]
    if not report["general"]:
        lines.append("General text is not measured: --data has no valid set; give --general.")
    if memory:
        count = memory["test_matches"]
        matches = "" if count is None else f"; exact matches in --test: {count:,}"
        lines.append(f"Memory entries: {memory['entries']:,}{matches}.")
    return lines


def _describe_test_gains(test: dict[str, Any] | None) -> list[str]:
    if test is None:
        return ["There was no --test set, so the gain on unseen text is not measured."]
    *baselines, adapted = test["systems"]
    lines = []
    for baseline in baselines:
        p_values = adapted["p_values"][baseline["name"]]
        gains = (
            f"{adapted[name] - baseline[name]:+.2f} {TITLES[name]} (p = {p_values[name]:.4f})"
            for name in ("bleu", "chrf")
        )
        caveat = "; not significant" * (p_values["bleu"] >= SIGNIFICANCE_LEVEL)
        lines.append(f"Gain over {_SYSTEM_LABELS[baseline['name']]}: {', '.join(gains)}{caveat}.")
    return lines

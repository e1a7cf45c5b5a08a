"""Aggregate results into table rows, averaged over seeds, and merge them with stored rows."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from ..errors import InputError
from ..evaluation.comparison import Comparison, compare
from ..evaluation.metrics import Evaluator
from . import DEFAULT_BASELINES

Result = dict[str, Any]  # one seed of one system
Row = dict[str, Any]
Rows = dict[str, Row]  # by "DIRECTION VOCABULARY SYSTEM"

# Result key -> metric, for the significance tests at each tokenization level.
TOKENIZED_METRICS = {"bleu": "bleu", "ribes": "ribes"}
DETOKENIZED_METRICS = {"sacrebleu": "bleu", "chrf": "chrf"}

_SEED_DEPENDENT_ARGUMENTS = re.compile(r"\.[0-9a-f]{10}\b|--seed \d+")


def build_rows(results: Iterable[Result], baselines: Sequence[str] | None = None) -> Rows:
    """Return one row per system, with scores and p-values but no corpus text.

    Each p-value stores its baseline row's ``id``. ``baselines`` defaults to those of the recipes.
    """
    groups: dict[str, dict[int, Result]] = {}
    for result in results:
        key = " ".join(result[name] for name in ("direction", "vocabulary", "system"))
        if groups.setdefault(key, {}).setdefault(result["seed"], result) != result:
            raise InputError(
                f"two results differ for seed {result['seed']} of {key}; pass only one."
            )
    runs = {key: [group[seed] for seed in sorted(group)] for key, group in groups.items()}
    if baselines is None:
        baselines = collect_baselines(run for seed_results in runs.values() for run in seed_results)
    rows = {key: _build_row(key, seed_results, baselines) for key, seed_results in runs.items()}
    for direction in {row["direction"] for row in rows.values()}:
        keys = [key for key, row in rows.items() if row["direction"] == direction]
        _add_significance_tests(rows, {key: runs[key] for key in keys})
    return rows


def collect_baselines(records: Iterable[Row | Result]) -> list[str]:
    """Return the baseline names of ``records``, in order and without duplicates."""
    names = (name for record in records for name in record.get("baselines", DEFAULT_BASELINES))
    return list(dict.fromkeys(names))


def find_baseline_keys(rows: Rows, row: Row, names: Iterable[str]) -> dict[str, str]:
    """Return each baseline's key: in the vocabulary of ``row``, else in that of its translator."""
    vocabularies = row["vocabulary"].split("+")[0], row["vocabulary"]
    keys = ((name, f"{row['direction']} {v} {name}") for name in names for v in vocabularies)
    return {name: key for name, key in keys if key in rows and name != row["system"]}


def merge_rows(old_rows: Rows, new_rows: Rows) -> Rows:
    """Merge ``new_rows`` over ``old_rows``, dropping p-values whose baseline row was replaced."""
    test_sets = {row["direction"]: row["test_set"] for row in new_rows.values()}
    for key, row in old_rows.items():
        if "test_set" in row and test_sets.get(row["direction"]) not in (None, row["test_set"]):
            raise InputError(f"--data contains {key} on another test set; pass a new file.")
    rows = {**old_rows, **new_rows}
    for key, row in rows.items():
        if key in old_rows and old_rows[key]["id"] == row["id"]:
            row["p"] = {**old_rows[key]["p"], **row["p"]}
    for row in rows.values():
        ids = {name: rows[k]["id"] for name, k in find_baseline_keys(rows, row, row["p"]).items()}
        row["p"] = {name: p for name, p in row["p"].items() if p["id"] == ids.get(name)}
    return dict(sorted(rows.items()))


def _build_row(key: str, seed_results: Sequence[Result], baselines: Sequence[str]) -> Row:
    first = seed_results[0]
    # A result of the shell pipeline lacks the command of an LM to which tuning gave no weight.
    commands = max((run["commands"] for run in seed_results), key=len)
    expected = _normalize_commands(commands)
    if any(_normalize_commands(run["commands"]) - expected for run in seed_results):
        raise InputError(f"the seeds of {key} ran with different settings; run them all again.")
    metrics = [run["figures"] for run in seed_results]
    runs = [{"seed": x["seed"], **x["figures"], **_get_tuned_values(x)} for x in seed_results]
    return {
        **{name: first[name] for name in ("direction", "vocabulary", "system", "title", "order")},
        "id": _hash_lines([run["hypotheses"] for run in seed_results]),
        "test_set": _hash_lines(first["references"]),
        "split": first.get("split", "test"),
        "baselines": list(baselines),
        "devices": sorted({run["device"] for run in seed_results if run.get("device")}),
        "signatures": {},
        "mean": {name: _compute_mean([x.get(name) for x in metrics]) for name in metrics[0]},
        "p": {},
        "runs": runs,
        "commands": commands,
    }


def _normalize_commands(commands: dict[str, str]) -> set[str]:
    return {_SEED_DEPENDENT_ARGUMENTS.sub("", command) for command in commands.values()}


def _hash_lines(lines: Sequence[Any]) -> str:
    return hashlib.sha256(json.dumps(lines).encode()).hexdigest()[:10]


def _compute_mean(values: Sequence[Any]) -> float | None:
    return None if None in values else round(fmean(values), 4)


def _get_tuned_values(run: Result) -> dict[str, Any]:
    """Return the numeric decoding settings of ``run``, omitting paths."""

    def is_numeric(value: Any) -> bool:
        if isinstance(value, list):
            return bool(value) and all(map(is_numeric, value))
        return isinstance(value, (int, float))

    return {name: value for name, value in run["decoding"].items() if is_numeric(value)}


def _add_significance_tests(rows: Rows, runs: Mapping[str, list[Result]]) -> None:
    """Add p-values, confidence intervals and metric signatures to the rows of one direction."""
    tokenized = _compare_systems(rows, runs, {"tokenized": True})
    _record_comparison(rows, tokenized, TOKENIZED_METRICS)
    detokenized = {
        key: [run["natural"] for run in seed_results]
        for key, seed_results in runs.items()
        if all(run.get("natural") for run in seed_results)
    }
    if detokenized:
        scoring, *others = (text["scoring"] for texts in detokenized.values() for text in texts)
        if any(other != scoring for other in others):
            raise InputError("these results use different scoring options; report them separately.")
        is_identical = (
            scoring["tokenized"]
            and not scoring["lowercase"]
            and all(
                run.get("natural") and run[name] == run["natural"][name]
                for seed_results in runs.values()
                for run in seed_results
                for name in ("hypotheses", "references")
            )
        )
        comparison = tokenized if is_identical else _compare_systems(rows, detokenized, scoring)
        _record_comparison(rows, comparison, DETOKENIZED_METRICS)
        for key in detokenized:
            rows[key]["pretokenized"] = scoring["tokenized"]


def _compare_systems(
    rows: Rows, runs: Mapping[str, list[Result]], scoring: dict[str, Any]
) -> Comparison:
    references, *others = {tuple(run["references"]) for seeds in runs.values() for run in seeds}
    if others:
        raise InputError("these results have different test sets; report on each set separately.")
    systems = {key: [run["hypotheses"] for run in seeds] for key, seeds in runs.items()}
    baselines = [key for key in runs if rows[key]["system"] in rows[key]["baselines"]]
    return compare(Evaluator([references], **scoring), systems, baselines)


def _record_comparison(rows: Rows, comparison: Comparison, metrics: Mapping[str, str]) -> None:
    for system in comparison.systems:
        row = rows[system.name]
        row["signatures"].update({x: comparison.signatures[m] for x, m in metrics.items()})
        for name, key in find_baseline_keys(rows, row, row["baselines"]).items():
            if key in system.p_values:
                test = row["p"].setdefault(name, {"id": rows[key]["id"], "intervals": {}})
                for column, metric in metrics.items():
                    test[column] = system.p_values[key][metric]
                    test["intervals"][column] = list(system.intervals[key][metric])

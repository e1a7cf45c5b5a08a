"""Render the details, gains and summary tables of each translation direction."""

import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import InputError, validate_choice
from ..evaluation.bootstrap import DEFAULT_SAMPLE_COUNT
from ..evaluation.score_table import SIGNIFICANCE_LEVEL
from ..io.files import atomic_write, read_json, write_json
from ..io.tables import render_table
from . import VOCABULARIES
from .rows import (
    DETOKENIZED_METRICS,
    TOKENIZED_METRICS,
    Result,
    Row,
    Rows,
    build_rows,
    collect_baselines,
    find_baseline_keys,
    merge_rows,
)

SUBWORD_LABELS = {"word": "words", "bpe": "BPE", "sentencepiece": "pieces"}
METRIC_LABELS = {"bleu": "BLEU", "ribes": "RIBES", "sacrebleu": "sacreBLEU", "chrf": "chrF"}
SIGNIFICANCE_MARKERS = "*†‡§¶#"
DETAIL_COLUMNS = {  # column title -> (result key, divisor, decimal digits)
    "Dev ppl": ("perplexity", 1, 2),
    "Wrong-LM ppl": ("wrong_lm_perplexity", 1, 2),
    "Dev BLEU": ("dev_bleu", 1, 2),
    **{title: (metric, 1, 2) for metric, title in METRIC_LABELS.items()},
    "Length ratio": ("length_ratio", 1, 3),
    "Train min": ("train_seconds", 60, 1),
    "Sentences/s": ("sentences_per_second", 1, 1),
}
TABLE_NAMES = ("details", "gains", "summary")
TEST_DESCRIPTION = f"one-sided paired bootstrap, {DEFAULT_SAMPLE_COUNT:,} samples"

_START_MARKER = re.compile(rf"^(<!-- ({'|'.join(TABLE_NAMES)}) (\S+) -->)", re.MULTILINE)
_MARKED_BLOCK = re.compile(_START_MARKER.pattern + r".*?^(<!-- end -->)", re.MULTILINE | re.DOTALL)
_RESULT_KEYS = "direction vocabulary system seed title order figures decoding commands hypotheses"
_ROW_KEYS = "direction vocabulary system title order id mean p runs"


class TableRenderer:
    """Renders the tables of one ``direction`` in a ``style`` of ``render_table``."""

    def __init__(
        self, rows: Rows, direction: str, style: str, baselines: Sequence[str] | None = None
    ) -> None:
        self.rows_by_key, self.style = rows, style
        self.rows = sorted(
            (row for row in rows.values() if row["direction"] == direction),
            key=lambda row: (row["order"], row["system"], VOCABULARIES.index(row["vocabulary"])),
        )
        if not self.rows:
            raise InputError(f"there are no results for {direction}; run it, or remove its marker.")
        self.titles = {row["system"]: row["title"] for row in self.rows}
        self.split = self.rows[0].get("split", "test")
        numbered_markers = (f"({n})" for n in itertools.count(len(SIGNIFICANCE_MARKERS) + 1))
        markers = itertools.chain(SIGNIFICANCE_MARKERS, numbered_markers)
        self.markers = {  # of the baselines that some row has been tested against
            name: marker
            for name, marker in zip(baselines or collect_baselines(self.rows), markers)
            if any(name in row["p"] for row in self.rows)
        }

    def render_details(self) -> str:
        rows = self.rows
        columns = {
            "System": [row["title"] for row in rows],
            "TM / LM": [_format_vocabulary(row["vocabulary"]) for row in rows],
            "Seeds": [str(len(row["runs"])) for row in rows],
            "Epochs": [", ".join(str(run["epochs"]) for run in row["runs"]) for row in rows],
        }
        for title, (result_key, divisor, digits) in DETAIL_COLUMNS.items():
            if result_key != f"{self.split}_bleu":
                means = (row["mean"].get(result_key) for row in rows)
                columns[title] = [_format_number(mean, digits, divisor) for mean in means]
        for name, marker in self.markers.items():
            for metric in TOKENIZED_METRICS:
                cells = [_format_number(row["p"].get(name, {}).get(metric), 4) for row in rows]
                columns[f"p{marker} ({METRIC_LABELS[metric]})"] = cells
        columns["BLEU by seed"] = [
            ", ".join(_format_number(run["bleu"], 2) for run in row["runs"]) for row in rows
        ]
        columns = {title: cells for title, cells in columns.items() if any(cells)}
        notes = self._describe_scored_text()
        for name, marker in self.markers.items():
            notes.append(f"p{marker} is against: {self.titles[name]}.")
        if "Train min" in columns:
            notes.append(
                "Train min includes a seed's dependencies: earlier rounds, LMs, reverse models."
            )
        if devices := sorted({device for row in rows for device in row.get("devices", [])}):
            notes.append(f"Sentences/s is the decoding speed on {' or '.join(devices)}.")
        signatures = {pair: None for row in rows for pair in row.get("signatures", {}).items()}
        notes += [f"{METRIC_LABELS[metric]}: {signature}" for metric, signature in signatures]
        return render_table(list(columns), list(zip(*columns.values())), self.style, notes)

    def render_gains(self) -> str:
        """Render one row per system and baseline, or "" if no row has confidence intervals."""
        tests = [
            (row, self.rows_by_key[key], row["p"][name])
            for baseline in self.markers
            for row in self.rows
            for name, key in find_baseline_keys(self.rows_by_key, row, [baseline]).items()
            if "intervals" in row["p"].get(name, {})
        ]
        if not tests:
            return ""
        metrics = [m for m in METRIC_LABELS if any(m in test["intervals"] for *_, test in tests)]
        has_multiple_vocabularies = len({row["vocabulary"] for row in self.rows}) > 1
        body = []
        for row, baseline, test in tests:
            suffix = f" ({_format_vocabulary(row['vocabulary'])})" * has_multiple_vocabularies
            gains = (_format_gain(row, baseline, test, metric) for metric in metrics)
            body.append([row["title"] + suffix, baseline["title"], *gains])
        notes = [
            f"Gains on the {self.split} set, each with its 95% interval over sentences.",
            f"* p < {SIGNIFICANCE_LEVEL} ({TEST_DESCRIPTION}).",
        ]
        header = ["System", "Against", *(METRIC_LABELS[metric] for metric in metrics)]
        return render_table(header, body, self.style, notes)

    def render_summary(self) -> str:
        """Render the thesis's tables 6.1 and 6.2: a row per system, two columns per vocabulary."""
        columns = [v for v in VOCABULARIES if any(row["vocabulary"] == v for row in self.rows)]
        cells = {(row["system"], row["vocabulary"]): row for row in self.rows}
        header, body = ["TM / LM"], [[title] for title in self.titles.values()]
        for vocabulary in columns:
            header += [f"{_format_vocabulary(vocabulary)}: BLEU", "RIBES"]
            for line, name in zip(body, self.titles):
                row = cells.get((name, vocabulary))
                line += [self._format_marked_score(row, metric) for metric in TOKENIZED_METRICS]
        counts = " or ".join(map(str, sorted({len(row["runs"]) for row in self.rows})))
        notes = [f"Tokenized {self.split} set; mean over {counts} seed{'s' * (counts != '1')}."]
        if self.markers:
            legend = "; ".join(f"{mark} {self.titles[name]}" for name, mark in self.markers.items())
            notes.append(f"Better at p < {SIGNIFICANCE_LEVEL} ({TEST_DESCRIPTION}) than: {legend}.")
        return render_table(header, body, self.style, notes)

    def _format_marked_score(self, row: Row | None, metric: str) -> str:
        width = len("".join(self.markers.values()))
        if row is None:
            return "N/A" + " " * width
        outperformed = {name for name, p in row["p"].items() if p[metric] < SIGNIFICANCE_LEVEL}
        markers = "".join(marker for name, marker in self.markers.items() if name in outperformed)
        return f"{row['mean'][metric]:.2f}{markers:<{width}}"

    def _describe_scored_text(self) -> list[str]:
        """Return notes on the split and the tokenization level of the scored text."""
        notes = [f"Scores are on the {self.split} set; BLEU and RIBES are on tokenized text."]
        if self.split == "dev":
            notes.append("Each system was tuned on these sentences, so its scores are optimistic.")
        pretokenized_flags = {row.get("pretokenized") for row in self.rows}
        if True in pretokenized_flags:
            notes.append(
                "The corpus is pretokenized, so sacreBLEU and chrF are on tokenized text too, and "
                "do not compare with published detokenized scores."
            )
        if False in pretokenized_flags:
            notes.append("sacreBLEU and chrF are on detokenized text, against the raw references.")
        if any(row["mean"].get(x, 0) is None for row in self.rows for x in DETOKENIZED_METRICS):
            notes.append(
                "Where sacreBLEU and chrF are missing, run the recipe again on a machine that has "
                "MeCab and sacremoses."
            )
        return notes


def render_all_tables(
    rows: Rows, style: str = "text", baselines: Sequence[str] | None = None
) -> str:
    directions = sorted({row["direction"] for row in rows.values()})
    comment, parts = "% " * (style == "latex"), []
    for name in TABLE_NAMES:
        for direction in directions:
            renderer = TableRenderer(rows, direction, style, baselines)
            if table := getattr(renderer, f"render_{name}")():
                title = " ".join(direction.replace("-", " → ").split())
                parts.append(f"{comment}{title}, {name}\n\n{table}\n")
    return "\n".join(parts)


def build_report(
    paths: Iterable[Path],
    *,
    data_path: Path | None = None,
    page_path: Path | None = None,
    style: str = "text",
    baselines: Sequence[str] | None = None,
) -> str:
    """Return the tables of ``paths`` (result files or directories) and the rows in ``data_path``.

    The new rows are added to ``data_path``, and the marked tables of ``page_path`` are rewritten.
    """
    files = [p for x in paths for p in (sorted(x.glob("*.json")) if x.is_dir() else [x])]
    stored_rows = {}
    if data_path and data_path.exists():
        stored_rows = read_json(data_path, "rows", "dynfusion report --data")
    for row in stored_rows.values():
        _validate_keys(row, _ROW_KEYS, data_path)
    rows = merge_rows(stored_rows, build_rows(map(_read_result, files), baselines))
    if not rows:
        raise InputError("there are no results; pass the results directory of `dynfusion run`.")
    system_names = {row["system"]: None for row in rows.values()}
    for name in baselines or ():
        validate_choice(name, system_names, f"unknown baseline {name!r}")
    page_text = _fill_page(page_path, rows, baselines) if page_path else ""
    if data_path:
        write_json(data_path, {"rows": rows})
    if page_path:
        with atomic_write(page_path, "wb") as file:
            file.write(page_text.encode())
    return render_all_tables(rows, style, baselines)


def _read_result(path: Path) -> Result:
    result = read_json(path, "result", "dynfusion run")
    _validate_keys(result, f"{_RESULT_KEYS} references", path)
    return result


def _validate_keys(record: object, keys: str, path: Path | None) -> None:
    if missing := [x for x in keys.split() if not isinstance(record, dict) or x not in record]:
        raise InputError(f'{path} lacks "{missing[0]}"; pass the unmodified file.')


def _fill_page(page_path: Path, rows: Rows, baselines: Sequence[str] | None) -> str:
    """Return the page with a table between each ``<!-- details en-ja -->`` and ``<!-- end -->``."""

    def render_block(match: re.Match[str]) -> str:
        renderer = TableRenderer(rows, match[3], "markdown", baselines)
        table = getattr(renderer, f"render_{match[2]}")()
        return f"{match[1]}\n{table}\n{match[4]}"

    try:
        old = page_path.read_text(encoding="utf-8")
    except UnicodeError:
        raise InputError(f"{page_path} is not UTF-8 text; convert it.") from None
    text, count = _MARKED_BLOCK.subn(render_block, old)
    if not 0 < count == len(_START_MARKER.findall(old)):
        raise InputError(
            f"{page_path} lacks a marker; put each table between a line such as "
            "<!-- details en-ja --> and a line <!-- end -->."
        )
    return text


def _format_vocabulary(vocabulary: str) -> str:
    parts = vocabulary.split("+")
    return f"{SUBWORD_LABELS[parts[0]]} / {SUBWORD_LABELS[parts[-1]]}"


def _format_number(value: float | None, digits: int, divisor: float = 1) -> str:
    return "" if value is None else f"{value / divisor:.{digits}f}"


def _format_gain(row: Row, baseline: Row, test: Row, metric: str) -> str:
    if metric not in test["intervals"]:
        return ""
    low, high = test["intervals"][metric]
    gain = row["mean"][metric] - baseline["mean"][metric]
    marker = "*" if test[metric] < SIGNIFICANCE_LEVEL else " "
    return f"{gain:+.2f}{marker} [{low:+.2f}, {high:+.2f}]"

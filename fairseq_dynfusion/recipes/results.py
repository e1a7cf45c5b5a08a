"""Collect one finished system run into a result file, from which tables are built anywhere."""

from __future__ import annotations

import importlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError
from ..evaluation import statistics
from ..evaluation.metrics import Evaluator
from ..io.files import parse_json, read_json
from ..io.lines import read_lines
from ..jobs.job import Job, sort_topologically
from ..text.data_directory import DataDirectory
from .arguments import STEP_COMMAND
from .rows import Result

if TYPE_CHECKING:
    from .config import Recipe
    from .job_graph import SystemRun

TOKENIZED_REFERENCES = "tokenized/raw"  # subdirectory of a prepared data directory
TOKENIZED_METRIC_FUNCTIONS = {
    "bleu": statistics.bleu,
    "ribes": statistics.ribes,
    "length_ratio": statistics.compute_length_ratio,
}

_INSPECTION_METRICS = "perplexity", "wrong_lm_perplexity", "lm_perplexity", "lm_share"
_LOCAL_ARGUMENTS = re.compile(r" --(save-dir|out|output|train) .*")  # machine-specific paths


def score_subwords(
    data: DataDirectory, split: str, hypotheses: Sequence[Sequence[str]]
) -> dict[str, Any]:
    """Score subword ``hypotheses`` as tokenized and as detokenized text."""
    pipeline = data.get_pipeline(data.languages[1])
    tokenized = [" ".join(pipeline.get_scored_words(subwords)) for subwords in hypotheses]
    detokenized = list(map(pipeline.decode, hypotheses)) if _has_tokenizers(data) else None
    return _score_text(data, split, tokenized, detokenized)


def build_result(run: SystemRun, recipe: Recipe, work_directory: Path) -> Result:
    data, is_dev = DataDirectory(work_directory / run.data_job.directory), recipe.until == "dev"
    settings_path = work_directory / run.tuning_job.directory / "tune.json"
    final_directory = work_directory / run.final_job.directory
    if run.tuning_job.commands:
        dev = _read_translation(data, settings_path.parent, "valid")
        reported = dev if is_dev else _read_translation(data, final_directory, "test")
        dev_metrics = dev["figures"]
    else:
        reported = _read_legacy_translation(data, final_directory)
        dev_metrics = read_json(settings_path, "best", "dynfusion tune")

    model_path, seconds = run.models[0].path, reported.get("seconds")
    history = _load_json(work_directory.joinpath(*Path(model_path).parts[:2], "training.json"))
    if (inspection_path := settings_path.with_name("inspect.json")).exists():
        inspection = _load_json(inspection_path)
    else:  # training records the perplexity of the best epoch, not of an average or an ensemble
        is_best = len(run.models) == 1 and model_path.endswith("checkpoint_best.pt")
        inspection = history["best"] if is_best else {}
    # This includes every candidate LM, even if its tuned weight is 0.
    jobs = [job for job in sort_topologically(run.tuning_job.dependencies) if job.kind != "prepare"]
    last_validation = history["validations"][-1]
    decoding = read_json(settings_path, "decoding", "dynfusion tune")
    return {
        **run.condition._asdict(),
        "system": run.system,
        "title": recipe.variants[run.system].title or run.system,
        "order": list(recipe.variants).index(run.system) + 1,
        "split": "dev" if is_dev else "test",
        "baselines": list(recipe.baselines),
        "figures": {
            **{name: inspection.get(name) for name in _INSPECTION_METRICS},
            **{f"dev_{name}": dev_metrics[name] for name in TOKENIZED_METRIC_FUNCTIONS},
            **reported["figures"],
            "best_epoch": history["best"]["epoch"],
            "epochs": last_validation["epoch"],
            "seconds": last_validation["seconds"],
            "train_seconds": sum(_read_duration(job, work_directory) for job in jobs),
            "sentences_per_second": seconds and len(reported["hypotheses"]) / seconds,
        },
        "device": reported.get("device"),
        "data": run.data_job.directory,
        "model": ":".join(model.path for model in run.models),
        "tuning": f"{run.tuning_job.directory}/tune.json",
        "decoding": _make_paths_relative(decoding, work_directory),
        "offered_lms": [lm.path for lm in run.candidate_lms],
        "commands": {
            "prepare": _format_command(run.data_job),
            **{job.directory: _format_command(job) for job in jobs if job.kind != "average"},
            **({"tune": _format_command(run.tuning_job)} if run.tuning_job.commands else {}),
        },
        "validations": history["validations"],
        **{name: reported[name] for name in ("hypotheses", "references", "natural")},
    }


def _score_text(
    data: DataDirectory, split: str, tokenized: list[str], detokenized: list[str] | None
) -> dict[str, Any]:
    file_name = f"{split}.{data.languages[1]}"
    references = list(read_lines(data.root / TOKENIZED_REFERENCES / file_name))
    totals = Evaluator([references], tokenized=True).statistics(tokenized).sum(axis=0)
    metrics: dict[str, float | None] = {"sacrebleu": None, "chrf": None}
    metrics.update(
        {name: float(compute(totals)) for name, compute in TOKENIZED_METRIC_FUNCTIONS.items()}
    )
    scored = {"figures": metrics, "hypotheses": tokenized, "references": references}
    if detokenized is None:
        return {**scored, "natural": None}
    references = list(read_lines(data.root / "raw" / file_name))
    evaluator = Evaluator([references], **data.scoring_options)
    totals = evaluator.statistics(detokenized, ribes=False).sum(axis=0)
    metrics.update(sacrebleu=float(statistics.bleu(totals)), chrf=float(statistics.chrf(totals)))
    texts = {"hypotheses": detokenized, "references": references}
    return {**scored, "natural": {"scoring": data.scoring_options, **texts}}


def _has_tokenizers(data: DataDirectory) -> bool:
    """Return whether the packages for detokenization are installed. Training needs none."""
    requirements = {"mecab-ipadic": ["MeCab", "ipadic"], "moses": ["sacremoses"]}
    modules = requirements.get(data.settings.get_tokenizer_name(data.languages[1]), [])
    try:
        return all(map(importlib.import_module, modules))
    except ImportError:
        return False


def _read_translation(data: DataDirectory, directory: Path, split: str) -> dict[str, Any]:
    """Read the ``translate`` step's output, adding detokenized scores if its machine had none."""
    translation = read_json(directory / f"{split}.json", "translation", "dynfusion run")
    if translation["natural"] is None and _has_tokenizers(data):
        translation.update(score_subwords(data, split, [x.split() for x in translation["pieces"]]))
    return translation


def _read_legacy_translation(data: DataDirectory, directory: Path) -> dict[str, Any]:
    """Read the output of the shell pipeline, which stored only tokenized text."""
    tokenized, detokenized = list(read_lines(directory / "test.hyp")), None
    if _has_tokenizers(data):
        pipeline = data.get_pipeline(data.languages[1])
        detokenized = [pipeline.detokenize(line.split()) for line in tokenized]
    return _score_text(data, "test", tokenized, detokenized)


def _load_json(path: Path) -> Any:
    try:
        return parse_json(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not JSON ({error}); delete {path.parent} and rerun.") from None


def _read_duration(job: Job, work_directory: Path) -> float:
    """Return the job's seconds. ``training.json`` also counts the runs that were interrupted."""
    if (path := work_directory / job.directory / "training.json").exists():
        return _load_json(path)["validations"][-1]["seconds"]
    return job.read_duration(work_directory)


def _format_command(job: Job) -> str:
    command = _LOCAL_ARGUMENTS.sub("", " ".join(job.commands[0].argv))
    return command.removeprefix(" ".join(STEP_COMMAND) + " ")


def _make_paths_relative(value: Any, work_directory: Path) -> Any:
    if isinstance(value, dict):
        return {key: _make_paths_relative(item, work_directory) for key, item in value.items()}
    if isinstance(value, list):
        return [_make_paths_relative(item, work_directory) for item in value]
    return value.removeprefix(f"{work_directory}/") if isinstance(value, str) else value

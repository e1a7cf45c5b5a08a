"""``distill``: validates its arguments, and publishes the student as an adapted directory."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..decoding.model_loader import Languages, Paths, to_path_list
from ..errors import InputError, validate_range
from ..inference.text_translator import TextTranslator
from ..io.digest import compute_digest
from ..io.lines import PathLike
from ..preparing.corpus import read_pairs
from ..text.data_directory import DataDirectory, TextTools
from ..tuning.dev_set import RawSet, read_raw_set
from ..tuning.tune import TuningConfig
from .corpus import build_raw_set
from .delivery import deliver, read_general_set
from .directory import AdaptedDirectory, hash_system
from .distillation import Distillation
from .mixing import FineTuningSearch, load_translator
from .setup import build_trainer, check_disjoint, find_finished_report, parse_executor
from .stages import hash_pairs
from .training import hash_flags

MAX_SOURCES = 200_000


def distill(
    model: Paths,
    data: PathLike | None,
    out: PathLike,
    *,
    source: Paths,
    settings: PathLike | None = None,
    valid: PathLike | None = None,
    test: PathLike | None = None,
    general: PathLike | None = None,
    max_sources: int = MAX_SOURCES,
    train_flags: Sequence[str] = (),
    executor: str = "local",
    sbatch: Mapping[str, str] | None = None,
    metric: str = "bleu",
    tools: TextTools = TextTools(),  # noqa: B008 (it is frozen)
    languages: Languages = (None, None),
    encoding: str = "utf-8",
    workers: int | None = None,
    overwrite: bool = False,
    **runtime_options: Any,
) -> dict[str, Any]:
    """Write ``out``, whose translator alone imitates a whole system, and return the report.

    The system is the adapted directory ``model``, or a checkpoint with the ``settings`` of
    :func:`.tune`. It translates up to ``max_sources`` sentences, from the raw files ``source``
    and then from the training set of ``data``. ``valid`` defaults to the system's dev set. The
    other keywords are those of :func:`.adapt`.
    """
    validate_range("max_sources", max_sources, 1, 10**9)
    tuning, executor_config = (
        TuningConfig(metric=metric, workers=workers),
        parse_executor(executor, sbatch),
    )
    if not (source_paths := to_path_list(source)):
        raise InputError("give --source, raw text of the kind that the system will translate.")
    for path in source_paths:
        if not os.path.isfile(path):
            raise InputError(
                f"--source {path} is not a regular file; distill reads it more than once."
            )
    with AdaptedDirectory.lock(out) as directory:
        options = {"tools": tools, "languages": languages, **runtime_options}
        teacher = TextTranslator(model, data, settings=settings, **options)
        ensemble, adapted = teacher.ensemble, teacher.ensemble.adapted
        if adapted and teacher.data.root.resolve() == adapted.data.resolve():
            raise InputError(
                "give --data, the directory that the original model was trained on; the one in "
                "--model has neither real pairs nor general text."
            )
        if not (teacher.decoding.reranks or teacher.decoding.shallow_lm):
            raise InputError(
                "--model decodes with no LM and no channel, so there is nothing to distill; give "
                "an adapted directory that has one, or --settings from dynfusion tune."
            )
        held_out = {
            name: build_raw_set(
                list(read_pairs(path, teacher.data.languages, encoding, False)), teacher.data
            )
            for name, path in {"valid": valid, "test": test, "general": general}.items()
            if path
        }
        held_out["valid"] = dev = held_out.get("valid") or _read_dev_set(teacher)
        check_disjoint(held_out)
        original_paths = adapted and adapted.original_models or ensemble.paths
        input_digest = compute_digest(
            hash_system(ensemble, teacher.decoding),
            (max_sources, hash_flags(train_flags), metric, encoding, teacher.memory.entries),
            {name: hash_pairs(pairs) for name, pairs in held_out.items()},
            paths=[*source_paths, *original_paths],
        )
        inputs = [*source_paths, *ensemble.paths]
        if report := find_finished_report(directory, input_digest, overwrite, inputs):
            return report

        directory.create_work_directory()
        trainer = build_trainer(
            directory, executor_config, ensemble, bool(runtime_options.get("cpu"))
        )
        search = FineTuningSearch(trainer, train_flags, tuning)
        result = Distillation(teacher, search, held_out).run_stages(
            source_paths, encoding, max_sources
        )
        return deliver(
            directory,
            load_translator(original_paths, teacher.data, ensemble),
            result.decoding,
            {"inputs": input_digest, **result.report},
            fine_tuned=result.fine_tuned,
            synthetic_sources=result.synthetic_sources,
            memory=list(teacher.memory.entries.items()),
            dev=dev,
            general=held_out.get("general"),
            test=held_out.get("test"),
        )


def _read_dev_set(teacher: TextTranslator) -> RawSet:
    """Return the dev set that an adapted directory stores, or else the data directory's."""
    if not (adapted := teacher.ensemble.adapted):
        dev = read_general_set(teacher)
    elif (data := DataDirectory(adapted.data)).get_raw_path("valid", data.languages[0]):
        dev = read_raw_set(data, None, None, "utf-8")
    else:
        dev = None
    if dev is None:
        raise InputError("--model has no dev set, which selects the student; give --valid.")
    return dev

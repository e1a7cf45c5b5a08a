"""``adapt``: validates its arguments, runs the stages, and publishes the best system on dev."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..decoding.config import DecodingConfig
from ..decoding.model_loader import Languages, Paths, to_path_list
from ..errors import InputError, format_flag, validate_range
from ..inference.text_translator import TextTranslator
from ..io.digest import compute_digest
from ..io.lines import PathLike
from ..ngram.estimation import MAX_ORDER
from ..preparing.corpus import read_pairs
from ..text.data_directory import TextTools
from ..text.manifest import HF_PREFIX
from ..tuning.dev_set import encode_raw_set
from ..tuning.tune import DEFAULT_MAX_LOSS, TuningConfig
from .corpus import build_raw_set, select_dev_pairs
from .delivery import deliver
from .directory import AdaptedDirectory, hash_system
from .setup import build_trainer, check_disjoint, find_finished_report, parse_executor
from .stages import LMBuildConfig, Stages, hash_pairs
from .training import hash_flags
from .workflow import AdaptationConfig, Workflow

MAX_BACK_TRANSLATIONS = 100_000
LM_KINDS = "ngram", "neural"


def adapt(
    model: Paths,
    data: PathLike,
    out: PathLike,
    *,
    mono: Paths | None = None,
    parallel: PathLike | None = None,
    valid: PathLike | None = None,
    test: PathLike | None = None,
    general: PathLike | None = None,
    train: bool = True,
    train_flags: Sequence[str] = (),
    max_back_translations: int | None = None,
    executor: str = "local",
    sbatch: Mapping[str, str] | None = None,
    lm: Paths | None = None,
    lm_dict: Paths | None = None,
    lm_kind: str | None = None,
    order: int | None = None,
    lm_flags: Sequence[str] = (),
    max_lm_tokens: int | None = None,
    channel_model: PathLike | None = None,
    channel_data: PathLike | None = None,
    channel_weight: float | None = None,
    train_channel: bool = False,
    channel_flags: Sequence[str] = (),
    glossary: PathLike | Mapping[str, str] | None = None,
    glossary_encoding: str | None = None,
    beam: int | None = None,
    metric: str = "bleu",
    max_loss: float = DEFAULT_MAX_LOSS,
    tools: TextTools = TextTools(),  # noqa: B008 (it is frozen)
    languages: Languages = (None, None),
    encoding: str = "utf-8",
    workers: int | None = None,
    overwrite: bool = False,
    **runtime_options: Any,
) -> dict[str, Any]:
    """Write the adapted directory ``out``, and return the report that ``--json`` prints.

    ``mono`` is raw target text of the domain and ``parallel`` its translation memory. Both train an
    LM, which is used together with any in ``lm``, and with ``train`` they fine-tune ``model``
    and, on at most ``max_lm_tokens`` tokens, each Hugging Face LM.
    ``parallel``, ``valid``, ``test`` and ``general`` are prefixes of ``PREFIX.LANG``, or TSV, JSONL
    or TMX files. ``valid`` selects the system; ``test`` only measures it. ``runtime_options`` are
    ``cpu``, ``precision`` and ``batch_size``. Repeating an interrupted call resumes it.
    """
    lm_kind = lm_kind or (LM_KINDS[0] if mono or parallel else None)
    _validate_arguments(locals())
    overrides = {"beam": beam, "channel_weight": channel_weight}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    DecodingConfig(channel_model="placeholder").with_overrides(**overrides)  # validates them
    config = AdaptationConfig(
        decoding=DecodingConfig().with_overrides(
            shallow_lm=lm,
            shallow_lm_dict=lm_dict,
            channel_model=channel_model,
            channel_data=channel_data,
            glossary=glossary,
            glossary_encoding=glossary_encoding,
        ),
        overrides=overrides,
        tuning=TuningConfig(metric=metric, workers=workers, max_loss=max_loss),
        lm=LMBuildConfig(lm_kind, to_path_list(mono), order, lm_flags) if lm_kind else None,
        train=train,
        train_flags=train_flags,
        train_channel=train_channel,
        channel_flags=channel_flags,
        max_back_translations=(
            MAX_BACK_TRANSLATIONS if max_back_translations is None else max_back_translations
        ),
        max_lm_tokens=max_lm_tokens,
        encoding=encoding,
    )
    executor_config = parse_executor(executor, sbatch)
    with AdaptedDirectory.lock(out) as directory:
        translator = TextTranslator(
            model, data, tools=tools, languages=languages, **runtime_options
        )
        if translator.ensemble.stored_config:
            raise InputError("--model is an adapted directory; give the original checkpoint.")
        cpu = bool(runtime_options.get("cpu"))
        trainer = build_trainer(directory, executor_config, translator.ensemble, cpu)
        stages = Stages(trainer, translator, encoding, workers)
        paths = {"parallel": parallel, "valid": valid, "test": test, "general": general}
        pairs = {
            name: list(read_pairs(path, translator.data.languages, encoding, normalize=False))
            for name, path in paths.items()
            if path
        }
        memory = pairs.pop("parallel", [])
        if not valid and (dev_pairs := select_dev_pairs(memory)):
            pairs["valid"] = dev_pairs
        held_out = {name: build_raw_set(rows, translator.data) for name, rows in pairs.items()}
        check_disjoint(held_out)
        if dev := held_out.get("valid"):  # the sample that validates every model
            encode_raw_set(translator.ensemble, dev, config.decoding)
        input_digest = compute_digest(
            hash_system(translator.ensemble, config.decoding),  # also reports unusable models
            config.lm and stages.hash_lm_inputs(config.lm, held_out),
            (train_channel, stages.hash_channel_inputs(channel_flags)),
            (train, hash_flags(train_flags), config.max_back_translations),
            {name: hash_pairs(rows) for name, rows in held_out.items()},
            (memory, overrides, metric, max_loss, max_lm_tokens),
        )
        files = mono, parallel, lm, lm_dict, channel_model, config.decoding.get_paths("glossary")
        inputs = [path for value in files for path in to_path_list(value)]
        if report := find_finished_report(directory, input_digest, overwrite, inputs):
            return report

        directory.create_work_directory()
        result = Workflow(translator, config, stages, trainer, memory, held_out).run_stages()
        return deliver(
            directory,
            translator,
            result.decoding,
            {"inputs": input_digest, **result.report},
            fine_tuned=result.fine_tuned,
            control=result.control,
            synthetic_sources=result.synthetic_sources,
            memory=memory,
            dev=dev,
            general=held_out.get("general"),
            test=held_out.get("test"),
        )


def _validate_arguments(arguments: dict[str, Any]) -> None:
    """Reject invalid arguments, and those that would be ignored."""
    if arguments["lm_kind"] not in (None, *LM_KINDS):
        raise InputError(f"--lm-kind is {arguments['lm_kind']!r}; choose {' or '.join(LM_KINDS)}.")
    has_text = arguments["mono"] or arguments["parallel"]
    has_channel = arguments["channel_model"] or arguments["train_channel"]
    if not (has_text or arguments["lm"] or has_channel):
        raise InputError(
            "give --mono, raw text of the new domain; --parallel, its translation memory; or an "
            "existing --lm."
        )
    trains = arguments["train"] and has_text
    if arguments["channel_model"] and arguments["train_channel"]:
        raise InputError("--channel-model and --train-channel are mutually exclusive; give one.")
    requirements = {
        "lm_kind": (has_text, "--mono or --parallel"),
        "order": (arguments["lm_kind"] == "ngram", "--mono or --parallel, with --lm-kind ngram"),
        "lm_flags": (arguments["lm_kind"] == "neural", "--lm-kind neural"),
        "channel_flags": (
            arguments["train_channel"] or (trains and not has_channel),
            "--train-channel",
        ),
        "channel_weight": (has_channel or trains, "--channel-model or --train-channel"),
        "train_flags": (trains, "--mono or --parallel, without --no-train"),
        "max_back_translations": (trains and arguments["mono"], "--mono, without --no-train"),
        "max_lm_tokens": (
            trains and any(str(x).startswith(HF_PREFIX) for x in to_path_list(arguments["lm"])),
            "--lm hf:NAME with --mono or --parallel, without --no-train",
        ),
    }
    for name, (is_met, requirement) in requirements.items():
        if arguments[name] not in (None, (), [], {}) and not is_met:
            raise InputError(f"{format_flag(name)} requires {requirement}.")
    count_limits = dict.fromkeys(("max_back_translations", "max_lm_tokens"), (0, 10**9))
    for name, limits in {"order": (1, MAX_ORDER), **count_limits}.items():
        if arguments[name] is not None:
            validate_range(name, arguments[name], *limits)
    for path in to_path_list(arguments["mono"]):
        if not os.path.isfile(path):
            raise InputError(f"--mono {path} is not a regular file; adapt reads it more than once.")

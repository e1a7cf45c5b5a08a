"""Patches ``fairseq.checkpoint_utils``, through which every fairseq command loads checkpoints.

Unpatched, it lets a checkpoint's options reach ``eval``, ignores unknown overrides, and accepts
any dictionary of the right size. fairseq has no hook for validating what it loads.
"""

import dataclasses
import difflib
import functools
import os
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from fairseq import checkpoint_utils

from ...checkpoint.files import read_checkpoint, read_state
from ...checkpoint.vocabulary_validation import TrainingRecord
from ...decoding.config import SETTING_NAMES, validate_setting
from ...errors import InputError, raise_if_out_of_memory
from ...lm.loading import is_checkpoint
from ...models.fused_model import FusedModel
from ...models.options import FAIRSEQ_LM_FLAGS, FusionOptions, read_options
from ...models.stock_validation import validate_vocabulary
from ..generator import is_text_translation
from .compatibility import TorchProxy

_records: ContextVar[list[TrainingRecord] | None] = ContextVar("records", default=None)
_fairseq_load_ensemble = checkpoint_utils.load_model_ensemble_and_task
_fairseq_load_checkpoint = checkpoint_utils.load_checkpoint_to_cpu


@functools.wraps(_fairseq_load_checkpoint)
def _load_checkpoint(path: Any, *args: Any, **kwargs: Any) -> Any:
    state = _fairseq_load_checkpoint(path, *args, **kwargs)
    if (records := _records.get()) is not None:
        records.append(TrainingRecord.from_checkpoint(state, path))
    return state


@functools.wraps(_fairseq_load_ensemble)
def _load_ensemble(
    filenames: Sequence[str], arg_overrides: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """Load models for fairseq's commands and ``from_pretrained``, and validate them."""
    overrides, records = arg_overrides or {}, []  # type: ignore[var-annotated]
    others = arg_overrides and {k: v for k, v in overrides.items() if k not in SETTING_NAMES}
    _reject_non_checkpoints(filenames)
    token = _records.set(records)
    try:
        models, cfg, task = _fairseq_load_ensemble(filenames, others, *args, **kwargs)
    except InputError:
        raise
    except Exception as error:
        raise_if_out_of_memory(error, ", ".join(map(str, filenames)))
        _explain_failure(filenames, overrides)
        raise
    finally:
        _records.reset(token)
    if any(hasattr(model, "encoder") for model in models):  # --lm-path's LM gets overrides too
        _check_names(overrides)
        _store_overrides(task, models, overrides)
        if is_text_translation(task) and len(records) == len(models):
            _check_stock_models(models, records, task, "data" in overrides)
    return models, cfg, task


def _store_overrides(task: Any, models: Sequence[Any], overrides: dict[str, Any]) -> None:
    """Keep the decoding settings on ``task``, whose ``build_generator`` reads them."""
    names = [name for name in SETTING_NAMES if overrides.get(name) is not None]
    if names and not is_text_translation(task):
        raise InputError(
            f"{names[0]} does not apply to {type(task).__name__}, which has its own generator. "
            "Use --task translation or translation_multi_simple_epoch."
        )
    task.decoding_overrides = {name: validate_setting(name, overrides[name]) for name in names}
    if precision := overrides.get("precision"):
        options = read_options(FusionOptions, FusionOptions(precision=precision))
        task.decoding_overrides["precision"] = options.precision


def _check_stock_models(
    models: Sequence[Any], records: Sequence[TrainingRecord], task: Any, has_data_override: bool
) -> None:
    """``has_data_override`` means that an override replaced each checkpoint's ``data``."""
    for model, record in zip(models, records):
        if not isinstance(model, FusedModel) and hasattr(model, "decoder"):
            record = dataclasses.replace(record, data=None) if has_data_override else record
            validate_vocabulary(model, record, task)


def _reject_non_checkpoints(filenames: Sequence[str]) -> None:
    for path in map(os.fspath, filenames):
        if not is_checkpoint(path):
            raise InputError(
                f"fairseq opens --path and --lm-path itself, and cannot read {path}. Pass an ARPA "
                f"or Hugging Face LM as --model-overrides \"{{'shallow_lm': '{path}', "
                "'shallow_weight': 0.3}\"."
            )


def _explain_failure(filenames: Sequence[str], overrides: dict[str, Any]) -> None:
    """Raise ``InputError`` if the cause of fairseq's exception is a known input error."""
    for path in filter(os.path.exists, filenames):
        read_checkpoint(path)
    if "fusion" in overrides and all(map(os.path.exists, filenames)):
        raise InputError(
            "A model keeps the --fusion that it was trained with: drop that override. To add an "
            "LM at decoding, override shallow_lm and shallow_weight."
        )


def _check_names(overrides: dict[str, Any]) -> None:
    known = [*SETTING_NAMES, *(field.name for field in dataclasses.fields(FusionOptions))]
    for name in sorted(set(overrides) - {*known, *FAIRSEQ_LM_FLAGS}):
        if close := difflib.get_close_matches(name, known, n=1, cutoff=0.8):
            raise InputError(f"The model has no option {name!r}; did you mean {close[0]!r}?")


# Replacing torch.load sanitizes the options before fairseq applies overrides or interpolates them.
checkpoint_utils.torch = TorchProxy(load=lambda file, **_: read_state(file.name))
checkpoint_utils.load_checkpoint_to_cpu = _load_checkpoint
checkpoint_utils.load_model_ensemble_and_task = _load_ensemble

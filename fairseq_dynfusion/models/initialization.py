"""Loads a fused model's LM and initial weights, from their files or from a checkpoint."""

import dataclasses
import logging
import os
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from ..checkpoint import stored
from ..checkpoint.files import read_checkpoint
from ..checkpoint.vocabulary_validation import TrainingRecord
from ..errors import InputError
from ..fusion import FUSIONS
from ..lm.kinds import build_lm
from ..lm.vocabulary_adapters.base import VocabularyAdapter
from ..lm.vocabulary_adapters.factory import VOCABULARY_ADAPTERS, get_adapter_name
from .fused_decoder import FusedDecoder
from .options import FusionOptions, set_saved_option
from .stock_validation import validate_vocabulary
from .task_lm import load_task_lm, validate_fusion_method

logger = logging.getLogger(__name__)

TRANSLATOR_PREFIXES = ("encoder.", "decoder.translator.")  # prefixes of the translator's weights


@dataclass(frozen=True)
class Initialization:
    stored: str
    lm: VocabularyAdapter | None
    lm_source: str | None
    is_new: bool  # otherwise fairseq is about to load a checkpoint's weights
    initial: dict[str, Any] | None = None  # the checkpoint of --init-from, if it is to be applied


def resolve_initialization(
    model_class: Any, cfg: Any, options: FusionOptions, task: Any
) -> Initialization:
    """Return the LM and the initial weights for a model of ``model_class``.

    A checkpoint that is being loaded or resumed takes precedence over the LM file, which may no
    longer exist. With ``--init-from``, ``cfg`` adopts that checkpoint's architecture options.
    """
    if getattr(getattr(task, "cfg", None), "left_pad_target", False):
        raise InputError(
            "A language model requires right-padded targets: remove --left-pad-target."
        )
    if options.stored is not None:
        return _unpack_stored(options.stored, task, "this checkpoint")
    resume_path = find_resume_checkpoint(cfg)
    initialization = None if resume_path else _load_from_files(options, task)
    if not (path := resume_path or options.init_from):
        assert initialization is not None
        return initialization
    checkpoint = read_checkpoint(path)
    saved_options = flatten_options(stored.get_options(checkpoint, "model"))
    if initialization is None:
        initialization = _load_for_resume(path, saved_options, options, task)
    else:
        initialization = dataclasses.replace(initialization, initial=checkpoint)
    if options.init_from:
        _adopt_architecture_options(model_class, cfg, saved_options)
    model_class.check_translator(cfg, saved_options, path)
    return initialization


def flatten_options(options: dict[str, Any]) -> dict[str, Any]:
    """fairseq-hydra-train saves a stock Transformer's ``encoder_layers`` as ``encoder.layers``."""
    sides = {side: options.get(side) for side in ("encoder", "decoder")}
    nested = (
        (f"{side}_{name}", value)
        for side, values in sides.items()
        if isinstance(values, dict)
        for name, value in values.items()
    )
    return {**options, **dict(nested)}


def _adopt_architecture_options(model_class: Any, cfg: Any, saved_options: dict[str, Any]) -> None:
    """Copy from ``saved_options`` each architecture option that is at its default in ``cfg``."""
    for field in dataclasses.fields(model_class.options_class):
        name, value = field.name, saved_options.get(field.name)
        if name in model_class.shape_options and value is not None:
            is_unset = getattr(cfg, name, None) in (None, field.default)
            if is_unset or name.endswith("_positions"):  # these default to the task's
                set_saved_option(cfg, model_class.arch, name, value)


def find_resume_checkpoint(cfg: Any) -> str | None:
    """Return the path that ``fairseq-train`` will load once the model is built, if any."""
    if not isinstance(cfg, Namespace):
        root_config = cfg._get_parent() if hasattr(cfg, "_get_parent") else None
        cfg = getattr(root_config, "checkpoint", None)
    restore_file = getattr(cfg, "restore_file", None)
    if restore_file is None:
        return None
    suffix = getattr(cfg, "checkpoint_suffix", None) or ""
    candidates = [restore_file.replace(".pt", f"{suffix}.pt")]
    if restore_file == "checkpoint_last.pt":
        last_path = os.path.join(cfg.save_dir, candidates[0])
        candidates = [last_path, getattr(cfg, "continue_once", None), cfg.finetune_from_model]
    return next((path for path in candidates if path and os.path.isfile(path)), None)


def _load_from_files(options: FusionOptions, task: Any) -> Initialization:
    record: dict[str, Any] = {
        side: stored.compute_vocabulary_fingerprint(vocabulary)
        for side, vocabulary in _get_vocabularies(task).items()
    }
    if options.fusion == "none":
        if options.fusion_lm:
            logger.warning(
                "--fusion none uses no language model: %s is not read", options.fusion_lm
            )
        return Initialization(stored.pack_metadata(record), None, None, is_new=True)
    if not options.fusion_lm:
        raise InputError(
            f"--fusion {options.fusion} requires a language model: set --fusion-lm, or train "
            "the plain translator with --fusion none."
        )
    if FUSIONS[options.fusion].freezes_translator and not options.init_from:
        raise InputError(
            f"--fusion {options.fusion} trains new layers on a trained translator: train one "
            "with --fusion none and pass it as --init-from."
        )
    lm = load_task_lm(task, options.fusion_lm, options.fusion_lm_dict)
    validate_fusion_method(options.fusion, lm, options.fusion_lm)
    record |= {
        "lm": lm.network.spec,
        "bridge": get_adapter_name(lm),
        "lm_source": options.fusion_lm,
    }
    return Initialization(stored.pack_metadata(record), lm, options.fusion_lm, is_new=True)


def _load_for_resume(
    path: str, saved_options: dict[str, Any], options: FusionOptions, task: Any
) -> Initialization:
    saved_fusion = FUSIONS.get(saved_options.get("fusion", ""))
    if not saved_options.get("stored") or saved_fusion != FUSIONS.get(options.fusion):
        raise InputError(
            f"Cannot resume from {path} with --fusion {options.fusion}: it contains a "
            f"{saved_options.get('_name')} with --fusion {saved_options.get('fusion', 'none')}. "
            "Use another --save-dir; to start from that checkpoint's translator, pass it as "
            "--init-from."
        )
    initialization = _unpack_stored(saved_options["stored"], task, path)
    if initialization.lm and options.fusion_lm not in (None, initialization.lm_source):
        logger.warning(
            "%s is not read: %s contains its own language model", options.fusion_lm, path
        )
    return initialization


def _unpack_stored(packed: str, task: Any, description: str) -> Initialization:
    record = stored.unpack_metadata(packed)
    _validate_vocabularies(record, task, description)
    if "lm" not in record:
        return Initialization(packed, None, None, is_new=False)
    logger.info("language model: the copy of %s in %s", record["lm_source"], description)
    lm = VOCABULARY_ADAPTERS[record["bridge"]](build_lm(record["lm"]), task.target_dictionary)
    return Initialization(packed, lm, record["lm_source"], is_new=False)


def initialize_translator(model: Any, checkpoint: dict[str, Any], path: str, task: Any) -> None:
    """Apply ``--init-from``: copy the translator's weights, but not the fusion layers'."""
    saved_options = stored.get_options(checkpoint, "model")
    checkpoint_weights = model.extract_translator_weights(checkpoint["model"])
    model_weights = {
        key: w for key, w in model.state_dict().items() if key.startswith(TRANSLATOR_PREFIXES)
    }
    packed = saved_options.get("stored")
    if packed and "source" in (record := stored.unpack_metadata(packed)):
        _validate_vocabularies(record, task, path)
    for key in sorted(checkpoint_weights.keys() | model_weights.keys()):
        checkpoint_shape, model_shape = (
            list(w[key].shape) if key in w else "absent"
            for w in (checkpoint_weights, model_weights)
        )
        if checkpoint_shape != model_shape:
            raise InputError(
                f"--init-from {path} contains a different translator "
                f"({saved_options.get('_name')}): {key} is {checkpoint_shape} in the checkpoint "
                f"and {model_shape} in the model. Use the checkpoint's --arch and data, and omit "
                "the size flags."
            )
    for key, weight in model_weights.items():
        weight.copy_(checkpoint_weights[key])
    if not saved_options.get("stored"):
        unfused_decoder = FusedDecoder(
            task.target_dictionary, "fp32", model.decoder.translator, None, None
        )
        unfused_model = type(model)(model.encoder, unfused_decoder, task)
        validate_vocabulary(unfused_model, TrainingRecord.from_checkpoint(checkpoint, path), task)
    logger.info("translator initialized from %s", path)


def _get_vocabularies(task: Any) -> dict[str, list[str]]:
    return {"source": task.source_dictionary.symbols, "target": task.target_dictionary.symbols}


def _validate_vocabularies(record: dict[str, Any], task: Any, description: str) -> None:
    for side, vocabulary in _get_vocabularies(task).items():
        stored.check_dictionary(record[side], vocabulary, side, description)

"""Builds a stock fairseq language model from the sanitized options of a checkpoint."""

import argparse
import dataclasses
import re
from types import SimpleNamespace
from typing import Any

from fairseq import models
from fairseq.data import Dictionary

from ...checkpoint.sanitizing import sanitize_options
from ...errors import InputError

# Task and criterion options that models read, and option names from old checkpoints.
_EXTERNAL_OPTIONS = ("tokens_per_sample", "max_target_positions", "add_bos_token", "criterion")
_LEGACY_OPTIONS = ("no_tie_adaptive_proj", "decoder_final_norm")
# These affect only training, or name files whose content is in the weights. The NormFormer
# options, scale_*, have no effect in fairseq 0.12.2.
_TRAINING_OPTIONS = re.compile(
    r".*_path|(checkpoint|offload)_activations|tpu|scale_(attn|heads|fc|resids)"
)


def select_model_options(options: dict[str, Any], task: dict[str, Any]) -> dict[str, Any]:
    """Return the model and ``task`` options that the architecture reads."""
    arch = options.get("_name") or options.get("arch")
    parser = argparse.ArgumentParser()
    _get_model_class(arch).add_args(parser)
    declared = {action.dest for action in parser._actions}
    selected = {name: task[name] for name in _EXTERNAL_OPTIONS if name in task}
    for name, value in options.items():
        if name in declared or name in _EXTERNAL_OPTIONS + _LEGACY_OPTIONS:
            selected[name] = None if _TRAINING_OPTIONS.fullmatch(name) else value
    return {**selected, "arch": arch}


def build_model(options: dict[str, Any], vocabulary: list[str]) -> Any:
    """Build an untrained model from the result of ``select_model_options``."""
    options = sanitize_options(options, "The language model")  # may come from a `stored` option
    model_class = _get_model_class(options["arch"])
    defaults: dict[str, Any] = {"criterion": None}
    if declared := getattr(model_class, "__dataclass", None):
        fields = dataclasses.asdict(declared()).items()
        defaults.update({k: None if str(v).startswith("${") else v for k, v in fields})
    args = argparse.Namespace(**{**defaults, **options})
    models.ARCH_CONFIG_REGISTRY[options["arch"]](args)

    dictionary = Dictionary()
    for token in vocabulary[dictionary.nspecial :]:
        dictionary.add_symbol(token, overwrite=True)
    names = ("dictionary", "source_dictionary", "target_dictionary", "output_dictionary")
    return model_class.build_model(args, SimpleNamespace(**dict.fromkeys(names, dictionary)))


def _get_model_class(arch: Any) -> Any:
    if arch not in models.ARCH_MODEL_REGISTRY:
        raise InputError(
            f"The language model has --arch {arch}, which neither fairseq nor this plugin "
            "defines. Import the package that registers it from your --user-dir."
        )
    return models.ARCH_MODEL_REGISTRY[arch]

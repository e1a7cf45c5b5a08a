"""Options that several architectures share."""

# No ``from __future__ import annotations``: fairseq reads these annotations as types.
import ast
import dataclasses
import math
from dataclasses import dataclass
from enum import Enum
from typing import Any, Optional

from fairseq.dataclass import ChoiceEnum, FairseqDataclass

from ..errors import InputError, format_flag
from ..fusion import FUSIONS
from ..nn import PRECISIONS

Precision: Any = ChoiceEnum(list(PRECISIONS))
FusionMethod: Any = ChoiceEnum(["none", *FUSIONS])
FAIRSEQ_LM_FLAGS = ("lm_path", "lm_weight")


def define_option(default: Any, help: str, min_value: int = 1) -> Any:
    """Return a dataclass field that becomes a flag. ``min_value`` applies to integer options."""
    return dataclasses.field(default=default, metadata={"help": help, "min_value": min_value})


@dataclass
class ModelOptions(FairseqDataclass):
    precision: Precision = define_option(
        "fp32", "data type of matrix multiplications (int8: decoding only)"
    )
    stored: Optional[str] = define_option(
        None, "(internal: the serialized LM and the vocabulary fingerprints)"
    )


@dataclass
class FusionOptions(ModelOptions):
    fusion: FusionMethod = define_option(
        "dynamic", "method that fuses the language model with the translator"
    )
    fusion_lm: Optional[str] = define_option(
        None, "frozen target-side LM: a fairseq checkpoint, an ARPA file or hf:NAME_OR_DIRECTORY"
    )
    fusion_lm_dict: Optional[str] = define_option(
        None, "dict.txt of a stock fairseq LM (default: the one in its training data)"
    )
    fusion_weight: float = define_option(0.1, "weight of the LM in --fusion shallow")
    init_from: Optional[str] = define_option(
        None, "checkpoint of a trained translator to start from"
    )


def read_options[Options: FairseqDataclass](options_class: type[Options], cfg: Any) -> Options:
    """Convert ``cfg`` to ``options_class``; options that an older checkpoint lacks get defaults."""
    values = {}
    for field in dataclasses.fields(options_class):
        value = getattr(cfg, field.name, None)
        if value is None:
            continue
        if isinstance(field.type, type) and issubclass(field.type, Enum):
            choices, value = [choice.value for choice in field.type], str(value)
            if value not in choices:
                raise InputError(f"{field.name} is {value!r}; choose from {', '.join(choices)}.")
        elif "min_value" in field.metadata:
            _validate_number(field, value)
        values[field.name] = value
    return options_class(**values)


def _validate_number(field: dataclasses.Field, value: Any) -> None:
    description, min_value = f"{format_flag(field.name)} is {value!r}", field.metadata["min_value"]
    is_integer = field.type in (int, Optional[int])
    if not is_integer and field.type not in (float, Optional[float]):
        return
    if not isinstance(value, (int, float)) or not math.isfinite(value):
        raise InputError(f"{field.name} is {value!r}; expected a finite, unquoted number.")
    if is_integer and value < min_value:
        raise InputError(f"{description}; expected at least {min_value}.")
    if "dropout" in field.name and not 0 <= value < 1:
        raise InputError(f"{description}; expected a value in [0, 1).")


def validate_overrides(overrides: Optional[str]) -> None:
    """Reject ``lm_path`` and ``lm_weight`` in ``overrides``: fairseq reads them only as flags."""
    for name in ast.literal_eval(overrides or "{}"):
        if name in FAIRSEQ_LM_FLAGS:
            raise InputError(
                f"--model-overrides cannot set {name}; pass it as {format_flag(name)}."
            )


def validate_trainable(options: ModelOptions) -> None:
    if options.precision == "int8":
        raise InputError(
            "--precision int8 has no gradients. Train in fp32 or bf16; then decode in it."
        )


def set_saved_option(cfg: Any, arch: str, name: str, value: Any) -> None:
    """Set an option in the configuration that the trainer will save."""
    if getattr(cfg, "_name", None) == f"{arch}_model":
        raise InputError(f"Select this model with model._name={arch}, not {arch}_model.")
    setattr(cfg, name, value)

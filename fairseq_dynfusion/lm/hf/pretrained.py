"""Loads and rebuilds Hugging Face models without executing their custom code."""

import copy
import os
import re
from typing import Any

import torch

from ...errors import InputError, raise_if_out_of_memory
from ...text.huggingface import import_transformers, load_tokenizer
from .adapter import find_base_model, find_root_model, merge_adapter

# Every model supports eager attention, and sentences are too short to gain from fused kernels.
_MODEL_OPTIONS = {"trust_remote_code": False, "attn_implementation": "eager"}
_IGNORED_CONFIG_KEYS = re.compile(
    r"_.*|.*_implementation|auto_map|(torch_)?dtype|return_dict|torchscript|transformers_version",
    re.DOTALL,
)
_DOCUMENT_SEPARATORS = "<|endoftext|>", "<|end_of_text|>"


def load_pretrained(
    name: str, dtype: torch.dtype = torch.float32
) -> tuple[dict[str, Any], Any, Any]:
    """Return the contents of ``config.json``, the model and the tokenizer of ``name``.

    The model is built in ``dtype``, since the file's dtype would round constants such as Gemma's
    embedding scale.
    """
    if base := find_base_model(name):
        config, model, tokenizer = load_pretrained(base, dtype)
        return config, merge_adapter(model, name), tokenizer
    transformers = import_transformers()
    path = os.path.expanduser(name)
    try:
        config = _sanitize_config(transformers.PreTrainedConfig.get_config_dict(path)[0])
        model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
            path,
            config=_build_config(config),
            dtype=dtype,
            output_loading_info=True,
            **_MODEL_OPTIONS,
        )
    except Exception as error:  # transformers, the hub and safetensors share no narrower base class
        raise_if_out_of_memory(error, f"hf:{name}")
        raise InputError(
            f"Cannot load hf:{name}. Expected a causal language model that needs no custom code: "
            "its name on the hub, or a directory written by save_pretrained. Cause: "
            + " ".join(str(error).split())[:400]
        ) from None
    if loading_info["missing_keys"]:
        raise InputError(
            f"hf:{name} has no weights for {min(loading_info['missing_keys'])}. "
            "Save the whole model again, with its output layer (AutoModelForCausalLM)."
        )
    return config, model, load_tokenizer(path)


def read_vocabulary(name: str) -> list[str]:
    """Return the tokens of ``name`` without loading its weights; none if it is invalid."""
    try:
        return list(load_tokenizer(os.path.expanduser(find_root_model(name))).get_vocab())
    except InputError:  # load_pretrained reports the cause
        return []


def get_boundary_ids(tokenizer: Any, config: Any, name: str) -> tuple[int, int]:
    """Return the ids of the tokens that end and start a plain text.

    A chat model's tokenizer may name its turn delimiters instead, which plain text never has.
    """
    if tokenizer.eos_token_id is None:
        raise InputError(
            f"The tokenizer of hf:{name} has no end-of-text token, so the model is not a "
            "left-to-right language model. Use a causal one, such as hf:distilbert/distilgpt2."
        )
    added_ids = tokenizer.get_added_vocab() if tokenizer.chat_template else {}
    if separators := [added_ids[token] for token in _DOCUMENT_SEPARATORS if token in added_ids]:
        adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        return separators[0], tokenizer.bos_token_id if adds_bos else separators[0]
    config_bos = getattr(config, "bos_token_id", None)
    bos_candidates = tokenizer.bos_token_id, config_bos, tokenizer.eos_token_id
    return tokenizer.eos_token_id, next(i for i in bos_candidates if i is not None)


def validate_vocabulary_size(token_count: int, model: Any, name: str) -> None:
    if token_count > (output_size := len(model.get_output_embeddings().weight)):
        raise InputError(
            f"The tokenizer of hf:{name} has {token_count:,} tokens and its model only "
            f"{output_size:,}. Save the matching tokenizer in the model's directory."
        )


def build_model(config: dict[str, Any]) -> Any:
    """Construct the model that ``config`` describes. The caller loads its weights."""
    auto_model = import_transformers().AutoModelForCausalLM
    return auto_model.from_config(_build_config(_sanitize_config(config)), **_MODEL_OPTIONS).float()


def _sanitize_config(config: Any) -> Any:
    """Copy ``config`` without the keys that could make transformers download and execute code."""
    if not isinstance(config, dict):
        return copy.deepcopy(config)
    kept_keys = (key for key in config if not _IGNORED_CONFIG_KEYS.fullmatch(key))
    return {key: _sanitize_config(config[key]) for key in kept_keys}


def _build_config(config: dict[str, Any]) -> Any:
    transformers, model_type = import_transformers(), config.get("model_type")
    if model_type is None:
        raise InputError("config.json is missing or has no model_type.")
    if model_type not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers {transformers.__version__} has no model_type {model_type}; upgrade it."
        )
    if config.get("is_encoder_decoder"):
        raise InputError(f"{model_type} is an encoder-decoder model.")
    if config.get("quantization_config"):
        raise InputError("quantized weights are not supported.")
    return transformers.AutoConfig.for_model(**copy.deepcopy(config))

"""Loads an LM from a fairseq checkpoint, an ARPA file or a Hugging Face model."""

import logging
import os
from pathlib import Path
from typing import Any

from fairseq.models.lstm import LSTMDecoder

from ..checkpoint import stored
from ..checkpoint.dictionaries import read_dictionary, verify_training_dictionary
from ..checkpoint.files import read_checkpoint
from ..checkpoint.stock_transformer import has_plain_layers
from ..checkpoint.vocabulary_validation import TrainingRecord
from ..errors import InputError, raise_if_out_of_memory
from ..text.manifest import HF_PREFIX
from . import lstm, transformer_lm
from .arpa import model as arpa
from .arpa.parser import is_ngram_file
from .base import LanguageModel, Spec
from .hf import model as hugging_face
from .kinds import build_lm
from .stock import building
from .stock.model import wrap_decoder

logger = logging.getLogger(__name__)

_NETWORK_PREFIX = "decoder.network."


class MissingDictionaryError(InputError):
    """A stock checkpoint stores no vocabulary, and its training dictionary does not exist."""


def load_lm(source: str, dictionary: str | None = None) -> LanguageModel:
    """Load the LM at ``source``. ``dictionary`` is the ``dict.txt`` of a stock checkpoint."""
    if is_checkpoint(source):
        _reject_unprefixed_hugging_face_name(source)
        return _load_checkpoint(source, dictionary)
    if dictionary:
        raise InputError(
            f"{source} defines its own vocabulary, so {dictionary} does not apply. Omit "
            "--fusion-lm-dict (at decoding, shallow_lm_dict): it is for fairseq checkpoints."
        )
    if source.startswith(HF_PREFIX):
        return hugging_face.load_hugging_face_lm(source.removeprefix(HF_PREFIX))
    return arpa.load_arpa_lm(source)


def is_checkpoint(source: str) -> bool:
    """Return whether ``source`` is read as a fairseq checkpoint."""
    return not source.startswith(HF_PREFIX) and not is_ngram_file(source)


def _reject_unprefixed_hugging_face_name(source: str) -> None:
    if os.path.isfile(os.path.join(source, "config.json")):
        raise InputError(f"{source} is a Hugging Face directory: write it as hf:{source}.")
    if not os.path.exists(source) and not source.endswith(".pt"):
        raise InputError(
            f"The language model {source} does not exist. Check the path or, for a Hugging Face "
            f"model, write hf:{source}."
        )


def _load_checkpoint(path: str, dictionary: str | None) -> LanguageModel:
    checkpoint = read_checkpoint(path)
    options, task = stored.get_options(checkpoint, "model"), stored.get_options(checkpoint, "task")
    weights, record = checkpoint["model"], TrainingRecord.from_checkpoint(checkpoint, path)
    _check_is_usable(path, options, task, weights)
    if options.get("stored"):
        spec = stored.unpack_metadata(options["stored"])["lm"]
        stored_vocabulary, model = spec["symbols"], _load_plugin_lm(path, spec, weights, dictionary)
        is_verified = model.symbols == stored_vocabulary
    else:
        dictionary_path = dictionary or _require_dictionary(record.data, path)
        model = _load_stock_lm(path, options, task, weights, dictionary_path)
        is_verified = not dictionary and verify_training_dictionary(
            path, Path(dictionary_path), model.symbols
        )
    model.unverified_record = None if is_verified else record
    return model


def get_dictionary_path(data: object) -> str:
    """Return the path of an LM's dictionary, given the task's ``data`` directories."""
    return os.path.join(str(data).split(os.pathsep)[0], "dict.txt")


def _load_plugin_lm(path: str, spec: Spec, weights: Any, dictionary: str | None) -> LanguageModel:
    if dictionary:
        vocabulary = _read_vocabulary(dictionary, path, len(spec["symbols"]))
        if vocabulary != spec["symbols"]:
            logger.warning(
                "%s replaces the different dictionary that %s was trained with and stores; omit "
                "it unless you intend to rename that LM's tokens",
                dictionary,
                path,
            )
        spec["symbols"] = vocabulary
    model = build_lm(spec)
    model.load_state_dict({key.removeprefix(_NETWORK_PREFIX): w for key, w in weights.items()})
    return model


def _load_stock_lm(
    path: str, options: Any, task: Any, weights: Any, dictionary: str
) -> LanguageModel:
    """Build the LM with fairseq, and convert it if the plugin has equivalent layers."""
    embedding = weights.get("decoder.embed_tokens.weight")
    vocabulary = _read_vocabulary(dictionary, path, None if embedding is None else len(embedding))
    options = building.select_model_options(options, task)
    model = building.build_model(options, vocabulary).eval()
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise_if_out_of_memory(error, path)
        raise InputError(
            f"The weights in {path} do not match a {options['arch']} over the {len(vocabulary)} "
            f"tokens of {dictionary}: {str(error).splitlines()[-1].strip()} Pass the dict.txt that "
            "it was trained with in --fusion-lm-dict."
        ) from error
    if type(model.decoder) is LSTMDecoder:
        return lstm.convert_fairseq_decoder(model.decoder, vocabulary)
    if has_plain_layers(model.decoder):
        return transformer_lm.convert_fairseq_decoder(model.decoder, vocabulary)
    return wrap_decoder(model.decoder, options, vocabulary)


def _check_is_usable(path: str, options: Any, task: Any, weights: Any) -> None:
    has_encoder = any(key.startswith("encoder.") for key in weights)
    if has_encoder or "language_modeling" not in str(task.get("_name")):
        raise InputError(
            f"{path} is not a language model: it holds a {options.get('_name')} trained for the "
            f"{task.get('_name')} task. Use a checkpoint of --task language_modeling."
        )
    if task.get("add_bos_token"):
        raise InputError(
            f"{path} was trained with --add-bos-token, so it expects a <s> that a translator "
            "never generates. Train it without that flag."
        )
    if (task.get("output_dictionary_size") or 0) > 0:
        raise InputError(
            f"{path} was trained with --output-dictionary-size, so it assigns no probability "
            "to some of its input tokens. Train it without that flag."
        )


def _require_dictionary(data_directory: str | None, path: str) -> str:
    if not os.path.isfile(dictionary := get_dictionary_path(data_directory)):
        raise MissingDictionaryError(
            f"{path} does not store its dictionary, and {dictionary}, which it was trained "
            "with, does not exist. Pass that dict.txt with --fusion-lm-dict (at decoding, with "
            "shallow_lm_dict in --model-overrides)."
        )
    return dictionary


def _read_vocabulary(dictionary: str, path: str, expected_size: int | None) -> list[str]:
    vocabulary = read_dictionary(dictionary).symbols
    if expected_size is not None and len(vocabulary) != expected_size:
        raise InputError(
            f"{dictionary} has {len(vocabulary)} tokens but the language model {path} has "
            f"{expected_size}. Pass the dict.txt that it was trained with in --fusion-lm-dict."
        )
    return vocabulary

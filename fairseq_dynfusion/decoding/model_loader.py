"""Builds translators from checkpoints and the dictionaries of a data directory."""

import hashlib
import os
import re
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch
from fairseq import models, utils
from fairseq.tasks.translation import TranslationConfig, TranslationTask
from omegaconf import OmegaConf

from ..checkpoint import stored
from ..checkpoint.dictionaries import read_dictionary
from ..checkpoint.files import read_checkpoint
from ..checkpoint.vocabulary_validation import TrainingRecord
from ..errors import InputError, raise_if_out_of_memory
from ..io.lines import PathLike, to_path_list
from ..models.fused_model import FusedModel
from ..models.language_tags import LanguageTags
from ..models.stock_conversion import convert_fairseq_model
from ..models.stock_validation import validate_vocabulary
from ..text.binarized import SIDE_NAMES
from ..text.data_directory import DataDirectory, TextTools
from .multilingual import MULTILINGUAL, add_language_tags, add_text_tags, find_fixed_dictionary

type Paths = PathLike | Sequence[PathLike]
Languages = tuple[str | None, str | None]

# fairseq's other models open further files, or evaluate further options, as they are built.
STOCK_MODELS = "LSTMModel", "TransformerModel", "BARTModel", "FConvModel", "LightConvModel"
_UNSUPPORTED_TASKS = "translation_from_pretrained_bart", "multilingual_translation"


def split_checkpoint_paths(paths: Paths) -> list[str]:
    """Split ``paths`` at colons, as fairseq's ``--path`` does, unless the file exists."""
    arguments = [os.fspath(path) for path in to_path_list(paths)]
    expanded = [
        p for path in arguments for p in ([path] if os.path.exists(path) else path.split(":"))
    ]
    if not expanded:
        raise InputError("no model is given; specify at least one checkpoint.")
    return expanded


class ModelLoader:
    """Loads translators that share a data directory. The first one sets the default direction."""

    data: DataDirectory
    task: TranslationTask

    def __init__(
        self, data: PathLike | DataDirectory, tools: TextTools, languages: Languages = (None, None)
    ) -> None:
        self._data_arguments = data, tools, languages
        self.fingerprints: list[str] = []
        self._stock_models: list[tuple[Any, TrainingRecord]] = []

    def load(self, path: PathLike, device: torch.device) -> FusedModel:
        """Load the translator at ``path`` onto ``device``, in evaluation mode."""
        checkpoint = read_checkpoint(path)
        options, task_options = (stored.get_options(checkpoint, part) for part in ("model", "task"))
        _check_is_translator(path, options, task_options)
        record = TrainingRecord.from_checkpoint(checkpoint, path)
        if not self.fingerprints:
            self._open_data(record, task_options, checkpoint["model"])
        self._check_languages(record, task_options, bool(options.get("stored")))
        self.fingerprints.append(compute_fingerprint(checkpoint["model"]))
        model = _build_model(checkpoint, options, self.task, path)
        model.make_generation_fast_(need_attn=True)
        model.to(device)
        if not isinstance(model, FusedModel):
            model = convert_fairseq_model(model, self.task)
            validate_vocabulary(model, record, self.task)
            self._stock_models.append((model, record))
        return model

    def revalidate_models(self) -> None:
        """Validate the stock models again, after the task's validation sample has been supplied."""
        for model, record in self._stock_models:
            validate_vocabulary(model, record, self.task)

    def _open_data(
        self, record: TrainingRecord, task_options: dict[str, Any], weights: dict[str, Any]
    ) -> None:
        data, tools, languages = self._data_arguments
        if not isinstance(data, DataDirectory):
            data = DataDirectory(data, tools, languages, record.languages)
        embedding = weights.get("encoder.embed_tokens.weight")
        size = None if embedding is None else len(embedding)
        self.data = data.with_fixed_dictionary(find_fixed_dictionary(data, task_options, size))
        self.task = load_task(self.data)
        if task_options.get("_name") == MULTILINGUAL:
            add_language_tags(self.task, task_options, size, record.path)
        elif record.languages == SIDE_NAMES:
            add_text_tags(self.task, self.data)

    def _check_languages(
        self, record: TrainingRecord, task_options: dict[str, Any], stores_dictionaries: bool
    ) -> None:
        """Reject another direction. If ``stores_dictionaries``, the language names may differ."""
        trained, requested = record.languages, self.data.languages
        if task_options.get("_name") == MULTILINGUAL or None in trained or trained == requested:
            return
        if trained == SIDE_NAMES and LanguageTags.from_task(self.task).text_tags:
            return
        if not stores_dictionaries or trained == requested[::-1]:
            raise InputError(
                f"{record.path} translates {trained[0]} into {trained[1]}, and is needed here for "
                f"{requested[0]} into {requested[1]}; check the checkpoint, and give the data "
                "directory that it was trained on."
            )


def import_user_directory(path: PathLike) -> None:
    """Import the architectures of a ``--user-dir``. A path in a checkpoint is never imported."""
    try:
        utils.import_user_module(Namespace(user_dir=os.fspath(path)))
    except (ImportError, FileNotFoundError) as error:
        raise_if_out_of_memory(error, path)
        raise InputError(
            f"cannot import --user-dir {path} ({type(error).__name__}: {error}); give the "
            "directory that fairseq-train was given."
        ) from error


def load_task(data: DataDirectory) -> TranslationTask:
    source, target = data.languages
    config = TranslationConfig(
        data=str(data.binarized), source_lang=source, target_lang=target, dataset_impl=None
    )
    dictionaries = (read_dictionary(data.get_dictionary_path(lang)) for lang in data.languages)
    task = TranslationTask(config, *dictionaries)
    if data.has_side_names:  # its datasets contain the tags, whether or not a model is loaded
        add_text_tags(task, data)
    return task


def compute_fingerprint(weights: dict[str, Any]) -> str:
    """Return a digest of ``weights`` that identifies a trained model wherever its file is."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        if torch.is_tensor(weight := weights[name]) and weight.dim() == 2:
            digest.update(weight[-1].float().numpy().tobytes())
    return digest.hexdigest()[:16]


def _build_model(
    checkpoint: dict[str, Any], options: dict[str, Any], task: Any, path: PathLike
) -> Any:
    is_hydra = isinstance((checkpoint.get("cfg") or {}).get("model"), dict)
    config = OmegaConf.create(options) if is_hydra else Namespace(**options)
    try:
        model = task.build_model(config, from_checkpoint=True)  # applies --quant-noise-scalar
        model.load_state_dict(checkpoint["model"], strict=True, model_cfg=config)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (RuntimeError, ValueError) as error:
        raise_if_out_of_memory(error, path)
        cause = str(error).splitlines()[-1].strip()
        if not re.search("size mismatch|join(t|ed) dictionary", cause):
            raise InputError(
                f"{path} cannot be built from its options ({cause:.300}); if a fork of fairseq "
                "trained it, give that model's code with --user-dir."
            ) from error
        raise InputError(
            f"{path} does not fit the dictionaries in {task.cfg.data} ({cause}); give the data "
            "directory that it was trained on, with its --fixed-dictionary file if it had one."
        ) from error
    return model


def _check_is_translator(path: PathLike, options: dict[str, Any], task: dict[str, Any]) -> None:
    name = options.get("_name") or options.get("arch")
    if "language_modeling" in str(task.get("_name")):
        raise InputError(f"{path} is a language model ({name}); give a translator.")
    if task.get("_name") in _UNSUPPORTED_TASKS:
        raise InputError(
            f"{path} was trained for the task {task['_name']}. Of multilingual models, only "
            f"those of {MULTILINGUAL} load here."
        )
    model_class = models.ARCH_MODEL_REGISTRY.get(name) or models.MODEL_REGISTRY.get(name)
    if model_class is None:
        raise InputError(
            f"{path} has the architecture {name}, which fairseq does not define; give the "
            "directory that registers it with --user-dir."
        )
    if model_class.__module__.startswith("fairseq."):
        is_supported = model_class.__name__ in STOCK_MODELS
    else:
        is_supported = issubclass(model_class, models.FairseqEncoderDecoderModel)
    if not is_supported:
        raise InputError(
            f"{path} holds a {name}. Only fairseq's lstm, transformer, bart, fconv and lightconv, "
            "and the translators of this package or a --user-dir, load here; use "
            "fairseq-generate for others."
        )

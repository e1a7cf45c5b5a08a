"""Subclasses of fairseq's tasks that override its hooks, registered under fairseq's task names.

A checkpoint stores only the task's name, so users need no new flag, and fairseq without this
plugin still loads the checkpoint of a stock architecture. ``patches/task_extension.py`` adds the
same hooks to every other task.
"""

import copy
import functools
import logging
from typing import Any

from fairseq import utils
from fairseq.tasks import TASK_REGISTRY, FairseqTask
from fairseq.tasks.language_modeling import LanguageModelingTask
from fairseq.tasks.translation import TranslationTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask

from ..checkpoint import stored
from ..checkpoint.files import read_checkpoint
from ..checkpoint.published import add_data_source_tags
from ..errors import InputError
from ..models.initialization import find_resume_checkpoint
from ..models.lm_model import LMModel
from ..models.validation_sample import ValidationSample
from ..text.tokenization_levels import BPE
from ..text.tools import LANG, MODEL_OPTIONS
from .criterion import FusionCrossEntropy
from .generator import build_generator
from .patches.command_line import is_option_explicit
from .patches.constraints import patch_interactive
from .tokenizers import PreparedText
from .word_scoring import ValidationTokenizer, attach_joiners

logger = logging.getLogger(__name__)

TASK_NAMES = (
    "translation",
    "translation_multi_simple_epoch",
    "translation_from_pretrained_bart",
    "language_modeling",
)


class DecodingHooks(FairseqTask):
    """The hooks of every task. A task's own overrides reach them through ``super()``."""

    @functools.wraps(FairseqTask.build_generator)
    def build_generator(self, models: Any, args: Any, *positional: Any, **keywords: Any) -> Any:
        return build_generator(self, super().build_generator, models, args, *positional, **keywords)

    def build_tokenizer(self, args: Any) -> Any:
        tokenizer = super().build_tokenizer(args)
        for joiner in attach_joiners(self):
            joiner.is_deferred |= isinstance(tokenizer, PreparedText)
        return tokenizer

    def build_bpe(self, args: Any) -> Any:
        patch_interactive()  # fairseq-interactive calls this before it reads its input
        option = MODEL_OPTIONS.get(getattr(args, "_name", None) or "")
        if option and LANG in str(path := getattr(args, option, "")):  # a model for each language
            args = copy.deepcopy(args)
            source_lang = ValidationSample.from_task(self).languages[0]
            setattr(args, option, path.replace(LANG, str(source_lang)))
        bpe = super().build_bpe(args)
        for joiner in attach_joiners(self):  # only the @@ decoders accept joined words
            joiner.is_deferred |= bpe is not None and joiner.subword_type != BPE
        return bpe


class TranslationHooks(TranslationTask, DecodingHooks):
    """Makes ``--eval-bleu`` count words instead of subwords or unsegmented sentences."""

    tokenizer: Any

    def _inference_with_bleu(self, generator: Any, sample: dict[str, Any], model: Any) -> Any:
        if not isinstance(self.tokenizer, ValidationTokenizer):
            joiner, dictionary = attach_joiners(self)[-1], self.target_dictionary
            joiner.is_deferred = True
            references = [
                dictionary.string(utils.strip_pad(target, dictionary.pad()))
                for target in sample["target"].cpu()
            ]
            self.tokenizer = ValidationTokenizer(self.tokenizer, joiner, references)
        return super()._inference_with_bleu(generator, sample, model)


class MultilingualHooks(TranslationMultiSimpleEpochTask, DecodingHooks):
    """Adds the dictionary entries of NLLB-200's last three embedding rows."""

    def build_model(self, args: Any, from_checkpoint: bool = False) -> Any:
        # Users of plain fairseq fill those rows with three placeholder languages.
        has_placeholders = len(self.langs) > len(getattr(args, "langs", None) or self.langs)
        if getattr(args, "add_data_source_prefix_tags", False) and not has_placeholders:
            add_data_source_tags(self)
        return super().build_model(args, from_checkpoint)


class LanguageModelingHooks(LanguageModelingTask, DecodingHooks):
    """Makes ``--sample-break-mode eos`` the default for this plugin's LMs.

    A fused LM reads one sentence at a time, whereas fairseq's default blocks begin and end in the
    middle of sentences.
    """

    def build_model(self, args: Any, from_checkpoint: bool = False) -> Any:
        is_training = not getattr(args, "stored", None)
        model = super().build_model(args, from_checkpoint)
        self.set_default_break_mode(model, args, is_training)
        return model

    def set_default_break_mode(self, model: Any, model_config: Any, is_training: bool) -> None:
        """Must precede ``load_dataset``, which fairseq's commands call after ``build_model``."""
        if not isinstance(model, LMModel):
            return
        root_config = self.args._get_parent() if hasattr(self.args, "_get_parent") else None
        context_window = getattr(getattr(root_config, "eval_lm", None), "context_window", 0)
        is_default = str(self.args.sample_break_mode) == "none"
        if not is_default or is_option_explicit("sample_break_mode") or context_window:
            return
        mode = "eos"
        if is_training and root_config:
            mode = _get_training_break_mode(model_config, root_config)
        logger.info("using --sample-break-mode %s", mode)
        self.args.sample_break_mode = mode
        if root_config:  # self.args is a copy; the checkpoint stores root_config
            root_config.task.sample_break_mode = mode


def _get_training_break_mode(model_config: Any, root_config: Any) -> str:
    """Return the break mode of the checkpoint to resume, or "eos" for a new run."""
    if "job_logging_cfg" in root_config or is_option_explicit("config_name"):
        raise InputError(
            "Hydra cannot distinguish sample_break_mode=none from a missing value. Set "
            "task.sample_break_mode to eos; for blocks of text, pass +task.sample_break_mode=none "
            "on the command line."
        )
    path = find_resume_checkpoint(model_config)
    if path is None or path == root_config.checkpoint.finetune_from_model:
        return "eos"
    return str(stored.get_options(read_checkpoint(path), "task").get("sample_break_mode", "eos"))


class ExtendedTask(FairseqTask):
    """The first base of an extended task, so its hooks run even if the task overrides them."""

    def train_step(
        self, sample: Any, model: Any, criterion: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if isinstance(criterion, FusionCrossEntropy):
            criterion.set_optimizer(optimizer)
        return super().train_step(sample, model, criterion, optimizer, *args, **kwargs)

    def valid_step(self, *args: Any, **kwargs: Any) -> Any:
        if names := getattr(self, "decoding_overrides", {}).keys() - {"precision"}:
            raise InputError(
                f"{min(names)} applies to decoding, not to a loss. To score references with it, "
                "use fairseq-generate --score-reference."
            )
        return super().valid_step(*args, **kwargs)


@functools.cache
def extend_task_class(task_class: type) -> type:
    """Return a subclass of ``task_class`` that has the same name and this module's hooks.

    The method resolution order is ``ExtendedTask``, ``task_class``, then the hooks, each directly
    before the fairseq class whose methods it overrides.
    """
    if issubclass(task_class, ExtendedTask):
        return task_class
    hooks: type = DecodingHooks
    if issubclass(task_class, TranslationTask):
        hooks = TranslationHooks
    elif issubclass(task_class, TranslationMultiSimpleEpochTask):
        hooks = MultilingualHooks
    elif issubclass(task_class, LanguageModelingTask):
        hooks = LanguageModelingHooks
    bases = (hooks,) if issubclass(hooks, task_class) else (task_class, hooks)
    return type(task_class.__name__, (ExtendedTask, *bases), {})


TASK_REGISTRY.update({name: extend_task_class(TASK_REGISTRY[name]) for name in TASK_NAMES})

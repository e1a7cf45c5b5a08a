"""The adapter from fairseq's generator interface to the decoding pipeline."""

from __future__ import annotations

import inspect
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from fairseq.dataclass.configs import GenerationConfig
from fairseq.search import BeamSearch
from fairseq.sequence_generator import SequenceGenerator, SequenceGeneratorWithAlignment
from fairseq.tasks.fairseq_task import FairseqTask
from fairseq.tasks.translation import TranslationTask
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask
from omegaconf import DictConfig, OmegaConf
from torch import Tensor

from ..decoding.builder import build_pipeline
from ..decoding.config import SETTING_NAMES, DecodingConfig
from ..decoding.ensemble import Ensemble
from ..decoding.pipeline import DecodingPipeline, Hypothesis
from ..errors import InputError
from ..lm.loading import MissingDictionaryError, get_dictionary_path
from ..models.fused_model import FusedModel
from ..models.stock_conversion import convert_fairseq_model, convert_to_native_layers
from ..models.validation_sample import ValidationSample
from ..search.constrained_beam import VERBATIM_TOKENS
from ..search.history import NBestTensors
from ..search.repetition import block_repeated_ngrams
from .patches.command_line import is_flag_given

logger = logging.getLogger(__name__)


class PipelineGenerator(SequenceGenerator):
    """Runs ``pipeline``'s beam search, or fairseq's for sampling and other strategies."""

    repeat_ngram_blocker: Any

    def __init__(self, *args: Any, pipeline: DecodingPipeline, flags: Any, **kwargs: Any) -> None:
        """``flags`` is fairseq's generation config. Where it has defaults, the pipeline's apply."""
        super().__init__(*args, **kwargs)
        self.pipeline, config = pipeline, pipeline.config
        if not getattr(flags, "sampling", False):
            self.beam_size = min(config.beam, self.vocab_size - 1)
        self.len_penalty, self.unk_penalty = config.lenpen, config.unkpen
        self.has_length_flags = _is_given(flags, "max_len_a") or _is_given(flags, "max_len_b")
        # On a CPU, fairseq's own blocker compares n-grams with the padding, and so blocks none.
        del self.repeat_ngram_blocker
        self.repeat_ngram_blocker = self._block_repeats if config.no_repeat_ngram_size else None

    def _block_repeats(
        self, tokens: Tensor, log_probs: Tensor, batch_size: int, beam_size: int, step: int
    ) -> Tensor:
        size = self.pipeline.config.no_repeat_ngram_size
        return block_repeated_ngrams(log_probs, tokens[:, 1 : step + 1], size)

    def _generate(
        self,
        sample: Any,
        prefix_tokens: Tensor | None = None,
        constraints: Tensor | None = None,
        bos_token: int | None = None,
    ) -> NBestTensors:
        source, config = sample["net_input"]["src_tokens"], self.pipeline.config
        if not self.has_length_flags:
            tag_count = len(self.pipeline.ensemble.tags.source_prefix)
            self.max_len_b = config.get_max_length(source.size(1) - 1 - tag_count)
        max_length = min(int(self.max_len_a * source.size(1) + self.max_len_b), self.max_len - 1)
        if self.min_len > max_length:
            raise InputError(f"--min-len {self.min_len} exceeds the maximum length, {max_length}.")
        prefix = [] if prefix_tokens is None else prefix_tokens.unique(dim=0).flatten().tolist()
        if constraints is None and self._is_plain_beam_search(prefix):
            sources = self._get_source_ids(source) if config.glossary else []
            nbest = self.pipeline.search_batch(
                *(source, self.eos if bos_token is None else bos_token, prefix, max_length),
                constraints=self.pipeline.build_constraints(sources),
                min_length=self.min_len,
                temperature=self.temperature,
                lenpen=config.lenpen,
            )
        elif names := config.fast_search_settings:
            raise InputError(
                f"Only plain beam search supports {', '.join(names)}. Remove that, or the flags "
                "for sampling, diversity, constraints or prefixes."
            )
        else:
            nbest = super()._generate(sample, prefix_tokens, constraints, bos_token)
        if config.reranks:
            self._rerank(source, nbest)
        for hypothesis in (x for row in nbest for x in row if VERBATIM_TOKENS in x):
            for position, token in hypothesis.pop(VERBATIM_TOKENS).items():
                hypothesis["tokens"][position] = self.tgt_dict.add_symbol(token.text)
        count = sum(len(hypotheses[0]["tokens"]) > max_length for hypotheses in nbest if hypotheses)
        if count and self.pipeline.models[0].has_fixed_weights:  # not during training
            logger.warning(
                "translations truncated at %d tokens (--max-len-b): %d", max_length, count
            )
        return nbest

    def _is_plain_beam_search(self, prefix: list[int]) -> bool:
        """``prefix`` may force one token on every translation, such as a language tag."""
        extensions = self.lm_model, self.token_indices_to_suppress
        return (
            type(self.search) is BeamSearch
            and all(extension is None for extension in extensions)
            and len(prefix) <= 1
            and not {self.eos, self.pad, self.unk} & set(prefix)
        )

    def _get_source_ids(self, source: Tensor) -> list[list[int]]:
        """Return the rows of ``source`` without padding, language tags and ``</s>``."""
        unpadded = ([i for i in row if i != self.pad] for row in source.tolist())
        return [ids[len(self.pipeline.ensemble.tags.source_prefix) : -1] for ids in unpadded]

    def _rerank(self, source: Tensor, nbest: NBestTensors) -> None:
        """Replace the scores in ``nbest``, and sort by them."""
        tags, lenpen = self.pipeline.ensemble.tags, self.pipeline.config.lenpen
        sources = self._get_source_ids(source)
        hypotheses = [[Hypothesis.from_tensors(x, tags, lenpen) for x in row] for row in nbest]
        for row, reranked in zip(nbest, self.pipeline.rerank(sources, hypotheses)):
            for tensors, hypothesis in zip(row, reranked):
                tensors["score"] = tensors["score"].new_tensor(hypothesis.normalize_score(lenpen))
            row.sort(key=lambda tensors: -tensors["score"])


class AligningGenerator(SequenceGeneratorWithAlignment, PipelineGenerator):
    """``--print-alignment`` over the same search."""


def build_generator(
    task: Any,
    build_fairseq_generator: Callable[..., Any],
    models: Any,
    args: Any,
    seq_gen_cls: Any = None,
    extra_gen_cls_kwargs: dict[str, Any] | None = None,
    **kwargs: Any,
) -> Any:
    """The task hook behind fairseq's commands, ``--eval-bleu`` and the hub interface."""
    extra = dict(extra_gen_cls_kwargs or {})
    overrides = dict(getattr(task, "decoding_overrides", {}))
    precision = overrides.pop("precision", None)
    overrides |= _get_hub_keywords(args)
    overrides |= _translate_lm_flags(args, overrides)
    ensemble = _get_ensemble(task, models, args, precision, is_required=bool(overrides))
    if ensemble is None:
        return build_fairseq_generator(models, args, seq_gen_cls, extra, **kwargs)
    config = DecodingConfig().with_overrides(**overrides | _get_search_flags(args))
    config = config.for_nbest(getattr(args, "nbest", 1))
    try:
        pipeline = build_pipeline(ensemble, config)
    except MissingDictionaryError:  # fairseq takes that of --lm-path from the data directory
        dictionary = get_dictionary_path(ValidationSample.from_task(task).directory)
        if not (getattr(args, "lm_path", None) and os.path.isfile(dictionary)):
            raise
        pipeline = build_pipeline(ensemble, config.with_overrides(shallow_lm_dict=dictionary))
    if overrides:
        settings = (
            f"{name}={getattr(config, name)}"
            for name in dict.fromkeys([*overrides, "beam", "lenpen"])
        )
        logger.info("decoding with %s", " ".join(settings))
    if getattr(args, "lm_path", None):
        extra.pop("lm_model", None)  # fairseq would add its scores a second time

    if seq_gen_cls is None and not getattr(args, "score_reference", False):
        config.validate_nbest(min(getattr(args, "nbest", 1), config.beam))
        seq_gen_cls, extra = PipelineGenerator, extra | {"pipeline": pipeline, "flags": args}
        if alignment := getattr(args, "print_alignment", None):
            seq_gen_cls, extra["print_alignment"] = AligningGenerator, alignment
        return build_fairseq_generator(pipeline.models, args, seq_gen_cls, extra, **kwargs)
    reranking = ["reranking (channel_model, feature_weights, text LMs)"] * pipeline.config.reranks
    if names := config.fast_search_settings + reranking:
        raise InputError(
            f"Only this plugin's beam search supports {', '.join(names)}. Remove that, or "
            "--score-reference."
        )
    generator = build_fairseq_generator(pipeline.models, args, seq_gen_cls, extra, **kwargs)
    generate = generator.generate  # fairseq's scorer runs the models that it is called with
    generator.generate = lambda _, *rest, **options: generate(pipeline.models, *rest, **options)
    return generator


def is_text_translation(task: Any) -> bool:
    """Whether ``task`` translates text, and gets its generator from :func:`build_generator`."""
    builders = FairseqTask.build_generator, TranslationMultiSimpleEpochTask.build_generator
    translates = isinstance(task, TranslationTask | TranslationMultiSimpleEpochTask)
    return translates and inspect.unwrap(type(task).build_generator) in builders


def _get_ensemble(
    task: Any, models: Sequence[Any], args: Any, precision: str | None, is_required: bool
) -> Ensemble | None:
    """Return None for stock models that fairseq's own generator should decode.

    The result is cached on ``task``, since the hub interface builds a generator for every call.
    """
    is_loaded = all(getattr(model, "_is_generation_fast", False) for model in models)
    has_stock_model = not all(isinstance(model, FusedModel) for model in models)
    if has_stock_model and not (is_text_translation(task) and (is_loaded or is_required)):
        return None
    can_port = is_loaded and not getattr(args, "retain_dropout", False)
    addresses = [next(model.parameters()).data_ptr() for model in models]
    key = list(models), addresses, can_port, is_required
    cached_key, ensemble = vars(task).get("cached_ensemble", (None, None))
    if cached_key != key:
        members = [_convert_model(x, task, can_port, is_required, precision) for x in models]
        ensemble = Ensemble(members, task, precision) if all(members) else None  # type: ignore[arg-type]
        task.cached_ensemble = key, ensemble
    return ensemble


@torch.no_grad()
def _convert_model(
    model: Any, task: Any, can_port: bool, is_required: bool, precision: str | None
) -> FusedModel | None:
    if isinstance(model, FusedModel):
        return model
    if is_required:
        converted: FusedModel | None = convert_fairseq_model(model, task, can_port)
    else:
        converted = convert_to_native_layers(model, task) if can_port else None
    if converted:
        converted.decoder.precision = precision or "fp32"
    elif precision not in (None, "fp32"):
        logger.warning("this model runs on fairseq's own layers: precision has no effect on it")
    return converted


def _get_hub_keywords(args: Any) -> dict[str, Any]:
    """This plugin's settings among the keywords of a hub call, which fairseq adds to ``args``."""
    if not isinstance(args, DictConfig):
        return {}
    values = cast(dict[str, Any], OmegaConf.to_container(args))
    names = (name for name in SETTING_NAMES if not hasattr(GenerationConfig, name))
    return {name: values[name] for name in names if name in values}


def _get_search_flags(args: Any) -> dict[str, Any]:
    """The settings that fairseq's flags give, which take precedence over ``--model-overrides``."""
    names = ["lenpen", "unkpen", "no_repeat_ngram_size"]
    names += ["beam"] * (not getattr(args, "sampling", False))
    settings = {name: getattr(args, name) for name in names if _is_given(args, name)}
    return settings | ({"lenpen": 0.0} if getattr(args, "unnormalized", False) else {})


def _translate_lm_flags(args: Any, overrides: dict[str, Any]) -> dict[str, Any]:
    """Return ``--lm-path`` and ``--lm-weight`` as ``shallow_lm`` and ``shallow_weight``."""
    path, weight = getattr(args, "lm_path", None), getattr(args, "lm_weight", None) or 0.0
    has_weight = "shallow_weight" in overrides
    if (path and overrides.get("shallow_lm")) or (weight and has_weight):
        raise InputError(
            "The decoding LM or its weight is given twice: use --lm-path and --lm-weight, or "
            "shallow_lm and shallow_weight."
        )
    if is_flag_given("lm_path") and not (has_weight or is_flag_given("lm_weight")):
        raise InputError(
            "--lm-path would have no effect, since fairseq's default --lm-weight is 0. Give one, "
            "such as --lm-weight 0.3; dynfusion tune finds the best."
        )
    settings = {"shallow_lm": path} if path else {}
    return settings | ({"shallow_weight": weight} if (path or weight) and not has_weight else {})


def _is_given(args: Any, name: str) -> bool:
    """Whether fairseq's generation option ``name`` was set, even if to its default."""
    default = getattr(GenerationConfig, name)
    return hasattr(args, name) and (getattr(args, name) != default or is_flag_given(name))

"""The translation model that every fused architecture extends."""

from __future__ import annotations

import logging
from typing import Any

import torch
from fairseq.models import FairseqEncoder, FairseqEncoderDecoderModel
from fairseq.tasks.language_modeling import LanguageModelingTask
from torch import Tensor

from ..errors import InputError
from ..fusion import FUSIONS, FusionConfig
from ..fusion.base import compute_lm_share
from ..nn.precision import log_softmax
from ..nn.tensor_tree import TensorTree
from ..nn.vocabulary_subset import VocabularySubset
from ..translator.base import Translator
from . import initialization
from .fused_decoder import FusedDecoder
from .language_tags import LanguageTags
from .loss_model import LossModel
from .options import (
    FusionOptions,
    read_options,
    set_saved_option,
    validate_overrides,
    validate_trainable,
)

logger = logging.getLogger(__name__)


class FusedModel(LossModel, FairseqEncoderDecoderModel):
    """An architecture supplies ``build_translator``; the rest is the same for all."""

    decoder: FusedDecoder
    awaits_weights = False
    shape_options: tuple[str, ...] = ()  # those that --init-from takes from its checkpoint

    def __init__(
        self,
        encoder: FairseqEncoder,
        decoder: FusedDecoder,
        task: Any,
        method: str = "none",
        lm_source: str | None = None,
    ) -> None:
        super().__init__(encoder, decoder)
        decoder.tags = LanguageTags.from_task(task)
        self.fusion_method, self.lm_source = method, lm_source

    @classmethod
    def build_translator(cls, cfg: Any, task: Any) -> tuple[FairseqEncoder, Translator]:
        raise NotImplementedError

    @classmethod
    def extract_translator_weights(cls, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """The part of a checkpoint that ``--init-from`` takes, under this model's names."""
        prefixes = initialization.TRANSLATOR_PREFIXES
        return {key: weight for key, weight in weights.items() if key.startswith(prefixes)}

    @classmethod
    def check_translator(cls, cfg: Any, saved: dict[str, Any], path: str) -> None:
        """Reject ``path`` if its ``saved`` options differ in a way that no shape reveals."""

    @classmethod
    def build_model(cls, cfg: Any, task: Any) -> FusedModel:
        if isinstance(task, LanguageModelingTask):
            raise InputError(
                f"--arch {cls.arch} is a translator: give it --task translation and the "
                "translation directory. For an LM, use an --arch such as fusion_lstm_lm."
            )
        options = read_options(FusionOptions, cfg)
        if options.fusion != "shallow" and options.fusion_weight != FusionOptions.fusion_weight:
            logger.warning(
                "--fusion-weight has no effect on --fusion %s, only on shallow. At decoding, "
                "shallow_weight adds a weight to any method.",
                options.fusion,
            )
        if options.stored is None:
            validate_trainable(options)
        start = initialization.resolve_initialization(cls, cfg, options, task)
        encoder, translator = cls.build_translator(cfg, task)
        if options.stored is None:
            set_saved_option(cfg, cls.arch, "stored", start.stored)
            set_saved_option(cfg, cls.arch, "fusion_lm", start.lm_source)
            set_saved_option(cfg, cls.arch, "fusion_lm_dict", None)  # the tokens are in "stored"

        fusion = None
        if start.lm is not None:
            vocabulary_size, embed_dim = translator.embed_tokens.weight.shape
            sizes = translator.state_size, embed_dim, vocabulary_size
            fusion = FUSIONS[options.fusion](FusionConfig(*sizes, start.lm, options.fusion_weight))
            if fusion.freezes_translator:
                encoder.requires_grad_(False)
                translator.requires_grad_(False)
        decoder = FusedDecoder(
            task.target_dictionary, options.precision, translator, start.lm, fusion
        )
        model = cls(encoder, decoder, task, options.fusion, start.lm_source)
        model.awaits_weights = not start.is_new
        if start.initial is not None:
            initialization.initialize_translator(model, start.initial, str(options.init_from), task)
        return model

    def forward(
        self,
        src_tokens: Tensor,
        src_lengths: Tensor | None = None,
        prev_output_tokens: Any = None,
        target: Tensor | None = None,
        label_smoothing: float = 0.0,
    ) -> tuple[Tensor, dict[str, Any]]:
        """Logits and attention for fairseq's criteria or, given the ``target``, ``loss``."""
        if self.awaits_weights:
            raise RuntimeError(
                "This model was built for a checkpoint whose weights are not loaded."
            )
        if target is None:
            with self.use_precision():
                return self.decoder(prev_output_tokens, self.encode(src_tokens))
        return self.loss((src_tokens, prev_output_tokens), target, label_smoothing)

    def encode(self, src_tokens: Tensor) -> Any:
        return self.encoder(src_tokens, (src_tokens != self.encoder.dictionary.pad()).sum(1))

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        result = super().load_state_dict(*args, **kwargs)
        self.awaits_weights = False
        return result

    def prepare_for_inference_(self, cfg: Any) -> None:
        validate_overrides(getattr(getattr(cfg, "common_eval", None), "model_overrides", None))
        super().prepare_for_inference_(cfg)

    @property
    def statistics(self) -> tuple[str, ...]:  # type: ignore[override]
        if self.decoder.lm is None:
            return ()
        return ("lm_tokens", "lm_share", "lm_loss")[: 2 + self.decoder.lm.predicts_target]

    def _read(self, *inputs: Tensor) -> tuple[Tensor, TensorTree]:
        src_tokens, prev_output_tokens = inputs
        states, _, lm_features = self.decoder.read(prev_output_tokens, self.encode(src_tokens))
        return states, lm_features

    def _compute_logits(
        self, states: Tensor, constants: TensorTree, subset: VocabularySubset
    ) -> Tensor:
        return self.decoder.fuse(states, constants, subset)[0]

    def _compute_statistics(
        self, states: Tensor, constants: TensorTree, targets: Tensor
    ) -> list[Tensor]:
        fusion, inputs = self.decoder.fusion, self.decoder.build_fusion_inputs(states, constants)
        assert fusion is not None
        logits = fusion(inputs), fusion.compute_logits_without_lm(inputs)
        share = compute_lm_share(*map(log_softmax, logits))
        values = [torch.ones_like(share), share]
        if inputs.lm.adapter.predicts_target:
            values.append(-inputs.lm.log_probs.gather(1, targets[:, None])[:, 0])
        return values

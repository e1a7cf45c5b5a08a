"""Wraps a language model as a fairseq model that can be trained, scored and sampled."""

from __future__ import annotations

from typing import Any

from fairseq.data import Dictionary
from fairseq.models import FairseqLanguageModel
from fairseq.tasks.translation import TranslationTask
from torch import Tensor

from ..checkpoint import stored
from ..checkpoint.files import read_checkpoint
from ..errors import InputError
from ..lm.base import LanguageModel, Spec
from ..lm.kinds import build_lm
from ..nn.tensor_tree import TensorTree
from ..nn.vocabulary_subset import VocabularySubset
from .incremental_decoder import IncrementalDecoder, Prediction
from .initialization import find_resume_checkpoint
from .loss_model import LossModel
from .options import ModelOptions, read_options, set_saved_option, validate_trainable


class LMDecoder(IncrementalDecoder):
    def __init__(self, dictionary: Dictionary, precision: str, network: LanguageModel) -> None:
        super().__init__(dictionary, precision)
        self.network = network
        self.has_static_shapes = network.has_static_shapes
        self.max_vocabulary_size = len(network.symbols)
        self.unvalidated_vocabulary: list[str] | None = list(dictionary.symbols)

    def validate_dictionary(self) -> None:
        """Validate the task's dictionary on first use, not at construction.

        For ``--lm-path``, fairseq builds the LM with the translator's dictionary; a fused model
        then loads the file itself and maps tokens by their strings.
        """
        if (vocabulary := self.unvalidated_vocabulary) is not None:
            _validate_vocabulary(self.network.spec, vocabulary, "this language model")
            self.unvalidated_vocabulary = None

    def max_positions(self) -> int:
        return self.network.max_positions

    def predict_all(self, tokens: Tensor, encoder_out: Any) -> Prediction:
        self.validate_dictionary()
        return Prediction(self.network.logits(self.network(tokens).flatten(0, 1)))

    def start(self, batch_size: int, encoder_out: Any) -> tuple[TensorTree, TensorTree]:
        self.validate_dictionary()
        return (), self.network.start(batch_size)

    def step(
        self, tokens: Tensor, state: TensorTree, memory: TensorTree
    ) -> tuple[Prediction, TensorTree]:
        features, state = self.network.step(tokens, state)
        return Prediction(self.network.logits(features)), state


class LMModel(LossModel, FairseqLanguageModel):
    """Subclasses implement ``build_spec``. A checkpoint contains the LM's vocabulary."""

    decoder: LMDecoder

    @classmethod
    def build_spec(cls, cfg: Any) -> Spec:
        """Return the LM's spec without its vocabulary."""
        raise NotImplementedError

    @classmethod
    def build_model(cls, cfg: Any, task: Any) -> LMModel:
        if isinstance(task, TranslationTask):
            raise InputError(
                f"{cls.arch} is a language model, and the task is translation. Pass the LM's "
                "data directory with --task language_modeling, or use a translator's --arch."
            )
        options = read_options(ModelOptions, cfg)
        dictionary = task.source_dictionary
        if options.stored is not None:
            spec = stored.unpack_metadata(options.stored)["lm"]
        else:
            validate_trainable(options)
            spec = {**cls.build_spec(cfg), "symbols": list(dictionary.symbols)}
            set_saved_option(cfg, cls.arch, "stored", stored.pack_metadata({"lm": spec}))
            if path := find_resume_checkpoint(cfg):
                packed = stored.get_options(read_checkpoint(path), "model").get("stored")
                if packed is not None:
                    saved_spec = stored.unpack_metadata(packed).get("lm", {})
                    _validate_vocabulary(saved_spec, spec["symbols"], path)
        return cls(LMDecoder(dictionary, options.precision, build_lm(spec)))

    def forward(
        self,
        src_tokens: Tensor,
        target: Tensor | None = None,
        label_smoothing: float = 0.0,
        **decoder_options: Any,
    ) -> tuple[Tensor, dict[str, Any]]:
        """Return logits for fairseq's criteria or, if ``target`` is given, ``loss``."""
        if target is None:
            return self.decoder(src_tokens, **decoder_options)
        return self.loss((src_tokens,), target, label_smoothing)

    def _read(self, *inputs: Tensor) -> tuple[Tensor, TensorTree]:
        self.decoder.validate_dictionary()
        return self.decoder.network(*inputs), ()

    def _compute_logits(
        self, states: Tensor, constants: TensorTree, subset: VocabularySubset
    ) -> Tensor:
        return self.decoder.network.compute_subset_logits(states, subset)


def _validate_vocabulary(spec: Spec, vocabulary: list[str], description: str) -> None:
    expected = stored.compute_vocabulary_fingerprint(spec.get("symbols", []))
    stored.check_dictionary(expected, vocabulary, "dict.txt", description)

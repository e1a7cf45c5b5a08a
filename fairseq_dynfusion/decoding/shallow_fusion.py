"""A translator as the search sees it: with weighted LMs added, and its internal LM subtracted."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..lm.arpa.model import NgramLanguageModel
from ..lm.vocabulary_adapters.base import LMOutput, VocabularyAdapter
from ..lm.vocabulary_adapters.token_matching import TokenMatchingAdapter
from ..models.fused_decoder import FusedDecoder
from ..models.fused_model import FusedModel
from ..models.incremental_decoder import Prediction
from ..models.language_tags import EOS, LanguageTags
from ..nn.precision import get_accumulation_dtype, get_compute_dtype, log_softmax
from ..nn.row_layout import DENSE_LAYOUT, RowLayout
from ..nn.tensor_tree import TensorTree, tree_map
from ..nn.vocabulary_subset import FULL_VOCABULARY, VocabularySubset
from ..translator.base import Translator


class ShallowFusionScorer(nn.Module):
    """Computes ``sum_i weight_i * log p_i - ilm_weight * log p_internal`` (equation 3.1.1).

    ``fused_weight`` applies to the model's fused LM. The internal LM is the translator with an
    all-zero source. A term of weight 0 is not computed. No LM reads or scores a language tag.
    """

    lms: Any  # a ModuleList of vocabulary adapters

    def __init__(
        self,
        weighted_lms: Iterable[tuple[VocabularyAdapter, float]],
        fused_weight: float,
        ilm_weight: float,
        tags: LanguageTags,
    ) -> None:
        super().__init__()
        weighted_lms = [(lm, weight) for lm, weight in weighted_lms if weight]
        self.lms = nn.ModuleList(lm for lm, _ in weighted_lms)
        self.weights = [weight for _, weight in weighted_lms]
        self.fused_weight, self.ilm_weight, self.tags = fused_weight, ilm_weight, tags

    @property
    def active_terms(self) -> tuple[Hashable, ...]:
        """Identifies the terms that are computed, independently of their weights."""
        return tuple(self.lms), bool(self.fused_weight), bool(self.ilm_weight)

    def sum_terms(
        self,
        added: Sequence[Tensor],
        fused: Tensor | None,
        internal: Tensor | None,
        weights: Tensor | None = None,
    ) -> Tensor:
        """The weighted sum of log-probabilities of one shape. ``added`` are those of ``lms``."""
        terms = [*added, fused, internal]
        if weights is None:
            weights = self._get_weight_vector(next(term for term in terms if term is not None))
        (first, first_weight), *rest = [(t, w) for t, w in zip(terms, weights) if t is not None]
        total = first * first_weight
        for term, weight in rest:
            total.addcmul_(term, weight)
        return total

    def forward(self, translator: Translator, tokens: Tensor, fused: LMOutput | None) -> Tensor:
        """(B, T) previous tokens -> (B * T, V) scores."""
        lm_features = tuple(extract_lm_features(lm, tokens, self.tags) for lm in self.lms)
        states = compute_internal_states(translator, tokens) if self.ilm_weight else None
        lm_features, states = tree_map(lambda t: t.flatten(0, 1), (lm_features, states))
        scores = self._score_rows(translator, lm_features, states, fused)
        scores.view(*tokens.shape, -1)[:, : len(self.tags.prefix)] = 0
        return scores

    def start(self, translator: Translator, n: int) -> tuple[TensorTree, TensorTree]:
        """The memory and the initial state. The LM states are None until a forced tag has passed.

        The weights are part of the memory, so that one CUDA graph serves any weights.
        """
        memory, state = (
            translator.start(translator.create_zero_source(n)) if self.ilm_weight else ((), ())
        )
        weights = self._get_weight_vector(next(translator.parameters())).expand(n, -1)
        return (memory, weights), (None if self.tags.prefix else self._start_lms(n), state)

    def step(
        self,
        translator: Translator,
        tokens: Tensor,
        state: TensorTree,
        memory: TensorTree,
        fused: LMOutput | None,
        columns: VocabularySubset,
        layout: RowLayout,
    ) -> tuple[Tensor | None, TensorTree]:
        """(N,) tokens -> (N, C) scores and the next state."""
        lm_states, internal_state = state
        states = None
        if self.ilm_weight:
            states, _, internal_state = translator.step(tokens, internal_state, memory[0], layout)
        if lm_states is None:
            return None, (self._start_lms(len(tokens)), internal_state)
        if self.tags.target is not None:
            tokens = tokens.masked_fill(tokens == self.tags.target, EOS)
        steps = [lm.step(tokens, lm_state) for lm, lm_state in zip(self.lms, lm_states)]
        lm_features = [features for features, _ in steps]
        scores = self._score_rows(translator, lm_features, states, fused, columns, memory[1][0])
        return scores, (tuple(lm_state for _, lm_state in steps), internal_state)

    def _get_weight_vector(self, like: Tensor) -> Tensor:
        weights = [*self.weights, self.fused_weight, -self.ilm_weight]
        return like.new_tensor(weights, dtype=get_accumulation_dtype(like))

    def _start_lms(self, n: int) -> TensorTree:
        return tuple(lm.start(n) for lm in self.lms)

    def _score_rows(
        self,
        translator: Translator,
        lm_features: Any,
        states: Tensor | None,
        fused: LMOutput | None,
        columns: VocabularySubset = FULL_VOCABULARY,
        weights: Tensor | None = None,
    ) -> Tensor:
        """Each term is normalized over its whole vocabulary, so tuned weights suit a shortlist."""
        return self.sum_terms(
            [_compute_lm_log_probs(lm, rows, columns) for lm, rows in zip(self.lms, lm_features)],
            fused.log_probs if fused and self.fused_weight else None,
            None
            if states is None
            else columns.gather_columns(log_softmax(translator.logits(states))),
            weights,
        )


class ShallowFusionDecoder(FusedDecoder):
    """The modules of ``base``, with ``fused_lm`` as their LM and the terms of ``scorer`` added."""

    def __init__(
        self,
        base: FusedDecoder,
        fused_lm: VocabularyAdapter | None,
        scorer: ShallowFusionScorer | None,
    ) -> None:
        super().__init__(base.dictionary, base.precision, base.translator, fused_lm, base.fusion)
        self.scorer = scorer

    @property
    def adapters(self) -> list[VocabularyAdapter]:
        return [*super().adapters, *(self.scorer.lms if self.scorer else ())]

    def predict_all(self, tokens: Tensor, encoder_out: Any) -> Prediction:
        prediction = super().predict_all(tokens, encoder_out)
        if self.scorer is None:
            return prediction
        scores = self.scorer(self.translator, tokens, prediction.fused_lm)
        return prediction._replace(shallow_scores=scores)

    def start(self, n: int, encoder_out: Any) -> tuple[TensorTree, TensorTree]:
        memory, state = super().start(n, encoder_out)
        lm_memory, lm_state = self.scorer.start(self.translator, n) if self.scorer else ((), ())
        return (memory, lm_memory), (state, lm_state)

    def step(
        self,
        tokens: Tensor,
        state: TensorTree,
        memory: TensorTree,
        columns: VocabularySubset = FULL_VOCABULARY,
        layout: RowLayout = DENSE_LAYOUT,
    ) -> tuple[Prediction, TensorTree]:
        prediction, base_state = super().step(tokens, state[0], memory[0], columns, layout)
        if self.scorer is None:
            return prediction, (base_state, ())
        scores, lm_state = self.scorer.step(
            self.translator, tokens, state[1], memory[1], prediction.fused_lm, columns, layout
        )
        return prediction._replace(shallow_scores=scores), (base_state, lm_state)


class ShallowFusionModel(FusedModel):
    """A :class:`.SearchModel` for one decoding config. It shares the weights of ``base``.

    ``fused_lm`` is the LM that the fusion method reads, with its name.
    """

    decoder: ShallowFusionDecoder

    def __init__(
        self,
        base: FusedModel,
        task: Any,
        fused_lm: tuple[VocabularyAdapter | None, str | None],
        scorer: ShallowFusionScorer | None,
    ) -> None:
        decoder = ShallowFusionDecoder(base.decoder, fused_lm[0], scorer)
        super().__init__(base.encoder, decoder, task, base.fusion_method, fused_lm[1])
        decoder.tags = base.decoder.tags
        self.has_fixed_weights: bool = base._is_generation_fast

    @property
    def is_graph_capturable(self) -> bool:
        return self.decoder.has_static_step

    @property
    def cache_key(self) -> Hashable:
        decoder, weight = self.decoder, next(self.parameters())
        terms = decoder.scorer and decoder.scorer.active_terms
        return terms, decoder.lm, decoder.precision, get_compute_dtype(weight), weight.data_ptr()

    def start_search(self, source: Tensor) -> tuple[TensorTree, TensorTree]:
        with self.use_precision():
            return self.decoder.start(len(source), self.encode(source))

    def search_step(
        self,
        tokens: Tensor,
        state: TensorTree,
        memory: TensorTree,
        temperature: float,
        columns: VocabularySubset = FULL_VOCABULARY,
        layout: RowLayout = DENSE_LAYOUT,
    ) -> tuple[Tensor, Tensor | None, TensorTree]:
        with self.use_precision():
            prediction, state = self.decoder.step(tokens, state, memory, columns, layout)
        logits = prediction.logits if temperature == 1 else prediction.logits / temperature
        scores = self.decoder.compute_scores(logits, prediction.shallow_scores)
        return scores, prediction.attention, state


def _compute_lm_log_probs(
    lm: VocabularyAdapter, rows: TensorTree, columns: VocabularySubset
) -> Tensor:
    """Return ``LMOutput.log_probs``, which an n-gram LM computes sparsely on a CPU."""
    network = lm.network
    if (
        type(lm) is TokenMatchingAdapter
        and isinstance(network, NgramLanguageModel)
        and rows[0].is_cpu
    ):
        log_probs = network.compute_token_log_probs(rows[0], lm.target_to_lm_ids)
        return columns.gather_columns(log_probs.add_(lm.unk_log_share))
    return LMOutput(lm, rows, columns).log_probs


def extract_lm_features(lm: VocabularyAdapter, tokens: Tensor, tags: LanguageTags) -> TensorTree:
    """An LM's (B, T, ...) features for decoder inputs. They are undefined at a language tag."""
    if tags.target is None:
        return lm(tokens)
    tag_count = len(tags.prefix)
    untagged = tokens[:, tag_count:].clone()
    untagged[:, 0] = EOS
    return tree_map(lambda t: torch.cat([t[:, :tag_count], t], 1), lm(untagged))


def compute_internal_states(translator: Translator, tokens: Tensor) -> Tensor:
    """(B, T) previous tokens -> (B, T, H) states of the internal LM."""
    return translator(tokens, translator.create_zero_source(len(tokens)))[0]

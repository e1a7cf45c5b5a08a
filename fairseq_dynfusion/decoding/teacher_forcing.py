"""The teacher-forced pass over given translations, for scoring, reranking and inspection."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..fusion.base import FusionInputs
from ..lm.vocabulary_adapters.base import LMOutput, VocabularyAdapter
from ..models.fused_model import FusedModel
from ..models.language_tags import EOS, LanguageTags, pad_sequences
from ..nn.matmul import WeightCache
from ..nn.precision import log_softmax
from ..nn.tensor_tree import tree_map
from .batching import TokenIds, batch_by_length, validate_lengths
from .shallow_fusion import ShallowFusionScorer, compute_internal_states, extract_lm_features

MAX_BATCH_VALUES = {"cpu": 2**23, "cuda": 2**27}  # target tokens times vocabulary size
MIN_BATCH_WIDTH = 2048  # below this vocabulary size, the model's states take most of the memory

# The outputs of an ensemble's members -> (N,) token scores.
type TokenScorer = Callable[[list[TeacherForcedOutput]], Tensor]


class PrefixBatch:
    """The N target tokens of a batch, sentence after sentence, each sentence with its ``</s>``.

    Distributions are computed for R rows: one for each distinct prefix within a group. ``groups``
    has the group of each target. If all groups differ, R equals N.
    """

    def __init__(
        self,
        targets: Sequence[TokenIds],
        groups: Sequence[Hashable],
        tags: LanguageTags,
        device: torch.device,
        eos: int = EOS,
    ) -> None:
        self.tags = tags
        inputs = [[tags.first_input if eos == EOS else eos, *tags.prefix, *ids] for ids in targets]
        self.previous = pad_sequences(inputs, device)  # (B, T)
        self.lengths = [len(row) for row in inputs]
        max_length = self.previous.size(1)
        trie: dict[Any, int] = {}
        positions: list[int] = []  # of each row, in the flattened (B, T)
        token_rows = []
        for sentence, (group, row) in enumerate(zip(groups, inputs)):
            node: Any = (group,)
            for position, token in enumerate(row, sentence * max_length):
                node = trie.setdefault((node, token), len(positions))
                if node == len(positions):
                    positions.append(position)
                token_rows.append(node)
        tokens = [token for row in inputs for token in (*row[1:], eos)]
        self.tokens, self.token_rows, self._positions = map(
            self.previous.new_tensor, (tokens, token_rows, positions)
        )

    def select_rows(self, values: Any) -> Any:
        """Nested (B, T, ...) tensors -> (R, ...)."""
        return tree_map(lambda t: t.flatten(0, 1).index_select(0, self._positions), values)

    def gather_targets(self, log_probs: Tensor) -> Tensor:
        """(R, V) -> (N,): the entries of the target tokens."""
        return log_probs[self.token_rows, self.tokens].float()

    def gather_untagged_targets(self, log_probs: Tensor) -> Tensor:
        """:meth:`gather_targets` with 0 at language tags, which no LM scores."""
        values, tag = self.gather_targets(log_probs), self.tags.prefix
        return values.masked_fill(self.tokens == tag[0], 0) if tag else values

    def run_lm(self, lm: VocabularyAdapter) -> LMOutput:
        """The output of ``lm`` at the R rows."""
        return LMOutput(lm, self.select_rows(extract_lm_features(lm, self.previous, self.tags)))

    def sum_by_sentence(self, values: Tensor) -> list[float]:
        """(N,) -> the sum over each sentence."""
        ends = values.double().cumsum(0)[self.tokens.new_tensor(self.lengths).cumsum(0) - 1]
        return ends.diff(prepend=ends.new_zeros(1)).tolist()


class TeacherForcedOutput:
    """The outputs of ``model`` at the rows of ``prefixes``, each computed on first use.

    ``sources`` has a sentence for each target. A repeated source is encoded once.
    """

    def __init__(
        self, model: FusedModel, sources: Sequence[TokenIds], prefixes: PrefixBatch
    ) -> None:
        self.model, self.decoder, self.fusion = model, model.decoder, model.decoder.fusion
        self.scorer: ShallowFusionScorer | None = getattr(model.decoder, "scorer", None)
        self.sources, self.prefixes = sources, prefixes

    @cached_property
    def _translator_output(self) -> tuple[Tensor, Tensor | None]:
        previous = self.prefixes.previous
        distinct: dict[tuple[int, ...], int] = {}
        order = [distinct.setdefault(tuple(source), len(distinct)) for source in self.sources]
        with self.model.use_precision():
            encoded = self.model.encode(
                self.decoder.tags.build_source_tokens(list(distinct), previous.device)
            )
            if len(distinct) < len(order):
                encoded = self.model.encoder.reorder_encoder_out(
                    encoded, previous.new_tensor(order)
                )
            return self.prefixes.select_rows(self.decoder.translator(previous, encoded))

    @property
    def states(self) -> Tensor:
        """(R, H) states of the translator."""
        return self._translator_output[0]

    @property
    def source_attention(self) -> Tensor | None:
        """(R, S) weights. The source's tokens follow any language tag."""
        return self._translator_output[1]

    @cached_property
    def fused_lm(self) -> LMOutput:
        """The output of the model's fused LM, which it must have."""
        assert (lm := self.decoder.lm) is not None
        with self.model.use_precision():
            return LMOutput(lm, self.prefixes.select_rows(lm(self.prefixes.previous)))

    @cached_property
    def inputs(self) -> FusionInputs:
        """The inputs of the fusion method."""
        with self.model.use_precision():
            return self.decoder.build_fusion_inputs(self.states, self.fused_lm.lm_features)

    @cached_property
    def log_probs(self) -> Tensor:
        """(R, V) log-probabilities of the model, without shallow fusion."""
        with self.model.use_precision():
            if self.fusion is None:
                return log_softmax(self.decoder.translator.logits(self.states))
            return log_softmax(self.fusion(self.inputs))

    @cached_property
    def log_probs_without_lm(self) -> Tensor:
        """(R, V) log-probabilities without the fused LM's term."""
        if self.fusion is None:
            return self.log_probs
        with self.model.use_precision():
            return log_softmax(self.fusion.compute_logits_without_lm(self.inputs))

    def compute_lm_log_probs(self, lm: VocabularyAdapter | None = None) -> Tensor:
        """(R, V) log-probabilities of ``lm``, by default the fused LM."""
        with self.model.use_precision():
            return (self.prefixes.run_lm(lm) if lm else self.fused_lm).log_probs

    def compute_internal_log_probs(self) -> Tensor:
        """(R, V) log-probabilities of the internal LM."""
        translator = self.decoder.translator
        with self.model.use_precision():
            states = compute_internal_states(translator, self.prefixes.previous)
            return log_softmax(translator.logits(self.prefixes.select_rows(states)))

    def compute_search_scores(self) -> Tensor:
        """(N,) token scores as the search sums them, with shallow fusion."""
        scores, scorer = self.prefixes.gather_targets(self.log_probs), self.scorer
        if scorer is None:
            return scores
        gather = self.prefixes.gather_untagged_targets
        return scores + scorer.sum_terms(
            [gather(self.compute_lm_log_probs(lm)) for lm in scorer.lms],
            gather(self.compute_lm_log_probs()) if scorer.fused_weight else None,
            gather(self.compute_internal_log_probs()) if scorer.ilm_weight else None,
        )


def score_as_search(outputs: list[TeacherForcedOutput]) -> Tensor:
    return _average_probabilities([output.compute_search_scores() for output in outputs])


def score_translator(outputs: list[TeacherForcedOutput]) -> Tensor:
    gather = outputs[0].prefixes.gather_targets
    return _average_probabilities([gather(output.log_probs) for output in outputs])


def score_without_lm(outputs: list[TeacherForcedOutput]) -> Tensor:
    gather = outputs[0].prefixes.gather_targets
    return _average_probabilities([gather(output.log_probs_without_lm) for output in outputs])


def score_fused_lm(outputs: list[TeacherForcedOutput]) -> Tensor:
    """Use the first fused LM that predicts the translator's tokens."""
    output = next(output for output in outputs if has_scoring_lm(output.model))
    return output.prefixes.gather_untagged_targets(output.compute_lm_log_probs())


def score_internal_lm(outputs: list[TeacherForcedOutput]) -> Tensor:
    gather = outputs[0].prefixes.gather_untagged_targets
    return torch.stack([gather(output.compute_internal_log_probs()) for output in outputs]).mean(0)


def has_scoring_lm(model: FusedModel) -> bool:
    """Whether ``model`` has a fused LM that predicts the translator's tokens."""
    return model.decoder.lm is not None and model.decoder.lm.predicts_target


def sum_token_scores(
    models: Sequence[FusedModel],
    sources: Sequence[TokenIds],
    targets: Sequence[TokenIds],
    scorers: Sequence[TokenScorer],
    batch_size: int | None = None,
    vocabulary_size: int | None = None,
) -> np.ndarray:
    """(scorers, sentences): the token scores of each of ``scorers``, summed over each target.

    ``vocabulary_size`` is the number of logits that they compute for a token, if not all.
    """
    sums = np.zeros((len(scorers), len(targets)))
    for batch, outputs in run_teacher_forcing(
        models, sources, targets, batch_size=batch_size, vocabulary_size=vocabulary_size
    ):
        for row, scorer in zip(sums, scorers):
            row[batch] = outputs[0].prefixes.sum_by_sentence(scorer(outputs))
    return sums


def run_teacher_forcing(
    models: Sequence[FusedModel],
    sources: Sequence[TokenIds],
    targets: Sequence[TokenIds],
    *,
    batch_size: int | None = None,
    vocabulary_size: int | None = None,
    share_prefixes: bool = True,
    label: str = "scoring",
) -> Iterator[tuple[list[int], list[TeacherForcedOutput]]]:
    """Yield each batch's sentence indices and every model's output. Read it before the next."""
    tags, device = models[0].decoder.tags, next(models[0].parameters()).device
    max_source_length, max_target_length = get_max_lengths(models)
    validate_lengths(sources, max_source_length)
    validate_lengths(targets, max_target_length)
    groups: list[Any] = list(map(tuple, sources) if share_prefixes else range(len(sources)))
    lengths = [max(len(target), len(source) // 4) for source, target in zip(sources, targets)]
    width = max(model.decoder.max_vocabulary_size for model in models)
    if vocabulary_size:
        width = min(width, max(vocabulary_size, MIN_BATCH_WIDTH))
    max_tokens = MAX_BATCH_VALUES[device.type] // width
    for batch in _iterate_batches(lengths, groups, batch_size, max_tokens, label):
        prefixes = PrefixBatch(
            [targets[i] for i in batch], [groups[i] for i in batch], tags, device
        )
        batch_sources = [sources[i] for i in batch]
        yield batch, [TeacherForcedOutput(model, batch_sources, prefixes) for model in models]


def score_with_lm(
    lm: VocabularyAdapter,
    targets: Sequence[TokenIds],
    vocabulary_size: int,
    device: torch.device,
    eos: int = EOS,
) -> np.ndarray:
    """The log-probability of each of ``targets`` under ``lm`` alone."""
    validate_lengths(targets, lm.network.max_positions - 1)
    groups = [tuple(target[:2]) for target in targets]  # other targets share hardly any prefix
    totals = np.zeros(len(targets))
    max_tokens = MAX_BATCH_VALUES[device.type] // max(vocabulary_size, len(lm.network.symbols))
    for batch in _iterate_batches(list(map(len, targets)), groups, None, max_tokens, "scoring"):
        batch_targets, batch_groups = [targets[i] for i in batch], [groups[i] for i in batch]
        prefixes = PrefixBatch(batch_targets, batch_groups, LanguageTags(), device, eos)
        log_probs = prefixes.gather_targets(prefixes.run_lm(lm).log_probs)
        totals[batch] = prefixes.sum_by_sentence(log_probs)
    return totals


def get_max_lengths(models: Sequence[FusedModel]) -> tuple[int, int]:
    """The maximum token counts of a source and a target, without ``</s>`` and language tags."""
    source, target = (int(min(side)) - 1 for side in zip(*(m.max_positions() for m in models)))
    tags = models[0].decoder.tags
    return source - len(tags.source_prefix), target - len(tags.prefix)


def _iterate_batches(
    lengths: Sequence[int],
    groups: Sequence[Hashable],
    batch_size: int | None,
    max_tokens: int,
    label: str,
) -> Iterator[list[int]]:
    """Yield sentence indices by length, each group together, with gradients disabled."""
    max_lengths: dict[Hashable, int] = {}
    for group, length in zip(groups, lengths):
        max_lengths[group] = max(length, max_lengths.get(group, 0))
    group_lengths, cache = [max_lengths[group] for group in groups], WeightCache()
    for batch in batch_by_length(group_lengths, batch_size or 1024, max_tokens, label):
        with torch.no_grad(), cache.activate():
            yield batch


def _average_probabilities(log_probs: list[Tensor]) -> Tensor:
    return torch.stack(log_probs).logsumexp(0) - math.log(len(log_probs))

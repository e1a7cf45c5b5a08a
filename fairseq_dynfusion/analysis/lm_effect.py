"""A model's predictions with its LMs, without them, and with LMs that read the wrong sentence."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property

import torch
from torch import Tensor

from ..decoding.batching import TokenIds
from ..decoding.pipeline import DecodingPipeline
from ..decoding.teacher_forcing import PrefixBatch, TeacherForcedOutput, run_teacher_forcing
from ..fusion.base import WordAttention, compute_lm_share
from ..lm.vocabulary_adapters.base import LMOutput, VocabularyAdapter
from ..nn.precision import log_softmax
from ..nn.tensor_tree import tree_map


def compute_lm_effects(
    pipeline: DecodingPipeline, sources: Sequence[TokenIds], targets: Sequence[TokenIds]
) -> Iterator[tuple[list[int], LMEffect]]:
    """Yield each batch's sentence indices and ``LMEffect``, which is valid until the next batch."""
    models, batch_size = pipeline.models, pipeline.ensemble.batch_size
    for batch, members in run_teacher_forcing(
        models, sources, targets, batch_size=batch_size, share_prefixes=False, label="inspecting"
    ):
        with pipeline.ensemble.lock_device(), members[0].model.use_precision():
            yield batch, LMEffect(members)


class LMEffect:
    """Predictions for the N target tokens of a batch, including ``</s>`` but not language tags.

    The LMs are the fused LM and those added at decoding. An ensemble's probabilities are averaged;
    its attention and gates are those of its first fused model, if any.
    """

    def __init__(self, members: Sequence[TeacherForcedOutput]) -> None:
        self._members = members
        self._primary = next((output for output in members if output.fusion), members[0])
        self._prefixes = prefixes = self._primary.prefixes
        self.decoder = self._primary.decoder
        self.has_lm = any(output.fusion or output.scorer for output in members)
        self.lengths = [length - len(prefixes.tags.prefix) for length in prefixes.lengths]
        self._rows = _get_target_rows(prefixes, self.lengths)
        self.tokens = prefixes.tokens[self._rows]
        self._run_lm = cache(prefixes.run_lm)

    @cached_property
    def with_lm(self) -> Tensor:
        """(N, V) log-probabilities, renormalized after adding the weighted LM terms."""
        return self._average_targets([self._compute_scores(x, self._run_lm) for x in self._members])

    @cached_property
    def without_lm(self) -> Tensor:
        """(N, V) log-probabilities without any LM term."""
        return self._average_targets([output.log_probs_without_lm for output in self._members])

    def compute_wrong_lm_log_probs(self, wrong_targets: Sequence[TokenIds]) -> Tensor:
        """Return ``with_lm`` for LMs that read ``wrong_targets``, cycled to the target lengths."""
        wrong_targets = [target[: max(self.lengths) - 1] for target in wrong_targets]
        wrong_prefixes = PrefixBatch(
            wrong_targets, range(len(wrong_targets)), self._prefixes.tags, self.tokens.device
        )
        rows = torch.zeros_like(self._prefixes.tokens)
        rows[self._rows] = _get_target_rows(wrong_prefixes, self.lengths)

        @cache
        def run_lm(lm: VocabularyAdapter) -> LMOutput:
            return LMOutput(lm, tree_map(lambda t: t[rows], wrong_prefixes.run_lm(lm).lm_features))

        return self._average_targets([self._compute_scores(x, run_lm) for x in self._members])

    @cached_property
    def main_lm(self) -> LMOutput | None:
        """Output of the decoding LM with the largest positive weight, or else of the fused LM."""
        scorer, lm = self._primary.scorer, self.decoder.lm
        if scorer and max(scorer.weights, default=0) > 0:
            lm = scorer.lms[scorer.weights.index(max(scorer.weights))]
        if lm is None:
            return None
        return LMOutput(lm, tree_map(lambda t: t[self._rows], self._run_lm(lm).lm_features))

    def find_changed_steps(self) -> Tensor:
        """Return an (N,) mask, True where the LMs change the top token."""
        return self.with_lm.argmax(1) != self.without_lm.argmax(1)

    def compute_lm_share(self) -> Tensor:
        """Return the (N,) probability mass that the LMs move."""
        return compute_lm_share(self.with_lm, self.without_lm)

    def get_source_attention(self) -> Tensor | None:
        """Return the (N, S) attention weights over the source tokens and ``</s>``."""
        weights, tags = self._primary.source_attention, self._prefixes.tags
        return None if weights is None else weights[self._rows, len(tags.source_prefix) :]

    @cached_property
    def word_attention(self) -> WordAttention | None:
        output = self._primary
        attention = output.fusion.inspect_word_attention(output.inputs) if output.fusion else None
        if attention is None:
            return None
        weights, lm_probs, vocabulary = attention
        return WordAttention(weights[self._rows], lm_probs[self._rows], vocabulary)

    def compute_word_attention_mass(self) -> Tensor | None:
        """Return the (N,) sums of Dynamic Fusion's unnormalized word weights."""
        if self.word_attention is None:
            return None
        return (self.word_attention.weights.float() * self.word_attention.lm_probs).sum(1)

    def compute_gate(self) -> Tensor | None:
        """Return the (N,) gate values. A vector gate is averaged."""
        output = self._primary
        gate = output.fusion.inspect_gate(output.inputs) if output.fusion else None
        return None if gate is None else gate[self._rows].float().mean(1)

    def gather_targets(self, log_probs: Tensor) -> Tensor:
        """Select the target tokens' entries of ``log_probs``: (N, V) -> (N,)."""
        return log_probs.gather(1, self.tokens[:, None])[:, 0]

    def _compute_scores(
        self, output: TeacherForcedOutput, run_lm: Callable[[VocabularyAdapter], LMOutput]
    ) -> Tensor:
        """Return one model's search scores, with the LM outputs of ``run_lm``."""
        fused_lm, scorer = output.decoder.lm, output.scorer
        if output.fusion and fused_lm:
            inputs = dataclasses.replace(output.inputs, lm=run_lm(fused_lm))
            scores = log_softmax(output.fusion(inputs))
        else:
            scores = output.log_probs
        if scorer is None:
            return scores
        return scores + scorer.sum_terms(
            [run_lm(lm).log_probs for lm in scorer.lms],
            run_lm(fused_lm).log_probs if fused_lm and scorer.fused_weight else None,
            output.compute_internal_log_probs() if scorer.ilm_weight else None,
        )

    def _average_targets(self, scores: list[Tensor]) -> Tensor:
        """Average the probabilities of the members' ``scores``, and select the target rows."""
        total = torch.stack(scores).logsumexp(0) if len(scores) > 1 else scores[0]
        return log_softmax(total)[self._rows]


def _get_target_rows(prefixes: PrefixBatch, counts: Sequence[int]) -> Tensor:
    """Return ``counts`` row indices per sentence, skipping language tags and cycling at its end."""
    tag_count, starts = len(prefixes.tags.prefix), itertools.accumulate([0, *prefixes.lengths])
    sentences = zip(starts, prefixes.lengths, counts)
    rows = [
        start + tag_count + t % (length - tag_count)
        for start, length, count in sentences
        for t in range(count)
    ]
    return prefixes.tokens.new_tensor(rows)

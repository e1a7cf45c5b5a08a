"""The beam search loop. It finds the same hypotheses as fairseq's ``SequenceGenerator``."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from fairseq.data import Dictionary
from torch import Tensor
from torch.nn.functional import pad

from ..errors import InputError
from ..nn.cuda_graphs import CudaGraphRunner, can_use_cuda_graphs, round_up_to_bucket
from ..nn.matmul import WeightCache
from ..nn.row_layout import DENSE_LAYOUT, RowLayout
from ..nn.tensor_tree import TensorTree, select_rows, tree_map
from ..nn.vocabulary_subset import FULL_VOCABULARY, VocabularySubset
from .beam import Beam, StepRecord, extend_beam, stop_hopeless_sentences
from .constrained_beam import ConstraintTracker
from .constraints import BatchConstraints
from .history import History, NBestTensors
from .margin import extend_within_margin, gather_active_rows
from .protocol import SearchModel
from .repetition import block_repeated_ngrams

STEPS_BETWEEN_CHECKS = 4  # with a CUDA graph: checking for finished sentences synchronizes
MIN_FINISHED_SHARE = 1 / 8  # of a batch, before its finished sentences are removed
MAX_DEFERRED_SHARE = 1 / 8  # of a batch
MAX_CACHED_MODELS = 2


@dataclass(frozen=True)
class SearchConfig:
    beam_size: int
    min_length: int
    max_length: int
    unk_penalty: float = 0.0
    temperature: float = 1.0
    early_stop_lenpen: float | None = None  # if set, only the best hypothesis under it is needed
    margin: float | None = None  # see search/margin.py
    no_repeat_ngram_size: int = 0
    can_defer: bool = False  # whether a few very long translations may be left unfinished
    keep_attention: bool = True  # the attention is by far the largest part of the history


class SearchCache:
    """The packed weights and the CUDA graphs of the most recently searched models."""

    def __init__(self) -> None:
        self._get_entry: Any = functools.lru_cache(MAX_CACHED_MODELS)(
            lambda key: (WeightCache(pack=True), {})
        )

    def get_entry(
        self, models: Sequence[SearchModel]
    ) -> tuple[WeightCache, dict[Hashable, CudaGraphRunner]]:
        return self._get_entry(tuple(model.cache_key for model in models))


class BeamSearch:
    """Searches with the mean probability of ``models``. Its state is local to :meth:`run`."""

    def __init__(
        self,
        models: Sequence[SearchModel],
        vocabulary: Dictionary,
        config: SearchConfig,
        cache: SearchCache,
    ) -> None:
        if config.min_length > config.max_length:
            raise InputError(
                f"--min-len ({config.min_length}) exceeds the maximum length ({config.max_length})."
            )
        self.models, self.vocabulary, self.config, self.cache = models, vocabulary, config, cache

    @torch.no_grad()
    def run(
        self,
        source: Tensor,
        first_token: int,
        prefix: list[int],
        allowed_tokens: Tensor | None = None,
        lenpen: float = 0.0,
        constraints: BatchConstraints | None = None,
    ) -> NBestTensors:
        """Translate (B, S) tokens. The decoder reads ``first_token``, and must output ``prefix``.

        ``allowed_tokens`` restricts the vocabulary, and ``lenpen`` normalizes the final scores.
        ``constraints`` must fit in the maximum length. They are searched without a margin.
        A deferred sentence has no hypotheses.
        """
        columns = FULL_VOCABULARY
        if allowed_tokens is not None:
            first_beam = range(min(2 * self.config.beam_size + 1, len(self.vocabulary)))
            required = source.new_tensor([*first_beam, *prefix, *_list_tokens(constraints)])
            columns = VocabularySubset(torch.cat([allowed_tokens, required]).unique())
        weight_cache, graph = self._get_cached_state(source, columns)
        tracker = None
        if constraints:
            graph, steps = None, range(len(prefix), self.config.max_length)
            tracker = ConstraintTracker(constraints, source, self.vocabulary, columns, steps)
        # Inference mode lowers the cost of each call, but autograd rejects what it has cached.
        mode = torch.inference_mode if self._has_fixed_weights and source.is_cpu else torch.no_grad
        with weight_cache.activate(), mode():
            history = self._run_steps(source, first_token, prefix, graph, columns, tracker)
        nbest = history.extract_hypotheses(self.vocabulary.eos(), lenpen, source.size(1))
        if tracker:
            tracker.restore_verbatim_tokens(nbest)
        return nbest

    @property
    def _has_fixed_weights(self) -> bool:
        return all(model.has_fixed_weights for model in self.models)

    def _get_cached_state(
        self, source: Tensor, columns: VocabularySubset
    ) -> tuple[WeightCache, CudaGraphRunner | None]:
        """Graphs outlive a batch. Transformed weights do so unless a model is still training."""
        weight_cache, graphs = self.cache.get_entry(self.models)
        graph, config, is_fixed = None, self.config, self._has_fixed_weights
        is_static = (
            columns is FULL_VOCABULARY
            and config.margin is None
            and not config.no_repeat_ngram_size
            and all(model.is_graph_capturable for model in self.models)
        )
        if is_static and can_use_cuda_graphs(source):
            key = is_fixed, config.beam_size, config.temperature, config.keep_attention
            if key not in graphs:
                graphs[key] = CudaGraphRunner(self._step if is_fixed else self._step_uncached)
            graph = graphs[key]
        return weight_cache if is_fixed else WeightCache(pack=True), graph

    def _run_steps(
        self,
        source: Tensor,
        first_token: int,
        prefix: list[int],
        graph: CudaGraphRunner | None,
        columns: VocabularySubset,
        tracker: ConstraintTracker | None,
    ) -> History:
        config, eos = self.config, self.vocabulary.eos()
        history = History(len(source), config.beam_size)
        sentences = torch.arange(len(source), device=source.device)  # the index of each row
        deferral_step = 2 * source.size(1) + 10 if config.can_defer else math.inf
        if graph:
            sentences = _pad_to_bucket(sentences)
            margin = round_up_to_bucket(source.size(1), 32) - source.size(1)
            source = pad(source[sentences], (0, margin), value=self.vocabulary.pad())
        beam, memory = self._start(source, first_token)
        default, forbid_eos, force_eos, *forced = columns.gather_columns(
            self._build_masks(beam, prefix)
        )
        if not graph:  # these two are 0 after the special tokens
            width = max(eos, self.vocabulary.pad(), self.vocabulary.unk()) + 1
            default, forbid_eos = default[:width], forbid_eos[:width]
        step_function = graph or functools.partial(self._step, columns=columns)

        for step in range(config.max_length + 1):
            mask = default if step < config.max_length else force_eos
            if step < len(forced):
                mask = forced[step]
            elif step < config.min_length:
                mask = forbid_eos
            if tracker:
                outputs = self._run_models(beam, memory, mask, columns, keep_attention=True)
                beam, record = tracker.extend_beam(*outputs, config.beam_size, step)
                record = record if config.keep_attention else record._replace(attention=None)
            elif config.margin is not None:
                beam, layout = gather_active_rows(beam)
                beam, record = extend_within_margin(
                    *self._run_models(beam, memory, mask, columns, config.keep_attention, layout),
                    layout=layout,
                    margin=config.margin,
                    length=step + 1,
                    beam_size=config.beam_size,
                    eos=eos,
                    columns=columns,
                )
            else:
                beam, record = step_function(beam, memory, mask)
            history.append(sentences, tree_map(torch.clone, record) if graph else record)
            if (lenpen := config.early_stop_lenpen) is not None:
                beam = stop_hopeless_sentences(beam, record, step + 1, lenpen, eos)
            if graph and (step + 1) % STEPS_BETWEEN_CHECKS:
                continue
            unfinished = (beam.finished_count < config.beam_size).nonzero()[:, 0]
            if len(unfinished) == 0:
                break
            if step >= deferral_step and len(unfinished) <= MAX_DEFERRED_SHARE * history.batch_size:
                history.deferred = sentences[unfinished].tolist()
                break
            if graph:  # a new shape costs a capture, which pays only for a much smaller batch
                if len(sentences) <= max(32, 4 * len(unfinished) - 1):
                    continue
                unfinished = _pad_to_bucket(unfinished)
            if len(unfinished) <= (1 - MIN_FINISHED_SHARE) * len(sentences):
                beam, memory = beam.select_sentences(unfinished), select_rows(memory, unfinished)
                sentences = sentences[unfinished]
                if tracker:
                    tracker.select_sentences(unfinished)
        return history

    def _start(self, source: Tensor, first_token: int) -> tuple[Beam, TensorTree]:
        """Start with one hypothesis a sentence; the first step widens it to the beam size."""
        memory, state = zip(*(model.start_search(source) for model in self.models))
        tokens = source.new_full((len(source),), first_token)
        scores = torch.zeros(len(source), 1, device=source.device)
        state += (source[:, :0] if self.config.no_repeat_ngram_size else None,)  # the tokens read
        no_score = scores[:, 0] - math.inf
        return Beam(tokens, state, scores, torch.zeros_like(tokens), no_score, no_score), memory

    def _build_masks(self, beam: Beam, prefix: list[int]) -> Tensor:
        """Additive (V,) masks: the default, no ``</s>``, only ``</s>``, and each of ``prefix``."""
        vocabulary = self.vocabulary
        masks = torch.zeros(3 + len(prefix), len(vocabulary))
        masks[:2, vocabulary.pad()] = -math.inf
        masks[:2, vocabulary.unk()] = -self.config.unk_penalty
        masks[1, vocabulary.eos()] = masks[2:] = -math.inf
        for row, token in enumerate([vocabulary.eos(), *prefix], 2):
            masks[row, token] = 0
        return masks.to(beam.scores)

    def _step(
        self,
        beam: Beam,
        memory: TensorTree,
        mask: Tensor,
        columns: VocabularySubset = FULL_VOCABULARY,
    ) -> tuple[Beam, StepRecord]:
        outputs = self._run_models(beam, memory, mask, columns, self.config.keep_attention)
        return extend_beam(*outputs, self.config.beam_size, self.vocabulary.eos(), columns)

    def _run_models(
        self,
        beam: Beam,
        memory: TensorTree,
        mask: Tensor,
        columns: VocabularySubset,
        keep_attention: bool,
        layout: RowLayout = DENSE_LAYOUT,
    ) -> tuple[Beam, Tensor, Tensor | None]:
        """Return ``beam`` with its next states, the masked log-probabilities and the attention."""
        config, log_probs, attentions, states = self.config, [], [], []
        for model, state, model_memory in zip(self.models, beam.state, memory):
            scores, attention, state = model.search_step(
                beam.tokens, state, model_memory, config.temperature, columns, layout
            )
            log_probs.append(scores)
            states.append(state)
            if attention is not None and keep_attention:
                attentions.append(attention.float())

        if (model_count := len(log_probs)) > 1:
            scores = torch.stack(log_probs).logsumexp(0) - math.log(model_count)
        attention = sum(attentions[1:], attentions[0]) / model_count if attentions else None
        if (inputs := beam.state[-1]) is not None:
            inputs = torch.cat([inputs, beam.tokens[:, None]], 1)
            block_repeated_ngrams(scores, inputs[:, 1:], config.no_repeat_ngram_size, columns)
        scores[:, : len(mask)].add_(mask)
        return beam._replace(state=(*states, inputs)), scores, attention

    def _step_uncached(
        self, beam: Beam, memory: TensorTree, mask: Tensor
    ) -> tuple[Beam, StepRecord]:
        """A graph of this function transforms the current weights at each replay."""
        with WeightCache().activate():
            return self._step(beam, memory, mask)


def _list_tokens(constraints: BatchConstraints | None) -> list[int]:
    flat = (x for row in constraints.sentences for x in row) if constraints else ()
    return [i for x in flat for variant in (*x.variants, *x.initial_variants) for i in variant]


def _pad_to_bucket(rows: Tensor) -> Tensor:
    """Repeat the last row up to a row count that other batches share."""
    size = (
        1 << (len(rows) - 1).bit_length() if len(rows) <= 64 else round_up_to_bucket(len(rows), 64)
    )
    return torch.cat([rows, rows[-1:].expand(size - len(rows))])

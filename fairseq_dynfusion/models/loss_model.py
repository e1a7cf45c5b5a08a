"""A model that computes its own training loss, for ``--criterion fusion_cross_entropy``."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from fairseq.models import BaseFairseqModel
from torch import Tensor
from torch.nn.functional import pad

from ..lm.vocabulary_adapters.base import LMOutput, VocabularyAdapter
from ..nn.cuda_graphs import CudaGraphLoss, can_use_cuda_graphs, round_up_to_bucket
from ..nn.loss import DistillationTeacher, compute_chunked_cross_entropy
from ..nn.matmul import WeightCache
from ..nn.precision import get_compute_dtype, use_precision
from ..nn.sampling import OutputSample
from ..nn.tensor_tree import TensorTree, select_rows, tree_map
from ..nn.vocabulary_subset import FULL_VOCABULARY, VocabularySubset

STATISTICS_STRIDE = 31  # in training, the LM statistics sample one token in this many
UNSCALED = torch.ones(())

Sampler = Callable[[Tensor], OutputSample]


class LMPrior(NamedTuple):
    """The LM prior of Baziotis et al. (2020): an LM that regularizes the model in training.

    A tuple is not a submodule, so the LM is excluded from checkpoints.
    """

    lm: VocabularyAdapter
    weight: float
    temperature: float

    def build_teacher(
        self, lm_features: TensorTree, subset: VocabularySubset
    ) -> DistillationTeacher:
        def compute_scores(rows: TensorTree) -> Tensor:
            return LMOutput(self.lm, rows, subset).scores

        return DistillationTeacher(compute_scores, lm_features, self.weight, self.temperature)


class LossModel(BaseFairseqModel):
    """Its ``decoder`` has ``precision``, ``has_static_shapes`` and ``max_vocabulary_size``."""

    arch: str  # the value of --arch
    options_class: type  # the dataclass of its flags
    decoder: Any
    statistics: tuple[str, ...] = ()  # names of the sums that ``_compute_statistics`` returns
    _graphs: dict[bool, tuple[Any, CudaGraphLoss]] | None = None  # keyed by self.training
    _loss_scale: Tensor | None = None
    _prior: LMPrior | None = None
    _sampler: Sampler | None = None

    def _read(self, *inputs: Tensor) -> tuple[Tensor, TensorTree]:
        """Map token matrices to (B, T, H) states and (B, T, ...) non-differentiable inputs."""
        raise NotImplementedError

    def _compute_logits(
        self, states: Tensor, constants: TensorTree, subset: VocabularySubset
    ) -> Tensor:
        """Map N rows of ``states`` and ``constants`` to the logits of ``subset``."""
        raise NotImplementedError

    def _compute_statistics(
        self, states: Tensor, constants: TensorTree, targets: Tensor
    ) -> list[Tensor]:
        """Return one (N,) tensor for each name in ``statistics``."""
        return []

    def use_precision(self) -> AbstractContextManager[Any]:
        """Return the precision context in which the model's submodules must be called."""
        return use_precision(self.decoder.precision, next(self.parameters()))

    @contextlib.contextmanager
    def use_training_options(
        self, loss_scale: Tensor | None, prior: LMPrior | None, sampler: Sampler | None = None
    ) -> Iterator[None]:
        """In this context, ``loss`` assumes ``loss_scale`` and adds the ``prior`` term.

        With a ``sampler``, it scores only the sampled tokens.
        """
        if prior is not None:
            weight = next(self.parameters())
            prior.lm.to(weight.device, weight.dtype)
        self._loss_scale, self._prior, self._sampler = loss_scale, prior, sampler
        try:
            yield
        finally:
            self._loss_scale = self._prior = self._sampler = None

    def loss(
        self, inputs: tuple[Tensor, ...], target: Tensor, smoothing: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the summed loss, and the sums to log: ``nll_loss`` and ``statistics``.

        The last element of ``inputs`` holds the token that precedes each target.
        """
        scale = self._loss_scale
        if scale is None:
            scale = torch.ones((), device=target.device)
        is_capturable = self.decoder.has_static_shapes and (
            self._prior is None or self._prior.lm.has_static_shapes
        )
        is_capturable &= self._sampler is None and self.training == torch.is_grad_enabled()
        if is_capturable and can_use_cuda_graphs(target):
            padded = map(self._pad_to_bucket, (target, *inputs))
            loss, sums = self._get_graphed_loss(smoothing)(scale, *padded)
        else:
            loss, sums = self._compute_losses(smoothing, False, target, *inputs, scale=scale)
        return loss, dict(zip(("nll_loss", *self.statistics), sums))

    def _compute_losses(
        self,
        smoothing: float,
        keep_padding: bool,
        target: Tensor,
        *inputs: Tensor,
        scale: Tensor = UNSCALED,
    ) -> tuple[Tensor, Tensor]:
        prior = self._prior
        with self.use_precision(), WeightCache().activate():
            rows = (*self._read(*inputs), target, target != self.decoder.dictionary.pad())
            lm_features = prior.lm(inputs[-1]) if prior else ()
            rows, lm_features = tree_map(lambda t: t.flatten(0, 1), (rows, lm_features))
            if not keep_padding:
                rows, lm_features = select_rows((rows, lm_features), rows[-1].nonzero()[:, 0])
            states, constants, targets, is_counted = rows
            subset, targets, noise = (
                self._sampler(targets) if self._sampler else OutputSample(FULL_VOCABULARY, targets)
            )
            vocabulary_size = max(
                self.decoder.max_vocabulary_size, len(prior.lm.network.symbols) if prior else 0
            )
            if subset.ids is not None:  # an LM may still score its whole vocabulary
                vocabulary_size = max(len(subset.ids), vocabulary_size // 4)
            loss, nll = compute_chunked_cross_entropy(
                functools.partial(self._compute_logits, subset=subset),
                *(states, constants, targets, is_counted),
                smoothing=smoothing,
                width=vocabulary_size,
                parameters=[p for p in self.parameters() if p.requires_grad],
                loss_scale=scale,
                teacher=prior.build_teacher(lm_features, subset) if prior else None,
                noise=noise,
            )
            return loss, torch.cat([nll[None], *self._sum_statistics(rows)])

    @torch.no_grad()
    def _sum_statistics(self, rows: TensorTree) -> list[Tensor]:
        if not self.statistics:
            return []
        if self.training:
            rows = tree_map(lambda t: t[::STATISTICS_STRIDE], rows)
        sums, chunk_size = [], max(2**23 // self.decoder.max_vocabulary_size, 256)
        for start in range(0, len(rows[0]), chunk_size):
            *chunk, is_counted = tree_map(itemgetter(slice(start, start + chunk_size)), rows)
            sums.append((torch.stack(self._compute_statistics(*chunk)) * is_counted).sum(1))
        return [torch.stack(sums).sum(0)]

    def _pad_to_bucket(self, tokens: Tensor) -> Tensor:
        """Pad ``tokens`` to one of a few shapes, since each shape requires its own CUDA graph."""
        batch_size, length = tokens.shape
        right = round_up_to_bucket(length, 4) - length
        bottom = round_up_to_bucket(batch_size, 8) - batch_size
        return pad(tokens, (0, right, 0, bottom), value=self.decoder.dictionary.pad())

    def _get_graphed_loss(self, smoothing: float) -> CudaGraphLoss:
        """Return the CUDA graph of the loss; rebuild it if weight addresses or settings changed."""
        parameters = list(self.parameters())
        dtype = get_compute_dtype(parameters[0])
        addresses = [(p.data_ptr(), p.requires_grad) for p in parameters]
        key = smoothing, self._prior, self.decoder.precision, dtype, addresses
        self._graphs = graphs = self._graphs or {}
        if graphs.get(self.training, (None,))[0] != key:
            losses = functools.partial(self._compute_losses, smoothing, True)
            graphs[self.training] = key, CudaGraphLoss(self, losses)
        return graphs[self.training][1]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_graphs": None}  # graphs can be neither copied nor pickled

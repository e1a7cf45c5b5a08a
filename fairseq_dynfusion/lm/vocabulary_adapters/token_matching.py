"""The adapter for an LM with the target's subword type, which matches tokens by their strings."""

import math

import torch
from fairseq.data import Dictionary
from torch import Tensor

from ...nn.precision import log_softmax
from ...nn.tensor_tree import TensorTree
from ...nn.vocabulary_subset import FULL_VOCABULARY
from ..base import LanguageModel
from .base import LMOutput, VocabularyAdapter
from .surface_forms import NON_TEXT_TOKEN_PATTERN, compute_token_coverage


class TokenMatchingAdapter(VocabularyAdapter):
    """Maps target tokens that the LM lacks to ``<unk>``, whose probability they share equally."""

    target_to_lm_ids: Tensor
    unk_log_share: Tensor

    def __init__(self, network: LanguageModel, target_dict: Dictionary) -> None:
        super().__init__(network, target_dict)
        self.has_static_shapes = network.has_static_shapes
        self.has_identical_ids = network.symbols == target_dict.symbols
        unmatched = set(network.symbols) ^ set(target_dict.symbols)
        self.shares_vocabulary = all(NON_TEXT_TOKEN_PATTERN.fullmatch(token) for token in unmatched)
        lm_ids = [network.index.get(token, network.unk) for token in target_dict.symbols]
        target_to_lm_ids = torch.tensor(lm_ids)
        is_unknown = target_to_lm_ids == network.unk
        self.register_buffer("target_to_lm_ids", target_to_lm_ids, persistent=False)
        unk_log_share = is_unknown.double() * -math.log(int(is_unknown.sum()))
        self.register_buffer("unk_log_share", unk_log_share.float(), persistent=False)

    def forward(self, tokens: Tensor) -> TensorTree:
        return (self.network(self.target_to_lm_ids[tokens]),)

    def start(self, batch_size: int) -> TensorTree:
        return self.network.start(batch_size)

    def step(self, tokens: Tensor, state: TensorTree) -> tuple[TensorTree, TensorTree]:
        features, state = self.network.step(self.target_to_lm_ids[tokens], state)
        return (features,), state

    def compute_log_probs(self, output: LMOutput) -> Tensor:
        return self._reorder_to_target(log_softmax(output.logits))

    def compute_scores(self, output: LMOutput) -> Tensor:
        if (subset := output.subset) is FULL_VOCABULARY:
            return self._reorder_to_target(output.logits)
        lm_subset = subset.remap(self.target_to_lm_ids)
        scores = self.network.compute_subset_logits(output.hidden, lm_subset)
        if self.has_identical_ids:
            return scores
        return scores.add_(subset.gather_columns(self.unk_log_share))

    def compute_coverage(self, target_dict: Dictionary) -> float:
        return compute_token_coverage(target_dict, self.target_to_lm_ids != self.network.unk)

    def _reorder_to_target(self, scores: Tensor) -> Tensor:
        if self.has_identical_ids:
            return scores
        scores = scores.gather(1, self.target_to_lm_ids.expand(len(scores), -1))
        return scores.add_(self.unk_log_share)

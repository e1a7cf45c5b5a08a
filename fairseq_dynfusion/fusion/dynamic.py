"""Dynamic Fusion, the method of the thesis."""

import torch
from torch import Tensor, nn

from ..lm.vocabulary_adapters.base import VocabularyAdapter
from ..nn.matmul import Linear, build_projection, get_cached_transform, linear
from ..nn.precision import softmax
from .base import Fusion, FusionConfig, FusionInputs, WordAttention


class DynamicFusion(Fusion):
    """Kurosawa (2020), equations 4.1.1-4.1.7: attention over words, weighted by the LM.

    If the LM shares the target vocabulary, it attends to the decoder's embeddings; otherwise to
    ``table``, a separate embedding matrix for the LM vocabulary. As in the thesis, the weights are
    not renormalized.
    """

    reads = "logits"
    takes_columns = True

    def __init__(self, config: FusionConfig) -> None:
        super().__init__(config)
        self.table = None if config.lm.shares_vocabulary else _initialize_word_embeddings(config)
        embed_dim = config.embed_dim if self.table is None else self.table.size(1)
        self.query = build_projection(config.state_size, embed_dim)
        self.output = Linear(embed_dim, config.vocabulary_size)

    def accepts(self, training_lm: VocabularyAdapter, replacement_lm: VocabularyAdapter) -> bool:
        if self.table is None:
            return replacement_lm.shares_vocabulary
        return super().accepts(training_lm, replacement_lm)

    def compute_word_attention(self, inputs: FusionInputs) -> tuple[Tensor, Tensor]:
        """Return attention (4.1.2) and LM probabilities (4.1.1) over the attended vocabulary."""
        attention = softmax(linear(self.query(inputs.state), self._get_word_embeddings(inputs)))
        lm_logits = inputs.lm.whole.scores if self.table is None else inputs.lm.logits
        return attention, softmax(lm_logits)

    def forward(self, inputs: FusionInputs) -> Tensor:
        attention, lm_probs = self.compute_word_attention(inputs)
        transposed = get_cached_transform(self._get_word_embeddings(inputs), "transposed", torch.t)
        context = linear(attention * lm_probs, transposed)  # 4.1.3-4.1.4
        return inputs.plus_output(context, self.output.weight)  # 4.1.5-4.1.6

    def inspect_word_attention(self, inputs: FusionInputs) -> WordAttention:
        vocabulary = None if self.table is None else inputs.lm.adapter.network.symbols
        return WordAttention(*self.compute_word_attention(inputs), vocabulary)

    def inspect_output_matrix(self) -> Tensor:
        return self.output.weight

    def _get_word_embeddings(self, inputs: FusionInputs) -> Tensor:
        if self.table is None:
            return get_cached_transform(inputs.embeddings, "tanh", torch.tanh)
        return self.table


def _initialize_word_embeddings(config: FusionConfig) -> nn.Parameter:
    lm_embeddings = config.lm.network.get_embeddings()
    if lm_embeddings is not None:
        return nn.Parameter(lm_embeddings.detach().float().clone())
    vocabulary_size = len(config.lm.network.symbols)
    return nn.Parameter(torch.empty(vocabulary_size, config.embed_dim).uniform_(-0.1, 0.1))

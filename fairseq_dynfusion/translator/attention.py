"""Attention over the source, equations 2.2.1-2.2.2."""

from collections.abc import Callable

from torch import Tensor, nn

from ..nn.matmul import Linear, PackedMatmul
from ..nn.precision import get_compute_dtype
from ..nn.row_layout import RowLayout
from ..nn.tensor_tree import TensorTree

MASKED_SCORE = -3e4  # finite even in fp16, so that a fully padded row yields no NaN

AttentionFunction = Callable[[Tensor], tuple[Tensor, Tensor]]


class DotAttention(nn.Module):
    """Luong et al. (2015): the score is the dot product of a source state and the decoder state."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__()

    def build_memory(self, states: Tensor, padding_mask: Tensor) -> TensorTree:
        """Precompute the values, the keys (None if equal to the values) and the additive mask."""
        states = states.to(get_compute_dtype(states))
        mask = padding_mask[:, None].to(states.dtype) * MASKED_SCORE
        return states, self._compute_keys(states), mask

    def bind_memory(self, memory: TensorTree, layout: RowLayout) -> AttentionFunction:
        """Return a function from (N, H) hidden states to contexts (N, H) and weights (N, S)."""
        values, keys, mask = memory
        compute_scores = self._build_scorer(values if keys is None else keys)
        compute_context = PackedMatmul(values.mT)

        def attend(hidden: Tensor) -> tuple[Tensor, Tensor]:
            scores = compute_scores(layout.group_rows(hidden, len(values)), mask)  # (B, K, S)
            weights = scores.softmax(-1, dtype=scores.dtype)  # 2.2.2
            context = compute_context(weights)  # 2.2.1
            return layout.ungroup_rows(context), layout.ungroup_rows(weights)

        return attend

    def _compute_keys(self, states: Tensor) -> Tensor | None:
        return None

    def _build_scorer(self, keys: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        return PackedMatmul(keys)


class AdditiveAttention(DotAttention):
    """Bahdanau et al. (2015): the score is ``v . tanh(W_q h + W_k source)``."""

    def __init__(self, hidden_size: int) -> None:
        super().__init__(hidden_size)
        self.query = Linear(hidden_size, hidden_size)
        self.key = Linear(hidden_size, hidden_size)
        self.energy = Linear(hidden_size, 1)

    def _compute_keys(self, states: Tensor) -> Tensor:
        return self.key(states)

    def _build_scorer(self, keys: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        project_query = PackedMatmul(self.query.weight)

        def compute_scores(hidden: Tensor, mask: Tensor) -> Tensor:
            queries = project_query(hidden.flatten(0, 1)).view_as(hidden)
            return self.energy((queries[:, :, None] + keys[:, None]).tanh()).squeeze(-1) + mask

        return compute_scores


ATTENTIONS = {"dot": DotAttention, "additive": AdditiveAttention, "none": None}

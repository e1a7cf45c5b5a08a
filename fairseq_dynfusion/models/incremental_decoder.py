"""A decoder with an explicit state, behind the incremental interface of fairseq's generator."""

from typing import Any, NamedTuple

from fairseq.data import Dictionary
from fairseq.models import FairseqIncrementalDecoder
from torch import Tensor

from ..lm.vocabulary_adapters.base import LMOutput
from ..nn.matmul import WeightCache
from ..nn.precision import log_softmax, use_precision
from ..nn.tensor_tree import TensorTree, select_rows


class Prediction(NamedTuple):
    """The next token at N positions."""

    logits: Tensor  # (N, V)
    attention: Tensor | None = None  # (N, S)
    fused_lm: LMOutput | None = None
    shallow_scores: Tensor | None = None  # (N, V), added after the softmax


class IncrementalDecoder(FairseqIncrementalDecoder):
    """Subclasses implement ``predict_all``, ``start`` and ``step``."""

    def __init__(self, dictionary: Dictionary, precision: str) -> None:
        super().__init__(dictionary)
        self.precision = precision

    def predict_all(self, tokens: Tensor, encoder_out: Any) -> Prediction:
        """(B, T) previous tokens -> B * T rows."""
        raise NotImplementedError

    def start(self, batch_size: int, encoder_out: Any) -> tuple[TensorTree, TensorTree]:
        """The constant memory and the initial state of ``batch_size`` sentences."""
        raise NotImplementedError

    def step(
        self, tokens: Tensor, state: TensorTree, memory: TensorTree
    ) -> tuple[Prediction, TensorTree]:
        """Read (N,) tokens. Each row of ``memory`` serves equally many consecutive rows."""
        raise NotImplementedError

    def compute_scores(self, logits: Tensor, shallow_scores: Tensor | None) -> Tensor:
        """The token scores that search and scoring sum."""
        log_probs = log_softmax(logits)
        return log_probs if shallow_scores is None else log_probs.add_(shallow_scores)

    def forward(
        self,
        prev_output_tokens: Tensor,
        encoder_out: Any = None,
        incremental_state: dict[str, Any] | None = None,
        **unused: Any,
    ) -> tuple[Tensor, dict[str, Any]]:
        with use_precision(self.precision, next(self.parameters())):
            if incremental_state is None:
                prediction = self.predict_all(prev_output_tokens, encoder_out)
            else:
                prediction = self._step_incrementally(
                    prev_output_tokens, encoder_out, incremental_state
                )
        logits, attention, shallow_scores = (
            None if rows is None else rows.unflatten(0, (len(prev_output_tokens), -1))
            for rows in (prediction.logits, prediction.attention, prediction.shallow_scores)
        )
        assert logits is not None
        attentions = None if attention is None else [attention]
        return logits, {"attn": attentions, "shallow_scores": shallow_scores}

    def _step_incrementally(
        self, tokens: Tensor, encoder_out: Any, incremental_state: Any
    ) -> Prediction:
        saved = self.get_incremental_state(incremental_state, "search")
        if saved is None:
            rows = self.start(len(tokens), encoder_out)
            saved = {"cache": WeightCache(), "rows": rows, "length": 0}
            self.set_incremental_state(incremental_state, "search", saved)
        memory, state = saved["rows"]
        with saved["cache"].activate():
            for position in range(min(saved["length"], tokens.size(1) - 1), tokens.size(1)):
                prediction, state = self.step(tokens[:, position], state, memory)
        saved.update(rows=(memory, state), length=tokens.size(1))
        return prediction

    def reorder_incremental_state(self, incremental_state: Any, new_order: Tensor) -> None:
        saved = self.get_incremental_state(incremental_state, "search")
        if saved is not None:
            saved["rows"] = select_rows(saved["rows"], new_order)

    def reorder_incremental_state_scripting(
        self, incremental_state: Any, new_order: Tensor
    ) -> None:
        """fairseq would visit every submodule, but the one saved state covers them all."""
        self.reorder_incremental_state(incremental_state, new_order)

    def get_normalized_probs(self, net_output: Any, log_probs: bool, sample: Any = None) -> Tensor:
        extra = net_output[1] if len(net_output) > 1 else None
        scores = self.compute_scores(net_output[0], (extra or {}).get("shallow_scores"))
        return scores if log_probs else scores.exp()

"""Wraps a stock fairseq decoder as a ``LanguageModel``."""

import contextlib
from typing import Any

import torch
from fairseq.models import FairseqDecoder
from fairseq.models.fconv import FConvDecoder
from fairseq.models.lightconv import LightConvDecoder
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_unflatten

from ...nn.matmul import linear
from ...nn.precision import use_full_precision
from ...nn.tensor_tree import TensorTree
from ..base import LanguageModel, Spec
from .building import build_model


class StockLanguageModel(LanguageModel):
    """The state is ``(prefix tokens, prefix lengths, fairseq's incremental state or None)``.

    fairseq's incremental state has one time step for all rows. Once the prefix lengths differ, or
    if ``spec["incremental"]`` is False, each step recomputes the whole prefix.
    The model runs in the dtype of its weights, regardless of ``--precision``.
    """

    def __init__(self, spec: Spec, decoder: Any = None) -> None:
        super().__init__(spec)
        self.pad = self.index["<pad>"]
        self.decoder = decoder or build_model(spec["options"], self.symbols).decoder
        _normalize_state_dict(self.decoder.eval())
        self.output = _detach_output_layer(self.decoder)
        with torch.no_grad():
            self.feature_size = self(torch.tensor([[self.eos]])).size(-1)
        self.hidden_size = self.feature_size if self.output else None
        if isinstance(getattr(self.decoder, "embed_positions", None), nn.Embedding):
            self.max_positions = int(self.decoder.max_positions())
        self._layout: tuple[Any, list[int | None]] | None = None

    def forward(self, tokens: Tensor) -> Tensor:
        return self._compute_features(tokens, None)

    def start(self, batch_size: int) -> TensorTree:
        tokens = next(self.parameters()).new_empty(batch_size, 0, dtype=torch.long)
        return tokens, tokens.new_zeros(batch_size), () if self.spec["incremental"] else None

    def step(self, tokens: Tensor, state: TensorTree) -> tuple[Tensor, TensorTree]:
        prefixes, lengths, cache = state
        if cache is None:
            return self.step_where(torch.ones_like(tokens, dtype=torch.bool), tokens, state)
        structure, batch_dims = self._get_incremental_layout()
        incremental = {}
        if prefixes.size(1):  # copied, because convolutions shift their buffers in place
            leaves = [
                t if d is None else t.movedim(0, d).clone() for t, d in zip(cache, batch_dims)
            ]
            incremental = tree_unflatten(leaves, structure)
        prefixes = torch.cat([prefixes, tokens[:, None]], 1)
        features = self._compute_features(prefixes, incremental)[:, -1]
        leaves = tree_flatten(incremental)[0]
        cache = tuple(t if d is None else t.movedim(d, 0) for t, d in zip(leaves, batch_dims))
        return features, (prefixes, lengths + 1, cache)

    def step_where(
        self, mask: Tensor, tokens: Tensor, state: TensorTree
    ) -> tuple[Tensor, TensorTree]:
        prefixes, lengths, _ = state
        prefixes = functional.pad(prefixes, (0, 1), value=self.pad)
        prefixes.scatter_(1, lengths[:, None], tokens.masked_fill(~mask, self.pad)[:, None])
        features = next(self.parameters()).new_zeros(len(tokens), self.feature_size)
        if len(last := lengths[mask]):
            features[mask] = self(prefixes[mask, : int(last.max()) + 1])[range(len(last)), last]
        return features, (prefixes, lengths + mask, None)

    def logits(self, features: Tensor) -> Tensor:
        with use_full_precision(features.device):
            if self.output == "adaptive":
                return self.decoder.adaptive_softmax.get_log_prob(features[None], None)[0]
            if self.output == "layer":
                return self.decoder.output_layer(features)
            if self.output == "fconv":
                return self.decoder.detached_output(features)
            if self.output == "lightconv":
                weight: Any = getattr(self.decoder, "embed_out", self.get_embeddings())
                return linear(features, weight)
            return features

    def get_embeddings(self) -> Tensor | None:
        table = getattr(self.decoder, "embed_tokens", None)
        return table.weight if isinstance(table, nn.Embedding) else None

    def _compute_features(self, tokens: Tensor, incremental: dict[str, Any] | None) -> Tensor:
        run_decoder = self.decoder.extract_features if self.output == "layer" else self.decoder
        options = {} if incremental is None else {"incremental_state": incremental}
        with use_full_precision(tokens.device):
            return run_decoder(tokens, **options)[0]

    def _get_incremental_layout(self) -> tuple[Any, list[int | None]]:
        """Return the tree structure of fairseq's state and the batch dimension of each leaf."""
        if self._layout is None:
            states: list[dict[str, Any]] = [{}, {}]
            for n, state in enumerate(states, 1):
                self._compute_features(self.start(n)[1][:, None] + self.eos, state)
            (one, structure), (two, _) = map(tree_flatten, states)
            self._layout = structure, [_find_batch_dimension(a, b) for a, b in zip(one, two)]
        return self._layout


@torch.no_grad()
def wrap_decoder(
    decoder: Any, options: dict[str, Any], vocabulary: list[str]
) -> StockLanguageModel:
    """Wrap ``decoder``. Incremental decoding is used only if it matches a full forward pass."""
    spec = {"kind": "fairseq", "symbols": vocabulary, "options": options, "incremental": True}
    model = StockLanguageModel(spec, decoder)
    tokens = torch.tensor([[model.eos, model.unk, -1, -2], [model.eos, -3, -1, model.unk]])
    tokens %= len(vocabulary)
    expected, state = model(tokens), model.start(2)
    try:
        for position in range(tokens.size(1)):
            features, state = model.step(tokens[:, position], state)
        spec["incremental"] = torch.allclose(features, expected[:, -1], rtol=1e-3, atol=1e-3)
    except Exception:  # a decoder from --user-dir may raise any exception
        spec["incremental"] = False
    return model


def _find_batch_dimension(one_row: Tensor | None, two_rows: Tensor | None) -> int | None:
    if one_row is None or two_rows is None:
        return None
    return list(zip(one_row.shape, two_rows.shape)).index((1, 2))


def _detach_output_layer(decoder: Any) -> str | None:
    """Make ``decoder`` return its last hidden state, and return the kind of its output layer."""
    if getattr(decoder, "adaptive_softmax", None) is not None:
        return "adaptive"
    if type(decoder) is FConvDecoder:
        decoder.detached_output, decoder.fc3 = decoder.fc3, nn.Identity()
        return "fconv"
    if type(decoder) is LightConvDecoder:
        decoder.adaptive_softmax = nn.Identity()  # its forward only tests for None
        return "lightconv"
    return "layer" if type(decoder).output_layer is not FairseqDecoder.output_layer else None


def _normalize_state_dict(decoder: nn.Module) -> None:
    """Reduce the state dict to trained floating-point tensors, and disable fairseq's upgrades."""
    for module in decoder.modules():
        with contextlib.suppress(ValueError):  # most modules have none
            nn.utils.remove_weight_norm(module)
        for name, buffer in module.named_buffers(recurse=False):
            if name in ("version", "_float_tensor") or not buffer.is_floating_point():
                module._non_persistent_buffers_set.add(name)
        vars(module)["upgrade_state_dict_named"] = _skip_upgrade


def _skip_upgrade(state_dict: Any, name: str) -> None:
    pass

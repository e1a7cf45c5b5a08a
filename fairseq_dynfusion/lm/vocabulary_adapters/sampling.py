"""Samples text from an LM, to learn its language and the tokens of its domain."""

from __future__ import annotations

import torch
from fairseq.data import Dictionary
from torch import Tensor

from ...nn.matmul import WeightCache
from ...text.language_id import check_language
from ...text.tokenization_levels import detect_subword_type, join_subwords
from .base import LMOutput, VocabularyAdapter

SAMPLE_COUNT, SAMPLE_LENGTH = 256, 20  # size of the text sampled from the LM
MIN_EXCESS_FREQUENCY = 1e-5  # a token's frequency under the LM minus twice its training frequency
MAX_DOMAIN_TOKENS = 1000
LANGUAGE_SAMPLE_COUNT = 32


@torch.no_grad()
def find_domain_tokens(
    lm: VocabularyAdapter, target_dict: Dictionary, device: torch.device
) -> Tensor:
    """Return the ids of tokens that are much more frequent under `lm` than in `target_dict`."""
    counts = torch.tensor(target_dict.count, dtype=torch.float, device=device)
    lm_frequencies = _sample(lm, target_dict.eos(), SAMPLE_COUNT, device)[1]
    excess = lm_frequencies - 2 * counts / counts.sum()
    excess, token_ids = excess.topk(min(MAX_DOMAIN_TOKENS, len(counts)))
    return token_ids[excess > MIN_EXCESS_FREQUENCY]


@torch.no_grad()
def estimate_token_frequencies(lm: VocabularyAdapter, target_dict: Dictionary) -> Tensor:
    """Return the (V,) unigram distribution of `lm`, which is on the CPU."""
    return _sample(lm, target_dict.eos(), SAMPLE_COUNT, torch.device("cpu"))[1]


@torch.no_grad()
def validate_lm_language(
    lm: VocabularyAdapter, target_dict: Dictionary, lang: str | None, source: str
) -> None:
    """Reject `lm`, which is on the CPU, if the text that it generates is clearly not in `lang`.

    A multilingual dictionary covers the tokens of an LM of any of its languages.
    """
    eos, subword_type = target_dict.eos(), detect_subword_type(target_dict.symbols)
    rows = _sample(lm, eos, LANGUAGE_SAMPLE_COUNT, torch.device("cpu"))[0].tolist()
    sentences = ([target_dict[i] for i in row if i >= target_dict.nspecial] for row in rows)
    lines = [" ".join(join_subwords(tokens, subword_type)) for tokens in sentences]
    check_language(lines, lang, f"the language model {source}")


def _sample(
    lm: VocabularyAdapter, eos: int, count: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return (count, T) sampled tokens, padded with `eos`, and their (V,) mean distribution."""
    length = min(SAMPLE_LENGTH, lm.network.max_positions)
    uniform_samples = torch.rand(length, count, 1, generator=torch.Generator().manual_seed(0))
    tokens, state = torch.full((count,), eos, device=device), lm.start(count)
    is_active, step_totals, columns = torch.ones(count, device=device), [], []
    with WeightCache(pack=True).activate():
        for thresholds in uniform_samples.to(device):
            lm_features, state = lm.step(tokens, state)
            probs = LMOutput(lm, lm_features).log_probs.float().softmax(1)
            step_totals.append((is_active @ probs).float())
            tokens = torch.searchsorted(probs.cumsum(1), thresholds)[:, 0]
            tokens = tokens.clamp_(max=probs.size(1) - 1)
            is_active = is_active * (tokens != eos)
            columns.append(tokens.masked_fill(is_active == 0, eos))
    total = torch.stack(step_totals).sum(0)
    return torch.stack(columns, 1), total / total.sum()

"""A back-off n-gram model from an ARPA file, as tensors."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...nn.matmul import get_cached_transform
from ...nn.tensor_tree import TensorTree
from ..base import FullPrecisionLanguageModel, Spec
from .cache import load_compiled_ngrams


class NgramLanguageModel(FullPrecisionLanguageModel):
    """An n-gram LM whose features are the context ids of the last 0 to ``order - 1`` tokens.

    ``compile_ngrams`` assigns the ids. One extra id, ``missing_context``, represents every context
    that is not in the file: it has no n-grams and a back-off weight of 0.
    """

    has_static_shapes = True
    keys: Tensor
    offsets: Tensor  # context c predicts words[offsets[c] : offsets[c + 1]]
    words: Tensor
    log_probs: Tensor
    backoffs: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.order = len(spec["widest"])
        self.missing_context = len(spec["key_steps"])
        # The sums are computed in place, because each of these tables can take a gigabyte.
        keys = torch.full((self.missing_context + 1,), torch.iinfo(torch.long).max)
        keys[:-1].copy_(torch.as_tensor(spec["key_steps"])).cumsum_(0)
        offsets = torch.zeros(self.missing_context + 2, dtype=torch.long)
        offsets[1:-1] = torch.as_tensor(spec["fan_outs"])
        offsets.cumsum_(0)
        self.register_buffer("keys", keys, persistent=False)
        self.register_buffer("offsets", offsets, persistent=False)
        self.register_buffer("words", torch.as_tensor(spec["words"]), persistent=False)
        for name, length in ("log_probs", len(self.words)), ("backoffs", len(keys)):
            # Unlike torch's, NumPy's zeros take no memory before load_arpa_lm replaces them.
            self.register_buffer(name, torch.from_numpy(np.zeros(length, np.float32)))

    def forward(self, tokens: Tensor) -> Tensor:
        contexts = [torch.zeros_like(tokens)]
        for length in range(self.order - 1):
            padding_context = self.missing_context if length else 0
            previous_contexts = pad(contexts[-1][:, :-1], (1, 0), value=padding_context)
            contexts.append(self._extend_contexts(previous_contexts, tokens))
        return torch.stack(contexts, 2)

    def start(self, batch_size: int) -> TensorTree:
        contexts = self.keys.new_full((batch_size, self.order - 1), self.missing_context)
        return (pad(contexts, (1, 0)),)

    def step(self, tokens: Tensor, state: TensorTree) -> tuple[Tensor, TensorTree]:
        contexts = pad(self._extend_contexts(state[0][:, :-1], tokens[:, None]), (1, 0))
        return contexts, (contexts,)

    def logits(self, features: Tensor) -> Tensor:
        """Return log-probabilities, each from the longest context that has the n-gram."""
        row_count, vocabulary_size = len(features), len(self.symbols)
        backoff_sums = self._sum_backoffs(features)
        # The extra last element receives the writes of padding entries.
        flat_scores = backoff_sums.new_empty(row_count * vocabulary_size + 1)
        scores = torch.add(
            self.log_probs[:vocabulary_size],
            backoff_sums[:, :1],
            out=flat_scores[:-1].view(row_count, vocabulary_size),
        )
        get_entries = self._get_sparse_entries if flat_scores.is_cpu else self._get_padded_entries
        for length in range(1, self.order):
            rows, entries, flat_indices = get_entries(features[:, length], length)
            flat_scores[flat_indices] = self.log_probs[entries] + backoff_sums[:, length][rows]
        return scores

    def compute_token_log_probs(self, features: Tensor, ids: Tensor) -> Tensor:
        """Return ``log_softmax(logits(features))[:, ids]`` on a CPU, without a softmax or a gather.

        Each token is scored in its final column, and the normalizer is updated for each n-gram.
        """
        column_ids, columns, repeats = get_cached_transform(ids, "columns", self._assign_columns)
        backoff_sums, unigrams = self._sum_backoffs(features), self.log_probs[: len(self.symbols)]
        scores = unigrams[column_ids] + backoff_sums[:, :1]
        normalizers = (backoff_sums[:, 0].exp() * unigrams.exp().sum()).double()
        for length in range(1, self.order):
            rows, entries = self._list_entries(features[:, length])
            indices = columns.index_select(0, self.words.index_select(0, entries))
            indices.add_(rows, alpha=len(column_ids))
            values = self.log_probs.index_select(0, entries)
            values += backoff_sums[:, length].contiguous().index_select(0, rows)
            changes = values.exp() - scores.view(-1).index_select(0, indices).exp_()
            normalizers.scatter_add_(0, rows, changes.double())
            scores.view(-1).scatter_(0, indices, values)
        scores[:, repeats] = scores[:, columns[ids[repeats]]]
        return scores.sub_(normalizers.log().to(scores)[:, None])[:, : len(ids)]

    def _assign_columns(self, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return ``ids`` followed by all other IDs, a column for each ID, and the other columns."""
        all_ids = torch.arange(len(self.symbols))
        column_ids = torch.cat([ids, all_ids[~torch.isin(all_ids, ids)]])
        indices = torch.arange(len(column_ids))
        columns = torch.zeros_like(all_ids).scatter_reduce_(0, column_ids, indices, "amax")
        return column_ids, columns, indices[columns[column_ids] != indices]

    def _sum_backoffs(self, features: Tensor) -> Tensor:
        """(N, order): the summed back-off weights from the longest context to each shorter one."""
        return pad(self.backoffs[features[:, 1:]].flip(1).cumsum(1).flip(1), (0, 1))

    def _extend_contexts(self, contexts: Tensor, tokens: Tensor) -> Tensor:
        keys = (contexts * len(self.symbols) + tokens).contiguous()
        context_ids = torch.searchsorted(self.keys, keys)
        return context_ids.masked_fill_(self.keys[context_ids] != keys, self.missing_context)

    def _list_entries(self, contexts: Tensor) -> tuple[Tensor, Tensor]:
        """Return the row and the entry index of each n-gram of (N,) ``contexts``."""
        begin, end = self.offsets[contexts], self.offsets[contexts + 1]
        rows = torch.repeat_interleave(end - begin)
        return rows, (end - (end - begin).cumsum(0)).index_select(0, rows) + torch.arange(len(rows))

    def _get_sparse_entries(self, contexts: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the row, entry index and flat score index of each n-gram of (N,) ``contexts``."""
        rows, entries = self._list_entries(contexts)
        return rows, entries, rows * len(self.symbols) + self.words.index_select(0, entries)

    def _get_padded_entries(self, contexts: Tensor, length: int) -> tuple[Tensor, Tensor, Tensor]:
        """Like ``_get_sparse_entries``, padded to a fixed shape to avoid GPU synchronization."""
        row_count, vocabulary_size, device = len(contexts), len(self.symbols), contexts.device
        rows = torch.arange(row_count, device=device)[:, None]
        ranks = torch.arange(self.spec["widest"][length], device=device)
        entries = self.offsets[contexts, None] + ranks
        is_padding = entries >= self.offsets[contexts + 1, None]
        flat_indices = rows * vocabulary_size + self.words[entries.masked_fill_(is_padding, 0)]
        return rows, entries, flat_indices.masked_fill_(is_padding, row_count * vocabulary_size)


def load_arpa_lm(path: str) -> NgramLanguageModel:
    """Load the model from the ARPA file ``path``, which may be compressed."""
    spec, weights = load_compiled_ngrams(path)
    model = NgramLanguageModel(spec)
    for name, values in weights.items():
        model.register_buffer(name, torch.from_numpy(values))  # no copy; may be memory-mapped
    return model

"""Adapters for a word-level LM and a subword target vocabulary."""

import torch
from fairseq.data import Dictionary
from torch import Tensor

from ...nn.tensor_tree import TensorTree, merge_rows, tree_map
from ..base import LanguageModel
from .base import LMOutput, VocabularyAdapter
from .surface_forms import compute_token_coverage, is_text_token
from .trie import ROOT, UNKNOWN_PREFIX, WordTrie

SMOOTHING = 0.01  # added to p(<unk>), which is near 0 if the LM was trained without <unk>


class WordLevelAdapter(VocabularyAdapter):
    """Tracks the partial word in a trie. The last element of ``lm_features`` is its trie node.

    A subword's look-ahead score is the mass of the words that continue with it, divided by the mass
    of the words with the current prefix, so the scores of a word's subwords multiply to its
    probability. Subwords overlap (``s@@``, ``sa@@``), so a row may sum to more than 1. Unknown
    words have the mass ``u = p(<unk>) + SMOOTHING``, which is divided equally among the first
    subwords, and again among the following ones.
    """

    is_boundary: Tensor  # (V,) True for a subword that marks a word boundary

    def __init__(self, network: LanguageModel, target_dict: Dictionary) -> None:
        super().__init__(network, target_dict)
        self.has_static_shapes = network.has_static_shapes
        self.eos = target_dict.eos()
        words = {
            self._get_word_key(token): token_id
            for token, token_id in network.index.items()
            if is_text_token(token)
        }
        subwords = {
            self._get_subword_key(token): token_id
            for token_id, token in enumerate(target_dict.symbols)
            if is_text_token(token)
        }
        self.trie = WordTrie(words, subwords, len(target_dict), network.unk)
        self.trie.unsplit_word_ids[self.eos] = network.eos
        is_boundary = torch.tensor([self._is_boundary(token) for token in target_dict.symbols])
        self.register_buffer("is_boundary", is_boundary, persistent=False)

    def _get_word_key(self, token: str) -> str:
        raise NotImplementedError

    def _get_subword_key(self, token: str) -> str:
        raise NotImplementedError

    def _is_boundary(self, token: str) -> bool:
        raise NotImplementedError

    def start(self, batch_size: int) -> TensorTree:
        """Consume the LM's ``</s>``, so that the initial target ``</s>`` has no effect."""
        nodes = self.trie.word_ids.new_full((batch_size,), ROOT)
        start_tokens = torch.full_like(nodes, self.network.eos)
        return *self.network.step(start_tokens, self.network.start(batch_size)), nodes

    def compute_coverage(self, target_dict: Dictionary) -> float:
        return compute_token_coverage(target_dict, self.trie.is_subword_used)

    def _advance_nodes(self, nodes: Tensor, tokens: Tensor) -> Tensor:
        return self.trie.get_children(nodes, tokens).masked_fill_(tokens == self.eos, ROOT)

    def _consume_words(
        self, mask: Tensor, nodes: Tensor, last_features: Tensor, state: TensorTree
    ) -> TensorTree:
        """Feed the LM the words at ``nodes`` where ``mask`` is set; return features and state."""
        features, state = self.network.step_where(mask, self.trie.word_ids[nodes], state)
        return merge_rows(mask, features, last_features), state

    def _compute_unknown_mass(self, probs: Tensor) -> Tensor:
        return probs[:, self.network.unk, None] + SMOOTHING


class BpeWordLevelAdapter(WordLevelAdapter):
    """A subword without ``@@`` completes a word. Until then, the LM's last features repeat."""

    def _get_word_key(self, token: str) -> str:
        return token + " "

    def _get_subword_key(self, token: str) -> str:
        return token + " " if self._is_boundary(token) else token[:-2]

    def _is_boundary(self, token: str) -> bool:
        return token != "</s>" and not token.endswith("@@")

    def forward(self, tokens: Tensor) -> TensorTree:
        is_word_end = self.is_boundary[tokens]
        is_word_end[:, 0] = False
        step_nodes = [torch.full_like(tokens[:, 0], ROOT)]
        for t in range(1, tokens.size(1)):
            nodes = step_nodes[-1].masked_fill(is_word_end[:, t - 1], ROOT)
            step_nodes.append(self._advance_nodes(nodes, tokens[:, t]))
        nodes = torch.stack(step_nodes, 1)

        word_counts = is_word_end.cumsum(1)
        words = torch.full_like(tokens, self.network.eos)
        words.scatter_(1, word_counts * is_word_end, self.trie.word_ids[nodes])
        words[:, 0] = self.network.eos  # non-final subwords were scattered to column 0
        rows = torch.arange(len(tokens), device=tokens.device)[:, None]
        return self.network(words)[rows, word_counts], nodes.masked_fill_(is_word_end, ROOT)

    def step(self, tokens: Tensor, state: TensorTree) -> tuple[TensorTree, TensorTree]:
        last_features, lm_state, nodes = state
        nodes, is_word_end = self._advance_nodes(nodes, tokens), self.is_boundary[tokens]
        last_features, lm_state = self._consume_words(is_word_end, nodes, last_features, lm_state)
        nodes = nodes.masked_fill(is_word_end, ROOT)
        return (last_features, nodes), (last_features, lm_state, nodes)

    def compute_log_probs(self, output: LMOutput) -> Tensor:
        nodes, vocabulary_size = output.lm_features[-1], self.trie.vocabulary_size
        probs, cdf = self.trie.compute_word_probs(output.logits)
        is_word_start = (nodes == ROOT)[:, None]
        unknown_share = self._compute_unknown_mass(probs) / vocabulary_size
        initial_mass = self.trie.compute_initial_mass(probs, cdf).add_(unknown_share)
        mass = torch.where(is_word_start, initial_mass, unknown_share / vocabulary_size)
        prefix_mass = self.trie.compute_prefix_mass(probs, cdf, nodes) + unknown_share
        prefix_mass.masked_fill_(is_word_start, 1 + SMOOTHING)
        return self.trie.add_continuation_mass(mass, cdf, nodes).div_(prefix_mass).log_()


class SentencePieceWordLevelAdapter(WordLevelAdapter):
    """Steps the LM speculatively with the partial word, as if it were complete.

    Only the next ``▁`` shows that a word is complete, which is too late to predict that subword.
    Fusion receives the speculative features, unless the partial word is only a proper prefix of a
    word in the LM vocabulary.
    """

    def __init__(self, network: LanguageModel, target_dict: Dictionary) -> None:
        super().__init__(network, target_dict)
        self.has_static_shapes &= not network.has_growing_state  # ``forward`` calls ``step``
        self.initial_subword_count = int(self.is_boundary.sum())

    def _get_word_key(self, token: str) -> str:
        return "▁" + token.replace("▁", " ")  # no subword contains a space

    def _get_subword_key(self, token: str) -> str:
        return token

    def _is_boundary(self, token: str) -> bool:
        return token == "</s>" or token.startswith("▁")

    def forward(self, tokens: Tensor) -> TensorTree:
        """Run stepwise, because the LM's ``forward`` cannot compute the speculative branches."""
        state, step_features = self.start(len(tokens)), []
        for step_tokens in tokens.unbind(1):
            lm_features, state = self.step(step_tokens, state)
            step_features.append(lm_features)
        return tree_map(lambda *steps: torch.stack(steps, 1), *step_features)

    def step(self, tokens: Tensor, state: TensorTree) -> tuple[TensorTree, TensorTree]:
        last_features, lm_state, nodes = state
        is_word_start = self.is_boundary[tokens]
        last_features, lm_state = self._consume_words(
            is_word_start & (nodes != ROOT), nodes, last_features, lm_state
        )
        nodes = self._advance_nodes(nodes.masked_fill(is_word_start, ROOT), tokens)
        speculative_features, _ = self._consume_words(nodes != ROOT, nodes, last_features, lm_state)
        is_partial = (self.trie.word_ids[nodes] == self.network.unk) & (nodes != UNKNOWN_PREFIX)
        features = merge_rows(is_partial, last_features, speculative_features)
        lm_features = features, last_features, speculative_features, nodes
        return lm_features, (last_features, lm_state, nodes)

    def compute_log_probs(self, output: LMOutput) -> Tensor:
        """The partial word either ends or continues, and each case gets half its share of ``u``."""
        _, last_features, speculative_features, nodes = output.lm_features
        probs, cdf = self.trie.compute_word_probs(self.network.logits(speculative_features))
        next_word_mass = self.trie.compute_initial_mass(probs, cdf)
        next_word_mass.add_(self._compute_unknown_mass(probs) / self.initial_subword_count)

        probs, cdf = self.trie.compute_word_probs(self.network.logits(last_features))
        word_ids = self.trie.word_ids[nodes, None]
        unknown_share = self._compute_unknown_mass(probs) / self.initial_subword_count
        is_root = (nodes == ROOT)[:, None]  # no partial word yet
        word_end_mass = probs.gather(1, word_ids).masked_fill_(word_ids == self.network.unk, 0)
        word_end_mass.masked_fill_(is_root, 1)
        next_word_mass.mul_((word_end_mass + unknown_share / 2) / (1 + SMOOTHING))
        inner_subword_count = self.trie.vocabulary_size - self.initial_subword_count
        mass = next_word_mass.where(self.is_boundary, unknown_share / (2 * inner_subword_count))
        mass = self.trie.add_continuation_mass(mass, cdf, nodes)
        prefix_mass = self.trie.compute_prefix_mass(probs, cdf, nodes).masked_fill_(is_root, 1)
        return mass.div_(prefix_mass + unknown_share).log_()

"""The adapter for an LM with its own tokenizer, which receives words as detokenized text."""

import functools
import html
import itertools
import os
from collections.abc import Sequence

import torch
from fairseq.data import Dictionary
from torch import Tensor

from ...nn.tensor_tree import TensorTree, merge_rows, select_rows
from ...text.escaping import unescape
from ...text.markers import LOWERCASE_MARKER, has_markers, restore_spacing
from ...text.moses_detokenizer import detokenize
from ...text.tokenization_levels import SENTENCEPIECE, detect_subword_type
from ..hf.kv_cache import truncate_cache
from ..hf.model import HuggingFaceLanguageModel
from .base import VocabularyAdapter
from .surface_forms import compute_token_coverage, get_surface_form, is_text_token

MOSES_HYPHEN = "@-@"  # Moses's escape for a split hyphen
NEXT_WORD_PLACEHOLDER = "more"  # sentence-final punctuation is spaced differently
CONTEXT_WORD_COUNT = 3  # number of preceding words that determine a word's spacing


class DetokenizedTextAdapter(VocabularyAdapter):
    """Passes each complete word to the LM, and repeats the LM's last features within a word.

    With SentencePiece, only the next ``▁`` shows that a word is complete, so the LM also consumes
    the partial word speculatively. Input beyond the LM's ``max_positions`` is dropped. Tokenization
    runs on the CPU. The state is ``(features, LM state, target token history)``.
    """

    predicts_target = False
    network: HuggingFaceLanguageModel

    def __init__(self, network: HuggingFaceLanguageModel, target_dict: Dictionary) -> None:
        super().__init__(network, target_dict)
        subword_type = detect_subword_type(target_dict.symbols)
        self.is_speculative = subword_type == SENTENCEPIECE
        # True if the target tokens carry joiner and case markers.
        self.uses_markers = any(map(has_markers, target_dict.symbols))
        self.surface_forms = [
            get_surface_form(token, subword_type)
            if is_text_token(token) or token == "<unk>"
            else ""
            for token in target_dict.symbols
        ]

    def forward(self, tokens: Tensor) -> TensorTree:
        if self.is_speculative:
            return (self._forward_speculative(tokens),)
        max_positions, sentences, feature_indices = self.network.max_positions, [], []
        for row in tokens.tolist():
            words = self._split_words(row)[0]
            word_ids = (self._encode_word(words, index) for index in range(len(words)))
            encoded = [(self.network.eos,), *word_ids]
            ends = list(itertools.accumulate(map(len, encoded)))
            word_counts = itertools.accumulate(self.surface_forms[i].endswith(" ") for i in row)
            feature_indices.append([min(ends[count], max_positions) - 1 for count in word_counts])
            sentences.append(list(itertools.chain.from_iterable(encoded))[:max_positions])
        features = self.network(self._pad_batch(sentences, tokens))
        rows = torch.arange(len(tokens), device=tokens.device)[:, None]
        return (features[rows, tokens.new_tensor(feature_indices)],)

    def _forward_speculative(self, tokens: Tensor) -> Tensor:
        """Run whole sentences in one pass, then the speculative branches from its KV cache."""
        network, prefix_ids = self.network, list(map(self._encode_prefixes, tokens.tolist()))
        sentences = self._pad_batch([row[-1] for row in prefix_ids], tokens)
        lengths = torch.full_like(sentences[:, 0], sentences.size(1))
        features, (_, cache) = network.extend(sentences, lengths, network.start(len(prefix_ids)))
        shared_lengths = [
            [len(os.path.commonprefix([ids, row[-1]])) for ids in row] for row in prefix_ids
        ]
        sentence_indices = torch.arange(len(prefix_ids), device=tokens.device)[:, None]
        output = features[sentence_indices, tokens.new_tensor(shared_lengths) - 1]

        branches = sorted(
            (len(ids) - prefix_length, prefix_length, row_index, position)
            for row_index, row in enumerate(prefix_ids)
            for position, (ids, prefix_length) in enumerate(zip(row, shared_lengths[row_index]))
            if prefix_length < len(ids)
        )
        chunk_size = max(len(prefix_ids), 32)
        for start in range(0, len(branches), chunk_size):
            chunk = branches[start : start + chunk_size]
            added_lengths, kept_lengths, rows, columns = tokens.new_tensor(chunk).unbind(1)
            drop_counts = sentences.size(1) - kept_lengths
            kept_cache = truncate_cache(select_rows(cache, rows), drop_counts, kept_lengths)
            state = kept_lengths, kept_cache
            suffixes = [prefix_ids[row][position][length:] for _, length, row, position in chunk]
            ids = self._pad_batch(suffixes, tokens)
            features = network.extend(ids, torch.full_like(kept_lengths, ids.size(1)), state)[0]
            output[rows, columns] = features[torch.arange(len(chunk)), added_lengths - 1]
        return output

    def _encode_prefixes(self, row: list[int]) -> list[tuple[int, ...]]:
        """Return the LM's input ids, committed and speculative, after each token of ``row``."""
        committed_ids: tuple[int, ...] = (self.network.eos,)
        prefix_ids = [committed_ids]
        for end in range(1, len(row) + 1):
            capacity = self.network.max_positions - len(committed_ids)
            ids, committed_count = self._encode_last_token(row[:end], capacity)
            prefix_ids.append(committed_ids + ids if ids else prefix_ids[-1])
            committed_ids += ids[:committed_count]
        return prefix_ids[1:]

    def start(self, batch_size: int) -> TensorTree:
        """Consume the LM's start token, so that the initial target ``</s>`` has no effect."""
        lm_state = self.network.start(batch_size)
        start_tokens = torch.full_like(lm_state[0], self.network.eos)
        return *self.network.step(start_tokens, lm_state), start_tokens.new_empty(batch_size, 0)

    def step(self, tokens: Tensor, state: TensorTree) -> tuple[TensorTree, TensorTree]:
        last_features, lm_state, history = state
        history = torch.cat([history, tokens[:, None]], 1)
        capacity = (self.network.max_positions - lm_state[0]).tolist()
        new_ids, keep_counts = zip(*map(self._encode_last_token, history.tolist(), capacity))
        if any(new_ids):
            ids = self._pad_batch(new_ids, tokens)
            last_indices = tokens.new_tensor([*map(len, new_ids)]) - 1
            features, lm_state = self.network.extend(ids, tokens.new_tensor(keep_counts), lm_state)
            new_features = features[torch.arange(len(last_indices)), last_indices]
            last_features = merge_rows(last_indices >= 0, new_features, last_features)
        return (last_features,), (last_features, lm_state, history)

    def compute_coverage(self, target_dict: Dictionary) -> float:
        texts = (restore_spacing([form]) for form in self.surface_forms)
        is_covered = [self.network.unk not in self.network.encode(text, False) for text in texts]
        return compute_token_coverage(target_dict, torch.tensor(is_covered))

    def _split_words(self, row: list[int]) -> tuple[list[str], str]:
        """Return the complete words of ``row`` and the partial last word, which may be empty."""
        *words, partial_word = "".join(map(self.surface_forms.__getitem__, row)).split(" ")
        return words, partial_word

    def _encode_last_token(self, row: list[int], capacity: int) -> tuple[tuple[int, ...], int]:
        """Return the LM ids that the last token of ``row`` adds, and how many are committed."""
        if not self.surface_forms[row[-1]]:
            return (), 0
        words, partial_word = self._split_words(row)
        completed = range(len(words) - self.surface_forms[row[-1]].count(" "), len(words))
        ids = sum((self._encode_word(words, i) for i in completed), ())[:capacity]
        if not self.is_speculative:
            return ids, len(ids)
        return (ids + self._encode_word([*words, partial_word], len(words)))[:capacity], len(ids)

    def _encode_word(self, words: list[str], word_index: int) -> tuple[int, ...]:
        if not words[word_index]:
            return ()
        previous_words = list(filter(None, words[:word_index]))
        if self.uses_markers:
            text, is_first = detokenize_marked_word(previous_words, words[word_index])
            return self.network.encode(text, is_first) if text else ()
        distant_words = previous_words[:-CONTEXT_WORD_COUNT]
        open_quote = ['"'] * ((distant_words.count('"') + distant_words.count("&quot;")) % 2)
        context = *open_quote, *previous_words[-CONTEXT_WORD_COUNT:]
        text = detokenize_last_word((*context, words[word_index]))
        return self.network.encode(text, not previous_words)

    def _pad_batch(self, rows: Sequence[Sequence[int]], like: Tensor) -> Tensor:
        max_length, padding = max(map(len, rows)), [self.network.eos]
        return like.new_tensor([[*row, *padding * (max_length - len(row))] for row in rows])


def detokenize_marked_word(previous_words: Sequence[str], word: str) -> tuple[str, bool]:
    """Return the detokenized text that a marked ``word`` adds, and whether it is the first text."""
    is_first_word = not any(map(str.isalnum, "".join(previous_words)))
    if is_first_word and LOWERCASE_MARKER not in previous_words[:1]:
        word = word[:1].upper() + word[1:]  # restore the sentence-initial capital
    return _detokenize_added_word(tuple(previous_words[-CONTEXT_WORD_COUNT:]), word)


@functools.lru_cache(maxsize=1 << 17)
def _detokenize_added_word(previous_words: tuple[str, ...], word: str) -> tuple[str, bool]:
    unescape_word = functools.partial(unescape, marks=True)
    previous_text = restore_spacing(previous_words, unescape_word)
    text = restore_spacing([*previous_words, word], unescape_word)
    return text[len(previous_text) :], not previous_text


@functools.lru_cache(maxsize=1 << 17)
def detokenize_last_word(words: tuple[str, ...]) -> str:
    """Detokenize the last of ``words``, including the space before it, if any."""
    *previous_words, word = unescaped = [
        "-" if word == MOSES_HYPHEN else html.unescape(word) for word in words
    ]
    text = detokenize([*unescaped, NEXT_WORD_PLACEHOLDER], "")
    text = text.removesuffix(NEXT_WORD_PLACEHOLDER).rstrip()
    is_joined = MOSES_HYPHEN in words[-2:] or not text.endswith(" " + word)
    is_near_start = len(previous_words) < CONTEXT_WORD_COUNT
    if is_near_start and not any(map(str.isalnum, "".join(previous_words))):
        word = word[:1].upper() + word[1:]  # restore the sentence-initial capital
    return word if is_joined else " " + word

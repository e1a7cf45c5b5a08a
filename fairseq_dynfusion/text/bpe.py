"""Byte-pair encoding (Sennrich et al., 2016), with the same output as subword-nmt.

It replaces subword-nmt for speed: on 10,000 English lines with 4,000 merges, it learns about four
times and segments about twice as fast.
"""

import functools
import heapq
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping

Pair = tuple[str, str]

WORD_END = "</w>"
_UNMERGED_RANK = sys.maxsize


def learn_merges(word_counts: Mapping[str, int]) -> Iterator[Pair]:
    """Yield merges by descending frequency in ``word_counts``, until no pair occurs twice."""
    words = [_split_characters(word) for word in word_counts]
    weights = list(word_counts.values())
    counts: dict[Pair, int] = defaultdict(int)
    word_indices: dict[Pair, list[int]] = defaultdict(list)  # may contain stale indices
    for index, word in enumerate(words):
        for pair in zip(word, word[1:]):
            counts[pair] += weights[index]
            word_indices[pair].append(index)
    queue = _PairQueue(counts)
    while best_pair := queue.pop():
        yield best_pair
        merged_symbol, incremented_pairs = sys.intern("".join(best_pair)), set()
        for index in set(word_indices.pop(best_pair)):
            old_symbols, weight = words[index], weights[index]
            new_symbols = words[index] = _merge_pair(old_symbols, best_pair, merged_symbol)
            if len(new_symbols) == len(old_symbols):
                continue
            for pair in zip(old_symbols, old_symbols[1:]):
                counts[pair] -= weight
            for pair in zip(new_symbols, new_symbols[1:]):
                counts[pair] += weight
                if merged_symbol in pair:
                    word_indices[pair].append(index)
                    incremented_pairs.add(pair)
        for pair in incremented_pairs:
            queue.push(pair)


def apply_merges(word: str, ranks: Mapping[Pair, int]) -> list[str]:
    """Split ``word`` into subwords. ``ranks`` maps each merge to its index in the codes file."""
    symbols = _split_characters(word)
    # pair_ranks[i] is the rank of the pair (symbols[i], symbols[i + 1]).
    pair_ranks = [ranks.get(pair, _UNMERGED_RANK) for pair in zip(symbols, symbols[1:])]
    pair_ranks.append(_UNMERGED_RANK)
    while (min_rank := min(pair_ranks)) < _UNMERGED_RANK:
        while min_rank in pair_ranks:
            index = pair_ranks.index(min_rank)
            symbols[index] += symbols.pop(index + 1)
            del pair_ranks[index]
            if index > 0:
                left_pair = symbols[index - 1], symbols[index]
                pair_ranks[index - 1] = ranks.get(left_pair, _UNMERGED_RANK)
            if index + 1 < len(symbols):
                pair_ranks[index] = ranks.get((symbols[index], symbols[index + 1]), _UNMERGED_RANK)
    return [*symbols[:-1], symbols[-1][: -len(WORD_END)]]


class _PairQueue:
    """Max-heap of pairs by count. Decrements are detected lazily; increments require ``push``."""

    def __init__(self, counts: dict[Pair, int]) -> None:
        self._counts = counts
        self._heap: list[tuple[int, tuple[int, ...], tuple[int, ...], Pair]] = []
        self._get_descending_key = functools.cache(lambda text: (*(-ord(char) for char in text), 1))
        for pair in counts:
            self.push(pair)

    def push(self, pair: Pair) -> None:
        if self._counts[pair] >= 2:  # as in subword-nmt, the lexicographically last pair wins ties
            tie_breaker = self._get_descending_key(pair[0]), self._get_descending_key(pair[1])
            heapq.heappush(self._heap, (-self._counts[pair], *tie_breaker, pair))

    def pop(self) -> Pair | None:
        while self._heap:
            negated_count, _, _, pair = heapq.heappop(self._heap)
            if -negated_count == self._counts[pair]:
                return pair
            self.push(pair)
        return None


def _split_characters(word: str) -> list[str]:
    return list(map(sys.intern, [*word[:-1], word[-1] + WORD_END]))


def _merge_pair(symbols: list[str], pair: Pair, merged_symbol: str) -> list[str]:
    left, right = pair
    merged: list[str] = []
    for symbol in symbols:
        if symbol == right and merged and merged[-1] == left:
            merged[-1] = merged_symbol
        else:
            merged.append(symbol)
    return merged

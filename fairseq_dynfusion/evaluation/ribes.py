"""RIBES (Isozaki et al., 2010), with the word alignment and the weights of NTT's scorer 1.03.1."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence

ALPHA = 0.25  # exponent of the unigram precision
BETA = 0.10  # exponent of the brevity penalty


def sentence_ribes(hypothesis: Sequence[str], references: Iterable[Sequence[str]]) -> float:
    """Return the maximum RIBES, from 0 to 1, of `hypothesis` over all `references`."""
    return max(_score_against_reference(hypothesis, reference) for reference in references)


def format_ribes_signature(reference_count: int, tokenizer: str, lowercase: bool) -> str:
    """Format the RIBES settings as a sacreBLEU-style signature."""
    case = "lc" if lowercase else "mixed"
    return f"nrefs:{reference_count}|case:{case}|tok:{tokenizer}|alpha:{ALPHA}|beta:{BETA}"


def align_words(hypothesis: Sequence[str], reference: Sequence[str]) -> list[int]:
    """Return the `reference` index of each alignable word of `hypothesis`, in hypothesis order.

    A word is aligned by the shortest n-gram that ends or starts with it and occurs exactly once in
    each sentence. On a tie, the n-gram that ends with it is used.
    """
    matches = _find_unique_shared_ngrams(hypothesis, reference)
    reversed_matches = _find_unique_shared_ngrams(hypothesis[::-1], reference[::-1])
    for reversed_index, (ngram_length, position) in reversed_matches.items():
        index = len(hypothesis) - 1 - reversed_index
        if index not in matches or ngram_length < matches[index][0]:
            matches[index] = (ngram_length, len(reference) - 1 - position)
    return [matches[index][1] for index in sorted(matches)]


def _score_against_reference(hypothesis: Sequence[str], reference: Sequence[str]) -> float:
    positions = align_words(hypothesis, reference)
    aligned_count = len(positions)
    if aligned_count >= 2:
        normalized_kendall_tau = _count_ascending_pairs(positions) / (
            aligned_count * (aligned_count - 1) / 2
        )
    elif aligned_count == 1 and len(reference) == 1:
        normalized_kendall_tau = 1.0
    else:
        return 0.0
    precision = aligned_count / len(hypothesis)
    brevity_penalty = min(1.0, math.exp(1 - len(reference) / len(hypothesis)))
    return normalized_kendall_tau * precision**ALPHA * brevity_penalty**BETA


def _count_ascending_pairs(positions: Iterable[int]) -> int:
    sorted_positions: list[int] = []
    pair_count = 0
    for position in positions:
        smaller_count = bisect_left(sorted_positions, position)
        sorted_positions.insert(smaller_count, position)
        pair_count += smaller_count
    return pair_count


def _find_unique_shared_ngrams(
    first: Sequence[str], second: Sequence[str]
) -> dict[int, tuple[int, int]]:
    """Map i to (n, j) for the shortest n-gram that ends only at ``first[i]`` and ``second[j]``.

    Extending a window word by word takes at least cubic time on the repetitive output of an
    undertrained model. A suffix automaton (Blumer et al., 1985) takes linear time.
    """
    lengths, links, prefixes = _build_suffix_automaton([*first, None, *second])
    # Suffix links form a tree; the end positions of a state are the prefixes in its subtree.
    # A state with two end positions thus has two leaves, or one leaf and is a prefix state itself.
    child_counts = Counter(links)
    prefix_states = set(prefixes)
    end_in_first = {}
    for end, state in enumerate(prefixes[: len(first)]):
        parent = links[state]
        if child_counts.get(state) == 1:
            end_in_first[state] = end
        elif (
            state not in child_counts and child_counts[parent] == 2 and parent not in prefix_states
        ):
            end_in_first[parent] = end
    return {
        end_in_first[links[leaf]]: (lengths[links[links[leaf]]] + 1, end)
        for end, leaf in enumerate(prefixes[len(first) + 1 :])
        if leaf not in child_counts and links[leaf] in end_in_first
    }


def _build_suffix_automaton(words: Sequence[str | None]) -> tuple[list[int], list[int], list[int]]:
    """Return each state's maximum n-gram length and suffix link, and the state of each prefix.

    A state represents the n-grams that have the same set of end positions.
    """
    lengths, links, prefixes = [0], [-1], []
    transitions: list[dict[str | None, int]] = [{}]
    last = 0
    for length, word in enumerate(words, 1):
        state, last = last, len(lengths)
        prefixes.append(last)
        lengths.append(length)
        links.append(0)
        transitions.append({})
        while state >= 0 and word not in transitions[state]:
            transitions[state][word] = last
            state = links[state]
        if state < 0:
            continue
        target = links[last] = transitions[state][word]
        if lengths[target] > lengths[state] + 1:  # clone it for its shorter n-grams
            clone = len(lengths)
            lengths.append(lengths[state] + 1)
            links.append(links[target])
            transitions.append(transitions[target].copy())
            links[target] = links[last] = clone
            while state >= 0 and transitions[state][word] == target:
                transitions[state][word] = clone
                state = links[state]
    return lengths, links, prefixes

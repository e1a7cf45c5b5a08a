"""Detects a bilingual word list whose columns are swapped."""

import math
import re
from collections.abc import Iterable, Sequence

_MAX_CHECKED_ENTRIES = 2000


def find_reversed_entry(
    entries: Sequence[tuple[str, str]], source: Iterable[str], target: Iterable[str]
) -> tuple[str, str] | None:
    """Return an example if ``entries`` translate from the target to the source language.

    ``source`` and ``target`` are samples of each language: vocabulary tokens, words or sentences.
    A joint vocabulary cannot distinguish the languages, so pass validation sentences in that case.
    The entries are rare words, so they are compared by character n-grams.
    """
    if not entries:
        return None
    source_ngrams, target_ngrams = (
        set().union(*map(_extract_ngrams, sample)) for sample in (source, target)
    )

    def compute_source_affinity(text: str) -> float:
        ngrams = _extract_ngrams(text)
        return (len(ngrams & source_ngrams) - len(ngrams & target_ngrams)) / max(len(ngrams), 1)

    entries = entries[:: len(entries) // _MAX_CHECKED_ENTRIES + 1]
    margins = [compute_source_affinity(x) - compute_source_affinity(y) for x, y in entries]
    forward_count, reverse_count = sum(m > 0 for m in margins), sum(m < 0 for m in margins)
    # One entry suffices if the scripts differ; languages that share a script need a sign test.
    scripts_differ = sum(margins) < -0.7 * len(margins)
    is_significant = reverse_count - forward_count > 3 * math.sqrt(reverse_count + forward_count)
    if reverse_count > 2 * forward_count and (scripts_differ or is_significant):
        return entries[margins.index(min(margins))]
    return None


def _extract_ngrams(text: str) -> set[str]:
    """Return the character n-grams, up to length 5, of the words in ``text``."""
    words = re.findall(r"[^\W\d_]+", text.lower())
    return {word[i : i + n] for word in words for n in range(1, 6) for i in range(len(word))}

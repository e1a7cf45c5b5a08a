"""Joiner and case markers, which make tokenization reversible.

By default, two words are separated by a space, unless a Chinese or Japanese character is adjacent
to their boundary. Only exceptions get a marker, so detokenization requires neither the language nor
its tokenizer.
"""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

JOINER = "￭"  # no space on this side of the word: ``Hello ￭, (￭ world ￭)``
SPACE_MARKER = "￮"  # a space next to a CJK character: ``京都 ￮ 奈良``
LOWERCASE_MARKER = "￬"  # the line starts in lowercase, where detruecasing would capitalize it
MARKERS = JOINER + SPACE_MARKER + LOWERCASE_MARKER

# Kana, Han, CJK punctuation and full-width forms. Stored data directories depend on these ranges.
_CJK_RANGES = (
    "\u3001-\u30ff\u31f0-\u31ff\u3400-\u9fff\uf900-\ufaff\uff01-\uff9f\uffe0-\uffe6"
    "\U00020000-\U0003ffff"
)
CJK_CHARACTER = re.compile(f"[{_CJK_RANGES}]")

_MARKER = re.compile(f"[{MARKERS}]")
_DELETE_MARKERS = str.maketrans("", "", MARKERS)
# During marker insertion, a tab encodes an original space and a space any other word boundary.
_NEEDS_JOINER = re.compile(f" (?<=[^{_CJK_RANGES}] )(?=[^{_CJK_RANGES}])")
_NEEDS_SPACE = re.compile(f"\t(?:(?<=[{_CJK_RANGES}]\t)|(?=[{_CJK_RANGES}]))")
_NO_SPACE = re.compile(f" ?{JOINER} ?| (?=[{_CJK_RANGES}])|(?<=[{_CJK_RANGES}]) ")
_SKIN_TONES = "\U0001f3fb\U0001f3fc\U0001f3fd\U0001f3fe\U0001f3ff"


def has_markers(text: str) -> bool:
    return _MARKER.search(text) is not None


def strip_markers(words: Iterable[str]) -> list[str]:
    """Remove all markers from ``words``, dropping tokens that consist only of markers."""
    return " ".join(words).translate(_DELETE_MARKERS).split()


def insert_spacing_markers(line: str, words: Sequence[str], escaped_text: str) -> str:
    """Insert spacing markers into ``escaped_text``: the escaped, joined ``words`` of ``line``.

    A boundary between two letters, or next to a combining character, is removed.
    """
    if " " not in line:
        return _NEEDS_JOINER.sub(_replace_boundary, escaped_text)
    space_offsets = set(itertools.accumulate(map(len, line.split())))
    word_ends = itertools.accumulate(map(len, words))
    items = zip(escaped_text.split(), word_ends)
    text = "".join([word + "\t" if end in space_offsets else word + " " for word, end in items])
    text = _NEEDS_JOINER.sub(_replace_boundary, text[:-1])
    if not text.isascii():
        # In presegmented text, standalone markers would double the token count.
        is_segmented = len(_NEEDS_SPACE.findall(text)) > len(words) / 2
        text = _NEEDS_SPACE.sub(f" {SPACE_MARKER}" if is_segmented else f" {SPACE_MARKER} ", text)
    return text.replace("\t", " ")


def restore_spacing(words: Iterable[str], unescape: Callable[[str], str] = str) -> str:
    """Detokenize ``words`` according to their markers. Misplaced markers are dropped.

    ``unescape`` is applied after the markers are removed and before the words are joined.
    """
    text = " ".join(" ".join(words).replace(LOWERCASE_MARKER, "").split())
    text = unescape(_NO_SPACE.sub("\0", text).replace(SPACE_MARKER, " "))
    return " ".join(text.replace("\0", "").split())


def _replace_boundary(boundary: re.Match[str]) -> str:
    text = boundary.string
    return _get_boundary_text(text[boundary.start() - 1], text[boundary.end()])


@functools.lru_cache(maxsize=1 << 14)
def _get_boundary_text(left: str, right: str) -> str:
    """Return the separator of characters ``left`` and ``right``. A joiner goes on punctuation."""
    left_category = unicodedata.category(left)
    left_class, right_class = left_category[0], unicodedata.category(right)[0]
    is_inside_word = left_class + right_class in ("LL", "ML", "MN") or right_class == "M"
    if is_inside_word or right in _SKIN_TONES or {left, right} & {"\u200c", "\u200d"}:
        return ""
    marks_left_token = left_category == "Ps" or (right_class in "LN" and left_class not in "LN")
    return f"{JOINER} " if marks_left_token else f" {JOINER}"

"""Detect the tokenization level and subword type of text, and join subwords.

Scores are valid only if hypothesis and reference have the same format: a perfect hypothesis that is
in subwords, tokenized or truecased scores below 100 against a detokenized reference.
"""

import re
from collections.abc import Sequence

from .language import UNSPACED_LETTER, detect_unspaced_language
from .markers import has_markers

# Subword types. The values appear in messages.
WORDS = "whole words"
BPE = "BPE pieces (@@)"
SENTENCEPIECE = "sentencepiece pieces (▁)"
BYTE_LEVEL = "byte-level pieces (Ġ)"
WORDPIECE = "WordPiece pieces (##)"
MIN_MARKED_TOKEN_RATIO = 0.01  # a word vocabulary may have a few tokens that look like subwords

_VOCABULARY_MARKERS = {
    BPE: re.compile(".+@@"),
    SENTENCEPIECE: re.compile("▁.*"),
    BYTE_LEVEL: re.compile("Ġ.*"),
    WORDPIECE: re.compile("##[^#].*"),
}
# Subword type -> its pattern in a line, and the maximum ratio of matching lines in plain text.
_TEXT_MARKERS = {
    SENTENCEPIECE: (re.compile("(?<!\\S)▁"), 0.3),
    BYTE_LEVEL: (re.compile(" Ġ\\S* Ġ"), 0.3),  # Maltese words may begin with Ġ
    BPE: (re.compile("[^\\s@]@@ "), 0.01),
    WORDPIECE: (re.compile("\\w ##\\w"), 0.1),
}
_BYTE_FALLBACK = re.compile("(?:<0x[0-9A-F]{2}>)+")
# Byte-level BPE maps each byte that is unprintable in Latin-1 to a code point from U+0100.
_INVISIBLE_BYTES = dict(enumerate([*range(33), *range(127, 161), 173], 0x100))

_MOSES_ESCAPES = {
    **{"&amp;": "&", "&lt;": "<", "&gt;": ">", "&apos;": "'", "&quot;": '"'},
    **{"&#124;": "|", "&#91;": "[", "&#93;": "]", "@-@": "-"},
}
_MOSES_ESCAPE = re.compile("|".join(_MOSES_ESCAPES))
# Not ! and ?, which follow a space in untokenized French.
_PERIOD_OR_COMMA = re.compile(r"(?<=[^\s.,])( ?)(?:[.,،।](?= |$)|[。、，])")
_BETWEEN_LETTERS = re.compile(f"(?<={UNSPACED_LETTER})( ?)(?={UNSPACED_LETTER})")
_COMPOUND = re.compile(r"(?<!\w)[^\W\d]*['’-][^\W\d]+")
_STRUCTURED_FIELDS = re.compile(r' \|\|\| |^\{".*\}$|^-[0-9]+\.[0-9]{3,} | -[0-9]+\.[0-9]{3,}$')
_WORD = re.compile(r"[^\W\d_]+")


def detect_subword_type(vocabulary: Sequence[str]) -> str:
    """Return the subword type whose marker is most common in ``vocabulary``, or ``WORDS``."""
    if "▁" in vocabulary[:50]:  # in a character vocabulary, the only token with a marker
        return SENTENCEPIECE
    marked_counts = {
        name: sum(map(bool, map(marker.fullmatch, vocabulary)))
        for name, marker in _VOCABULARY_MARKERS.items()
    }
    most_common = max(marked_counts, key=marked_counts.__getitem__)
    is_marked = marked_counts[most_common] > MIN_MARKED_TOKEN_RATIO * len(vocabulary)
    return most_common if is_marked else WORDS


def detect_text_subword_type(lines: Sequence[str]) -> str:
    """Return the subword type of ``lines``, for text whose vocabulary is unavailable."""
    lines = sample_lines(lines)
    for name, (marker, max_ratio) in _TEXT_MARKERS.items():
        if _compute_match_ratio(marker, lines) > max_ratio:
            return name
    return WORDS


def join_subwords(subwords: Sequence[str], subword_type: str) -> list[str]:
    """Join ``subwords`` into words. Unsegmented text yields a few long words."""
    if subword_type == SENTENCEPIECE:
        return _BYTE_FALLBACK.sub(_decode_bytes, "".join(subwords)).replace("▁", " ").split()
    if subword_type == BYTE_LEVEL:
        text = "".join(subwords).translate(_INVISIBLE_BYTES)
        return text.encode("latin-1", "replace").decode("utf-8", "replace").split()
    separator = {BPE: "@@ ", WORDPIECE: " ##"}.get(subword_type, "")
    return (" ".join(subwords) + " ").replace(separator, "").split()


def encode_byte_level(text: str) -> str:
    """Return ``text`` in the alphabet of byte-level subwords."""
    return text.encode().decode("latin-1").translate({b: c for c, b in _INVISIBLE_BYTES.items()})


def join_subwords_in_lines(lines: Sequence[str], subword_type: str | None = None) -> list[str]:
    """Join the subwords of each line. ``subword_type`` is detected from ``lines`` by default."""
    subword_type = subword_type or detect_text_subword_type(lines)
    return [" ".join(join_subwords(line.split(), subword_type)) for line in lines]


def unescape_moses(text: str) -> str:
    """Revert ``&apos;``, ``@-@`` and the other escapes of the Moses tokenizer."""
    return _MOSES_ESCAPE.sub(lambda match: _MOSES_ESCAPES[match[0]], text)


def is_tokenized(lines: Sequence[str]) -> bool | None:
    """Return whether most periods and commas follow a space, or None if ``lines`` has none."""
    ratio = _compute_space_ratio(_PERIOD_OR_COMMA, lines)
    return None if ratio is None else ratio > 0.5


def is_segmented(lines: Sequence[str]) -> bool | None:
    """Return whether Japanese, Chinese, Thai or similar is word-segmented; None for other text."""
    language = detect_unspaced_language(sample_lines(lines))
    ratio = _compute_space_ratio(_BETWEEN_LETTERS, lines)
    if language is None or ratio is None:
        return None
    return ratio > (0.2 if language in ("ja", "zh") else 0.1)  # other scripts have longer words


def describe_format_mismatch(
    lines: Sequence[str], reference: Sequence[str], lowercase: bool
) -> str | None:
    """Describe how the format of ``lines`` differs from that of ``reference``, or return None.

    With ``lowercase``, differences in case are ignored.
    """
    hypothesis_format, reference_format = _describe_format(lines), _describe_format(reference)
    for actual, expected in zip(hypothesis_format, reference_format):
        if actual and expected and actual != expected:
            return f"{actual} and the reference is {expected}"
    escape_ratios = [
        _compute_match_ratio(_MOSES_ESCAPE, sample_lines(x)) for x in (lines, reference)
    ]
    if min(escape_ratios) == 0 and max(escape_ratios) > 0.05:
        actual, expected = ("with" if ratio else "without" for ratio in escape_ratios)
        return f"{actual} Moses escapes (&apos;, @-@) and the reference is {expected} them"
    is_spaced = is_segmented(reference) is None
    if is_spaced and (_splits_compounds(lines, reference) or _splits_compounds(reference, lines)):
        return "tokenized unlike the reference at its apostrophes or hyphens"
    if not lowercase and _has_case_mismatch(lines, reference):
        return "cased unlike the reference, as if one of them were truecased or lowercased"
    return None


def sample_lines(lines: Sequence[str], size: int = 2000) -> list[str]:
    """Return up to ``size`` evenly spaced, non-empty lines."""
    return [line for line in lines[:: len(lines) // size + 1] if line]


def _describe_format(lines: Sequence[str]) -> list[str | None]:
    """Describe each format property of ``lines``, coarsest first. None means undetermined."""
    lines = sample_lines(lines)
    if not lines:
        return []
    has_fields = _compute_match_ratio(_STRUCTURED_FIELDS, lines) > 0.5
    return [
        "in fields (|||, JSON or scores)" if has_fields else "plain text",
        f"in {detect_text_subword_type(lines)}",
        "with spacing markers (￭)" if any(map(has_markers, lines)) else "without spacing markers",
        {True: "segmented into words", False: "unsegmented", None: None}[is_segmented(lines)],
        {True: "tokenized", False: "not tokenized", None: None}[is_tokenized(lines)],
    ]


def _splits_compounds(lines: Sequence[str], other_lines: Sequence[str]) -> bool:
    """Return whether ``lines`` splits nearly all compounds of ``other_lines``, such as ``it's``."""
    is_intact = [
        word in line
        for line, other_line in zip(lines, other_lines)
        for word in _COMPOUND.findall(other_line)
        if word in line.replace(" ", "")
    ]
    return is_intact.count(False) >= 3 and is_intact.count(False) > 4 * is_intact.count(True)


def _has_case_mismatch(lines: Sequence[str], reference: Sequence[str]) -> bool:
    """Compare the case of first words that are otherwise equal, so mistranslations are ignored."""
    first_words = ((_WORD.search(a), _WORD.search(b)) for a, b in zip(lines, reference))
    equal_words = [(a[0], b[0]) for a, b in first_words if a and b and a[0].lower() == b[0].lower()]
    mismatch_count = sum(a != b for a, b in equal_words)
    return mismatch_count >= 3 and mismatch_count > len(equal_words) / 3


def _compute_match_ratio(pattern: re.Pattern[str], lines: Sequence[str]) -> float:
    return sum(1 for line in lines if pattern.search(line)) / max(len(lines), 1)


def _compute_space_ratio(boundary: re.Pattern[str], lines: Sequence[str]) -> float | None:
    spaces = [space for line in sample_lines(lines) for space in boundary.findall(line)]
    return spaces.count(" ") / len(spaces) if spaces else None


def _decode_bytes(match: re.Match[str]) -> str:
    return bytes.fromhex(re.sub("<0x|>", "", match[0])).decode("utf-8", "replace")

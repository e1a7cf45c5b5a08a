"""Escape literal text that looks like a special token, a subword marker or a spacing marker."""

import re

from .markers import MARKERS

UNKNOWN_TOKEN = "<unk>"
SPECIAL_TOKENS = ("<s>", "<pad>", "</s>", UNKNOWN_TOKEN)  # ordered by fairseq token ID


def _compile_patterns(reserved_characters: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return the patterns to escape and to unescape. ``reserved_characters`` are always escaped."""
    codes = "|".join(str(ord(character)) for character in "&<@" + reserved_characters)
    reserved = rf"&(?=#(?:{codes});)|<(?=(?:/?s|pad|unk)>)|@(?=@)|{'|'.join(reserved_characters)}"
    return re.compile(reserved), re.compile(rf"&#({codes});")


_PATTERNS = {False: _compile_patterns("▁"), True: _compile_patterns("▁" + MARKERS)}


def escape(text: str, marks: bool = False) -> str:
    """Replace the first character of ``</s>``, ``@@`` and similar with a numeric entity.

    With ``marks``, which lossless tokenization sets, spacing and case markers are escaped too.
    """
    return _PATTERNS[marks][0].sub(lambda match: f"&#{ord(match[0])};", text)


def unescape(text: str, marks: bool = False) -> str:
    """Invert ``escape``."""
    return _PATTERNS[marks][1].sub(lambda match: chr(int(match[1])), text)

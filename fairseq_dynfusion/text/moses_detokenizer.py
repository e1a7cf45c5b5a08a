"""Rule-based detokenization of Moses tokens.

The Moses detokenizer inserts spaces around curly quotes, times and slashes, and misreads an opening
quote after an ``s`` as a possessive.
"""

import re
from collections.abc import Iterator, Sequence

_OPENING = frozenset("([{¿¡$£¥€„‘“「『（【〈《")
_CLOSING = frozenset(")]},.?!:;%…’”」』）】〉》、。，")
_CLITIC = re.compile(r"['’]\w|\.\.")  # 's, and an ellipsis
_ELISION = re.compile(r"\w+['’]")  # l'
_CJK = "[\u3040-\u30ff\u3400-\u9fff々]"

# Spans that are written without spaces.
_UNSPACED_SPAN = re.compile(
    r"""
      (?<=\d):\ (?=\d\d\b)                                        # 10:30
    | <\ (?:/\ )?\w+\ >                                           # <b>, </s>
    | (?<=[\w)])\ [/_@～〜]\ (?=[\w(])                             # and/or
    | (?<=\d)\ –\ (?=\d)                                          # 1185–1333
    | \#\ (?=\d)                                                  # #1
    | \b[A-Z]{1,2}\ &\ [A-Z]\b                                    # R&D
    | &\ (?:amp|lt|gt|quot|apos|nbsp|\#\ \d+);                    # an entity in the text itself
    | ([@|*=\#])(?:\ \1)+                                         # @@
    | \ \u200d\ ? | \ [\u0300-\u036f\ufe0f\U0001f3fb-\U0001f3ff]  # accents, parts of emoji
    """,
    re.VERBOSE,
)
_BETWEEN_CJK = re.compile(f"(?<={_CJK}) (?={_CJK})")


def detokenize(words: Sequence[str], lang: str) -> str:
    parts, attach_next = [], True
    for word, (attaches_left, attaches_right) in zip(words, _get_attachments(words, lang)):
        parts.append(word if attach_next or attaches_left else " " + word)
        attach_next = attaches_right
    text = _UNSPACED_SPAN.sub(lambda match: match[0].replace(" ", ""), "".join(parts))
    return _BETWEEN_CJK.sub("", text)


def _get_attachments(words: Sequence[str], lang: str) -> Iterator[tuple[bool, bool]]:
    """Yield, for each word, whether it attaches to its left and to its right neighbor."""
    expected_closing_quotes: set[str] = set()
    for index, word in enumerate(words):
        if word in expected_closing_quotes:
            expected_closing_quotes.remove(word)
            yield True, False
        elif word == "'" and _is_apostrophe(words, index):
            yield True, not words[index - 1].endswith("s")
        elif word == '"' and _closes_earlier_line(words, index):
            yield True, False
        elif word in ('"', "'", "„"):
            expected_closing_quotes.add("“" if word == "„" else word)
            yield False, True
        elif lang == "fr" and word in ("?", "!", ":", ";", "%"):
            yield False, False
        else:
            attaches_left = word in _CLOSING or bool(_CLITIC.match(word))
            yield attaches_left, word in _OPENING or bool(_ELISION.fullmatch(word))


def _closes_earlier_line(words: Sequence[str], index: int) -> bool:
    """Return whether the ``"`` at ``index`` closes a quotation from an earlier line."""
    ends_sentence = index + 1 == len(words) or words[index - 1] in (".", "?", "!")
    return index > 0 and ends_sentence and '"' not in words[index + 1 :]


def _is_apostrophe(words: Sequence[str], index: int) -> bool:
    """Return whether the ``'`` at ``index`` follows a word and has no matching closing quote."""
    if index == 0 or not words[index - 1][-1].isalpha():
        return False
    words_before_quotes = [words[j - 1] for j in range(index + 1, len(words)) if words[j] == "'"]
    if not words[index - 1].endswith("s"):  # geht ' s
        return not words_before_quotes and index + 1 < len(words) and len(words[index + 1]) == 1
    return len(words_before_quotes) % 2 == 0 or all(x.endswith("s") for x in words_before_quotes)

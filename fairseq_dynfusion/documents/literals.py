"""Finds the parts of a line that are copied instead of translated: tags and placeholders."""

from __future__ import annotations

import html
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from ..text.markers import CJK_CHARACTER

MASK = "X"  # a placeholder in ``ParsedLine.text``; like a name, it can begin a sentence
MAX_DEPTH = 100  # of paired tags; a tag that is nested more deeply counts as a single one

_ATTRIBUTE = r"""\s+[\w:.-]+(?:\s*=\s*(?:"[^"]*"|'[^']*'|[^\s<>"']+))?"""
_TAG = (
    rf"<(?P<closing>/)?(?P<name>[A-Za-z][\w:-]*|\d{{1,2}})(?:\.[\w.-]+)?(?:{_ATTRIBUTE})*\s*/?>"
    r"|<(?P<voice>v)(?:\.[\w.-]+)? [^<>]+>|<[\d:]+\.\d{3}>"  # WebVTT's voices and timestamps
    r"|<!--.{0,2000}?-->|\{\\[^{}]*\}"  # comments, and the style overrides of subtitles
)
_URL_CHARACTER = r"(?:(?![\u3000-\u303f\u3041-\u309f\uff01-\uff65])[^\s<>\"“”«»()\[\]])"
_PLACEHOLDER = "|".join(
    [
        # A URL includes balanced brackets, but not the punctuation that follows it.
        r"(?:https?://|(?<![A-Za-z])(?:[a-z]{2,10}://|www\.|mailto:))"
        rf"(?:{_URL_CHARACTER}|\({_URL_CHARACTER}*\)"
        rf"|\[{_URL_CHARACTER}*\])+(?<![.,;:!?'’])",
        r"(?a:(?<![\w.+-])[\w.+-]+@[\w-]+(?:\.[\w-]+)+)",  # e-mail addresses
        r"(?a:(?<![\w.-])(?:[a-z\d-]+\.)+(?:com|org|net|edu|gov|io|(?:co|ac|go|or)\.[a-z]{2})\b"
        r"(?:/[\w./?=&%#~+-]*[\w/])?)",  # host names
        r"(?a:(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?(?!\.?\d))",  # IPv4 addresses
        r"\{\{[^{}]{1,100}\}\}|[$%#]?\{[\w.\[\]]*(?:![rsa])?(?:[:,][^{}]{0,40})?\}",  # {0}, ${name}
        r"(?a:%[A-Z][A-Z_]+%)",
        # printf's, but not "50%increase"
        r"(?a:(?:%\d+\$|%\(\w+\)|(?<!\d)%)[-+#0]?\d*(?:\.\d+)?(?:ll?|z)?[sdiufxXeg@](?![a-z]{3}))",
        r"(?a:(?<![\w%])%\d\b)",  # Qt's
    ]
)
_LITERAL = re.compile(f"(?P<tag>{_TAG})|{_PLACEHOLDER}")
_LITERAL_HINT = re.compile(r"[<{%@/:]|\w\.\w")  # every literal contains a match
_ENTITY = re.compile(r"&(?:amp|lt|gt|quot|nbsp|#\d{2,6}|#x[\da-fA-F]{2,5});")
_BLOCK_NAMES = re.compile("p|div|li|[uod]l|d[td]|t[dhr]|table|h[1-6]|title|blockquote|option")
_VOID_NAMES = {"br", "hr", "img", "input", "wbr"}


@dataclass
class Element:
    """A pair of tags around ``ParsedLine.text[start:end]``, or a single tag without ``closing``."""

    opening: str
    start: int
    end: int
    closing: str = ""
    children: list[Element] = field(default_factory=list)


class ParsedLine(NamedTuple):
    text: str  # without tags, with MASK for each placeholder, and with entities decoded
    placeholders: dict[int, str]  # by their offset in ``text``
    elements: list[Element]  # the outermost ones
    block_offsets: list[int]  # of tags such as <li>, which no sentence continues across
    has_entities: bool = False


def parse_literals(line: str, decode_entities: bool = True) -> ParsedLine:
    """Separate the tags and placeholders of ``line`` from its text."""
    has_entities = decode_entities and _ENTITY.search(line) is not None
    decode = html.unescape if has_entities else str
    root = Element("", 0, 0)
    stack: list[tuple[str, Element]] = [("", root)]
    text, position, placeholders, block_offsets = "", 0, {}, []
    follows_closing_tag = False
    for match in _LITERAL.finditer(line) if _LITERAL_HINT.search(line) else ():
        follows_closing_tag &= match.start() == position
        text += decode(line[position : match.start()])
        position = match.end()
        if not match["tag"]:
            placeholders[len(text)] = match[0]
            text += MASK
            follows_closing_tag = False
            continue
        name = (match["name"] or match["voice"] or "").lower()
        is_single = not name or name in _VOID_NAMES or match[0].endswith("/>")
        if is_block := _BLOCK_NAMES.fullmatch(name):
            block_offsets.append(len(text))
        separates_words = is_block or name == "br" or (follows_closing_tag and not match["closing"])
        if separates_words and text[-1:].strip() and not CJK_CHARACTER.match(text[-1]):
            text += " "
        follows_closing_tag = bool(match["closing"])
        if match["closing"] and not is_single and any(name == other for other, _ in stack):
            while stack[-1][0] != name:
                _flatten_unclosed(stack)
            element = stack.pop()[1]
            element.end, element.closing = len(text), match[0]
        else:
            stack[-1][1].children.append(element := Element(match[0], len(text), len(text)))
            if not (is_single or match["closing"] or len(stack) > MAX_DEPTH):
                stack.append((name, element))
    while len(stack) > 1:
        _flatten_unclosed(stack)
    text += decode(line[position:])
    return ParsedLine(text, placeholders, root.children, block_offsets, has_entities)


def find_tags(text: str) -> list[re.Match[str]]:
    return [match for match in _LITERAL.finditer(text) if match["tag"]]


def _flatten_unclosed(stack: list[tuple[str, Element]]) -> None:
    """Pop an element that has no closing tag, and make its children its siblings."""
    element = stack.pop()[1]
    stack[-1][1].children += element.children
    element.children = []

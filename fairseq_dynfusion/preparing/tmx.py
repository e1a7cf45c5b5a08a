"""A streaming TMX parser that expands no entity and fetches no DTD."""

import itertools
import re
from collections.abc import Iterable, Iterator
from xml.parsers import expat

from ..errors import InputError
from ..text.language import UNSPACED_LETTER
from .columns import TranslationUnit

_INLINE_CODES = ("bpt", "ept", "it", "ph", "ut")  # they hold the original document's markup
_BREAK_TYPE = re.compile(r"(x-)?(lb|pb|cb|br|tab|nbsp|newline|.*break)", re.IGNORECASE)
_BREAK_MARKUP = re.compile(
    r"</?(\w+:)?(br|cr|lb|tab|p|li|td|div)\b|\\(line|par|tab|n|r|t)\b|&nbsp;|^\s+$", re.IGNORECASE
)
# XML cannot contain these characters, so they can mark positions within a segment.
_BREAK, _PLACEHOLDER = "\x01", "\x02"
_BETWEEN_UNSPACED = re.compile(
    f"(?:(?<={UNSPACED_LETTER})|(?<=[、。]))[{_BREAK}{_PLACEHOLDER}]+(?={UNSPACED_LETTER})"
)
_WORD_SEPARATOR = re.compile(rf"{_BREAK}|(?<=[\w.,;:!?]){_PLACEHOLDER}+(?=\w)")


def parse_tmx(chunks: Iterable[bytes | str], name: object) -> Iterator[TranslationUnit]:
    """Yield the units of a TMX document. ``name`` identifies it in error messages."""
    parser = _TmxParser()
    for chunk in itertools.chain(chunks, [b""]):
        try:
            yield from parser.feed(chunk)
        except (expat.ExpatError, ValueError, LookupError) as error:
            raise InputError(
                f"cannot read {name} as TMX ({error}); export it again, complete and in UTF-8 or "
                "UTF-16."
            ) from None


class _TmxParser:
    def __init__(self) -> None:
        self._completed_units: list[TranslationUnit] = []
        self._unit = TranslationUnit(0, [], [])
        self._lang = ""
        self._text_parts: list[str] = []
        self._markup_parts: list[str] = []
        self._code_type = ""
        self._is_text_stack = [False]  # one entry per open element
        self._expat = expat.ParserCreate()
        self._expat.buffer_text = True
        self._expat.StartElementHandler = self._start_element
        self._expat.EndElementHandler = self._end_element
        self._expat.CharacterDataHandler = self._add_characters
        self._expat.EntityDeclHandler = self._expat.SkippedEntityHandler = self._reject_entity

    def feed(self, chunk: bytes | str) -> list[TranslationUnit]:
        """Return the units that ``chunk`` completes. An empty chunk ends the document."""
        self._expat.Parse(chunk, not chunk)
        units, self._completed_units = self._completed_units, []
        return units

    def _start_element(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "tu":
            self._unit = TranslationUnit(self._expat.CurrentLineNumber, [], [])
            self._markup_parts = []
        elif tag == "tuv":
            self._lang = attributes.get("xml:lang") or attributes.get("lang", "")
        elif tag in _INLINE_CODES and self._is_text_stack[-1]:
            self._code_type, self._markup_parts = attributes.get("type", ""), []
        is_text = tag == "seg" or (self._is_text_stack[-1] and tag not in _INLINE_CODES)
        self._is_text_stack.append(is_text)

    def _add_characters(self, text: str) -> None:
        if self._is_text_stack[-1]:
            self._text_parts.append(text)
        else:
            self._markup_parts.append(text)

    def _end_element(self, tag: str) -> None:
        self._is_text_stack.pop()
        if tag in _INLINE_CODES and self._is_text_stack[-1]:
            markup = "".join(self._markup_parts)
            if _BREAK_TYPE.fullmatch(self._code_type) or _BREAK_MARKUP.search(markup):
                self._text_parts.append(_BREAK)
            elif tag == "ph" and not markup:
                self._text_parts.append(_PLACEHOLDER)
        elif tag == "seg":
            text = _BETWEEN_UNSPACED.sub("", "".join(self._text_parts))
            self._unit.labels.append(self._lang)
            self._unit.texts.append(_WORD_SEPARATOR.sub(" ", text).replace(_PLACEHOLDER, ""))
            self._text_parts = []
        elif tag == "tu":
            self._completed_units.append(self._unit)

    def _reject_entity(self, name: str, *_: object) -> None:
        line_number = self._expat.CurrentLineNumber
        raise ValueError(f"line {line_number} has the entity {name!r}; replace it with its text")

"""Turns a line of a document into the sentences that a model reads, and the literals to restore."""

from __future__ import annotations

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..decoding.batching import TokenIds
from ..documents.literals import Element, ParsedLine, parse_literals
from ..documents.projection import LETTER, WORD, Literal
from ..documents.sentences import Span, find_sentences

if TYPE_CHECKING:
    from .text_translator import TextTranslator

# Models copy two-digit numbers most reliably. These are neither days of a month nor round.
SUBSTITUTES = [str(number) for number in range(32, 100) if number % 10]
UNKNOWN_SUBSTITUTE = "\ufffc"  # for a vocabulary without digits, which reads it as <unk>

_CHARACTER = re.compile(".[\u0300-\u036f\u3099\u309a\u200d\ufe0f]*", re.DOTALL)  # with its marks
_ASCII_PUNCTUATION = str.maketrans("‘’‚“”„«»‐‑–—−", '\'\'\'"""""-----')


class Sentence(NamedTuple):
    text: str  # without tags, and with a substitute for each placeholder
    source: TokenIds  # empty if the sentence consists of literals, and is copied
    encoded_text: str  # ``text``, with equivalents for the characters that the vocabulary lacks
    positions: Sequence[int]  # of each character of ``encoded_text``, in the line without tags
    literals: Sequence[Literal] = ()


class EncodedLine(NamedTuple):
    sentences: Sequence[Sentence] = ()
    elements: Sequence[Element] = ()
    has_entities: bool = False

    @property
    def has_literals(self) -> bool:
        return bool(self.elements) or any(sentence.literals for sentence in self.sentences)


class LineEncoder:
    """Encodes lines for ``translator``. A plain sentence gets ``translator.encode(line)``."""

    def __init__(self, translator: TextTranslator, split_sentences: bool, keep_literals: bool):
        self._translator = translator
        self._split_sentences, self._keep_literals = split_sentences, keep_literals
        settings = translator.data.settings
        self._lang = settings.get_language_code(settings.source_lang)
        self._pretokenized = settings.pretokenized
        self._unk = translator.ensemble.source_dictionary.unk()
        self._is_known = functools.lru_cache(1 << 16)(self._is_in_vocabulary)

    def encode_line(self, line: str) -> EncodedLine:
        """Raise ``InputError`` if a sentence of ``line`` is too long."""
        match = self._translator.memory.get(line)  # the memory stores whole lines, with their tags
        if match and self._translator.get_pipeline().follows_glossary(line, match):
            return EncodedLine([Sentence(line, self._translator.encode(line), line, ())])
        parsed = ParsedLine(line, {}, [], [])
        if self._keep_literals:  # in tokenized text, entities are the tokenizer's escapes
            parsed = parse_literals(line, decode_entities=not self._pretokenized)
        spans = list(self._find_spans(parsed))
        if len(spans) == 1 and not parsed.elements:
            spans = [(0, len(parsed.text))]  # a subword model may read the surrounding white space
        sentences = [self._encode_sentence(parsed, *span) for span in spans]
        return EncodedLine(sentences, parsed.elements, parsed.has_entities)

    def _find_spans(self, parsed: ParsedLine) -> Iterator[Span]:
        if not self._split_sentences:
            yield 0, len(parsed.text)
            return
        for offset, limit in itertools.pairwise([0, *parsed.block_offsets, len(parsed.text)]):
            for start, end in find_sentences(
                parsed.text[offset:limit], self._lang, self._pretokenized
            ):
                yield offset + start, offset + end

    def _encode_sentence(self, parsed: ParsedLine, start: int, end: int) -> Sentence:
        text, positions = parsed.text[start:end], range(start, end)
        placeholders = {i: x for i, x in parsed.placeholders.items() if start <= i < end}
        sentence = Sentence(text, [], text, positions)
        if placeholders:
            if not any(c.isalnum() for i, c in zip(positions, text) if i not in placeholders):
                literals = [Literal(x, (i, i + 1)) for i, x in placeholders.items()]
                return sentence._replace(literals=literals)
            sentence = self._substitute_placeholders(sentence, placeholders)
        sentence = sentence._replace(source=self._translator.encode(sentence.text))
        if (
            self._unk in sentence.source
            and self._keep_literals
            and not self._translator.replace_unk
        ):
            return self._handle_unknown_characters(sentence)
        return sentence

    def _substitute_placeholders(
        self, sentence: Sentence, placeholders: dict[int, str]
    ) -> Sentence:
        original = sentence.text
        digits = unicodedata.normalize("NFKC", original)
        substitutes = (number for number in self._substitutes if number not in digits)
        text, positions, literals = "", [], []
        for index, (position, part) in enumerate(zip(sentence.positions, original)):
            if position in placeholders:
                substitute = next(substitutes, None)
                literals.append(
                    Literal(placeholders[position], (position, position + 1), substitute)
                )
                # A space keeps the substitute from merging with a word or another number.
                left = " " * bool(re.search(rf"(?:{LETTER}|\d[.,:'])$", text[-2:]))
                right = " " * bool(re.match(rf"{LETTER}|[.,:']\d", original[index + 1 : index + 3]))
                part = left + (substitute or UNKNOWN_SUBSTITUTE) + right
            text += part
            positions += [position] * len(part)
        return Sentence(text, [], text, positions, literals)

    def _handle_unknown_characters(self, sentence: Sentence) -> Sentence:
        """Replace typographic variants, and make a literal of each word that stays unknown."""
        text, positions = "", []
        unknown_offsets: set[int] = set()
        reserved = {literal.span[0] for literal in sentence.literals}
        for match in _CHARACTER.finditer(sentence.text):
            part, position = match[0], sentence.positions[match.start()]
            if position not in reserved and not self._is_known(part):
                equivalent = unicodedata.normalize("NFKC", part).translate(_ASCII_PUNCTUATION)
                if all(map(self._is_known, equivalent)):
                    part = equivalent
                else:
                    unknown_offsets.update(range(len(text), len(text) + len(part)))
            text += part
            positions += [position] * len(part)
        spans: list[Span] = []
        for match in WORD.finditer(text):
            start, end = match.span()
            if not unknown_offsets.isdisjoint(range(start, end)):
                if spans and not text[spans[-1][1] : start].strip():
                    start = spans.pop()[0]
                spans.append((start, end))
        words = [
            Literal(text[start:end], (positions[start], positions[end - 1] + 1), is_unknown=True)
            for start, end in spans
        ]
        source = sentence.source if text == sentence.text else self._translator.encode(text)
        return Sentence(sentence.text, source, text, positions, [*sentence.literals, *words])

    def _is_in_vocabulary(self, character: str) -> bool:
        """Whether the model can read ``character``, as part of a token or by normalizing it."""
        composed = unicodedata.normalize("NFC", character)
        return self._characters.issuperset(composed) or (
            self._unk not in self._translator.encode(character)
        )

    @functools.cached_property
    def _characters(self) -> set[str]:
        dictionary = self._translator.ensemble.source_dictionary
        characters = "".join(dictionary.symbols[dictionary.nspecial :])
        return {*characters, *characters.upper()}

    @functools.cached_property
    def _substitutes(self) -> list[str]:
        """The ``SUBSTITUTES`` that both vocabularies can write, those with fewer tokens first."""
        translator, lengths = self._translator, {}
        for number in SUBSTITUTES:
            source, target = translator.encode(number), translator.target.encode_constraint(number)
            if self._unk not in source and all(
                token in translator.ensemble.target_dictionary for token in target
            ):
                lengths[number] = len(source) + len(target)
        return sorted(lengths, key=lengths.__getitem__)

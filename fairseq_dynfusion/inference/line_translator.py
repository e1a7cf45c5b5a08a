"""Translates lines sentence by sentence, and restores their literals."""

from __future__ import annotations

import dataclasses
import functools
import heapq
import html
import itertools
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..decoding.batching import TokenIds
from ..decoding.pipeline import DecodingPipeline, Hypothesis
from ..documents.projection import (
    Literal,
    Word,
    insert_tags,
    locate_tokens,
    merge_words,
    restore_literal,
    split_words,
)
from ..documents.sentences import get_separator, join_sentences
from ..glossary.matching import Glossary
from .line_encoder import EncodedLine, Sentence

if TYPE_CHECKING:
    from .text_translator import TextTranslator, Translation


class LineTranslation(NamedTuple):
    translation: Translation  # its score is the mean of its sentences' scores
    pairs: list[tuple[TokenIds, TokenIds]]  # the source and target of each decoded sentence


class LineTranslator:
    """The layer above ``TextTranslator.translate_encoded``, which translates single sentences."""

    def __init__(self, translator: TextTranslator) -> None:
        self._translator = translator
        self._pretokenized = translator.data.settings.pretokenized
        self._decode_source_token, self._decode_target_token = (
            functools.cache(lambda token, decode=side.decode: decode([token]))
            for side in (translator.source, translator.target)
        )

    def translate_lines(
        self, pipeline: DecodingPipeline, lines: Sequence[EncodedLine], n: int
    ) -> list[list[LineTranslation]]:
        """Return up to ``n`` translations of each line, best first."""
        groups = [line.sentences or [Sentence("", [], "", [])] for line in lines]
        if pipeline.terms:
            groups = [[_exclude_terms(x, pipeline.terms.glossary) for x in row] for row in groups]
        sentences = list(itertools.chain.from_iterable(groups))
        nbest = iter(
            self._translator.translate_encoded(
                pipeline,
                [sentence.text if sentence.source else "" for sentence in sentences],
                [sentence.source for sentence in sentences],
                n,
                align=any(line.has_literals for line in lines),
            )
        )
        return [
            [
                self._join_translations(pipeline, line, group, translations)
                for translations in _combine_nbest(list(itertools.islice(nbest, len(group))), n)
            ]
            for line, group in zip(lines, groups)
        ]

    def _join_translations(
        self,
        pipeline: DecodingPipeline,
        line: EncodedLine,
        sentences: Sequence[Sentence],
        translations: Sequence[Translation],
    ) -> LineTranslation:
        if line.has_literals:
            words: list[Word] = []
            for sentence, translation in zip(sentences, translations):
                if new_words := self._restore_words(pipeline, sentence, translation):
                    space = get_separator(words[-1].text if words else "", self._pretokenized)
                    words += [new_words[0]._replace(space=space), *new_words[1:]]
            if line.has_entities:
                words = [
                    x if _is_placeholder(x) else x._replace(text=_escape(x.text)) for x in words
                ]
            text = insert_tags(words, line.elements, " " * self._pretokenized)
        else:
            text = join_sentences((x.text for x in translations), self._pretokenized)
            text = _escape(text) if line.has_entities else text
        decoded = [(s, x) for s, x in zip(sentences, translations) if x.hypothesis.ids]
        parts = [translation for _, translation in decoded] or translations[:1]
        score = sum(part.score for part in parts) / len(parts)
        hypothesis = self._join_hypotheses([part.hypothesis for part in parts])
        return LineTranslation(
            dataclasses.replace(parts[0], text=text, score=score, hypothesis=hypothesis),
            [(sentence.source, translation.hypothesis.ids) for sentence, translation in decoded],
        )

    def _join_hypotheses(self, hypotheses: Sequence[Hypothesis]) -> Hypothesis:
        """Concatenate ``hypotheses`` with ``</s>`` between them, so that their lengths add up."""
        if len(hypotheses) == 1:
            return hypotheses[0]
        eos = self._translator.ensemble.target_dictionary.eos()
        ids = tuple(token_id for x in hypotheses for token_id in (*x.ids, eos))[:-1]
        tag_count = sum(x.tag_count for x in hypotheses)
        return Hypothesis(ids, sum(x.total for x in hypotheses), tag_count=tag_count)

    def _restore_words(
        self, pipeline: DecodingPipeline, sentence: Sentence, translation: Translation
    ) -> list[Word]:
        """Return the aligned words of ``translation``, with the literals of ``sentence``."""
        if not sentence.source:
            return _copy_words(sentence)
        substitutes = [literal.substitute for literal in sentence.literals if literal.substitute]
        words = split_words(translation.text, *self._align(sentence, translation), substitutes)
        last_character = sentence.encoded_text.rstrip()[-1]
        if words and not last_character.isalnum() and not words[-1].text[-1].isalnum():
            # Attention is diffuse at the final punctuation mark.
            words[-1] = words[-1]._replace(position=sentence.positions[-1])
        literals = sentence.literals
        if pipeline.terms:
            words, literals = _protect_terms(pipeline.terms.glossary, sentence, translation, words)
        for literal in literals:
            if not literal.is_unknown or (
                translation.hypothesis.ids and literal.text not in translation.text
            ):
                restore_literal(words, literal, self._pretokenized)
        return words

    def _align(self, sentence: Sentence, translation: Translation) -> tuple[list[int], list[int]]:
        """Return each token's offset in ``translation.text``, and its aligned source position."""
        translator, hypothesis = self._translator, translation.hypothesis
        length, positions = len(translation.text), sentence.positions
        if not hypothesis.alignment:  # without attention, assume the source's order
            return list(range(length)), [
                positions[i * len(positions) // length] for i in range(length)
            ]
        source_tokens = translator.source.encode(sentence.encoded_text)
        source_offsets = locate_tokens(
            sentence.encoded_text, map(self._decode_source_token, source_tokens)
        )
        forms = (
            "".join(map(self._decode_target_token, translator.ensemble.get_target_tokens([i])))
            for i in hypothesis.ids
        )
        return locate_tokens(translation.text, forms), [
            positions[min(source_offsets[index], len(positions) - 1)]
            for index in hypothesis.alignment
        ]


def _protect_terms(
    glossary: Glossary, sentence: Sentence, translation: Translation, words: Sequence[Word]
) -> tuple[list[Word], list[Literal]]:
    """Return ``words`` with each term as one word, and the literals that no term translates."""
    terms = glossary.find_terms(sentence.encoded_text)
    spans = [(x.start, x.end) for x in glossary.locate_translations(terms, translation.text)]
    covered = {i for term in terms for i in sentence.positions[term.start : term.end]}
    literals = [
        x for x in sentence.literals if not x.is_unknown or covered.isdisjoint(range(*x.span))
    ]
    return merge_words(words, spans), literals


def _combine_nbest(nbest: Sequence[Sequence[Translation]], n: int) -> list[list[Translation]]:
    """Return the ``n`` choices of one translation for each sentence with the highest score sums."""
    best: list[tuple[float, list[Translation]]] = [(0.0, [])]
    for translations in nbest:
        extended = ((total + x.score, [*chosen, x]) for total, chosen in best for x in translations)
        best = heapq.nlargest(n, extended, key=lambda item: item[0])
    return [chosen for _, chosen in best]


def _exclude_terms(sentence: Sentence, glossary: Glossary) -> Sentence:
    """Drop the unknown words of ``sentence`` that ``glossary`` translates from its literals."""
    matches = glossary.find_terms(sentence.text) if sentence.literals else []
    terms = "\n".join(sentence.text[match.start : match.end] for match in matches)
    literals = [x for x in sentence.literals if not (x.is_unknown and x.text in terms)]
    return sentence._replace(literals=literals)


def _copy_words(sentence: Sentence) -> list[Word]:
    """Return each character of a sentence that needs no translation, or its placeholder."""
    literals, words = {literal.span[0]: literal for literal in sentence.literals}, []
    for match in re.finditer(r"(\s*)(\S)", sentence.text):
        literal = literals.get(position := sentence.positions[match.start(2)])
        words.append(Word(match[1], literal.text if literal else match[2], position, literal))
    return words


def _is_placeholder(word: Word) -> bool:
    return word.literal is not None and not word.literal.is_unknown


def _escape(text: str) -> str:
    return html.escape(text, quote=False)

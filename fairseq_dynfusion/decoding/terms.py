"""Turns the glossary terms of a source sentence into constraints of the beam search."""

import functools
from collections import defaultdict
from collections.abc import Sequence

import torch
from fairseq.data import Dictionary

from ..glossary.inflection import list_inflected_forms
from ..glossary.matching import Glossary, TermMatch
from ..search.constraints import Constraint, VerbatimToken, WordBoundaries
from ..text.data_directory import DataDirectory
from ..text.language import UNSPACED_LANGUAGES
from ..text.markers import JOINER
from ..text.tokenization_levels import BPE, BYTE_LEVEL, SENTENCEPIECE, detect_subword_type

MAX_CACHED_TERMS = 10_000
_WORD_START_MARKERS = {SENTENCEPIECE: "▁", BYTE_LEVEL: "Ġ"}

type Variants = list[tuple[int, ...]]


class TermEncoder:
    """Encodes the translations of ``glossary`` in the target ``vocabulary``, as they are needed."""

    def __init__(self, glossary: Glossary, data: DataDirectory, vocabulary: Dictionary) -> None:
        self.glossary, self._vocabulary = glossary, vocabulary
        self._source, self._target = map(data.get_pipeline, data.languages)
        self._subword_type = detect_subword_type(vocabulary.symbols)
        self._has_spaces = glossary.target_language not in UNSPACED_LANGUAGES
        self._get_variants = functools.lru_cache(MAX_CACHED_TERMS)(self._encode_variants)
        self.boundaries = self._find_word_boundaries()

    def build_constraints(self, text: str, source_length: int) -> list[Constraint]:
        """Return the constraints of the raw sentence ``text``, of ``source_length`` tokens."""
        matches: dict[tuple[str, ...], list[TermMatch]] = defaultdict(list)
        for match in self.glossary.find_terms(text):
            matches[match.translations].append(match)
        constraints = []
        for translations, group in matches.items():
            variants, initial_variants = self._get_variants(translations)
            positions = [i for x in group for i in self._locate_tokens(text, x, source_length)]
            constraints.append(Constraint(variants, positions, len(group), initial_variants))
        return constraints

    def build_constraint(self, text: str, match: TermMatch, source_length: int) -> Constraint:
        """Return the constraint that translates ``match`` in ``text`` without inflection."""
        variants = list(map(self._encode_form, match.translations))
        return Constraint(variants, self._locate_tokens(text, match, source_length))

    def _locate_tokens(self, text: str, match: TermMatch, source_length: int) -> range:
        """A prefix of ``text`` has about as many tokens alone as it has within ``text``."""
        start, end = (
            min(len(self._source.encode(text[:offset].rstrip())), source_length)
            for offset in (match.start, match.end)
        )
        return range(max(min(start, end - 1), 0), end)

    def _encode_variants(self, translations: Sequence[str]) -> tuple[Variants, Variants]:
        """Return the forms for any position, and those for the start of a sentence.

        Inflected and capitalized forms are used only if the model can score all their tokens.
        """
        language = self.glossary.target_language
        inflected = [form for text in translations for form in list_inflected_forms(text, language)]
        forms = [*translations, *inflected]
        capitalized = [form[0].upper() + form[1:] for form in forms if form.split()[0].islower()]
        variants = [self._encode_form(text) for text in translations]
        variants += filter(_is_in_vocabulary, map(self._encode_form, inflected))
        initial = (self._encode_form(form, is_initial=True) for form in (*forms, *capitalized))
        return variants, [x for x in initial if _is_in_vocabulary(x) and x not in variants]

    def _encode_form(self, text: str, is_initial: bool = False) -> tuple[int, ...]:
        encode, vocabulary = self._target.encode_constraint, self._vocabulary
        if self._subword_type == BYTE_LEVEL and self._has_spaces and not is_initial:
            tokens = encode(f"a {text}")[len(encode("a")) :]  # with the space before it
        else:
            tokens = encode(text)
        return tuple(
            vocabulary.index(x) if x in vocabulary else VerbatimToken(vocabulary.unk(), x)
            for x in tokens
        )

    def _find_word_boundaries(self) -> WordBoundaries:
        """Korean is exempt at the end of a term, where its particles attach."""
        marker = _WORD_START_MARKERS.get(self._subword_type)
        ends_words = self._has_spaces and self.glossary.target_language != "ko"

        def joins_previous(token: str) -> bool:
            if token.removeprefix(marker or "").startswith(JOINER):
                return token.partition(JOINER)[2][:1].isalnum()
            is_word_piece = token[0].isalnum() or token == self._vocabulary.unk_word
            return marker is not None and token[0] != marker and is_word_piece

        tokens = self._vocabulary.symbols
        return WordBoundaries(
            torch.tensor([self._subword_type == BPE and token.endswith("@@") for token in tokens]),
            torch.tensor([ends_words and joins_previous(token) for token in tokens]),
        )


def _is_in_vocabulary(token_ids: Sequence[int]) -> bool:
    return not any(isinstance(token_id, VerbatimToken) for token_id in token_ids)

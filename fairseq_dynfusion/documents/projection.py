"""Projects a source line's literals onto its translation, through a word alignment."""

from __future__ import annotations

import bisect
import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from ..text.escaping import UNKNOWN_TOKEN
from ..text.language import UNSPACED_LETTER
from ..text.markers import CJK_CHARACTER
from .literals import Element
from .sentences import Span

MAX_TOKEN_GAP = 12  # characters of a text between two of its tokens, such as an escape

LETTER = rf"(?:(?!{UNSPACED_LETTER})[\w\u0300-\u036f\u0900-\u0963\u0980-\u0dff])"
WORD = re.compile(
    rf"{UNKNOWN_TOKEN}|{LETTER}+(?:(?:['’-]|(?<=\d)[.,:](?=\d)){LETTER}+)*|\S[\u0e31-\u0e3a]*"
)
_HIRAGANA = "[\u3041-\u309f]"
_FULL_WIDTH_DIGITS = str.maketrans("０１２３４５６７８９", "0123456789")


class Word(NamedTuple):
    """A word or punctuation mark of a translation; in an unspaced script, a character."""

    space: str  # the white space before it
    text: str
    position: int  # the offset of the source character that it is aligned with
    literal: Literal | None = None  # if the word is one


class Literal(NamedTuple):
    text: str
    span: Span  # in the source
    substitute: str | None = None  # the number that the model read instead
    is_unknown: bool = False  # a word outside the vocabulary, and not a placeholder


def locate_tokens(text: str, surface_forms: Iterable[str]) -> list[int]:
    """Return each token's offset in ``text``; for an absent one, the previous one's end."""
    offsets, position = [], 0
    text = "".join(character.lower()[0] for character in text)
    for form in surface_forms:
        start = text.find(form.lower(), position, position + MAX_TOKEN_GAP + len(form))
        offsets.append(position if start < 0 else start)
        position = position if start < 0 else start + len(form)
    return offsets


def split_words(
    text: str, token_offsets: Sequence[int], positions: Sequence[int], substitutes: Collection[str]
) -> list[Word]:
    """Split a translation, whose tokens start at ``token_offsets`` and align with ``positions``.

    Each of ``substitutes`` is a word of its own, even in "47th".
    """
    searched = text.translate(_FULL_WIDTH_DIGITS)
    matches = [m for m in re.finditer(r"\d+", searched) if m[0] in substitutes]
    edges = [0, *(offset for match in matches for offset in match.span()), len(text)]
    words, previous_end = [], 0
    for start, end in itertools.pairwise(edges):
        for match in WORD.finditer(text, start, end):
            token_index = max(bisect.bisect_right(token_offsets, match.start()) - 1, 0)
            words.append(Word(text[previous_end : match.start()], match[0], positions[token_index]))
            previous_end = match.end()
    return words


def merge_words(words: Sequence[Word], spans: Sequence[Span]) -> list[Word]:
    """Make one literal word of each of ``spans``, which are offsets in the text of ``words``."""
    merged: list[Word] = []
    end, previous_span = 0, None
    for word in words:
        end += len(word.space) + len(word.text)
        span = next((x for x in spans if x[0] < end and end - len(word.text) < x[1]), None)
        if span and span == previous_span:
            word = merged[-1]._replace(text=merged.pop().text + word.space + word.text)
        if span:
            literal = Literal(word.text, (word.position, word.position + 1), is_unknown=True)
            word = word._replace(literal=literal)
        merged.append(word)
        previous_span = span
    return merged


def restore_literal(words: list[Word], literal: Literal, pretokenized: bool = False) -> None:
    """Put ``literal`` in ``words`` once: for its substitute, or else where it is aligned."""
    start, end = literal.span
    editable = [(i, word) for i, word in enumerate(words) if not word.literal]
    aligned = [i for i, word in editable if start <= word.position < end]
    if literal.substitute:
        indices = [
            i
            for i, word in editable
            if unicodedata.normalize("NFKC", word.text) == literal.substitute
        ]
    else:  # the model wrote <unk>, or the part of the word that it could read
        prefixes = UNKNOWN_TOKEN, literal.text[:2]
        indices = [i for i in aligned if words[i].text.startswith(prefixes)][:1]
    if literal.substitute and not indices:
        indices = [i for i in aligned if words[i].text == UNKNOWN_TOKEN][:1]
    if indices:
        kept = next((i for i in indices if i in aligned), indices[0])
        words[kept] = Word(words[kept].space, literal.text, start, literal)
        for i in reversed(indices):
            if i != kept:
                _delete_word(words, i)
        return
    index = _find_phrase_start(
        words, aligned[0] if aligned else _find_gap(words, start, 0, len(words))
    )
    left, right = words[index - 1].text if index else "", words[index : index + 1]
    needs_space = left and (pretokenized or not _is_unspaced(left[-1]) and left not in "([{“„")
    if right and not right[0].space:
        is_word = right[0].literal or re.match(rf"{LETTER}|[(\[<]", right[0].text)
        words[index] = right[0]._replace(space=" " if is_word or pretokenized else "")
    words.insert(index, Word(" " if needs_space else "", literal.text, start, literal))


def insert_tags(words: Sequence[Word], elements: Sequence[Element], padding: str = "") -> str:
    """Join ``words``, with each of ``elements`` around the words aligned with its content.

    Elements keep their nesting. ``padding`` surrounds each tag.
    """
    tags: dict[int, list[tuple[str, bool]]] = defaultdict(list)
    _project_elements(words, elements, 0, len(words), tags)
    parts = []
    for index, word in enumerate([*words, Word("", "", 0)]):
        space = word.space
        for tag, is_opening in tags[index]:
            if is_opening:  # the space stays outside the element
                parts.append(space)
                space = ""
            parts.append(padding + tag + padding)
        parts.append(space + word.text)
    text = "".join(parts)
    return re.sub(" +", " ", text).strip() if padding else text


def _project_elements(
    words: Sequence[Word],
    elements: Sequence[Element],
    start: int,
    end: int,
    tags: dict[int, list[tuple[str, bool]]],
) -> None:
    """Give sibling ``elements`` disjoint ranges of ``words[start:end]``, and fill ``tags``."""
    ranges: dict[int, Span] = {}
    taken: set[int] = set()
    # Empty elements come last, since they need only a gap.
    for i, element in sorted(enumerate(elements), key=lambda item: item[1].start == item[1].end):
        if element.start < element.end and (span := _find_range(words, element, start, end, taken)):
            ranges[i] = span
            taken.update(range(*span))
    inner_gaps = {gap for first, last in ranges.values() for gap in range(first + 1, last)}
    for i, element in enumerate(elements):
        if i not in ranges:
            ranges[i] = (_find_gap(words, element.start, start, end, inner_gaps),) * 2
    for i in sorted(ranges, key=lambda i: (ranges[i], i)):
        (first, last), element = ranges[i], elements[i]
        tags[first].append((element.opening, not element.opening.startswith("</")))
        _project_elements(words, element.children, first, last, tags)
        if element.closing:
            tags[last].append((element.closing, False))


def _find_range(
    words: Sequence[Word], element: Element, start: int, end: int, taken: Collection[int]
) -> Span | None:
    """Return the range of free words with the most aligned inside ``element``, less those outside.

    If none is aligned inside, return the word that is aligned nearest to it.
    """
    best, best_score, first, score = None, 0.0, start, 0.0
    for index in range(start, end):
        word = words[index]
        if score <= 0:
            first, score = index, 0
        is_inside = element.start <= word.position < element.end
        weight = 3 if word.literal else 1  # its alignment is certain
        score = 0 if index in taken else score + (weight if is_inside else -0.9 * weight)
        if score > best_score:
            best, best_score = (first, index + 1), score
    free = [i for i in range(start, end) if i not in taken and words[i].text[0].isalnum()]
    if best or not free:
        return best
    middle = (element.start + element.end) / 2
    index = min(free, key=lambda i: abs(words[i].position - middle))
    first, last = index, index + 1
    while last in free and words[last].position == words[index].position:
        last += 1
    return first, last


def _find_gap(
    words: Sequence[Word], position: int, start: int, end: int, excluded: Collection[int] = ()
) -> int:
    """Return the index that best separates the words aligned before and after ``position``."""
    steps = (1 if word.position >= position else -1 for word in words[start:end])
    costs = enumerate(itertools.accumulate(steps, initial=0), start)
    return min((cost, index) for index, cost in costs if index not in excluded)[1]


def _find_phrase_start(words: Sequence[Word], index: int) -> int:
    """In Japanese, move ``index`` from a word's inflection or particles to the word's start."""
    if 0 < index < len(words) and re.match(f"{_HIRAGANA}|[。、]", words[index].text):
        for script in (_HIRAGANA, f"(?!{_HIRAGANA}){UNSPACED_LETTER}"):
            while index and re.fullmatch(script, words[index - 1].text):
                index -= 1
    return index


def _delete_word(words: list[Word], index: int) -> None:
    deleted = words.pop(index)
    if index < len(words) and (index == 0 or words[index].text[0].isalnum()):
        space = deleted.space or words[index].space
        words[index] = words[index]._replace(space=space if index else "")


def _is_unspaced(character: str) -> bool:
    return bool(CJK_CHARACTER.match(character) or re.match(UNSPACED_LETTER, character))

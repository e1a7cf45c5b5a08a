"""Checks that text is in the language that its option or file name declares."""

import functools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..errors import InputError
from .language import parse_language_tag

SAMPLE_SIZE = 200  # sentences
MIN_SENTENCE_BYTES = 15  # of letters in UTF-8; shorter lines are names, numbers or labels
MIN_SENTENCE_COUNT = 5
MIN_SWAPPED_SENTENCE_COUNT = 3  # less evidence suffices for the language of the other side
MIN_CONFIDENCE = 0.5
MIN_MISMATCH_FRACTION = 0.6  # of the sentences, confidently in one other language
MAX_MATCH_FRACTION = 0.05  # of the sentences, in the expected language
MIN_MARKER_FRACTION = 0.25

# Text in which these are frequent is accepted without loading the classifier (about 0.7 s).
_MARKERS = {
    "en": r"\b(the|and|with|you|that|this|she|have|it|his)\b",
    "de": r"\b(und|ist|nicht|eine?[mnr]?|mit|ich|auf|für|sie)\b",
    "fr": r"\b(et|est|une|dans|pour|pas|vous|avec|du)\b",
    "es": r"\b(y|los|las|muy|pero)\b",
    "ja": "[\u3041-\u30fa]",
    "zh": "^[^\u3041-\u30fa]*[的了是在这這][^\u3041-\u30fa]*$",
    "ko": "[\uac00-\ud7a3]",
}
# The classifier confuses the members of a group, so they are never reported as a mismatch.
_SIMILAR_LANGUAGES = (
    *("bs hr sr sl", "bg mk", "cs sk", "da no nn", "id ms jv ace", "af nl fy", "de lb", "en pcm"),
    *("es gl an ext", "pt gl", "ca oc", "it vec lij", "fr wa", "ht gcf gcr", "lv ltg", "tr az crh"),
    *("zh yue wuu", "ar ary arz", "he hbo", "el grc", "hi mr ne sa gom", "bn as", "xh zu"),
    *("st nso", "ku sdh", "uz uzs", "tt ba", "tl bcl"),
)
_NON_LINGUISTIC = re.compile(r"@@ |￭|<[^<>]*>|\{[^{}]*\}|&\w+;|[!-~]*[/\\_=][!-~]*")


def check_language(
    lines: Sequence[str], lang: str | None, name: object, other_lang: str | None = None
) -> None:
    """Raise ``InputError`` if ``lines`` are clearly in a language other than ``lang``.

    ``name`` identifies the text in the message, and ``other_lang`` is the language of the opposite
    side. Short or mixed text passes, as does any text for a code such as ``src``.
    """
    expected = parse_language_tag(lang or "")
    if expected is None:
        return
    other_tag = parse_language_tag(other_lang or "")
    other_code = other_tag and other_tag.language
    sentences = _sample_sentences(lines)
    detected = _detect_mismatch(sentences, expected.language, other_code)
    if detected:
        remedy = (
            "swap the source and target files or columns, or the language options"
            if detected == other_code
            else "check the path and the language options"
        )
        raise InputError(
            f"{name} looks like {detected}, but its language should be {lang} (for example "
            f"{sentences[0][:60]!r}); {remedy}."
        )


def detect_language(lines: Sequence[str]) -> str:
    """Return the code of the most probable language of ``lines``."""
    return _load_classifier().classify(" ".join(_sample_sentences(lines) or lines[:SAMPLE_SIZE]))[0]


def _sample_sentences(lines: Sequence[str]) -> list[str]:
    """Return distinct, evenly spaced lines that are long enough to classify, without markup."""
    sentences = []
    for line in dict.fromkeys(lines[:: len(lines) // SAMPLE_SIZE + 1]):
        text = line[:300]
        text = text.replace(" ", "").replace("▁", " ") if "▁" in text else text
        text = " ".join(_NON_LINGUISTIC.sub("", text).split())
        letters = "".join(filter(str.isalpha, text)).encode()
        if len(letters) >= max(MIN_SENTENCE_BYTES, 2 * text.count(" ")):  # not character-level
            sentences.append(text)
    return sentences


def _detect_mismatch(sentences: Sequence[str], expected: str, other: str | None) -> str | None:
    """Return the language of ``sentences`` if it is clearly not ``expected``."""
    count = len(sentences)
    if count < (MIN_SWAPPED_SENTENCE_COUNT if other else MIN_SENTENCE_COUNT):
        return None
    if _has_markers(sentences, expected):
        return None
    classifier = _load_classifier()
    if expected not in classifier.labels:
        return None
    groups = (group.split() for group in _SIMILAR_LANGUAGES)
    accepted = {expected}.union(*(group for group in groups if expected in group))
    if expected == "ja" and not _has_markers(sentences, "zh"):
        accepted |= {"zh", "yue", "wuu"}  # Japanese names and titles often have no kana
    predictions = [classifier.classify(sentence) for sentence in sentences]
    if sum(code in accepted for code, _ in predictions) > MAX_MATCH_FRACTION * count:
        return None
    votes = Counter(
        code
        for code, confidence in predictions
        if code == other or (confidence >= MIN_CONFIDENCE and count >= MIN_SENTENCE_COUNT)
    )
    del votes["zxx"]  # not natural language
    return next((code for code, n in votes.items() if n >= MIN_MISMATCH_FRACTION * count), None)


def _has_markers(sentences: Sequence[str], language: str) -> bool:
    if language not in _MARKERS:
        return False
    match_count = sum(bool(re.search(_MARKERS[language], text.lower())) for text in sentences)
    return match_count >= MIN_MARKER_FRACTION * len(sentences)


@functools.cache
def _load_classifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)

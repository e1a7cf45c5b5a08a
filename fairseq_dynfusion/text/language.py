"""Language codes and names, and the languages that are written without spaces."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

_KANA = "\u3041-\u30fa\u30fc"
_SCRIPTS = {  # character ranges of the languages without spaces between words
    "zh": _KANA + "\u3400-\u9fff",
    "th": "\u0e00-\u0e7f",
    "lo": "\u0e80-\u0eff",
    "bo": "\u0f00-\u0fff",
    "my": "\u1000-\u109f",
    "km": "\u1780-\u17ff",
}
UNSPACED_LETTER = f"[{''.join(_SCRIPTS.values())}]"
UNSPACED_LANGUAGES = ("ja", *_SCRIPTS)

_ALIASES = {
    **dict.fromkeys(("jp", "jap", "japanese"), "ja"),
    **dict.fromkeys(("cn", "zhs", "zht", "yue", "wuu", "lzh", "chinese"), "zh"),
}
_PLACEHOLDER_CODES = ("src", "tgt", "trg")
_EQUIVALENT_CODES = {"nb": "no", "iw": "he", "fil": "tl"}
_LANGUAGE_TAG = re.compile(
    r"(?:__)?(?P<language>[a-z]{2,3})(?:[-_](?P<script>[a-z]{4}))?"
    r"(?:[-_](?P<region>[a-z]{2}|\d{3}))?(?:__)?",
    re.IGNORECASE | re.ASCII,
)
# For other languages a region is only a preference: mBART calls all German de_DE.
_REGIONAL_LANGUAGES = ("en", "es", "fr", "pt", "zh")


class LanguageTag(NamedTuple):
    language: str
    script: str | None = None
    region: str | None = None


def get_language_code(name: str) -> str:
    """Return the shortest ISO 639 code of ``ja_XX``, ``__ja__``, ``zho_Hans`` or ``pt-BR``.

    A ``name`` that denotes no language, such as ``tgt``, is returned in lower case.
    """
    code = re.split("[-_]", name.strip("_"))[0].lower()
    if code in _ALIASES:
        return _ALIASES[code]
    if code in _PLACEHOLDER_CODES or not re.fullmatch("[a-z]{3}", code):
        return code
    import langcodes  # slow to import, and most names have two letters

    return langcodes.standardize_tag(code, macro=True).split("-")[0]


@functools.lru_cache(maxsize=4096)
def parse_language_tag(code: str) -> LanguageTag | None:
    """Parse a BCP 47 tag or a model's language code. Return None if ``code`` is neither."""
    match = _LANGUAGE_TAG.fullmatch(code)
    if not match or (language := get_language_code(code)) in _PLACEHOLDER_CODES:
        return None
    script = match["script"] and match["script"].title()
    region = match["region"] and match["region"].upper().replace("UK", "GB")
    if language == "zh" and not script and region not in (None, "XX"):
        script = "Hant" if region in ("TW", "HK", "MO") else "Hans"
    language = _EQUIVALENT_CODES.get(language, language)
    return LanguageTag(language, script, None if region == "XX" else region)


def parse_language_name(name: str) -> LanguageTag | None:
    """Parse a code or a name in any language: ``Japanese``, ``日本語``, ``Portuguese (Brazil)``."""
    if tag := parse_language_tag(name):
        return tag
    match = re.fullmatch(r"([^\d.,:;!?。、()]{2,30}?) *(?:\(([\w -]{2,30})\))?", name)
    if not match:
        return None
    from language_data.names import name_to_code

    base_name, qualifier = match.groups()
    code = name_to_code("language", base_name)
    # The lookup ignores trailing words, but "Japanese food" names no language.
    if " " in base_name and code == name_to_code("language", base_name.rpartition(" ")[0]):
        return None
    tag = parse_language_tag(code or base_name)
    if not (tag and qualifier):
        return tag
    if (inner_tag := parse_language_tag(qualifier)) and inner_tag.language == tag.language:
        return inner_tag
    subtag = name_to_code("script", qualifier) or name_to_code("territory", qualifier) or qualifier
    return parse_language_tag(f"{tag.language}-{subtag}") or tag


def match_language(tags: Sequence[LanguageTag | None], lang: str) -> list[int]:
    """Return the indices of the ``tags`` that match ``lang`` best; several if they tie.

    ``en`` matches ``en-US`` and vice versa, but ``zh_TW`` does not match ``zh-CN``.
    """
    expected = parse_language_name(lang)
    scores = {}
    for index, tag in enumerate(tags):
        if not (tag and expected and tag.language == expected.language):
            continue
        if tag.script and expected.script and tag.script != expected.script:
            continue
        regions_conflict = tag.region and expected.region and tag.region != expected.region
        if not (regions_conflict and tag.language in _REGIONAL_LANGUAGES):
            scores[index] = tag.region == expected.region, tag.script == expected.script
    return [index for index, score in scores.items() if score == max(scores.values())]


def get_format1_language(lang: str) -> str:
    """Return the language that selects a format-1 directory's tokenizer. It must never change."""
    code = lang.split("_")[0].lower()
    return {"jp": "ja", "jpn": "ja", "eng": "en"}.get(code, code)


def detect_unspaced_language(lines: Sequence[str]) -> str | None:
    """Return the member of ``UNSPACED_LANGUAGES`` in whose script ``lines`` are, if any."""
    text = "".join("".join(lines).split())
    for code, letters in _SCRIPTS.items():
        count = len(re.findall(f"[{letters}]", text))
        if count > len(text) / 4:  # embedded Latin words have more characters each
            return "ja" if len(re.findall(f"[{_KANA}]", text)) > count / 20 else code
    return None

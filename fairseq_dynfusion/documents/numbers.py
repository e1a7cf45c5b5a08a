"""Reads the numbers of a text, so that a translation can be checked against its source."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

MAX_DIGITS = 24  # a longer number is an identifier, which has no words and no separators

_CJK_DIGITS = str.maketrans("〇零一二两三四五六七八九", "001223456789")
_CJK_UNITS = {"十": 10, "百": 100, "千": 1000}
_CJK_MYRIADS = {"万": 10**4, "萬": 10**4, "億": 10**8, "亿": 10**8, "兆": 10**12}
_CJK_MYRIADS |= {"만": 10**4, "억": 10**8}
_MULTIPLIERS = "".join([*_CJK_UNITS, *_CJK_MYRIADS])
_DIGITS = r"\d+(?:[.,'’\u066b\u066c]\d+)*"
_NUMBER = re.compile(
    rf"(?P<compound>(?:{_DIGITS}[{_MULTIPLIERS}]+)+(?:{_DIGITS})?)"
    rf"|(?<![\d.,])(?P<spaced>\d{{1,3}}(?: \d{{3}})+(?:[.,]\d+)?)(?!\d)|{_DIGITS}"
)
_CJK_NUMERAL = re.compile(f"[{''.join(map(chr, _CJK_DIGITS))}{_MULTIPLIERS}]+")
_ERAS = {"明治": 1867, "大正": 1911, "昭和": 1925, "平成": 1988, "令和": 2018}  # year 1, less 1
_ERA_PREFIX = re.compile(f"({'|'.join(_ERAS)}) ?$")
_ERA_START = re.compile(f"({'|'.join(_ERAS)}) ?元")
_HOUR_SUFFIX = re.compile(r":\d\d| ?(?:[時点點시]|[ap]\.?m\b|uhr\b|h\b|o'clock)", re.IGNORECASE)
# Words for a number that CLDR's spell-out rules lack.
_ENGLISH_WORDS = {
    1: ("single", "once", "per", "each", "every", "daily"),
    2: ("both", "double", "twice"),
    3: ("triple",),
    12: ("dozen", "noon", "midnight"),
    100: ("hundred",),
    1000: ("thousand",),
}


class Number(NamedTuple):
    text: str  # as written, with the letters of a code such as T01
    value: Decimal  # what a translation should state: for a year of an era, the Western year
    alternatives: frozenset[Decimal] = frozenset()  # other values that it may correctly state
    is_month: bool = False
    span: tuple[int, int] = (0, 0)  # its character offsets, with those of the same list or date

    @property
    def values(self) -> set[Decimal]:
        return {self.value, *self.alternatives}


class NumberReader:
    """Reads and writes numbers by the CLDR conventions of ``lang``, or else those of English."""

    def __init__(self, lang: str) -> None:
        from babel import Locale, localedata

        self.lang = lang if lang.isalpha() and localedata.exists(lang) else "en"
        self._locale = Locale.parse(self.lang)
        symbols = self._locale.number_symbols["latn"]
        self._decimal_symbol, self._group_symbol = symbols["decimal"], symbols["group"]

    def find_numbers(self, text: str) -> list[Number]:
        """Return the numbers that ``text`` writes with digits of any script."""
        text = _normalize_digits(text)
        matches = _NUMBER.finditer(text)
        return [x._replace(span=m.span()) for m in matches for x in self._read_match(m)]

    def find_missing(self, numbers: list[Number], text: str) -> list[Number]:
        """Return those of ``numbers`` that ``text`` states neither in digits nor in words."""
        values = {value for number in self.find_numbers(text) for value in number.values}
        if not (missing := [number for number in numbers if values.isdisjoint(number.values)]):
            return []
        values = {_ERAS[match[1]] + Decimal(1) for match in _ERA_START.finditer(text)}
        for match in _CJK_NUMERAL.finditer(text):
            value = self._read_compound(match[0].translate(_CJK_DIGITS))
            values |= _apply_context(Number("", value), match).values
        return [
            number
            for number in missing
            if values.isdisjoint(number.values)
            and not any(self._compile_words(value).search(text) for value in number.values)
        ]

    def format_number(self, number: Number) -> str:
        """Write ``number``, which any language's reader found, in this language."""
        if number.is_month and (name := self._month_names[int(number.value)][0]).isalpha():
            return name
        is_verbatim = re.fullmatch(r"[A-Za-z]*\d+", number.text)
        if is_verbatim and Decimal(re.sub(r"\D", "", number.text)) == number.value:
            return number.text
        is_year = is_verbatim is not None
        separators = {
            ord(","): "" if is_year else self._group_symbol,
            ord("."): self._decimal_symbol,
        }
        value = int(number.value) if number.value % 1 == 0 else number.value
        return unicodedata.normalize("NFKC", f"{value:,}".translate(separators))

    def _read_match(self, match: re.Match[str]) -> Iterator[Number]:
        text = match[0]
        if len(text) > MAX_DIGITS:
            yield from (Number(part, Decimal(part)) for part in re.findall(r"\d{1,24}", text))
        elif match["compound"]:
            yield Number(text, self._read_compound(text))
        elif (value := self._read_digits(text)) is not None and (
            not match["spaced"] or self._group_symbol.isspace()
        ):
            prefix = re.search(
                "[A-Za-z]*$", match.string[max(match.start() - 8, 0) : match.start()]
            )
            number = Number((prefix[0] if prefix and text.isdigit() else "") + text, value)
            if multiplier := self._multiplier_pattern.match(match.string, match.end()):
                scale = self._multipliers[multiplier[1].lower()]
                number = Number(f"{text} {multiplier[1]}", value * scale, frozenset([value]))
            yield _apply_context(number, match)
        else:  # a list, a date, or one number with the separators of another language
            parts = re.findall(r"\d+", text)
            readings = {value} if value is not None else set()
            readings |= {Decimal(".".join(parts))} if len(parts) == 2 and value is None else set()
            yield from (Number(part, Decimal(part), frozenset(readings)) for part in parts)

    def _read_digits(self, text: str) -> Decimal | None:
        """Return the value of ``text``, or None if its separators are not those of one number."""
        integer, _, fraction = text.replace("\u066b", self._decimal_symbol).partition(
            self._decimal_symbol
        )
        is_grouped = re.fullmatch(r"\d+|[1-9]\d{0,2}(?:\D\d{2,3})*\D\d{3}", integer)
        if not is_grouped or (fraction and not fraction.isdigit()):
            return None
        return Decimal(re.sub(r"\D", "", integer) + (f".{fraction}" if fraction else ""))

    def _read_compound(self, text: str) -> Decimal:
        """Return the value of digits with CJK multipliers, such as 1万5千."""
        total = section = pending = Decimal(0)
        for part in re.findall(f"{_DIGITS}|.", text[:MAX_DIGITS]):
            if part in _CJK_UNITS:
                section, pending = section + (pending or 1) * _CJK_UNITS[part], Decimal(0)
            elif part in _CJK_MYRIADS:
                total += (section + pending or 1) * _CJK_MYRIADS[part]
                section = pending = Decimal(0)
            else:
                pending = self._read_digits(part) or Decimal(0)
        return total + section + pending

    @functools.lru_cache(maxsize=4096)  # noqa: B019 (get_number_reader keeps each instance)
    def _compile_words(self, value: Decimal) -> re.Pattern[str]:
        """Return a pattern for ``value`` as a cardinal, an ordinal or the name of a month."""
        words: list[str] = []
        if value < 10**12 and value % 1 == 0:
            words += self._spell_number(int(value))
            words += _ENGLISH_WORDS.get(int(value), ()) if self.lang == "en" else ()
        # In most languages, a longer word may take a suffix or begin a compound.
        patterns = [
            re.sub(r"\\[ -]", "[ -]*", re.escape(word))
            + (r"\b" if self.lang == "en" or len(word) < 4 else "")
            for word in words
        ]
        months = [rf"{re.escape(name)}\b" for name in self._month_names.get(value, ())]  # type: ignore[call-overload]
        return re.compile(
            rf"\b(?:(?i:{'|'.join(patterns) or '(?!)'})|{'|'.join(months) or '(?!)'})"
        )

    def _spell_number(self, value: int) -> Iterator[str]:
        from unicode_rbnf import FormatPurpose
        from unicode_rbnf.engine import RbnfError

        for purpose in (FormatPurpose.CARDINAL, FormatPurpose.ORDINAL) if self._speller else ():
            try:
                yield from self._speller.format_number(value, purpose).text_by_ruleset.values()
            except (ValueError, RbnfError):  # the language has no rule for this purpose or value
                continue

    @functools.cached_property
    def _speller(self) -> Any:
        from unicode_rbnf import RbnfEngine

        is_supported = self.lang in RbnfEngine.get_supported_languages()
        return RbnfEngine.for_language(self.lang) if is_supported else None

    @functools.cached_property
    def _month_names(self) -> dict[int, list[str]]:
        """The names of each month, with the full one first, also in lower case."""
        months = self._locale.months
        tables = [months[x][y] for y in ("wide", "abbreviated") for x in ("format", "stand-alone")]
        names = {month: [table[month].rstrip(".") for table in tables] for month in range(1, 13)}
        return {month: [*forms, forms[0].lower()] for month, forms in names.items()}

    @functools.cached_property
    def _multipliers(self) -> dict[str, int]:
        """The value of words such as "million" and "Mio.", in lower case."""
        multipliers = {}
        for style in ("short", "long"):
            for patterns in self._locale.compact_decimal_formats[style].values():
                for magnitude, pattern in patterns.items():
                    if match := re.fullmatch(r"0\s+([^\W\d]{3,})\W*", pattern.pattern):
                        multipliers[match[1].lower()] = int(magnitude)
        return multipliers

    @functools.cached_property
    def _multiplier_pattern(self) -> re.Pattern[str]:
        return re.compile(rf" ({'|'.join(self._multipliers) or '(?!)'})\b", re.IGNORECASE)


get_number_reader = functools.cache(NumberReader)


def _normalize_digits(text: str) -> str:
    """Convert digits and separators to ASCII, but not a full-width comma that ends a clause."""
    if text.isascii():
        return text
    text = re.sub(r"[^\D0-9]", lambda match: str(int(match[0])), text)
    text = re.sub(r"(?<=\d)，(?=\d{3})", ",", re.sub(r"(?<=\d)．(?=\d)", ".", text))
    return re.sub("[\u00a0\u2009\u202f]", " ", text)


def _apply_context(number: Number, match: re.Match[str]) -> Number:
    """Add to ``number`` the conversions of a year of an era, a month, or a time of day."""
    value, start = number.value, match.start()
    before, after = match.string[max(start - 3, 0) : start], match.string[match.end() :][:9]
    if era := _ERA_PREFIX.search(before):
        return number._replace(value=value + _ERAS[era[1]], alternatives=frozenset([value]))
    if value in range(1, 13) and after.lstrip().startswith(("月", "월")):
        return number._replace(is_month=True)
    if value == 0 and before.endswith(":"):  # 15:00 is 3 p.m.
        hour = Decimal(re.sub(r"\D", "", before) or 0)
        return number._replace(alternatives=frozenset([hour, (hour + 12) % 24]))
    if value <= 24 and _HOUR_SUFFIX.match(after) and not after.startswith("時間"):
        return number._replace(alternatives=frozenset([(value + 12) % 24]))
    return number

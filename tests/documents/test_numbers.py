"""Which numbers of a source a translation keeps, and how a lost one is written."""

import pytest

from fairseq_dynfusion.documents.numbers import get_number_reader


def find_missing(direction, source, target):
    source_reader, target_reader = map(get_number_reader, direction.split("-"))
    missing = target_reader.find_missing(source_reader.find_numbers(source), target)
    return list(map(target_reader.format_number, missing))


@pytest.mark.parametrize(
    ("direction", "source", "target"),
    [
        ("ja-en", "２０２４年３月５日", "March 5th, 2024"),
        ("ja-en", "1万人と1万5千円と145万1,107円", "10,000 people, 15,000 yen and 1451107 yen"),
        ("ja-en", "150万人", "1.5 million people"),
        ("ja-en", "昭和47年と2008年（平成20年）", "1972 and 2008"),
        ("ja-en", "21両の3番目", "the third of twenty-one cars"),
        ("ja-en", "15時と4,5番線", "3 p.m. and tracks 4 and 5"),
        ("en-ja", "35 people paid 12,000 yen in 1989", "平成元年に三十五人が1万2千円払った"),
        ("en-ja", "3 billion in 1972", "昭和四十七年に30億"),
        ("en-de", "1,234.5 km, 2 million and 3 cats", "1.234,5 km, 2 Mio. und drei Katzen"),
        ("de-en", "Am 03.10.2024 um 15:00 für 3,50 €", "On October 3, 2024 at 3 pm for €3.50"),
        ("en-fr", "10,000 and 80", "10\u202f000 et quatre-vingts"),
        ("ar-en", "٢٠٢٤", "2024"),
        ("src-tgt", "9" * 5000, "9" * 5000),
    ],
    ids=lambda value: value[:20],
)
def test_conversion_keeps_the_number(direction, source, target):
    assert find_missing(direction, source, target) == []


@pytest.mark.parametrize(
    ("direction", "source", "target", "expected"),
    [
        ("ja-en", "2024年3月", "In April 2008", ["2024", "March"]),
        ("ja-en", "1万人", "1,000 or 1 people", ["10,000"]),
        ("ja-en", "昭和47年", "1966", ["1972"]),
        ("ja-en", "T01の4番線", "fourteen", ["T01", "4"]),
        ("en-ja", "3 billion and 3 cats", "3億と三十匹", ["3,000,000,000", "3"]),
        ("en-de", "1,000 km and 2.5 kg", "1,000 km und 25 kg", ["1.000", "2,5"]),
        ("de-en", "1.500 Euro", "1.5 euros", ["1,500"]),
    ],
)
def test_changed_number_is_missing(direction, source, target, expected):
    assert find_missing(direction, source, target) == expected

"""Reading a glossary, finding its terms, and term accuracy."""

import json

import pytest
from commands import get_error_message, run_command

from fairseq_dynfusion import InputError
from fairseq_dynfusion.glossary.matching import Glossary
from fairseq_dynfusion.glossary.reading import read_glossary

ENTRIES = [("京都駅", "Kyoto Station"), ("普通列車", "local train"), ("株式会社", "Co., Ltd.")]
SAMPLES = ["京都駅で普通の列車に乗る会社"], ["Take a local train at Kyoto Station"]


@pytest.mark.parametrize(
    ("language", "terms", "sentence", "expected"),
    [
        ("ja", "京都|京都駅|駅ビル前", "京都駅と京都", ["京都駅", "京都"]),
        ("ja", "京都|都市交通局", "京都市交通局", ["都市交通局"]),
        ("ja", "JR京都線|バス", "ＪＲ 京都線のﾊﾞｽとバスケット", ["ＪＲ 京都線", "ﾊﾞｽ"]),
        ("en", "cat|New York", "The category of a Cat in New  York.", ["Cat", "New  York"]),
        ("en", "US|May", "They may join us in the US in MAY", ["US", "MAY"]),
        ("en", "city|hot dog|car", "Who cares for hot dogs in cities?", ["hot dogs", "cities"]),
        ("en", "driver's cab|C++", "C, C++ and the driver’s cab", ["C++", "driver’s cab"]),
        ("de", "Hund|Ei", "Ein Hundert mit Hunden", ["Hunden"]),
        ("fr", "café|cafe", "un cafe\u0301", ["cafe\u0301"]),
        ("hi", "कम", "कमी कम", ["कम"]),
        ("ko", "서울", "서울에서", ["서울"]),
    ],
)
def test_longest_match_at_word_boundaries(language, terms, sentence, expected):
    glossary = Glossary([(term, "x") for term in terms.split("|")], (language, "tgt"))
    assert [sentence[x.start : x.end] for x in glossary.find_terms(sentence)] == expected


def test_exact_entries_take_precedence_and_duplicates_are_alternatives():
    entries = [("apple", "Apfel"), ("Apple", "Apple"), ("glass", "Glas"), ("glasses", "Brille")]
    glossary = Glossary([*entries, ("glass", "Scheibe")], ("en", "de"))
    actual = [x.translations for x in glossary.find_terms("apple Apple glasses glass")]
    assert actual == [("Apfel",), ("Apple",), ("Brille",), ("Glas", "Scheibe")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "京都駅\tKyoto Station\n普通列車\tlocal train\n株式会社\tCo., Ltd.\n"),
        ("a.csv", '\ufeff京都駅,Kyoto Station\r\n普通列車,local train\r\n株式会社,"Co., Ltd."\r\n'),
        (
            "a.txt",
            "English;Note;Japanese\nKyoto Station ;name;京都駅\n;;\n;open;急行\n"
            "local train;;普通列車\nCo., Ltd.;;株式会社\n",
        ),
    ],
)
def test_spreadsheet_layouts(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_glossary(tmp_path / name, ("ja", "en"), SAMPLES) == ENTRIES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("Kyoto Station\t京都駅\nlocal train\t普通列車\n".encode(), "from the target language"),
        ("京都駅\tKyoto Station\n".encode("cp932"), "--glossary-encoding"),
        ("京都駅\n普通列車\n".encode(), "expected 2"),
        (b"", "has no entry"),
    ],
)
def test_invalid_glossaries(tmp_path, content, cause):
    (tmp_path / "terms.tsv").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_glossary(tmp_path / "terms.tsv", ("ja", "en"), SAMPLES)


def test_score_reports_term_accuracy(tmp_path):
    files = {
        "terms.csv": "en,de\ndog,Hund\nbench,Parkbank\n",
        "source": "The dog is playing with the other dogs.\nThe man and his dog sit on a bench.\n",
        "ref": "Der Hund spielt mit anderen Hunden.\nDer Mann und sein Hund auf der Parkbank.\n",
        "hyp": "Der Hund spielt mit hundert Tieren.\nDer Mann und sein Hund sind mit dem Hund.\n",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    glossary, source, reference, hypothesis = (tmp_path / name for name in files)
    command = "score --lang de --ref", reference, "--hyp", hypothesis, reference
    command = "dynfusion", *command, "--samples 10 --glossary", glossary
    result = json.loads(run_command(*command, "--json --source", source).stdout)
    assert result["terms"] == 4
    assert [system["term_accuracy"] for system in result["systems"]] == [50, 100]
    table = run_command(*command, "--source-lang en --source", source).stdout
    assert "Terms (%)" in table and " 50.0" in table
    assert "requires both" in get_error_message(*command)

import pytest
from shared_data import get_shared_path

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.inference.lexicon import check_lexicon, read_lexicon
from fairseq_dynfusion.io.lines import read_lines

ENGLISH = "the weather was nice while we walked through the quiet woods with their children"
GERMAN = "das wetter war schön während wir mit ihren kindern durch den ruhigen wald gingen"
WORDS = {
    **{"weathered": "verwittert", "walking": "gingen", "nicely": "schöner", "child": "kind"},
    **{"wood": "wälder", "quietly": "ruhig", "throughout": "durchweg", "theirs": "ihre"},
    **{"without": "mitten", "whilst": "währenddessen", "wooded": "waldig", "walker": "ging"},
}


@pytest.fixture
def parse_lexicon(tmp_path):
    def write_and_read(text):
        (tmp_path / "lex").write_text(text, encoding="utf-8")
        return read_lexicon(tmp_path / "lex")

    return write_and_read


@pytest.mark.parametrize(
    "text",
    [
        "<eps>\tdie\t-0.1\ncat\tKatze\t-0.2\ncat\tdie\t-1.7\nthe\tdie\t-1e-05\nthe\tKatze\t-inf\n",
        "Katze cat 0.3\nNULL cat 0.5\ndie cat 0.2\ndie the 1.0\ndie NULL 1.0\n",
        "cat Katze 0.9\ncat die 0.8\nthe die 0.9\n",
    ],
    ids=["fast_align", "Moses's lex.f2e", "confidences"],
)
def test_aligner_tables(parse_lexicon, text):
    assert parse_lexicon(text) == {"cat": "Katze", "the": "die"}


@pytest.mark.parametrize(
    "text",
    [
        "otter ||| カワウソ の 子\n",
        "otter|||カワウソ の 子\notter|||獺\n",
        "source target\notter カワウソ の 子\n",
        "Terms\t\nJapanese\tEnglish\tNote\nカワウソ の 子\totter\tanimal\n",
        'en;ja\r\n"otter";"カワウソ の 子"\r\n',
        "src\ttgt\tscore\notter\t獺\t0.1\notter\tカワウソ の 子\t0.9\n",
    ],
)
def test_other_delimiters_and_headers(text, tmp_path):
    (tmp_path / "lex").write_bytes(text.encode())
    assert read_lexicon(tmp_path / "lex", languages=("en", "ja")) == {"otter": "カワウソ の 子"}


@pytest.mark.parametrize(
    "text, cause",
    [
        ("French\tGerman\nchat\tKatze\n", "line 1: the header"),
        ("the cat ||| die Katze ||| 0.5 0.1\n", "phrase table"),
        ("c@@\tKat@@\t-0.1\nat\tze\t-0.2\n", "BPE pieces"),
        ("".join(f"w{n} {n}\n" for n in range(30)), "dict.txt"),
    ],
)
def test_other_file_types_are_rejected(parse_lexicon, text, cause):
    with pytest.raises(InputError, match=cause):
        parse_lexicon(text)


@pytest.mark.parametrize(
    "lexicon, source, target",
    [({"cat": "猫"}, ["a", "c@@", "at"], ["猫", "が"]), (WORDS, [ENGLISH], [GERMAN])],
)
def test_reversed_lexicon_is_rejected(lexicon, source, target):
    check_lexicon(lexicon, source, target, "lex")
    check_lexicon(lexicon, source + target, source + target, "lex")  # a joint vocabulary
    with pytest.raises(InputError, match="lex translates from the target language"):
        check_lexicon({text: word for word, text in lexicon.items()}, source, target, "lex")


def test_untranslated_names_pass_in_either_direction():
    en, ja = (
        list(read_lines(next(get_shared_path("kyoto").glob(f"dev.{x}*"))))[:300]
        for x in ("en", "ja")
    )
    names = {"NHK": "NHK", "iphone": "iPhone", "JR": "Japan Railways"}
    check_lexicon(names, en, ja, "lex")
    check_lexicon(names, ja, en, "lex")

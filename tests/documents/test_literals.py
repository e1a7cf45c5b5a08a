"""Literals come out once and properly nested, whatever the model writes."""

import re
from collections import Counter
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prepared_toy import BASELINE_FLAGS, save_untrained_model

from fairseq_dynfusion import Settings, TextTranslator, prepare, tune
from fairseq_dynfusion.decoding.numbers import NumberKeeper
from fairseq_dynfusion.decoding.pipeline import DecodingPipeline, Hypothesis
from fairseq_dynfusion.documents.literals import parse_literals

PLACEHOLDERS = [
    *("{0}", "{user_name}", "{{count}}", "${total}", "%2$s", "%d", "%(name)s", "%.2f"),
    *("https://example.com/a_(b)?c=1", "www.example.org/x", "me@example.co.jp", "192.168.0.1"),
]
UNKNOWN_WORDS = ["Жук", "😀", "ñandú"]
WORDS = ["the", "dog", "saw", "a", "cat", "Then", "ran.", "ran,", "33"]


@pytest.fixture(scope="module")
def translator(tmp_path_factory):
    """An untrained model, whose vocabularies have the digits."""
    directory, digits = tmp_path_factory.mktemp("literals"), " ".join(map(str, range(100)))
    lines = {
        "src": 'Then the dog saw a cat, and it\'s "gone".\nThe cat ran.',
        "tgt": "Dann sah der Hund eine Katze, und sie ist weg.\nDie Katze lief.",
    }
    for lang, text in lines.items():
        (directory / f"text.{lang}").write_text(f"{text}\n{digits}\n" * 3)
    splits = dict.fromkeys(("train", "valid", "test"), directory / "text")
    options = Settings("src", "tgt", subword="none", keep_overlap=True, max_length=200)
    prepare(options, **splits, out=directory / "data", workers=1)
    model = save_untrained_model(directory / "data", BASELINE_FLAGS, directory / "model.pt")
    return TextTranslator(model, directory / "data", cpu=True, beam=2, max_length=12)


def mock_search(monkeypatch, get_hypothesis):
    def translate(pipeline, sources, *arguments):
        return [[get_hypothesis(source) if source else Hypothesis((), 0.0)] for source in sources]

    monkeypatch.setattr(DecodingPipeline, "translate", translate)


def encode_target(translator, text):
    return tuple(map(translator.ensemble.target_dictionary.index, translator.target.encode(text)))


def list_ancestries(text):
    """Parse ``text`` as XML, and count the path from the root to each element."""

    def walk(element, path):
        yield (path := (*path, element.tag))
        for child in element:
            yield from walk(child, path)

    return Counter(walk(ElementTree.fromstring(f"<root>{text.replace('<unk>', '')}</root>"), ()))


MARKUP = st.recursive(
    st.sampled_from([*WORDS * 3, *PLACEHOLDERS, *UNKNOWN_WORDS, "<br/>", "<g></g>"]),
    lambda parts: st.builds(
        lambda template, children: template.replace("*", " ".join(children)),
        st.sampled_from(["*", "*", "<b>*</b>", '<a href="x?y=1">*</a>', "<li>*</li>"]),
        st.lists(parts, min_size=1, max_size=5),
    ),
    max_leaves=14,
)


def assert_literals_are_kept(line, translation):
    assert list_ancestries(translation) == list_ancestries(line)
    for literal in (*PLACEHOLDERS, *UNKNOWN_WORDS):
        assert translation.count(literal) == line.count(literal)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(MARKUP, st.randoms(use_true_random=True))
def test_literals_survive_any_hypothesis(translator, line, random):
    tokens = encode_target(translator, "der Hund, 32 33 34 35 Zzz.")

    def draw_hypothesis(source):
        ids = tuple(random.choices(tokens, k=random.randint(1, 8)))
        alignment = [random.randrange(len(source)) for _ in ids]
        return Hypothesis(ids, 0.0, alignment if random.random() < 0.8 else None)

    with pytest.MonkeyPatch.context() as monkeypatch:
        mock_search(monkeypatch, draw_hypothesis)
        assert_literals_are_kept(line, *translator.translate([line]))


def test_literals_survive_an_untrained_model(translator):
    lines = [f"<b>The dog</b> saw {x}. Then <i>a <u>cat</u></i> ran." for x in PLACEHOLDERS]
    for line, nbest in zip(lines, translator.nbest(lines, 2)):
        for translation in nbest:
            assert_literals_are_kept(line, translation.text)


@pytest.mark.parametrize(
    ("line", "output", "alignment", "expected"),
    [
        (
            "Then <b>the <i>dog</i></b> saw<br/> a cat.",
            "Dann sah der Hund eine Katze.",
            [0, 3, 1, 2, 4, 5, 0],
            "Dann sah <b>der <i>Hund</i></b> <br/>eine Katze.",
        ),
        ("{a} saw <b>{b}</b>.", "33 sah 32 32.", [1, 1, 0, 1, 3], "<b>{b}</b> sah {a}."),
        ("The dog saw %s.", "Der Hund sah.", [0, 1, 2, 4], "Der Hund sah %s."),
        ("Then Жук ran.", "Dann lief Zzz.", [0, 2, 1, 3], "Dann lief Жук."),
        ("<p>The cat ran.</p>", "Die Katze lief.", [2, 2, 2, 2], "<p>Die Katze lief.</p>"),
        ("<b>{0}</b>: {1}", "Hund", [0], "<b>{0}</b>: {1}"),
    ],
)
def test_literals_follow_the_alignment(translator, monkeypatch, line, output, alignment, expected):
    mock_search(monkeypatch, lambda _: Hypothesis(encode_target(translator, output), 0, alignment))
    assert translator.translate([line]) == [expected]


def test_typographic_variants_are_not_copied(translator):
    curly, straight = translator.translate(["It’s “gone”.", 'It\'s "gone".'])
    assert curly == straight


@pytest.mark.parametrize("literal", PLACEHOLDERS)
@pytest.mark.parametrize("template", ["See (*), or *.", "詳細は*を参照。"])
def test_placeholder_excludes_adjacent_text(template, literal):
    parsed = parse_literals(template.replace("*", literal))
    assert parsed.text == template.replace("*", "X")
    assert set(parsed.placeholders.values()) == {literal}


@pytest.mark.parametrize(
    "line", ["a < b and c > d", "50% of 20%s", "100%ige", "e.g. 3.5 at 10:30", "{a set} AT&T <3"]
)
def test_ordinary_text_has_no_literals(line):
    assert parse_literals(line)[:3] == (line, {}, [])


def test_unbalanced_tags_are_kept(translator):
    line = "</i>The <b>dog <u>saw</b> a <br>cat."
    (translation,) = translator.translate([line])
    assert sorted(re.findall("</?[ibu]r?>", translation)) == ["</b>", "</i>", "<b>", "<br>", "<u>"]


def test_hypothesis_that_changes_a_number_loses(translator):
    lines = ["The dog saw 17 cats.", "Then 5 ran, and 61 saw it."]
    unconstrained = translator.translate(lines, keep_numbers=False)
    for line, before, after in zip(lines, unconstrained, translator.translate(lines)):
        assert set(re.findall(r"\d+", line)) - set(re.findall(r"\d+", before))
        assert set(re.findall(r"\d+", line)) <= set(re.findall(r"\d+", after))


def test_unknown_word_in_the_glossary_is_translated_and_not_copied(translator):
    (translation,) = translator.translate(["Then Жук ran."], glossary={"Жук": "Käfer"})
    assert "Käfer" in translation and "Жук" not in translation


@pytest.mark.parametrize(
    ("output", "alignment", "expected"),
    [
        ("Der Hund sah 71.", [0, 1, 2, 3, 4], "Der Hund sah 17."),
        ("Der Hund sah Katze.", [0, 1, 2, 3, 4], "Der Hund sah 17 Katze."),
    ],
)
def test_lost_number_replaces_a_wrong_one_or_is_inserted(translator, output, alignment, expected):
    pipeline, text = translator.get_pipeline(), "The dog saw 17."
    keeper = NumberKeeper(pipeline, pipeline.features["numbers"], translator.encode(text), text)
    (revised,) = keeper.revise_nbest([Hypothesis(encode_target(translator, output), 0, alignment)])
    assert translator.decode(revised.ids) == expected


def test_tune_scores_the_translations_that_keep_numbers(translator, tmp_path):
    lines = [f"The dog saw {number} cat." for number in range(17, 27)]
    (tmp_path / "source").write_text("\n".join(lines))
    (tmp_path / "reference").write_text("\n".join(translator.translate(lines)))
    files = translator.data.root, tmp_path / "source", tmp_path / "reference"
    options = {"beam": 2, "max_length": 12, "lenpens": [1], "workers": 1, "cpu": True}
    result = tune(translator.ensemble.paths, *files, up_to="lenpen", **options)
    assert [trial.bleu for trial in result.trials] == pytest.approx([100])


@pytest.mark.parametrize(("prefix", "literal"), [("3", "%2$s"), ("JR", "https://example.com")])
def test_placeholder_may_follow_a_digit_or_letter(prefix, literal):
    assert parse_literals(prefix + literal).placeholders == {len(prefix): literal}

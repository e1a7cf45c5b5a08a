"""Round trips between raw text and subwords with ``--tokenization thesis``."""

import itertools
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from raw_corpus import PreparedCorpus, generate_sentences
from sacrebleu.metrics import BLEU
from shared_data import get_shared_path

from fairseq_dynfusion.io.lines import normalize, read_lines
from fairseq_dynfusion.text.escaping import SPECIAL_TOKENS, escape, unescape

deterministic_settings = settings(derandomize=True, database=None, deadline=None, max_examples=120)
EDGE_CASE_TOKENS = [
    "</s>",
    "<unk>",
    "@@",
    "@",
    "▁",
    "&#64;",
    "&",
    "</w>",
    "DOTMULTI",
    "..",
    "’",
    "The",
    "猫",
]
TEXT = st.lists(
    st.one_of(
        st.sampled_from([*EDGE_CASE_TOKENS, " ", "\r"]), st.characters(exclude_categories=["Cs"])
    ),
    max_size=16,
).map("".join)
MIXED_CASE_LINES = [
    "We may see the palace, and this may note us.",
    "Then we saw the Palace in May, and the iPhone.",
    "In the US, he said, people don't go.",
]


@pytest.fixture(scope="module", params=["none", "bpe", "sentencepiece"])
def data(request, tmp_path_factory):
    en, ja = generate_sentences(60)
    en, ja = (
        en + MIXED_CASE_LINES + [" ".join(EDGE_CASE_TOKENS)] * 2,
        ja + ["".join(EDGE_CASE_TOKENS)] * 5,
    )
    return PreparedCorpus(
        tmp_path_factory.mktemp("round_trip"), en, ja, subword=request.param, tokenization="thesis"
    )


@pytest.fixture(scope="module")
def pipelines(data):
    return [data.get_pipeline(lang) for lang in ("en", "ja")]


def test_english_round_trips(pipelines):
    lines = [
        "We saw the Palace in May.",
        "US ships met us.",
        "iPhone prices fell.",
        "Note: this is new.",
        "NASA won.",
        '"Don\'t go," he said.',
        "R&D <b>",
        "She said, “That’s all.”",
        "Come at 9:45 and/or write to Mr. Ito (room #2).",
        "The monks' hall, called 'Zendo', cost $1,200.50 in 1185–1333...",
        'That was the end."',
        "A literal </s> or @@ stays.",
    ]
    assert [pipelines[0].decode(pipelines[0].encode(line)) for line in lines] == lines


def test_only_the_first_word_is_truecased(pipelines):
    words = pipelines[0].words
    assert words('"The Palace in May.') == ['"', "the", "Palace", "in", "May", "."]
    assert words("US ships") == ["US", "ships"]
    assert words("Kyoto. The end") == ["Kyoto", ".", "The", "end"]


def test_japanese_round_trips(pipelines):
    lines = [
        "姉はNew YorkでiPhone 15を3.5万円で売った。",
        "CO2は1,000km先のexample.comにある。",
        "Ｎｅｗ ＹｏｒｋとViệt NamとНижний Новгород",
        "円周率は3.14159265358979323846264338327950だ。",
        "語はPneumonoultramicroscopicsilicovolcanoconiosisだ。",
    ]
    assert [pipelines[1].decode(pipelines[1].encode(line)) for line in lines] == lines


@deterministic_settings
@given(TEXT)
def test_round_trip_changes_only_spacing_and_initial_case(pipelines, text):
    for pipeline in pipelines:
        subwords = pipeline.encode(text)
        assert " ".join(subwords).split() == subwords
        assert not set(subwords) & set(SPECIAL_TOKENS)
        assert pipeline.join(subwords) == pipeline.words(text)
        decoded, line = (x.replace(" ", "") for x in (pipeline.decode(subwords), normalize(text)))
        changed = [(a, b) for a, b in itertools.zip_longest(line, decoded) if a != b]
        assert len(changed) <= 1 and all(a.upper() == b for a, b in changed)


@deterministic_settings
@given(TEXT)
def test_normalization_is_idempotent_and_escaping_is_reversible(text):
    line = normalize(text)
    assert normalize(line) == line == normalize(unicodedata.normalize("NFD", text))
    assert len(line.splitlines()) <= 1
    assert unescape(escape(text)) == text


@pytest.mark.parametrize("subword", ["bpe", "sentencepiece"])
def test_kyoto_dev_round_trip_scores_99_bleu_without_markers(subword, tmp_path):
    kyoto = get_shared_path("kyoto")
    train = [
        list(itertools.islice(read_lines(kyoto / f"train.{lang}.xz"), 2000))
        for lang in ("en", "ja")
    ]
    options = {"subword": subword, "subword_size": 3000, "tokenization": "thesis"}
    data = PreparedCorpus(tmp_path, *train, valid=generate_sentences(1), **options)
    assert data.get_pipeline("en").words("The end") == ["the", "end"]
    for lang in ("en", "ja"):
        raw = (kyoto / f"dev.{lang}").read_text(encoding="utf-8").split("\n")[:-1]
        pipeline = data.get_pipeline(lang)
        decoded = [pipeline.decode(pipeline.encode(line)) for line in raw]
        assert BLEU(trg_lang=lang).corpus_score(decoded, [raw]).score >= 99

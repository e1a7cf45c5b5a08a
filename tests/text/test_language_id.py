"""The language check rejects swapped sides and other languages, and accepts all valid text."""

import io
import itertools

import pytest
from raw_corpus import generate_sentences, write_file, write_pair
from shared_data import get_shared_path

from fairseq_dynfusion import InputError, Settings, prepare, score_files
from fairseq_dynfusion.io.lines import read_lines
from fairseq_dynfusion.preparing.corpus import read_mono, read_pairs, stream_sources
from fairseq_dynfusion.text.language_id import check_language

ENGLISH, JAPANESE = generate_sentences(8)
GERMAN = [
    "Der Zug fährt heute leider nicht nach Hamburg.",
    "Wir haben gestern lange über das Wetter gesprochen.",
    "Bitte schließen Sie die Tür hinter sich.",
    "Meine Schwester arbeitet seit Jahren im Krankenhaus.",
    "Das Gerät darf nur von Fachleuten geöffnet werden.",
]
CROATIAN = [
    "Vlak danas nažalost ne vozi prema Zagrebu.",
    "Jučer smo dugo razgovarali o vremenu.",
    "Molim vas, zatvorite vrata za sobom.",
    "Moja sestra već godinama radi u bolnici.",
    "Uređaj smiju otvarati samo stručnjaci.",
]
TECHNICAL = [
    "Invalid configuration parameter: max_tokens",
    "Connection timeout exceeded (errno 110)",
    "sudo systemctl restart nginx.service",
    "Hexagon socket head cap screw M8x40 DIN 912",
    "Acetylsalicylic acid 500 mg tablets",
    "See https://example.com/docs/install.html",
]


@pytest.mark.parametrize(
    "lines, lang, detected",
    [
        (ENGLISH, "ja", "en"),
        (JAPANESE, "en_XX", "ja"),
        (JAPANESE, "zho_Hans", "ja"),
        (GERMAN, "en", "de"),
        (GERMAN, "nl", "de"),
        (ENGLISH, "de", "en"),
    ],
)
def test_other_language_is_rejected(lines, lang, detected):
    with pytest.raises(InputError, match=f"a.txt looks like {detected}, but .* should be {lang}"):
        check_language(lines, lang, "a.txt")


@pytest.mark.parametrize(
    "lines, lang",
    [
        (TECHNICAL, "en"),
        (TECHNICAL * 3 + JAPANESE[:1], "ja"),
        (CROATIAN, "bs"),
        (CROATIAN, "sr"),
        (GERMAN, "gsw"),
        (GERMAN[:2], "en"),
        (ENGLISH, "tgt"),
        ([" ".join(line) for line in GERMAN], "de"),
    ],
)
def test_valid_or_short_text_is_accepted(lines, lang, tmp_path):
    assert list(read_mono(write_file(tmp_path / "a", lines), lang, normalize=False)) == lines


def test_swapped_sides_are_rejected(tmp_path):
    prefix = write_pair(tmp_path / "train", JAPANESE, ENGLISH)
    with pytest.raises(InputError, match=r"train\.en looks like ja.*swap the source and target"):
        prepare(Settings("en", "ja"), train=prefix, valid=prefix, out=tmp_path / "out")
    table = write_file(tmp_path / "a.tsv", list(map("\t".join, zip(GERMAN[:3], ENGLISH))))
    with pytest.raises(InputError, match=r"the en side of .*a\.tsv looks like de"):
        list(read_pairs(table, ("en", "de")))


def test_streamed_sources_are_checked_before_the_first_line(tmp_path, caplog):
    path = write_file(tmp_path / "a", ["", *JAPANESE])
    _, lines = stream_sources(path, ("en", "ja"), "utf-8", bool)
    assert next(lines) == "" and "looks like ja" in caplog.text
    assert list(lines) == JAPANESE
    table = write_file(tmp_path / "b", list(map("\t".join, zip(ENGLISH, JAPANESE))))
    with pytest.raises(InputError, match="b is a table"):
        stream_sources(table, ("en", "ja"), "utf-8", bool)


def test_streaming_does_not_read_ahead_of_paused_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"a\tb\nc\td\n")))
    assert next(stream_sources("-", ("en", "ja"), "utf-8", lambda: False)[1]) == "a\tb"


def test_score_checks_references_and_hypotheses(tmp_path):
    german, english = write_file(tmp_path / "a", GERMAN), write_file(tmp_path / "b", ENGLISH[:5])
    for reference, hypothesis in [(german, english), (english, german)]:
        with pytest.raises(InputError, match="b looks like en"):
            score_files([reference], [hypothesis], "de")
    table = write_file(tmp_path / "c", list(map("\t".join, zip(ENGLISH, GERMAN))))
    with pytest.raises(InputError, match="c is a table"):
        score_files([german], [table], "de")


@pytest.mark.parametrize("corpus, languages", [("kyoto", ("en", "ja")), ("multi30k", ("en", "de"))])
def test_excerpts_of_real_corpora_pass_only_as_their_own_language(corpus, languages):
    for lang, other_lang in itertools.permutations(languages):
        lines = list(read_lines(next(get_shared_path(corpus).glob(f"dev.{lang}*"))))
        for excerpt in itertools.batched(lines, 5):
            check_language(excerpt, lang, "excerpt", other_lang)
        with pytest.raises(InputError, match=f"looks like {lang}"):
            check_language(lines, other_lang, "file", lang)

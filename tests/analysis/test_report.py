"""The HTML report and the plots, end to end from raw text."""

import dataclasses
import json
from html.parser import HTMLParser

import pytest
import toy
from cached_models import save_cached_model
from commands import get_error_message, run_command

from fairseq_dynfusion import InputError, Settings, prepare, write_plots, write_report
from fairseq_dynfusion.analysis.corpus_metrics import CorpusMetrics
from fairseq_dynfusion.analysis.traces import Candidate, Step, Trace

MARKUP = "\"'><script>alert(1)</script>&amp;$\\x{$"


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = [], set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append(data)


def build_report_inputs(text):
    """Return metrics and a trace with `text` in every user-controlled field."""
    candidate = Candidate(text, 0.5)
    step = Step(
        text,
        0.5,
        candidate,
        [0.25, 0.75],
        0.1,
        candidate,
        True,
        [candidate] * 5,
        0.3,
        [candidate] * 5,
        0.2,
    )
    metrics = CorpusMetrics(text, "dynamic", text, 1, 2, perplexity=3.0)
    return metrics, [Trace(1, text, text, text, [text, "</s>"], [step, step])]


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inspect")
    toy.write_corpus(directory)
    splits = {name: directory / name for name in ("train", "valid")}
    settings = Settings("src", "tgt", subword="none", pretokenized=True)
    prepare(settings, **splits, out=directory / "data", workers=1)
    return directory / "data"


def build_inspect_command(data_directory, fusion, flags):
    model = save_cached_model(data_directory / "translation", fusion, flags)
    return "dynfusion", "inspect --data", data_directory, "--model", model


def test_report_escapes_text_and_loads_no_resources(tmp_path):
    for name, text in (("plain", "cat"), ("markup", MARKUP)):
        write_report(tmp_path / name, *build_report_inputs(text))
    plain, markup = ParsedPage(tmp_path / "plain"), ParsedPage(tmp_path / "markup")
    assert (markup.tags, markup.attributes) == (plain.tags, plain.attributes)
    assert markup.texts.count(MARKUP) == plain.texts.count("cat") > 20
    assert not {"src", "href"} & plain.attributes and "script" not in plain.tags


@pytest.mark.parametrize(
    "fusion, flags, columns",
    [
        ("none", "--attention none", set()),
        ("gated", "", {"Without LM", "Gate", "Source attention"}),
        ("dynamic", "", {"Without LM", "Word attention", "Source attention"}),
    ],
)
def test_report_columns_match_the_model(data_directory, tmp_path, fusion, flags, columns):
    (tmp_path / "in").write_bytes(b"\xef\xbb\xbf1 2\r\n\r\n3 <b>4</b>")
    (tmp_path / "ref").write_text("ki ku\n\nkaki <i>\n")
    files = ["--input", tmp_path / "in", "--ref", tmp_path / "ref", "--out", tmp_path / "r.html"]
    output = run_command(
        *build_inspect_command(data_directory, fusion, flags), files, "--json --beam 2"
    )
    assert json.loads(output.stdout)["tokens"] == 3 + 1 + 3
    page = ParsedPage(tmp_path / "r.html")
    assert page.tags.count("table") == 3 and {"1 2", "3 <b>4</b>", "kaki <i>"} <= set(page.texts)
    assert {"Without LM", "Gate", "Word attention", "Source attention"} & {*page.texts} == columns


def test_command_writes_plots_without_overwriting(data_directory, tmp_path):
    pytest.importorskip("matplotlib")
    command = (
        *build_inspect_command(data_directory, "gated", ""),
        "--force --lines 4 --plots",
        tmp_path / "png",
    )
    assert "With the wrong LM" in run_command(*command).stdout
    plots = sorted((tmp_path / "png").iterdir())
    assert [path.name for path in plots] == ["4-lm.png", "4-source.png", "summary.png"]
    assert all(path.read_bytes().startswith(b"\x89PNG") for path in plots)
    assert "--overwrite" in get_error_message(*command)
    assert "--overwrite" in get_error_message(*command, "--out", plots[0])


def test_dollar_signs_are_not_parsed_as_mathtext(tmp_path):
    pytest.importorskip("matplotlib")
    assert (
        len(write_plots(tmp_path, *build_report_inputs("$\\x{$"))) == 4
    )  # as mathtext, this would raise


def test_japanese_is_drawn_with_a_matching_font(tmp_path):
    pytest.importorskip("matplotlib")
    from fairseq_dynfusion.analysis.fonts import find_font_families

    try:
        find_font_families("猫犬鳥魚")
    except InputError:
        pytest.skip("no Japanese font is installed")
    images = []
    for text in ("猫", "犬"):  # missing glyphs would render as identical boxes
        metrics, traces = build_report_inputs(text)
        minimal_trace = dataclasses.replace(
            traces[0], steps=[Step(text, 1, Candidate(text, 1), [1, 0])]
        )
        no_summary = dataclasses.replace(metrics, perplexity=None)
        images += [
            path.read_bytes() for path in write_plots(tmp_path / text, no_summary, [minimal_trace])
        ]
    assert images[0] != images[1]


def test_missing_font_error_names_the_remedy(tmp_path, monkeypatch):
    font_manager = pytest.importorskip("matplotlib.font_manager")
    latin_font = str(font_manager.findfont("DejaVu Sans"))
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [latin_font])
    for font, cause in [
        (None, "no installed font"),
        (latin_font, "lacks"),
        (__file__, "is neither"),
    ]:
        with pytest.raises(InputError, match=f"{cause}.*fonts-noto-cjk"):
            write_plots(tmp_path, *build_report_inputs("猫がいる"), font=font)
    assert not list(tmp_path.iterdir())

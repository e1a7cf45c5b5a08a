"""Publishing and using a routed directory. The domain is the sentences with the verb "write"."""

import html
import io
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import sacrebleu

from fairseq_dynfusion import DecodingConfig, InputError, TextTranslator
from fairseq_dynfusion.adapting.delivery import deliver, read_general_set
from fairseq_dynfusion.adapting.directory import AdaptedDirectory
from fairseq_dynfusion.adapting.summary import format_summary
from fairseq_dynfusion.decoding.model_loader import ModelLoader
from fairseq_dynfusion.evaluation.metrics import Evaluator
from fairseq_dynfusion.inference.streaming import translate_stream
from fairseq_dynfusion.recipes import grammar
from fairseq_dynfusion.shortlisting import build_shortlist
from fairseq_dynfusion.tuning.dev_set import RawSet

STORED = Path(__file__).parents[1] / "stored"
DATA = STORED / "format-1/data"
DECODING = DecodingConfig(
    shallow_lm=str(STORED / "adapted-1/models/lm1.arpa"), shallow_weight=0.2, beam=8, lenpen=0.5
)
DOMAIN_SOURCE, GENERAL_SOURCE = "The doctor will not write the poem.", "Did the nurse eat the fish?"
MEMORY_SOURCE, MEMORY_TARGET = "Stop. Mind the <b>gap</b>", "<script>足元</script>\u3000&注意"


class Delivery(NamedTuple):
    directory: Path
    report: dict
    sets: dict


def build_set(sources, references):
    return RawSet(list(sources), [references], Evaluator([references], "ja"))


def publish(path, original, decoding, **options):
    with AdaptedDirectory.lock(path) as directory:
        directory.create_work_directory()
        return deliver(directory, original, decoding, {"kept": "adapted"}, **options)


def compute_bleu(hypotheses, pairs):
    return sacrebleu.corpus_bleu(hypotheses, pairs.references, tokenize="ja-mecab").score


@pytest.fixture(scope="module")
def original():
    return TextTranslator(STORED / "format-1/dynamic.pt", DATA, cpu=True)


@pytest.fixture(scope="module")
def fine_tuned():
    return TextTranslator(STORED / "format-1/transformer.pt", DATA, cpu=True, settings=DECODING)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Return the sentences of the domain, and the other sentences."""
    grammar.write_corpus(directory := tmp_path_factory.mktemp("corpus"))
    lines = (directory / "train.en").read_text().splitlines()
    domain = [line for line in lines if "write" in line]
    return domain[:100], [line for line in lines if " wr" not in line][:15]


@pytest.fixture(scope="module")
def delivery(original, fine_tuned, sources, tmp_path_factory):
    """Each set's references are the output of one system, which thus scores 100 BLEU on it."""
    domain, general = sources
    test_references = [*fine_tuned.translate(domain[10:15]), MEMORY_TARGET]
    sets = {
        "dev": build_set(domain[:10], fine_tuned.translate(domain[:10])),
        "general": build_set(general, original.translate(general)),
        "test": build_set([*domain[10:15], MEMORY_SOURCE], test_references),
    }
    path = tmp_path_factory.mktemp("delivery") / "out"
    memory = [(MEMORY_SOURCE, MEMORY_TARGET), *((line, "違う訳。") for line in domain[:10])]
    options = {"fine_tuned": fine_tuned, "synthetic_sources": domain[15:], "memory": memory}
    report = publish(path, original, DECODING, **options, **sets)
    shutil.rmtree(path / "work")
    return Delivery(path.rename(path.with_name("moved")), report, sets)


@pytest.fixture(scope="module")
def routed(delivery):
    return TextTranslator(delivery.directory, cpu=True)


def test_each_sentence_gets_the_output_of_its_route(routed, original, fine_tuned):
    results = routed.nbest([GENERAL_SOURCE, MEMORY_SOURCE, "", DOMAIN_SOURCE], 2)
    general, memory, empty, domain = ([x[:2] for x in nbest] for nbest in results)
    assert general == [x[:2] for x in original.nbest([GENERAL_SOURCE], 2)[0]]
    assert domain == [x[:2] for x in fine_tuned.nbest([DOMAIN_SOURCE], 2)[0]]
    assert (memory, empty) == ([(MEMORY_TARGET, 0.0)], [("", 0.0)])


def test_sentences_of_a_line_are_routed_and_matched_separately(delivery, routed):
    sentences = [GENERAL_SOURCE, delivery.sets["dev"].sources[0], DOMAIN_SOURCE]
    results = [best for (best,) in routed.nbest(sentences, 1)]
    assert [x.route for x in results] == ["general", "memory", "domain"]
    assert routed.translate([" ".join(sentences)]) == ["".join(x.text for x in results)]


def test_reported_scores_are_those_of_the_published_directory(delivery, routed, fine_tuned):
    for name in ("test", "general"):
        pairs, reported = delivery.sets[name], delivery.report[name]["systems"][-1]["bleu"]
        assert reported == pytest.approx(compute_bleu(routed.translate(pairs.sources), pairs))
    plain, unrouted, published = (x["bleu"] for x in delivery.report["general"]["systems"])
    assert unrouted == pytest.approx(compute_bleu(fine_tuned.translate(pairs.sources), pairs))
    assert unrouted < 99 and published == plain == pytest.approx(100)


def test_dev_pairs_are_in_the_memory_but_scored_without_it(delivery, routed):
    assert routed.translate(delivery.sets["dev"].sources) == ["違う訳。"] * 10
    assert delivery.report["valid"]["systems"][-1]["bleu"] > 80
    assert delivery.report["memory"] == {"entries": 11, "test_matches": 1}


def test_original_model_is_loaded_once_and_on_demand(delivery, monkeypatch):
    names, load = [], ModelLoader.load

    def record_load(self, path, device):
        names.append(Path(path).name)
        return load(self, path, device)

    monkeypatch.setattr(ModelLoader, "load", record_load)
    translator = TextTranslator(delivery.directory, cpu=True)
    translator.translate([DOMAIN_SOURCE, MEMORY_SOURCE, ""])
    assert names == ["translator1.pt"]
    for _ in range(2):
        translator.translate([GENERAL_SOURCE])
    assert names == ["translator1.pt", "original1.pt"]


def test_search_overrides_apply_to_both_routes_and_weights_to_the_domain(routed, original):
    for overrides in ({"beam": 8}, {"lenpen": 0.5}, {"max_length": 3}):
        expected = original.nbest([GENERAL_SOURCE], 5, **overrides)[0]
        actual = routed.nbest([GENERAL_SOURCE], 5, shallow_weight=2.0, **overrides)[0]
        assert [x[:2] for x in actual] == [x[:2] for x in expected]
    assert len(routed.nbest([GENERAL_SOURCE], 7)[0]) == 7  # more than the plain beam size


def test_score_and_json_use_the_system_of_each_route(routed, original, fine_tuned, tmp_path):
    lines = [GENERAL_SOURCE, DOMAIN_SOURCE, MEMORY_SOURCE]
    (tmp_path / "in.en").write_text("\n".join(lines))
    translate_stream(routed, tmp_path / "in.en", output := io.StringIO(), as_json=True)
    records = [json.loads(line) for line in output.getvalue().splitlines()]
    assert [x["route"] for x in records] == ["general", "domain", "memory"]
    assert (records[2]["text"], records[2]["total"]) == (MEMORY_TARGET, None)
    scores = routed.score(lines[:2], [x["text"] for x in records[:2]])
    for system, line, record, actual in zip((original, fine_tuned), lines, records, scores):
        (expected,) = system.score([line], [record["text"]])
        assert [record["total"], actual.total] == pytest.approx([expected.total] * 2, abs=1e-3)


@pytest.mark.parametrize("route", ["domain", "general"])
def test_routing_and_memory_can_be_disabled(route, delivery, original, fine_tuned, sources):
    lines = [*sources[0][:3], *sources[1][:3]]
    translator = TextTranslator(delivery.directory, route=route, memory=False, cpu=True)
    expected = (fine_tuned if route == "domain" else original).nbest(lines, 1)
    assert [x[0][:2] for x in translator.nbest(lines, 1)] == [x[0][:2] for x in expected]
    with pytest.raises(InputError, match=f"--route {route} requires an adapted directory"):
        TextTranslator(original.ensemble.paths, DATA, route=route)


def test_summary_ends_with_the_gains_on_both_domains(delivery):
    plain, published = delivery.report["test"]["systems"]
    *_, row, gains = format_summary(delivery.report).splitlines()
    assert row.startswith("published, with routing and memory") and row.endswith("100.00")
    assert f"{published['bleu'] - plain['bleu']:+.2f}" in gains and gains.endswith("+0.00")


def test_page_shows_changed_sentences_as_text(delivery):
    page = (delivery.directory / "report.html").read_text("utf-8")
    improved, worsened = page.split("Most improved")[1].split("Most worsened")
    assert html.escape(MEMORY_SOURCE) in improved and html.escape(MEMORY_TARGET) in improved
    assert "<script>" not in page and "No sentence" in worsened and "General text, 15" in page


def test_setting_files_are_copied_and_an_untrained_model_is_shared(original, sources, tmp_path):
    build_shortlist(DATA, shortlist := tmp_path / "list.txt", frequent=60)
    expected = original.translate([GENERAL_SOURCE], shortlist=shortlist)
    decoding = DECODING.with_overrides(shallow_weight=3.0, shortlist=shortlist)
    report = publish(tmp_path / "out", original, decoding, synthetic_sources=sources[0])
    shortlist.unlink()
    assert report["routing"]["enabled"] and report["general"]["sentences"] == 8
    assert [x.name for x in (tmp_path / "out/models").glob("*.pt")] == ["translator1.pt"]
    translator = TextTranslator(tmp_path / "out", cpu=True)
    assert translator.translate([GENERAL_SOURCE]) == expected


def test_general_loss_is_reported_without_domain_sources(original, tmp_path):
    report = publish(tmp_path / "out", original, DECODING.with_overrides(shallow_weight=3.0))
    plain, _, published = (x["bleu"] for x in report["general"]["systems"])
    summary = format_summary(report)
    assert "No routing: there is no source text" in summary
    assert published < plain and f"{published - plain:+.2f}" in summary


def test_binarized_valid_set_is_detokenized(original, monkeypatch):
    expected = read_general_set(original)
    monkeypatch.setattr(original.data, "get_raw_path", lambda *_: None)
    assert read_general_set(original)[:2] == expected[:2]

"""Building a shortlist, and searching with one."""

import gzip

import pytest
import torch
import toy
from commands import build_override_arguments, get_error_message, run_command

from fairseq_dynfusion import TextTools, TextTranslator
from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.fusion import FUSIONS
from fairseq_dynfusion.fusion.gated import GatedFusion
from fairseq_dynfusion.nn.vocabulary_subset import VocabularySubset
from fairseq_dynfusion.search.shortlist import Shortlist
from fairseq_dynfusion.shortlisting import build_shortlist

ARCH = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS}"
TEXT = "\tka\n" + "".join(f"{i}\t{word}\n" for i, word in enumerate(toy.WORDS))


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    data = toy.write_dictionaries(tmp_path_factory.mktemp("shortlist"))
    lm = toy.save_lm(data / "lm", toy.WORDS[:0:-1])  # in another order, and without one word
    model, _, cfg = toy.build_model(data, f"{ARCH} --fusion none")
    baseline = toy.save_checkpoint(model, cfg, data / "baseline.pt")
    return lambda method: toy.build_model(
        data, f"{ARCH} --fusion {method} --fusion-lm {lm} --init-from {baseline}"
    )[:2]


@pytest.fixture(scope="module")
def shortlist_path(toy_data, tmp_path_factory):
    path = tmp_path_factory.mktemp("learnt") / "shortlist.txt"
    run_command(
        "dynfusion",
        "shortlist --frequent 0 --best 1 --data",
        toy_data / "translation",
        "--out",
        path,
    )
    return path


def build_dictionaries():
    return toy.build_dictionary(map(str, range(len(toy.WORDS)))), toy.build_dictionary(toy.WORDS)


@pytest.mark.parametrize("method", ["none", *FUSIONS, "a method without takes_columns"])
@torch.no_grad()
def test_subset_scores_equal_renormalized_full_scores(build, method, monkeypatch):
    if " " in method:
        monkeypatch.setattr(GatedFusion, "takes_columns", False)
    model, task = build("gated" if " " in method else method)
    model = toy.build_search_model(model, task)
    ids, tokens = torch.tensor([0, 1, 2, 3, 4, 7, 8, 13]), torch.full((4,), 2)
    memory, state = model.start_search(toy.build_batch(task)["net_input"]["src_tokens"])
    expected = model.search_step(tokens, state, memory, 1.0)[0][:, ids].log_softmax(1)
    actual = model.search_step(tokens, state, memory, 1.0, VocabularySubset(ids))[0]
    torch.testing.assert_close(actual, expected)


@torch.no_grad()
def test_shallow_fusion_scores_are_unchanged_by_subset(build):
    model, task = build("gated")
    model = toy.build_search_model(model, task, shallow_weight=0.4, ilm_weight=0.2)
    ids, tokens = torch.tensor([0, 1, 2, 3, 9]), torch.full((4,), 2)
    memory, state = model.start_search(toy.build_batch(task)["net_input"]["src_tokens"])
    actual = model.decoder.step(tokens, state, memory, VocabularySubset(ids))[0].shallow_scores
    torch.testing.assert_close(
        actual, model.decoder.step(tokens, state, memory)[0].shallow_scores[:, ids]
    )


def test_alignment_recovers_toy_lexicon(shortlist_path):
    entries = dict(line.split("\t") for line in shortlist_path.read_text().splitlines())
    assert entries == {"": "", **{str(i): word for i, word in enumerate(toy.WORDS)}}


def test_existing_file_is_not_overwritten(toy_data, shortlist_path):
    with pytest.raises(InputError, match="--overwrite"):
        build_shortlist(toy_data / "translation", shortlist_path)


def test_shortlist_preserves_output_in_each_interface(toy_data, toy_model, shortlist_path):
    data, model = toy_data / "translation", toy_model("dynamic")
    decode = "fairseq-generate", data, "--path", model, "--batch-size 1 --beam 2"
    expected, actual = (
        run_command(*decode),
        run_command(*decode, build_override_arguments(shortlist=shortlist_path)),
    )
    assert actual.hypotheses == expected.hypotheses
    assert all(
        restricted > unrestricted - 1e-4
        for restricted, unrestricted in zip(actual.scores, expected.scores)
    )
    text = (toy_data / "text" / "test.src").read_text()
    flags = "translate --tokenizer space --beam 2 --early-stop --precision int8 --shortlist"
    output = run_command(
        "dynfusion", flags, shortlist_path, "--model", model, "--data", data, stdin=text
    )
    assert output.stdout.splitlines() == expected.hypotheses


def test_unlisted_token_is_not_generated(toy_data, toy_model, tmp_path):
    data, tools = toy_data / "translation", TextTools(tokenizer="space")
    translator = TextTranslator(toy_model("gated"), data, tools=tools, beam=1)
    rarest = translator.ensemble.target_dictionary.symbols[4 + len(toy.WORDS) - 1]
    source = str(toy.WORDS.index(rarest))
    (tmp_path / "list").write_text(TEXT.replace(f"\t{rarest}\n", "\tkiku\n"))
    assert translator.translate([source]) == [rarest]
    assert rarest not in translator.translate([source], shortlist=tmp_path / "list")[0].split()


def test_lm_domain_tokens_are_allowed(tmp_path):
    words = [f"w{i}" for i in range(100)]
    data = toy.write_dictionaries(tmp_path, words)
    unigrams = [f"{-0.4 if w == 'w77' else -4}\t{w}" for w in ("<unk>", "<s>", *words)]
    lines = ["\\data\\", "ngram 1=103", "", "\\1-grams:", *unigrams, "-1\t</s>", "", "\\end\\"]
    (tmp_path / "lm.arpa").write_text("\n".join(lines) + "\n")
    (tmp_path / "list").write_text("0\tw1 w2\n")
    model, task, _ = toy.build_model(data, f"{ARCH} --fusion none", init_std=0.1)
    settings = {"shallow_lm": tmp_path / "lm.arpa", "shallow_weight": 1.0}
    generator = toy.build_generator(
        task, [model], settings | {"shortlist": tmp_path / "list"}, beam=1
    )
    best = generator.generate([model], toy.build_batch(task))[0][0]["tokens"]
    assert task.target_dictionary[best[0]] == "w77"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        gzip.compress(TEXT.replace("\n", " \n\n").encode(), mtime=0),
    ],
    ids=["clean", "from Windows", "compressed, with stray spaces"],
)
def test_file_variants_parse_equally(content, tmp_path):
    (tmp_path / "list").write_bytes(content)
    source, target = build_dictionaries()
    allowed = (
        Shortlist(tmp_path / "list", source, target)
        .get_allowed_tokens(torch.tensor([[7, 9, 2]]))
        .unique()
    )
    assert [target[i] for i in allowed[4:]] == ["ka", "kaki", "saka"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "lists no target token"),
        ("ka 0 0.98\n", "line 1: a shortlist has a source token, a tab"),
        ("ka\t0\nki\t1\n", "for the other direction"),
    ],
)
def test_invalid_files_are_rejected(text, cause, tmp_path):
    (tmp_path / "list").write_text(text)
    with pytest.raises(InputError, match=cause):
        Shortlist(tmp_path / "list", *build_dictionaries())


def test_low_coverage_is_rejected(toy_data, toy_model, tmp_path):
    (tmp_path / "list").write_text("".join(f"{i}\tka\n" for i in range(len(toy.WORDS))))
    decode = "fairseq-generate", toy_data / "translation", "--path", toy_model("gated")
    assert "allows only" in get_error_message(
        *decode, build_override_arguments(shortlist=tmp_path / "list")
    )

"""``dynfusion translate`` and ``TextTranslator``, against fairseq's own commands."""

import io
import json
import math
import os
import shutil
import sys
import threading

import pytest
import torch
import toy
from commands import get_error_message, run_command
from prepared_toy import (
    BASELINE_FLAGS,
    SENTENCES,
    get_partially_trained_models,
    prepare_japanese_data,
    prepare_toy_data,
    read_raw_lines,
    run_generate,
    save_untrained_model,
)

from fairseq_dynfusion import DecodingConfig, InputError, TextTranslator
from fairseq_dynfusion.decoding.builder import build_pipeline
from fairseq_dynfusion.decoding.ensemble import CheckpointEnsemble
from fairseq_dynfusion.decoding.pipeline import Hypothesis
from fairseq_dynfusion.inference.lexicon import read_lexicon
from fairseq_dynfusion.inference.streaming import translate_stream

STOCK = {
    "lstm": f"--arch lstm {toy.TINY_FLAGS} --decoder-out-embed-dim 16",
    "transformer": f"--arch transformer {toy.TINY_FLAGS} --encoder-layers 1 --decoder-layers 1 "
    "--encoder-ffn-embed-dim 16 --decoder-ffn-embed-dim 16",
}


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    return get_partially_trained_models(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def translator(system):
    return TextTranslator(system.gated, system.data, cpu=True)


def build_command(system, *flags):
    return "dynfusion", "translate --cpu", ["--model", system.gated, "--data", system.data], *flags


def assert_agrees(translator, expected, data):
    best = [actual[0] for actual in translator.nbest(read_raw_lines(data, "test.src"), 1)]
    assert [one.text for one in best] == expected.hypotheses
    assert [one.score for one in best] == pytest.approx(expected.scores, abs=1e-4)


@pytest.mark.parametrize(
    ("members", "settings"),
    [
        (["gated"], {}),
        (["gated"], {"beam": 3, "lenpen": 1.6, "shallow_weight": 0.3, "ilm_weight": 0.2}),
        (["plain", "gated"], {"shallow_lm": True, "lenpen": -0.5, "unkpen": math.inf}),
    ],
)
def test_output_matches_fairseq_generate(system, members, settings):
    paths = [str(getattr(system, name)) for name in members]
    decoding = DecodingConfig(
        **{**settings, "shallow_lm": system.lm if "shallow_lm" in settings else None}
    )
    expected = run_generate(system.data, ":".join(paths), decoding.get_fairseq_flags())
    assert_agrees(
        TextTranslator(paths, system.data, settings=decoding, cpu=True), expected, system.data
    )


@pytest.mark.parametrize("arch", STOCK)
def test_stock_models_translate_and_score_as_in_fairseq(system, tmp_path, arch):
    model = save_untrained_model(system.data, STOCK[arch], tmp_path / "stock.pt")
    paths = f"{model}:{system.plain}"
    translator_under_test = TextTranslator(paths, system.data, max_length=9, cpu=True)
    assert_agrees(
        translator_under_test, run_generate(system.data, paths, "--max-len-b 9"), system.data
    )
    scores = translator_under_test.score(
        read_raw_lines(system.data, "test.src"), read_raw_lines(system.data, "test.tgt")
    )
    expected = run_generate(system.data, paths, "--score-reference").scores
    assert [one.total / one.tokens for one in scores] == pytest.approx(expected, abs=1e-4)


def test_each_input_line_gives_one_output_line(system, translator):
    messy = "\ufeff1 2 3\r\n\r\n \u3000\n4\u20285\r6 7\n</s> 1\n8"
    clean = ["1 2 3", "", "", "4 5 6 7", "</s> 1", "8"]
    alone = [translator.translate([line])[0] for line in clean]
    assert [bool(line) for line in alone] == [bool(line) for line in clean]
    assert run_command(*build_command(system), stdin=messy).stdout == "".join(
        line + "\n" for line in alone
    )


def test_empty_input_gives_empty_output(system, translator):
    assert run_command(*build_command(system)).stdout == ""
    assert translator.translate([]) == translator.score([], []) == []


def test_piped_line_is_translated_without_buffering(translator, monkeypatch):
    (translator_under_test, typed), (shown, answers) = os.pipe(), os.pipe()
    with open(translator_under_test) as stdin, open(shown) as screen, open(answers, "w") as out:
        monkeypatch.setattr(sys, "stdin", stdin)
        thread = threading.Thread(target=translate_stream, args=(translator, "-", out), daemon=True)
        expected = translator.translate(SENTENCES[:2])
        thread.start()
        give_up = threading.Timer(60, os.write, (answers, b"no answer\n" * 2))
        give_up.start()
        received = []
        for line in SENTENCES[:2]:
            os.write(typed, f"{line}\n".encode())
            received.append(screen.readline().strip())
        give_up.cancel()
        os.close(typed)
        thread.join()
    assert received == expected


def test_order_is_preserved_across_chunks_and_batches(system, translator, tmp_path, monkeypatch):
    monkeypatch.setattr("fairseq_dynfusion.inference.streaming.CHUNK_SIZE", {"cpu": 4})
    (tmp_path / "in").write_text("\n".join(SENTENCES))
    small, out = TextTranslator(system.gated, system.data, batch_size=3, cpu=True), io.StringIO()
    translate_stream(small, tmp_path / "in", out, nbest=2)
    rows = [line.split(" ||| ")[:2] for line in out.getvalue().splitlines()]
    expected = enumerate(translator.nbest(SENTENCES, 2))
    assert rows == [[str(i), text] for i, nbest in expected for text, _, _ in nbest]


def test_scores_separate_translator_and_lm(system):
    sources, targets = (
        read_raw_lines(system.data, "test.src"),
        read_raw_lines(system.data, "test.tgt"),
    )
    plain = TextTranslator(
        system.plain, system.data, shallow_lm=system.lm, shallow_weight=0.3, cpu=True
    )
    scores = plain.score(sources, targets)
    baseline = run_generate(system.data, system.plain, "--score-reference").scores
    assert [one.translator / one.tokens for one in scores] == pytest.approx(baseline, abs=1e-4)
    assert [one.total for one in scores] == pytest.approx(
        [one.translator + 0.3 * one.shallow_lm for one in scores], abs=1e-4
    )
    fused = TextTranslator(system.gated, system.data, cpu=True).score(sources, targets)
    assert [one.lm for one in fused] == pytest.approx([one.shallow_lm for one in scores], abs=1e-4)
    assert scores[0].lm is fused[0].shallow_lm is None


def test_json_scores_match_search_scores(system):
    flags = "--json --nbest 2 --ilm-weight 0.2 --shallow-weight 0.3"
    records = list(
        map(
            json.loads,
            run_command(*build_command(system, flags), stdin="1 2\n\n").stdout.splitlines(),
        )
    )
    assert [record["line"] for record in records] == [1, 1, 2]
    for record in records[:2]:
        assert record["total"] / record["tokens"] == pytest.approx(record["score"], abs=1e-4)
    assert records[2]["text"] == "" and records[2]["total"] is None


def test_overlong_line_is_reported_and_others_are_translated(system, translator):
    lines = ["1 2", "1" * 100_000, "1 " * 1024, "3"]
    output = run_command(*build_command(system), stdin="\n".join(lines), check=False)
    first, last = translator.translate(["1 2", "3"])
    assert output.exit_code == 1 and output.stdout == f"{first}\n\n\n{last}\n"
    assert "line 2 is left empty" in output.log and "100,000 characters" in output.log
    assert "line 3 is left empty" in output.log and "1,024 tokens" in output.log
    with pytest.raises(InputError, match="sentence 2.*split it"):
        translator.translate(lines)


def test_long_sentences_and_wide_beams(translator, tmp_path):
    long = " ".join(str(i % 12) for i in range(1000))
    assert translator.translate([long], beam=2)[0]
    data = toy.write_dictionaries(tmp_path, [f"w{i}" for i in range(300)])
    model, _, cfg = toy.build_model(data, BASELINE_FLAGS)
    ensemble = CheckpointEnsemble(toy.save_checkpoint(model, cfg, tmp_path / "model.pt"), data)
    (actual,) = build_pipeline(ensemble, DecodingConfig(beam=100, max_length=4)).translate([[4, 5]])
    assert len({hypothesis.ids for hypothesis in actual}) == 100
    with pytest.raises(InputError, match="too much memory with --beam 100"):
        translator.translate([long], beam=100)


def test_output_is_complete_or_named_partial(system, translator, tmp_path):
    (tmp_path / "in").write_bytes(b"1 2\n\xff\n")
    flags = ["--input", tmp_path / "in", "--output", tmp_path / "out"]
    assert "line 2: not UTF-8" in get_error_message(*build_command(system, flags))
    assert not (tmp_path / "out").exists()
    assert (tmp_path / "out.partial").read_text().splitlines() == translator.translate(["1 2"])
    (tmp_path / "out").write_text("mine")
    assert "--overwrite" in get_error_message(*build_command(system, flags))
    assert (tmp_path / "out").read_text() == "mine"


def test_replace_unk_copies_the_word_that_fairseq_aligns(tmp_path):
    data = prepare_toy_data(tmp_path, max_words=8)
    model = save_untrained_model(data, BASELINE_FLAGS, tmp_path / "model.pt")
    settings = {"unkpen": -2, "max_length": 5}
    aligned = run_generate(
        data, model, DecodingConfig(**settings).get_fairseq_flags(), "--print-alignment"
    )
    sources, copies, entries = read_raw_lines(data, "test.src"), [], []
    lexicon = {str(i): f"word {i}" for i in range(6)}
    for source, text, (pairs,) in zip(sources, aligned.hypotheses, aligned.get_fields("A")):
        attended = [source.split()[int(pair.split("-")[0])] for pair in pairs.split()]
        words = list(zip(text.split(), attended))
        copies.append(" ".join(a if w == "<unk>" else w for w, a in words))
        entries.append(" ".join(lexicon.get(a, a) if w == "<unk>" else w for w, a in words))
    assert aligned.hypotheses != copies != entries
    for options, expected in (({"replace_unk": True}, copies), ({"lexicon": lexicon}, entries)):
        translator = TextTranslator(model, data, cpu=True, **options, **settings)
        assert translator.translate(sources) == expected


@pytest.mark.parametrize("subword", ["none", "bpe", "sentencepiece"])
def test_oov_name_is_copied_into_detokenized_japanese(tmp_path, monkeypatch, subword):
    model, data = prepare_japanese_data(tmp_path, subword=subword, subword_size=30)
    translator = TextTranslator(model, data, replace_unk=True, cpu=True)
    vocabulary = translator.ensemble.target_dictionary
    ids = (vocabulary.unk(), *map(vocabulary.index, translator.target.encode("に行った。")))
    inside_name = len(translator.source.encode("I went to Zanzibar")) - 1
    actual = [[Hypothesis(ids, 0.0, [inside_name] * len(ids))]]
    monkeypatch.setattr(type(translator.get_pipeline()), "translate", lambda *arguments: actual)
    assert translator.translate(["I went to Zanzibar."]) == ["Zanzibarに行った。"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\ufeffcat\t猫\r\n\r\ncat ねこ\nNY New York", {"cat": "猫", "NY": "New York"}),
        ('"cat"\t"猫"\n"\t「\n', {"cat": "猫", '"': "「"}),
        ("cat ねこ 0.1\ncat 猫 0.9\ndog 犬 1e-3\n", {"cat": "猫", "dog": "犬"}),
        ("New York\tニューヨーク\nNew\t新しい\n", {"New York": "ニューヨーク", "New": "新しい"}),
    ],
)
def test_lexicon_files(tmp_path, text, expected):
    (tmp_path / "lexicon").write_bytes(text.encode())
    assert read_lexicon(tmp_path / "lexicon") == expected


@pytest.mark.parametrize("text", ["", "cat,Katze", "cat\tKatze\tnoun", "from to p\ncat Katze 0.9"])
def test_unsupported_lexicon_layout_is_rejected(tmp_path, text):
    (tmp_path / "lexicon").write_text(text)
    with pytest.raises(InputError, match="is empty|line [12]"):
        read_lexicon(tmp_path / "lexicon")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beam": 0}, "--beam is 0"),
        ({"lenpen": math.nan}, "--lenpen is nan"),
        ({"lenpenalty": 1}, "unknown setting 'lenpenalty'"),
        ({"shallow_weight": 0.3}, "has no language model"),
        ({"precision": "fp8"}, "--precision"),
        ({"settings": __file__}, "is not JSON"),
    ],
)
def test_invalid_settings_are_rejected(system, options, message):
    with pytest.raises(InputError, match=message):
        TextTranslator(system.plain, system.data, **options)


def test_errors_name_the_wrong_file(system, tmp_path, tmp_path_factory):
    with pytest.raises(InputError, match="is a language model"):
        TextTranslator(system.lm, system.data)
    with pytest.raises(InputError, match="dictionary is not the one"):
        TextTranslator(system.plain, prepare_toy_data(tmp_path, max_words=8))
    reordered = toy.write_dictionaries(tmp_path / "other", toy.WORDS[::-1])
    with pytest.raises(InputError, match="which differs"):
        CheckpointEnsemble(
            save_untrained_model(system.data, STOCK["lstm"], tmp_path / "stock.pt"), reordered
        )
    pieces = get_partially_trained_models(tmp_path_factory.getbasetemp(), "bpe")
    with pytest.raises(InputError, match="--bpe"):
        TextTranslator(pieces.plain, shutil.copytree(pieces.data / "translation", tmp_path / "bin"))


@pytest.mark.parametrize("option", ["adaptive_softmax_cutoff", "decoder_attention"])
def test_stock_checkpoint_options_are_not_evaluated(system, tmp_path, option):
    path = save_untrained_model(system.data, STOCK["lstm"], tmp_path / "stock.pt")
    state = torch.load(path, weights_only=False)
    setattr(state["cfg"]["model"], option, f"open({str(tmp_path / 'ran')!r}, 'w')")
    torch.save(state, path)
    with pytest.raises(InputError, match="might run as Python code"):
        TextTranslator(path, system.data)
    assert not (tmp_path / "ran").exists()


def test_table_as_input_is_rejected_before_any_output(translator, tmp_path):
    (tmp_path / "input.txt").write_text("The cat slept.\t猫が寝た。\nThe dog ran.\t犬が走った。\n")
    with pytest.raises(InputError, match=r"input\.txt is a table"):
        translate_stream(translator, tmp_path / "input.txt", out := io.StringIO())
    assert out.getvalue() == ""

"""The commands of docs/models.md, on tiny models in the published layouts."""

import argparse
import contextlib
import io
import json
import math
import re
import shlex
import shutil
import sys
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import published_models
import pytest
import torch
from commands import CommandResult
from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq_cli import generate, interactive
from fairseq_cli.preprocess import _make_dataset
from published_models import MAX_LENGTH, TEXT

from fairseq_dynfusion import InputError, TextTranslator
from fairseq_dynfusion.adapting import workflow
from fairseq_dynfusion.adapting.corpus import encode_pairs
from fairseq_dynfusion.adapting.fine_tuning import fine_tune
from fairseq_dynfusion.adapting.training import Trainer
from fairseq_dynfusion.checkpoint.files import read_checkpoint
from fairseq_dynfusion.cli import main
from fairseq_dynfusion.cli.model_options import add_model_arguments, get_model_options

MANUAL = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
WMT19_CHANNEL = "wmt19.de-en.joined-dict.ensemble"
# The section of the manual: the builder, the target text, and the channel unless it is the model.
MODELS = {
    "M2M-100": (published_models.build_m2m100, "ja", None),
    "NLLB-200": (published_models.build_nllb200, "ja", None),
    "mBART-50": (published_models.build_mbart50, "ja", None),
    "IndicTrans2": (
        published_models.build_indictrans2,
        "hi",
        ("indic-en/model/checkpoint_best.pt", "indic-en/final_bin"),
    ),
    "JParaCrawl": (
        published_models.build_jparacrawl,
        "ja",
        ("pretrained_model_jaen/base.pretrain.pt", "pretrained_model_jaen"),
    ),
    "WMT19": (published_models.build_wmt19, "de", (f"{WMT19_CHANNEL}/model1.pt", WMT19_CHANNEL)),
}
SOURCES = TEXT["en"][::4]  # with a decomposed accent and a zero-width space
SEARCH = ["--beam", 2, "--max-length", MAX_LENGTH, "--cpu"]


def read_documented_flags(section):
    block = re.search(rf"## {section}\n.*?```sh\n(.*?)```", MANUAL, re.DOTALL)[1]
    assignments, _, command = block.partition("dynfusion translate")
    command = command.replace("$W", assignments.removeprefix("W=").strip()).replace("\\\n", "")
    words = shlex.split(command)
    return dict(zip(words[::2], words[1::2]))


def write_lines(path, lines):
    Path(path).write_text("".join(f"{line}\n" for line in lines))


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    """Maps a section to its model, which is built on first use."""
    cache = {}

    def get_download(section):
        if section not in cache:
            (build, lang, channel), root = MODELS[section], tmp_path_factory.mktemp("published")
            forward, backward = build(root)
            flags = read_documented_flags(section)
            write_lines(root / flags.pop("--input"), SOURCES)
            write_lines(root / "reference.txt", TEXT[lang][::4])
            write_lines(root / "mono.txt", TEXT[lang])
            model, data = ["--model", flags.pop("--model")], [x for p in flags.items() for x in p]
            channel = [
                "--channel-model",
                *([channel[0], "--channel-data", channel[1]] if channel else model[1:]),
            ]
            cache[section] = SimpleNamespace(
                root=root,
                lang=lang,
                forward=forward,
                backward=backward,
                flags=flags,
                model=[*model, *data],
                data=data,
                channel=channel,
            )
        return cache[section]

    return get_download


@pytest.fixture
def download(request, downloads):
    with contextlib.chdir((download := downloads(request.param)).root):
        yield download


@pytest.fixture
def dynfusion(capsys):
    def run_command(*arguments, exit_status=0):
        """Return standard output, or standard error if the command is expected to fail."""
        actual_status, output = main(list(map(str, arguments))), capsys.readouterr()
        assert actual_status == exit_status, output.err
        return output.err if exit_status else output.out

    return run_command


def select_models(*sections):
    return pytest.mark.parametrize("download", sections or MODELS, indirect=True)


def translate(dynfusion, *flags):
    output = dynfusion("translate", *flags, "--input", "input.txt", "--json", *SEARCH)
    return list(map(json.loads, output.splitlines()))


@select_models()
def test_lm_weight_zero_gives_fairseq_output(download, dynfusion):
    dynfusion("lm", *download.data, "--mono", "mono.txt", "--out", "lm.arpa", "--workers", 1)
    expected = [download.forward.translate(line)[1] for line in SOURCES]
    for weight in (0, 0.5):
        lm = "--shallow-lm", "lm.arpa", "--shallow-weight", weight
        actual = [row["score"] for row in translate(dynfusion, *download.model, *lm)]
        assert (actual == pytest.approx(expected, abs=1e-4)) == (weight == 0)


@select_models("M2M-100")
def test_lm_of_another_target_language_is_rejected(download, dynfusion):
    lm = "--mono mono.txt --out ja.arpa --workers 1"
    dynfusion("lm", *download.data, *lm.split())
    flags = [{"ja": "de"}.get(flag, flag) for flag in download.model]
    error = dynfusion("translate", *flags, "--shallow-lm", "ja.arpa", "--cpu", exit_status=1)
    assert "ja.arpa looks like ja" in error


@select_models()
def test_rerank_features_equal_fairseq_scores(download, dynfusion):
    targets = TEXT[download.lang][2::4]
    write_lines("nbest.txt", [f"{i} ||| {x} ||| f= 0 ||| 0" for i, x in enumerate(targets)])
    dev = "--dev-nbest nbest.txt --dev-input input.txt --dev-ref reference.txt --workers 1"
    files = "--nbest nbest.txt --input input.txt --output-nbest scored.txt --cpu"
    dynfusion("rerank", *download.model, *download.channel, *dev.split(), *files.split())
    lines = Path("scored.txt").read_text().splitlines()
    for line, source, target in zip(lines, SOURCES, targets, strict=True):
        actual = [float(re.search(rf"{name}= (\S+)", line)[1]) for name in ("model1", "channel")]
        expected = download.forward.score(source, target), download.backward.score(target, source)
        assert actual == pytest.approx(expected, abs=1e-3)


@select_models()
def test_tune_inspect_and_score(download, dynfusion):
    files = "--input", "input.txt", "--ref", "reference.txt"
    grid = "--lenpens", 0.5, "--workers", 1, "--out", "settings.json"
    dynfusion("tune", *download.model, *files, *SEARCH, *grid)
    dynfusion("inspect", *download.model, *files, *SEARCH, "--out", "report.html")
    assert TEXT[download.lang][8] in Path("report.html").read_text()
    write_lines("subwords.txt", map(download.forward.encode_target, TEXT[download.lang][::4]))
    output = dynfusion("score", *download.data, *files[2:], "--hyp", "subwords.txt", "--json")
    assert json.loads(output)["systems"][0]["chrf"] == pytest.approx(100)


@select_models()
def test_moved_adapted_directory_translates_alike(download, dynfusion, tmp_path):
    options = "--mono", "mono.txt", "--workers", 1, "--cpu", "--out", "adapted"
    dynfusion("adapt", *download.model, *download.channel, *options)
    moved = shutil.move("adapted", tmp_path / "moved")
    lm = "--shallow-lm", *Path(moved).rglob("lm1.arpa"), "--shallow-weight", 0.2
    expected = translate(dynfusion, *download.model, *download.channel, *lm, "--ilm-weight", 0.2)
    shutil.copy("input.txt", tmp_path)
    with contextlib.chdir(tmp_path):
        assert translate(dynfusion, "--model", "moved") == expected
    if source := download.flags.get("--source-lang"):
        reverse = "--source-lang", download.flags["--target-lang"], "--target-lang", source
        error = dynfusion("translate", "--model", moved, *reverse, "--cpu", exit_status=1)
        assert re.search("was adapted for|is needed here for", error)


@pytest.mark.parametrize("download", ["M2M-100", "mBART-50"], indirect=True)
def test_multilingual_model_is_fine_tuned_with_its_tags(download, tmp_path, training_commands):
    parser = argparse.ArgumentParser()
    add_model_arguments(parser, "")
    args = parser.parse_args([*download.model, "--cpu"])
    original = TextTranslator(args.model, args.data, **get_model_options(args))
    source, target = TEXT["en"][5], TEXT[download.lang][5]
    pairs, flags = encode_pairs(original, [(source, target)]), ["--log-format", "json"]
    paths = fine_tune(original.ensemble, pairs, 5, Trainer(tmp_path), flags=flags)
    fine_tuned = TextTranslator(paths, args.data, **get_model_options(args))
    (before,), (after,) = (model.score([source], [target]) for model in (original, fine_tuned))
    logged_bits = float(training_commands.result.get_logged_values("valid_nll_loss")[-1])
    assert -after.total / after.tokens / math.log(2) == pytest.approx(logged_bits, abs=2e-3)
    assert after.total > before.total


@pytest.mark.parametrize("download", ["M2M-100"], indirect=True)
def test_multilingual_model_is_its_own_reverse_model(download, dynfusion, tmp_path, monkeypatch):
    def interrupt_training(search, translator, *arguments):
        trained.append((translator.ensemble.paths, translator.data.languages))
        raise KeyboardInterrupt

    trained = []
    monkeypatch.setattr(workflow, "MIN_ACCURACY", 0)  # the model is untrained
    monkeypatch.setattr(workflow.FineTuningSearch, "run_rounds", interrupt_training)
    rows = [f"{source}\t{target}" for source, target in zip(TEXT["en"], TEXT[download.lang])]
    write_lines(tmp_path / "dev.tsv", rows[:3])
    write_lines(tmp_path / "memory.tsv", rows[3:])
    files = "--valid", tmp_path / "dev.tsv", "--parallel", tmp_path / "memory.tsv"
    options = "--workers", 1, "--cpu", "--out", tmp_path / "adapted"
    dynfusion("adapt", *download.model, *files, *options, exit_status=130)
    assert trained == [(download.model[1:2], ("ja", "en"))]


def binarize(download, directory, implementation):
    """Write a data directory as fairseq-preprocess would, with the download's dictionaries."""
    task, flags = download.forward.task, download.flags
    shutil.copytree(flags["--data"], directory, ignore=shutil.ignore_patterns("*.pt"))
    languages = flags["--source-lang"], flags["--target-lang"]
    labels = ("SRC", "TGT") if (directory / "dict.SRC.txt").exists() else languages
    args = Namespace(
        dataset_impl=implementation, destdir=directory, source_lang=labels[0], target_lang=labels[1]
    )
    sides = (
        (task.source_dictionary, map(download.forward.encode_source, SOURCES)),
        (task.target_dictionary, map(download.forward.encode_target, TEXT[download.lang][::4])),
    )
    for label, (dictionary, lines) in zip(labels, sides):
        write_lines(directory / f"text.{label}", lines)
        _make_dataset(dictionary, str(directory / "text"), "train", label, args, 1)
    return labels


@pytest.mark.parametrize(
    "download, implementation, task_flags",
    [
        ("M2M-100", "mmap", "--lang-pairs en-ja --fixed-dictionary m2m100/model_dict.128k.txt"),
        (
            "NLLB-200",
            "lazy",
            "--lang-pairs eng_Latn-jpn_Jpan --fixed-dictionary nllb200/dictionary.txt "
            "--langs deu_Latn,eng_Latn,jpn_Jpan",
        ),
        ("mBART-50", "cached", "--lang-pairs en_XX-ja_XX --lang-dict mbart50.ft.nn/ML50_langs.txt"),
        ("IndicTrans2", "raw", ""),
        ("JParaCrawl", "cached", ""),
        ("WMT19", "raw", ""),
    ],
    indirect=["download"],
    ids=list(MODELS),
)
def test_shortlist_and_fairseq_generate(
    download, implementation, task_flags, dynfusion, tmp_path, monkeypatch
):
    source, target = binarize(download, data := tmp_path / "data", implementation)
    languages = [
        x for flag in ("--source-lang", "--target-lang") for x in (flag, download.flags[flag])
    ]
    dynfusion(
        "shortlist",
        "--data",
        data,
        *languages,
        "--frequent",
        5,
        "--out",
        tmp_path / "shortlist.txt",
    )
    rows = translate(dynfusion, *download.model, "--shortlist", tmp_path / "shortlist.txt")
    assert len(rows) == len(SOURCES)

    lm = tmp_path / "lm.arpa"
    dynfusion("lm", *download.data, "--mono", "mono.txt", "--out", lm, "--workers", 1)
    overrides = {"shallow_lm": str(lm), "shallow_weight": 0}
    if task_flags:  # a multilingual model is its own channel
        overrides |= {"channel_model": download.model[1], "channel_weight": 0}
    flags = f"{data} -s {source} -t {target} --path {download.model[1]} --gen-subset train --cpu "
    flags += f"--dataset-impl {implementation} --beam 2 --max-len-b {MAX_LENGTH} --num-workers 0 "
    flags += task_flags and f"{published_models.TAGS} {task_flags} --lenpen 1"
    argv = ["fairseq-generate", *flags.split(), "--model-overrides", repr(overrides)]
    monkeypatch.setattr(sys, "argv", argv)
    args = options.parse_args_and_arch(options.get_generation_parser())
    generate._main(convert_namespace_to_omegaconf(args), output := io.StringIO())
    actual = CommandResult(0, output.getvalue(), "").scores
    assert actual == pytest.approx([download.forward.translate(x)[1] for x in SOURCES], abs=1e-4)


@pytest.mark.parametrize(
    "download, changes, cause",
    [
        ("NLLB-200", {"--target-lang": "ja"}, "knows deu_Latn, eng_Latn, jpn_Jpan, and not"),
        ("M2M-100", {"--target-lang": None}, "--source-lang and --target-lang"),
        ("IndicTrans2", {"--target-lang": "hi"}, "has no language tag hi"),
        ("IndicTrans2", {"--source-lang": None, "--target-lang": None}, "needs language tags"),
    ],
    indirect=["download"],
)
def test_unknown_direction_is_rejected(download, changes, cause, dynfusion):
    flags = [x for pair in (download.flags | changes).items() if pair[1] for x in pair]
    assert cause in dynfusion("translate", *download.model[:2], *flags, "--cpu", exit_status=1)


@select_models("JParaCrawl")
def test_only_an_explicit_user_dir_is_imported(download, dynfusion, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (user_directory := tmp_path / "lab_architectures").mkdir()
    (user_directory / "__init__.py").write_text(
        "from fairseq.models import register_model_architecture\n"
        "register_model_architecture('transformer', 'transformer_lab')(lambda args: None)\n"
    )
    state = read_checkpoint(download.model[1])
    state["args"].arch, state["args"].user_dir = "transformer_lab", str(user_directory)
    torch.save(state, tmp_path / "model.pt")
    flags = "--model", tmp_path / "model.pt", *download.data
    assert "with --user-dir" in dynfusion("translate", *flags, "--cpu", exit_status=1)
    assert "lab_architectures" not in sys.modules
    actual = translate(dynfusion, *flags, "--user-dir", user_directory)
    assert actual == translate(dynfusion, *download.model)


@select_models("JParaCrawl")
def test_constraints_use_the_target_subword_model(download, capsys, tmp_path):
    def run_interactive(subword_model):
        flags = f"{download.flags['--data']} -s en -t ja --path {download.model[1]} --cpu "
        flags += f"--bpe sentencepiece --sentencepiece-model {subword_model} --constraints "
        flags += f"--input {tmp_path}/input.tsv --max-len-b 12"
        parser = options.get_interactive_generation_parser()
        interactive.main(options.parse_args_and_arch(parser, flags.split()))
        return CommandResult(0, capsys.readouterr().out, "")

    write_lines(tmp_path / "input.tsv", [f"{SOURCES[0]}\t学校"])
    subword_model = download.flags["--sentencepiece-model"]
    output = run_interactive(subword_model)
    assert output.get_fields("S") == [[download.forward.encode_source(SOURCES[0])]]
    assert (
        output.get_fields("C")[0][0].replace(" ", "") == "学校"
    )  # with no ▁, as inside a sentence
    assert "学校" in output.get_fields("D")[0][1]
    with pytest.raises(InputError, match=r"write \{lang\}"):
        run_interactive(subword_model.replace("{lang}", "en"))

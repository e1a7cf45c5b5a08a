"""``dynfusion adapt``, on a toy domain whose word order the translator has never seen."""

import json
import random
import shutil
from pathlib import Path

import pytest
import sacrebleu
import toy
from commands import get_error_message, run_command
from prepared_toy import BASELINE_FLAGS, get_partially_trained_models, get_reverse_model

from fairseq_dynfusion import InputError, Inspector, TextTranslator, adapt
from fairseq_dynfusion.text.binarized import read_sentences, read_vocabulary


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return get_partially_trained_models(tmp_path_factory.getbasetemp())


def write_domain(directory):
    """Write a corpus in which word ``i`` is followed by word ``i + 1`` or ``i + 2``."""
    rng, size = random.Random(0), len(toy.WORDS)
    rows = set()
    while len(rows) < 600:
        row = [rng.randrange(size)]
        for _ in range(rng.randint(3, 6)):
            row.append((row[-1] + rng.choice([1, 2])) % size)
        rows.add(tuple(row))
    rows = rng.sample(sorted(rows), len(rows))
    for name, part in {"dev": rows[:60], "test": rows[60:140], "mono": rows[130:]}.items():
        for side, format_token in (("src", str), ("tgt", toy.WORDS.__getitem__)):
            lines = (" ".join(map(format_token, row)) + "\n" for row in part)
            (directory / f"{name}.{side}").write_text("".join(lines))
    return {"mono": directory / "mono.tgt", "valid": directory / "dev", "test": directory / "test"}


@pytest.fixture(scope="module")
def domain(tmp_path_factory):
    return write_domain(tmp_path_factory.mktemp("domain"))


def read_side(prefix, side):
    return prefix.with_suffix(f".{side}").read_text().splitlines()


def build_flags(model, data, out, **files):
    return ["--model", model, "--data", data, "--out", out] + [
        word for name, path in files.items() for word in (f"--{name}", path)
    ]


@pytest.fixture(scope="module")
def adapted(trained, domain, tmp_path_factory):
    """Run the command, delete its inputs, and return its stdout and its relocated directory."""
    directory = tmp_path_factory.mktemp("adapting")
    model = shutil.copy(trained.plain, directory / "model.pt")
    data = shutil.copytree(trained.data, directory / "data")
    output = run_command(
        "dynfusion", "adapt --cpu --no-train", build_flags(model, data, directory / "out", **domain)
    )
    shutil.rmtree(data)
    model.unlink()
    return output.stdout, (directory / "out").rename(directory / "moved")


def test_reported_gain_matches_relocated_directory(adapted, trained, domain):
    stdout, directory = adapted
    sources, references = (read_side(domain["test"], side) for side in ("src", "tgt"))
    adapted_output = run_command(
        "dynfusion", "translate --cpu --model", directory, stdin="\n".join(sources)
    ).stdout
    plain_output = TextTranslator(trained.plain, trained.data, cpu=True).translate(sources)
    plain_bleu, adapted_bleu = (
        sacrebleu.corpus_bleu(hypotheses, [references], tokenize="none").score
        for hypotheses in (plain_output, adapted_output.splitlines())
    )
    assert adapted_bleu > plain_bleu + 1
    assert f"Gain over plain model: {adapted_bleu - plain_bleu:+.2f} BLEU (p = 0.0" in stdout
    assert (directory / "test" / "adapted.tgt").read_text() == adapted_output


def count_clean_lines(mono_lines, held_out_lines):
    """Count by brute force the lines that neither equal a held-out line nor contain a long one."""
    keys = [line.replace(" ", "") for line in held_out_lines]
    return sum(
        not any(key == text or (len(key) >= 24 and key in text) for key in keys)
        for text in (line.replace(" ", "") for line in mono_lines)
    )


def test_lm_excludes_held_out_sentences(adapted, trained, domain):
    prefixes = (
        domain["valid"],
        domain["test"],
        trained.data / "raw/valid",
        trained.data / "raw/test",
    )
    held_out_lines = [line for prefix in prefixes for line in read_side(prefix, "tgt")]
    expected = count_clean_lines(read_side(domain["mono"], "tgt"), held_out_lines)
    assert expected < 460 and f"from {expected} of 470 lines" in adapted[0]


def test_inspect_needs_only_the_adapted_directory(adapted):
    metrics = json.loads(
        run_command("dynfusion", "inspect --cpu --json --model", adapted[1]).stdout
    )
    assert metrics and Inspector(adapted[1], cpu=True)


def test_missing_file_is_reported(adapted, tmp_path):
    directory = shutil.copytree(adapted[1], tmp_path / "copy")
    (directory / "models" / "lm1.arpa").unlink()
    with pytest.raises(InputError, match="lm1.arpa is missing"):
        TextTranslator(directory)


def test_weights_are_reported_as_untuned_without_a_dev_set(trained, domain, tmp_path):
    arguments = build_flags(trained.plain, trained.data, tmp_path / "out", mono=domain["mono"])
    assert "untuned defaults" in run_command("dynfusion", "adapt --cpu", arguments).stdout
    assert TextTranslator(tmp_path / "out").decoding.shallow_weight == 0.2
    assert "other inputs" in get_error_message("dynfusion", "adapt --cpu --order 3", arguments)


def test_plain_model_is_kept_without_a_dev_gain(trained, domain, tmp_path):
    sources = read_side(domain["valid"], "src")
    plain_output = TextTranslator(trained.plain, trained.data, cpu=True).translate(sources)
    for side, text in (("src", sources), ("tgt", plain_output)):
        (tmp_path / f"dev.{side}").write_text("\n".join(text))
    arguments = build_flags(
        trained.plain, trained.data, tmp_path / "out", lm=trained.lm, valid=tmp_path / "dev"
    )
    assert "gained nothing" in run_command("dynfusion", "adapt --cpu", arguments).stdout
    assert TextTranslator(tmp_path / "out", cpu=True).translate(sources) == plain_output


def test_interrupted_run_resumes_without_retuning(trained, domain, tmp_path, monkeypatch):
    def raise_interrupt(*arguments, **options):
        raise KeyboardInterrupt

    arguments, options = (
        (trained.plain, trained.data, tmp_path / "out"),
        {**domain, "cpu": True, "train": False},
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("fairseq_dynfusion.adapting.cache.translate_stream", raise_interrupt)
        adapt(*arguments, **options)
    with pytest.raises(InputError, match="unfinished"):
        TextTranslator(tmp_path / "out")
    monkeypatch.setattr("fairseq_dynfusion.adapting.stages.tune_ensemble", raise_interrupt)
    assert adapt(*arguments, **options)["kept"] == "adapted"


def test_neural_lm_and_channel_model_are_trained(trained, domain, tmp_path, forked_jobs):
    small_model_flags = ["--decoder-embed-dim", "16", "--max-update", "10"]
    training = {"lm_kind": "neural", "lm_flags": small_model_flags, "train_channel": True}
    out, existing_lm = (
        tmp_path / "out",
        {"lm": trained.lm, "lm_dict": trained.lm.with_name("dict.txt")},
    )
    for name in ("mono.tgt", "test.src", "test.tgt"):
        (tmp_path / name).write_text(domain["mono"].with_name(name).read_text(), "utf-16")
    text = {"mono": tmp_path / "mono.tgt", "test": tmp_path / "test", "encoding": "utf-16"}
    report = adapt(
        trained.plain,
        trained.data,
        out,
        channel_flags=small_model_flags,
        **training,
        **existing_lm,
        **text,
    )
    mono_lines = read_side(domain["mono"], "tgt")
    prefixes = domain["test"], trained.data / "raw/valid", trained.data / "raw/test"
    held_out_lines = [line for prefix in prefixes for line in read_side(prefix, "tgt")]
    held_out_lines += mono_lines[::20]  # the LM's dev set
    assert report["lm"]["kept"] == count_clean_lines(mono_lines, held_out_lines)
    shutil.rmtree(out / "work")
    (scores,) = TextTranslator(out.rename(tmp_path / "moved")).score(["1 2"], ["ki ku"])
    assert scores.channel < 0 and len(scores.shallow_lm) == 2


def test_channel_weight_is_tuned_with_the_lm(trained, domain, tmp_path):
    channel = get_reverse_model(trained.data)
    report = adapt(
        trained.plain, trained.data, tmp_path / "out", channel_model=channel, train=False, **domain
    )
    stages = report["tuning"]["stages"]
    assert stages["channel"]["bleu"] > stages["ilm"]["bleu"] > stages["lenpen"]["bleu"]
    assert report["decoding"]["channel_weight"] > 0 and report["decoding"]["beam"] == 20


def get_stages(report):
    return {stage["name"]: stage for stage in report["stages"]}


def test_fine_tuning_on_all_text_beats_the_channel_and_lm(
    trained, domain, tmp_path, training_commands, caplog
):
    lines = read_side(domain["mono"], "src")[:220], read_side(domain["mono"], "tgt")[:220]
    (tmp_path / "memory.tsv").write_text("".join(f"{s}\t{t}\n" for s, t in zip(*lines)))
    arguments = trained.plain, trained.data, tmp_path / "out"
    options = {"mono": domain["mono"], "parallel": tmp_path / "memory.tsv", "test": domain["test"]}
    options |= {"channel_model": get_reverse_model(trained.data), "beam": 3, "cpu": True}
    options |= {"train_flags": ["--max-update", "15"], "workers": 1}
    with caplog.at_level("INFO", "fairseq_dynfusion"):
        report = adapt(*arguments, **options)

    assert "the plan takes" in caplog.messages[0] and report["valid"]["sentences"] == 55
    stages = get_stages(report)
    assert all(
        stages[x]["kept"] for x in ("reverse fine-tuning", "back-translation", "fine-tuning")
    )
    assert not stages["channel and LM"]["kept"]
    assert stages["routing"]["bleu"] > stages["channel and LM"]["bleu"] + 1
    dev_targets = read_side(tmp_path / "out/data/raw/valid", "tgt")
    held_out = {*dev_targets, *read_side(domain["test"], "tgt")}
    directory = Path(training_commands[-1][0])
    vocabulary = read_vocabulary(directory / "dict.tgt.txt")
    targets = read_sentences(directory / "train.src-tgt.tgt", vocabulary, 10_000)
    assert len(targets) > 200 and not held_out & set(map(" ".join, targets))

    command_count = len(training_commands)
    (tmp_path / "out/adapted.json").unlink()
    for name in ("models", "data", "test"):
        shutil.rmtree(tmp_path / "out" / name)
    for path in filter(Path.is_file, (tmp_path / "out").iterdir()):
        path.unlink()
    assert adapt(*arguments, **options)["decoding"] == report["decoding"]
    assert len(training_commands) == command_count


def test_untrained_reverse_model_is_skipped(trained, domain, tmp_path):
    model, _, cfg = toy.build_model(trained.data / "translation", BASELINE_FLAGS)
    cfg.task.source_lang, cfg.task.target_lang = "tgt", "src"
    model, _, cfg = toy.build_model_from_config(cfg, stored=None)
    channel = toy.save_checkpoint(model, cfg, tmp_path / "reverse.pt")
    options = {"mono": domain["mono"], "valid": domain["valid"], "cpu": True, "workers": 1}
    report = adapt(trained.plain, trained.data, tmp_path / "out", channel_model=channel, **options)
    assert "has learned too little" in report["skipped"][0]
    assert "no back-translations" in report["skipped"][1]
    assert report["decoding"]["channel_model"] is None and get_stages(report)["LM"]["kept"]


def test_memory_is_used_without_a_training_set(trained, domain, tmp_path, training_commands):
    data = shutil.copytree(
        trained.data, tmp_path / "data", ignore=shutil.ignore_patterns("train.*")
    )
    options = {"parallel": domain["mono"].with_suffix(""), "valid": domain["valid"], "workers": 1}
    options |= {"executor": "slurm", "sbatch": {"partition": "gpu"}, "cpu": True}
    report = adapt(
        trained.plain, data, tmp_path / "out", train_flags=["--max-update=10"], **options
    )
    assert "no train and valid sets" in report["skipped"][0]
    assert "no general pairs" in report["skipped"][1]
    assert get_stages(report)["fine-tuning"]["kept"]
    executor = training_commands.executor
    assert (executor.executor, executor.slurm.sbatch) == ("slurm", {"partition": "gpu"})


def test_invalid_arguments_are_rejected_and_user_files_preserved(trained, domain, tmp_path):
    def assert_rejected(message, out=tmp_path / "out", **options):
        with pytest.raises(InputError, match=message):
            adapt(trained.plain, trained.data, out, **options)

    assert_rejected("give --mono")
    assert_rejected("--lm-flags requires", mono=domain["mono"], lm_flags=["--dropout", "0"])
    assert_rejected("--train-flags requires", **domain, train=False, train_flags=["--fp16"])
    assert_rejected("--sbatch requires", **domain, sbatch={"partition": "gpu"})
    assert_rejected("also in --valid", **{**domain, "test": domain["valid"]})
    (tmp_path / "notes.txt").write_text("user")
    assert_rejected("contains other files", tmp_path, **domain)
    assert (tmp_path / "notes.txt").read_text() == "user"

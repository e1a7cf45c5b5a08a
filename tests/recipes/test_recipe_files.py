"""Recipe loading, validation and job graph construction."""

import json
import re
import shlex
import shutil

import pytest
from recipe_tools import (
    ROOT,
    read_lines,
    run_dynfusion,
    run_subprocess,
    write_aspec,
    write_lines,
    write_plain,
)

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.jobs.job import find_unfinished, sort_topologically
from fairseq_dynfusion.recipes import SHIPPED_DIRECTORY
from fairseq_dynfusion.recipes.corpora import Corpus
from fairseq_dynfusion.recipes.job_graph import JobGraph
from fairseq_dynfusion.recipes.loading import load_recipe

STORED_DIRECTORY = ROOT / "tests/recipes/stored"


@pytest.fixture
def corpus(tmp_path):
    return write_plain(tmp_path / "my text")


def build_graph(recipe, corpus, *overrides):
    recipe, _ = load_recipe(str(recipe), overrides)
    text = Corpus(corpus, "-".join(recipe.directions).split("-"), recipe.corpus_flags)
    return JobGraph(recipe, text, corpus.parent / "work")


def get_flag_values(job, flag):
    argv = list(job.commands[0].argv)
    return [argv[i + 1] for i, argument in enumerate(argv) if argument == flag]


@pytest.mark.parametrize(
    "overrides, message",
    [
        ("systems=gatd", "unknown system 'gatd'; did you mean gated?"),
        ("vocabularies=bpe+bpe", "vocabularies is 'bpe+bpe'"),
        ("jobs=0", "jobs is '0'; expected greater than 0"),
        ("seeds=", "seeds is ''; expected at least one value"),
        ("slurm.partiton=a", "unknown key 'slurm.partiton'; did you mean partition?"),
        ("until=test", "until is 'test'; expected 'prepare', 'dev' or 'tables'"),
        ("variants.x.flags=lr", "variants.x.flags is 'lr'; expected flags"),
        ("variants.x.fuson=gated", "unknown key 'variants.x.fuson'"),
        ("variants.x.lm=big systems=x", "unknown language model 'big'"),
        ("variants.none.init=deep", "depends on itself"),
        ("variants.none.like=none", "is like itself"),
        ("variants.lm.tune=lenpen systems=lm", "would get no weight"),
        ("variants.none.channel=nothing", "unknown system 'nothing'"),
        ("widht=8", "did you mean width?"),
        ("WIDTH=8", "did you mean width?"),
        ("width=wide", "width is 'wide'; expected an integer"),
        ("width", "is not KEY=VALUE"),
        ("directions=en-en", "pairs of two languages"),
        ("baselines=nome", "unknown system 'nome'"),
        ("slurm.minutes=1h", "slurm.minutes is '1h'"),
        ("gpus=0 gpus_per_job=2", "gpus_per_job is 2"),
        ("train_flags=${nothing}", "names no variable"),
        ("corpus_flags=--pears", "unrecognized arguments: --pears"),
        ("tune_flags=--bem", "dynfusion tune: unrecognized arguments: --bem"),
        ("train_flags=--no-such-flag", "fairseq-train: unrecognized arguments: --no-such-flag"),
        ("variants.none.fusion=gate systems=none", "invalid choice: 'gate'"),
    ],
)
def test_invalid_overrides_are_rejected_before_any_job(corpus, overrides, message):
    work = corpus.parent / "work"
    arguments = "run", "kyoto", "--corpus", corpus, "--work", work, *overrides.split()
    assert message in run_dynfusion(*arguments, check=False).stderr and not work.exists()


@pytest.mark.parametrize(
    "text, message",
    [
        ("extends: kyoto", "is not prepared; pass the corpus directory"),
        ("extends: kyoto\nsead: 2", "unknown key 'sead'"),
        ("extends: kyoto\nvariables: {widht: 8}", "did you mean width?"),
        ("extends: kyoto\nseeds: 1\nseeds: 2", "'seeds' occurs twice"),
        ("extends: mine.yaml", "extends itself"),
        ("extends: kyoto\nslurm: gpu", "slurm is 'gpu'; expected keys"),
        ("extends: demo\ndirections: fr-en", "has en, ja, de and no fr"),
        ("seeds: [1", "is not valid YAML"),
        ("", "contains no keys"),
    ],
)
def test_invalid_recipe_files_are_rejected(tmp_path, text, message):
    write_lines(tmp_path / "mine.yaml", [text])
    output = run_dynfusion("run", tmp_path / "mine.yaml", "--work", tmp_path / "work", check=False)
    assert message in output.stderr and not (tmp_path / "work").exists()


def test_extends_merges_keys_and_preserves_scalar_text(tmp_path):
    text = """
    extends: tanaka
    directions: no-en
    train_flags: --dropout 0.10
    variables: {patience: 2}
    translators:
      lstm: ${translators.lstm} --encoder-layers 2
    variants:
      mine: {like: gated-init, title: "${not} a variable"}
    """
    write_lines(tmp_path / "mine.yaml", [text])
    recipe, _ = load_recipe(str(tmp_path / "mine.yaml"), ["width=8", "train_flags=--lr 1"])
    assert recipe.directions == ("no-en",) and recipe.work == "runs/mine"
    assert recipe.train_flags == ("--dropout", "0.10", "--lr", "1")
    flags = " ".join(recipe.translators["lstm"])
    assert "--encoder-embed-dim 8 " in flags and "--lr-patience 2 --patience 7 " in flags
    assert flags.endswith("--max-epoch 100 --encoder-layers 2")
    system = recipe.variants["mine"]
    assert (system.fusion, system.init, system.title) == ("gated", "none", "${not} a variable")


def test_shipped_and_example_recipes_load():
    for path in [*SHIPPED_DIRECTORY.glob("*.yaml"), *ROOT.glob("examples/*/*.yaml")]:
        assert load_recipe(str(path))[0].translators


def test_dry_run_prints_quoted_commands_and_writes_nothing(corpus):
    work = corpus.parent / "it's $(work)"
    keys = {"systems": "none", "directions": "en-ja", "seeds": 1}
    keys["train_flags"] = "--tensorboard-logdir ;`x`"
    output = run_dynfusion("run", "kyoto", "--dry-run", "--corpus", corpus, "--work", work, **keys)
    commands = [shlex.split(line, comments=True) for line in output.stdout.splitlines()]
    (training,) = (argv for argv in commands if argv[:1] == ["fairseq-train"])
    assert ["cd", str(work)] in commands and {"(0.9,0.98)", ";`x`"} <= set(training)
    assert "';`x`'" in output.stdout and not work.exists()


def test_system_keys_combine(corpus):
    keys = """like=gated-init back=none prior=ngram ensemble=2 channel=back tune_flags=--beam=9
    decoding_lms=lstm,ngram-both"""
    overrides = [f"variants.all.{key}" for key in keys.split()]
    graph = build_graph(
        "tanaka-wide", corpus, *overrides, "systems=all back", "seeds=3", "gpus_per_job=2"
    )
    runs = {(run.condition.direction, run.system): run for run in graph.runs}
    run, reverse = runs["en-ja", "all"], runs["ja-en", "back"]
    assert [get_flag_values(model.job, "--seed") for model in run.models] == [["3"], ["4"]]
    assert get_flag_values(run.tuning_job, "--channel-model") == [reverse.models[0].path]
    assert get_flag_values(run.tuning_job, "--channel-data") == ["data/ja-en.bpe"]
    neural, ngram = get_flag_values(run.tuning_job, "--shallow-lm")
    assert (
        get_flag_values(run.tuning_job, "--tune") == ["shallow"]
        and "--beam=9" in run.tuning_job.script
    )
    training = run.models[0].job
    assert get_flag_values(training, "--fusion-lm") == [neural] and get_flag_values(
        training, "--init-from"
    )
    assert ".back." in training.commands[0].argv[1]
    assert get_flag_values(training, "--lm-prior")[0].endswith("lm.arpa")
    assert get_flag_values(training, "--lm-prior") != [ngram]
    assert (get_flag_values(training, "--distributed-world-size"), training.gpu_count) == (["2"], 2)
    job_directories = {job.directory for job in sort_topologically([run.final_job])}
    assert (
        set(re.findall(r"models/[^/ ]+", run.tuning_job.script + training.script))
        <= job_directories
    )


def test_finished_jobs_of_shell_pipeline_are_skipped(corpus):
    """jobs.json lists the shell pipeline's directories and commands for these overrides."""
    work = corpus.parent / "work"
    for directory, command in json.loads((STORED_DIRECTORY / "jobs.json").read_bytes()).items():
        write_lines(work / directory / "command", [command])
        write_lines(work / directory / "done", [])
    systems = "systems=none+ilm back+gated deep gated-window transformer+gated"
    graph = build_graph("tanaka", corpus, "corpus_flags=--pairs 3", "width=8", "average=2", systems)
    assert not find_unfinished([run.final_job for run in graph.runs], work)
    for job in sort_topologically(run.final_job for run in graph.runs):
        if job.kind in ("lm", "translator"):
            actual = " ".join(job.commands[0].argv).partition(" --user-dir")[0]
            assert read_lines(work / job.directory / "command")[0].startswith(
                f"{actual} --user-dir"
            )
    shutil.rmtree(work / "tests")
    graph = build_graph("tanaka", corpus, "corpus_flags=--pairs 3", "width=8", "average=2", systems)
    unfinished = find_unfinished([run.final_job for run in graph.runs], work)
    assert {job.directory.split("/")[0] for job in unfinished} == {"tuning", "tests"}


def test_example_scripts_pass_their_arguments(corpus):
    work = corpus.parent / "my work"
    arguments = "--work", work, "--dry-run", "until=prepare"
    output = run_subprocess(ROOT / "examples/tanaka/results.sh", corpus, *arguments, "merges=77")
    assert "--source-lang ja" in output.stdout and "--subword-size 77 " in output.stdout
    write_aspec(corpus, [("a", "b")] * 5, [1] * 5)
    output = run_subprocess(ROOT / "examples/aspec/run.sh", corpus, *arguments)
    assert "--subword-size 16000 " in output.stdout and "my work'" in output.stdout


def format_chain(template, length):
    return "".join(template.format(i=i, previous=i - 1) + "\n" for i in range(1, length + 1))


ALIAS_LEVEL = "  a{i}: &a{i} {{x: *a{previous}, y: *a{previous}}}"
VARIABLES = "train_flags: --x ${v%d}\nvariables:\n  v0: %s\n"
DOUBLING_VARIABLES = format_chain("  v{i}: ${{v{previous}}}${{v{previous}}}", 40)


@pytest.mark.parametrize(
    "text, overrides, message",
    [
        ("variants: " + "{a: " * 3000 + "1" + "}" * 3000, [], "nested more than 50"),
        ("variants: &a {x: *a}", [], "nested more than 50"),
        ("variants:\n  a0: &a0 {}\n" + format_chain(ALIAS_LEVEL, 40), [], "expands to more"),
        (VARIABLES % (40, "x") + DOUBLING_VARIABLES, [], "expands to more"),
        (VARIABLES % (40, "''") + DOUBLING_VARIABLES, [], "expands to more"),
        (VARIABLES % (999, "x") + format_chain("  v{i}: ${{v{previous}}}", 999), [], "chain of"),
        (
            "variants:\n  s0: {}\n" + format_chain("  s{i}: {{like: s{previous}}}", 999),
            [],
            "chain of",
        ),
        (
            "variants:\n  s0: {}\n" + format_chain("  s{i}: {{init: s{previous}}}", 999),
            ["systems=s999"],
            "chain more than 50",
        ),
        ("#" * 300_000, [], "larger than 200,000 bytes"),
        ("", ["variants" + ".a" * 3000 + "=1"], "nested more than 50"),
        ("", ["common=${common}${common}"] * 40, "expands to more"),
        ("", ["variants.none.ensemble=999999999"], "less than or equal to 100"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_deep_or_expanding_recipe_is_rejected(tmp_path, text, overrides, message):
    write_lines(tmp_path / "recipe.yaml", ["extends: demo", text])
    arguments = "run", tmp_path / "recipe.yaml", "--dry-run", *overrides
    assert message in run_dynfusion(*arguments, check=False).stderr


@pytest.mark.parametrize(
    "override, expected_kinds",
    [
        ("prepare_flags=--like {}", {"lm", "translator", "tune lenpen", "test lenpen"}),
        (
            "lm_flags=--decoder-embed-path={}/file",
            {"lm", "translator", "tune lenpen", "test lenpen"},
        ),
        (
            "variants.gated.flags=--init-from ../inputs/file",
            {"translator", "tune lenpen", "test lenpen"},
        ),
        ("tune_flags=--shallow-lm hf:{}", {"tune lenpen", "test lenpen"}),
        ("train_flags=--tensorboard-logdir {}", set()),
    ],
)
def test_changed_input_file_invalidates_dependent_jobs(corpus, override, expected_kinds):
    directory = corpus.parent / "inputs"

    def list_jobs(content):
        write_lines(directory / "file", [content])
        graph = build_graph("tanaka", corpus, "systems=gated", override.format(directory))
        return {job.directory: job.kind for job in sort_topologically([graph.runs[0].final_job])}

    old_jobs, new_jobs = list_jobs("old"), list_jobs("new")
    assert {new_jobs[name] for name in new_jobs.keys() - old_jobs.keys()} == expected_kinds
    assert list_jobs("old") == old_jobs


def mark_as_done(job, work):
    write_lines(work / job.directory / "command", [job.script])
    write_lines(work / job.directory / "done", ["1"])


def test_data_prepared_with_an_older_input_file_is_rejected(corpus):
    path = corpus.parent / "codes"
    write_lines(path, ["old"])
    graph = build_graph("demo", corpus, f"prepare_flags=--like {path}")
    mark_as_done(graph.runs[0].data_job, graph.work_directory)
    build_graph("demo", corpus, f"prepare_flags=--like {path}")
    write_lines(path, ["new"])
    with pytest.raises(InputError, match="was prepared from other files"):
        build_graph("demo", corpus, f"prepare_flags=--like {path}")


def test_lm_text_is_relinked_after_data_is_prepared_again(corpus):
    def find_unfinished_jobs():
        graph = build_graph("demo", corpus, "language_models.lstm.text=both", "systems=dynamic")
        return find_unfinished([graph.runs[0].final_job], graph.work_directory)

    work = corpus.parent / "work"
    jobs = find_unfinished_jobs()
    for job in jobs:
        mark_as_done(job, work)
    assert not find_unfinished_jobs() and "lm-text" in [job.kind for job in jobs]
    write_lines(corpus / "mono.ja", ["文"])
    shutil.rmtree(work / "data/en-ja.bpe")
    assert [job.kind for job in find_unfinished_jobs()] == [job.kind for job in jobs]

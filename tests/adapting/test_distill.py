"""``dynfusion distill``, on a partially trained toy translator and its channel."""

import json
import shutil

import pytest
import sacrebleu
import toy
from commands import run_command
from prepared_toy import (
    get_partially_trained_models,
    get_reverse_model,
    read_raw_lines,
)

from fairseq_dynfusion import InputError, TextTranslator, adapt, distill
from fairseq_dynfusion.adapting import mixing

MEMORY_TARGET = " ".join(toy.WORDS[:3])  # not a correct translation


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return get_partially_trained_models(tmp_path_factory.getbasetemp())


@pytest.fixture(scope="module")
def text(trained, tmp_path_factory):
    """A directory with ``source.src``, which repeats dev lines, and the pairs ``memory``."""
    directory = tmp_path_factory.mktemp("distillation")
    lines = [source for source, _ in toy.generate_pairs(400, seed=11)]
    lines += read_raw_lines(trained.data, "valid.src")
    (directory / "source.src").write_text("".join(f"{line}\n" for line in lines))
    (directory / "memory.src").write_text("3 1 4 1 5\n")
    (directory / "memory.tgt").write_text(f"{MEMORY_TARGET}\n")
    return directory


@pytest.fixture(scope="module")
def teacher(trained, text):
    options = {"channel_model": get_reverse_model(trained.data), "parallel": text / "memory"}
    valid = trained.data / "raw/valid"
    adapt(
        trained.plain, trained.data, text / "teacher", valid=valid, train=False, cpu=True, **options
    )
    return text / "teacher"


def test_student_learns_the_teachers_output_and_needs_nothing_else(
    trained, text, teacher, tmp_path, training_commands, monkeypatch
):
    training_sets, fine_tune = [], mixing.fine_tune

    def record_pairs(ensemble, pairs, *arguments, **options):
        training_sets.append(pairs)
        return fine_tune(ensemble, pairs, *arguments, **options)

    monkeypatch.setattr(mixing, "fine_tune", record_pairs)
    copy = shutil.copytree(teacher, tmp_path / "teacher")
    arguments = copy, trained.data, tmp_path / "out"
    options = {"source": text / "source.src", "test": trained.data / "raw/test", "cpu": True}
    report = distill(*arguments, **options)
    job_count = len(training_commands)
    assert distill(*arguments, **options) == report and len(training_commands) == job_count

    system = TextTranslator(copy, cpu=True, route="domain")
    targets = {tuple(source): system.decode(target) for source, target in training_sets[0][:50]}
    lines = [
        x for x in options["source"].read_text().splitlines() if tuple(system.encode(x)) in targets
    ]
    assert system.translate(lines) == [targets[tuple(system.encode(x))] for x in lines]
    dev_sources = {tuple(system.encode(x)) for x in read_raw_lines(trained.data, "valid.src")}
    assert len(lines) >= 50 and not dev_sources & {tuple(x) for x, _ in training_sets[0]}
    known_sources = {tuple(system.encode(x)) for x in options["source"].read_text().splitlines()}
    start = TextTranslator(trained.plain, trained.data, cpu=True)
    known_sources |= set(map(tuple, start.ensemble.read_split("train")[0]))
    new_pairs = [(x, y) for x, y in training_sets[0] if tuple(x) not in known_sources]
    channel = TextTranslator(get_reverse_model(trained.data), system.data.reverse_direction())
    assert new_pairs
    for source, target in new_pairs[:5]:
        (row,) = channel.nbest([system.decode(target)], 3, beam=3)
        assert source in [system.encode(x.text) for x in row]

    shutil.rmtree(copy)
    shutil.rmtree(tmp_path / "out/work")
    student = TextTranslator((tmp_path / "out").rename(tmp_path / "moved"), cpu=True)
    assert not (student.decoding.reranks or student.decoding.shallow_lm)
    assert student.translate(["3 1 4 1 5"]) == [MEMORY_TARGET]
    sources, references = (read_raw_lines(trained.data, f"test.{x}") for x in ("src", "tgt"))
    before, after = (
        sacrebleu.corpus_bleu(x.translate(sources), [references]) for x in (start, student)
    )
    assert after.score > before.score + 1
    assert report["test"]["systems"][-1]["bleu"] == pytest.approx(after.score)


def test_command_distills_a_checkpoint_with_settings(trained, text, tmp_path):
    settings = tmp_path / "tuned.json"
    settings.write_text(
        json.dumps({"decoding": {"channel_model": str(get_reverse_model(trained.data)), "beam": 4}})
    )
    paths = ["--model", trained.plain, "--data", trained.data, "--source", text / "source.src"]
    paths += ["--out", tmp_path / "out", "--settings", settings]
    flags = ["--train-flags=--max-update 1 --lr 0", "--max-sources", "20"]
    stdout = run_command("dynfusion", "distill --cpu", paths, flags).stdout
    assert "translated 19 sentences of --source and 1 of --data" in stdout
    assert "distillation (not kept)" in stdout and "and the student +0.00." in stdout


def test_unusable_arguments_are_rejected(trained, text, teacher, tmp_path):
    source = text / "source.src"
    for arguments, options, message in [
        ((trained.plain, trained.data), {"source": source}, "nothing to distill"),
        ((teacher, None), {"source": source}, "give --data"),
        ((teacher, trained.data), {"source": tmp_path}, "not a regular file"),
        ((teacher, trained.data), {"source": trained.data / "raw/valid.src"}, "only dev and test"),
    ]:
        with pytest.raises(InputError, match=message):
            distill(*arguments, tmp_path / "out", cpu=True, **options)
    with pytest.raises(InputError, match="other inputs"):
        distill(teacher, trained.data, teacher, source=source, cpu=True)
    with pytest.raises(InputError, match="would replace the input"):
        distill(teacher, trained.data, teacher, source=source, cpu=True, overwrite=True)

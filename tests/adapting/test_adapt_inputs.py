"""How ``adapt`` treats its inputs and the user's files, on the stored tiny models."""

import json
import shutil
from pathlib import Path

import pytest

from fairseq_dynfusion import InputError, TextTranslator, adapt
from fairseq_dynfusion.adapting import stages
from fairseq_dynfusion.io.transaction import list_files
from fairseq_dynfusion.ngram.estimation import estimate_arpa
from fairseq_dynfusion.recipes import grammar

STORED = Path(__file__).parents[1] / "stored"
MODEL, DATA = STORED / "format-1/dynamic.pt", STORED / "format-1/data"
OPTIONS = {"cpu": True, "workers": 1}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Return 300 sentence pairs in the languages of the stored models."""
    directory = tmp_path_factory.mktemp("corpus")
    grammar.write_corpus(directory)
    sides = ((directory / f"mono.{lang}").read_text("utf-8").splitlines() for lang in ("en", "ja"))
    return list(zip(*sides))[:300]


@pytest.fixture
def mono(corpus, tmp_path):
    return write_rows(tmp_path / "mono.ja", [(target,) for _, target in corpus[100:]])


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join("\t".join(row) + "\n" for row in rows), "utf-8")
    return path


def read_metadata(directory):
    return json.loads((directory / "adapted.json").read_text())


@pytest.mark.parametrize("has_file_list", [True, False])
def test_overwrite_replaces_only_published_files(has_file_list, corpus, mono, tmp_path):
    out = tmp_path / "out"
    if has_file_list:
        adapt(
            MODEL, DATA, out, mono=mono, test=write_rows(tmp_path / "t.tsv", corpus[:3]), **OPTIONS
        )
    else:
        shutil.copytree(STORED / "adapted-1", out, ignore=shutil.ignore_patterns("README", "*l"))
    user_files = {"data/client.ja", "test/client.tsv", "models/finetuned.pt", "work/test.en"}
    for name in user_files:
        (out / name).parent.mkdir(exist_ok=True)
        shutil.copy(mono, out / name)
    with pytest.raises(InputError, match="would replace the input"):
        adapt(MODEL, DATA, out, lm=out / "models/lm1.arpa", overwrite=True, **OPTIONS)
    adapt(MODEL, DATA, out, lm=MODEL.with_name("lm.pt"), overwrite=True, **OPTIONS)

    assert all((out / name).read_bytes() == mono.read_bytes() for name in user_files)
    published = {"adapted.json", *read_metadata(out)["translator"]["files"]}
    actual = {name for name in list_files(out) if not name.startswith("work/")}
    assert actual - user_files == published and "models/lm1.arpa" not in actual
    assert TextTranslator(out, cpu=True).decoding.shallow_lm == str(out / "models/lm1.pt")


def test_changed_dataset_content_invalidates_the_result(mono, tmp_path):
    data, out = shutil.copytree(DATA, tmp_path / "data"), tmp_path / "out"
    report = adapt(MODEL, data, out, mono=mono, **OPTIONS)
    (data / "notes.txt").write_text("not an input")
    (out / "models/lm1.arpa").unlink()
    repeated = adapt(MODEL, data, out, mono=mono, **OPTIONS)
    assert {**repeated, "stages": None} == {**report, "stages": None}  # stages have durations
    assert (out / "models/lm1.arpa").exists()
    with open(next(data.glob("translation/*.bin")), "ab") as file:
        file.write(bytes(8))
    with pytest.raises(InputError, match="other inputs"):
        adapt(MODEL, data, out, mono=mono, **OPTIONS)


def test_files_named_in_training_flags_are_hashed(tmp_path):
    translator = TextTranslator(MODEL, DATA, cpu=True)
    hash_inputs = stages.Stages(
        stages.Trainer(tmp_path), translator, "utf-8", 1
    ).hash_channel_inputs
    flags = [f"--encoder-embed-path={write_rows(tmp_path / 'vectors', [('old',)])}"]
    original = hash_inputs(flags)
    write_rows(tmp_path / "vectors", [("new",)])
    assert hash_inputs(flags) != original


def test_test_scores_do_not_select_the_system(corpus, mono, tmp_path):
    sources = [source for source, _ in corpus[:5]]
    plain_output = TextTranslator(MODEL, DATA, cpu=True).translate(sources)
    test = write_rows(tmp_path / "test.tsv", zip(sources, plain_output))  # plain scores 100 BLEU
    expected = adapt(MODEL, DATA, tmp_path / "without", mono=mono, **OPTIONS)
    actual = adapt(MODEL, DATA, tmp_path / "with", mono=mono, test=test, **OPTIONS)
    assert actual["test"]["systems"][0]["bleu"] == pytest.approx(100)
    assert (actual["kept"], actual["decoding"]) == ("adapted", expected["decoding"])


def test_unusable_lm_is_not_published(mono, tmp_path, monkeypatch):
    def build_unrelated_lm(data, mono, path, **options):
        tokens = (DATA / "translation/dict.ja.txt").read_text("utf-8").split()[::2]
        estimate_arpa([tokens[-2:]] * 500, path, 2, tokens)
        return {"files": [{"read": 500, "kept": 500}]}

    monkeypatch.setattr(stages, "build_ngram_lm", build_unrelated_lm)
    with pytest.raises(InputError, match=r"built from --mono .*mono\.ja is unusable"):
        adapt(MODEL, DATA, tmp_path / "out", mono=mono, **OPTIONS)
    assert not (tmp_path / "out/adapted.json").exists()

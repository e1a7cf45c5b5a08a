"""``adapt`` with a Hugging Face LM: its fine-tuning, and what the adapted directory stores."""

import json
import math
import shutil

import pytest
import tiny_hf
import torch
import toy
from prepared_toy import SENTENCES, get_partially_trained_models

from fairseq_dynfusion import InputError, TextTranslator, adapt
from fairseq_dynfusion.adapting import lm_fine_tuning, workflow
from fairseq_dynfusion.adapting.directory import _copy_pretrained_lm
from fairseq_dynfusion.adapting.summary import format_summary
from fairseq_dynfusion.lm.hf.text_model import PretrainedTextModel

peft = pytest.importorskip("peft", reason="the hf extra is not installed")
transformers = pytest.importorskip("transformers")

TEXTS = [target for _, target in toy.generate_pairs(60, seed=3)]
DEV_TEXTS = ["ka ki", "sakura rasa kusa"]


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    return get_partially_trained_models(tmp_path_factory.getbasetemp())


@pytest.fixture
def hub_name(tmp_path, monkeypatch):
    """The name of a tiny model in a local cache of the hub."""
    repository, revision = tmp_path / "hub/models--lab--tiny", "0" * 40
    tiny_hf.save_model(repository / "snapshots" / revision, init_std=0.2)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return "lab/tiny"


def load_model(name):
    return PretrainedTextModel(str(name).removeprefix("hf:"), torch.device("cpu"))


def fine_tune(source, directory):
    return lm_fine_tuning.fine_tune_lm(load_model(source), TEXTS, DEV_TEXTS, 900, directory)


def test_relocated_adapter_matches_peft(tmp_path):
    config = {"intermediate_size": 16, "num_key_value_heads": 1}
    source = tiny_hf.save_model(tmp_path / "lm", "llama", 0.2, **config)
    summary = fine_tune(source, tmp_path / "out")
    assert 900 <= summary["tokens"] < 930
    adapter = tmp_path / "out/adapter"
    transformers.AutoTokenizer.from_pretrained(tmp_path / "lm").save_pretrained(adapter)
    before, after = (tiny_hf.score_texts(x, DEV_TEXTS) for x in (source, str(adapter)))
    assert sum(after) > sum(before)
    ratio = math.log(summary["perplexity"]) / math.log(summary["original_perplexity"])
    assert ratio == pytest.approx(sum(after) / sum(before), abs=1e-5)
    _copy_pretrained_lm(str(adapter), tmp_path / "copy")
    shutil.rmtree(tmp_path / "lm")
    moved = (tmp_path / "copy").rename(tmp_path / "moved")
    assert load_model(moved).score_texts(DEV_TEXTS) == pytest.approx(after, abs=1e-3)
    (moved / "adapter_model.safetensors").write_text("truncated")
    with pytest.raises(InputError, match="Cannot load the adapter"):
        load_model(moved)


def test_interrupted_fine_tuning_resumes_exactly(tmp_path, monkeypatch):
    source = tiny_hf.save_model(tmp_path / "lm", init_std=0.2)
    expected, clip, calls = fine_tune(source, tmp_path / "a"), torch.nn.utils.clip_grad_norm_, []

    def interrupt_third_update(*arguments):
        calls.append(clip(*arguments))
        if len(calls) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(lm_fine_tuning, "CHECKPOINT_INTERVAL", 2)
    monkeypatch.setattr(torch.nn.utils, "clip_grad_norm_", interrupt_third_update)
    with pytest.raises(KeyboardInterrupt):
        fine_tune(source, tmp_path / "b")
    assert fine_tune(source, tmp_path / "b") == expected
    assert len(calls) == 5  # 4 updates, and the interrupted one


@pytest.mark.parametrize("learning_rate, is_kept", [(1e-3, True), (-1e-3, False)])
def test_adapt_keeps_adapter_if_dev_prefers_it(
    system, hub_name, tmp_path, monkeypatch, learning_rate, is_kept
):
    def select_untuned_config(self, *arguments):
        report = {"tuning": None, "kept": "adapted"}
        return workflow.AdaptationResult(self.get_untuned_config(), report)

    monkeypatch.setattr(lm_fine_tuning, "LEARNING_RATE", learning_rate)
    monkeypatch.setattr(workflow.SystemSelector, "select_system", select_untuned_config)
    for name in ("_plan_reverse_model", "_fine_tune"):
        monkeypatch.setattr(workflow.Workflow, name, lambda *_: None)
    corpus = system.data.parent / "text"
    options = {"mono": corpus / "mono.tgt", "valid": corpus / "valid", "max_lm_tokens": 600}
    out, lm = tmp_path / "out", f"hf:{hub_name}"
    report = adapt(system.plain, system.data, out, lm=lm, beam=3, cpu=True, workers=1, **options)
    assert (report["stages"][0]["name"], report["stages"][0]["kept"]) == ("LM fine-tuning", is_kept)
    assert "downloads lab/tiny from Hugging Face" in format_summary(report)
    assert report["decoding"]["shallow_lm"][0] == ("hf:models/lm1" if is_kept else lm)
    assert report["decoding"]["shallow_weight"] == [0, 0.2]
    shutil.rmtree(out / "work")
    moved = out.rename(tmp_path / "moved")
    files = json.loads((moved / "adapted.json").read_text())["translator"]["files"]
    expected = ["models/lm1/adapter_config.json", "models/lm1/adapter_model.safetensors"]
    assert [name for name in files if name.startswith("models/lm1")] == expected * is_kept
    translator = TextTranslator(moved, route="domain", cpu=True)
    (scores,) = translator.score(SENTENCES[:1], ["ka ki"])
    (original_score,) = tiny_hf.score_texts(lm, ["Ka ki"])
    assert (scores.shallow_lm[0] > original_score + 1e-3) == is_kept


def test_token_budget_requires_training(system, tmp_path):
    with pytest.raises(InputError, match="--max-lm-tokens requires --lm hf:NAME"):
        adapt(system.plain, system.data, tmp_path, lm="hf:lab/tiny", max_lm_tokens=5)

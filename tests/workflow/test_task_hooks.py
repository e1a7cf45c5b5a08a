"""The task hooks apply to fairseq's task names, to other plugins' tasks, and to existing tasks."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import toy
from commands import CommandResult, build_override_arguments, run_command
from fairseq import tasks
from fairseq.checkpoint_utils import load_model_ensemble_and_task
from fairseq.tasks.language_modeling import LanguageModelingTask
from fairseq.tasks.translation import TranslationTask
from fairseq.trainer import Trainer

STORED_DIRECTORY = Path(__file__).parents[1] / "stored" / "format-1"
PLUGIN_MODEL_FLAGS = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} --fusion none"


class ThirdPartyTranslationTask(TranslationTask):
    def train_step(self, sample, model, criterion, optimizer, update_num, ignore_grad=False):
        """Does not call ``super()``, like most tasks that override it."""
        loss, sample_size, logging_output = criterion(model, sample)
        optimizer.backward(loss)
        return loss, sample_size, logging_output


class ThirdPartyLMTask(LanguageModelingTask):
    pass


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setitem(tasks.TASK_REGISTRY, "translation", ThirdPartyTranslationTask)
    monkeypatch.setitem(tasks.TASK_REGISTRY, "language_modeling", ThirdPartyLMTask)
    return toy.write_dictionaries(tmp_path / "data")


def test_fairseq_classes_are_not_patched():
    methods = [Trainer.train_step, Trainer._build_optimizer, LanguageModelingTask.build_model]
    methods += [TranslationTask.build_generator, TranslationTask._inference_with_bleu]
    methods += [TranslationTask.build_tokenizer, TranslationTask.build_bpe]
    assert [method for method in methods if "dynfusion/" in method.__code__.co_filename] == []


def test_third_party_task_applies_decoding_overrides_to_stock_model(data_directory, tmp_path):
    model, _, cfg = toy.build_model(data_directory, f"--arch lstm {toy.TINY_FLAGS}")
    checkpoint = toy.save_checkpoint(model, cfg, tmp_path / "model.pt")
    lm_path = toy.save_lm(tmp_path / "lm")

    def score_references(**settings):
        models, _, task = load_model_ensemble_and_task([str(checkpoint)], settings)
        assert isinstance(task, ThirdPartyTranslationTask)
        sample = toy.build_batch(task, [(3, 5)])
        generator = toy.build_generator(
            task, [models[0].eval()], task.decoding_overrides, score_reference=True
        )
        return generator.generate(models, sample)[0][0]["positional_scores"], sample

    baseline_scores, sample = score_references()
    fused_scores, _ = score_references(shallow_lm=str(lm_path), shallow_weight=0.5)
    (lm,), _, _ = load_model_ensemble_and_task([str(lm_path)])
    lm_log_probs = lm.eval()(sample["net_input"]["prev_output_tokens"])[0][0].log_softmax(-1)
    lm_scores = lm_log_probs.gather(1, sample["target"].T)[:, 0]
    torch.testing.assert_close(fused_scores, baseline_scores + 0.5 * lm_scores)


def test_third_party_train_step_receives_the_loss_scale(data_directory):
    flags = "--criterion fusion_cross_entropy --cpu --fp16 --fp16-init-scale 4 --optimizer adam "
    flags += "--fp16-no-flatten-grads"
    model, task, cfg = toy.build_model(data_directory, f"{PLUGIN_MODEL_FLAGS} {flags}", init_std=0)
    criterion = task.build_criterion(cfg.criterion)
    Trainer(cfg, task, model, criterion).train_step([toy.build_batch(task, [(3, 3)])])
    assert criterion.loss_scale == 4


def test_third_party_lm_task_defaults_to_sentence_samples(data_directory):
    flags = "--task language_modeling --arch fusion_lstm_lm --decoder-embed-dim 8"
    _, task, cfg = toy.build_model(data_directory, flags)
    assert str(task.args.sample_break_mode) == str(cfg.task.sample_break_mode) == "eos"


def test_overrides_apply_when_the_checkpoint_imports_the_plugin(tmp_path):
    arguments = [STORED_DIRECTORY / "data/translation", "--path", STORED_DIRECTORY / "dynamic.pt"]
    arguments += ["--max-len-b", "30", "--num-workers", "0"]
    arguments += build_override_arguments(shallow_lm=STORED_DIRECTORY / "lm.pt", shallow_weight=0.3)
    command = [sys.executable, "-m", "fairseq_cli.generate", *arguments, "--cpu"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr[-3000:]
    hypotheses = CommandResult(0, process.stdout, "").get_fields("H")
    assert hypotheses and hypotheses == run_command("fairseq-generate", arguments).get_fields("H")

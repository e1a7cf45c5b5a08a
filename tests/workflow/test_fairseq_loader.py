"""Invalid arguments to fairseq's loader: ``--path``, ``--lm-path`` and the overrides."""

import subprocess
import sys
from pathlib import Path

import pytest
import tiny_arpa
import toy
from commands import get_error_message
from fairseq.checkpoint_utils import load_model_ensemble
from fairseq.models import BaseFairseqModel

from fairseq_dynfusion.errors import InputError

SAMPLE = Path(__file__).parents[1] / "stored" / "format-1"
MODEL, DATA = SAMPLE / "dynamic.pt", SAMPLE / "data" / "translation"


def test_arpa_file_as_lm_path_suggests_shallow_lm(tmp_path):
    arpa = tiny_arpa.write_arpa(tmp_path / "lm.arpa", toy.WORDS)
    message = get_error_message("fairseq-generate", DATA, "--path", MODEL, "--lm-path", arpa)
    assert f"'shallow_lm': '{arpa}'" in message


def test_non_checkpoint_errors_name_the_cause(tmp_path):
    (tmp_path / "partial.pt").write_bytes(MODEL.read_bytes()[:5000])
    with pytest.raises(InputError, match="partial.pt is truncated"):
        load_model_ensemble([str(tmp_path / "partial.pt")])
    with pytest.raises(InputError, match="'shallow_lm': 'hf:gpt2'"):
        load_model_ensemble(["hf:gpt2"])


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"shalow_weight": 0.3}, "did you mean 'shallow_weight'"),
        ({"fusion": "none"}, "keeps the --fusion that it was trained with"),
        ({"fusion": "gated"}, "keeps the --fusion that it was trained with"),
    ],
)
def test_invalid_from_pretrained_keywords_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        BaseFairseqModel.from_pretrained(str(SAMPLE), MODEL.name, str(DATA), **settings)


def test_plugin_checkpoint_loads_without_user_dir(tmp_path):
    command = [sys.executable, "-m", "fairseq_cli.generate", DATA, "--path", MODEL, "--cpu"]
    command += ["--max-len-b", "30", "--num-workers", "0"]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr[-3000:]
    expected = (SAMPLE / "dynamic.log").read_text(encoding="utf-8").splitlines()[0].split("\t")[1]
    assert f"\t{expected}\nD-0\t" in process.stdout

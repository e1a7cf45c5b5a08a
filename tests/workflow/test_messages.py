"""The commands' version output, logs and truncation warnings."""

import subprocess
import sys
from pathlib import Path

import toy
from commands import run_command
from prepared_toy import BASELINE_FLAGS, prepare_toy_data

import fairseq_dynfusion

STORED_DIRECTORY = Path(__file__).parents[1] / "stored" / "format-1"


def test_version_flag():
    assert (
        run_command("dynfusion", "--version").stdout
        == f"dynfusion {fairseq_dynfusion.__version__}\n"
    )


def test_stderr_has_only_command_messages_and_truncation_count():
    command = [sys.executable, "-m", "fairseq_dynfusion", "translate", "--max-length", "2"]
    command += ["--model", STORED_DIRECTORY / "dynamic.pt", "--data", STORED_DIRECTORY / "data"]
    process = subprocess.run(
        command, input="The cook ate.\n", capture_output=True, encoding="utf-8"
    )
    assert all(line.startswith("dynfusion translate: ") for line in process.stderr.splitlines())
    assert process.stderr.endswith("truncated at the length limit (--max-length): 1\n")


def test_log_omits_serialized_lm():
    log = run_command(
        "fairseq-generate",
        STORED_DIRECTORY / "data/translation",
        "--path",
        STORED_DIRECTORY / "dynamic.pt",
    ).log
    assert max(map(len, log.split())) < 300


def test_default_max_length_scales_with_source_length(tmp_path):
    data = prepare_toy_data(tmp_path) / "translation"
    model, _, cfg = toy.build_model(data, BASELINE_FLAGS, init_std=0)
    output_weight = model.decoder.translator.output_weight.data.normal_(std=50)
    output_weight[2] = 0  # of </s>, so that it never has the highest score
    flags = ["--path", toy.save_checkpoint(model, cfg, tmp_path / "model.pt"), "--beam", "1"]
    for length_flags, max_length in (("", 328), ("--max-len-b 200", 200)):
        result = run_command("fairseq-interactive", data, flags, length_flags, stdin="1 " * 100)
        assert (
            len(result.hypotheses[0].split()) == max_length
            and f"truncated at {max_length} tokens" in result.log
        )

"""Train and average a stock model, decode with --scoring ribes, and score the log."""

import json
import random
import re

import pytest
from commands import run_command

from fairseq_dynfusion.cli import main

COMMANDS = [
    "fairseq-preprocess -s x -t y --destdir data --trainpref text --validpref text --testpref text",
    "fairseq-train data --arch lstm --encoder-embed-dim 16 "
    "--decoder-embed-dim 16 --decoder-out-embed-dim 16 --optimizer adam --lr 0.05 --max-epoch 3 "
    "--batch-size 10 --disable-validation --log-format none",
    "dynfusion average checkpoints --last 2 --out mean.pt",
    "fairseq-generate data --path mean.pt "
    "--scoring ribes --ribes-lowercase --nbest 2 --max-len-b 8 --results-path .",
]


def test_generate_and_score_report_equal_ribes_for_averaged_model(tmp_path, capsys, monkeypatch):
    generator = random.Random(0)
    lines = (sorted(generator.sample("abcdefg", generator.randint(3, 6))) for _ in range(60))
    text = "".join(" ".join(line) + "\n" for line in lines)
    for side in "xy":
        (tmp_path / f"text.{side}").write_text(text)
    monkeypatch.chdir(tmp_path)
    for command in COMMANDS:
        run_command(*command.split())

    log = tmp_path / "generate-test.txt"
    ribes_match = re.search(r"RIBES = ([\d.]+) \(nrefs:1\|case:lc\|tok:none", log.read_text())
    main(["score", "--ref", str(tmp_path / "text.y"), "--hyp", str(log), "--tokenized", "--json"])
    (system,) = json.loads(capsys.readouterr().out)["systems"]
    assert system["ribes"] > 20
    assert system["ribes"] == pytest.approx(float(ribes_match[1]), abs=0.005)

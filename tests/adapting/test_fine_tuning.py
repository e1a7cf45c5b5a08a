"""Fine-tuning and its training text, on tiny untrained models."""

import json
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import toy
from commands import load_weights

from fairseq_dynfusion import TextTranslator
from fairseq_dynfusion.adapting import corpus
from fairseq_dynfusion.adapting.back_translation import is_degenerate
from fairseq_dynfusion.adapting.fine_tuning import (
    build_model_flags,
    fine_tune,
    select_learning_rate,
)
from fairseq_dynfusion.adapting.training import Trainer
from fairseq_dynfusion.checkpoint.files import read_checkpoint
from fairseq_dynfusion.decoding.ensemble import CheckpointEnsemble

STORED = Path(__file__).parents[1] / "stored/format-1"
PAIRS = [([4, 5, 6], [7, 8]), ([9, 10], [11, 12, 13])]
TRANSFORMER_FLAGS = (
    f"--arch transformer {toy.TINY_FLAGS} --activation-fn gelu --encoder-normalize-before "
    "--decoder-normalize-before --share-decoder-input-output-embed --dropout 0 --optimizer adam "
    "--lr 0.04 --encoder-layers 1 --decoder-layers 1 --encoder-attention-heads 2 "
    "--decoder-attention-heads 2 --encoder-ffn-embed-dim 16 --decoder-ffn-embed-dim 16"
)
# Prints the translations of plain fairseq and of CTranslate2.
LOADING_SCRIPT = """
import json, sys, torch, ctranslate2
from fairseq import checkpoint_utils
from fairseq.sequence_generator import SequenceGenerator
path, data, out = sys.argv[1:]
models, _, task = checkpoint_utils.load_model_ensemble_and_task([path], {"data": data})
inputs = {"src_tokens": torch.tensor([[4, 5, 6, 2]]), "src_lengths": torch.tensor([4])}
best = SequenceGenerator(models, task.tgt_dict).generate(models, {"net_input": inputs})[0][0]
ctranslate2.converters.FairseqConverter(path, data, unsafe_deserialization=True).convert(out)
(result,) = ctranslate2.Translator(out).translate_batch([["0", "1", "2"]])
assert "fairseq_dynfusion" not in sys.modules
print(json.dumps([task.tgt_dict.string(best["tokens"]).split(), result.hypotheses[0]]))
"""


def test_stock_transformer_loads_in_fairseq_and_ctranslate2(tmp_path, training_commands):
    pytest.importorskip("ctranslate2")
    data = toy.write_dictionaries(tmp_path / "data")
    model, _, cfg = toy.build_model(data, TRANSFORMER_FLAGS, init_std=0)
    original = toy.save_checkpoint(model, cfg, tmp_path / "stock.pt")
    (path,) = fine_tune(CheckpointEnsemble(original, data, cpu=True), PAIRS, 30, Trainer(tmp_path))

    assert read_checkpoint(path)["cfg"] == read_checkpoint(original)["cfg"]
    command = [sys.executable, "-c", LOADING_SCRIPT, path, data, tmp_path / "converted"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]
    assert json.loads(process.stdout.splitlines()[-1]) == [toy.WORDS[3:5]] * 2


def test_files_that_only_initialized_the_model_are_not_read_again():
    options = {"arch": "lstm", "encoder_embed_path": "gone.vec", "decoder_embed_path": "gone.vec"}
    flags = build_model_flags({"args": Namespace(encoder_layers=3, **options)})
    assert "--encoder-layers=3" in flags and "gone.vec" not in " ".join(flags)


def test_max_dropout_lowers_only_higher_probabilities():
    options = {"dropout": 0.3, "encoder_dropout_in": 0.2, "decoder_dropout_out": 0.05}
    flags = build_model_flags({"args": Namespace(arch="lstm", **options)}, max_dropout=0.1)
    assert {"--dropout=0.1", "--encoder-dropout-in=0.1", "--decoder-dropout-out=0.05"} <= {*flags}


def test_each_ensemble_member_is_trained_except_its_lm(tmp_path, training_commands):
    originals = [STORED / "gated-arpa.pt", STORED / "transformer.pt"]
    ensemble = CheckpointEnsemble(originals, STORED / "data", cpu=True)
    paths = fine_tune(ensemble, PAIRS, 2, Trainer(tmp_path))
    for old, new in zip(map(load_weights, originals), map(load_weights, paths), strict=True):
        changed = {key for key in old if not torch.equal(old[key], new[key])}
        assert changed and not any(key.startswith("decoder.lm.") for key in changed)
    assert fine_tune(ensemble, PAIRS, 2, Trainer(tmp_path)) == paths
    assert len(training_commands) == 2


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"optimizer": "adam", "lr_scheduler": "polynomial_decay"}, 4e-4),
        ({"optimizer": "adam", "lr_scheduler": "inverse_sqrt", "warmup_updates": 4000}, 1.6e-4),
        ({"optimizer": "nag"}, 1e-4),
    ],
)
def test_learning_rate_follows_the_checkpoint(options, expected):
    state = {"args": Namespace(lr=[8e-4], **options), "optimizer_history": [{"num_updates": 10**5}]}
    assert select_learning_rate(state) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("output", "expected"),
    [(range(20), False), (range(5), True), (range(50), True), ([1, 2, 3, 4] * 5, True)],
)
def test_loops_and_implausible_lengths_are_degenerate(output, expected):
    assert is_degenerate(list(output), list(range(20)), 1.0) == expected


def test_general_pairs_resemble_the_domain_and_exclude_the_dev_set():
    translator = TextTranslator(STORED / "dynamic.pt", STORED / "data", cpu=True)
    pairs = corpus.decode_pairs(translator, zip(*translator.ensemble.read_split("train")))
    domain = [pair for pair in pairs if "書き" in pair[1]]
    held_out = corpus.HeldOutFilter(
        translator.data, [corpus.build_raw_set(domain[:2], translator.data)]
    )
    targets = [target for _, target in corpus.encode_pairs(translator, domain)]
    selected = corpus.select_general_pairs(translator, targets, len(domain), held_out)
    selected = set(corpus.decode_pairs(translator, selected))
    assert len(selected & set(domain)) > 0.7 * len(domain) and not selected & set(domain[:2])

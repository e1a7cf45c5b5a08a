"""Compares the decoding of stock checkpoints with fairseq's generator."""

import pytest
import tiny_arpa
import torch
import toy
from commands import TRAINING_FLAGS, build_override_arguments, run_command
from fairseq.sequence_generator import SequenceGenerator

from fairseq_dynfusion import DecodingConfig
from fairseq_dynfusion.decoding.builder import build_pipeline
from fairseq_dynfusion.decoding.ensemble import CheckpointEnsemble
from fairseq_dynfusion.models.stock_conversion import convert_to_native_layers

TRANSFORMER = (
    f"--arch transformer {toy.TINY_FLAGS} --encoder-layers 2 --decoder-layers 2 "
    "--encoder-ffn-embed-dim 24 --encoder-attention-heads 2 --decoder-attention-heads 2"
)
LSTM = f"--arch lstm {toy.TINY_FLAGS} --decoder-out-embed-dim 16"
PORTED = {
    "transformer": TRANSFORMER,
    "pre-norm": f"{TRANSFORMER} --encoder-normalize-before --decoder-normalize-before",
    "bart-like": f"{TRANSFORMER} --layernorm-embedding --encoder-learned-pos --decoder-learned-pos "
    "--no-scale-embedding --activation-fn gelu --share-decoder-input-output-embed",
    "lstm": LSTM,
    "bidirectional": f"{LSTM} --encoder-bidirectional --encoder-layers 2 --decoder-layers 2",
}
FCONV = f"--arch fconv {toy.TINY_FLAGS} --encoder-layers [(16,3)] --decoder-layers [(16,3)]"
SOURCES = [[4, 9, 6, 7, 12], [5, 11, 8], [10]]


def search_with_fairseq(models, task, sources=SOURCES):
    """Return each source's token ids and total scores, from fairseq's generator."""
    search = SequenceGenerator(
        models, task.target_dictionary, beam_size=3, max_len_b=6, normalize_scores=False
    )
    tokens = [torch.tensor([*source, 2]) for source in sources]
    return [
        [(tuple(h["tokens"][:-1].tolist()), pytest.approx(float(h["score"]), abs=1e-3)) for h in x]
        for x in search.generate(models, toy.collate(tokens, tokens))
    ]


def search_with_plugin(ensemble, sources=SOURCES, **settings):
    beams = build_pipeline(
        ensemble, DecodingConfig(beam=3, lenpen=0, max_length=6, **settings)
    ).translate(sources)
    return [[(tuple(h.ids), h.total) for h in beam] for beam in beams]


@pytest.mark.parametrize("flags", [*PORTED.values(), FCONV], ids=[*PORTED, "fconv"])
def test_lm_weight_zero_matches_fairseq(flags, tmp_path):
    model, task, cfg = toy.build_model(toy.write_dictionaries(tmp_path), flags)
    assert (convert_to_native_layers(model, task) is None) == (flags == FCONV)
    ensemble = CheckpointEnsemble(
        toy.save_checkpoint(model, cfg, tmp_path / "stock.pt"), tmp_path, cpu=True
    )
    lm = str(tiny_arpa.write_arpa(tmp_path / "lm.arpa", toy.WORDS))
    assert search_with_plugin(ensemble, shallow_lm=lm, shallow_weight=0) == search_with_fairseq(
        [model], task
    )


def test_shared_embeddings_in_an_ensemble_with_an_old_checkpoint(tmp_path):
    toy.write_dictionaries(tmp_path)
    (tmp_path / "dict.src.txt").write_bytes((tmp_path / "dict.tgt.txt").read_bytes())
    shared, task, cfg = toy.build_model(tmp_path, f"{TRANSFORMER} --share-all-embeddings")
    paths = [toy.save_checkpoint(shared, cfg, tmp_path / "shared.pt"), tmp_path / "old.pt"]
    old, _, cfg = toy.build_model(tmp_path, LSTM, seed=2)
    state = torch.load(toy.save_checkpoint(old, cfg, paths[1]), weights_only=False)
    torch.save({**state, "cfg": None, "args": cfg.model}, paths[1])
    assert search_with_plugin(CheckpointEnsemble(paths, tmp_path, cpu=True)) == search_with_fairseq(
        [shared, old], task
    )


@pytest.mark.parametrize("flags", [TRANSFORMER, LSTM, FCONV], ids=["transformer", "lstm", "fconv"])
def test_shallow_lm_matches_fairseq_lm_path(flags, tmp_path):
    model, task, cfg = toy.build_model(toy.write_dictionaries(tmp_path), flags)
    lm_flags = "--task language_modeling --arch lstm_lm --decoder-embed-dim 8 "
    lm_flags += "--decoder-hidden-size 8 --decoder-out-embed-dim 8"
    lm, _, lm_cfg = toy.build_model(tmp_path, lm_flags)
    ensemble = CheckpointEnsemble(
        toy.save_checkpoint(model, cfg, tmp_path / "stock.pt"), tmp_path, cpu=True
    )
    added = {
        "shallow_lm": toy.save_checkpoint(lm, lm_cfg, tmp_path / "lm.pt"),
        "shallow_weight": 0.5,
    }
    search = SequenceGenerator(
        [model], task.target_dictionary, 3, max_len_b=6, normalize_scores=False, lm_model=lm
    )
    search.lm_weight, tokens = 0.5, [torch.tensor([*source, 2]) for source in SOURCES]
    expected = search.generate([model], toy.collate(tokens, tokens))
    for (best, *_), (expected_best, *_) in zip(search_with_plugin(ensemble, **added), expected):
        assert best == (
            tuple(expected_best["tokens"][:-1]),
            pytest.approx(expected_best["score"].item(), abs=1e-3),
        )


def test_multilingual_model_receives_language_tags(toy_data, tmp_path):
    data, model = toy_data / "translation", tmp_path / "checkpoint_last.pt"
    task = "--task translation_multi_simple_epoch --lang-pairs src-tgt --langs src,tgt "
    task += "--encoder-langtok src --decoder-langtok"
    run_command(
        "fairseq-train",
        data,
        task,
        TRANSFORMER,
        TRAINING_FLAGS,
        "--max-epoch 3 --save-dir",
        tmp_path,
    )
    search = data, task, "-s src -t tgt --beam 3 --lenpen 0 --max-len-b 9 --path", model
    fairseqs = run_command(
        "fairseq-generate", *search, "--retain-dropout --retain-dropout-modules None"
    )
    lm = tiny_arpa.write_arpa(tmp_path / "lm.arpa", toy.WORDS)
    added = {"shallow_lm": lm, "shallow_weight": 0.5, "ilm_weight": 0.2}
    with_lm = run_command("fairseq-generate", *search, build_override_arguments(**added))
    assert with_lm.hypotheses != fairseqs.hypotheses

    ensemble = CheckpointEnsemble(model, data, languages=("src", "tgt"), cpu=True)
    sources = ensemble.read_split("test")[0]
    for output, settings in ((fairseqs, {}), (with_lm, added)):
        beams = build_pipeline(
            ensemble, DecodingConfig(beam=3, lenpen=0, max_length=9, **settings)
        ).translate(sources)
        assert [
            " ".join(ensemble.get_target_tokens(best.ids)) for best, *_ in beams
        ] == output.hypotheses


def test_init_from_reads_architecture_from_checkpoint(tmp_path):
    flags = PORTED["bart-like"]
    stock, task, cfg = toy.build_model(toy.write_dictionaries(tmp_path), flags)
    path = toy.save_checkpoint(stock, cfg, tmp_path / "stock.pt")
    start = f"--arch fusion_transformer --fusion none --init-from {path}"
    converted, _, _ = toy.build_model(tmp_path, start, init_std=0)
    sample = toy.build_batch(task)
    words = sample["target"] != 1
    torch.testing.assert_close(
        *(toy.compute_log_probs(model, sample)[words] for model in (converted, stock))
    )

"""The tensor implementation of ARPA models, compared with KenLM and run through the commands."""

import math
import random
import shutil
import subprocess

import pytest
import torch
import toy
from commands import TRAINING_FLAGS, get_error_message, run_command
from tiny_arpa import write_arpa

from fairseq_dynfusion.checkpoint.files import read_checkpoint
from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.lm.loading import load_lm
from fairseq_dynfusion.nn.tensor_tree import select_rows

# Pruning removed "a b", the context of the 3-gram, so KenLM rejects this file.
PRUNED_ARPA = r"""\data\
ngram 1=5
ngram 2=1
ngram 3=1

\1-grams:
-99 <s> -0.25
-1 </s>
-2 a -0.5
-3 b -0.125
-4 c

\2-grams:
-0.5 <s> a

\3-grams:
-0.75 a b c

\end\
"""


def compute_log10_probs(lm, words):
    """Return the (len(words) + 1, V) log10 distribution after each prefix of `words`."""
    tokens = torch.tensor([[lm.eos, *(lm.index.get(word, lm.unk) for word in words)]])
    return lm.logits(lm(tokens)[0]) / math.log(10)


def assert_equals_kenlm(path, sentences):
    kenlm = pytest.importorskip("kenlm")
    kenlm_model, lm = kenlm.Model(str(path)), load_lm(str(path))
    for words in sentences:
        states = [kenlm.State() for _ in range(len(words) + 1)]
        kenlm_model.BeginSentenceWrite(states[0])
        for before, word, after in zip(states, words, states[1:]):
            kenlm_model.BaseScore(before, word, after)
        expected = [
            [kenlm_model.BaseScore(s, w, kenlm.State()) for w in lm.symbols] for s in states
        ]
        torch.testing.assert_close(compute_log10_probs(lm, words), torch.tensor(expected))


def generate_sentences(seed, words):
    rng = random.Random(seed)
    return [rng.choices([*words, "unseen"], k=rng.randint(0, 15)) for _ in range(25)]


@pytest.mark.parametrize("order", [2, 3, 4, 5])
def test_next_word_probabilities_match_kenlm(tmp_path, order, any_block_size):
    words = ["a", "b", "猫", "<b>", "\\"]
    path = write_arpa(tmp_path / "lm.arpa", words, order, seed=order)
    assert_equals_kenlm(path, generate_sentences(order, words))


@pytest.mark.skipif(not shutil.which("irstlm"), reason="irstlm is not installed")
def test_irstlm_file_probabilities_match_kenlm(tmp_path):
    text = "".join(f"<s> {target} </s>\n" for _, target in toy.generate_pairs(300, seed=0))
    (tmp_path / "text").write_text(text)
    command = "irstlm tlm -tr=text -n=4 -lm=wb -bo=yes -ps=no -o=lm.arpa"
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    seen = [target.split() for _, target in toy.generate_pairs(20, seed=0)]
    assert_equals_kenlm(tmp_path / "lm.arpa", seen + generate_sentences(0, toy.WORDS))


def test_pruned_file_with_closed_vocabulary(tmp_path):
    (tmp_path / "lm.txt").write_text(PRUNED_ARPA)
    lm = load_lm(str(tmp_path / "lm.txt"))
    assert lm.symbols == [
        "</s>",
        "a",
        "b",
        "c",
        "<unk>",
    ]  # <unk> gets the lowest unigram probability
    expected = [
        [-1.25, -0.5, -3.25, -4.25, -4.25],
        [-1.5, -2.5, -3.5, -4.5, -4.5],
        [-1.125, -2.125, -3.125, -0.75, -4.125],
    ]
    torch.testing.assert_close(compute_log10_probs(lm, ["a", "b"]), torch.tensor(expected))


@pytest.mark.parametrize("order", [1, 2, 4])
def test_reordered_steps_match_forward(tmp_path, order):
    lm = load_lm(str(write_arpa(tmp_path / "lm.arpa", ["a", "b", "c"], order)))
    torch.manual_seed(0)
    tokens = torch.randint(2, len(lm.symbols), (40, 8)).index_fill(1, torch.tensor(0), lm.eos)
    state = lm.start(len(tokens))
    for t in range(tokens.size(1)):
        features, state = lm.step(tokens[:, t], state)
        assert torch.equal(features, lm(tokens)[:, t])
        torch.testing.assert_close(lm.logits(features).exp().sum(1), torch.ones(len(tokens)))
        indices = torch.randint(len(tokens), (len(tokens),))
        tokens, state = tokens[indices], select_rows(state, indices)


def test_padded_entries_match_sparse_entries(tmp_path):
    lm = load_lm(str(write_arpa(tmp_path / "lm.arpa", toy.WORDS, order=4)))
    sentence = random.Random(0).choices(toy.WORDS, k=300)
    expected = compute_log10_probs(lm, sentence)
    lm._get_sparse_entries = lm._get_padded_entries
    assert torch.equal(compute_log10_probs(lm, sentence), expected)


def test_dictionary_for_arpa_file_is_rejected(tmp_path):
    with pytest.raises(InputError, match="defines its own vocabulary"):
        load_lm(str(write_arpa(tmp_path / "lm.arpa", toy.WORDS)), "dict.txt")


def test_deep_fusion_is_rejected_with_alternatives(tmp_path):
    path = write_arpa(tmp_path / "lm.arpa", toy.WORDS)
    flags = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} "
    flags += f"--fusion deep --init-from x --fusion-lm {path}"
    with pytest.raises(InputError, match="hidden state.* has none.*cold.*dynamic, gated"):
        toy.build_model(toy.write_dictionaries(tmp_path), flags)


def test_fp16_training_and_averaging_preserve_lm_without_arpa_file(toy_data, tmp_path):
    path, data = write_arpa(tmp_path / "lm.arpa", toy.WORDS), toy_data / "translation"
    original = load_lm(str(path)).state_dict()
    flags = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} --fusion gated --fp16 --fp16-init-scale 1"
    flags += " --fp16-no-flatten-grads"  # flattening needs a GPU
    train_arguments = (
        data,
        flags,
        TRAINING_FLAGS,
        "--criterion fusion_cross_entropy --save-dir",
        tmp_path,
    )
    last, first, mean = (tmp_path / f"{name}.pt" for name in ("checkpoint_last", "first", "mean"))
    run_command("fairseq-train", *train_arguments, "--max-update 2 --fusion-lm", path)
    shutil.copy(last, first)
    path.unlink()
    run_command("fairseq-train", *train_arguments, "--max-update 4 --fusion-lm", path)
    run_command("dynfusion", "average", first, last, "--out", mean)
    averaged_weights = read_checkpoint(mean)["model"]
    for name, values in original.items():
        assert torch.equal(averaged_weights[f"decoder.lm.network.{name}"], values)
    assert len(run_command("fairseq-generate", data, "--max-len-b 5 --path", mean).hypotheses) == 12


def test_shallow_lm_adds_kenlm_score(toy_data, tmp_path):
    kenlm = pytest.importorskip("kenlm")
    path, data = write_arpa(tmp_path / "lm.arpa", toy.WORDS), toy_data / "translation"
    model, _, cfg = toy.build_model(
        data, f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} --fusion none"
    )
    command = (
        data,
        "--score-reference --path",
        toy.save_checkpoint(model, cfg, tmp_path / "none.pt"),
    )
    override_arguments = [
        "--model-overrides",
        repr({"shallow_lm": str(path), "shallow_weight": 0.5}),
    ]
    plain, fused = (
        run_command("fairseq-generate", *command),
        run_command("fairseq-generate", *command, override_arguments),
    )
    kenlm_model = kenlm.Model(str(path))
    for text, before, after in zip(plain.hypotheses, plain.scores, fused.scores):
        per_token = kenlm_model.score(text) * math.log(10) / (len(text.split()) + 1)
        assert after - before == pytest.approx(0.5 * per_token, abs=1e-4)
    path.write_bytes(path.read_bytes()[:500])
    assert "lm.arpa is truncated" in get_error_message(
        "fairseq-generate", *command, override_arguments
    )

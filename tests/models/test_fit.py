"""Every entry point rejects a model or LM with the wrong dictionary, and accepts the right one."""

import random
import shutil
from types import SimpleNamespace

import pytest
from commands import TRAINING_FLAGS, get_error_message, run_command
from fairseq.checkpoint_utils import load_model_ensemble

from fairseq_dynfusion import DecodingConfig, InputError
from fairseq_dynfusion.decoding.builder import build_pipeline
from fairseq_dynfusion.decoding.ensemble import CheckpointEnsemble

SIZE = 40
LSTM = "--decoder-embed-dim 32 --decoder-hidden-size 32 --decoder-out-embed-dim 32 --dropout 0"


def generate_markov_chain(rng):
    """Return random numbers, each of which has only two possible successors."""
    row = [rng.randrange(SIZE)]
    for _ in range(rng.randint(3, 6)):
        row.append((7 * row[-1] + rng.choice([1, 12])) % SIZE)
    return row


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    """A stock translator and LM, whose data directories have been moved since training."""
    directory, rng = tmp_path_factory.mktemp("fit"), random.Random(0)
    for split, count in (("train", 800), ("valid", 60)):
        rows = [generate_markov_chain(rng) for _ in range(count)]
        for side in "xy":
            text = "".join(" ".join(f"{side}{i}" for i in row) + "\n" for row in rows)
            (directory / f"{split}.{side}").write_text(text)
    for data, suffix, flags, arch in (
        ("pairs", "", "-s x -t y", "lstm --encoder-embed-dim 32"),
        ("text", ".y", "--only-source", "lstm_lm --task language_modeling --sample-break-mode eos"),
    ):
        splits = [f"--{name}pref={directory / name}{suffix}" for name in ("train", "valid")]
        run_command("fairseq-preprocess", flags, splits, "--destdir", directory / data)
        training = (
            f"--arch {arch} {LSTM} {TRAINING_FLAGS} --max-epoch 8 --save-interval 8 --save-dir"
        )
        run_command("fairseq-train", directory / data, training, directory / f"{data}-run")
        (directory / data).rename(directory / f"moved-{data}")
    model, lm = (directory / f"{data}-run" / "checkpoint_last.pt" for data in ("pairs", "text"))
    data, symbols = directory / "moved-pairs", directory / "moved-text" / "dict.txt"
    return SimpleNamespace(directory=directory, data=data, model=model, lm=lm, symbols=symbols)


def rewrite_lines(path, out, change):
    out.write_text("".join(f"{line}\n" for line in change(path.read_text().splitlines())))
    return out


def shuffle_lines(lines):
    return random.Random(1).sample(lines, len(lines))


def binarize_with_shuffled_dictionary(stock, directory, side):
    dictionaries = {x: stock.data / f"dict.{x}.txt" for x in "xy"}
    dictionaries[side] = rewrite_lines(dictionaries[side], directory / "other.txt", shuffle_lines)
    splits = [f"--{name}pref={stock.directory / name}" for name in ("train", "valid")]
    dictionary_flags = ["--srcdict", dictionaries["x"], "--tgtdict", dictionaries["y"]]
    run_command(
        "fairseq-preprocess", "-s x -t y", splits, dictionary_flags, "--destdir", directory / "data"
    )
    return directory / "data"


@pytest.mark.parametrize("side, name", [("x", "source"), ("y", "target")])
def test_translator_with_reordered_dictionary_is_rejected(stock, tmp_path, side, name):
    data, cause = (
        binarize_with_shuffled_dictionary(stock, tmp_path, side),
        f"not trained with the {name} dictionary",
    )
    with pytest.raises(InputError, match=cause):
        CheckpointEnsemble(stock.model, data)
    with pytest.raises(InputError, match=cause):
        load_model_ensemble([str(stock.model)], {"data": str(data)})
    assert cause in get_error_message(
        "fairseq-generate", data, "--gen-subset valid --path", stock.model
    )


def lm_score(stock, symbols, data=None):
    decoding = DecodingConfig(shallow_lm=stock.lm, shallow_lm_dict=symbols)
    ensemble = CheckpointEnsemble(stock.model, data or stock.data, cpu=True)
    return sum(
        x.shallow_lm
        for x in build_pipeline(ensemble, decoding).score(*ensemble.read_split("valid"))
    )


def test_lm_with_reordered_dictionary_is_rejected(stock, tmp_path):
    with pytest.raises(InputError, match="does not match its dictionary"):
        lm_score(stock, rewrite_lines(stock.symbols, tmp_path / "dict.txt", shuffle_lines))


def test_source_language_lm_is_rejected(stock, tmp_path):
    def rename_tokens(lines):
        return [line.replace("y", "x") for line in lines]

    with pytest.raises(InputError, match="barely overlap"):
        lm_score(stock, rewrite_lines(stock.symbols, tmp_path / "dict.txt", rename_tokens))


def test_counts_and_overwrite_flags_do_not_affect_scores(stock, tmp_path):
    def replace_counts(lines):
        return [f"{line.split()[0]} 1 #fairseq:overwrite" for line in lines]

    data = shutil.copytree(stock.data, tmp_path / "data")
    rewrite_lines(data / "dict.y.txt", data / "dict.y.txt", replace_counts)
    symbols = rewrite_lines(stock.symbols, tmp_path / "dict.txt", replace_counts)
    assert lm_score(stock, symbols, data) == lm_score(stock, stock.symbols)

"""A prepared data directory of the toy language, with partially trained models that make errors."""

import shutil
from types import SimpleNamespace

import toy
from commands import run_command
from shared_artifacts import create_once, get_shared_directory

from fairseq_dynfusion import Settings, prepare

SENTENCES = [source for source, _ in toy.generate_pairs(9, seed=7)]
BASELINE_FLAGS = f"--arch dynamic_fusion_lstm --fusion none {toy.TINY_FLAGS}"
PARTIAL_TRAINING_FLAGS = (
    "--optimizer adam --lr 0.02 --batch-size 40 --criterion fusion_cross_entropy"
)


def prepare_toy_data(directory, **settings):
    toy.write_corpus(directory / "text")
    options = {"subword": "none", "pretokenized": True, "keep_overlap": True, **settings}
    splits = {name: directory / "text" / name for name in ("train", "valid", "test")}
    prepare(Settings("src", "tgt", **options), **splits, out=directory / "data", workers=1)
    return directory / "data"


def save_untrained_model(data, flags, path, seed=1):
    """Save an untrained model, whose random weights give varied output."""
    model, _, cfg = toy.build_model(data / "translation", flags, seed, init_std=0.6)
    return toy.save_checkpoint(model, cfg, path)


def prepare_japanese_data(directory, **settings):
    """Prepare a small Japanese corpus; return an untrained checkpoint and the data directory."""
    (directory / "text.src").write_text("I went to Kyoto.\nWe went to Nara.\n" * 3)
    (directory / "text.ja").write_text("京都に行った。\n奈良に行った。\n" * 3, encoding="utf-8")
    splits = dict.fromkeys(("train", "valid", "test"), directory / "text")
    prepare(
        Settings("src", "ja", keep_overlap=True, **settings),
        **splits,
        out=directory / "data",
        workers=1,
    )
    shutil.copy(
        *(directory / "data" / "translation" / f"dict.{language}.txt" for language in ("ja", "tgt"))
    )
    return save_untrained_model(
        directory / "data", BASELINE_FLAGS, directory / "model.pt"
    ), directory / "data"


def train_partially(data, directory, *fusion):
    run_command(
        "fairseq-train",
        data / "translation",
        "--arch dynamic_fusion_lstm --encoder-embed-dim 32 --decoder-embed-dim 32",
        f"{PARTIAL_TRAINING_FLAGS} --max-epoch 7 --save-interval 7 --disable-validation",
        ["--save-dir", directory, "--fusion", *fusion],
    )
    return directory / "checkpoint_last.pt"


def get_partially_trained_models(base_directory, subword="none"):
    """Return `data`, `lm`, a `plain` model and, without subwords, a `gated` model. Cached."""
    directory = get_shared_directory(base_directory) / f"prepared-{subword}"
    data, lm = directory / "data", directory / "lm" / "lm.pt"
    checkpoints = {name: directory / name / "checkpoint_last.pt" for name in ("plain", "gated")}

    def train_models(_):
        prepare_toy_data(directory, subword=subword, subword_size=12)
        toy.save_lm(lm.parent)
        train_partially(data, directory / "plain", "none")
        if subword == "none":
            train_partially(data, directory / "gated", "gated", "--fusion-lm", lm)

    create_once(directory, train_models)
    return SimpleNamespace(data=data, lm=lm, **checkpoints)


def get_reverse_model(data):
    """Return a partially trained target-to-source model. Cached."""
    directory = create_once(
        data.parent / "reverse",
        lambda path: train_partially(data, path, "none", "-s", "tgt", "-t", "src"),
    )
    return directory / "checkpoint_last.pt"


def read_raw_lines(data, name):
    return (data / "raw" / name).read_text(encoding="utf-8").splitlines()


def run_generate(data, model, *flags):
    return run_command("fairseq-generate", data / "translation", ["--path", model], *flags)

"""Runs the ``fairseq-train`` jobs of ``dynfusion adapt``, and trains its LM and reverse model."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..checkpoint.files import read_checkpoint
from ..decoding.ensemble import CheckpointEnsemble
from ..errors import InputError
from ..io.digest import compute_digest, find_input_paths
from ..jobs.config import ExecutorConfig
from ..jobs.training import run_training
from ..models.language_tags import LanguageTags
from ..models.reverse_embeddings import find_embeddings
from ..text.binarized import open_dataset
from ..text.data_directory import DataDirectory
from ..text.escaping import SPECIAL_TOKENS

LARGE_CORPUS_TOKENS = 5_000_000  # above this, the larger model configuration is used
EPOCH_COUNT, INITIALIZED_EPOCH_COUNT = 12, 6  # from random embeddings, and from trained ones
MIN_SAMPLED_VOCABULARY = 5000  # on a CPU, a larger output vocabulary is sampled
SAMPLED_TOKENS = 1000
MIN_UPDATES, MAX_UPDATES = 500, 50_000
_RUNTIME_FLAGS = "--no-epoch-checkpoints --num-workers 0 --log-format simple --log-interval 20"


@dataclass(frozen=True)
class Trainer:
    """Runs each training in a subdirectory of ``work_directory``, locally or on Slurm."""

    work_directory: Path
    executor: ExecutorConfig = ExecutorConfig()  # noqa: RUF009 (it is frozen)

    def train(self, name: str, data_directory: Path, flags: Sequence[str]) -> Path:
        """Return the best checkpoint of the run ``name``, which must identify its inputs."""
        device_flags = [] if self.executor.gpus_per_job else ["--cpu"]
        arguments = [str(data_directory), *_RUNTIME_FLAGS.split(), *device_flags, *flags]
        return run_training(arguments, self.work_directory / name, self.executor)


class Hyperparameters(NamedTuple):
    embed_dim: int
    batch_tokens: int
    learning_rate: float
    update_count: int

    @staticmethod
    def from_dataset(prefix: Path, epoch_count: int = EPOCH_COUNT) -> Hyperparameters:
        dataset = open_dataset(prefix, SPECIAL_TOKENS)  # only the sizes are used
        return Hyperparameters.select(int(dataset.sizes.sum()) if dataset else 0, epoch_count)

    @staticmethod
    def select(token_count: int, epoch_count: int = EPOCH_COUNT) -> Hyperparameters:
        """Select the size and schedule of a new model by the token count of its training set."""
        is_large = token_count > LARGE_CORPUS_TOKENS
        embed_dim, batch_tokens, rate = (512, 8000, 2e-3) if is_large else (128, 2000, 7e-3)
        update_count = min(max(epoch_count * token_count // batch_tokens, MIN_UPDATES), MAX_UPDATES)
        return Hyperparameters(embed_dim, batch_tokens, rate, update_count)


def train_lm(trainer: Trainer, name: str, data_directory: Path, flags: Sequence[str]) -> Path:
    """Train an LSTM LM on a prepared ``lm/`` directory. ``flags`` override the defaults."""
    embed_dim, batch_tokens, rate, updates = Hyperparameters.from_dataset(data_directory / "train")
    defaults = (
        "--task language_modeling --arch fusion_lstm_lm --share-decoder-input-output-embed "
        f"--decoder-embed-dim {embed_dim} --decoder-hidden-size {2 * embed_dim} --dropout 0.3 "
        "--criterion fusion_cross_entropy"
    )
    arguments = [
        *defaults.split(),
        *build_schedule_flags(batch_tokens, rate, updates, flags),
        *flags,
    ]
    return trainer.train(name, data_directory, arguments)


def find_training_set(data: DataDirectory) -> Path | None:
    """Return the prefix of the binarized training sources, if ``data`` also has a valid set."""
    source, target = data.languages
    pairs = f"{source}-{target}", f"{target}-{source}"
    train_prefix, valid_prefix = (
        next((p for p in data.find_datasets(x, source) if p.name.split(".")[1] in pairs), None)
        for x in ("train", "valid")
    )
    return valid_prefix and train_prefix


def train_channel(
    trainer: Trainer, name: str, ensemble: CheckpointEnsemble, flags: Sequence[str]
) -> Path:
    """Train a target-to-source LSTM on the parallel text of the data directory of ``ensemble``."""
    data = ensemble.data
    source, target = data.languages
    if (train_prefix := find_training_set(data)) is None:
        raise InputError(
            f"--train-channel requires binarized train and valid sets, and {data.binarized} "
            "lacks them; pass the complete data directory, or a trained --channel-model."
        )
    (embed_dim, batch_tokens, rate, updates), speed_flags = plan_channel(trainer, ensemble, flags)
    defaults = (
        f"-s {target} -t {source} --arch dynamic_fusion_lstm --fusion none --dropout 0.1 "
        f"--encoder-embed-dim {embed_dim} --decoder-embed-dim {embed_dim} "
        "--criterion fusion_cross_entropy --skip-invalid-size-inputs-valid-test"
        + " --dataset-impl raw"
        * train_prefix.is_file()  # fairseq detects the other formats
    )
    arguments = [
        *defaults.split(),
        *build_schedule_flags(batch_tokens, rate, updates, flags),
        *speed_flags,
        *flags,
    ]
    return trainer.train(name, data.binarized, arguments)


def plan_channel(
    trainer: Trainer, ensemble: CheckpointEnsemble, flags: Sequence[str]
) -> tuple[Hyperparameters, list[str]]:
    """Return the hyperparameters of a reverse model, and the flags that shorten its training.

    The data directory must have a training set. Flags that conflict with ``flags`` are omitted.
    """
    given = {flag.partition("=")[0] for flag in flags}
    sizes = len(ensemble.source_dictionary), len(ensemble.target_dictionary)
    speed_flags, epoch_count = [], EPOCH_COUNT
    if (
        ensemble.tags == LanguageTags()
        and not given & {"--arch", "-a", "--init-from"}
        and find_embeddings(read_checkpoint(ensemble.paths[0])["model"], *sizes)
    ):
        speed_flags += ["--reverse-checkpoint", ensemble.paths[0]]
        epoch_count = INITIALIZED_EPOCH_COUNT
    loss_flags = {"--criterion", "--label-smoothing", "--lm-prior", "--output-sampling"}
    is_slow = sizes[0] >= MIN_SAMPLED_VOCABULARY and not trainer.executor.gpus_per_job
    if is_slow and not given & loss_flags:
        speed_flags += ["--output-sampling", "nce", "--sampled-symbols", str(SAMPLED_TOKENS)]
    prefix = find_training_set(ensemble.data)
    assert prefix is not None
    return Hyperparameters.from_dataset(prefix, epoch_count), speed_flags


def build_schedule_flags(
    batch_tokens: int, learning_rate: float, update_count: int, overrides: Sequence[str]
) -> list[str]:
    """Return the flags of Adam with a learning rate that decays to 0 at the last update."""
    update_count = get_update_count(overrides, update_count)
    return (
        "--optimizer adam --adam-betas (0.9,0.98) --clip-norm 1 --lr-scheduler polynomial_decay "
        f"--max-tokens {batch_tokens} --lr {learning_rate:g} --warmup-updates {update_count // 25} "
        f"--total-num-update {update_count} --max-update {update_count}"
    ).split()


def get_update_count(flags: Sequence[str], default: int) -> int:
    """Return the last ``--max-update`` in ``flags``, or else ``default``."""
    return int(["0", *re.findall(r"--max-update[ =](\d+)", " ".join(flags))][-1]) or default


def hash_flags(flags: Sequence[str]) -> str:
    """Return a digest of ``fairseq-train`` flags and of the files that they name."""
    return compute_digest(list(flags), paths=find_input_paths(flags))

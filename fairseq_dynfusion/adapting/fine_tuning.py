"""Fine-tunes a translator on pairs of token IDs, through a resumable ``fairseq-train`` job."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from fairseq.data import indexed_dataset
from fairseq.models import ARCH_MODEL_REGISTRY

from ..checkpoint.files import read_checkpoint, save_checkpoint
from ..checkpoint.stored import get_options
from ..decoding.ensemble import CheckpointEnsemble
from ..decoding.teacher_forcing import get_max_lengths
from ..io.digest import compute_digest
from ..jobs.job import DONE_FILE
from ..models.initialization import flatten_options
from ..models.language_tags import EOS
from ..models.validation_sample import Pair
from .training import Trainer, build_schedule_flags, hash_flags

BATCH_TOKENS = 2000
DEFAULT_LEARNING_RATE = 1e-4  # for a checkpoint that records no learning rate of Adam
SAVE_INTERVAL_UPDATES = 200
MAX_VALID_PAIRS = 100
_POSITION_OPTIONS = "max_source_positions", "max_target_positions"  # the task declares these
# Options that only initialized the weights, or that --finetune-from-model restores.
_IGNORED_OPTIONS = (
    *("stored", "init_from", "reverse_checkpoint", "fusion_lm", "fusion_lm_dict"),
    *("encoder_embed_path", "decoder_embed_path", "offload_activations"),
)


def find_unsupported_reason(ensemble: CheckpointEnsemble) -> str | None:
    """Return why :func:`fine_tune` cannot train ``ensemble``, or None if it can."""
    if ensemble.tags.first_input != EOS:
        return "the model was trained with --lang-tok-replacing-bos-eos"
    return None


def fine_tune(
    ensemble: CheckpointEnsemble,
    pairs: Sequence[Pair],
    update_count: int,
    trainer: Trainer,
    *,
    initial_paths: Sequence[str] | None = None,
    learning_rate_scale: float = 1.0,
    max_dropout: float = 1.0,
    flags: Sequence[str] = (),
) -> list[str]:
    """Train each member of ``ensemble`` on ``pairs``, and return the new checkpoints' paths.

    ``pairs`` have no language tags or ``</s>``. Training starts from ``initial_paths``, by default
    those of ``ensemble``, and ``flags`` override its defaults. A new checkpoint has the options of
    the old one, so every program that loads that one loads it. A repeated call resumes.
    """
    digest = compute_digest(pairs, ensemble.tags, update_count, learning_rate_scale)
    data_directory = trainer.work_directory / f"pairs-{digest}"
    outputs = []
    for path in initial_paths or ensemble.paths:
        name = f"fine-tuning-{compute_digest(digest, max_dropout, hash_flags(flags), paths=[path])}"
        output_path = trainer.work_directory / f"{name}.pt"
        if not output_path.exists():
            _write_data_directory(ensemble, pairs, data_directory)
            state = read_checkpoint(path)
            learning_rate = learning_rate_scale * select_learning_rate(state)
            arguments = [
                *build_model_flags(state, max_dropout),
                *build_schedule_flags(BATCH_TOKENS, learning_rate, update_count, flags),
                *("--source-lang", "src", "--target-lang", "tgt", "--finetune-from-model", path),
                *("--save-interval-updates", str(SAVE_INTERVAL_UPDATES)),
                *("--keep-interval-updates", "1", "--required-batch-size-multiple", "1"),
            ]
            run_directory = trainer.train(name, data_directory, [*arguments, *flags]).parent
            state["model"] = read_checkpoint(run_directory / "checkpoint_last.pt")["model"]
            state.pop("last_optimizer_state", None)
            save_checkpoint(state, output_path)
            for unused_path in (run_directory / DONE_FILE, *run_directory.glob("checkpoint*.pt")):
                unused_path.unlink()
        outputs.append(str(output_path))
    return outputs


def select_learning_rate(state: dict[str, Any]) -> float:
    """Return half of the checkpoint's peak rate, or its final ``inverse_sqrt`` rate if lower."""
    peak = (get_options(state, "optimization").get("lr") or [0])[0]
    if not peak or not str(get_options(state, "optimizer").get("_name")).startswith("adam"):
        return DEFAULT_LEARNING_RATE
    scheduler, factor = get_options(state, "lr_scheduler"), 0.5
    history = (state.get("optimizer_history") or [{}])[-1]
    if scheduler.get("_name") == "inverse_sqrt" and scheduler.get("warmup_updates"):
        ratio = scheduler["warmup_updates"] / max(history.get("num_updates") or 0, 1)
        factor = min(factor, math.sqrt(ratio))
    return factor * peak


def build_model_flags(state: dict[str, Any], max_dropout: float = 1.0) -> list[str]:
    """Return the ``fairseq-train`` flags that build the model of a checkpoint, and its loss.

    Each dropout probability is lowered to at most ``max_dropout``.
    """
    options = flatten_options(get_options(state, "model"))
    architecture = options.get("arch") or options["_name"]
    model_class = ARCH_MODEL_REGISTRY[architecture]
    criterion = "fusion_cross_entropy" if options.get("stored") else "label_smoothed_cross_entropy"
    smoothing = get_options(state, "criterion").get("label_smoothing") or 0.0
    flags = ["--arch", architecture, "--criterion", criterion, f"--label-smoothing={smoothing}"]
    package = model_class.__module__.partition(".")[0]
    if package not in ("fairseq", __name__.partition(".")[0]):
        flags += ["--user-dir", str(Path(str(sys.modules[package].__file__)).parent)]
    parser = argparse.ArgumentParser(add_help=False)
    model_class.add_args(parser)
    for name in _POSITION_OPTIONS:
        if value := options.get(name) or get_options(state, "task").get(name):
            flags.append(f"--{name.replace('_', '-')}={value}")
    for action in parser._actions:
        value = options.get(action.dest)
        if value is None or action.dest in _IGNORED_OPTIONS or action.dest in _POSITION_OPTIONS:
            continue
        flag = action.option_strings[0]
        if "dropout" in action.dest and isinstance(value, float):
            value = min(value, max_dropout)
        if action.nargs == 0:
            flags += [flag] * (value == action.const)
        else:
            text = ",".join(map(str, value)) if isinstance(value, list) else value
            flags.append(f"{flag}={text}")
    return flags


def _write_data_directory(
    ensemble: CheckpointEnsemble, pairs: Sequence[Pair], directory: Path
) -> None:
    """Write ``pairs`` with their language tags, so that ``--task translation`` trains any model."""
    marker = directory / "done"
    if marker.exists():
        return
    directory.mkdir(parents=True, exist_ok=True)
    tags, limits = ensemble.tags, get_max_lengths(ensemble.models)
    rows = [
        (tags.build_source_tokens([source])[0], torch.tensor([*tags.prefix, *target, EOS]))
        for source, target in pairs
        if len(source) <= limits[0] and len(target) <= limits[1]
    ]
    dictionaries = {"src": ensemble.source_dictionary, "tgt": ensemble.target_dictionary}
    for side, (label, dictionary) in enumerate(dictionaries.items()):
        entries = list(zip(dictionary.symbols, dictionary.count))[dictionary.nspecial :]
        text = "".join(f"{token} {count} #fairseq:overwrite\n" for token, count in entries)
        (directory / f"dict.{label}.txt").write_text(text, encoding="utf-8")
        # fairseq-train requires a valid set, whose loss selects nothing here.
        for split, split_rows in (("train", rows), ("valid", rows[:MAX_VALID_PAIRS])):
            prefix = directory / f"{split}.src-tgt.{label}"
            builder = indexed_dataset.make_builder(f"{prefix}.bin", "mmap", len(dictionary))
            for row in split_rows:
                builder.add_item(row[side])
            builder.finalize(f"{prefix}.idx")
    marker.touch()

"""Averages the weights of checkpoints. Tensors that are identical in all of them stay bit-exact."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .checkpoint.files import read_checkpoint, save_checkpoint
from .checkpoint.stored import get_options
from .errors import InputError
from .io.files import check_output
from .io.lines import PathLike

logger = logging.getLogger(__name__)

_FROZEN_LM_PREFIX = "decoder.lm."
_MISMATCH_REASONS = {
    "stored": "their LMs or dictionaries differ",
    "fusion": "their --fusion differs",
}

State = dict[str, Any]


def average_checkpoints(
    inputs: Sequence[PathLike], out: PathLike, last: int | None = None, overwrite: bool = False
) -> list[Path]:
    """Write the mean of the checkpoints to ``out``, and return the files that were averaged.

    With ``last``, ``inputs`` is one directory, and its ``last`` latest epoch checkpoints are used.
    Metadata is copied from the final checkpoint, without the optimizer state.
    """
    paths = _select_checkpoints(inputs, last)
    check_output(out, overwrite, inputs=paths)
    save_checkpoint(_average_states(paths), out)
    return paths


def _select_checkpoints(inputs: Sequence[PathLike], last: int | None) -> list[Path]:
    paths = [Path(path) for path in inputs]
    if last is not None:
        if len(paths) != 1 or not paths[0].is_dir():
            raise InputError("--last takes one directory: the --save-dir of fairseq-train.")
        return _find_last_epochs(paths[0], last)
    if not paths or any(path.is_dir() for path in paths):
        raise InputError("specify the checkpoints to average, or one directory with --last N.")
    return paths


def _find_last_epochs(directory: Path, count: int) -> list[Path]:
    if count < 1:
        raise InputError(f"--last is {count}; expected at least 1.")
    matches = (re.fullmatch(r"checkpoint(\d+)\.pt", name) for name in os.listdir(directory))
    epochs = sorted((int(match[1]), match[0]) for match in matches if match)
    if len(epochs) < count:
        raise InputError(
            f"{directory} has {len(epochs)} epoch checkpoints (checkpoint1.pt, ...), not {count}; "
            "lower --last, or keep more with fairseq-train's --keep-last-epochs."
        )
    return [directory / name for _, name in epochs[-count:]]


def _average_states(paths: Sequence[Path]) -> State:
    *others, base_path = paths
    base = _read_without_optimizer(base_path)
    sums: dict[str, torch.Tensor] = {}  # only for tensors that differ between checkpoints
    progress = tqdm(others, "averaging", unit="checkpoint", delay=2, leave=False, disable=None)
    for count, path in enumerate(progress, 1):
        other = _read_without_optimizer(path)
        _check_same_model(base, other, f"{path} and {base_path}")
        _accumulate_weights(sums, count, base["model"], other["model"])
        del other  # free its memory before the next read
    for key, total in sums.items():
        base["model"][key].detach().copy_(total / len(paths))  # in place: tied weights stay tied
    return base


def _read_without_optimizer(path: Path) -> State:
    state = read_checkpoint(path)
    state.pop("last_optimizer_state", None)
    return state


def _accumulate_weights(
    sums: dict[str, torch.Tensor], count: int, base: State, other: State
) -> None:
    """Add ``other`` to the sums of ``count`` checkpoints, in double precision."""
    for key, value in base.items():
        if not (torch.is_tensor(value) and value.is_floating_point()):
            continue
        if key not in sums and _is_different(value, other[key]):
            sums[key] = value.detach().double() * count
        if key in sums:
            sums[key] += other[key].detach()


def _is_different(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Compare bitwise: fairseq saves uninitialized buffers, which may hold NaN."""
    first, second = (t.detach().reshape(-1).contiguous().view(torch.uint8) for t in (first, second))
    return not torch.equal(first, second)


def _check_same_model(base: State, other: State, pair: str) -> None:
    if difference := _describe_difference(base, other):
        raise InputError(
            f"{pair} are different models: {difference}. Average checkpoints of one training "
            "run; to combine models, decode with --path first.pt:second.pt."
        )
    if get_options(base, "common").get("seed") != get_options(other, "common").get("seed"):
        logger.warning(f"{pair} have different seeds; separate runs rarely average well.")


def _describe_difference(base: State, other: State) -> str | None:
    for option, reason in _MISMATCH_REASONS.items():
        if get_options(base, "model").get(option) != get_options(other, "model").get(option):
            return reason
    if unmatched_keys := base["model"].keys() ^ other["model"].keys():
        return f"only one has {min(unmatched_keys)}"
    for key, value in base["model"].items():
        if _describe_type(value) != _describe_type(other["model"][key]):
            return f"{key} is {_describe_type(other['model'][key])} against {_describe_type(value)}"
        is_frozen = key.startswith(_FROZEN_LM_PREFIX) and torch.is_tensor(value)
        if is_frozen and _is_different(value, other["model"][key]):
            return f"their frozen LMs differ in {key}"
    return None


def _describe_type(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if torch.is_tensor(value) else type(value).__name__

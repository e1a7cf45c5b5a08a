"""The steps with which ``adapt`` and ``distill`` begin: the trainer, the sets, an earlier run."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ..decoding.ensemble import CheckpointEnsemble
from ..errors import InputError
from ..io.lines import PathLike
from ..jobs.config import ExecutorConfig
from ..tuning.dev_set import RawSet
from .directory import AdaptedDirectory
from .training import Trainer


def parse_executor(executor: str, sbatch: Mapping[str, str] | None) -> ExecutorConfig:
    if sbatch and executor != "slurm":
        raise InputError("--sbatch requires --executor slurm.")
    return ExecutorConfig.parse({"executor": executor, "slurm": {"sbatch": dict(sbatch or {})}})


def build_trainer(
    directory: AdaptedDirectory, config: ExecutorConfig, ensemble: CheckpointEnsemble, cpu: bool
) -> Trainer:
    """Return a trainer that uses one GPU, on Slurm or if ``ensemble`` has one, unless ``cpu``."""
    has_gpu = ensemble.device.type == "cuda" or config.executor == "slurm"
    update = {"gpus_per_job": int(has_gpu and not cpu)}
    return Trainer(directory.work_directory, config.model_copy(update=update))


def check_disjoint(held_out: Mapping[str, RawSet]) -> None:
    if held_out.keys() >= {"valid", "test"}:
        valid, test = (set(filter(None, held_out[name].sources)) for name in ("valid", "test"))
        if len(valid & test) > len(test) / 2:
            raise InputError(
                "most of --test is also in --valid, so its score would be biased by tuning; give "
                "other sentences, or omit --test."
            )


def find_finished_report(
    directory: AdaptedDirectory, input_digest: str, overwrite: bool, inputs: Iterable[PathLike]
) -> dict[str, Any] | None:
    """Return the report of a complete run on the same inputs, if ``directory`` has one.

    Raise ``InputError`` if a new run may not replace what is there, or would replace ``inputs``.
    """
    if report := directory.read_report():
        if report["inputs"] != input_digest and not overwrite:
            raise InputError(
                f"{directory.root} was adapted from other inputs; pass --overwrite, or a new --out."
            )
        if report["inputs"] == input_digest and directory.has_all_files():
            return report
        directory.check_not_published(inputs)
    return None

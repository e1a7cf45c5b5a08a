"""``fairseq-train`` for recipes: any architecture resumes exactly and writes a summary."""

import sys
from collections.abc import Sequence
from typing import Any

from fairseq import options, utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.distributed import utils as distributed

from ..checkpoint.files import read_checkpoint
from ..checkpoint.save_dir import get_update_count
from ..errors import InputError
from ..io.files import write_json
from ..nn.allocator import configure_malloc
from .patches import resuming


def main(argv: Sequence[object] | None = None) -> None:
    """Run training, then write the metrics of every validation to ``training.json``.

    ``argv`` holds the arguments after the command name, and defaults to ``sys.argv[1:]``.
    """
    original_argv = sys.argv
    if argv is not None:  # fairseq and the processes that it spawns read sys.argv
        sys.argv = [original_argv[0], *map(str, argv)]
    try:
        args = options.parse_args_and_arch(options.get_training_parser())
        distributed.call_main(convert_namespace_to_omegaconf(args), _train)
    finally:
        sys.argv = original_argv


def _train(cfg: Any) -> None:
    """Entry point of each training process."""
    from fairseq_cli import train  # importing it configures logging

    configure_malloc()  # a stock model never calls it
    utils.import_user_module(cfg.common)
    with resuming.manage_run(cfg, vars(train)) as run:
        train.main(cfg)
        if distributed.is_master(cfg.distributed_training):
            _write_summary(run)


def _write_summary(run: resuming.TrainingRun) -> None:
    if not run.save_directory.best.exists():
        raise InputError(
            "training ended before its first validation; allow more epochs or updates."
        )
    updates = get_update_count(read_checkpoint(run.save_directory.best))
    fallback_entry = {"epoch": None, "updates": updates, "perplexity": None, "seconds": None}
    best_entry = {entry["updates"]: entry for entry in run.history}.get(updates, fallback_entry)
    summary = {"best": best_entry, "validations": run.history}
    write_json(run.save_directory.directory / "training.json", summary)

"""The arguments that ``adapt`` and ``distill`` have in common."""

from __future__ import annotations

import argparse
import shlex
from typing import Any

from .model_options import get_model_options
from .text_options import StoreOnceAction

FLAGS_OPTION: dict[str, Any] = {
    "type": shlex.split,
    "action": "extend",
    "default": [],
    "metavar": "FLAGS",
}
PAIRS_OPTION: dict[str, Any] = {"action": StoreOnceAction, "metavar": "PAIRS"}
_OPTION_NAMES = (
    *("valid", "test", "general", "train_flags", "executor"),
    *("metric", "encoding", "workers", "overwrite"),
)


def add_set_arguments(parser: argparse.ArgumentParser, default_valid: str) -> None:
    add = parser.add_argument
    add("--valid", **PAIRS_OPTION, help=f"pairs that select the system (default: {default_valid})")
    add("--test", **PAIRS_OPTION, help="held-out pairs to measure the gain on")
    add("--general", **PAIRS_OPTION, help="pairs of other text (default: valid set of --data)")
    add("--out", action=StoreOnceAction, required=True, metavar="DIR", help="the output directory")
    add("--json", action="store_true", help="print the report as JSON")


def add_training_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--train-flags", **FLAGS_OPTION, help="extra fairseq-train flags for fine-tuning")
    text = "where fairseq-train runs (default: local)"
    add("--executor", choices=("local", "slurm"), default="local", help=text)
    text = "options of sbatch, such as partition=gpu time=120"
    add("--sbatch", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help=text)


def get_adaptation_options(args: argparse.Namespace, *more: str) -> dict[str, Any]:
    """The given flags of this module and of the model, and ``more``, as keywords."""
    given = {name: getattr(args, name) for name in (*_OPTION_NAMES, *more)}
    given["sbatch"] = dict(option.partition("=")[::2] for option in args.sbatch)
    return get_model_options(args) | {k: v for k, v in given.items() if v is not None}

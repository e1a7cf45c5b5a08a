"""``dynfusion tune``."""

from __future__ import annotations

import argparse
import dataclasses
import json

from ..io.files import check_output, write_json
from ..tuning.grid import LENPENS, STAGES, WEIGHTS
from .model_options import (
    add_max_loss_argument,
    add_metric_arguments,
    add_model_arguments,
    add_search_arguments,
    get_translator_options,
)
from .text_options import StoreOnceAction


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "a checkpoint, or several for an ensemble")
    add = parser.add_argument
    add(
        "--output",
        "--out",
        action=StoreOnceAction,
        metavar="FILE",
        help="JSON for translate --settings",
    )
    add("--json", action="store_true", help="print that JSON instead of a table")
    add(
        "--input",
        action=StoreOnceAction,
        metavar="FILE",
        help="raw dev sources (default: the directory's valid set)",
    )
    add("--ref", nargs="+", action="extend", metavar="FILE", help="their raw references")
    add("--tokenized", action="store_true", help="score the binarized valid set: no tokenizer runs")
    add_search_arguments(parser)
    group = parser.add_argument_group("what is tuned")
    add = group.add_argument
    add(
        "--tune",
        choices=STAGES,
        help="lenpen: the length penalty; shallow: the LM's weight too; ilm: the internal LM's "
        "weight as well (default: all that the model allows)",
    )
    add_metric_arguments(group)
    add_max_loss_argument(group)
    for name, grid in (
        ("lenpens", LENPENS),
        ("shallow-weights", WEIGHTS),
        ("ilm-weights", WEIGHTS),
    ):
        text = f"default: {' '.join(f'{value:g}' for value in grid)}"
        add(f"--{name}", nargs="+", action="extend", type=float, metavar="X", help=text)
    add("--exhaustive", action="store_true", help="try every combination of weights")
    add("--channel-weight", type=float, metavar="W", help="keep --channel-model at this weight")


def run(args: argparse.Namespace) -> None:
    check_output(args.output, args.overwrite)
    from ..tuning.tables import format_tuning_table
    from ..tuning.tune import tune

    result = tune(
        args.model,
        args.data,
        args.input,
        args.ref,
        tokenized=args.tokenized,
        up_to=args.tune,
        metric=args.metric,
        exhaustive=args.exhaustive,
        encoding=args.encoding,
        workers=args.workers,
        **get_translator_options(
            args, "lenpens", "shallow_weights", "ilm_weights", "channel_weight", "max_loss"
        ),
    )
    document = dataclasses.asdict(result)
    print(json.dumps(document, indent=2) if args.json else format_tuning_table(result))
    if args.output:
        write_json(args.output, document, args.overwrite)

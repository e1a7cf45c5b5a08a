"""``dynfusion distill``."""

from __future__ import annotations

import argparse
import json

from .adaptation_options import add_set_arguments, add_training_arguments, get_adaptation_options
from .model_options import add_metric_arguments, add_model_arguments
from .text_options import StoreOnceAction


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "an adapted directory, or checkpoints with --settings")
    add = parser.add_argument
    add("--settings", action=StoreOnceAction, metavar="FILE", help="what tune chose")
    text = "raw source-language text, of the kind that the system will translate"
    add("--source", nargs="+", action="extend", required=True, metavar="FILE", help=text)
    add_set_arguments(parser, "the dev set of --model")
    group = parser.add_argument_group("training")
    text = "sentences that the system translates (default: 200000)"
    group.add_argument("--max-sources", type=int, metavar="N", help=text)
    add_training_arguments(group)
    add_metric_arguments(group)


def run(args: argparse.Namespace) -> None:
    from ..adapting.distill import distill
    from ..adapting.summary import format_summary

    options = get_adaptation_options(args, "source", "settings", "max_sources")
    report = distill(args.model, args.data, args.out, **options)
    print(json.dumps(report, indent=2) if args.json else format_summary(report))

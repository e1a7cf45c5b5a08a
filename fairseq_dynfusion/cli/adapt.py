"""``dynfusion adapt``."""

from __future__ import annotations

import argparse
import json
from typing import Any

from ..errors import InputError
from .adaptation_options import (
    FLAGS_OPTION,
    PAIRS_OPTION,
    add_set_arguments,
    add_training_arguments,
    get_adaptation_options,
)
from .model_options import (
    add_channel_arguments,
    add_max_loss_argument,
    add_metric_arguments,
    add_model_arguments,
)
from .text_options import add_glossary_arguments, get_glossary_options

OPTION_NAMES = (
    *("mono", "parallel", "train", "max_back_translations", "beam", "max_loss"),
    *("lm", "lm_dict", "lm_kind", "order", "lm_flags", "max_lm_tokens"),
    *("channel_model", "channel_data", "channel_weight", "train_channel", "channel_flags"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "a translation checkpoint, or several for an ensemble")
    add = parser.add_argument
    list_option: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--mono", **list_option, metavar="FILE", help="raw target-language text of the new domain")
    text = "its translation memory: a prefix of PREFIX.LANG, or a TSV, JSONL or TMX file"
    add("--parallel", **PAIRS_OPTION, help=text)
    add_set_arguments(parser, "of --parallel")
    group = parser.add_argument_group("training")
    add = group.add_argument
    text = "only add an LM and a given channel: no reverse model, back-translation or fine-tuning"
    add("--no-train", dest="train", action="store_false", help=text)
    text = "lines of --mono to back-translate (default: 100000)"
    add("--max-back-translations", type=int, metavar="N", help=text)
    add_training_arguments(group)
    add = parser.add_argument_group("the language model").add_argument
    add(
        "--lm-kind",
        choices=("ngram", "neural"),
        help="the LM to build from --mono (default: ngram)",
    )
    add("--order", type=int, metavar="N", help="order of an n-gram LM (default: 4)")
    add("--lm-flags", **FLAGS_OPTION, help="extra fairseq-train flags for a neural LM")
    add("--lm", **list_option, help="existing LMs: checkpoints, ARPA files or hf:NAME")
    text = "tokens on which an hf: LM is fine-tuned (default: 30000; on a GPU, 3000000)"
    add("--max-lm-tokens", type=int, metavar="N", help=text)
    add("--lm-dict", **list_option, metavar="FILE", help="dict.txt of stock fairseq LMs")
    group = parser.add_argument_group("the channel model")
    add_channel_arguments(group)
    add = group.add_argument
    add("--train-channel", action="store_true", help="train one on --data, even with --no-train")
    add("--channel-flags", **FLAGS_OPTION, help="extra fairseq-train flags for its training")
    add("--channel-weight", type=float, metavar="W", help="fix its weight instead of tuning it")
    add_glossary_arguments(parser.add_argument_group("terminology"))
    group = parser.add_argument_group("tuning")
    group.add_argument(
        "--beam", type=int, metavar="K", help="default: 5; 20 with a channel or hf: LM"
    )
    add_metric_arguments(group)
    add_max_loss_argument(group)


def run(args: argparse.Namespace) -> None:
    if args.data is None:
        raise InputError("give --data, the data directory that the model was trained on.")
    from ..adapting.adapt import adapt
    from ..adapting.summary import format_summary

    options = get_adaptation_options(args, *OPTION_NAMES) | get_glossary_options(args)
    report = adapt(args.model, args.data, args.out, **options)
    print(json.dumps(report, indent=2) if args.json else format_summary(report))

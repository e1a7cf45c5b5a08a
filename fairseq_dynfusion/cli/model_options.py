"""The arguments that the commands which run models have in common."""

from __future__ import annotations

import argparse
from typing import Any

from ..evaluation.statistics import METRICS
from ..nn import PRECISIONS
from .text_options import (
    StoreOnceAction,
    add_glossary_arguments,
    add_text_arguments,
    build_text_tools,
    get_glossary_options,
)

SEARCH_OPTIONS = (
    *("beam", "beam_margin", "unkpen", "max_length", "no_repeat_ngram_size"),
    *("shallow_lm", "shallow_lm_dict"),
    *("fusion_lm", "fusion_lm_dict", "channel_model", "channel_data", "shortlist"),
)


def add_model_arguments(
    parser: argparse.ArgumentParser, model_help: str, required: bool = True
) -> None:
    add = parser.add_argument
    add("--model", nargs="+", action="extend", required=required, metavar="CKPT", help=model_help)
    text = (
        "the directory of dynfusion prepare or fairseq-preprocess; an adapted directory needs none"
    )
    add("--data", action=StoreOnceAction, metavar="DIR", help=text)
    for side in ("source", "target"):
        add(
            f"--{side}-lang",
            action=StoreOnceAction,
            metavar="LANG",
            help="for a multilingual model",
        )
    text = "code that registers the model's architecture, as in fairseq"
    add("--user-dir", action="append", default=[], metavar="DIR", help=text)
    add("--cpu", action="store_true", help="leave the GPU unused")
    add("--precision", choices=PRECISIONS, help="default: as each model was trained")
    add("--batch-size", type=int, metavar="N", help="sentences (default: to suit the device)")
    add("--encoding", default="utf-8", help="encoding of the input (default: %(default)s)")
    add("--overwrite", action="store_true", help="replace output files that exist")
    add_text_arguments(parser)


def add_search_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    group = parser.add_argument_group("search")
    add = group.add_argument
    add("--beam", type=int, metavar="K", help="beam size (default: 5; 20 with a channel or hf: LM)")
    text = "drop hypotheses this many nats below their sentence's best: faster on a CPU"
    add("--beam-margin", type=float, metavar="M", help=text)
    add("--unkpen", type=float, metavar="P", help="penalty on <unk>; inf forbids it (default: 0)")
    add("--max-length", type=int, metavar="N", help="output tokens (default: follows the source)")
    text = "forbid a translation to repeat a sequence of N tokens (default: 0, which allows it)"
    add("--no-repeat-ngram-size", type=int, metavar="N", help=text)
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add("--shallow-lm", **several, metavar="LM", help="LMs to add: checkpoints, ARPA or hf:NAME")
    add("--shallow-lm-dict", **several, metavar="FILE", help="dict.txt of stock fairseq ones")
    add(
        "--fusion-lm",
        action=StoreOnceAction,
        metavar="LM",
        help="LM that replaces a fused model's own",
    )
    add(
        "--fusion-lm-dict",
        action=StoreOnceAction,
        metavar="FILE",
        help="its dict.txt, if it is a stock LM",
    )
    add(
        "--shortlist",
        action=StoreOnceAction,
        metavar="FILE",
        help="of dynfusion shortlist: faster on a CPU",
    )
    add_glossary_arguments(group)
    add_channel_arguments(group)
    return group


def add_channel_arguments(group: Any) -> None:
    add = group.add_argument
    text = "a translator of the other direction, which reranks the translations"
    add("--channel-model", action=StoreOnceAction, metavar="CKPT", help=text)
    add(
        "--channel-data",
        action=StoreOnceAction,
        metavar="DIR",
        help="its directory (default: --data)",
    )


def add_metric_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--metric", choices=METRICS, default="bleu", help="what to maximize (default: bleu)")
    add("--workers", type=int, metavar="N", help="processes that compute it (default: up to 8)")


def add_max_loss_argument(group: argparse._ArgumentGroup) -> None:
    text = "points of the metric that faster reranking may lose; 0 turns it off (default: 0.2)"
    group.add_argument("--max-loss", type=float, metavar="X", help=text)


def get_model_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of ``CheckpointEnsemble``."""
    from ..decoding.model_loader import import_user_directory

    for directory in args.user_dir:
        import_user_directory(directory)
    options = {name: getattr(args, name) for name in ("cpu", "precision", "batch_size")}
    return {
        **options,
        "tools": build_text_tools(args),
        "languages": (args.source_lang, args.target_lang),
    }


def get_translator_options(args: argparse.Namespace, *more: str) -> dict[str, Any]:
    """The given flags of both groups, and ``more``, as keywords of ``TextTranslator``."""
    given = {name: getattr(args, name) for name in (*SEARCH_OPTIONS, *more)}
    given = {name: value for name, value in given.items() if value is not None}
    return get_model_options(args) | get_glossary_options(args) | given

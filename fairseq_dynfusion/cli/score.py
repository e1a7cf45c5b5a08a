"""``dynfusion score``."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os

from ..errors import InputError
from ..evaluation.bootstrap import DEFAULT_SAMPLE_COUNT, DEFAULT_SEED
from ..evaluation.score_files import score_files
from ..evaluation.score_table import score_table
from ..io.tables import STYLES
from ..text.data_directory import DataDirectory
from .text_options import (
    StoreOnceAction,
    add_glossary_arguments,
    add_path_argument,
    add_text_arguments,
    build_text_tools,
    get_glossary_options,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--ref",
        nargs="+",
        action="extend",
        required=True,
        metavar="FILE",
        help="one file per reference translation",
    )
    add(
        "--hyp",
        nargs="+",
        action="extend",
        required=True,
        metavar="FILE",
        help="plain files or fairseq-generate logs (- for standard input); the first is the "
        "baseline",
    )
    add("--lang", action=StoreOnceAction, help="language of the translations, such as ja or en")
    add(
        "--data",
        action=StoreOnceAction,
        metavar="DIR",
        help=("the models' data directory, used to detokenize subwords or words"),
    )
    for side in ("source", "target"):
        add(
            f"--{side}-lang",
            action=StoreOnceAction,
            metavar="LANG",
            help="if --data has no default direction" + ", or for --source" * (side == "source"),
        )
    add("--as-is", action="store_true", help="score the text unchanged, in any format")
    add("--tokenized", action="store_true", help="all files are already split into words")
    add("--lowercase", action="store_true", help="ignore case")
    add(
        "--names",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="a name for each system (default: its path)",
    )
    add(
        "--samples",
        type=int,
        default=DEFAULT_SAMPLE_COUNT,
        help="bootstrap samples, up to 1000000 (default: %(default)s)",
    )
    add(
        "--seed",
        type=int,
        default=DEFAULT_SEED,
        help="seed of the bootstrap (default: %(default)s)",
    )
    add("--encoding", default="utf-8", help="encoding of all files (default: %(default)s)")
    group = parser.add_argument_group("term accuracy")
    add_glossary_arguments(group)
    add_path_argument(group, "--source", "the raw sources of the test set")
    output = parser.add_mutually_exclusive_group()
    output.add_argument(
        "--format", choices=STYLES, default="text", help="table format (default: %(default)s)"
    )
    output.add_argument("--json", action="store_true", help="print JSON instead of a table")
    add_text_arguments(parser)


def run(args: argparse.Namespace) -> None:
    comparison = score_files(
        args.ref,
        args.hyp,
        args.lang,
        tokenized=args.tokenized,
        lowercase=args.lowercase,
        names=args.names,
        samples=args.samples,
        seed=args.seed,
        encoding=args.encoding,
        data=_load_data_directory(args),
        as_is=args.as_is,
        source=args.source,
        source_lang=args.source_lang,
        **get_glossary_options(args),
    )
    if args.json:
        print(json.dumps(dataclasses.asdict(comparison), indent=2))
    else:
        print(score_table(comparison, args.format))


def _load_data_directory(args: argparse.Namespace) -> DataDirectory | None:
    tools = build_text_tools(args)
    if args.data is None:
        if tools:
            raise InputError(f"{tools} requires a data directory; pass --data.")
        return None
    # In a plain multilingual data directory, --lang selects the target language.
    has_dictionary = args.lang and os.path.isfile(os.path.join(args.data, f"dict.{args.lang}.txt"))
    target_lang = args.target_lang or (args.lang if has_dictionary else None)
    return DataDirectory(args.data, tools, (args.source_lang, target_lang))

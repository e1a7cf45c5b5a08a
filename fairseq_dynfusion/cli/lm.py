"""``dynfusion lm``."""

import argparse
import json
import logging
from typing import Any

from .signals import interrupt_on_termination
from .text_options import (
    add_data_arguments,
    add_path_argument,
    add_text_arguments,
    build_text_tools,
)

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("files")
    add = group.add_argument
    file_list: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "FILE"}
    add_data_arguments(group)
    add("--mono", required=True, help="raw target text: plain, TSV, JSONL or TMX", **file_list)
    add("--exclude", default=[], help="additional dev or test sentences to exclude", **file_list)
    add("--encoding", default="utf-8", help="of every input file (default: utf-8)")
    add_path_argument(group, "--out", "such as lm.arpa or lm.arpa.gz", required=True)
    add("--overwrite", action="store_true", help="replace an existing file")
    add = parser.add_argument_group("model").add_argument
    add("--order", type=int, default=4, metavar="N", help="n-gram order, 1 to 32 (default: 4)")
    add("--prune", action="store_true", help="drop singleton n-grams of order 3 and above")
    add("--words", action="store_true", help="model whole words, not the dictionary's subwords")
    add_text_arguments(parser)
    parser.add_argument("--workers", type=int, metavar="N", help="processes (default: up to 16)")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(args: argparse.Namespace) -> None:
    from ..ngram.building import build_ngram_lm, format_report
    from ..preparing.corpus import read_mono
    from ..text.data_directory import DataDirectory

    tools, languages = build_text_tools(args), (args.source_lang, args.target_lang)
    target = DataDirectory(args.data, tools, languages).languages[1]
    option_names = "order", "words", "prune", "encoding", "workers", "overwrite"
    try:
        with interrupt_on_termination():
            report = build_ngram_lm(
                args.data,
                args.mono,
                args.out,
                tools=tools,
                languages=languages,
                exclude=read_mono(args.exclude, target, args.encoding),
                **{name: getattr(args, name) for name in option_names},
            )
    except KeyboardInterrupt:
        logger.error("interrupted before %s was written; run the command again.", args.out)
        raise
    print(json.dumps(report, indent=2) if args.json else format_report(report))

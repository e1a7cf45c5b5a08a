"""``dynfusion prepare``."""

import argparse
import dataclasses
import functools
import json

from ..errors import InputError, format_flag
from ..preparing.like import inherit_settings
from ..preparing.prepare import MAX_DEFAULT_WORKERS, format_report, prepare
from ..text.data_directory import DataDirectory, TextTools
from ..text.manifest import Settings
from .text_options import add_path_argument, add_text_arguments, build_text_tools


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("files")
    add, add_path = group.add_argument, functools.partial(add_path_argument, group)
    add_path("--train", "parallel text: PREFIX.LANG, or a TSV, CSV, JSONL or TMX", "PREFIX")
    add_path("--valid", "the dev set; without --train, targets suffice", "PREFIX")
    add_path("--test", "the test set", "PREFIX")
    help_text = "the LM's text (default: the target side of --train)"
    add("--mono", action="extend", nargs="+", metavar="FILE", help=help_text)
    add_path(
        "--like", "reuse the vocabulary of this prepared or fairseq-preprocess directory", "DIR"
    )
    add("--encoding", default="utf-8", help="of every input file (default: utf-8)")
    add_path("--out", "the output directory", "DIR", required=True)
    add("--overwrite", action="store_true", help="replace the data in an existing output directory")
    _add_settings(parser)
    add_text_arguments(parser)
    help_text = f"processes (default: one per core, up to {MAX_DEFAULT_WORKERS})"
    parser.add_argument("--workers", type=int, metavar="N", help=help_text)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    """Add one option per ``Settings`` field. They default to None so that --like can set them."""
    add = parser.add_argument_group("text").add_argument
    for option in dataclasses.fields(Settings):
        name, default, help_text = format_flag(option.name), option.default, option.metadata["help"]
        if default is dataclasses.MISSING:
            add(name, metavar="LANG", help=help_text)
        elif default is False:
            add(name, action="store_true", default=None, help=help_text)
        else:
            metavar = "N" if isinstance(default, int) else "KIND"
            add(name, type=type(default), metavar=metavar, help=f"{help_text} (default: {default})")


def run(args: argparse.Namespace) -> None:
    names = (option.name for option in dataclasses.fields(Settings))
    overrides = {name: getattr(args, name) for name in names if getattr(args, name) is not None}
    tools, languages, like = build_text_tools(args), (args.source_lang, args.target_lang), None
    if args.like is not None:
        like, tools = DataDirectory(args.like, tools, languages), TextTools()
    elif None in languages:
        raise InputError(
            "give --source-lang and --target-lang, or an existing directory with --like."
        )
    settings = inherit_settings(like, overrides) if like else Settings(**overrides)
    option_names = "train", "valid", "test", "mono", "out", "encoding", "workers", "overwrite"
    options = {name: getattr(args, name) for name in option_names}
    report = prepare(settings, like=like, tools=tools, **options)
    print(json.dumps(report, indent=2) if args.json else format_report(report))

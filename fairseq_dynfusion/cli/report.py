"""``dynfusion report``."""

import argparse
from pathlib import Path

from ..io.files import check_output, write_text
from ..io.tables import STYLES
from ..recipes.tables import build_report
from .text_options import add_path_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("results", nargs="*", type=Path, help="result files, or directories such as WORK/results")
    help_text = "systems to test significance against (default: the recipe's)"
    add("--baselines", nargs="+", action="extend", metavar="SYSTEM", help=help_text)
    help_text = "JSON file that accumulates the scores, without corpus text"
    add_path_argument(parser, "--data", help_text, type=Path)
    add_path_argument(parser, "--page", "Markdown page whose marked tables to rewrite", type=Path)
    add_path_argument(parser, "--save", "also write the tables to this file", type=Path)
    add("--overwrite", action="store_true", help="replace the file of --save if it exists")
    add("--format", choices=STYLES, default="text", help="table format (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    check_output(args.save, args.overwrite)
    paths = {"data_path": args.data, "page_path": args.page}
    tables = build_report(args.results, **paths, style=args.format, baselines=args.baselines)
    print(tables, end="")
    if args.save:
        write_text(args.save, tables, args.overwrite)

"""``dynfusion shortlist``."""

import argparse

from .text_options import add_data_arguments, add_path_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_data_arguments(parser)
    add_path_argument(parser, "--out", "such as shortlist.txt", required=True)
    help_text = "most frequent target tokens, always allowed (default: 500)"
    add("--frequent", type=int, metavar="N", help=help_text)
    help_text = "additional translations per source token (default: 20)"
    add("--best", type=int, metavar="N", help=help_text)
    add("--overwrite", action="store_true", help="replace an existing file")


def run(args: argparse.Namespace) -> None:
    from ..shortlisting import build_shortlist

    overrides = {name: getattr(args, name) for name in ("frequent", "best", "overwrite")}
    options = {name: value for name, value in overrides.items() if value is not None}
    languages = args.source_lang, args.target_lang
    pair_count = build_shortlist(args.data, args.out, languages=languages, **options)
    print(f"Wrote {args.out}, from {pair_count:,} sentence pairs.")

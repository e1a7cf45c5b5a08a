"""``dynfusion inspect``."""

import argparse
import dataclasses
import itertools
import json
import re

from ..errors import InputError
from ..io.files import check_output
from .model_options import add_model_arguments, add_search_arguments, get_translator_options
from .text_options import add_path_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "a checkpoint, several for an ensemble, or an adapted directory")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--split", default="valid", help="a split of the data (default: valid)")
    add_path_argument(source, "--input", "raw source sentences instead of a split")
    add = parser.add_argument
    add_path_argument(parser, "--ref", "raw references of --input")
    add("--json", action="store_true", help="print the corpus metrics as JSON")
    add_path_argument(parser, "--out --output", "write an HTML report")
    add_path_argument(parser, "--plots", "write PNG plots", "DIR")
    add = parser.add_argument_group("sentences of the report and the plots").add_argument
    lines_help = "such as 7 20-25 (default: the ten that the LM changes most)"
    add("--lines", nargs="+", action="extend", type=_parse_line_range, metavar="N", help=lines_help)
    add("--force", action="store_true", help="force-decode the references instead of translating")
    add("--font", help="font file or family of the plots (default: one that has the characters)")
    group = add_search_arguments(parser)
    add_path_argument(group, "--settings", "settings file of tune; flags override it")
    add, weight_help = group.add_argument, "as in dynfusion translate"
    add("--lenpen", type=float, metavar="A", help="length penalty (default: 1)")
    add("--shallow-weight", nargs="+", action="extend", type=float, metavar="W", help=weight_help)
    add("--ilm-weight", type=float, metavar="W", help=weight_help)


def run(args: argparse.Namespace) -> None:
    _validate_arguments(args)
    from ..analysis.formatting import format_metrics
    from ..analysis.inspector import Inspector
    from ..preparing.corpus import read_side

    options = get_translator_options(args, "settings", "lenpen", "shallow_weight", "ilm_weight")
    if args.input:
        paths = {"sources": args.input, **({"references": args.ref} if args.ref else {})}
        for side, (name, path) in enumerate(paths.items()):  # Inspector checks the languages
            options[name] = read_side(path, (None, None), side, args.encoding, normalize=False)
    inspector = Inspector(args.model, args.data, args.split, **options)
    metrics = inspector.figures()
    document = dataclasses.asdict(metrics)
    print(json.dumps(document, indent=2) if args.json else format_metrics(metrics))
    if args.out or args.plots:
        ranges = args.lines or [inspector.most_changed(force=args.force)]
        traces = inspector.traces(itertools.chain.from_iterable(ranges), args.force)
    if args.plots:  # first, so that a font error leaves no report to block a rerun
        from ..analysis.plots import write_plots

        write_plots(args.plots, metrics, traces, font=args.font, overwrite=args.overwrite)
    if args.out:
        from ..analysis.report import write_report

        write_report(args.out, metrics, traces, overwrite=args.overwrite)


def _validate_arguments(args: argparse.Namespace) -> None:
    check_output(args.out, args.overwrite)
    if args.ref and not args.input:
        raise InputError("--ref requires --input; a split has its own references.")
    if (args.lines or args.force) and not (args.out or args.plots):
        raise InputError("--lines and --force require --out or --plots.")
    if args.font and not args.plots:
        raise InputError("--font requires --plots; the report uses the browser's fonts.")


def _parse_line_range(text: str) -> range:
    match = re.fullmatch(r"(\d+)(?:-(\d+))?", text)
    if not match or not (lines := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a line or a range such as 20-25")
    return lines

"""``dynfusion average``."""

import argparse

from ..averaging import average_checkpoints
from .text_options import add_path_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="CHECKPOINT", help="checkpoints, or a directory with --last")
    add("--last", type=int, metavar="N", help="average the directory's last N epoch checkpoints")
    add_path_argument(parser, "--out --output", "the checkpoint to write", required=True)
    add("--overwrite", action="store_true", help="replace --out if it exists")


def run(args: argparse.Namespace) -> None:
    paths = average_checkpoints(args.inputs, args.out, last=args.last, overwrite=args.overwrite)
    print(f"{args.out} is the average of {', '.join(map(str, paths))}")

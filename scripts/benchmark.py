#!/usr/bin/env python
"""Measure the figures of docs/speed.md. With OMP_NUM_THREADS=1, times are CPU times.

A SYSTEM is a string of TextTranslator keywords with YAML values: "precision=int8 beam_margin=3".
"""

import argparse
import importlib
import tempfile
from pathlib import Path

import yaml

from fairseq_dynfusion.io.tables import render_table

COMMANDS = {  # the module of each, and its description
    "train": ("untrained", "training speed against stock fairseq"),
    "decode": ("untrained", "decoding at equal work, against stock fairseq and CTranslate2"),
    "systems": ("trained", "speed, BLEU and chrF of trained systems, against plain beam 5"),
    "interfaces": ("trained", "whole commands: dynfusion, Python and fairseq-generate"),
    "lm": ("ngram_lm", "time and memory of dynfusion lm, and of its result's first load"),
}


def parse_system(text):
    return {key: yaml.safe_load(value) for key, value in (x.split("=", 1) for x in text.split())}


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, (module, description) in COMMANDS.items():
        add = subparsers.add_parser(name, help=description, description=description).add_argument
        add("--data", type=Path, required=module != "trained", help="from dynfusion prepare")
        if module == "untrained":
            add("--device", choices=["cpu", "cuda"], default="cpu")
            add("--width", type=int, default=512, help="of the LSTMs")
            add("--batches", type=int, default=4, help="the first one is a warm-up")
            add("--batch-size", type=int, default=128 if name == "train" else 32)
            add("--only", default="", metavar="REGEX", help="runs, such as 'dynamic fp32$'")
        if name == "decode":
            add("--output-length", type=int, default=28, help="tokens in every translation")
        if module == "trained":
            add("systems", nargs="*", type=parse_system, default=[{}], metavar="SYSTEM")
            add("--model", required=True, help="a checkpoint, or an adapted directory")
            add("--input", required=True, help="raw sentences")
            add("--lines", type=int, metavar="N", help="use only the first N of them")
        if name == "systems":
            add("--ref", required=True, help="reference translations")
            add("--ctranslate2", action="store_true", help="run it too, on a stock Transformer")
            add("--as-base", action="store_true", help="widen it to a Transformer base first")
        if name == "lm":
            add("--mono", required=True, help="raw target text")
            add("--lines", type=int, nargs="+", required=True, metavar="N", help="sizes to run")
    return parser


def main():
    args = build_parser().parse_args()
    module = importlib.import_module(f"benchmarking.{COMMANDS[args.command][0]}")
    with tempfile.TemporaryDirectory() as directory:
        header, *rows = getattr(module, f"measure_{args.command}")(args, Path(directory))
    print(render_table(header, rows, "markdown"))


if __name__ == "__main__":
    main()

"""``dynfusion rerank``."""

import argparse
import dataclasses
import json
import os
import sys

from ..errors import InputError, format_flag
from ..io.files import check_output, open_output, write_json
from ..text.postprocessing import TOKENIZATION_LEVELS
from .model_options import (
    add_channel_arguments,
    add_metric_arguments,
    add_model_arguments,
    get_model_options,
)
from .text_options import add_path_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "checkpoints; each gets a weight of its own", required=False)
    add = parser.add_argument
    add("--lm", nargs="+", action="extend", help="LMs: checkpoints, ARPA files or hf:NAME")
    add("--lm-dict", nargs="+", action="extend", metavar="FILE", help="dict.txt of stock LMs")
    add_channel_arguments(parser)
    help_text = "how the candidates are written (default: detected)"
    add("--form", choices=TOKENIZATION_LEVELS, help=help_text)
    group = parser.add_argument_group("the list to rerank")
    add_path_argument(group, "--nbest", "a Moses n-best list, or the output of fairseq-generate")
    add_path_argument(group, "--input", "the raw sentences that it translates")
    add_path_argument(group, "--output --out", "the best ones (default: standard output)")
    add_path_argument(group, "--output-nbest", "the whole list with its features, reordered")
    group = parser.add_argument_group("the weights")
    weight_source = group.add_mutually_exclusive_group(required=True)
    add_path_argument(weight_source, "--dev-nbest", "tune them on this list")
    add_path_argument(weight_source, "--weights", "read them from a file of --save-weights")
    add_path_argument(group, "--dev-input", "raw dev sources (default: the directory's valid set)")
    add = group.add_argument
    add("--dev-ref", nargs="+", action="extend", metavar="FILE", help="their raw references")
    add_path_argument(group, "--save-weights", "write them and the dev scores as JSON")
    add("--json", action="store_true", help="print that JSON instead of a table")
    add("--channel-weight", type=float, metavar="W", help="fix it, beside 1 for the list's score")
    add_metric_arguments(group)


def run(args: argparse.Namespace) -> None:
    _validate_arguments(args)
    from ..inference.streaming import format_moses_line
    from ..tuning.reranking import Reranker
    from ..tuning.tables import format_reranker_table

    options = {name: getattr(args, name) for name in ("lm_dict", "channel_model", "channel_data")}
    reranker = Reranker(args.data, args.model, args.lm, **options, **get_model_options(args))
    weights, read_options = args.weights, {"form": args.form, "encoding": args.encoding}
    if args.dev_nbest:
        options = {name: getattr(args, name) for name in ("metric", "workers", "channel_weight")}
        options |= read_options
        result = reranker.tune(args.dev_nbest, args.dev_input, args.dev_ref, **options)
        weights, document = result.weights, dataclasses.asdict(result)
        if args.save_weights:
            write_json(args.save_weights, document, args.overwrite)
        stream = sys.stderr if args.nbest and args.output in (None, "-") else sys.stdout
        text = json.dumps(document, indent=2) if args.json else format_reranker_table(result)
        print(text, file=stream)
    if args.nbest:
        ranked = reranker.rerank(args.nbest, args.input, weights, **read_options)
        with open_output(args.output, args.overwrite) as out:
            out.writelines(candidates[0].text + "\n" for candidates in ranked)
        if args.output_nbest:
            with open_output(args.output_nbest, args.overwrite) as out:
                for i, candidates in enumerate(ranked):
                    out.writelines(
                        format_moses_line(i, c.text, c.features, c.score) + "\n" for c in candidates
                    )


def _validate_arguments(args: argparse.Namespace) -> None:
    """Reject flags that would be ignored, and errors that would surface only after tuning."""
    dependents = {
        "nbest": ("weights", "input", "output", "output_nbest"),
        "dev_nbest": ("dev_input", "dev_ref", "save_weights", "json", "channel_weight"),
        "channel_model": ("channel_data",),
        "input": ("model", "channel_model") if args.nbest else (),
    }
    for required, names in dependents.items():
        for name in names:
            if getattr(args, name) and not getattr(args, required):
                raise InputError(f"{format_flag(name)} requires {format_flag(required)} here.")
    for path in (args.nbest, args.input, args.weights):
        if path not in (None, "-") and not os.path.exists(path):
            raise InputError(f"{path} does not exist; check the path.")
    outputs = [path for path in (args.output, args.output_nbest, args.save_weights) if path]
    if len(set(map(os.path.realpath, outputs))) < len(outputs):
        raise InputError("two outputs have the same file; give each a name of its own.")
    for path in outputs:
        check_output(path, args.overwrite)

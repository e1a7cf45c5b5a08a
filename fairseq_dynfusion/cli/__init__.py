"""The ``dynfusion`` command. Each subcommand is a module with ``add_arguments`` and ``run``."""

from __future__ import annotations

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import format_error

COMMANDS = {
    "adapt": "adapt a trained translator to a new domain with raw text, in one step",
    "distill": "train a plain translator on the output of an adapted or tuned system",
    "prepare": "convert raw corpora to fairseq data for a translator and its LM",
    "lm": "build an n-gram LM from raw text, in a translator's vocabulary",
    "shortlist": "learn the likely target tokens of each source token, for faster decoding",
    "translate": "translate raw text into detokenized text",
    "score": "compute BLEU, chrF, RIBES and statistical significance",
    "average": "average checkpoints, keeping the frozen LM weights unchanged",
    "tune": "choose the length penalty and decoding weights on the dev set",
    "rerank": "rescore an n-best list with translators and LMs",
    "inspect": "report what a model attends to and what its LM changes",
    "run": "run a recipe: from a corpus to a table of systems, locally or on Slurm",
    "report": "build tables from the result files of recipes",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the subcommand in `argv` and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    args = argparse.Namespace()
    try:
        _build_parser(argv).parse_args(argv, args)
        logging.basicConfig(format=f"dynfusion {args.command}: %(message)s")  # before fairseq does
        logging.getLogger("fairseq").setLevel(logging.ERROR)  # it warns about unused packages
        logging.getLogger("fairseq_dynfusion").setLevel(logging.INFO)
        from .outputs import check_outputs_are_not_inputs  # not imported for --help

        check_outputs_are_not_inputs(args)
        importlib.import_module(f".{args.command}", __name__).run(args)
    except BrokenPipeError:
        return 1
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if (message := format_error(error, vars(args))) is None:
            raise
        print(f"dynfusion {argv[0]}: error: {message}", file=sys.stderr)
        return 1
    return 0


def _build_parser(argv: Sequence[str]) -> argparse.ArgumentParser:
    """Import only the subcommand in `argv`, because some of the others import torch."""
    parser = argparse.ArgumentParser(
        prog="dynfusion", description="Tools for language-model fusion with fairseq."
    )
    parser.add_argument("--version", action="version", version=f"dynfusion {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        if argv and argv[0] == name:
            importlib.import_module(f".{name}", __name__).add_arguments(subparser)
    return parser

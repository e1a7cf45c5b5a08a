"""Flags for paths, data directories and fairseq's tokenization, shared by the subcommands."""

import argparse
import dataclasses
from typing import Any

from ..text.tools import MODEL_OPTIONS, TOKENIZERS, TextTools


class StoreOnceAction(argparse.Action):
    """Rejects a repeated option, whose earlier value argparse would silently discard."""

    def __call__(self, parser: Any, namespace: Any, value: Any, option: Any = None) -> None:
        if getattr(namespace, self.dest, None) not in (None, value):
            parser.error(f"{option} takes one value, and was given twice")
        setattr(namespace, self.dest, value)


def add_path_argument(
    group: Any, flags: str, help_text: str, metavar: str = "FILE", **options: Any
) -> None:
    """Add an option that takes one path. ``flags`` are its space-separated names."""
    options.update(action=StoreOnceAction, metavar=metavar, help=help_text)
    group.add_argument(*flags.split(), **options)


def add_data_arguments(group: Any) -> None:
    """Add ``--data`` and the flags that select its translation direction."""
    add_path_argument(group, "--data", "the translator's data directory", "DIR", required=True)
    for flag in ("--source-lang", "--target-lang"):
        group.add_argument(flag, metavar="LANG", help="default: inferred from the file names")


def add_text_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "raw text for a directory of fairseq-preprocess",
        "As in fairseq-interactive. In a FILE, {lang} stands for each language.",
    )
    add = group.add_argument
    help_text = "the training text's word tokenizer"
    add("--tokenizer", action=StoreOnceAction, choices=TOKENIZERS, help=help_text)
    add("--bpe", action=StoreOnceAction, choices=tuple(MODEL_OPTIONS), help="its subword algorithm")
    add_path_argument(group, "--sentencepiece-model", "for --bpe sentencepiece")
    add_path_argument(group, "--bpe-codes", "for --bpe subword_nmt or fastbpe")
    add("--moses-no-dash-splits", action="store_true", help="do not split at hyphens")
    add("--moses-no-escape", action="store_true", help="write no entities such as &apos;")


def build_text_tools(args: argparse.Namespace) -> TextTools:
    return TextTools(**{f.name: getattr(args, f.name) for f in dataclasses.fields(TextTools)})


def add_glossary_arguments(group: Any) -> None:
    add_path_argument(group, "--glossary", "terms and their required translations, as TSV or CSV")
    group.add_argument(
        "--glossary-encoding", metavar="NAME", help="its encoding (default: --encoding)"
    )


def get_glossary_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of the given glossary flags."""
    if args.glossary is None and args.glossary_encoding is None:
        return {}
    return {"glossary": args.glossary, "glossary_encoding": args.glossary_encoding or args.encoding}

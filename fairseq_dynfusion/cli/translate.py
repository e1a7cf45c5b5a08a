"""``dynfusion translate``."""

from __future__ import annotations

import argparse
from typing import Any

from ..errors import InputError
from ..io.files import check_output, open_output
from .model_options import add_model_arguments, add_search_arguments, get_translator_options
from .text_options import StoreOnceAction

DOCUMENT_OPTIONS = "split_sentences", "keep_literals", "keep_numbers"
WEIGHTS = (
    *("shallow_weight", "ilm_weight", "channel_weight", "length_bonus"),
    *("rerank_lm_weight", "rerank_ilm_weight", "channel_vocabulary"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser, "a checkpoint, several for an ensemble, or an adapted directory")
    add = parser.add_argument
    add(
        "--input",
        action=StoreOnceAction,
        metavar="FILE",
        help="lines of text, or subtitles (default: standard input)",
    )
    add(
        "--output", "--out", action=StoreOnceAction, metavar="FILE", help="default: standard output"
    )
    text = "of the input and the output (default: detected)"
    add("--format", choices=("text", "srt", "vtt"), help=text)
    off: dict[str, Any] = {"action": "store_const", "const": False}
    add("--no-split-sentences", dest="split_sentences", **off, help="translate each line whole")
    text = "give tags, placeholders, URLs and unknown characters to the model, as text"
    add("--no-keep-literals", dest="keep_literals", **off, help=text)
    text = "allow a translation to drop or change a number"
    add("--no-keep-numbers", dest="keep_numbers", **off, help=text)
    add("--replace-unk", action="store_true", help="copy the attended source word for <unk>")
    add(
        "--lexicon",
        action=StoreOnceAction,
        metavar="FILE",
        help="translations of such words; implies --replace-unk",
    )
    add("--nbest", type=int, metavar="N", help="write the N best, as a Moses n-best list")
    add("--json", action="store_true", help="write a JSON object with scores for each translation")
    add = parser.add_argument_group("an adapted directory").add_argument
    text = "the adapted system (domain), the original model (general), or per sentence (default)"
    add("--route", choices=("auto", "domain", "general"), help=text)
    text = "translate exact matches in its translation memory too"
    add("--no-memory", dest="memory", action="store_false", help=text)
    add = add_search_arguments(parser).add_argument
    add(
        "--settings",
        action=StoreOnceAction,
        metavar="FILE",
        help="what tune chose; flags override it",
    )
    add("--lenpen", type=float, metavar="A", help="rank by score / length ** A (default: 1)")
    text = "stop once no unfinished translation can win: faster, for the best one alone"
    add("--early-stop", action="store_const", const=True, help=text)
    one: dict[str, Any] = {"type": float, "metavar": "W"}
    each: dict[str, Any] = {**one, "nargs": "+", "action": "extend"}
    text = "of each --shallow-lm (default: 0.1; hf:, 0.2 or 0.3), or else of the fused LM (0)"
    add("--shallow-weight", **each, help=text)
    add("--ilm-weight", **one, help="weight of the internal LM to subtract")
    add("--channel-weight", **one, help="weight of --channel-model (default: 1)")
    text = "normalize its scores over this many frequent tokens: faster (default: all)"
    add("--channel-vocabulary", type=int, metavar="N", help=text)
    add("--length-bonus", **one, help="added for each token when it reranks (default: 0)")
    add("--rerank-lm-weight", **each, help="--shallow-weight when it reranks (default: the same)")
    add("--rerank-ilm-weight", **one, help="--ilm-weight when it reranks (default: the same)")
    text = "weights of additional features, which rerank the beam"
    each.update(type=_parse_weight, metavar="NAME=W")
    add("--feature-weights", **each, help=text)


def _parse_weight(argument: str) -> tuple[str, float]:
    name, _, weight = argument.partition("=")
    try:
        return name, float(weight)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{argument!r} is not NAME=WEIGHT") from None


def run(args: argparse.Namespace) -> None:
    check_output(args.output, args.overwrite)
    from ..inference.streaming import translate_stream
    from ..inference.text_translator import TextTranslator

    options = get_translator_options(
        args,
        "settings",
        "replace_unk",
        "route",
        "memory",
        "lenpen",
        "early_stop",
        *DOCUMENT_OPTIONS,
        *WEIGHTS,
    )
    if args.feature_weights:
        options["feature_weights"] = dict(args.feature_weights)
    translator = TextTranslator(
        args.model, args.data, lexicon=args.lexicon, encoding=args.encoding, **options
    )
    needs_wider_beam = args.beam is None and (args.nbest or 0) > translator.decoding.beam
    with open_output(args.output, args.overwrite) as out:
        rejected_lines = translate_stream(
            translator,
            args.input or "-",
            out,
            encoding=args.encoding,
            nbest=args.nbest,
            as_json=args.json,
            file_format=args.format,
            **{"beam": args.nbest} if needs_wider_beam else {},
        )
    if rejected_lines:
        raise InputError(
            f"lines too long to translate: {len(rejected_lines)}, first line {rejected_lines[0]}. "
            "Their translations are empty and all others are written; shorten their sentences."
        )

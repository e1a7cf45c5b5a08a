"""Job commands of a recipe that ``dynfusion`` and fairseq do not provide.

All but ``words`` read binarized data, so the machine that trains needs no tokenizer.
"""

import argparse
import filecmp
import itertools
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import InputError, exit_on_user_error, format_flag
from ..io.files import atomic_write, write_json, write_text
from ..io.lines import read_lines
from ..nn import PRECISIONS
from ..text.data_directory import DataDirectory
from .arguments import RecipeFlagParser
from .results import TOKENIZED_REFERENCES, score_subwords

logger = logging.getLogger(__name__)

SORT_BUFFER_SIZE = 100_000  # sentences that are sorted by length and batched together


def tokenize_references(data: Path) -> None:
    """Write the dev and test references as input for the tokenized metrics."""
    directory = DataDirectory(data)
    target = directory.languages[1]
    pipeline = directory.get_pipeline(target)
    for split in ("valid", "test"):
        with atomic_write(data / TOKENIZED_REFERENCES / f"{split}.{target}") as file:
            for line in read_lines(data / "raw" / f"{split}.{target}"):
                print(*pipeline.get_scored_words(pipeline.encode(line)), file=file)


def link_lm_data(data: Path, text: str, out: Path) -> None:
    """Link LM data in ``out``: the parallel targets and, if ``text`` is both, also mono."""
    directory = DataDirectory(data)
    source, target = directory.languages
    _validate_identical(data / "lm/dict.txt", directory.get_dictionary_path(target))
    targets, mono = directory.binarized / f"train.{source}-{target}.{target}", data / "lm/train"
    _create_symlink(data / "lm/dict.txt", out / "dict.txt")
    _link_dataset(data / "lm/valid", out / "valid")
    _link_dataset(targets, out / "train")
    for stale_link in out.glob("train1.*"):
        stale_link.unlink()
    # If the corpus has no mono, lm/train is a copy of the targets.
    if text == "both" and not filecmp.cmp(f"{targets}.bin", f"{mono}.bin", shallow=False):
        _link_dataset(mono, out / "train1")  # fairseq reads train, train1, ... as one


def estimate_ngram_lm(data: Path, order: int, out: Path) -> None:
    """Estimate an n-gram model, as ``dynfusion lm`` does, from the data of a neural LM."""
    from fairseq.data import data_utils

    from ..checkpoint.dictionaries import read_dictionary
    from ..ngram.estimation import estimate_arpa

    vocabulary = read_dictionary(data / "dict.txt")
    dataset = data_utils.load_indexed_dataset(str(data / "train"), combine=True)
    rows = (dataset[index].tolist()[:-1] for index in range(len(dataset)))
    sentences = ([vocabulary.symbols[i] for i in row] for row in rows)
    print(estimate_arpa(sentences, out, order, vocabulary.symbols[vocabulary.nspecial :]))


def backtranslate(
    forward_data: Path, model: str, data: Path, out: Path, beam: int, precision: str | None
) -> None:
    """Write data whose ``train`` is the real pairs, and whose ``train1`` is synthetic ones.

    Their targets are the LM's training text, and their sources a reverse model's translations of
    it. fairseq trains on both, and ``--upsample-primary N`` repeats the real pairs.
    """
    import torch
    from fairseq.data import data_utils, indexed_dataset

    from ..decoding.builder import build_pipeline
    from ..decoding.config import DecodingConfig
    from ..decoding.ensemble import CheckpointEnsemble

    directory, reverse = DataDirectory(forward_data), DataDirectory(data)
    source, target = directory.languages
    for lang in directory.languages:
        _validate_identical(directory.get_dictionary_path(lang), reverse.get_dictionary_path(lang))
    _validate_identical(forward_data / "lm/dict.txt", directory.get_dictionary_path(target))
    synthetic = out / f"train1.{source}-{target}"
    for path in directory.binarized.iterdir():
        _create_symlink(path, out / path.name)
    _link_dataset(forward_data / "lm/train", Path(f"{synthetic}.{target}"))

    ensemble = CheckpointEnsemble(model, data, precision=precision)
    pipeline = build_pipeline(ensemble, DecodingConfig(beam=beam))
    text = data_utils.load_indexed_dataset(f"{synthetic}.{target}")
    vocabulary = ensemble.target_dictionary
    builder = indexed_dataset.make_builder(f"{synthetic}.{source}.bin", "mmap", len(vocabulary))
    for indices in itertools.batched(range(len(text)), SORT_BUFFER_SIZE):
        sources = [text[i].tolist()[:-1] for i in indices]
        for best, *_ in pipeline.translate(sources):
            builder.add_item(torch.tensor([*best.ids, vocabulary.eos()]))
        logger.info("translated %d of %d sentences", indices[-1] + 1, len(text))
    builder.finalize(f"{synthetic}.{source}.idx")


def translate_split(
    model: list[str],
    data: Path,
    settings: Path,
    split: str,
    out: Path,
    cpu: bool,
    precision: str | None,
    batch_size: int | None,
) -> None:
    """Translate a binarized split once, and score it as tokenized and as detokenized text."""
    import torch

    from ..inference.text_translator import TextTranslator

    translator = TextTranslator(
        model, data, settings=settings, cpu=cpu, precision=precision, batch_size=batch_size
    )
    ensemble = translator.ensemble
    sources, _ = ensemble.read_split(split)
    started = time.perf_counter()
    nbest = translator.get_pipeline().translate(sources)
    seconds = time.perf_counter() - started
    subwords = [ensemble.get_target_tokens(best.ids) for best, *_ in nbest]

    on_gpu, threads = ensemble.device.type == "cuda", torch.get_num_threads()
    cpu_name = f"{threads} CPU thread{'s' * (threads > 1)}"
    device = torch.cuda.get_device_name() if on_gpu else cpu_name
    scored = score_subwords(DataDirectory(data), split, subwords)
    write_text(out / f"{split}.hyp", "".join(f"{line}\n" for line in scored["hypotheses"]))
    translation = {"seconds": seconds, "device": device, "pieces": list(map(" ".join, subwords))}
    write_json(out / f"{split}.json", {"translation": {**translation, **scored}})


def parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = RecipeFlagParser(prog="step", description=__doc__)
    subparsers = parser.add_subparsers(required=True, metavar="STEP")

    def add_step(name: str, step: Callable[..., None]) -> Callable[..., object]:
        subparser = subparsers.add_parser(name, description=step.__doc__)
        subparser.set_defaults(step=step)
        if step is not tokenize_references:
            subparser.add_argument("--out", type=Path, required=True)
        if step in (backtranslate, translate_split):
            subparser.add_argument("--data", type=Path, required=True, help="the model's data")
            subparser.add_argument("--precision", choices=PRECISIONS)
        else:
            subparser.add_argument("data", type=Path)
        return subparser.add_argument

    add_step("words", tokenize_references)
    add_step("lm-text", link_lm_data)("--text", choices=("train", "both"), required=True)
    add_step("ngram", estimate_ngram_lm)("--order", type=int, default=4)
    add = add_step("backtranslate", backtranslate)
    add("forward_data", type=Path, help="the prepared data directory to extend")
    add("--model", required=True, help="a translator of the reverse direction")
    add("--beam", type=int, default=1)
    add = add_step("translate", translate_split)
    add("--model", nargs="+", required=True)
    add("--settings", type=Path, required=True)
    add("--split", choices=("valid", "test"), required=True)
    add("--cpu", action="store_true")
    add("--batch-size", type=int)
    args = parser.parse_args(argv)
    for name in ("order", "beam", "batch_size"):
        if (value := getattr(args, name, None)) is not None and value < 1:
            parser.error(f"{format_flag(name, value)} must be at least 1")
    return args


def main(argv: Sequence[str]) -> None:
    arguments = vars(parse_arguments(argv))
    arguments.pop("step")(**arguments)


def _validate_identical(first: Path, second: Path) -> None:
    if not filecmp.cmp(first, second, shallow=False):
        raise InputError(
            f"{first} and {second} differ; prepare both directions from one corpus, with the same "
            "version of this package and without --lm-subword."
        )


def _link_dataset(prefix: Path, link: Path) -> None:
    for suffix in ("bin", "idx"):
        _create_symlink(Path(f"{prefix}.{suffix}"), Path(f"{link}.{suffix}"))


def _create_symlink(path: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(path.resolve(), link.parent.resolve()))


if __name__ == "__main__":
    with exit_on_user_error():
        main(sys.argv[1:])

"""Trained systems on a CPU, from raw text to raw text."""

import itertools
import json
import shutil

import torch

from fairseq_dynfusion import DecodingConfig, TextTranslator
from fairseq_dynfusion.decoding.adapted import AdaptedMetadata
from fairseq_dynfusion.errors import format_flag
from fairseq_dynfusion.evaluation.metrics import Evaluator
from fairseq_dynfusion.evaluation.statistics import bleu, chrf
from fairseq_dynfusion.io.lines import read_lines

from . import ctranslate2_baseline, data_subset, widening
from .timing import get_time, run_python

CHUNK_SIZE, WARMUP_SIZE, CTRANSLATE2_BATCH_SIZE = 1000, 20, 128
PYTHON_SCRIPT = """
import json, sys
from fairseq_dynfusion import TextTranslator
lines = open(sys.argv[2], encoding="utf-8").read().splitlines()
TextTranslator(**json.loads(sys.argv[1])).translate(lines)
"""


def measure_systems(args, directory):
    """The systems take turns on chunks of the input, after their models are loaded."""
    sources, references = (read_first_lines(path, args.lines) for path in (args.input, args.ref))
    if args.as_base:
        widening.widen_checkpoint(args.model, directory / "base.pt")
        args.model = str(directory / "base.pt")
    plain = TextTranslator(**get_keywords(args, {}), settings=DecodingConfig())
    systems = {"plain beam 5": plain.translate}
    if args.ctranslate2:
        systems["CTranslate2 int8"] = build_ctranslate2_system(plain, directory / "model")
    for system in args.systems:
        systems[format_system(system)] = TextTranslator(**get_keywords(args, system)).translate
    seconds, outputs = dict.fromkeys(systems, 0.0), {name: [] for name in systems}
    for translate in systems.values():
        translate(sources[:WARMUP_SIZE])
    for chunk in itertools.batched(sources, CHUNK_SIZE):
        for name, translate in systems.items():
            start = get_time()
            outputs[name] += translate(chunk)
            seconds[name] += get_time() - start
    evaluator = Evaluator([references], **plain.data.scoring_options)
    baselines = list(systems)[: 1 + args.ctranslate2]
    yield ["system", "BLEU", "chrF", "sentences/s", *(f"time / {name}" for name in baselines)]
    for name, elapsed in seconds.items():
        counts = evaluator.statistics(outputs[name], ribes=False).sum(0)
        values = bleu(counts), chrf(counts), len(sources) / elapsed
        yield [name, *(f"{x:.2f}" for x in (*values, *(elapsed / seconds[x] for x in baselines)))]


def measure_interfaces(args, directory):
    """Time each system through each interface, including start-up, on one sentence and on all."""
    sources, text = read_first_lines(args.input, args.lines), directory / "input.txt"
    yield ["seconds", "sentences", "dynfusion translate", "Python", "fairseq-generate"]
    for index, system in enumerate(args.systems):
        keywords, data = get_keywords(args, system), directory / str(index)
        translator, flags = TextTranslator(**keywords), []
        for name, value in keywords.items():
            flag = format_flag(f"no_{name}" if value is False else name)
            values = (
                [] if isinstance(value, bool) else value if isinstance(value, list) else [value]
            )
            flags += [] if value is None else [flag, *values]
        shutil.copytree(translator.data.root, data, ignore=shutil.ignore_patterns("train*"))
        binarized = data / translator.data.binarized.relative_to(translator.data.root)
        source_lang, target_lang = translator.data.languages
        generate = [binarized, "-s", source_lang, "-t", target_lang, "--gen-subset", "benchmark"]
        generate += ["--path", ":".join(map(str, translator.ensemble.paths)), "--cpu"]
        generate += [
            "--user-dir",
            "fairseq_dynfusion",
            "--batch-size",
            640 // translator.decoding.beam,
        ]
        generate += translator.decoding.get_fairseq_flags(system.get("precision"))
        for lines in (sources[:1], sources):
            text.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
            eos = translator.ensemble.source_dictionary.eos()
            rows = [torch.tensor([*translator.encode(line), eos]) for line in lines]
            prefix = binarized / f"benchmark.{source_lang}-{target_lang}.{source_lang}"
            data_subset.save_subset(rows, range(len(rows)), prefix)
            commands = (
                ["-m", "fairseq_dynfusion", "translate", *flags, "--input", text],
                ["-c", PYTHON_SCRIPT, json.dumps(keywords), text],
                ["-m", "fairseq_cli.generate", *generate],
            )
            times = (f"{run_python(*command)[0]:.1f}" for command in commands)
            yield [format_system(system), f"{len(lines):,}", *times]


def read_first_lines(path, count):
    return list(itertools.islice(read_lines(path), count))


def get_keywords(args, system):
    """An adapted directory translates every sentence with its adapted system, by default."""
    keywords = {"model": args.model, "data": args.data and str(args.data), "cpu": True} | system
    is_adapted = AdaptedMetadata.find(keywords["model"]) is not None
    return ({"route": "domain", "memory": False} if is_adapted else {}) | keywords


def format_system(system):
    return " ".join(f"{name}={value}" for name, value in system.items()) or "as stored"


def build_ctranslate2_system(plain, model):
    """Return a translate function with the model, tokenization and settings of `plain`."""
    ctranslate2_baseline.convert_checkpoint(plain.ensemble.paths[0], plain.data.binarized, model)
    translator = ctranslate2_baseline.load_translator(model)

    def translate(sentences):
        results = translator.translate_batch(
            list(map(plain.source.encode, sentences)),
            max_batch_size=CTRANSLATE2_BATCH_SIZE,
            beam_size=plain.decoding.beam,
            length_penalty=plain.decoding.lenpen,
            max_decoding_length=plain.decoding.get_max_length(0),
        )
        return [plain.target.decode(result.hypotheses[0]) for result in results]

    return translate

"""Untrained models at equal work, each run in its own process. Stock ones get no plugin.

A *setting* is a precision, optionally followed by ``partition`` or ``shortlist``.
"""

import functools
import json
import re
import shutil
import sys
from pathlib import Path

import torch

import fairseq_dynfusion
from fairseq_dynfusion.nn.precision import has_bf16
from fairseq_dynfusion.shortlisting import build_shortlist
from fairseq_dynfusion.text.manifest import Manifest

from . import ctranslate2_baseline, data_subset, roofline
from .timing import run_python

BEAM = 5
STOCK_SYSTEMS = ("lstm", "lstm_lm", "lstm --lm-path", "stock transformer")
TRAINING_BASELINES = {"lm": ["lstm_lm"], **dict.fromkeys(["none", "gated", "dynamic"], ["lstm"])}
DECODING_BASELINES = {
    **dict.fromkeys(["gated", "shallow", "dynamic"], ["lstm --lm-path", "lstm"]),
    "transformer": ["stock transformer", "ctranslate2"],
}


def measure_train(args, directory):
    benchmark = Benchmark(args, directory)
    precisions = benchmark.float_precisions
    sampled = [f"{x} partition" for x in precisions if args.device == "cpu"]
    schedule = dict.fromkeys(["lstm_lm", "lstm"], benchmark.stock_precisions) | {"lm": precisions}
    schedule |= dict.fromkeys(["none", "gated", "dynamic"], precisions + sampled)
    yield ["run", "tokens/s", "speedup over", "command, s", "peak GiB", "time / matmul time"]
    yield from benchmark.run_schedule(benchmark.train, schedule, TRAINING_BASELINES)


def measure_decode(args, directory):
    benchmark = Benchmark(args, directory)
    schedule = dict.fromkeys(STOCK_SYSTEMS[:1] + STOCK_SYSTEMS[2:], benchmark.stock_precisions)
    settings = benchmark.float_precisions
    if args.device == "cpu":
        settings = ["fp32", "int8", "int8 shortlist"]
        schedule["ctranslate2"] = settings[1:] if ctranslate2_baseline.IS_INSTALLED else []
    schedule |= dict.fromkeys(DECODING_BASELINES, settings)
    yield ["run", "sentences/s", "speedup over", "command, s", "peak GiB"]
    yield from benchmark.run_schedule(benchmark.decode, schedule, DECODING_BASELINES)


class Benchmark:
    def __init__(self, args, directory):
        self.args, self.directory, self.data = args, directory, directory / "translation"
        self.uses_gpu = args.device == "cuda"
        self.stock_precisions = ["fp32"] + ["fp16"] * self.uses_gpu
        self.float_precisions = ["fp32"] + ["bf16"] * has_bf16(torch.device(args.device))
        self.languages = Manifest.read(args.data).settings.languages
        data_subset.write_subset(
            args.data, directory, self.languages, args.batches, args.batch_size
        )

    def run_schedule(self, measure, schedule, baselines):
        """Yield a row for each system and setting, with its speedup over each run of a baseline."""
        rates = {}
        for system, settings in schedule.items():
            for setting in filter(
                lambda x, s=system: re.search(self.args.only, f"{s} {x}"), settings
            ):
                rate, *costs = measure(system, setting)
                speedups = ", ".join(
                    f"{name} {other_setting}: {rate / other_rate:.2f}"
                    for (name, other_setting), other_rate in rates.items()
                    if name in baselines.get(system, ())
                )
                rates[system, setting] = rate
                row = [f"{system} {setting}", f"{rate:,.1f}", speedups]
                row += [f"{cost:.2f}" if cost else "" for cost in costs]
                print(*row, sep="\t", file=sys.stderr)
                yield row

    def train(self, system, setting):
        precision, *sampling = setting.split()
        # On a GPU, two warm-up epochs cover every batch shape. On a CPU, only one batch warms up.
        epochs = 3 if self.uses_gpu else 1
        flags = self.build_training_arguments(system, precision, self.args.batch_size)
        flags += ["--no-save", "--save-dir", self.directory / "unsaved", "--max-epoch", epochs]
        flags += ["--output-sampling", *sampling] * len(sampling)
        counts, seconds, costs = self.run_probe(
            "train", flags, (epochs - 1) * self.args.batches + 1
        )
        min_seconds = None
        if system in roofline.MATMUL_COUNTS and not sampling:
            name = "dict.txt" if system == "lm" else f"dict.{self.languages[1]}.txt"
            size = len(data_subset.read_vocabulary(self.get_data_directory(system) / name))
            min_seconds = roofline.compute_min_seconds(system, precision, self.args, size, *counts)
        return counts[0] / seconds, *costs, min_seconds and seconds / min_seconds

    def decode(self, system, setting):
        """Time decoding at a fixed output length, which makes model quality irrelevant."""
        precision, *shortlist = setting.split()
        if system == "ctranslate2":
            model, batches_path = self.ctranslate2_files
            if shortlist:
                shutil.copy(self.shortlist, model / "vmap.txt")
            command, flags = (
                system,
                [model, batches_path, BEAM, self.args.output_length, *shortlist],
            )
        else:
            command, flags = "generate", self.build_decoding_arguments(system, precision, shortlist)
        counts, seconds, costs = self.run_probe(command, flags, 1)
        return counts[0] / seconds, *costs

    def run_probe(self, command, arguments, warmup_batch_count):
        """Return the counts and seconds after the warm-up, and the process's seconds and GiB."""
        report_path, probe = self.directory / "report.json", Path(__file__).with_name("probe.py")
        total_seconds, memory = run_python(probe, report_path, command, *arguments)
        batches, gpu_memory = json.loads(report_path.read_text())
        count, seconds, source_count = map(sum, zip(*batches[warmup_batch_count:]))
        return (count, source_count), seconds, (total_seconds, gpu_memory or memory)

    @functools.cached_property
    def shortlist(self):
        build_shortlist(self.args.data, self.directory / "shortlist.txt")
        return str(self.directory / "shortlist.txt")

    @functools.cached_property
    def ctranslate2_files(self):
        model, batches_path = self.directory / "ctranslate2", self.directory / "sources.json"
        ctranslate2_baseline.convert_checkpoint(
            self.ensure_checkpoint("transformer"), self.data, model
        )
        batches = data_subset.read_source_batches(self.data, self.languages, self.args.batch_size)
        batches_path.write_text(json.dumps(batches))
        return model, batches_path

    def ensure_checkpoint(self, system):
        """Return the checkpoint of `system`, training it for one update if it does not exist."""
        path = self.directory / system / "checkpoint_last.pt"
        if not path.exists():
            flags = [*self.build_training_arguments(system, "fp32", 1), "--max-update", 1]
            self.run_probe("train", [*flags, "--save-dir", path.parent], 0)
        return path

    def get_data_directory(self, system):
        return self.directory / "lm" if system.endswith("lm") else self.data

    def build_runtime_flags(self, uses_plugin, precision):
        flags = ["--fp16"] * (precision == "fp16") + ["--cpu"] * (not self.uses_gpu)
        flags += ["--required-batch-size-multiple", 1]
        return flags + ["--user-dir", fairseq_dynfusion.__path__[0]] * uses_plugin

    def build_training_arguments(self, system, precision, batch_size):
        is_lm, is_stock = system.endswith("lm"), system in (*STOCK_SYSTEMS, "transformer")
        sizes = ["decoder-embed-dim", "decoder-hidden-size", "decoder-out-embed-dim"]
        sizes += [] if is_lm else ["encoder-embed-dim", "encoder-hidden-size"]
        flags = (
            "" if system == "transformer" else " ".join(f"--{x} {self.args.width}" for x in sizes)
        )
        flags += " --task language_modeling --sample-break-mode eos" * is_lm
        if is_stock:
            flags += f" --arch {system}" + " --encoder-bidirectional" * (system == "lstm")
        else:
            flags += f" --criterion fusion_cross_entropy --precision {precision} --arch "
            flags += "fusion_lstm_lm" if is_lm else f"dynamic_fusion_lstm --fusion {system}"
        flags += f" --batch-size {batch_size} --optimizer adam --lr 0.001 --disable-validation"
        flags += " --valid-subset train --no-epoch-checkpoints --no-save-optimizer-state"
        arguments = [self.get_data_directory(system), *flags.split(), "--distributed-world-size", 1]
        if system in ("gated", "dynamic"):
            arguments += ["--fusion-lm", self.ensure_checkpoint("lm")]
        return arguments + self.build_runtime_flags(not is_stock, precision)

    def build_decoding_arguments(self, system, precision, uses_shortlist):
        length = self.args.output_length - 1
        flags = f"--beam {BEAM} --min-len {length} --max-len-b {length} --gen-subset train"
        model = system.removeprefix("stock ").removesuffix(" --lm-path").replace("shallow", "none")
        arguments = [self.data, "--path", self.ensure_checkpoint(model), *flags.split()]
        arguments += ["--batch-size", self.args.batch_size]
        if system == "lstm --lm-path":
            arguments += ["--lm-path", self.ensure_checkpoint("lstm_lm"), "--lm-weight", 0.1]
        if system not in STOCK_SYSTEMS:
            overrides = {
                "precision": precision,
                "shortlist": self.shortlist if uses_shortlist else None,
            }
            if system == "shallow":
                overrides["shallow_lm"] = str(self.ensure_checkpoint("lm"))
            arguments += ["--model-overrides", overrides]
        return arguments + self.build_runtime_flags(system not in STOCK_SYSTEMS, precision)

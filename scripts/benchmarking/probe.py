"""Run an unmodified fairseq command or CTranslate2, and record the time of each batch.

usage: probe.py REPORT.json train|generate ARGUMENTS...
       probe.py REPORT.json ctranslate2 MODEL BATCHES.json BEAM LENGTH [shortlist]
"""

import importlib
import json
import sys
from pathlib import Path

import torch
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer
from timing import get_time

batches = []  # (target tokens or sentences, seconds, source tokens)


def get_synchronized_time():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return get_time()


def instrument_fairseq():
    """Time each update from the end of the last, and each search without printing its results."""
    train, search, end_times = Trainer.train_step, FairseqTask.inference_step, [get_time()]

    def train_step(self, samples, *args):
        result = train(self, samples, *args)
        end_times.append(get_time())  # fairseq has synchronized the GPU to log the loss
        source_token_count = samples[0]["net_input"]["src_tokens"].numel()
        batches.append((samples[0]["ntokens"], end_times[-1] - end_times[-2], source_token_count))
        return result

    def inference_step(*args, **options):
        start = get_synchronized_time()
        result = search(*args, **options)
        batches.append((len(result), get_synchronized_time() - start, 0))
        return result

    Trainer.train_step, FairseqTask.inference_step = train_step, inference_step


def run_ctranslate2(model, batches_path, beam, length, shortlist=None):
    """Decode the subword batches in JSON file `batches_path`, with a fixed output `length`."""
    from ctranslate2_baseline import load_translator

    translator = load_translator(model)
    options = {"min_decoding_length": int(length) - 1, "max_decoding_length": int(length)}
    for batch in json.loads(Path(batches_path).read_text()):
        start = get_time()
        translator.translate_batch(batch, beam_size=int(beam), use_vmap=bool(shortlist), **options)
        batches.append((len(batch), get_time() - start, 0))


if __name__ == "__main__":
    _, report_path, command, *arguments = sys.argv
    torch.cuda.reset_peak_memory_stats = lambda *_: None  # the trainer calls it at every update
    if command == "ctranslate2":
        run_ctranslate2(*arguments)
    else:
        instrument_fairseq()
        sys.argv[1:] = arguments
        importlib.import_module(f"fairseq_cli.{command}").cli_main()
    gpu_memory = torch.cuda.is_initialized() and torch.cuda.max_memory_reserved() / 2**30
    Path(report_path).write_text(json.dumps([batches, gpu_memory]))

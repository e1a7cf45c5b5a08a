"""The cost of an n-gram LM, by the size of its text."""

import itertools

from fairseq_dynfusion.io.lines import read_lines

from .timing import run_python

LOAD_SCRIPT = "import sys; from fairseq_dynfusion.lm.loading import load_lm; load_lm(sys.argv[1])"


def measure_lm(args, directory):
    yield ["lines", "lm, s", "peak GiB", "first load, s", "peak GiB"]
    for line_count in args.lines:
        text, lm = directory / f"{line_count}.txt", directory / f"{line_count}.arpa"
        with open(text, "w", encoding="utf-8") as file:
            file.writelines(f"{x}\n" for x in itertools.islice(read_lines(args.mono), line_count))
        flags = ["--data", args.data, "--mono", text, "--out", lm]
        costs = run_python("-m", "fairseq_dynfusion", "lm", *flags)
        costs += run_python("-c", LOAD_SCRIPT, lm)
        yield [f"{line_count:,}", *(f"{cost:.2f}" for cost in costs)]

"""Write PNG plots. This is the only feature that requires matplotlib."""

import importlib.util
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..io.files import atomic_write, check_output
from ..io.lines import PathLike
from ..io.parallel import track_progress
from .corpus_metrics import CorpusMetrics
from .traces import Trace

_STYLE = {
    "text.parse_math": False,  # render $ literally
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#a8b0bd",
}


def write_plots(
    output_directory: PathLike,
    figures: CorpusMetrics,
    traces: Sequence[Trace],
    *,
    font: str | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write ``summary.png`` and, for line N, ``N-source.png``, ``N-words.png`` and ``N-lm.png``.

    Plots that do not apply to the model are skipped. ``font`` is a font file or family.
    """
    if importlib.util.find_spec("matplotlib") is None:
        raise InputError("--plots requires matplotlib; pip install matplotlib, or use --out.")
    import matplotlib.style

    from .fonts import find_font_families

    plots_by_name = _collect_plots(figures, traces)
    plots = {Path(output_directory, f"{name}.png"): draw for name, draw in plots_by_name.items()}
    for path in plots:
        check_output(path, overwrite)
    style = {**_STYLE, "font.family": find_font_families(_concatenate_tokens(traces), font)}
    with matplotlib.style.context(["default", style]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # already logged
        for path, draw in track_progress(plots.items(), "plotting", None, unit=" plots"):
            with atomic_write(path, "wb", overwrite) as file:
                draw().savefig(file, format="png")
    return list(plots)


def _collect_plots(figures: CorpusMetrics, traces: Sequence[Trace]) -> dict[str, Callable[[], Any]]:
    from . import drawing

    plots: dict[str, Callable[[], Any]] = {}
    if figures.perplexity or figures.translator_norm:
        plots["summary"] = partial(drawing.draw_summary, figures)
    for trace in traces:
        step = trace.steps[0]
        for name, plotted_value, draw in (
            ("source", step.source_attention, drawing.draw_source_attention),
            ("words", step.word_attention, drawing.draw_word_attention),
            ("lm", step.best_without_lm, drawing.draw_lm_effect),
        ):
            if plotted_value is not None:
                plots[f"{trace.line_number}-{name}"] = partial(draw, trace)
    return plots


def _concatenate_tokens(traces: Sequence[Trace]) -> str:
    tokens = [token for trace in traces for token in trace.source_tokens]
    for step in (step for trace in traces for step in trace.steps):
        candidates = [step.best, step.best_without_lm, *(step.word_attention or ())]
        tokens += [step.token, *(candidate.token for candidate in candidates if candidate)]
    return "".join(tokens)

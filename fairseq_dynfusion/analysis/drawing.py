"""Draw the matplotlib figures that ``plots`` saves. The plotted fields must not be None."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .corpus_metrics import CorpusMetrics
from .formatting import NORMS, PERPLEXITIES, format_weight, get_metrics
from .traces import Trace

BLUE, AMBER, GRAY = "#2563eb", "#d97706", "#a8b0bd"
ROW_HEIGHT = 0.27  # inches per token
MAX_INCHES = 40
MAX_LABEL_LENGTH = 20  # characters


def draw_summary(metrics: CorpusMetrics) -> Figure:
    """Draw bar charts of the perplexities and the two Frobenius norms."""
    ratio = f" (ratio {metrics.norm_ratio:.2f})" if metrics.norm_ratio else ""
    groups = {
        "Perplexity of the references (log scale)": get_metrics(metrics, PERPLEXITIES),
        f"Frobenius norms in the output matrix{ratio}": get_metrics(metrics, NORMS)[:2],
    }
    groups = {title: group for title, group in groups.items() if group}
    heights = [len(group) + 1 for group in groups.values()]
    figure = _create_figure(6.5, 0.4 * sum(heights) + 0.3)
    panels = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, group) in zip(panels, groups.items()):
        values = [metric.value for metric in group]
        lengths = np.log(values) if title.startswith("Perplexity") else values
        colors = [BLUE] + [AMBER] * (len(group) - 1)
        bars = axes.barh([metric.name for metric in group], lengths, 0.65, color=colors)
        axes.bar_label(bars, [metric.text for metric in group], padding=4)
        axes.set(title=title, xticks=[])
        axes.spines["bottom"].set_visible(False)
        axes.margins(x=0.15)
        axes.invert_yaxis()
    return figure


def draw_source_attention(trace: Trace) -> Figure:
    width = ROW_HEIGHT * len(trace.source_tokens) + 2.4
    figure = _create_figure(width, ROW_HEIGHT * len(trace.steps) + 1.4)
    axes = _label_step_rows(figure.subplots(), trace)
    weights = np.array([step.source_attention for step in trace.steps])
    image = axes.imshow(weights, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    labels = list(map(_truncate_label, trace.source_tokens))
    axes.set_xticks(range(len(labels)), labels, rotation=60, ha="left", rotation_mode="anchor")
    axes.xaxis.tick_top()
    figure.colorbar(image, label="source attention", aspect=30)
    return figure


def draw_word_attention(trace: Trace) -> Figure:
    """Draw the top word-attention weights, one row per step, as in table 6.7 of the thesis."""
    rows = [step.word_attention or [] for step in trace.steps]
    figure = _create_figure(9.5, ROW_HEIGHT * len(rows) + 0.8)
    axes = _label_step_rows(figure.subplots(), trace)
    weights = [[candidate.weight for candidate in row] for row in rows]
    axes.imshow(weights, cmap="BuGn", vmin=0, vmax=1.8, aspect="auto")
    for y, row in enumerate(rows):
        for x, (token, weight) in enumerate(row):
            axes.text(x - 0.45, y, _truncate_label(token, 9), va="center")
            label = format_weight(weight)
            axes.text(x + 0.42, y, label, va="center", ha="right", size=8, alpha=0.7)
    axes.set(title="Word attention: the top five at each step", xticks=[])
    return figure


def draw_lm_effect(trace: Trace) -> Figure:
    """Draw each token's probability with and without the LM, any gate, and changed predictions."""
    steps, rows = trace.steps, np.arange(len(trace.steps))
    has_gate = steps[0].gate is not None
    figure = _create_figure(8 if has_gate else 6.5, ROW_HEIGHT * len(steps) + 1.2)
    panels = figure.subplots(1, 2 + has_gate, sharey=True, width_ratios=[3, *[2] * (1 + has_gate)])
    probability_axes, change_axes = _label_step_rows(panels[0], trace), panels[-1]
    with_lm, without_lm = np.array([(x.probability, x.probability_without_lm) for x in steps]).T
    probability_axes.barh(rows - 0.2, with_lm, 0.4, color=BLUE, label="the model")
    probability_axes.barh(rows + 0.2, without_lm, 0.4, color=GRAY, label="without the LM")
    probability_axes.set(title="Probability of the token", xlim=(0, 1))
    figure.legend(loc="outside lower left", ncols=2, frameon=False)
    if has_gate:
        panels[1].barh(rows, [step.gate for step in steps], 0.6, color=AMBER)
        panels[1].set(title="Gate", xlim=(0, 1))
        panels[1].tick_params(left=False)
    change_axes.set_title("Choice changed by the LM")
    change_axes.axis("off")
    for y, step in enumerate(steps):
        if step.changed and step.best_without_lm:
            change = " → ".join(map(_truncate_label, (step.best_without_lm.token, step.best.token)))
            change_axes.text(0, y, change, va="center")
            for axes in panels[:-1]:
                axes.axhspan(y - 0.5, y + 0.5, color=AMBER, alpha=0.13, lw=0, zorder=0)
    return figure


def _create_figure(width: float, height: float) -> Figure:
    return Figure((min(width, MAX_INCHES), min(height, MAX_INCHES)), dpi=150, layout="constrained")


def _label_step_rows(axes: Axes, trace: Trace) -> Axes:
    axes.set_yticks(range(len(trace.steps)), [_truncate_label(step.token) for step in trace.steps])
    axes.set_ylim(len(trace.steps) - 0.5, -0.5)
    return axes


def _truncate_label(token: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    return token if len(token) <= max_length else token[: max_length - 1] + "…"

"""Format corpus metrics: their labels, their descriptions and a one-sentence conclusion."""

from typing import NamedTuple

from ..io.tables import render_table
from .corpus_metrics import CorpusMetrics


class FormattedMetric(NamedTuple):
    name: str
    value: float
    text: str
    description: str


MetricFormats = dict[str, tuple[str, str, str]]  # metric field -> label, format spec, description

PERPLEXITIES: MetricFormats = {
    "perplexity": ("The model", ",.2f", "with its decoding settings"),
    "without_lm_perplexity": ("Without the LM", ",.2f", "its term is omitted"),
    "wrong_lm_perplexity": ("With the wrong LM", ",.2f", "it reads another sentence"),
    "lm_perplexity": ("The LM alone", ",.2f", "it never sees the source"),
}
INFLUENCE: MetricFormats = {
    "lm_share": ("LM share", ".1%", "probability mass that its term moves"),
    "changed": ("Changed", ".1%", "steps with a different top token"),
    "corrected": ("Corrected", ".1%", "changed to the reference's token"),
    "spoilt": ("Regressed", ".1%", "changed from the reference's token"),
    "gate": ("Gate", ".3f", "mean, from 0 (closed) to 1"),
    "word_attention_mass": ("Word weights", ".3f", "sum of attention × LM probability"),
}
NORMS: MetricFormats = {
    "translator_norm": ("Translator", ",.2f", "its half of the output matrix"),
    "lm_norm": ("LM", ",.2f", "the other half"),
    "norm_ratio": ("Ratio", ",.2f", "translator norm / LM norm"),
}
MIN_WRONG_LM_RATIO = 1.01  # below this perplexity ratio, the model ignores its LM
GROUPS = {"Perplexity": PERPLEXITIES, "Influence of the LM": INFLUENCE, "Frobenius norm": NORMS}


def get_metrics(metrics: CorpusMetrics, formats: MetricFormats) -> list[FormattedMetric]:
    """Format the fields of ``metrics`` that are listed in ``formats`` and are not None."""
    return [
        FormattedMetric(name, value, format(value, format_spec), description)
        for field, (name, format_spec, description) in formats.items()
        if (value := getattr(metrics, field)) is not None
    ]


def get_metric_groups(metrics: CorpusMetrics) -> dict[str, list[FormattedMetric]]:
    """Return the available metrics by group title, omitting empty groups."""
    groups = {title: get_metrics(metrics, formats) for title, formats in GROUPS.items()}
    return {title: group for title, group in groups.items() if group}


def format_metrics(metrics: CorpusMetrics) -> str:
    """Return the conclusion, followed by a text table per metric group."""
    parts = [format_conclusion(metrics), f"{metrics.model}: {format_conditions(metrics)}"]
    for title, group in get_metric_groups(metrics).items():
        rows = [[f"{metric.name}: {metric.description}", metric.text] for metric in group]
        parts.append(render_table([title, ""], rows))
    return "\n\n".join(parts)


def format_conclusion(metrics: CorpusMetrics) -> str:
    """Summarize ``metrics`` in one sentence.

    A fused model is trained to rely on its LM, so it is compared with the wrong-LM perplexity. A
    model whose LMs are added at decoding is compared with its perplexity without them.
    """
    perplexity, without_lm = metrics.perplexity, metrics.without_lm_perplexity
    if not (metrics.lm or metrics.decoding_lms or without_lm):
        return "This model uses no LM; pass one with --shallow-lm to see what it would change."
    if perplexity is None or without_lm is None:
        return "There are no references to evaluate the LM on; pass them with --ref."
    corrected, regressed = metrics.corrected or 0, metrics.spoilt or 0
    choices = f"corrects {corrected:.1%} of the model's choices and regresses {regressed:.1%}"
    if not metrics.lm:
        helps = perplexity < without_lm and corrected >= regressed
        hurts = perplexity > without_lm and corrected <= regressed
        effect = "helps" if helps else "hurts" if hurts else "has a mixed effect"
        return (
            f"The LM {effect} on this text: it takes the perplexity from {without_lm:,.2f} to "
            f"{perplexity:,.2f}, {choices}."
        )
    if (wrong_lm := metrics.wrong_lm_perplexity) is None:
        return f"In this one sentence, the LM {choices}."
    uses_lm = wrong_lm > MIN_WRONG_LM_RATIO * perplexity
    use = "uses its LM" if uses_lm else "gains nothing from what its LM reads"
    return (
        f"The model {use}: its perplexity is {perplexity:,.2f}, and {wrong_lm:,.2f} when the LM "
        "reads the wrong sentence."
    )


def format_conditions(metrics: CorpusMetrics) -> str:
    method = f"{metrics.fusion} fusion with {metrics.lm}" if metrics.lm else "no fusion"
    if metrics.decoding_lms:
        added_lms = ", ".join(f"{weight:g} × {lm}" for lm, weight in metrics.decoding_lms.items())
        method = f"{method}; " * bool(metrics.lm) + f"decoding adds {added_lms}"
    if not metrics.sentences:
        return f"{method}; no references to measure on"
    return f"{method}; measured on {metrics.sentences:,} references, {metrics.tokens:,} tokens"


def format_weight(weight: float) -> str:
    """Format ``weight`` with two decimals, or as 3e-7 if it would round to 0.00."""
    return f"{weight:.0e}".replace("e-0", "e-") if 0 < weight < 0.005 else f"{weight:.2f}"

"""Render HTML reports from the Jinja2 templates in ``templates/``."""

from collections.abc import Sequence

from ..io.files import check_output, write_text
from ..io.lines import PathLike
from .corpus_metrics import CorpusMetrics
from .formatting import format_conclusion, format_conditions, format_weight, get_metric_groups
from .traces import Trace

EXPANDED_TRACE_COUNT = 3  # the step tables of later traces start collapsed

# Field of ``Step`` -> column heading and description.
_COLUMNS = {
    "probability": ("Probability", "is the model's probability of the token, given its prefix."),
    "probability_without_lm": ("Without LM", "is the same probability without the LM term."),
    "best_without_lm": ("LM changed", "the most probable token, from the first to the second."),
    "gate": ("Gate", "is the weight of the LM term; for a vector gate, its mean."),
    "source_attention": ("Source attention", "is shaded in proportion to the attention weight."),
    "word_attention": ("Word attention", "lists the five words with the highest attention weight."),
    "word_attention_mass": ("Word weights", "sums attention × LM probability over all words."),
    "lm_top": ("LM expects", "these tokens of its own vocabulary, without seeing the source."),
}


def render_template(name: str, **context: object) -> str:
    """Render the template ``name``, which extends ``base.html``. ``context`` is escaped."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template(name).render(context)


def write_report(
    path: PathLike, figures: CorpusMetrics, traces: Sequence[Trace], *, overwrite: bool = False
) -> None:
    """Write an HTML page with the corpus metrics ``figures`` and a step table for each trace."""
    check_output(path, overwrite)
    page = render_template(
        "inspection.html",
        model=figures.model,
        conclusion=format_conclusion(figures),
        conditions=format_conditions(figures),
        metric_groups=get_metric_groups(figures),
        traces=traces,
        expanded_trace_count=EXPANDED_TRACE_COUNT,
        get_columns=_get_columns,
        format_weight=format_weight,
    )
    write_text(path, page, overwrite)


def _get_columns(trace: Trace) -> dict[str, tuple[str, str]]:
    """Return the items of ``_COLUMNS`` whose field is set in the steps of ``trace``."""
    step = trace.steps[0]
    return {field: column for field, column in _COLUMNS.items() if getattr(step, field) is not None}

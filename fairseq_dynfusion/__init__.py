"""Language-model fusion for fairseq.

Importing the package registers its models, tasks, criterion, scorer and tokenizers with fairseq:
immediately if fairseq is imported, otherwise when it is. Text-only commands thus never import
torch. A subpackage whose modules import fairseq imports it first in its ``__init__``, so that
registration never sees a partially initialized module.
"""

import importlib
from typing import Any

import fairseq_dynfusion_compat

__version__ = "0.2.0"

# The public names, and the module of each. They are imported on first use.
_PUBLIC = {
    "InputError": "errors",
    "Settings": "text.manifest",
    "prepare": "preparing.prepare",
    "TextTools": "text.data_directory",
    "build_ngram_lm": "ngram.building",
    "adapt": "adapting.adapt",
    "distill": "adapting.distill",
    "score_files": "evaluation.score_files",
    "average_checkpoints": "averaging",
    "TextTranslator": "inference.text_translator",
    "DecodingConfig": "decoding.config",
    "tune": "tuning.tune",
    "Inspector": "analysis.inspector",
    "write_report": "analysis.report",
    "write_plots": "analysis.plots",
    "Reranker": "tuning.reranking",
}


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_PUBLIC[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_PUBLIC])


fairseq_dynfusion_compat.install(
    callback=lambda: importlib.import_module(".integration.registry", __name__)
)

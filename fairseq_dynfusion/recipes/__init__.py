"""Experiments from a raw corpus to result tables: ``dynfusion run`` and ``dynfusion report``.

``loading`` parses YAML into a ``config``, ``job_graph`` turns that into jobs, and ``runner`` runs
them. Each finished system has one of the ``results``, which become the ``rows`` of ``tables``.
"""

from pathlib import Path

SHIPPED_DIRECTORY = Path(__file__).with_name("shipped")
VOCABULARIES = ("word", "bpe", "bpe+word", "sentencepiece", "sentencepiece+word")
DEFAULT_BASELINES = ("none", "prenorm", "none+shallow", "none-init")


def list_shipped_recipes() -> list[str]:
    return sorted(path.stem for path in SHIPPED_DIRECTORY.glob("*.yaml"))

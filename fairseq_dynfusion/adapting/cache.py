"""Stores translations in the work directory, under a digest of the system and the sources."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ..decoding.config import DecodingConfig
from ..evaluation.statistics import METRICS
from ..inference.streaming import translate_stream
from ..inference.text_translator import TextTranslator
from ..io.digest import compute_digest
from ..io.files import atomic_write, read_json, write_json
from ..io.lines import read_lines
from ..tuning.dev_set import RawSet
from .directory import hash_system

logger = logging.getLogger(__name__)

type Outputs = dict[str, list[str]]  # each system's translations of one set


def translate_shards[Side](
    translate: Callable[[Sequence[str]], Sequence[tuple[Side, Side]]],
    lines: Sequence[str],
    shard_size: int,
    prefix: Path,
    system_digest: str,
    *options: object,
) -> list[tuple[Side, Side]]:
    """Return the pairs that ``translate`` yields for ``lines``, stored as ``PREFIX-DIGEST.json``.

    ``system_digest`` and ``options`` identify ``translate``. An interruption loses one shard.
    """
    pairs: list[tuple[Side, Side]] = []
    for start in range(0, len(lines), shard_size):
        shard = lines[start : start + shard_size]
        path = Path(f"{prefix}-{compute_digest(system_digest, shard, *options)}.json")
        if not path.exists():
            logger.info("lines %d to %d of %d", start + 1, start + len(shard), len(lines))
            write_json(path, {"shard": {"pairs": translate(shard)}})
        pairs += map(tuple, read_json(path, "shard", "dynfusion adapt")["pairs"])
    return pairs


class TranslationCache:
    """Translates and scores held-out sets, each only once for each system."""

    def __init__(self, work_directory: Path) -> None:
        self._work_directory = work_directory

    def translate_systems(
        self, systems: dict[str, tuple[TextTranslator, DecodingConfig]], name: str, pairs: RawSet
    ) -> Outputs:
        logger.info("translating the %s set: %d sentences", name, len(pairs.sources))
        return {
            system: self.translate_sources(translator, pairs.sources, decoding)
            for system, (translator, decoding) in systems.items()
        }

    def score_system(
        self, translator: TextTranslator, decoding: DecodingConfig, pairs: RawSet | None
    ) -> dict[str, float] | None:
        """Return each metric on ``pairs``, if there are any."""
        if pairs is None:
            return None
        translations = self.translate_sources(translator, pairs.sources, decoding)
        totals = pairs.evaluator.statistics(translations).sum(0)
        return {name: float(metric(totals)) for name, metric in METRICS.items()}

    def translate_sources(
        self,
        translator: TextTranslator,
        sources: Sequence[str],
        decoding: DecodingConfig | None = None,
    ) -> list[str]:
        """Translate as ``dynfusion translate`` does. Without ``decoding``, nothing is reused."""
        system_digest = decoding and hash_system(translator.ensemble, decoding)
        path = self._work_directory / f"translations-{compute_digest(system_digest, sources)}.txt"
        if not (decoding and path.exists()):
            source_path = self._work_directory / "sources.txt"
            with atomic_write(source_path) as file:
                file.writelines(" ".join(line.splitlines()) + "\n" for line in sources)
            with atomic_write(path) as file, _suppress_truncation_warnings():
                translate_stream(
                    translator, source_path, file, **vars(decoding) if decoding else {}
                )
        return list(read_lines(path, normalize=False))


@contextlib.contextmanager
def _suppress_truncation_warnings() -> Iterator[None]:
    """The warning names ``--max-length``, which ``adapt`` and ``distill`` do not have."""
    translator_logger = logging.getLogger(TextTranslator.__module__)
    level = translator_logger.level
    translator_logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        translator_logger.setLevel(level)

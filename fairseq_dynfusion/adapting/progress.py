"""Prints the plan and the progress of ``adapt``, and records each stage for its report."""

from __future__ import annotations

import contextlib
import logging
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

from ..evaluation.statistics import METRICS
from ..jobs.progress import format_duration

logger = logging.getLogger(__name__)

type StageRecord = dict[str, Any]  # an element of report["stages"]


class StageLog:
    """``stages`` and ``skipped`` become the report's keys of those names."""

    def __init__(self) -> None:
        self.stages: list[StageRecord] = []
        self.skipped: list[str] = []

    def print_plan(self, estimates: Mapping[str, float]) -> None:
        """``estimates`` has the expected seconds of each planned stage, in order."""
        lines = [f"  {name}: {format_duration(seconds)}" for name, seconds in estimates.items()]
        total = format_duration(sum(estimates.values()))
        logger.info("\n".join([f"the plan takes roughly {total} on this machine:", *lines]))

    def record_skip(self, sentence: str) -> None:
        logger.info(sentence)
        self.skipped.append(sentence)

    @contextlib.contextmanager
    def record_stage(self, name: str) -> Iterator[StageRecord]:
        """Time the stage ``name``. The caller fills in its record's scores and ``detail``."""
        logger.info("%s: started", name)
        record: StageRecord = {
            "name": name,
            "kept": True,
            "detail": None,
            "test": None,
        } | dict.fromkeys(METRICS)
        start_time, start_cpu_time = time.monotonic(), _get_cpu_time()
        yield record
        record["seconds"] = time.monotonic() - start_time
        record["cpu_seconds"] = _get_cpu_time() - start_cpu_time
        self.stages.append(record)
        results = [record["detail"], record["bleu"] is not None and describe_scores(record)]
        summary = "".join(f"; {result}" for result in results if result)
        logger.info("%s: finished in %s%s", name, format_duration(record["seconds"]), summary)


def describe_scores(scores: Mapping[str, Any]) -> str:
    return f"dev BLEU {scores['bleu']:.2f}, chrF {scores['chrf']:.2f}"


def _get_cpu_time() -> float:
    """Return the user and system seconds of this process and its finished children."""
    return sum(os.times()[:4])

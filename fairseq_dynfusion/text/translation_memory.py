"""Exact-match lookup in a translation memory."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import InputError
from ..io.lines import PathLike, normalize


@dataclass(frozen=True)
class TranslationMemory:
    """Sources match up to Unicode composition and spacing; case, width and punctuation count."""

    entries: dict[str, str] = field(default_factory=dict)  # normalized source -> target

    @staticmethod
    def from_pairs(pairs: Iterable[tuple[str, str]]) -> TranslationMemory:
        """Of a source's conflicting targets, keep the most frequent, and among those the last.

        A target is unchanged, except that it is stripped and its line breaks become spaces.
        """
        entries: dict[str, str] = {}
        counts: Counter[tuple[str, str]] = Counter()
        for source, target in pairs:
            key, text = normalize(source), " ".join(target.strip().splitlines())
            if key and normalize(text):
                counts[key, text] += 1
                if counts[key, text] >= counts[key, entries.get(key, text)]:
                    entries[key] = text
        return TranslationMemory(entries)

    @staticmethod
    def load(path: PathLike) -> TranslationMemory:
        try:
            return TranslationMemory(dict(json.loads(Path(path).read_bytes())))
        except (ValueError, TypeError):
            raise InputError(f"{path} is damaged; copy the whole directory again.") from None

    def save(self, path: PathLike) -> None:
        Path(path).write_text(json.dumps(self.entries, ensure_ascii=False, indent=0), "utf-8")

    def get(self, source: str) -> str | None:
        """Return the stored translation of ``source``, or None if there is no exact match."""
        return self.entries.get(normalize(source)) if self.entries else None

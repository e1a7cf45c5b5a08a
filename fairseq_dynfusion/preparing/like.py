"""``prepare --like``: reuses the settings and vocabulary of an existing data directory."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from ..errors import InputError, format_flag
from ..io.lines import read_lines
from ..text.data_directory import DataDirectory
from ..text.manifest import Settings
from .splits import Split

OVERRIDABLE_SETTINGS = ("max_length", "keep_overlap")  # they filter lines, but do not affect tokens
MAX_UNKNOWN_FRACTION = 0.5  # of the new text's tokens
MAX_HELD_OUT_SENTENCES = 100_000  # sentences decoded from a binarized valid or test set


def inherit_settings(data_directory: DataDirectory, overrides: Mapping[str, Any]) -> Settings:
    """Return the directory's settings, in either direction. Reject conflicting ``overrides``."""
    settings = data_directory.settings
    source, target = settings.languages
    is_reversed = overrides.get("source_lang") == target or overrides.get("target_lang") == source
    if is_reversed and not settings.hf_name:
        settings = dataclasses.replace(
            settings, source_lang=target, target_lang=source, lm_subword="same"
        )
    for name, value in overrides.items():
        if name not in OVERRIDABLE_SETTINGS and value != getattr(settings, name):
            raise InputError(
                f"{format_flag(name, value)} contradicts --like {data_directory.root}, where it is "
                f"{getattr(settings, name)}; omit it."
            )
    overridable = {x: overrides.get(x, getattr(Settings, x)) for x in OVERRIDABLE_SETTINGS}
    return dataclasses.replace(settings, **overridable)


def get_overrides(settings: Settings) -> dict[str, Any]:
    """Return the fields of ``settings`` that differ from their defaults."""
    fields = dataclasses.fields(settings)
    return {f.name: value for f in fields if (value := getattr(settings, f.name)) != f.default}


def read_held_out_lines(data_directory: DataDirectory, lang: str) -> Iterator[str]:
    """Yield the directory's valid and test sentences in ``lang``, which training must exclude."""
    for split in ("valid", "test"):
        if raw := data_directory.get_raw_path(split, lang):
            yield from read_lines(raw)
            continue
        for tokens in data_directory.read_sentences([split], lang, MAX_HELD_OUT_SENTENCES):
            yield data_directory.get_pipeline(lang).decode(tokens)


def check_vocabulary_coverage(split: Split, data_directory: DataDirectory) -> None:
    """Raise ``InputError`` if most tokens of ``split`` are out of the directory's vocabulary."""
    for name, tokens in split.statistics.tokens.items():
        if (unknown := split.statistics.unknown[name]) > MAX_UNKNOWN_FRACTION * tokens:
            raise InputError(
                f"{unknown / tokens:.0%} of the {name} tokens of {split} are unknown to "
                f"{data_directory.root}; give text in its languages, "
                f"{' and '.join(data_directory.languages)}, and tokenize it first if the "
                "directory's text was pretokenized."
            )

"""Reads and writes ``adapted.json``, which describes the output of ``dynfusion adapt``."""

from __future__ import annotations

import dataclasses
import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError
from ..io.files import read_json, write_json
from ..io.lines import PathLike
from ..io.transaction import list_files
from ..text.manifest import HF_PREFIX
from .config import DecodingConfig, resolve_path

ADAPTED_FILE = "adapted.json"  # present exactly when the directory is complete
DATA = "data"
WORK = "work"  # cached stage outputs, which translation does not need
FORMAT_VERSION = 2  # adds original_models, router and memory to format 1


class AdaptedMetadata(NamedTuple):
    """The content of ``adapted.json``, with its relative paths resolved."""

    models: list[str]
    data: Path
    decoding: DecodingConfig
    original_models: list[str]  # before fine-tuning; empty if ``models`` are the originals
    router: str | None
    memory: str | None

    @staticmethod
    def find(path: PathLike) -> AdaptedMetadata | None:
        """Load the adapted directory ``path``. Return None if it is not one."""
        directory = Path(path)
        if not (directory / ADAPTED_FILE).is_file():
            if (directory / WORK).is_dir():
                raise InputError(f"{directory} is unfinished; run the same dynfusion adapt again.")
            return None
        translator = read_translator_section(directory)
        decoding = DecodingConfig.load(directory / ADAPTED_FILE)
        resolve = functools.partial(_resolve_path, directory)
        hub_sources = {HF_PREFIX + name for name in translator.get("downloads", ())}
        return AdaptedMetadata(
            list(map(resolve, translator["models"])),
            directory / DATA,
            decoding.map_paths(lambda path: path if path in hub_sources else resolve(path)),
            list(map(resolve, translator.get("original_models", ()))),
            *(translator.get(key) and resolve(translator[key]) for key in ("router", "memory")),
        )


def read_translator_section(directory: Path) -> dict[str, Any]:
    """Return the ``translator`` object of ``adapted.json``, after checking its format version."""
    translator = read_json(directory / ADAPTED_FILE, "translator", "dynfusion adapt")
    if translator.get("format") not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{directory} has format {translator.get('format')}, and this fairseq-dynfusion reads "
            f"formats 1 to {FORMAT_VERSION}; upgrade the package."
        )
    return translator


def write_adapted(
    directory: Path, components: dict[str, Any], decoding: DecodingConfig, report: Any
) -> None:
    """Write ``adapted.json``, which lists all files that are in ``directory``.

    ``components`` has the paths of the models, the router and the memory. They and the paths in
    ``decoding`` are relative to ``directory``. Its ``downloads`` are the LMs that stay on the hub.
    """
    translator = {"format": FORMAT_VERSION, **components, "files": list_files(directory)}
    document = {"translator": translator, "decoding": dataclasses.asdict(decoding)}
    write_json(directory / ADAPTED_FILE, {**document, "report": report})


def _resolve_path(directory: Path, name: str) -> str:
    if (path := resolve_path(name, directory)) == name:
        raise InputError(
            f"{os.path.join(directory, name)} is missing; copy the whole directory again."
        )
    return path

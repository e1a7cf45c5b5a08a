"""Splits the paragraphs of raw text, since fine-tuning uses single sentences."""

from __future__ import annotations

import codecs
from pathlib import Path

from ..documents.sentences import find_sentences
from ..io.digest import compute_digest
from ..io.files import atomic_write
from ..io.lines import PathLike
from ..preparing.corpus import read_mono
from ..text.manifest import Settings


def split_paragraphs(
    path: PathLike, settings: Settings, encoding: str, output_directory: Path, side: int = 1
) -> PathLike:
    """Return a file of the sentences in ``path``, one on each line. ``side=0`` reads sources.

    That is ``path`` itself if it has no paragraph, and otherwise a copy in the same ``encoding``.
    """
    lang = settings.languages[side]
    code = settings.get_language_code(lang)

    def split_line(line: str) -> list[str]:
        return [line[start:end] for start, end in find_sentences(line, code, settings.pretokenized)]

    if not any(len(split_line(line)) > 1 for line in read_mono(path, lang, encoding)):
        return path
    digest = compute_digest(encoding, paths=[path])
    output_path = output_directory / f"sentences-of-{Path(path).name}-{digest}.txt"
    if not output_path.exists():
        encoder = codecs.getincrementalencoder(encoding)("replace")
        with atomic_write(output_path, "wb") as file:
            for line in read_mono(path, lang, encoding):
                file.writelines(encoder.encode(f"{sentence}\n") for sentence in split_line(line))
    return output_path

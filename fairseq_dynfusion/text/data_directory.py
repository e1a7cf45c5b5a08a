"""A data directory of ``dynfusion prepare`` or ``fairseq-preprocess``, and its text pipelines."""

from __future__ import annotations

import copy
import dataclasses
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..io.files import write_text
from ..io.lines import PathLike, read_lines
from .binarized import SIDE_NAMES, find_datasets, read_sentences, read_vocabulary
from .integrity import (
    TEXT_TAG,
    build_corruption_error,
    check_file,
    check_subword_model,
    check_whole_words,
)
from .manifest import (
    LM,
    MANIFEST,
    MODELS,
    RAW,
    TRANSLATION,
    Manifest,
    Settings,
    get_dictionary_path,
    get_model_path,
    write_manifest,
)
from .pipeline import Pipeline, ToolPipeline
from .tools import LANG, TextTools

__all__ = ["DataDirectory", "TextTools"]

_DATASET_NAME = re.compile(r"[^.]+\.(\w+)-(\w+)\.(?:\1|\2)(?:\.idx)?")  # train.en-ja.ja.idx
# The dictionary of all languages, as M2M-100 and NLLB-200 publish it.
_SHARED_DICTIONARIES = ("model_dict*.txt", "dictionary.txt")


class DataDirectory:
    """A prepared directory, its ``translation/``, or a plain one of ``fairseq-preprocess``.

    ``tools`` describe the tokenization of a plain directory; a prepared one rejects them.
    ``languages`` select the direction. The default is the manifest's or, in a plain directory,
    ``usual`` and then that of the file names.
    """

    def __init__(
        self,
        path: PathLike,
        tools: TextTools = TextTools(),  # noqa: B008 (it is frozen)
        languages: tuple[str | None, str | None] = (None, None),
        usual: tuple[str | None, str | None] = (None, None),
    ) -> None:
        resolved = Path(path).resolve()
        if not resolved.is_dir():
            problem = "is not a directory" if resolved.exists() else "does not exist"
            raise InputError(f"the data directory {path} {problem}; check the path.")
        is_subdirectory = resolved.name == TRANSLATION and (resolved.parent / MANIFEST).is_file()
        self.root = resolved.parent if is_subdirectory else Path(path)
        self.shared_dictionary = _find_shared_dictionary(self.root)
        # Some labs keep another program's manifest.json beside their dictionaries.
        has_dictionaries = self.shared_dictionary or any(self.root.glob("dict.*.txt"))
        is_plain = has_dictionaries and not (self.root / TRANSLATION).is_dir()
        self._manifest = None if is_plain else self._read_manifest(tools)
        self._fixed_dictionary: Path | None = None
        self._file_labels: dict[str, str] = {}  # where file names have a side, not a language
        self._pipelines: dict[str, Pipeline] = {}
        self.is_prepared = self._manifest is not None
        self.reads_raw_text = self.is_prepared or bool(tools)
        self.binarized = self.root / TRANSLATION if self.is_prepared else self.root
        self.tools: TextTools | None = tools  # None for the built-in text pipeline
        if self._manifest:
            self.settings = _select_direction(self._manifest.settings, languages, self.root)
            self.tools = self._manifest.tools
        else:
            source, target = languages[0] or usual[0], languages[1] or usual[1]
            self.settings = _build_settings(tools, *self._resolve_languages(source, target))

    @property
    def languages(self) -> tuple[str, str]:
        return self.settings.languages

    @property
    def has_side_names(self) -> bool:
        """Whether the files of ``languages`` are named SRC and TGT, as in IndicTrans2."""
        return bool(self._file_labels)

    def reverse_direction(self) -> DataDirectory:
        """Return a copy with the source and target languages swapped."""
        other = copy.copy(self)
        other.settings = _select_direction(self.settings, self.languages[::-1], self.root)
        return other

    @property
    def scoring_options(self) -> dict[str, Any]:
        """The keyword arguments of ``Evaluator`` for the target language."""
        return {
            "lang": self.settings.target_lang,
            "tokenized": self.settings.pretokenized,
            "lowercase": self.settings.lowercase,
        }

    def get_pipeline(self, lang: str) -> Pipeline:
        """Return the pipeline between raw text in ``lang`` and the models' tokens."""
        if lang not in self._pipelines:
            self.settings.check_language_name(lang, self.root)
            load = self._load_prepared_pipeline if self.is_prepared else self._load_plain_pipeline
            self._pipelines[lang] = load(lang)
        return self._pipelines[lang]

    def get_dictionary_path(self, lang: str) -> Path:
        path = self.binarized / f"dict.{self._get_file_label(lang)}.txt"
        return self._fixed_dictionary or (path if path.exists() else self.shared_dictionary or path)

    def with_fixed_dictionary(self, path: Path | None) -> DataDirectory:
        """Return this directory with ``path`` as every language's dictionary; None undoes it."""
        if path == self._fixed_dictionary:
            return self
        other = copy.copy(self)
        other._fixed_dictionary, other._pipelines = path, {}
        return other

    def get_subword_model_path(self, lang: str) -> Path | None:
        """Return the file that ``tools`` name for ``lang``."""
        return self.tools.get_model_path(self._get_file_label(lang)) if self.tools else None

    def find_datasets(self, split: str, lang: str) -> list[Path]:
        """Return the path prefixes of the binarized datasets of ``lang`` in ``split``."""
        return find_datasets(self.binarized, split, self._get_file_label(lang))

    def read_sentences(
        self, splits: Sequence[str], lang: str, max_count: int = 300
    ) -> list[list[str]]:
        """Read the first ``max_count`` sentences of each dataset of ``lang`` in ``splits``."""
        prefixes = [prefix for split in splits for prefix in self.find_datasets(split, lang)]
        vocabulary = read_vocabulary(self.get_dictionary_path(lang)) if prefixes else []
        return [row for prefix in prefixes for row in read_sentences(prefix, vocabulary, max_count)]

    def get_raw_path(self, split: str, lang: str) -> Path | None:
        """Return the path of the untokenized ``valid`` or ``test`` text, if there is one."""
        path = self.root / RAW / f"{split}.{lang}"
        if self._manifest is None or not path.is_file():
            return None
        check_file(self.root, self._manifest, path)
        expected_count = self._manifest.report.get("splits", {}).get(split, {}).get("read")
        if expected_count and expected_count != (line_count := sum(1 for _ in read_lines(path))):
            raise build_corruption_error(
                path, f"it has {line_count:,} lines, and was written with {expected_count:,}"
            )
        return path

    def export(self, out: PathLike, valid: Sequence[Sequence[str]] = ()) -> None:
        """Write a relocatable prepared directory ``out`` of the dictionaries and text models.

        ``valid`` is an optional dev set: the raw sentences of each language.
        """
        out = Path(out)
        if out.resolve() == self.root.resolve() or any((out / TRANSLATION).glob("*.idx")):
            raise InputError(f"{out} holds data already; choose a new directory.")
        for lang, lines in zip(self.languages, valid):
            write_text(out / RAW / f"valid.{lang}", "".join(f"{line}\n" for line in lines))
        write_manifest(out, self.settings, {}, self.copy_models(out, self.settings))

    def copy_models(self, out: Path, settings: Settings) -> TextTools | None:
        """Copy the text models and dictionaries into ``out``, a directory with ``settings``.

        Returns the ``tools`` for its manifest.
        """
        for lang in self.languages:
            self.get_pipeline(lang)  # validates the files, so no corrupt one gets a new checksum
        for subdirectory in (MODELS, TRANSLATION, LM):
            (out / subdirectory).mkdir(parents=True, exist_ok=True)
        target = self.get_dictionary_path(settings.target_lang)
        lm = self.root / LM / "dict.txt" if settings.lm_subword == "none" else target
        if self._manifest:
            check_file(self.root, self._manifest, lm)
        copies = {get_dictionary_path(out, x): self.get_dictionary_path(x) for x in self.languages}
        copies |= {out / TRANSLATION / "dict.txt": target, out / LM / "dict.txt": lm}
        tools = self.tools
        if self.is_prepared:
            models = filter(Path.is_file, (self.root / MODELS).rglob("*"))
            copies |= {out / path.relative_to(self.root): path for path in models}
        elif tools and tools.bpe:
            for lang in self.languages:
                model = self.get_subword_model_path(lang)
                copies[get_model_path(out, tools.bpe, lang)] = Path(str(model))
            tools = tools.with_model(get_model_path(Path(), tools.bpe, LANG).as_posix())
        for path, original in copies.items():
            path.parent.mkdir(exist_ok=True)
            shutil.copyfile(original, path)
        return tools

    def _get_file_label(self, lang: str) -> str:
        return self._file_labels.get(lang, lang)

    def _resolve_languages(self, source: str | None, target: str | None) -> tuple[str, str]:
        """Return the only pair that matches ``source`` and ``target`` in a plain directory."""
        root = self.root
        available = sorted(path.stem.removeprefix("dict.") for path in root.glob("dict.*.txt"))
        if source and target:
            if self.shared_dictionary:
                return source, target
            if tuple(available) == SIDE_NAMES and not {source, target} & set(available):
                _check_text_tags(root / f"dict.{SIDE_NAMES[0]}.txt", source, target)
                self._file_labels = dict(zip((source, target), SIDE_NAMES))
                return source, target
        for lang in filter(None, (source, target)):
            if lang not in available and not self.shared_dictionary:
                raise InputError(
                    f"{root} has no dict.{lang}.txt, only dictionaries of {', '.join(available)}; "
                    "give the data directory that the model was trained on."
                )
        pair_names = {(m[1], m[2]) for m in map(_DATASET_NAME.fullmatch, os.listdir(root)) if m}
        for pairs in (pair_names, {(a, b) for a in available for b in available if a != b}):
            matches = [(a, b) for a, b in pairs if source in (None, a) and target in (None, b)]
            if len(matches) == 1:
                return matches[0]
        raise InputError(
            f"cannot tell the source and the target language from the files in {root}; name two "
            "different languages with --source-lang and --target-lang."
        )

    def _read_manifest(self, tools: TextTools) -> Manifest:
        manifest = Manifest.read(self.root)
        if tools:
            raise InputError(
                f"{self.root} is a prepared directory, which has its own tokenizer and "
                f"subword models; drop {tools}."
            )
        return manifest

    def _load_prepared_pipeline(self, lang: str) -> Pipeline:
        pipeline = Pipeline.load(self.root, lang)
        if pipeline.marked:
            pipeline.omit_unknown_markers(set(read_vocabulary(self.get_dictionary_path(lang))))
        return pipeline

    def _load_plain_pipeline(self, lang: str) -> Pipeline:
        assert self.tools is not None
        model = self.get_subword_model_path(lang)
        pipeline = ToolPipeline(self.settings, lang, self.tools.with_model(str(model)))
        if model is None:
            check_whole_words(self.get_dictionary_path(lang))
        else:
            splits = ("train", "valid", "test")
            datasets = [prefix for split in splits for prefix in self.find_datasets(split, lang)]
            check_subword_model(model, pipeline.subwords, self.get_dictionary_path(lang), datasets)
        return pipeline


def _select_direction(
    settings: Settings, requested: Sequence[str | None], directory: Path
) -> Settings:
    for source, target in (settings.languages, settings.languages[::-1]):
        if requested[0] in (None, source) and requested[1] in (None, target):
            return dataclasses.replace(settings, source_lang=source, target_lang=target)
    pair_names = " into ".join(name or "any language" for name in requested)
    raise InputError(
        f"{directory} is for {' and '.join(settings.languages)}, and not for {pair_names}."
    )


def _build_settings(tools: TextTools, source: str, target: str) -> Settings:
    """Without a tokenizer, only sentencepiece accepts untokenized text."""
    subword = {None: "none", "sentencepiece": "sentencepiece"}.get(tools.bpe, "bpe")
    pretokenized = tools.tokenizer in (None, "space") and subword != "sentencepiece"
    return Settings(source, target, subword, pretokenized=pretokenized)


def _find_shared_dictionary(directory: Path) -> Path | None:
    paths = [path for pattern in _SHARED_DICTIONARIES for path in directory.glob(pattern)]
    return paths[0] if len(paths) == 1 else None


def _check_text_tags(dictionary: Path, *languages: str) -> None:
    vocabulary = read_vocabulary(dictionary)
    for lang in languages:
        if not (TEXT_TAG.fullmatch(lang) and lang in vocabulary):
            raise InputError(
                f"{dictionary} has no language tag {lang}; give --source-lang and --target-lang "
                "as the model names them, such as eng_Latn and hin_Deva."
            )

"""The settings and layout of a prepared directory, and the manifest that records them."""

from __future__ import annotations

import dataclasses
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError, format_flag
from ..io.digest import hash_content
from ..io.files import parse_json, write_json
from ..io.lines import PathLike
from .language import get_format1_language, get_language_code
from .tools import TextTools

MANIFEST = "manifest.json"
FORMAT_VERSION = 2
TRANSLATION, LM, RAW, MODELS = PARTS = ("translation", "lm", "raw", "text")  # the subdirectories
TOKENIZATIONS = ("lossless", "thesis")
HF_PREFIX = "hf:"


def _declare_option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class Settings:
    """The options of ``dynfusion prepare`` that determine the prepared data."""

    source_lang: str = field(metadata={"help": "source language, as in the file names: en"})
    target_lang: str = field(metadata={"help": "target language, as in the file names: ja"})
    subword: str = _declare_option("bpe", "the subword type: none, bpe, sentencepiece or hf:NAME")
    lm_subword: str = _declare_option(
        "same", "the LM's tokens: same as the target's, or none for words"
    )
    subword_size: int = _declare_option(
        16000, "BPE merges or SentencePiece tokens for each language"
    )
    max_words: int = _declare_option(30000, "size of a vocabulary of whole words")
    max_length: int = _declare_option(60, "drop training sentences of more words than this")
    pretokenized: bool = _declare_option(
        False, "the text is tokenized already: split at spaces only"
    )
    lowercase: bool = _declare_option(False, "lower-case everything instead of truecasing")
    keep_overlap: bool = _declare_option(
        False, "keep text that repeats valid or test, and --mono lines that repeat train"
    )
    tokenization: str = _declare_option(
        "lossless",
        "lossless marks spacing and case; thesis has bare words, and restores them by rule",
    )

    def __post_init__(self) -> None:
        self._check_languages()
        self._check_subword_options()
        if self.tokenization not in TOKENIZATIONS:
            raise InputError(
                f"unknown --tokenization {self.tokenization!r}; choose lossless or thesis."
            )
        for name in ("subword_size", "max_words", "max_length"):
            if getattr(self, name) < 1:
                raise InputError(f"{format_flag(name)} is {getattr(self, name)}; give at least 1.")

    @property
    def languages(self) -> tuple[str, str]:
        return self.source_lang, self.target_lang

    @property
    def hf_name(self) -> str:
        """The NAME of ``--subword hf:NAME``; empty for the other kinds."""
        return self.subword[len(HF_PREFIX) :] if self.subword.startswith(HF_PREFIX) else ""

    def get_subword_type(self, lang: str) -> str:
        """Return the subword type of ``lang``: none, bpe, sentencepiece or hf."""
        if self.hf_name:
            return "hf" if lang == self.target_lang else "bpe"
        return self.subword

    def get_tokenizer_name(self, lang: str) -> str:
        """Return the word tokenizer of ``lang``: spaces, mecab-ipadic or moses."""
        if self.pretokenized:
            return "spaces"
        return "mecab-ipadic" if self.get_language_code(lang) == "ja" else "moses"

    def get_language_code(self, lang: str) -> str:
        """Return the language code whose tokenization rules apply to ``lang``."""
        if self.tokenization == "thesis" or lang.startswith("_"):  # as stored directories expect
            return get_format1_language(lang)
        return get_language_code(lang)

    def is_truecased(self, lang: str) -> bool:
        return self.get_tokenizer_name(lang) == "moses" and self.get_subword_type(lang) != "hf"

    def check_language_name(self, lang: str, directory: PathLike) -> None:
        if lang not in self.languages:
            raise InputError(
                f"{directory} has no language {lang!r}; choose {self.source_lang} or "
                f"{self.target_lang}."
            )

    def _check_languages(self) -> None:
        for lang in self.languages:
            if not re.fullmatch(r"\w+", lang):
                raise InputError(
                    f"fairseq cannot use {lang!r} as a language name; use letters, digits and _."
                )
        if self.source_lang == self.target_lang:
            raise InputError(
                f"--source-lang and --target-lang are both {self.source_lang!r}; name the sides "
                f"apart, such as {self.source_lang}_src and {self.source_lang}_tgt."
            )

    def _check_subword_options(self) -> None:
        if self.subword not in ("none", "bpe", "sentencepiece") and not self.hf_name:
            raise InputError(
                f"unknown --subword {self.subword!r}; choose none, bpe, sentencepiece or hf:NAME."
            )
        if self.lm_subword not in ("same", "none", self.subword):
            raise InputError(
                f"--lm-subword {self.lm_subword} does not go with --subword {self.subword}; "
                "choose same, or none for an LM over words."
            )
        if self.hf_name and self.lm_subword == "none":
            raise InputError(
                f"the tokens of {self.hf_name} do not add up to words, so a word LM cannot follow "
                "them; drop --lm-subword none, or use --subword bpe."
            )


@dataclass(frozen=True)
class Manifest:
    """The content of ``manifest.json``, in any format version."""

    version: int
    settings: Settings
    tools: TextTools | None  # set if fairseq's tools replace the built-in pipeline
    report: dict[str, Any]
    files: list[str]  # the files that ``dynfusion prepare`` wrote into the subdirectories
    checksums: dict[str, str]  # the SHA-256 of each but the datasets; format 1 has none

    @staticmethod
    def read(prepared_dir: PathLike) -> Manifest:
        path = Path(prepared_dir) / MANIFEST
        if not path.is_file():
            raise InputError(
                f"{prepared_dir} has no {MANIFEST}, so it is not a complete prepared directory; "
                "give the --out of `dynfusion prepare`, which contains translation/ and lm/."
            )
        try:
            stored = parse_json(path.read_bytes())
            version, tools = stored["format_version"], stored.get("tools")
            if version in range(1, FORMAT_VERSION + 1):
                return Manifest(
                    version,
                    Settings(**{"tokenization": "thesis", **stored["settings"]}),  # as in format 1
                    None if tools is None else TextTools(**tools),
                    stored.get("report", {}),
                    stored.get("files", []),
                    stored.get("sha256", {}),
                )
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is damaged or another program's ({error!r}); run `dynfusion prepare` into "
                "a new directory."
            ) from None
        raise InputError(
            f"{path} has format version {version}, and this fairseq-dynfusion reads versions up "
            f"to {FORMAT_VERSION}; upgrade the package."
        )


def write_manifest(
    directory: Path, settings: Settings, report: dict[str, Any], tools: TextTools | None = None
) -> None:
    if settings.hf_name and Path(settings.hf_name).is_dir():  # keep local paths out of the manifest
        name = Path(settings.hf_name).resolve().name
        settings = dataclasses.replace(settings, subword=HF_PREFIX + name)

    def list_files(pattern: str) -> list[str]:
        paths = (path for part in PARTS for path in (directory / part).glob(pattern))
        return sorted(path.relative_to(directory).as_posix() for path in paths)

    files = [name for name in list_files("**/*") if (directory / name).is_file()]
    checksummed = [name for name in files if not name.endswith((".bin", ".idx"))]
    manifest = {
        "format_version": FORMAT_VERSION,
        "settings": dataclasses.asdict(settings),
        "tools": None if tools is None else dataclasses.asdict(tools),
        "normalization": "NFC",
        "tokenizers": {
            lang: settings.get_tokenizer_name(lang) if tools is None else tools.tokenizer
            for lang in settings.languages
        },
        "report": report,
        "files": list_files("*"),
        "sha256": {name: hash_content(directory / name) for name in checksummed},
    }
    write_json(directory / MANIFEST, manifest)


def get_model_path(directory: Path, kind: str, lang: str) -> Path:
    return directory / MODELS / f"{kind}.{lang}"


def get_dictionary_path(directory: Path, lang: str) -> Path:
    return directory / TRANSLATION / f"dict.{lang}.txt"

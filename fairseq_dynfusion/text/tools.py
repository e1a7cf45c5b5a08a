"""The tokenizers and subword models that fairseq's flags name, applied as fairseq does."""

from __future__ import annotations

import dataclasses
import functools
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InputError, format_flag
from ..io.lines import PathLike
from .escaping import UNKNOWN_TOKEN
from .moses import load_moses
from .subwords import Bpe, SentencePiece, Subwords

TOKENIZERS = ("moses", "nltk", "space")
# Each --bpe, and the option that names its model.
MODEL_OPTIONS = {
    "sentencepiece": "sentencepiece_model",
    "subword_nmt": "bpe_codes",
    "fastbpe": "bpe_codes",
}
LANG = "{lang}"  # in a model's path, where each language has its own


@dataclass(frozen=True)
class TextTools:
    """The tokenization of a ``fairseq-preprocess`` directory, as fairseq-interactive's flags.

    ``{lang}`` in a model's path stands for each language, where the two have separate models.
    """

    tokenizer: str | None = None
    bpe: str | None = None
    sentencepiece_model: PathLike | None = None
    bpe_codes: PathLike | None = None
    moses_no_dash_splits: bool = False
    moses_no_escape: bool = False

    def __post_init__(self) -> None:
        for name, choices in (("tokenizer", TOKENIZERS), ("bpe", tuple(MODEL_OPTIONS))):
            if getattr(self, name) not in (None, *choices):
                option_text = format_flag(name, getattr(self, name))
                raise InputError(f"{option_text} is not supported; choose {', '.join(choices)}.")
        required_option = MODEL_OPTIONS.get(self.bpe or "")
        if required_option and getattr(self, required_option) is None:
            raise InputError(
                f"--bpe {self.bpe} needs its model; give {format_flag(required_option)} FILE."
            )
        for name in {*MODEL_OPTIONS.values()} - {required_option}:
            if getattr(self, name) is not None:
                subword_types = " or ".join(bpe for bpe, x in MODEL_OPTIONS.items() if x == name)
                raise InputError(
                    f"{format_flag(name)} goes with --bpe {subword_types}; give both or neither."
                )
        if self.tokenizer != "moses" and (self.moses_no_dash_splits or self.moses_no_escape):
            raise InputError("the --moses-no-... flags go with --tokenizer moses; add it.")

    def __bool__(self) -> bool:
        return bool(self.tokenizer or self.bpe)

    def __str__(self) -> str:
        return " ".join(format_flag(name, value) for name, value in vars(self).items() if value)

    def get_model_path(self, lang: str) -> Path | None:
        """Return the path of the subword model of ``lang``."""
        if self.bpe is None:
            return None
        return Path(os.fspath(getattr(self, MODEL_OPTIONS[self.bpe])).replace(LANG, lang))

    def with_model(self, path: str) -> TextTools:
        changes: dict[str, Any] = {MODEL_OPTIONS[self.bpe]: path} if self.bpe else {}
        return dataclasses.replace(self, **changes)

    def load_subwords(self, path: Path | None) -> Subwords:
        """Load the subword model at ``path``, in the format that ``bpe`` names."""
        if path is None:
            return Subwords()
        subword_types = {
            "sentencepiece": LineSentencePiece,
            "subword_nmt": SubwordNmtBpe,
            "fastbpe": FastBpe,
        }
        try:
            return subword_types[str(self.bpe)](path.read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}; check the path.") from None
        except (ValueError, RuntimeError) as error:
            raise InputError(
                f"{path} is not a valid model for --bpe {self.bpe} ({error}); give the training "
                "text's subword model, with the --bpe of its format."
            ) from None


class ToolTokenizer:
    """``--tokenizer`` for one language. As in fairseq, only Moses detokenizes."""

    def __init__(self, tools: TextTools, lang: str) -> None:
        self._tools = tools
        self._lang = lang

    def split(self, text: str) -> list[str]:
        tools = self._tools
        if tools.tokenizer == "moses":
            dashes, escape = not tools.moses_no_dash_splits, not tools.moses_no_escape
            return self._moses.tokenize(text, aggressive_dash_splits=dashes, escape=escape)
        return _tokenize_with_nltk(text) if tools.tokenizer == "nltk" else text.split()

    def join(self, words: Sequence[str]) -> str:
        if self._tools.tokenizer == "moses":
            return self._detokenizer.detokenize(list(words))
        return " ".join(words)

    @functools.cached_property
    def _moses(self) -> Any:
        return load_moses(self._lang)

    @functools.cached_property
    def _detokenizer(self) -> Any:
        import sacremoses

        return sacremoses.MosesDetokenizer(self._lang)


class LineSentencePiece(SentencePiece):
    """Any sentencepiece model. It encodes whole lines, with normalization or byte fallback."""

    _UNKNOWN_PLACEHOLDER = "\ue000unk\ue000"  # the model would write its own <unk> as ⁇

    def split_line(self, text: str) -> list[str]:
        return " ".join(self.split(text)).split()

    def join(self, tokens: Sequence[str]) -> list[str]:
        tokens = [self._UNKNOWN_PLACEHOLDER if x == UNKNOWN_TOKEN else x for x in tokens]
        text = self._processor.decode_pieces(tokens)
        return text.replace(self._UNKNOWN_PLACEHOLDER, UNKNOWN_TOKEN).split()

    def can_produce(self, token: str) -> bool:
        """A run of characters that the model lacks is passed through as one token."""
        has_token = super().can_produce
        return has_token(token) or not any(map(has_token, token))


class SubwordNmtBpe(Bpe):
    """Codes of any version of subword-nmt, applied by that library."""

    def __init__(self, model: bytes) -> None:
        from subword_nmt.apply_bpe import BPE

        lines = self._parse_lines(model.decode("utf-8-sig").replace("\r\n", "\n").rstrip("\n"))
        if any(len(line.strip(" ").split(" ")) != 2 for line in lines):
            raise ValueError("subword_nmt has two fields on each line, and fastbpe three")
        self._codes = BPE(io.StringIO("\n".join(lines)))
        self._ranks = self._codes.bpe_codes

    def split(self, word: str) -> list[str]:
        return self._codes.segment_tokens([word])

    def split_line(self, text: str) -> list[str]:
        """Only U+0020 separates words; fairseq splits the result at other white space too."""
        return " ".join(token for word in text.split(" ") for token in self.split(word)).split()

    def can_produce(self, token: str) -> bool:
        """In version 0.1 the end-of-word marker is a separate token, which may stay unmerged."""
        is_old = self._codes.version == (0, 1)
        return super().can_produce(token) or (is_old and token in self._merged)

    @staticmethod
    def _parse_lines(text: str) -> list[str]:
        return text.split("\n")


class FastBpe(SubwordNmtBpe):
    """fastBPE's codes are those of subword-nmt 0.2, with a count after each and no header."""

    @staticmethod
    def _parse_lines(text: str) -> list[str]:
        return [Bpe.HEADER, *(line.rpartition(" ")[0] for line in text.split("\n"))]


def _tokenize_with_nltk(text: str) -> list[str]:
    try:
        from nltk.tokenize import word_tokenize

        return word_tokenize(text)
    except (ImportError, LookupError):
        raise InputError(
            "--tokenizer nltk needs NLTK and its data; pip install nltk, and then "
            "python -m nltk.downloader punkt_tab."
        ) from None

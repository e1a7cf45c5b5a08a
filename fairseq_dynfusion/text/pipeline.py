"""Converts one language between raw text and a model's tokens."""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from ..errors import InputError
from ..io.lines import PathLike, normalize, read_lines
from .escaping import escape, unescape
from .huggingface import HuggingFaceTokenizer
from .integrity import check_format_1, check_models
from .manifest import MODELS, Manifest, Settings, get_model_path
from .markers import (
    CJK_CHARACTER,
    LOWERCASE_MARKER,
    SPACE_MARKER,
    insert_spacing_markers,
    restore_spacing,
    strip_markers,
)
from .mecab import MecabTokenizer
from .moses import MosesTokenizer
from .subwords import TRAINABLE_SUBWORD_TYPES, Subwords
from .tools import TextTools, ToolTokenizer
from .truecasing import Truecaser

MAX_LINE_CHARS = 5000
MAX_LINE_TOKENS = 1023  # with </s>, the 1,024 positions that fairseq allows by default


class Tokenizer(Protocol):
    def split(self, text: str) -> list[str]: ...

    def join(self, words: Sequence[str]) -> str: ...


class SpaceTokenizer:
    def split(self, text: str) -> list[str]:
        return text.split()

    def join(self, words: Sequence[str]) -> str:
        return " ".join(words)


class PretokenizedLine(NamedTuple):
    """A line after the steps that need no trained model."""

    length: int  # in words
    text: str  # tokens with spaces between them


class Pipeline:
    """Normalizes, tokenizes, escapes, adds markers, truecases and segments; and the inverse."""

    pretokenizes_subwords = False  # whether a pretokenized line consists of subwords already

    def __init__(self, settings: Settings, lang: str) -> None:
        """Create an untrained pipeline. ``load`` returns that of a prepared directory."""
        self.settings = settings
        self.lang = lang
        self.truecaser = Truecaser()
        self.subwords = Subwords()
        is_builtin = not (settings.pretokenized or self.pretokenizes_subwords)
        self.marked = is_builtin and settings.tokenization == "lossless"
        self._omitted_markers: set[str] = set()

    @staticmethod
    def load(prepared_dir: PathLike, lang: str) -> Pipeline:
        """Load the pipeline that ``dynfusion prepare`` used for ``lang`` in ``prepared_dir``."""
        directory, manifest = Path(prepared_dir), Manifest.read(prepared_dir)
        manifest.settings.check_language_name(lang, directory)
        check_models(directory, manifest, lang)
        if manifest.tools is not None:
            return ToolPipeline(manifest.settings, lang, manifest.tools, directory)
        try:
            pipeline = create_text_pipeline(manifest.settings, lang, directory)
            pipeline.load_models(directory)
        except (OSError, ValueError, RuntimeError) as error:
            raise InputError(
                f"cannot load the {lang} models in {directory / MODELS} ({error}); copy or "
                "prepare the whole directory again."
            ) from None
        if manifest.version == 1:
            check_format_1(directory, manifest, lang, pipeline.subwords, pipeline.truecaser)
        return pipeline

    def encode(self, raw: str) -> list[str]:
        """Return the model's tokens. Raises ``InputError`` beyond either ``MAX_LINE`` limit."""
        tokens = self._encode_subwords(raw)
        _check_length(len(tokens), MAX_LINE_TOKENS, "tokens", raw)
        return tokens

    def decode(self, tokens: Sequence[str]) -> str:
        """Return the detokenized text, on one line."""
        words = self.truecaser.undo(self.join(tokens))
        if self.marked:
            return restore_spacing(words, functools.partial(unescape, marks=True))
        return self._tokenizer.join([unescape(word) for word in words])

    def words(self, raw: str) -> list[str]:
        """Return the tokens of a word-level LM: tokenized, escaped, marked and truecased."""
        return self.truecase_words(self._tokenize(_normalize_line(raw)).text)

    def join(self, tokens: Sequence[str]) -> list[str]:
        """Join subwords into words: ``join(encode(raw)) == words(raw)``."""
        return self.subwords.join(tokens)

    def get_scored_words(self, tokens: Sequence[str]) -> list[str]:
        """Return the truecased words without markers or escapes, as the thesis scores them."""
        return self._strip_markup(self.join(tokens))

    def detokenize(self, words: Sequence[str]) -> str:
        """Detokenize by rule ``words`` that have no markers, such as another system's output."""
        return self._tokenizer.join(self.truecaser.undo(words))

    def get_token_words(self, raw: str) -> list[str]:
        """Return the word that contains each token of ``encode(raw)``; empty for a marker."""
        words = self.words(raw)
        return ["".join(self._strip_markup([w])) for w in words for _ in self.subwords.split(w)]

    def encode_phrase(self, text: str) -> list[str]:
        """Return tokens that decode to exactly ``text``, as a replacement for ``<unk>``."""
        words = text.split()
        escaped = escape(" ".join(words), self.marked)
        marked_text = insert_spacing_markers(text, words, escaped) if self.marked else escaped
        return self.subwords.split_line(marked_text)

    def encode_constraint(self, text: str) -> list[str]:
        """Encode a phrase from the middle of a sentence, whose first word keeps its case."""
        if self.pretokenizes_subwords:
            return self.encode(text)
        words = self._tokenize(_normalize_line(text)).text.split()
        return self.subwords.split_line(" ".join(self._drop_omitted_markers(words)))

    def pretokenize(self, line: str) -> PretokenizedLine:
        """Apply to ``line`` the steps of ``encode`` that need no trained model."""
        return self._tokenize(line)

    def truecase_words(self, text: str) -> list[str]:
        """Split the ``text`` of a pretokenized line into words, and truecase them."""
        return self._drop_omitted_markers(self.truecaser.apply(text.split()))

    def omit_unknown_markers(self, vocabulary: Container[str]) -> None:
        """Omit the markers that the vocabulary lacks, since its models would read ``<unk>``."""
        self._omitted_markers = {
            marker
            for marker in (SPACE_MARKER, LOWERCASE_MARKER)
            if self.marked and any(x not in vocabulary for x in self.subwords.split(marker))
        }

    def load_models(self, directory: Path) -> None:
        model_type = self.settings.get_subword_type(self.lang)
        lowercase_words = read_lines(get_model_path(directory, "truecase", self.lang))
        self.truecaser = Truecaser(lowercase_words, self.marked)
        model_class = TRAINABLE_SUBWORD_TYPES.get(model_type)
        path = get_model_path(directory, model_type, self.lang)
        self.subwords = model_class(path.read_bytes()) if model_class else Subwords()

    def _drop_omitted_markers(self, words: list[str]) -> list[str]:
        omitted = self._omitted_markers
        return [word for word in words if word not in omitted] if omitted else words

    def _encode_subwords(self, raw: str) -> list[str]:
        return self.subwords.split_line(" ".join(self.words(raw)))

    def _tokenize(self, line: str) -> PretokenizedLine:
        words = self._tokenizer.split(line)
        if self.marked and sum(map(len, words)) + line.count(" ") != len(line):
            words = line.split()  # MeCab takes a few letters, such as Ð, for spaces
        text = escape(self._apply_lowercase(" ".join(words)), self.marked)
        text = insert_spacing_markers(line, words, text) if self.marked else text
        return PretokenizedLine(len(words), text)

    def _strip_markup(self, words: Sequence[str]) -> list[str]:
        words = strip_markers(words) if self.marked else words
        return [unescape(word, self.marked) for word in words]

    def _apply_lowercase(self, text: str) -> str:
        return text.lower() if self.settings.lowercase else text

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        model_type = self.settings.get_tokenizer_name(self.lang)
        if model_type == "moses":
            return MosesTokenizer(self.settings.get_language_code(self.lang))
        return SpaceTokenizer() if model_type == "spaces" else MecabTokenizer()


class HuggingFacePipeline(Pipeline):
    """Segments the raw text, as in the pretrained LM's training, instead of tokenized words."""

    pretokenizes_subwords = True

    def __init__(self, settings: Settings, lang: str, directory: Path) -> None:
        super().__init__(settings, lang)
        definition = get_model_path(directory, "hf", lang) / "tokenizer.json"
        self.pretrained = HuggingFaceTokenizer(definition.read_bytes())

    def pretokenize(self, line: str) -> PretokenizedLine:
        return PretokenizedLine(self._tokenize(line).length, " ".join(self._encode_subwords(line)))

    def decode(self, tokens: Sequence[str]) -> str:
        return normalize(self.pretrained.join(tokens))

    def join(self, tokens: Sequence[str]) -> list[str]:
        return self._tokenize(self.decode(tokens)).text.split()

    def encode_phrase(self, text: str) -> list[str]:
        return self.encode(text)

    def _encode_subwords(self, raw: str) -> list[str]:
        return self.pretrained.split(self._apply_lowercase(_normalize_line(raw)))


class ToolPipeline(Pipeline):
    """Applies only the tokenizer and subword model of ``tools``, as fairseq-interactive does."""

    pretokenizes_subwords = True

    def __init__(
        self, settings: Settings, lang: str, tools: TextTools, directory: Path = Path()
    ) -> None:
        """The paths in ``tools`` are relative to ``directory``."""
        super().__init__(settings, lang)
        model = tools.get_model_path(lang)
        self.subwords = tools.load_subwords(model and directory / model)
        self.tools = tools
        self._tokenizer = ToolTokenizer(tools, lang)

    def decode(self, tokens: Sequence[str]) -> str:
        return self.detokenize(self.join(tokens))

    def words(self, raw: str) -> list[str]:
        return self.join(self._encode_subwords(raw))

    def get_scored_words(self, tokens: Sequence[str]) -> list[str]:
        return self.join(tokens)

    def get_token_words(self, raw: str) -> list[str]:
        """Untokenized Chinese and Japanese have no word boundaries, so each token is a word."""
        words: list[list[str]] = []
        for token in self._encode_subwords(raw):
            if words and self.subwords.is_same_word(words[-1][-1], token):
                words[-1].append(token)
            else:
                words.append([token])
        token_words = []
        for tokens in words:
            word = self.decode(tokens)
            is_unsegmented = not self.settings.pretokenized and CJK_CHARACTER.search(word)
            token_words += [self.decode([token]) if is_unsegmented else word for token in tokens]
        return token_words

    def encode_phrase(self, text: str) -> list[str]:
        return self.encode(text)

    def encode_constraint(self, text: str) -> list[str]:
        """In Chinese and Japanese, omit the ``▁`` with which sentencepiece starts a line."""
        is_untokenized = self.tools.bpe == "sentencepiece" and not self.tools.tokenizer
        if not (is_untokenized and CJK_CHARACTER.match(text)):
            return self.encode(text)
        placeholder = "\ue000"  # a private-use character, which merges with no other
        return self.encode(placeholder + text)[len(self.encode(placeholder)) :]

    def pretokenize(self, line: str) -> PretokenizedLine:
        if self.tools.tokenizer:
            line = " ".join(self._tokenizer.split(line))
        return PretokenizedLine(len(line.split()), " ".join(self.subwords.split_line(line)))

    def _encode_subwords(self, raw: str) -> list[str]:
        _check_length(len(raw), MAX_LINE_CHARS, "characters", raw)
        return self.pretokenize(raw.strip()).text.split()


def create_text_pipeline(settings: Settings, lang: str, directory: Path) -> Pipeline:
    """Create the pipeline class for ``lang``, without its trained models."""
    if settings.get_subword_type(lang) == "hf":
        return HuggingFacePipeline(settings, lang, directory)
    return Pipeline(settings, lang)


def _normalize_line(raw: str) -> str:
    line = normalize(raw)
    _check_length(len(line), MAX_LINE_CHARS, "characters", line)
    return line


def _check_length(length: int, max_length: int, unit: str, line: str) -> None:
    if length > max_length:
        raise InputError(
            f"the line starting {line[:20]!r} has {length:,} {unit} and the limit is "
            f"{max_length:,}; split it into sentences, one on each line."
        )

"""``TextTranslator``: lines of raw text in, detokenized translations out."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fairseq.data import Dictionary

from ..decoding.batching import TokenIds
from ..decoding.config import DecodingConfig
from ..decoding.ensemble import CheckpointEnsemble
from ..decoding.model_loader import Languages, Paths
from ..decoding.pipeline import DecodingPipeline, Hypothesis, Scores
from ..documents.subtitles import detect_subtitle_format, translate_subtitles
from ..errors import InputError
from ..io.lines import PathLike
from ..text.data_directory import TextTools
from ..text.pipeline import Pipeline
from ..text.translation_memory import TranslationMemory
from .lexicon import check_lexicon, read_lexicon
from .line_encoder import LineEncoder
from .line_translator import LineTranslator
from .routing import AUTO, MEMORY, Router, map_routes
from .settings_file import load_config

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Translation:
    """It unpacks as ``(text, score, hypothesis)``."""

    text: str
    score: float  # total / length ** lenpen, by which translations are ranked
    hypothesis: Hypothesis
    route: str | None = None  # of an adapted directory: "domain", "general" or "memory"

    def __getitem__(self, index: int) -> Any:
        return (self.text, self.score, self.hypothesis)[index]


class TextTranslator:
    """Loads checkpoints once, then translates and scores raw sentences, on any number of threads.

    ``model`` is a checkpoint, several, or a directory of ``dynfusion adapt``. A checkpoint needs
    ``data``: a prepared directory, or one of ``fairseq-preprocess`` with its text ``tools``.
    ``settings`` is a file of ``dynfusion tune``. Further keywords are fields of
    :class:`.DecodingConfig`, such as ``beam``; those of a method apply to that call only.
    A ``lexicon``, a file in ``encoding`` or a mapping, implies ``replace_unk``.
    ``split_sentences`` translates a line sentence by sentence, and ``keep_literals`` copies its
    tags, placeholders, URLs and unknown characters.
    For an adapted directory, ``route`` forces one system, and ``memory`` enables exact matches.
    """

    def __init__(
        self,
        model: Paths,
        data: PathLike | None = None,
        *,
        settings: PathLike | DecodingConfig | None = None,
        replace_unk: bool = False,
        lexicon: PathLike | Mapping[str, str] | None = None,
        route: str = AUTO,
        memory: bool = True,
        split_sentences: bool = True,
        keep_literals: bool = True,
        encoding: str = "utf-8",
        tools: TextTools = TextTools(),  # noqa: B008 (it is frozen)
        languages: Languages = (None, None),
        cpu: bool = False,
        precision: str | None = None,
        batch_size: int | None = None,
        **overrides: Any,
    ) -> None:
        runtime: dict[str, Any] = {"cpu": cpu, "precision": precision, "batch_size": batch_size}
        self.ensemble = CheckpointEnsemble(model, data, tools=tools, languages=languages, **runtime)
        self.data = self.ensemble.data
        self.decoding = load_config(self.ensemble, settings).with_overrides(**overrides)
        self.source, self.target = map(self.data.get_pipeline, self.data.languages)
        self.replace_unk = replace_unk or lexicon is not None
        self.lexicon = {} if lexicon is None else self._load_lexicon(lexicon, encoding)
        memory_path = memory and self.ensemble.adapted and self.ensemble.adapted.memory
        self.memory = TranslationMemory.load(memory_path) if memory_path else TranslationMemory()
        self._router = Router(self.ensemble, route, overrides)
        self._pipeline = self._router.build_pipeline(self.decoding)
        self.line_encoder = LineEncoder(self, split_sentences, keep_literals)
        self.line_translator = LineTranslator(self)

    def translate(self, sentences: Iterable[str], **overrides: Any) -> list[str]:
        """Return one translation for each line, in order; an empty one for an empty one."""
        return [best.text for (best,) in self.nbest(sentences, 1, **overrides)]

    def nbest(self, sentences: Iterable[str], n: int, **overrides: Any) -> list[list[Translation]]:
        """Return up to ``n`` translations of each line, best first. ``beam`` limits ``n``."""
        lines = _map_sentences(self.line_encoder.encode_line, to_sentence_list(sentences))
        nbest = self.line_translator.translate_lines(self.get_pipeline(**overrides), lines, n)
        return [[item.translation for item in items] for items in nbest]

    def translate_subtitles(self, content: str, **overrides: Any) -> str:
        """Return the text of an SRT or WebVTT file, ``content``, with its cues translated."""
        if not (file_format := detect_subtitle_format(content.lstrip("\ufeff").splitlines())):
            raise InputError(f"expected the text of an SRT or WebVTT file, not {content[:60]!r}.")
        return translate_subtitles(content, file_format, lambda x: self.translate(x, **overrides))

    def score(
        self, sources: Iterable[str], targets: Iterable[str], **overrides: Any
    ) -> list[Scores]:
        """Return the log-probabilities of each target, given the source of the same index."""
        ensemble = self.ensemble
        return self.get_pipeline(**overrides).score(
            encode_sentences(to_sentence_list(sources), self.source, ensemble.source_dictionary),
            encode_sentences(to_sentence_list(targets), self.target, ensemble.target_dictionary),
        )

    def get_pipeline(self, **overrides: Any) -> DecodingPipeline:
        """The pipeline of this translator's settings, with ``overrides`` applied."""
        if not overrides:
            return self._pipeline
        return self._router.build_pipeline(self.decoding.with_overrides(**overrides), overrides)

    def encode(self, sentence: str) -> TokenIds:
        return encode_tokens(self.source.encode(sentence), self.ensemble.source_dictionary)

    def decode(self, ids: TokenIds) -> str:
        return self.target.decode(self.ensemble.get_target_tokens(ids))

    def translate_encoded(
        self,
        pipeline: DecodingPipeline,
        sentences: Sequence[str],
        sources: Sequence[TokenIds],
        n: int,
        align: bool = False,
    ) -> list[list[Translation]]:
        """Translate single ``sentences``, encoded as ``sources``. ``align`` adds alignments."""
        pipeline.config.validate_nbest(n)
        if n > 1:
            pipeline = dataclasses.replace(pipeline, config=pipeline.config.for_nbest(n))
        matches = [
            match if match and pipeline.follows_glossary(sentence, match) else None
            for sentence, match in zip(sentences, map(self.memory.get, sentences))
        ]
        sources = [[] if match else source for match, source in zip(matches, sources)]

        def translate_route(
            route: str | None, pipeline: DecodingPipeline, indices: list[int]
        ) -> list[list[Translation]]:
            texts, ids = [sentences[i] for i in indices], [sources[i] for i in indices]
            return self._search_translations(pipeline, texts, ids, n, route, align)

        return [
            [Translation(match, 0.0, Hypothesis((), 0.0), MEMORY)] if match else translations
            for match, translations in zip(
                matches, map_routes(translate_route, pipeline, sources, n)
            )
        ]

    def _search_translations(
        self,
        pipeline: DecodingPipeline,
        sentences: Sequence[str],
        sources: Sequence[TokenIds],
        n: int,
        route: str | None,
        align: bool,
    ) -> list[list[Translation]]:
        nbest = pipeline.translate(sources, align or self.replace_unk, sentences)
        lenpen = pipeline.config.lenpen
        max_lengths = map(pipeline.get_max_length, sources)
        if count := sum(len(best.ids) >= limit for (best, *_), limit in zip(nbest, max_lengths)):
            logger.warning("translations truncated at the length limit (--max-length): %d", count)
        return [
            [
                Translation(self._detokenize(h, sentence), h.normalize_score(lenpen), h, route)
                for h in hypotheses[:n]
            ]
            for sentence, hypotheses in zip(sentences, nbest)
        ]

    def _load_lexicon(self, lexicon: PathLike | Mapping[str, str], encoding: str) -> dict[str, str]:
        entries = lexicon
        if not isinstance(entries, Mapping):
            entries = read_lexicon(entries, encoding, self.data.languages)
        samples = self.ensemble.get_language_samples()
        check_lexicon(entries, *samples, "given" if entries is lexicon else lexicon)
        return dict(entries)

    def _detokenize(self, hypothesis: Hypothesis, sentence: str) -> str:
        """With ``replace_unk``, each ``<unk>`` becomes the source word that it is aligned with."""
        unk = self.ensemble.target_dictionary.unk()
        if not self.replace_unk or unk not in hypothesis.ids:
            return self.decode(hypothesis.ids)
        if hypothesis.alignment is None:
            raise InputError("--replace-unk needs attention weights, and this model has none.")
        words, tokens = self.source.get_token_words(sentence), []
        for token_id, position in zip(hypothesis.ids, hypothesis.alignment):
            if token_id == unk:
                tokens += self._translate_word(words[position])
            else:
                tokens += self.ensemble.get_target_tokens([token_id])
        return self.target.decode(tokens)

    def _translate_word(self, word: str) -> list[str]:
        """The target tokens of the lexicon's entry for ``word``, or else of ``word`` itself."""
        variants = word, word.lower(), word.capitalize()
        text = next((self.lexicon[key] for key in variants if key in self.lexicon), word)
        return self.target.encode_phrase(text)


def encode_tokens(tokens: Iterable[str], dictionary: Dictionary) -> list[int]:
    return [dictionary.index(token) for token in tokens]


def encode_sentences(
    sentences: Sequence[str], pipeline: Pipeline, dictionary: Dictionary
) -> list[TokenIds]:
    """Return the token IDs of raw ``sentences``. An error names the number of its sentence."""
    return _map_sentences(lambda x: encode_tokens(pipeline.encode(x), dictionary), sentences)


def _map_sentences[T](encode: Callable[[str], T], sentences: Sequence[str]) -> list[T]:
    encoded = []
    for number, sentence in enumerate(sentences, 1):
        try:
            encoded.append(encode(sentence))
        except InputError as error:
            raise InputError(f"sentence {number}: {error}") from None
    return encoded


def to_sentence_list(sentences: Iterable[str]) -> list[str]:
    if isinstance(sentences, str):
        raise InputError("give a list of sentences, not one string: [sentence] for just one.")
    return list(sentences)

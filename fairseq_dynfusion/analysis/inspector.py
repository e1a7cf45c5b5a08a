"""``Inspector``: corpus metrics and per-sentence traces of one model on one set of sentences."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..decoding.batching import TokenIds
from ..decoding.builder import build_pipeline
from ..decoding.config import DecodingConfig
from ..decoding.ensemble import CheckpointEnsemble
from ..decoding.model_loader import Languages, Paths, split_checkpoint_paths
from ..errors import InputError, validate_range
from ..inference.settings_file import load_config
from ..inference.text_translator import encode_sentences
from ..io.lines import PathLike, normalize, read_lines
from ..text.data_directory import TextTools
from ..text.escaping import unescape
from ..text.language_id import check_language
from .corpus_metrics import CorpusMetrics, compute_corpus_metrics
from .traces import Step, Trace, rank_by_change, trace_steps

DEFAULT_TRACE_COUNT = 10
MAX_TRANSLATED_SENTENCES = 100  # limit for ``Inspector.most_changed``


class Inspector:
    """Inspects a model on a ``split`` of its data directory, or on raw ``sources``.

    ``model``, ``data``, ``settings``, ``tools`` and other keywords, such as ``shallow_lm``, are
    those of ``TextTranslator``. A binarized split requires no ``tools``.
    """

    def __init__(
        self,
        model: Paths,
        data: PathLike | None = None,
        split: str = "valid",
        *,
        sources: Sequence[str] | None = None,
        references: Sequence[str] | None = None,
        settings: PathLike | DecodingConfig | None = None,
        tools: TextTools = TextTools(),  # noqa: B008 (it is frozen)
        languages: Languages = (None, None),
        cpu: bool = False,
        precision: str | None = None,
        batch_size: int | None = None,
        **decoding: Any,
    ) -> None:
        _validate_text(sources, references)
        self.ensemble = CheckpointEnsemble(
            model,
            data,
            tools=tools,
            languages=languages,
            cpu=cpu,
            precision=precision,
            batch_size=batch_size,
        )
        config = load_config(self.ensemble, settings).with_overrides(**decoding)
        self._name = " + ".join(split_checkpoint_paths(model))
        self._dictionaries = self.ensemble.source_dictionary, self.ensemble.target_dictionary
        if sources is None:
            sources, references = self._read_raw_split(split)
        self._raw_text = sources, references
        self.references: list[TokenIds] | None
        if sources is None:
            self.sources, self.references = self.ensemble.read_split(split)
        else:
            self.sources = self._encode(sources, 0)
            self.references = None if references is None else self._encode(references, 1)
            self.ensemble.validate_on(list(zip(self.sources, self.references or ())))
        if not self.sources:
            raise InputError("there are 0 sentences to inspect; pass at least one.")
        self.pipeline = build_pipeline(self.ensemble, config)

    def figures(self) -> CorpusMetrics:
        """Compute the corpus metrics. Without references, only the Frobenius norms are set."""
        sources = self.sources if self.references else []
        return compute_corpus_metrics(self._name, self.pipeline, sources, self.references or [])

    def most_changed(self, count: int = DEFAULT_TRACE_COUNT, force: bool = False) -> list[int]:
        """Return the ``count`` line numbers where the LMs change the most decoding steps.

        With ``force``, the references are force-decoded. Otherwise at most 100 sentences are
        translated: those whose references change most or, without references, the first 100.
        """
        line_numbers = list(range(1, len(self.sources) + 1))
        if not any(model.decoder.fusion or model.decoder.scorer for model in self.pipeline.models):
            return line_numbers[:count]
        if force or (self.references and len(line_numbers) > MAX_TRANSLATED_SENTENCES):
            line_numbers = self._rank_lines(line_numbers, force=True)
        if not force:
            candidates = line_numbers[: max(count, MAX_TRANSLATED_SENTENCES)]
            line_numbers = self._rank_lines(candidates, force=False)
        return line_numbers[:count]

    def traces(
        self, lines: Iterable[int] | None = None, force: bool = False, **decoding: float
    ) -> list[Trace]:
        """Trace the translations of ``lines`` or, with ``force``, their references.

        ``lines`` are one-based and default to the first ten. ``decoding`` overrides ``beam`` or
        ``lenpen``.
        """
        line_numbers = self._select_lines(lines)
        sources, targets = self._get_sentence_pairs(line_numbers, force, decoding)
        steps = trace_steps(self.pipeline, sources, targets)
        texts = [None if force else self._decode(target, 1) for target in targets]
        return [self._build_trace(*parts) for parts in zip(line_numbers, texts, steps)]

    def _select_lines(self, lines: Iterable[int] | None) -> list[int]:
        line_count = len(self.sources)
        line_numbers: dict[int, None] = {}
        if lines is None:
            return list(range(1, min(line_count, DEFAULT_TRACE_COUNT) + 1))
        for line_number in lines:
            validate_range("lines", line_number, 1, line_count)
            line_numbers[line_number] = None
        return list(line_numbers)

    def _rank_lines(self, line_numbers: list[int], force: bool) -> list[int]:
        sources, targets = self._get_sentence_pairs(line_numbers, force, {})
        return [line_numbers[i] for i in rank_by_change(self.pipeline, sources, targets)]

    def _get_sentence_pairs(
        self, line_numbers: list[int], force: bool, overrides: dict[str, float]
    ) -> tuple[list[TokenIds], list[TokenIds]]:
        """Return the sources of ``line_numbers``, and translations or (``force``) references."""
        if unknown := set(overrides) - {"beam", "lenpen"}:
            raise InputError(
                f"traces accepts only beam and lenpen; pass {min(unknown)} to Inspector."
            )
        sources = [self.sources[line_number - 1] for line_number in line_numbers]
        if not force:
            config = self.pipeline.config.with_overrides(**overrides)
            pipeline = build_pipeline(self.ensemble, config)
            return sources, [best.ids for best, *_ in pipeline.translate(sources)]
        if self.references is None:
            raise InputError("--force requires references; pass them with --ref.")
        return sources, [self.references[line_number - 1] for line_number in line_numbers]

    def _build_trace(self, line_number: int, translation: str | None, steps: list[Step]) -> Trace:
        def get_text(side: int, sentences: Sequence[TokenIds]) -> str:
            raw = self._raw_text[side]
            return normalize(raw[index]) if raw else self._decode(sentences[index], side)

        index, dictionary = line_number - 1, self._dictionaries[0]
        tokens = [unescape(dictionary[i]) for i in (*self.sources[index], dictionary.eos())]
        reference = None if self.references is None else get_text(1, self.references)
        return Trace(line_number, get_text(0, self.sources), translation, reference, tokens, steps)

    def _read_raw_split(self, split: str) -> tuple[Sequence[str] | None, Sequence[str] | None]:
        """Read the raw text of ``split`` if the data directory has no binarized datasets."""
        data = self.ensemble.data
        if not data.is_prepared or any(data.binarized.glob("*.idx")):
            return None, None
        source, target = (data.get_raw_path(split, lang) for lang in data.languages)
        if not (source and target):
            raise InputError(
                f"{self._name} has no {split} split; pass sentences with --input, and their "
                "references with --ref."
            )
        return list(read_lines(source, normalize=False)), list(read_lines(target, normalize=False))

    def _encode(self, sentences: Sequence[str], side: int) -> list[TokenIds]:
        data = self.ensemble.data
        name = ("the source text", "the reference text")[side]
        check_language(sentences, data.languages[side], name, data.languages[1 - side])
        pipeline = data.get_pipeline(data.languages[side])
        return encode_sentences(sentences, pipeline, self._dictionaries[side])

    def _decode(self, token_ids: TokenIds, side: int) -> str:
        data, subwords = self.ensemble.data, [self._dictionaries[side][i] for i in token_ids]
        if not data.reads_raw_text:
            return " ".join(subwords)
        return data.get_pipeline(data.languages[side]).decode(subwords)


def _validate_text(sources: Sequence[str] | None, references: Sequence[str] | None) -> None:
    if isinstance(sources, str) or isinstance(references, str):
        raise InputError(
            "sources and references must be lists, not strings; for one sentence, pass [sentence]."
        )
    if references is not None and len(references) != len(sources or ()):
        raise InputError(
            f"there are {len(sources or ())} sources but {len(references)} references; the counts "
            "must be equal."
        )

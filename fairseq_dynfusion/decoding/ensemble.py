"""The loaded translators, and a cache of the LMs, channels and other files that they use."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from fairseq.data import Dictionary

from ..errors import InputError
from ..glossary.matching import Entry, Glossary
from ..glossary.reading import read_glossary
from ..io.lines import PathLike
from ..lm.base import TextOnlyLMError
from ..lm.hf.pretrained import read_vocabulary
from ..lm.hf.text_model import PretrainedTextModel
from ..lm.loading import load_lm
from ..lm.vocabulary_adapters.base import VocabularyAdapter
from ..lm.vocabulary_adapters.factory import build_vocabulary_adapter, has_target_tokens
from ..lm.vocabulary_adapters.sampling import find_domain_tokens, validate_lm_language
from ..models.fused_model import FusedModel
from ..models.language_tags import LanguageTags
from ..models.validation_sample import Pair, ValidationSample
from ..nn import PRECISIONS
from ..nn.precision import use_precision
from ..search.beam_search import SearchCache
from ..search.constraints import VerbatimToken
from ..search.shortlist import Shortlist
from ..text.data_directory import DataDirectory, TextTools
from ..text.manifest import HF_PREFIX
from ..text.tokenization_levels import detect_subword_type, join_subwords
from .adapted import AdaptedMetadata
from .batching import TokenIds
from .channel import ChannelModel
from .config import DecodingConfig
from .model_loader import Languages, ModelLoader, Paths, load_task, split_checkpoint_paths
from .multilingual import check_adapted_direction
from .terms import TermEncoder
from .text_lm import PretrainedTextLM, ResegmentingTextLM, TextLM

logger = logging.getLogger(__name__)

MAX_CACHED_FILES = 32

_cuda_lock = threading.RLock()


class Ensemble:
    """Translators that share a ``task``. It has no decoding settings, so threads may share it.

    ``precision`` applies to the LMs and the channel, and ``batch_size`` counts sentences.
    """

    def __init__(
        self,
        models: Sequence[FusedModel],
        task: Any,
        precision: str | None = None,
        batch_size: int | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.models, self.task = list(models), task
        self.precision, self.batch_size = precision, batch_size
        self._empty_tensor = torch.empty(0, device=device)
        self.source_dictionary: Dictionary = task.source_dictionary
        # A copy, since fairseq's --remove-bpe adds words to the task's dictionary as it decodes.
        self.target_dictionary: Dictionary = copy.copy(task.target_dictionary)
        for name in ("symbols", "count", "indices"):
            setattr(self.target_dictionary, name, getattr(task.target_dictionary, name).copy())
        self.tags = models[0].decoder.tags if models else LanguageTags()
        self.paths: list[str] = []
        self.search_cache = SearchCache()
        self._cached_call = functools.lru_cache(MAX_CACHED_FILES)(
            lambda function, file_versions, *arguments: function(*arguments)
        )

    @functools.cached_property
    def data(self) -> DataDirectory:
        sample = ValidationSample.from_task(self.task)
        return DataDirectory(sample.directory, languages=sample.languages)

    @functools.cached_property
    def has_target_digits(self) -> bool:
        return any(token.strip("▁@").isdecimal() for token in self.target_dictionary.symbols)

    @property
    def device(self) -> torch.device:
        return self._get_weight().device

    def use_precision(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which an LM runs outside the search."""
        trained = self.models[0].decoder.precision if self.models else "fp32"
        return use_precision(self.precision or trained, self._get_weight())

    def lock_device(self) -> contextlib.AbstractContextManager[Any]:
        """Serialize threads on a GPU, where graphs have static buffers and capture is exclusive."""
        return _cuda_lock if self.device.type == "cuda" else contextlib.nullcontext()

    def load_lm(self, source: str, dictionary: str | None = None) -> VocabularyAdapter:
        """Load an LM that reads the translators' tokens, and validate it on their target text."""
        lm, weight = self._load_cached(self._read_lm, source, dictionary), self._get_weight()
        return lm.to(weight.device, weight.dtype)

    def load_shallow_lm(self, source: str, dictionary: str | None) -> VocabularyAdapter | TextLM:
        """:meth:`load_lm`, or else a text LM, if the LM cannot score the translators' tokens."""
        text_lm = self._load_cached(self._read_text_lm, source, dictionary, self.device)
        return text_lm or self.load_lm(source, dictionary)

    def load_channel(self, path: str, data: str | None = None) -> ChannelModel:
        is_member = os.path.realpath(path) in map(os.path.realpath, self.paths)
        if is_member and self.tags == LanguageTags():  # a multilingual model is its own channel
            raise InputError("--channel-model equals --model; give a model of the other direction.")
        return self._load_cached(self._read_channel, path, data, self.device)

    def load_shortlist(self, path: str) -> Shortlist:
        return self._load_cached(self._read_shortlist, path)

    def load_glossary(self, source: str | dict[str, str], encoding: str | None) -> TermEncoder:
        key = source if isinstance(source, str) else tuple(source.items())
        return self._load_cached(self._read_glossary, key, encoding or "utf-8")

    def clear_cache(self) -> None:
        """Release the loaded files that no pipeline uses."""
        self._cached_call.cache_clear()

    def find_domain_tokens(self, lm: VocabularyAdapter) -> torch.Tensor:
        """The IDs of the tokens that ``lm`` favors, which a shortlist must include."""
        return self._cached_call(self._sample_domain_tokens, (), lm).to(self.device)

    def read_split(self, split: str) -> tuple[list[TokenIds], list[TokenIds]]:
        """Return the sources and the targets of a binarized split, such as ``valid``."""
        if (datasets := ValidationSample.from_task(self.task).open_split(split)) is None:
            source, target = self.data.languages
            missing = self.data.binarized / f"{split}.{source}-{target}.{source}.bin"
            raise InputError(f"{missing} does not exist; name a split of {self.data.binarized}.")
        sources, targets = ([d[i].tolist()[:-1] for i in range(len(d))] for d in datasets)
        return sources, targets

    def get_target_tokens(self, ids: TokenIds) -> list[str]:
        """The tokens of a translation, without any ``<s>`` that the search has chosen."""
        return _get_tokens(ids, self.target_dictionary)

    def detokenize(self, sentences: Sequence[TokenIds], side: int) -> list[str]:
        """Return the text of source (``side`` 0) or target (``side`` 1) ``sentences``."""
        data = self.data
        dictionary = (self.source_dictionary, self.target_dictionary)[side]
        distinct = dict.fromkeys(map(tuple, sentences))
        token_lists = (_get_tokens(ids, dictionary) for ids in distinct)
        if data.reads_raw_text:
            texts = list(map(data.get_pipeline(data.languages[side]).decode, token_lists))
        else:
            subword_type = detect_subword_type(dictionary.symbols)
            texts = [" ".join(join_subwords(tokens, subword_type)) for tokens in token_lists]
        text_by_ids = dict(zip(distinct, texts))
        return [text_by_ids[tuple(ids)] for ids in sentences]

    def get_language_samples(self) -> tuple[list[str], list[str]]:
        """Return words or sentences of the source language, and of the target language."""
        source, target = self.source_dictionary, self.target_dictionary
        if source.symbols != target.symbols:
            return source.symbols, target.symbols
        pairs = ValidationSample.from_task(self.task).pairs
        return [source.string(x) for x, _ in pairs], [target.string(y) for _, y in pairs]

    def _get_weight(self) -> torch.Tensor:
        """A tensor of the translators' current device and dtype."""
        return next(self.models[0].parameters()) if self.models else self._empty_tensor

    def _load_cached[T](self, read: Callable[..., T], *arguments: Any) -> T:
        """Call ``read`` once for each version of the files among ``arguments``."""
        stats = [os.stat(x) for x in arguments if isinstance(x, str) and os.path.isfile(x)]
        versions = tuple((stat.st_mtime_ns, stat.st_size) for stat in stats)
        return self._cached_call(read, versions, *arguments)

    def _read_lm(self, source: str, dictionary: str | None) -> VocabularyAdapter:
        sample, vocabulary = ValidationSample.from_task(self.task), self.target_dictionary
        lm = build_vocabulary_adapter(source, dictionary, vocabulary, sample.targets)
        if not sample.targets and lm.predicts_target and lm.network.spec["kind"] != "hf":
            validate_lm_language(lm, vocabulary, sample.languages[1], source)
        return lm

    def _read_text_lm(
        self, source: str, dictionary: str | None, device: torch.device
    ) -> TextLM | None:
        """Return None if :meth:`load_lm` can score tokens with the LM."""
        name, vocabulary = source.removeprefix(HF_PREFIX), self.target_dictionary
        is_pretrained = name != source and not dictionary
        if not is_pretrained or (
            self.models and has_target_tokens(read_vocabulary(name), vocabulary)
        ):
            with contextlib.suppress(TextOnlyLMError):
                if self.load_lm(source, dictionary).predicts_target:
                    return None
        logger.info("language model %s: reranks the finished translations, as text", source)
        if is_pretrained:
            model = PretrainedTextModel(name, device, self.precision)
            return PretrainedTextLM(model, self.data, vocabulary.symbols)
        lm = ResegmentingTextLM(load_lm(source, dictionary), self.data)
        texts = self.detokenize(ValidationSample.from_task(self.task).targets, 1)
        lm.validate(texts, vocabulary.symbols, source)
        return lm.move_to(device)

    def _read_channel(self, path: str, data: str | None, device: torch.device) -> ChannelModel:
        return ChannelModel(path, data, self.data, self.task, device, self.precision)

    def _read_shortlist(self, path: str) -> Shortlist:
        shortlist = Shortlist(path, self.source_dictionary, self.target_dictionary)
        shortlist.validate_coverage(ValidationSample.from_task(self.task).pairs)
        return shortlist

    def _read_glossary(self, source: str | tuple[Entry, ...], encoding: str) -> TermEncoder:
        data, samples = self.data, self.get_language_samples()
        entries = read_glossary(
            source if isinstance(source, str) else dict(source), data.languages, samples, encoding
        )
        glossary = Glossary(entries, [data.settings.get_language_code(x) for x in data.languages])
        return TermEncoder(glossary, data, self.target_dictionary)

    def _sample_domain_tokens(self, lm: VocabularyAdapter) -> torch.Tensor:
        with self.use_precision():
            return find_domain_tokens(lm, self.target_dictionary, self.device)


class CheckpointEnsemble(Ensemble):
    """Loads ``paths``: a checkpoint, a list or colon-separated string, or an adapted directory.

    ``data`` is a prepared directory, or one of ``fairseq-preprocess`` with its text ``tools``. An
    adapted directory supplies ``data`` and ``stored_config``. ``languages`` select the direction
    of a multilingual model. With no ``paths``, it serves LMs and a channel alone.
    """

    def __init__(
        self,
        paths: Paths | None,
        data: PathLike | DataDirectory | None = None,
        *,
        tools: TextTools = TextTools(),  # noqa: B008 (it is frozen)
        languages: Languages = (None, None),
        cpu: bool = False,
        precision: str | None = None,
        batch_size: int | None = None,
    ) -> None:
        if precision not in (None, *PRECISIONS):
            raise InputError(f"--precision is {precision!r}; choose from {', '.join(PRECISIONS)}.")
        if batch_size is not None and batch_size < 1:
            raise InputError(f"--batch-size is {batch_size}; give at least 1.")
        paths = [] if paths is None else split_checkpoint_paths(paths)
        self.stored_config: DecodingConfig | None = None
        self.adapted = AdaptedMetadata.find(paths[0]) if len(paths) == 1 else None
        if adapted := self.adapted:
            paths, self.stored_config, data = adapted.models, adapted.decoding, data or adapted.data
        if data is None:
            raise InputError("give --data, the directory that the model was trained on.")
        device = torch.device("cuda" if not cpu and torch.cuda.is_available() else "cpu")
        self._loader = loader = ModelLoader(data, tools, languages)
        models = [loader.load(path, device) for path in paths]
        for model in models:
            model.decoder.precision = precision or model.decoder.precision
        if models:
            self.data, task = loader.data, loader.task
        else:
            self.data = (
                data if isinstance(data, DataDirectory) else DataDirectory(data, tools, languages)
            )
            task = load_task(self.data)
        if adapted:
            check_adapted_direction(adapted.data, task)
        super().__init__(models, task, precision, batch_size, device)
        self.paths, self.fingerprints = paths, loader.fingerprints

    def validate_on(self, pairs: Sequence[Pair]) -> None:
        """If the data directory has no binarized text, validate models and LMs on ``pairs``."""
        if not (sample := ValidationSample.from_task(self.task)).pairs:
            sample.set_pairs(pairs)
            self._loader.revalidate_models()


def _get_tokens(ids: TokenIds, dictionary: Dictionary) -> list[str]:
    return [
        i.text if isinstance(i, VerbatimToken) else dictionary[i]
        for i in ids
        if i != dictionary.bos()
    ]

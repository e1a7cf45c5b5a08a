"""The channel model (Yee et al., 2019): a reverse translator that scores ``P(source | target)``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from fairseq.data import Dictionary
from torch import Tensor

from ..errors import InputError
from ..io.lines import PathLike
from ..lm.vocabulary_adapters.surface_forms import is_text_token
from ..nn.precision import log_softmax
from ..nn.sampling import PartitionSampler
from ..nn.vocabulary_subset import VocabularySubset
from ..text.data_directory import DataDirectory, TextTools
from .batching import TokenIds
from .model_loader import ModelLoader
from .teacher_forcing import (
    TeacherForcedOutput,
    get_max_lengths,
    score_translator,
    sum_token_scores,
)

MIN_SHARED_TOKENS = 0.95  # of the smaller vocabulary, for two models to have the same subwords


class ChannelModel:
    """Scores sentence pairs that are encoded for the forward model's ``task`` and ``data``.

    Its data directory is ``channel_data``, or else ``data`` reversed. Tokens are matched by their
    strings. If the subwords differ, sentences are detokenized and tokenized again.
    """

    def __init__(
        self,
        path: PathLike,
        channel_data: PathLike | None,
        data: DataDirectory,
        task: Any,
        device: torch.device,
        precision: str | None = None,
    ) -> None:
        source, target = data.languages
        loader = ModelLoader(
            channel_data or data.reverse_direction(), TextTools(), (target, source)
        )
        try:
            self.model = loader.load(path, device)
        except InputError as error:
            hint = " A channel with other dictionaries needs --channel-data." * (not channel_data)
            raise InputError(f"the channel model cannot be used: {error}{hint}") from None
        if precision:
            self.model.decoder.precision = precision
        self.data, self.fingerprint = loader.data, loader.fingerprints[0]
        self._convert_target = _build_converter(
            target, data, task.target_dictionary, loader.data, loader.task.source_dictionary
        )
        self._convert_source = _build_converter(
            source, data, task.source_dictionary, loader.data, loader.task.target_dictionary
        )

    @property
    def reducible_vocabulary_size(self) -> int:
        """The size of the output vocabulary, or 0 if a fusion method requires all of it."""
        return 0 if self.model.decoder.fusion else len(self.model.decoder.dictionary)

    def score(
        self,
        sources: Sequence[TokenIds],
        targets: Sequence[TokenIds],
        vocabulary_size: int | None = None,
    ) -> np.ndarray:
        """``log P(source | target)`` of each pair. Sentences that are too long are truncated.

        With ``vocabulary_size``, each softmax covers only that many frequent tokens and the token
        that it scores (Bhosale et al., 2020).
        """
        max_input_length, max_output_length = get_max_lengths([self.model])
        convert_source = functools.cache(self._convert_source)
        inputs = [self._convert_target(ids)[:max_input_length] for ids in targets]
        outputs = [convert_source(tuple(ids))[:max_output_length] for ids in sources]
        if not vocabulary_size or vocabulary_size >= self.reducible_vocabulary_size:
            return sum_token_scores([self.model], inputs, outputs, [score_translator])[0]
        scorer = functools.partial(_score_with_subset, self._ids_by_frequency[:vocabulary_size])
        return sum_token_scores([self.model], inputs, outputs, [scorer], None, vocabulary_size)[0]

    @functools.cached_property
    def _ids_by_frequency(self) -> Tensor:
        dictionary = self.model.decoder.dictionary
        return PartitionSampler(dictionary, len(dictionary)).frequent_ids


def _score_with_subset(frequent_ids: Tensor, outputs: list[TeacherForcedOutput]) -> Tensor:
    """Normalize each token's score over itself and ``frequent_ids``, whatever else is batched."""
    (output,) = outputs
    prefixes, frequent_ids = output.prefixes, frequent_ids.to(output.states.device)
    is_frequent = torch.isin(prefixes.tokens, frequent_ids)
    ids, columns = prefixes.tokens.unique(return_inverse=True)
    with output.model.use_precision():
        frequent_logits, token_logits = (
            output.decoder.translator.logits(output.states, VocabularySubset(x)).float()
            for x in (frequent_ids, ids)
        )
    scores = token_logits[prefixes.token_rows, columns]
    normalizers = (frequent_logits[:, 0] - log_softmax(frequent_logits)[:, 0])[prefixes.token_rows]
    return scores - torch.where(is_frequent, normalizers, torch.logaddexp(normalizers, scores))


def _build_converter(
    lang: str,
    forward_data: DataDirectory,
    forward_vocabulary: Dictionary,
    channel_data: DataDirectory,
    channel_vocabulary: Dictionary,
) -> Callable[[TokenIds], TokenIds]:
    """Return a function from the forward model's token IDs for ``lang`` to the channel's."""
    tokens = forward_vocabulary.symbols[:]  # --remove-bpe adds words to the live dictionary
    forward_tokens = set(filter(is_text_token, tokens))
    channel_tokens = set(filter(is_text_token, channel_vocabulary.symbols))
    has_text_pipelines = forward_data.reads_raw_text and channel_data.reads_raw_text
    if forward_tokens != channel_tokens and has_text_pipelines:
        detokenize, tokenize = (
            forward_data.get_pipeline(lang).decode,
            channel_data.get_pipeline(lang).encode,
        )

        def convert_through_text(ids: TokenIds) -> TokenIds:
            text = detokenize([tokens[i] for i in ids if i != forward_vocabulary.bos()])
            try:
                return [channel_vocabulary.index(token) for token in tokenize(text)]
            except InputError:  # a degenerate translation that is too long to tokenize
                return [channel_vocabulary.unk()]

        return convert_through_text
    shared_count = len(forward_tokens & channel_tokens)
    if shared_count < MIN_SHARED_TOKENS * min(len(forward_tokens), len(channel_tokens)):
        raise InputError(
            f"the channel model has other {lang} subwords than the translator, so sentences must "
            f"be tokenized again. Make {channel_data.root} and {forward_data.root} prepared "
            "directories (dynfusion prepare --like), or train the channel on the translator's data."
        )
    channel_ids = [channel_vocabulary.index(token) for token in tokens]
    return lambda ids: [channel_ids[i] for i in ids]

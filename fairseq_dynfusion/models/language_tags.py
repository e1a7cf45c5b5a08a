"""The tag tokens that select the languages of a multilingual model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from fairseq.tasks.translation_multi_simple_epoch import TranslationMultiSimpleEpochTask
from torch import Tensor

PAD, EOS = 1, 2  # in every fairseq dictionary


class Batch(NamedTuple):
    """Sentence pairs as a translator's input, padded on the right."""

    source: Tensor  # (B, S)
    previous: Tensor  # (B, T), the decoder's input
    target: Tensor  # (B, T), the tokens to predict


@dataclass(frozen=True)
class LanguageTags:
    """Each tag precedes its sentence or, with ``replace_eos``, replaces a ``</s>``.

    That ``</s>`` is the source's last token or the decoder's first. A bilingual model has no tags.
    ``text_tags`` start every source, for a model whose training text contained its tags.
    """

    source: int | None = None
    target: int | None = None
    replace_eos: bool = False
    text_tags: tuple[int, ...] = ()

    @staticmethod
    def from_task(task: Any) -> LanguageTags:
        if not isinstance(task, TranslationMultiSimpleEpochTask) or task.training:
            return getattr(task, "language_tags", None) or LanguageTags()
        args, manager = task.args, task.data_manager
        source, target = args.langtoks["main"]
        return LanguageTags(
            manager.get_encoder_langtok(args.source_lang, args.target_lang, source),
            manager.get_decoder_langtok(args.target_lang, target),
            bool(args.lang_tok_replacing_bos_eos),
        )

    @property
    def first_input(self) -> int:
        """The decoder's input token at the first step."""
        return self.target if self.replace_eos and self.target is not None else EOS

    @property
    def prefix(self) -> list[int]:
        """The tokens that the decoder is forced to generate before the translation."""
        return [] if self.replace_eos or self.target is None else [self.target]

    @property
    def source_prefix(self) -> list[int]:
        tag = [] if self.replace_eos or self.source is None else [self.source]
        return [*tag, *self.text_tags]

    def build_source_tokens(self, sentences: Sequence[Sequence[int]], device: Any = None) -> Tensor:
        """Add the tags and ``</s>`` to the token ids of ``sentences``, and pad them to (B, S)."""
        end = self.source if self.replace_eos and self.source is not None else EOS
        return pad_sequences([[*self.source_prefix, *ids, end] for ids in sentences], device)

    def build_batch(
        self, sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]], device: Any = None
    ) -> Batch:
        source = self.build_source_tokens(sources, device)
        return Batch(source, *self.build_decoder_tokens(targets, device))

    def build_decoder_tokens(
        self, targets: Sequence[Sequence[int]], device: Any = None
    ) -> tuple[Tensor, Tensor]:
        """Return the ``previous`` and ``target`` tensors of a ``Batch``."""
        previous = pad_sequences([[self.first_input, *self.prefix, *x] for x in targets], device)
        return previous, pad_sequences([[*self.prefix, *x, EOS] for x in targets], device)


def pad_sequences(rows: Sequence[Sequence[int]], device: Any = None) -> Tensor:
    max_length = max(map(len, rows))
    return torch.tensor([[*row, *[PAD] * (max_length - len(row))] for row in rows], device=device)

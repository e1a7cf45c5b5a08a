"""A prepared directory's text pipeline, as tokenizers for fairseq's commands."""

import os
from dataclasses import dataclass, field
from typing import Optional

from fairseq.data.encoders import register_tokenizer
from fairseq.dataclass import FairseqDataclass
from omegaconf import II

from ..errors import InputError
from ..evaluation.metrics import get_bleu_tokenizer
from ..text.data_directory import DataDirectory


@dataclass
class PreparedTextConfig(FairseqDataclass):
    prepared_dir: Optional[str] = field(
        default=None,
        metadata={"help": "output of dynfusion prepare (default: the parent of DATA)"},
    )
    task_data: Optional[str] = II("task.data")


@register_tokenizer("dynfusion", dataclass=PreparedTextConfig)
class PreparedText:
    """Encodes raw source text into subwords, and detokenizes the target. It needs no ``--bpe``."""

    def __init__(self, cfg: PreparedTextConfig) -> None:
        directory = DataDirectory(cfg.prepared_dir or _get_parent_directory(cfg.task_data))
        self.source, self.target = map(directory.get_pipeline, directory.languages)

    def encode(self, text: str) -> str:
        return " ".join(self.source.encode(text))

    def decode(self, text: str) -> str:
        return self.target.decode(text.split())


@register_tokenizer("dynfusion_bleu", dataclass=PreparedTextConfig)
class PreparedTextForBleu(PreparedText):
    """Decodes into the words that sacreBLEU counts, for ``--eval-tokenized-bleu``."""

    def __init__(self, cfg: PreparedTextConfig) -> None:
        from ..evaluation.bleu import BLEU

        super().__init__(cfg)
        self._tokenize = BLEU(tokenize=get_bleu_tokenizer(self.target.lang)).tokenizer

    def decode(self, text: str) -> str:
        return self._tokenize(super().decode(text))


def _get_parent_directory(data: Optional[str]) -> str:
    if not data or data == PreparedTextConfig.task_data:  # --eval-bleu-detok sees no task
        raise InputError(
            "the dynfusion tokenizer needs the prepared directory; pass --prepared-dir DIR or, "
            """with --eval-bleu-detok, --eval-bleu-detok-args '{"prepared_dir": "DIR"}'."""
        )
    return os.path.dirname(os.path.abspath(data))

"""sacreBLEU's BLEU metric, without its memory leak."""

from __future__ import annotations

from typing import Any

from sacrebleu import metrics

_tokenizers: dict[str, Any] = {}  # by signature


class BLEU(metrics.BLEU):
    """Shares one tokenizer of each kind between all instances.

    sacreBLEU caches tokenized lines in a class-level ``lru_cache``, which references every
    tokenizer that was ever called. Each MeCab tokenizer holds about 20 MB.
    """

    @property
    def tokenizer(self) -> Any:
        return self._tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self._tokenizer = _tokenizers.setdefault(tokenizer.signature(), tokenizer)

"""Makes ``--remove-bpe`` join the dictionary's actual subword type, and scorers count words.

Reason: fairseq's commands call ``Dictionary.string`` on dictionaries that the task has already
loaded. ``build_scorer`` bypasses the scorer registry for its default, "bleu", and passes the
dictionary to no registered scorer.
"""

import functools
from typing import Any

from fairseq import scoring
from fairseq.data import Dictionary

from ..word_scoring import WordScorer

_SUBWORD_BPE_SYMBOLS = ("subword_nmt", "@@ ", "sentencepiece")  # bare flags give the first two
_WORD_LEVEL_SCORERS = ("bleu", "sacrebleu", "chrf", "ribes")

_fairseq_string = Dictionary.string
_fairseq_build_scorer = scoring.build_scorer


@functools.wraps(_fairseq_string)
def _decode_tokens(
    self: Dictionary, tensor: Any, bpe_symbol: str | None = None, *args: Any, **kwargs: Any
) -> str:
    joiner = getattr(self, "joiner", None)
    if joiner is not None and bpe_symbol is not None:
        joiner.is_requested = bpe_symbol != "none"
        if bpe_symbol in _SUBWORD_BPE_SYMBOLS:
            lines = _fairseq_string(self, tensor, None, *args, **kwargs)
            return lines if joiner.is_deferred else "\n".join(map(joiner, lines.split("\n")))
    return _fairseq_string(self, tensor, bpe_symbol, *args, **kwargs)


@functools.wraps(_fairseq_build_scorer)
def _build_scorer(choice: Any, dictionary: Dictionary) -> Any:
    scorer = _fairseq_build_scorer(choice, dictionary)
    if getattr(choice, "_name", choice) in _WORD_LEVEL_SCORERS and hasattr(dictionary, "joiner"):
        return WordScorer(scorer, dictionary)
    return scorer


Dictionary.string = _decode_tokens
scoring.build_scorer = _build_scorer

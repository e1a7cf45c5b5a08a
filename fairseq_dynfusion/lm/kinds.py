"""The registry of LM classes."""

from .arpa.model import NgramLanguageModel
from .base import LanguageModel, Spec
from .hf.model import HuggingFaceLanguageModel
from .lstm import LSTMLanguageModel
from .stock.model import StockLanguageModel
from .transformer_lm import TransformerLanguageModel
from .window import FeedForwardLanguageModel, LogLinearLanguageModel

KINDS: dict[str, type[LanguageModel]] = {  # by spec["kind"]
    "lstm": LSTMLanguageModel,
    "feedforward": FeedForwardLanguageModel,
    "loglinear": LogLinearLanguageModel,
    "fairseq": StockLanguageModel,
    "transformer": TransformerLanguageModel,
    "arpa": NgramLanguageModel,
    "hf": HuggingFaceLanguageModel,
}


def build_lm(spec: Spec) -> LanguageModel:
    """Construct the LM that ``spec`` describes. The caller loads its weights."""
    return KINDS[spec["kind"]](spec)

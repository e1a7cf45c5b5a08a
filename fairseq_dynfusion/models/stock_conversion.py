"""Converts a stock fairseq translator to a ``FusedModel``, for decoding with LMs."""

from typing import Any

import torch
from fairseq.models import FairseqEncoder
from fairseq.models.lstm import LSTMModel
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..checkpoint.stock_transformer import convert_weights, get_transformer_config, has_plain_layers
from ..translator.base import Translator
from ..translator.fairseq_wrappers import FairseqDecoderWrapper, FairseqEncoderWrapper
from ..translator.stock_lstm import StockLSTMEncoder, StockLSTMTranslator
from ..translator.transformer import TransformerEncoder, TransformerTranslator
from .fused_decoder import FusedDecoder
from .fused_model import FusedModel
from .language_tags import EOS, PAD
from .stock_options import is_convertible


def convert_fairseq_model(stock: Any, task: Any, port: bool = True) -> FusedModel:
    """Return an equivalent model of ``--fusion none``, for decoding only.

    If ``port`` is True and the options allow it, the result runs on this package's layers.
    Otherwise it wraps the encoder and the decoder of ``stock``.
    """
    if model := port and convert_to_native_layers(stock, task):
        return model
    encoder = FairseqEncoderWrapper(stock.encoder)
    translator = FairseqDecoderWrapper(stock, encoder, len(task.target_dictionary))
    return _build_fused_model(encoder, translator, task)


def convert_to_native_layers(stock: Any, task: Any) -> FusedModel | None:
    """Return an equivalent model on this package's layers, or None. It shares weights if it can."""
    if not is_convertible(stock):
        return None
    if type(stock) is LSTMModel:
        encoder = StockLSTMEncoder(stock.encoder)
        return _build_fused_model(encoder, StockLSTMTranslator(stock.decoder), task)
    modules = _convert_transformer(stock)
    model = modules and _build_fused_model(*modules, task)
    return model if model and _has_equal_outputs(model, stock) else None


def _build_fused_model(encoder: FairseqEncoder, translator: Translator, task: Any) -> FusedModel:
    decoder = FusedDecoder(task.target_dictionary, "fp32", translator, None, None)
    model = FusedModel(encoder, decoder, task).eval()
    model._is_generation_fast = True
    return model


class _SkipInitialization(TorchFunctionMode):
    """Skips the random initialization of weights that are about to be replaced.

    torch's meta device would too, but its first use imports sympy, which takes over a second.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "").endswith(("uniform_", "normal_")):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def _convert_transformer(stock: Any) -> tuple[FairseqEncoder, Translator] | None:
    source, target = stock.encoder, stock.decoder
    embeddings = source.embed_tokens, target.embed_tokens
    has_plain_embeddings = set(map(type, embeddings)) == {nn.Embedding}
    if not (has_plain_embeddings and has_plain_layers(source) and has_plain_layers(target)):
        return None
    encoder_config, decoder_config = map(
        get_transformer_config, (source, target), (t.embedding_dim for t in embeddings)
    )
    with _SkipInitialization():
        encoder = TransformerEncoder(source.dictionary, embeddings[0], encoder_config)
        translator = TransformerTranslator(
            embeddings[1], decoder_config, encoder_config.embed_dim, False
        )
    for side, module in (("encoder", encoder), ("decoder", translator)):
        weights = convert_weights(stock.state_dict(), side)
        shapes = {name: weight.shape for name, weight in module.state_dict().items()}
        if shapes != {name: weight.shape for name, weight in weights.items()}:
            return None
        for name, weight in weights.items():
            parent_name, _, parameter_name = name.rpartition(".")
            if parent_name != "embed_tokens":
                parent = module.get_submodule(parent_name)
                setattr(parent, parameter_name, nn.Parameter(weight, False))
    return encoder, translator


@torch.no_grad()
def _has_equal_outputs(model: FusedModel, stock: Any) -> bool:
    """Compare the models on two sentences; an option can change outputs but no weight name."""
    weight = next(stock.parameters())
    source = torch.tensor([[4, 3, EOS], [3, EOS, PAD]], device=weight.device)
    previous = torch.tensor([[EOS, 4, 3], [EOS, 3, 4]], device=weight.device)

    def compute_probabilities(module: Any, source: Tensor, previous: Tensor) -> Tensor:
        output = module(source, (source != PAD).sum(1), previous)
        return module.get_normalized_probs(output, True).exp()

    actual = compute_probabilities(model, source, previous)
    # Unbatched: torch's attention, which fairseq calls, imports sympy to check a padding mask.
    expected = torch.cat(
        [compute_probabilities(stock, x[x != PAD][None], y[None]) for x, y in zip(source, previous)]
    )
    tolerance = 1e-3 if weight.element_size() > 2 else 0.1
    return float((actual - expected).abs().sum(-1).max()) < tolerance

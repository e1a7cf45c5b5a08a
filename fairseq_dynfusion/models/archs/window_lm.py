"""``--arch window_lm``: the feed-forward and log-linear language models."""

from dataclasses import dataclass
from typing import Any, Optional

from ...lm.base import Spec
from ..lm_model import LMModel
from ..options import ModelOptions, define_option, read_options


@dataclass
class WindowOptions(ModelOptions):
    window: int = define_option(4, "number of previous tokens that the model sees")
    log_linear: bool = define_option(
        False, "no embeddings or layers: a weight for each pair of words"
    )
    decoder_embed_dim: int = define_option(256, "dimension of the embeddings")
    decoder_hidden_size: Optional[int] = define_option(
        None, "hidden size (default: embedding dimension)"
    )
    decoder_layers: int = define_option(
        1, "number of tanh layers; 0 is a log-linear model of low rank", min_value=0
    )
    dropout: float = define_option(0.1, "dropout on the embeddings and after each layer")


class WindowLMModel(LMModel):
    """The language models that precede recurrent ones in Neubig's 2015 tutorial."""

    arch = "window_lm"
    options_class = WindowOptions

    @classmethod
    def build_spec(cls, cfg: Any) -> Spec:
        options = read_options(WindowOptions, cfg)
        if options.log_linear:
            return {"kind": "loglinear", "window": options.window}
        return {
            "kind": "feedforward",
            "window": options.window,
            "embed_dim": options.decoder_embed_dim,
            "hidden_size": options.decoder_hidden_size or options.decoder_embed_dim,
            "layers": options.decoder_layers,
            "dropout": options.dropout,
        }

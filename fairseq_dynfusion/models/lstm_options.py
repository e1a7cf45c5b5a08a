"""The flags of an LSTM decoder, named as in fairseq's ``lstm`` and ``lstm_lm``."""

from dataclasses import dataclass
from typing import Any, Optional

from ..errors import InputError
from .options import ModelOptions, define_option


@dataclass
class LSTMDecoderOptions(ModelOptions):
    dropout: float = define_option(0.1, "dropout where no more specific flag is set")
    decoder_embed_dim: int = define_option(512, "dimension of the target embeddings")
    decoder_hidden_size: Optional[int] = define_option(
        None, "decoder hidden size (default: embedding dimension)"
    )
    decoder_out_embed_dim: Optional[int] = define_option(
        None, "output dimension (default: the hidden size; if tied, the embedding dimension)"
    )
    decoder_layers: int = define_option(1, "number of decoder layers")
    decoder_dropout_in: Optional[float] = define_option(None, "dropout on target embeddings")
    decoder_dropout_out: Optional[float] = define_option(None, "dropout on decoder states")
    share_decoder_input_output_embed: bool = define_option(
        False, "tie the output layer to the embeddings"
    )

    def resolve_dropout(self, specific_dropout: Optional[float]) -> float:
        return self.dropout if specific_dropout is None else specific_dropout

    def get_decoder_config(self) -> dict[str, Any]:
        """Return the decoder's keyword arguments, with all defaults resolved."""
        embed_dim, tied = self.decoder_embed_dim, self.share_decoder_input_output_embed
        hidden_size = self.decoder_hidden_size or embed_dim
        out_dim = self.decoder_out_embed_dim or (embed_dim if tied else hidden_size)
        if tied and out_dim != embed_dim:
            raise InputError(
                f"Tied embeddings require --decoder-out-embed-dim ({out_dim}) to equal "
                f"--decoder-embed-dim ({embed_dim}); omit the former."
            )
        return {
            "embed_dim": embed_dim,
            "hidden_size": hidden_size,
            "out_dim": out_dim,
            "layers": self.decoder_layers,
            "tied": tied,
            "dropout_in": self.resolve_dropout(self.decoder_dropout_in),
            "dropout_out": self.resolve_dropout(self.decoder_dropout_out),
        }

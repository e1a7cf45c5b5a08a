"""The flags of a Transformer, named as in fairseq's ``transformer`` and ``transformer_lm``."""

from dataclasses import dataclass
from typing import Any, Optional

from fairseq.dataclass import ChoiceEnum
from omegaconf import II

from ..errors import InputError
from ..nn.transformer_stack import ACTIVATIONS, TransformerConfig
from .options import ModelOptions, define_option

Activation: Any = ChoiceEnum(list(ACTIVATIONS))
DEFAULT_MAX_POSITIONS = 1024


@dataclass
class TransformerOptions(ModelOptions):
    """Options shared by the translator and the language model."""

    activation_fn: Activation = define_option("relu", "activation of the feed-forward layers")
    dropout: float = define_option(0.1, "dropout on embeddings and on each block's output")
    attention_dropout: float = define_option(0.0, "dropout on attention weights")
    activation_dropout: float = define_option(0.0, "dropout after the activation")
    decoder_embed_dim: Optional[int] = define_option(
        None, "decoder embedding dimension (default: the encoder's, 512)"
    )
    decoder_ffn_embed_dim: Optional[int] = define_option(
        None, "decoder's feed-forward dimension (default: the encoder's, 2048)"
    )
    decoder_output_dim: Optional[int] = define_option(
        None, "dimension before the output layer (default: the decoder's)"
    )
    decoder_layers: int = define_option(6, "number of decoder layers")
    decoder_attention_heads: int = define_option(8, "number of decoder attention heads")
    decoder_normalize_before: bool = define_option(False, "normalize before each decoder block")
    decoder_learned_pos: bool = define_option(False, "learn the decoder's position embeddings")
    no_decoder_final_norm: bool = define_option(
        False, "no norm after the last pre-norm decoder layer"
    )
    share_decoder_input_output_embed: bool = define_option(
        False, "tie the output layer to the embeddings"
    )
    no_token_positional_embeddings: bool = define_option(False, "use no position embeddings")
    no_scale_embedding: bool = define_option(False, "do not scale embeddings by sqrt(embed_dim)")
    layernorm_embedding: bool = define_option(False, "normalize the embeddings")
    max_target_positions: Optional[int] = II("task.max_target_positions")

    def get_stack_config(self, side: str, max_positions: Optional[int] = None) -> TransformerConfig:
        """Return the configuration of ``side``, "encoder" or "decoder", with defaults resolved."""

        def get_option(name: str, default: Any = None) -> Any:
            value = getattr(self, f"{side}_{name}", None)
            return getattr(self, f"encoder_{name}", default) if value is None else value

        embed_dim, heads = get_option("embed_dim", 512), get_option("attention_heads")
        normalize_before = get_option("normalize_before")
        if embed_dim % heads:
            raise InputError(
                f"--{side}-embed-dim ({embed_dim}) must be a multiple of --{side}-attention-heads "
                f"({heads}); change either."
            )
        positions = "learned" if get_option("learned_pos") else "sinusoidal"
        return TransformerConfig(
            input_dim=embed_dim,
            embed_dim=embed_dim,
            output_dim=get_option("output_dim", embed_dim),
            ffn_embed_dim=get_option("ffn_embed_dim", 2048),
            layers=get_option("layers"),
            attention_heads=heads,
            activation_fn=str(self.activation_fn),
            normalize_before=normalize_before,
            final_norm=normalize_before and not (side == "decoder" and self.no_decoder_final_norm),
            layernorm_embedding=self.layernorm_embedding,
            scale_embedding=not self.no_scale_embedding,
            positions="none" if self.no_token_positional_embeddings else positions,
            max_positions=max_positions or DEFAULT_MAX_POSITIONS,
            dropout=self.dropout,
            attention_dropout=self.attention_dropout,
            activation_dropout=self.activation_dropout,
        )


def validate_tied_embeddings(config: TransformerConfig) -> None:
    if config.output_dim != config.input_dim:
        raise InputError(
            f"Tied embeddings require --decoder-output-dim ({config.output_dim}) to equal "
            f"--decoder-embed-dim ({config.input_dim}); omit the former."
        )

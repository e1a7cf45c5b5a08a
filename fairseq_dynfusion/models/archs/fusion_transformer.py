"""``--arch fusion_transformer``: fairseq's Transformer with a frozen language model."""

from argparse import Namespace
from dataclasses import dataclass
from typing import Any, Optional

from omegaconf import II
from torch import Tensor

from ...checkpoint.stock_transformer import convert_weights
from ...errors import InputError, format_flag
from ...nn.transformer_stack import build_embedding
from ...translator.transformer import TransformerEncoder, TransformerTranslator
from ..fused_model import FusedModel
from ..options import FusionOptions, define_option, read_options
from ..transformer_options import TransformerOptions, validate_tied_embeddings


@dataclass
class FusedTransformerOptions(FusionOptions, TransformerOptions):
    encoder_embed_dim: int = define_option(512, "encoder embedding dimension")
    encoder_ffn_embed_dim: int = define_option(2048, "encoder's feed-forward dimension")
    encoder_layers: int = define_option(6, "number of encoder layers")
    encoder_attention_heads: int = define_option(8, "number of encoder attention heads")
    encoder_normalize_before: bool = define_option(False, "normalize before each encoder block")
    encoder_learned_pos: bool = define_option(False, "learn the encoder's position embeddings")
    share_all_embeddings: bool = define_option(
        False, "one embedding matrix for source, target and output"
    )
    max_source_positions: Optional[int] = II("task.max_source_positions")

    def get_architecture_options(self) -> dict[str, Any]:
        """Return the options that determine the model's function, with defaults resolved."""
        size_names = "embed_dim", "ffn_embed_dim", "layers", "attention_heads", "normalize_before"
        values: dict[str, Any] = {}
        for side in ("encoder", "decoder"):
            config = self.get_stack_config(side)
            values.update({f"{side}_{name}": getattr(config, name) for name in size_names})
            values[f"{side}_learned_pos"] = config.positions == "learned"
        shared_options = ("activation_fn", "no_scale_embedding", "no_token_positional_embeddings")
        for name in (*shared_options, "layernorm_embedding", "share_all_embeddings"):
            values[name] = getattr(self, name)
        return {**values, "share_decoder_input_output_embed": self.tied}

    @property
    def tied(self) -> bool:
        return self.share_decoder_input_output_embed or self.share_all_embeddings


class FusedTransformerModel(FusedModel):
    """A Transformer translator with a frozen language model."""

    arch = "fusion_transformer"
    options_class = FusedTransformerOptions
    shape_options = (
        *FusedTransformerOptions().get_architecture_options(),
        *("decoder_output_dim", "no_decoder_final_norm"),
        *("max_source_positions", "max_target_positions"),
    )

    @classmethod
    def build_translator(cls, cfg: Any, task: Any) -> tuple[Any, TransformerTranslator]:
        options = read_options(FusedTransformerOptions, cfg)
        source, target = task.source_dictionary, task.target_dictionary
        encoder = options.get_stack_config("encoder", cfg.max_source_positions)
        decoder = options.get_stack_config("decoder", cfg.max_target_positions)
        if options.tied:
            validate_tied_embeddings(decoder)
        source_embedding = build_embedding(len(source), encoder.embed_dim, source.pad())
        target_embedding = source_embedding
        if not options.share_all_embeddings:
            target_embedding = build_embedding(len(target), decoder.embed_dim, target.pad())
        elif source.symbols != target.symbols or encoder.embed_dim != decoder.embed_dim:
            raise InputError(
                "--share-all-embeddings requires one dictionary (fairseq-preprocess "
                "--joined-dictionary), and --decoder-embed-dim equal to --encoder-embed-dim."
            )
        translator = TransformerTranslator(
            target_embedding, decoder, encoder.embed_dim, options.tied
        )
        return TransformerEncoder(source, source_embedding, encoder), translator

    @classmethod
    def check_translator(cls, cfg: Any, saved_options: dict[str, Any], path: str) -> None:
        if "encoder_attention_heads" not in saved_options:
            return  # not a Transformer: the comparison of state-dict keys reports that
        for name in ("cross_self_attention", "no_cross_attention", "adaptive_softmax_cutoff"):
            if saved_options.get(name):
                raise InputError(
                    f"{path} was trained with {format_flag(name)}, which fusion_transformer does "
                    "not support. Start from another checkpoint, or without --init-from."
                )
        current_values = read_options(FusedTransformerOptions, cfg).get_architecture_options()
        saved_cfg = Namespace(**{name: saved_options.get(name) for name in current_values})
        saved_values = read_options(FusedTransformerOptions, saved_cfg).get_architecture_options()
        remedies = [
            f"remove {format_flag(name)}" if value is False else f"set {format_flag(name, value)}"
            for name, value in saved_values.items()
            if value != current_values[name]
        ]
        if remedies:
            raise InputError(
                f"{path} contains a different Transformer. To match it, {', '.join(remedies)}."
            )

    @classmethod
    def extract_translator_weights(cls, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        if "decoder.embed_tokens.weight" not in weights:
            return super().extract_translator_weights(weights)
        encoder, decoder = convert_weights(weights, "encoder"), convert_weights(weights, "decoder")
        output = decoder.get("output_projection.weight")
        if output is not None and output.equal(decoder["embed_tokens.weight"]):
            del decoder["output_projection.weight"]  # fairseq saves a tied matrix twice
        return {
            **{f"encoder.{key}": weight for key, weight in encoder.items()},
            **{f"decoder.translator.{key}": weight for key, weight in decoder.items()},
        }

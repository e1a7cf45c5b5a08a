"""``--arch dynamic_fusion_lstm``: the thesis's translator."""

from dataclasses import dataclass
from typing import Any, Optional

from fairseq.dataclass import ChoiceEnum

from ...errors import InputError
from ...translator.attention import ATTENTIONS
from ...translator.decoder import LSTMTranslator
from ...translator.encoder import LSTMEncoder
from ..fused_model import FusedModel
from ..lstm_options import LSTMDecoderOptions
from ..options import FusionOptions, define_option, read_options
from ..reverse_embeddings import initialize_embeddings

Attention: Any = ChoiceEnum(list(ATTENTIONS))
_SIZE_OPTIONS = "embed_dim", "hidden_size", "layers"


@dataclass
class FusedLSTMOptions(FusionOptions, LSTMDecoderOptions):
    encoder_embed_dim: int = define_option(512, "dimension of the source embeddings")
    encoder_hidden_size: Optional[int] = define_option(
        None, "encoder hidden size (default: embedding dimension)"
    )
    encoder_layers: int = define_option(1, "number of bidirectional encoder layers")
    encoder_dropout_in: Optional[float] = define_option(None, "dropout on source embeddings")
    encoder_dropout_out: Optional[float] = define_option(None, "dropout on encoder states")
    attention: Attention = define_option("dot", "attention over the source")
    reverse_source: bool = define_option(False, "reverse the order of the source tokens")
    reverse_checkpoint: Optional[str] = define_option(
        None, "translator of the other direction, from whose embeddings a new model starts"
    )


class FusedLSTMModel(FusedModel):
    """An attentional LSTM translator with a frozen language model."""

    arch = "dynamic_fusion_lstm"
    options_class = FusedLSTMOptions
    shape_options = (
        *(f"{side}_{size}" for side in ("encoder", "decoder") for size in _SIZE_OPTIONS),
        *("decoder_out_embed_dim", "share_decoder_input_output_embed"),
        *("attention", "reverse_source"),
    )

    @classmethod
    def build_model(cls, cfg: Any, task: Any) -> FusedModel:
        options = read_options(FusedLSTMOptions, cfg)
        if options.reverse_checkpoint and options.init_from:
            raise InputError("--reverse-checkpoint and --init-from are mutually exclusive.")
        model = super().build_model(cfg, task)
        if options.reverse_checkpoint and not model.awaits_weights:
            initialize_embeddings(model, options.reverse_checkpoint, task)
        return model

    @classmethod
    def build_translator(cls, cfg: Any, task: Any) -> tuple[LSTMEncoder, LSTMTranslator]:
        options = read_options(FusedLSTMOptions, cfg)
        decoder_config = options.get_decoder_config()
        encoder = LSTMEncoder(
            task.source_dictionary,
            embed_dim=options.encoder_embed_dim,
            hidden_size=options.encoder_hidden_size or options.encoder_embed_dim,
            output_size=decoder_config["hidden_size"],
            layers=options.encoder_layers,
            dropout_in=options.resolve_dropout(options.encoder_dropout_in),
            dropout_out=options.resolve_dropout(options.encoder_dropout_out),
            reverse=options.reverse_source,
        )
        decoder_config["attention"] = options.attention
        return encoder, LSTMTranslator(task.target_dictionary, **decoder_config)

    @classmethod
    def check_translator(cls, cfg: Any, saved_options: dict[str, Any], path: str) -> None:
        reverse = bool(saved_options.get("reverse_source"))
        is_lstm = "attention" in saved_options
        if is_lstm and reverse != read_options(FusedLSTMOptions, cfg).reverse_source:
            raise InputError(
                f"{path} reads the source in the other direction. To match it, "
                f"{'add' if reverse else 'remove'} --reverse-source."
            )

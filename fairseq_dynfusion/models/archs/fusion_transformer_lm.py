"""``--arch fusion_transformer_lm``: a Transformer language model for ``fusion_cross_entropy``."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Optional

from omegaconf import II

from ...lm.base import Spec
from ..lm_model import LMModel
from ..options import read_options
from ..transformer_options import TransformerOptions, validate_tied_embeddings


@dataclass
class TransformerLMOptions(TransformerOptions):
    tokens_per_sample: Optional[int] = II("task.tokens_per_sample")


class TransformerLMModel(LMModel):
    """The function of fairseq's ``transformer_lm``, in a checkpoint that holds its dictionary."""

    arch = "fusion_transformer_lm"
    options_class = TransformerLMOptions

    @classmethod
    def build_spec(cls, cfg: Any) -> Spec:
        options = read_options(TransformerOptions, cfg)
        max_positions = cfg.max_target_positions or cfg.tokens_per_sample
        stack = options.get_stack_config("decoder", max_positions)
        tied = options.share_decoder_input_output_embed
        if tied:
            validate_tied_embeddings(stack)
        return {"kind": "transformer", "stack": dataclasses.asdict(stack), "tied": tied}

"""``--arch fusion_lstm_lm``: an LSTM language model with no Python loop over time."""

from typing import Any

from ...lm.base import Spec
from ..lm_model import LMModel
from ..lstm_options import LSTMDecoderOptions
from ..options import read_options


class LSTMLMModel(LMModel):
    """The language model of the thesis."""

    arch = "fusion_lstm_lm"
    options_class = LSTMDecoderOptions

    @classmethod
    def build_spec(cls, cfg: Any) -> Spec:
        return {"kind": "lstm", **read_options(LSTMDecoderOptions, cfg).get_decoder_config()}

"""Registers each model class as an ``--arch``."""

from fairseq import models

from ..models.archs.dynamic_fusion_lstm import FusedLSTMModel
from ..models.archs.fusion_lstm_lm import LSTMLMModel
from ..models.archs.fusion_transformer import FusedTransformerModel
from ..models.archs.fusion_transformer_lm import TransformerLMModel
from ..models.archs.window_lm import WindowLMModel
from ..models.loss_model import LossModel

ARCHITECTURES: tuple[type[LossModel], ...] = (
    FusedLSTMModel,
    FusedTransformerModel,
    LSTMLMModel,
    TransformerLMModel,
    WindowLMModel,
)


def _register_architecture(model_class: type[LossModel]) -> None:
    """Register ``model_class`` under a model name that differs from its ``arch``.

    If the two are equal, fairseq passes ``build_model`` a copy of the options, and ``stored`` never
    reaches the checkpoint. The model name is then removed from the ``--arch`` choices.
    """
    name = f"{model_class.arch}_model"
    models.register_model(name, dataclass=model_class.options_class)(model_class)
    del models.ARCH_MODEL_REGISTRY[name]
    models.register_model_architecture(name, model_class.arch)(lambda cfg: None)


for _model_class in ARCHITECTURES:
    _register_architecture(_model_class)

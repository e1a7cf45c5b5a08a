"""The options of fairseq's ``lstm`` and ``transformer`` that this package's layers reproduce.

A model that sets any other option of its parser runs on fairseq's own decoder.
"""

import argparse
import functools
import re
from typing import Any

from fairseq.models.bart import BARTModel
from fairseq.models.lstm import LSTMModel
from fairseq.models.transformer import TransformerModel

_REPRODUCED_OPTIONS = re.compile(
    r"(en|de)coder_((ffn_|out_)?embed_dim|(in|out)put_dim|hidden_size|layers(_to_keep)?"
    r"|attention(_heads)?|bidirectional|normalize_before|learned_pos)"
    r"|activation_fn|layernorm_embedding|max_(source|target)_positions"
    r"|share_(all_embeddings|decoder_input_output_embed)"
    r"|no_(scale_embedding|token_positional_embeddings|decoder_final_norm)"
)
_TRAINING_OPTIONS = re.compile(
    r"((attention|activation|relu)_)?dropout|(checkpoint|offload)_activations"
    r"|(en|de)coder_(dropout_(in|out)|layerdrop|embed_path|freeze_embed)"
    r"|quant_noise_pq_block_size|min_params_to_wrap"
)
# These configure a module whose presence is checked, or that translation does not run.
_SUBMODULE_OPTIONS = re.compile(
    r"adaptive_softmax_(cutoff|dropout|factor)|base_(sublayers|shuffle)"
    r"|pooler_(dropout|activation_fn)|spectral_norm_classification_head"
)


def is_convertible(model: Any) -> bool:
    """Return whether the fairseq ``model`` uses only options that this package reproduces."""
    if type(model) not in (LSTMModel, TransformerModel, BARTModel):
        return False
    if model.decoder.adaptive_softmax is not None:
        return False
    config = getattr(model, "cfg", None)  # an lstm retains none, so any unknown option may be set
    unknown_options = list_unknown_options(model.__class__)
    return not any(config is None or getattr(config, name, None) for name in unknown_options)


@functools.cache
def list_unknown_options(model_class: Any) -> list[str]:
    """Return the options of the parser of ``model_class`` that no allow-list above contains."""
    parser = argparse.ArgumentParser(add_help=False)
    model_class.add_args(parser)
    allow_lists = _REPRODUCED_OPTIONS, _TRAINING_OPTIONS, _SUBMODULE_OPTIONS
    names = (action.dest for action in parser._actions)
    return [name for name in names if not any(allowed.fullmatch(name) for allowed in allow_lists)]

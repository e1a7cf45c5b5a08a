"""Imported once by the fork server, so that no command that it forks repeats this work."""

import contextlib
import gc

import fairseq.options
import quick_configs  # noqa: F401
import sacremoses  # noqa: F401
import torch._dynamo  # noqa: F401
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

import fairseq_dynfusion  # noqa: F401

with contextlib.suppress(ImportError):  # the hf extra
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2LMHeadModel  # noqa: F401

# Fills the caches of hydra and quick_configs.
convert_namespace_to_omegaconf(
    fairseq.options.parse_args_and_arch(
        fairseq.options.get_training_parser(),
        ["data", "--arch", "dynamic_fusion_lstm", "--optimizer", "adam"],
    )
)
gc.freeze()  # a collection in a fork would otherwise copy the pages of every imported object

"""Surface forms and text coverage of vocabulary tokens."""

import re

import torch
from fairseq.data import Dictionary
from torch import Tensor

from ...text.tokenization_levels import BPE, SENTENCEPIECE

# Tokens that are in fairseq's dictionaries but never occur in text.
NON_TEXT_TOKEN_PATTERN = re.compile(r"<s>|<pad>|madeupword\d{4}")


def is_text_token(token: str) -> bool:
    return token not in ("</s>", "<unk>") and not NON_TEXT_TOKEN_PATTERN.fullmatch(token)


def get_surface_form(token: str, subword_type: str) -> str:
    """Return the text that ``token`` contributes, with a space at each marked word boundary."""
    if subword_type == SENTENCEPIECE:
        return token.replace("▁", " ")
    return token[:-2] if subword_type == BPE and token.endswith("@@") else token + " "


def compute_token_coverage(target_dict: Dictionary, is_covered: Tensor) -> float:
    """Return the fraction of training tokens whose entry in ``is_covered`` (V,) is True."""
    counts = torch.tensor(target_dict.count).double().clamp(min=1e-3)[target_dict.nspecial :]
    return float(counts[is_covered.cpu()[target_dict.nspecial :]].sum() / counts.sum())

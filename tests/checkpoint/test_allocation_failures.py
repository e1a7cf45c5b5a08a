"""An allocation failure while a model loads is a MemoryError, and does not blame the input."""

from pathlib import Path

import pytest
import tiny_hf
import torch

from fairseq_dynfusion import TextTranslator
from fairseq_dynfusion.lm.hf import model as hf_model
from fairseq_dynfusion.lm.loading import load_lm

STORED_DIRECTORY = Path(__file__).parents[1] / "stored/format-1"


def fail_allocation(*_, **__):
    torch.empty(2**60, dtype=torch.uint8)


def test_building_a_translator(monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", fail_allocation)
    with pytest.raises(MemoryError, match="out of memory while loading .*dynamic.pt"):
        TextTranslator(STORED_DIRECTORY / "dynamic.pt", STORED_DIRECTORY / "data", cpu=True)


@pytest.mark.parametrize("stage", ["model", "tokenizer", "validation"])
def test_loading_a_hugging_face_lm(tmp_path, monkeypatch, stage):
    transformers = pytest.importorskip("transformers")
    source = tiny_hf.save_model(tmp_path)
    if stage == "model":
        monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", fail_allocation)
    elif stage == "tokenizer":

        def fail_import(*_, **__):
            raise ImportError("tokenizers.so: failed to map segment from shared object")

        monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", fail_import)
    else:
        monkeypatch.setattr(hf_model, "_matches_full_forward", fail_allocation)
    with pytest.raises(MemoryError, match="out of memory while loading"):
        load_lm(source)

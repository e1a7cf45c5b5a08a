"""All combinations of LM kind, target vocabulary and fusion method, and which are supported."""

import functools

import pytest
import tiny_arpa
import tiny_hf
import toy

from fairseq_dynfusion.fusion import FUSIONS

SYLLABLES = ["ka", "ki", "ku", "sa", "ra"]
TARGET_VOCABULARIES = {
    "words": toy.WORDS[::-1],
    "more-words": ["sara", *toy.WORDS],
    "bpe": [*SYLLABLES, *(f"{subword}@@" for subword in SYLLABLES)],
    "sentencepiece": [*SYLLABLES, *(f"▁{subword}" for subword in SYLLABLES)],
}
TRANSFORMER_FLAGS = "--decoder-embed-dim 8 --decoder-ffn-embed-dim 12 --decoder-attention-heads 2"
FAIRSEQ_LM_FLAGS = {
    "lstm": "--arch fusion_lstm_lm --decoder-embed-dim 12",
    "window": "--arch window_lm --decoder-embed-dim 8",
    "log-linear": "--arch window_lm --log-linear",
    "transformer": f"--arch transformer_lm {TRANSFORMER_FLAGS} --decoder-layers 1",
    "fconv": "--arch fconv_lm --decoder-embed-dim 8 --decoder-layers [(8,3)]",
}
PAIRS = [(lm, target) for lm in [*FAIRSEQ_LM_FLAGS, "arpa", "hf"] for target in TARGET_VOCABULARIES]
PAIRS.append(("hf", "adopted"))


def is_supported(fusion, lm, target):
    """Return whether the compatibility table in docs/methods.md allows the combination."""
    if fusion == "deep":
        return lm not in ("arpa", "log-linear")
    return fusion in ("dynamic", "cold") or lm != "hf" or target == "adopted"


ALL_COMBINATIONS = [(fusion, *pair) for pair in PAIRS for fusion in FUSIONS]
VALID_COMBINATIONS = [case for case in ALL_COMBINATIONS if is_supported(*case)]


class ModelBuilder:
    """Builds untrained models. The path to a model's LM is deleted before the model is returned."""

    def __init__(self, directory):
        self.directory = directory
        self.get_lm_path, self.get_baseline = (
            functools.cache(self._save_lm),
            functools.cache(self._save_baseline),
        )

    def __call__(self, fusion, lm, target):
        lm_path = self.get_lm_path(lm)
        cfg, baseline = self.get_baseline(target)
        link_path = self.directory / "lm-link"
        link_path.symlink_to(lm_path)
        try:
            name = f"hf:{link_path}" if lm == "hf" else str(link_path)
            return toy.build_model_from_config(
                cfg, fusion=fusion, fusion_lm=name, init_from=str(baseline)
            )
        finally:
            link_path.unlink()

    def _save_lm(self, name):
        if name == "arpa":
            return tiny_arpa.write_arpa(self.directory / "lm.arpa", toy.WORDS)
        if name == "hf":
            pytest.importorskip("transformers", reason="the hf extra is not installed")
            tiny_hf.save_model(self.directory / name)
            return self.directory / name
        return toy.save_lm(self.directory / name, flags=FAIRSEQ_LM_FLAGS[name])

    def _save_baseline(self, target):
        vocabulary = TARGET_VOCABULARIES.get(target) or tiny_hf.read_vocabulary(
            self.get_lm_path("hf")
        )
        data = toy.write_dictionaries(self.directory / target, vocabulary)
        flags = f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} --dropout 0 --fusion none"
        model, _, cfg = toy.build_model(data, flags)
        return cfg, toy.save_checkpoint(model, cfg, data / "baseline.pt")

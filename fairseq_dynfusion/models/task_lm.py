"""Loads an LM for a translation task, and validates it for a fusion method."""

from typing import Any

from ..errors import InputError
from ..fusion import FUSIONS
from ..lm.vocabulary_adapters.base import VocabularyAdapter
from ..lm.vocabulary_adapters.factory import build_vocabulary_adapter
from .validation_sample import ValidationSample


def load_task_lm(task: Any, source: str, dictionary: str | None = None) -> VocabularyAdapter:
    """Load ``source`` for the target dictionary of ``task``, and validate it on the target text."""
    sentences = ValidationSample.from_task(task).targets
    return build_vocabulary_adapter(source, dictionary, task.target_dictionary, sentences)


def validate_fusion_method(method: str, lm: VocabularyAdapter, source: str) -> None:
    """Reject ``lm`` if it lacks what the fusion ``method`` reads, and name the other methods."""
    available = {"logits"}
    if lm.network.hidden_size is not None:
        available.add("hidden")
    if lm.predicts_target:
        available.add("log_probs")
    reads = FUSIONS[method].reads
    if reads in available:
        return
    alternatives = ", ".join(name for name, fusion in FUSIONS.items() if fusion.reads in available)
    if reads == "hidden":
        raise InputError(
            f"{method} fusion reads an LM's hidden state, and {source} has none. Use a neural "
            f"language model, or one of these methods: {alternatives}."
        )
    raise InputError(
        f"{method} fusion needs the probabilities of the translator's tokens, and {source} "
        f"has another tokenizer. Train with one of these methods: {alternatives}; or give the "
        "translator that tokenizer (dynfusion prepare --subword hf:NAME)."
    )

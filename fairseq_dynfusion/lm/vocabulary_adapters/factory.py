"""The registry of vocabulary adapters, and the selection of one for an LM."""

import logging
from collections.abc import Sequence

from fairseq.data import Dictionary

from ...text.tokenization_levels import BPE, SENTENCEPIECE, WORDS, detect_subword_type
from ..base import LanguageModel, TextOnlyLMError
from ..hf.model import HuggingFaceLanguageModel
from ..loading import load_lm
from .base import VocabularyAdapter
from .detokenized_text import DetokenizedTextAdapter
from .surface_forms import is_text_token
from .token_matching import TokenMatchingAdapter
from .validation import EncodedSentences, validate_lm
from .word_level import BpeWordLevelAdapter, SentencePieceWordLevelAdapter

logger = logging.getLogger(__name__)

VOCABULARY_ADAPTERS: dict[str, type[VocabularyAdapter]] = {
    "symbols": TokenMatchingAdapter,
    "words-bpe": BpeWordLevelAdapter,
    "words-sentencepiece": SentencePieceWordLevelAdapter,
    "text": DetokenizedTextAdapter,
}
WORD_LEVEL_ADAPTER_NAMES = {BPE: "words-bpe", SENTENCEPIECE: "words-sentencepiece"}


def get_adapter_name(adapter: VocabularyAdapter) -> str:
    """Return the key of ``VOCABULARY_ADAPTERS`` under which a checkpoint stores ``adapter``."""
    return next(name for name, kind in VOCABULARY_ADAPTERS.items() if type(adapter) is kind)


def build_vocabulary_adapter(
    lm_path: str,
    lm_dictionary_path: str | None,
    target_dict: Dictionary,
    sentences: EncodedSentences = (),
) -> VocabularyAdapter:
    """Load the LM at ``lm_path`` and wrap it in the adapter for ``target_dict``.

    The LM is validated on ``sentences``, a sample of the target text.
    """
    network = load_lm(lm_path, lm_dictionary_path)
    name = _select_adapter_name(network, target_dict, lm_path)
    adapter = VOCABULARY_ADAPTERS[name](network, target_dict)
    coverage = validate_lm(adapter, target_dict, sentences, lm_path)
    logger.info(
        "language model %s: %s, %d tokens, adapter %s, covers %.1f%% of the target text",
        *(lm_path, network.spec["kind"], len(network.symbols), name, 100 * coverage),
    )
    return adapter


def has_target_tokens(lm_vocabulary: Sequence[str], target_dict: Dictionary) -> bool:
    """Return whether ``target_dict`` comes from the tokenizer that has ``lm_vocabulary``."""
    target_type, lm_type = map(detect_subword_type, (target_dict.symbols, lm_vocabulary))
    target_tokens = set(filter(is_text_token, target_dict.symbols))
    return target_type == lm_type and target_tokens.issubset(lm_vocabulary)


def _select_adapter_name(network: LanguageModel, target_dict: Dictionary, lm_path: str) -> str:
    target_type, lm_type = map(detect_subword_type, (target_dict.symbols, network.symbols))
    if isinstance(network, HuggingFaceLanguageModel):
        if has_target_tokens(network.symbols, target_dict):
            return "symbols"
        if target_type == WORDS or target_type in WORD_LEVEL_ADAPTER_NAMES:
            return "text"
        raise TextOnlyLMError(
            f"The target vocabulary has {target_type} from a different tokenizer than that of "
            f"{lm_path}. Prepare the data with --subword {lm_path}. For dynamic, deep and cold "
            "fusion, which pass whole words to the LM, bpe, sentencepiece or none also works."
        )
    if target_type == lm_type:
        return "symbols"
    if lm_type == WORDS and target_type in WORD_LEVEL_ADAPTER_NAMES:
        return WORD_LEVEL_ADAPTER_NAMES[target_type]
    alternative = ", or on whole words" if target_type in WORD_LEVEL_ADAPTER_NAMES else ""
    raise TextOnlyLMError(
        f"The vocabulary of the language model {lm_path} has {lm_type}, but the target "
        f"vocabulary has {target_type}. Train the LM on text that is tokenized like the "
        f"target text{alternative}, or add it to a trained model as --shallow-lm."
    )

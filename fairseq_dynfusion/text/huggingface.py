"""Use the tokenizer of a Hugging Face LM as the target vocabulary."""

import logging
from collections.abc import Sequence
from typing import Any

from ..errors import InputError, raise_if_out_of_memory
from .escaping import SPECIAL_TOKENS, UNKNOWN_TOKEN

_MISSING_DEPENDENCY_MESSAGE = "hf:NAME requires transformers; pip install 'fairseq-dynfusion[hf]'."


def import_transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise_if_out_of_memory(error, "transformers")
        raise InputError(_MISSING_DEPENDENCY_MESSAGE) from None
    for name in ("httpx", "httpx2"):  # they log each request to the hub
        logging.getLogger(name).setLevel(logging.WARNING)
    return transformers


def load_tokenizer(name: str) -> Any:
    """Load the tokenizer of hub model or local directory ``name``, without running custom code."""
    auto_tokenizer = import_transformers().AutoTokenizer
    try:
        tokenizer = auto_tokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise_if_out_of_memory(error, f"the tokenizer of {name!r}")
        raise InputError(
            f"cannot load the tokenizer of {name!r}; pass a hub model name, or a directory "
            "written by save_pretrained, that requires no custom code. transformers reported: "
            f"{error}"
        ) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise InputError(
            f"the tokenizer of {name!r} cannot be saved as tokenizer.json; choose a model with "
            "a fast tokenizer, or use --subword bpe."
        )
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # the tokenizer files are missing
        raise InputError(f"{name!r} has no tokenizer; save it there too, with save_pretrained.")
    return tokenizer


class HuggingFaceTokenizer:
    """Converts between detokenized text and token strings, without importing torch."""

    def __init__(self, definition: bytes) -> None:
        """``definition`` is the content of a ``tokenizer.json``."""
        try:
            from tokenizers import Tokenizer
        except ImportError:
            raise InputError(_MISSING_DEPENDENCY_MESSAGE) from None
        self._backend = Tokenizer.from_buffer(definition)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True  # a literal <|endoftext|> is text
        added_tokens = self._backend.get_added_tokens_decoder().values()
        self._special_tokens = {*SPECIAL_TOKENS, *(x.content for x in added_tokens if x.special)}

    def get_vocabulary(self) -> list[str]:
        """Return every non-special token that is valid in a fairseq dictionary."""
        return [token for token in self._backend.get_vocab() if self._is_regular_token(token)]

    def encode(self, text: str) -> list[int]:
        """Return the token IDs of ``text``, without added special tokens."""
        return self._backend.encode(text, add_special_tokens=False).ids

    def split(self, text: str) -> list[str]:
        subwords = []
        encoding = self._backend.encode(text, add_special_tokens=False)
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets):
            token = self._backend.id_to_token(token_id) or UNKNOWN_TOKEN
            if self._is_regular_token(token):
                subwords.append(token)
            elif token == text[start:end]:  # unigram models match a literal </s> anyway
                subwords += token
            else:
                subwords.append(UNKNOWN_TOKEN)
        return subwords

    def join(self, subwords: Sequence[str]) -> str:
        decoder = self._backend.decoder
        return decoder.decode(list(subwords)) if decoder else " ".join(subwords)

    def _is_regular_token(self, token: str) -> bool:
        return token not in self._special_tokens and token.split() == [token]

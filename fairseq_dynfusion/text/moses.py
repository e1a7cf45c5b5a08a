"""Moses tokenization, for languages that separate words with spaces."""

import functools
import itertools
import re
import string
from collections.abc import Sequence
from typing import Any

from .moses_detokenizer import detokenize

_INNER_CURLY_APOSTROPHE = re.compile(r"(?<=\w)’(?=\w)")
_LETTERS_TO_X = str.maketrans(dict.fromkeys(string.ascii_letters, "x"))


class MosesTokenizer:
    """Caches the tokens of each space-delimited chunk: Moses has one character of lookahead."""

    def __init__(self, lang: str) -> None:
        self._lang = lang
        self._split_chunk_cached = functools.lru_cache(maxsize=1 << 16)(self._split_chunk)
        self._find_token_ends_cached = functools.lru_cache(maxsize=1 << 14)(self._find_token_ends)

    def split(self, text: str) -> list[str]:
        chunks = text.split()
        words: list[str] = []
        for chunk, next_chunk in zip(chunks, [*chunks[1:], ""]):
            if chunk.isalnum() and chunk.isascii():
                words.append(chunk)
            else:
                words += self._split_chunk_cached(chunk, bool(words), _get_placeholder(next_chunk))
        return words

    def join(self, words: Sequence[str]) -> str:
        return detokenize(words, self._lang)

    @functools.cached_property
    def _moses(self) -> Any:
        return load_moses(self._lang)

    def _split_chunk(self, chunk: str, has_previous: bool, next_chunk: str) -> list[str]:
        cache_key = _INNER_CURLY_APOSTROPHE.sub("'", chunk)
        if "." not in cache_key and "'" not in cache_key:  # the letters do not affect the result
            cache_key = cache_key.translate(_LETTERS_TO_X)
        end_offsets = self._find_token_ends_cached(cache_key, has_previous, next_chunk)
        return [chunk[start:end] for start, end in zip([0, *end_offsets], end_offsets)]

    def _find_token_ends(self, chunk: str, has_previous: bool, next_chunk: str) -> list[int]:
        """Return the token end offsets of ``chunk``, given placeholders for its neighbors."""
        tokens = self._moses.tokenize(f"{'x' * has_previous} {chunk} {next_chunk}", escape=False)
        tokens = tokens[has_previous : -1 if next_chunk else None]
        if "".join(tokens) != chunk:  # Moses rewrites its own placeholders, such as DOTMULTI
            return [len(chunk)]
        return list(itertools.accumulate(map(len, tokens)))


def load_moses(lang: str) -> Any:
    import sacremoses  # slow to import, and unused in detokenization

    moses = sacremoses.MosesTokenizer(lang)
    # sacremoses rebuilds these sets of thousands of characters at every period.
    lowercase_letters, letters = frozenset(moses.IsLower), frozenset(moses.IsAlpha)
    moses.islower = lowercase_letters.issuperset
    moses.isanyalpha = lambda text: not letters.isdisjoint(text)
    return moses


def _get_placeholder(chunk: str) -> str:
    """Reduce ``chunk`` to the class of its first character: lowercase, digit or other."""
    if not chunk:
        return ""
    return "x" if chunk[0].islower() else "0" if chunk[0] in "0123456789" else "X"

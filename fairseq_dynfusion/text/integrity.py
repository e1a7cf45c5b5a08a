"""Checks that a directory's text models are intact and match its dictionaries."""

import re
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from ..io.digest import hash_content
from ..io.lines import read_lines
from .binarized import read_sentences, read_vocabulary
from .escaping import SPECIAL_TOKENS, UNKNOWN_TOKEN
from .manifest import MODELS, Manifest, get_dictionary_path, get_model_path
from .subwords import TRAINABLE_SUBWORD_TYPES, SentencePiece, Subwords
from .tokenization_levels import BPE, SENTENCEPIECE, WORDS, detect_subword_type
from .truecasing import Truecaser, find_first_word

TEXT_TAG = re.compile("[a-z]{3}_[A-Z][a-z]{3}")  # a language tag in the source text: hin_Deva
# Padding, and tags such as __de__, <2de>, [de_DE] and <mask>, which no subword model produces.
_ADDED_TOKEN = re.compile(rf"madeupword\w+|__.+__|<.+>|\[.+\]|>>.+<<|{TEXT_TAG.pattern}")
_REMEDIES = {
    SENTENCEPIECE: "give --bpe sentencepiece --sentencepiece-model FILE",
    BPE: "give --bpe subword_nmt or --bpe fastbpe, with --bpe-codes FILE",
}
MAX_UNPRODUCIBLE = 0.02  # fraction of a dictionary's tokens, such as protected terms
MAX_UNKNOWN = 0.03  # fraction of the training text's tokens, if it had a vocabulary filter


def check_file(directory: Path, manifest: Manifest, path: Path) -> None:
    """Raise ``InputError`` if ``path`` does not match its checksum in ``manifest``."""
    expected = manifest.checksums.get(path.relative_to(directory).as_posix())
    if expected is not None and not (path.is_file() and hash_content(path) == expected):
        raise build_corruption_error(path, "it is missing, truncated or modified")


def check_models(directory: Path, manifest: Manifest, lang: str) -> None:
    """Verify the checksums of the text models and the dictionary of ``lang``."""
    for name in manifest.checksums:
        subdirectory, file, *_ = name.split("/")
        if subdirectory == MODELS and file.endswith(f".{lang}"):
            check_file(directory, manifest, directory / name)
    if (path := get_dictionary_path(directory, lang)).exists():  # text-only commands do not need it
        check_file(directory, manifest, path)


def check_format_1(
    directory: Path, manifest: Manifest, lang: str, subwords: Subwords, truecaser: Truecaser
) -> None:
    """Format 1 has no checksums, so detect corruption by its report, dictionaries and dev set."""
    settings, path = manifest.settings, get_dictionary_path(directory, lang)
    if not path.exists():
        return
    vocabulary, subword_type = read_vocabulary(path), settings.get_subword_type(lang)
    side = "source" if lang == settings.source_lang else "target"
    size = manifest.report.get("dictionaries", {}).get(side, len(vocabulary))
    if len(vocabulary) != size:
        cause = f"it has {len(vocabulary):,} tokens, and was written with {size:,}"
        raise build_corruption_error(path, cause)
    if subword_type in TRAINABLE_SUBWORD_TYPES and (
        unproducible := _find_unproducible_tokens(vocabulary, subwords)
    ):
        cause = f"it lacks {unproducible[0]!r} of {path.name}"
        raise build_corruption_error(get_model_path(directory, subword_type, lang), cause)
    raw = directory / "raw" / f"valid.{lang}"
    if settings.is_truecased(lang) and not settings.lowercase and raw.is_file():
        prefix = path.with_name(f"valid.{'-'.join(settings.languages)}.{lang}")
        for line, tokens in zip(read_lines(raw), read_sentences(prefix, vocabulary)):
            word = find_first_word(truecaser.undo(subwords.join(tokens)))
            if word[:1].islower() and line.startswith(word.capitalize()):
                truecaser_path = get_model_path(directory, "truecase", lang)
                raise build_corruption_error(truecaser_path, f"it lacks {word!r}")


def check_whole_words(dictionary: Path) -> None:
    """Raise ``InputError`` if ``dictionary`` contains subwords, since no subword model is given."""
    vocabulary = _select_text_tokens(read_vocabulary(dictionary))
    if (subword_type := detect_subword_type(vocabulary)) != WORDS:
        raise InputError(
            f"{dictionary} holds {subword_type}, so raw text must be segmented by their model; "
            f"{_REMEDIES.get(subword_type, 'that kind is not supported')}."
        )
    if len(vocabulary) > 10_000 and all(map(str.isdigit, vocabulary)):
        raise InputError(f"{dictionary} holds the token ids of --bpe gpt2: not supported.")


def check_subword_model(
    model: Path, subwords: Subwords, dictionary: Path, datasets: Sequence[Path]
) -> None:
    """Raise ``InputError`` unless ``model`` reproduces ``dictionary`` and ``datasets``."""
    vocabulary = read_vocabulary(dictionary)
    unproducible, known = _find_unproducible_tokens(vocabulary, subwords), set(vocabulary)
    if isinstance(subwords, SentencePiece):  # a model of another script passes any text through
        frequent = _select_text_tokens(vocabulary)[:100]
        unlisted = [token for token in frequent if not SentencePiece.can_produce(subwords, token)]
        if 2 * len(unlisted) > len(frequent):
            unproducible = sorted({*unproducible, *unlisted})
    if len(unproducible) > MAX_UNPRODUCIBLE * len(vocabulary):
        cause = (
            f"it cannot produce {len(unproducible):,} of its tokens, such as {unproducible[0]!r}"
        )
    else:
        sentences = next(filter(None, (read_sentences(d, vocabulary) for d in datasets)), [])
        sentences = [[token for token in row if not TEXT_TAG.fullmatch(token)] for row in sentences]
        lines = (" ".join(subwords.join(row)) for row in sentences if UNKNOWN_TOKEN not in row)
        tokens = [token for line in lines for token in subwords.split_line(line)]
        unknown = [token for token in tokens if token not in known]
        if len(unknown) <= MAX_UNKNOWN * len(tokens):
            return
        fraction = len(unknown) / len(tokens)
        cause = f"it segments the training text into tokens of which {fraction:.0%} are unknown"
    raise InputError(
        f"{model} does not belong to {dictionary}: {cause}. Give the training text's subword "
        "model; if each language has its own, write {lang} for the language in its path."
    )


def build_corruption_error(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged: {cause}; copy or prepare the whole directory again.")


def _select_text_tokens(vocabulary: Sequence[str]) -> list[str]:
    return [s for s in vocabulary[len(SPECIAL_TOKENS) :] if not _ADDED_TOKEN.fullmatch(s)]


def _find_unproducible_tokens(vocabulary: Sequence[str], subwords: Subwords) -> list[str]:
    return [token for token in _select_text_tokens(vocabulary) if not subwords.can_produce(token)]

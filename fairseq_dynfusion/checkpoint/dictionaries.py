"""Reads ``dict.txt`` files, and verifies the dictionary of a stock checkpoint."""

from collections.abc import Sequence
from os.path import getmtime
from pathlib import Path

from fairseq.data import Dictionary

from ..errors import InputError
from ..io.dictionaries import read_entries
from ..io.lines import PathLike


def read_dictionary(path: PathLike) -> Dictionary:
    dictionary = Dictionary()
    for token, frequency, overwrite in read_entries(path):
        if token in dictionary and not overwrite:
            raise InputError(
                f"cannot read the dictionary {path}: it has {token!r} twice; use the file that "
                "fairseq-preprocess wrote for the model."
            )
        dictionary.add_symbol(token, frequency, overwrite=overwrite)
    return dictionary


def verify_training_dictionary(
    checkpoint: PathLike, dictionary_path: Path, vocabulary: Sequence[str]
) -> bool:
    """Return whether ``dictionary_path`` confirms ``vocabulary`` as that of ``checkpoint``.

    A stock checkpoint stores only the path, so the file counts only if it is older than the
    checkpoint. A mismatch raises ``InputError`` only if the path is absolute, since a relative
    path may resolve to another run's file.
    """
    if not dictionary_path.is_file() or getmtime(dictionary_path) > getmtime(checkpoint):
        return False
    if read_dictionary(dictionary_path).symbols == list(vocabulary):
        return True
    if dictionary_path.is_absolute():
        raise InputError(
            f"{checkpoint} was trained with {dictionary_path}, which differs from the current "
            "dictionary; use the data directory that it was trained on, or binarize again with "
            "its dictionaries (fairseq-preprocess --srcdict, --tgtdict)."
        )
    return False

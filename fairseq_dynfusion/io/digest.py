"""Content digests of files and directories, used as cache keys for resumable work."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from .lines import PathLike

DIGEST_LENGTH = 10  # hexadecimal digits
# fairseq-train writes to these paths, so their content is not an input.
_OUTPUT_FLAGS = "--save-dir", "--log-file", "--tensorboard-logdir", "--aim-repo"


def compute_digest(*values: object, paths: Iterable[PathLike | None] = ()) -> str:
    """Return a short digest of the ``repr`` of ``values`` and the content of ``paths``.

    Each path is a file or a directory, optionally prefixed with ``hf:``. Its location does not
    affect the digest. None, and a name that is not on disk (a hub model), are hashed as values.
    """
    contents = []
    for path in paths:
        local_path = os.path.expanduser(os.fspath(path or "").removeprefix("hf:"))
        contents.append(hash_content(local_path) if os.path.exists(local_path) else local_path)
    return hashlib.sha256(repr((values, contents)).encode()).hexdigest()[:DIGEST_LENGTH]


def hash_content(path: PathLike) -> str:
    """Return the SHA-256 of a file, or of the relative names and contents of a directory's files.

    A pipe or device is not read, since that would consume it; it gets a unique value instead.
    """
    if os.path.isdir(path):
        entries = [(str(f.relative_to(path)), hash_content(f)) for f in _walk_files(Path(path))]
        return hashlib.sha256(repr(entries).encode()).hexdigest()
    if not os.path.isfile(path):
        return os.urandom(32).hex()
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def find_input_paths(arguments: Iterable[str], base_directory: PathLike = "") -> list[str]:
    """Return the existing files and directories that command-line ``arguments`` name as inputs.

    Recognizes ``--flag PATH``, ``--flag=PATH``, ``hf:PATH``, and lists joined by ``:`` or ``,``.
    Relative paths are joined to ``base_directory``, which need not exist.
    """

    def locate(name: str) -> str:
        return name and os.path.normpath(os.path.join(base_directory, name))

    paths: list[str] = []
    flag = ""
    for value in arguments:
        if value.startswith("--"):
            flag, _, value = value.partition("=")
        if flag not in _OUTPUT_FLAGS:
            value = os.path.expanduser(value.removeprefix("hf:"))
            candidates = [value] if os.path.exists(locate(value)) else re.split("[:,]", value)
            paths += filter(os.path.exists, map(locate, candidates))
    return paths


def _walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield files in sorted order, following symlinks and skipping hidden entries and bytecode."""
    if (resolved := directory.resolve()) in ancestors:
        return
    for path in sorted(directory.iterdir()):
        if path.name.startswith(".") or path.name == "__pycache__":
            continue
        if path.is_dir():
            yield from _walk_files(path, (*ancestors, resolved))
        elif path.is_file():
            yield path

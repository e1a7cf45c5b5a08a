"""Atomic file output, validation of output paths, and locking of output directories."""

import contextlib
import errno
import fcntl
import io
import itertools
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from ..errors import InputError
from .lines import COMPRESSION_SUFFIXES, PathLike, open_bytes

logger = logging.getLogger(__name__)

# A lock on the directory itself would need no file, but NFS does not share it between hosts.
LOCK_FILE = "dynfusion.lock"
MAX_JSON_DEPTH = 50
MAX_JSON_BYTES = 256 * 2**20  # after decompression


@contextlib.contextmanager
def atomic_write(
    path: PathLike, mode: str = "w", overwrite: bool = True, *, keep_partial: bool = False
) -> Iterator[IO[Any]]:
    """Open the temporary file ``PATH.PID.partial``, and rename it to ``path`` on success.

    Text is UTF-8 with LF line endings, compressed as the suffix of ``path`` indicates.
    If ``overwrite`` is false and ``path`` exists by then, the output gets a numbered name, which
    an ``InputError`` reports. With ``keep_partial``, the temporary file is ``PATH.partial`` and is
    kept after an exception. It is never hidden, because SIGKILL can leave it behind.
    """
    text_options: dict[str, Any] = {} if "b" in mode else {"encoding": "utf-8", "newline": "\n"}
    if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe
        with open(path, mode, **text_options) as file:
            yield file
        return
    if text_options and Path(path).suffix in COMPRESSION_SUFFIXES:
        text_options["format"] = Path(path).suffix[1:]
    final_path = Path(path).resolve()
    final_path.parent.mkdir(parents=True, exist_ok=True)
    suffix = ".partial" if keep_partial else f".{os.getpid()}.partial"
    partial_path = _create_unique_file(final_path.with_name(final_path.name.lstrip(".") + suffix))
    try:
        with xopen(partial_path, mode, threads=0, **text_options) as file:  # type: ignore[call-overload]
            yield file
        sync_file(partial_path)
        if overwrite:
            os.replace(partial_path, final_path)
            return
    except BaseException:
        if keep_partial and partial_path.is_file() and partial_path.stat().st_size:
            logger.warning("the lines written so far are in %s", partial_path)
        else:
            partial_path.unlink(missing_ok=True)
        raise
    _rename_without_replacing(partial_path, final_path)


@contextlib.contextmanager
def open_output(path: PathLike | None, overwrite: bool = False) -> Iterator[IO[str]]:
    """Open ``path``, named ``PATH.partial`` until complete; None or ``-`` is standard output."""
    if path is None or os.fspath(path) == "-":
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        yield sys.stdout
    else:
        with atomic_write(path, "w", overwrite, keep_partial=True) as file:
            yield file


def check_output(path: PathLike | None, overwrite: bool, inputs: Iterable[PathLike] = ()) -> None:
    """Raise ``InputError`` if ``path`` is one of ``inputs``, or may not or cannot be written."""
    if path is None or os.fspath(path) == "-":
        return
    if os.path.isdir(path):
        raise InputError(f"{path} is a directory; give the name of an output file.")
    check_not_input(path, inputs)
    if os.path.isfile(path) and not overwrite:
        raise InputError(f"{path} exists; choose another name, or pass --overwrite.")
    if os.path.isfile(path) or not os.path.exists(path):
        directory = next(parent for parent in Path(path).resolve().parents if parent.exists())
        if not directory.is_dir() or not os.access(directory, os.W_OK):
            raise InputError(
                f"cannot write {path}: {directory} is not a writable directory; choose another."
            )


def check_not_input(output_path: PathLike, inputs: Iterable[PathLike]) -> None:
    """Raise ``InputError`` if ``output_path`` is the same regular file as one of ``inputs``."""
    for input_path in inputs if os.path.isfile(output_path) else ():
        if os.path.isfile(input_path) and os.path.samefile(input_path, output_path):
            raise InputError(
                f"writing {output_path} would replace the input {input_path}; choose another "
                "output path."
            )


@contextlib.contextmanager
def lock_directory(directory: PathLike) -> Iterator[Path]:
    """Create and lock ``directory``. Raise ``InputError`` if another run holds the lock.

    The kernel releases the lock when the process exits. A new directory that stays empty is
    removed.
    """
    directory = Path(directory)
    if directory.is_file():
        raise InputError(f"{directory} is a file; give a directory.")
    is_new, lock_path = not directory.exists(), directory / LOCK_FILE
    directory.mkdir(parents=True, exist_ok=True)
    with open(lock_path, "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The previous holder may have unlinked the file between open() and flock().
            is_contended = not os.path.samestat(os.fstat(file.fileno()), lock_path.stat())
        except OSError as error:  # any other errno: the file system does not support locks
            is_contended = error.errno in (errno.EACCES, errno.EAGAIN, errno.ENOENT)
        if is_contended:
            raise InputError(
                f"another run is working in {directory}; wait for it, or choose another directory."
            )
        try:
            yield directory
        finally:
            lock_path.unlink(missing_ok=True)
            if is_new:
                with contextlib.suppress(OSError):
                    directory.rmdir()


def sync_file(path: Path) -> None:
    """Flush the content of ``path`` to disk."""
    with open(path, "ab") as file:
        os.fsync(file.fileno())


def write_text(path: PathLike, text: str, overwrite: bool = True) -> None:
    with atomic_write(path, "w", overwrite) as file:
        file.write(text)


def write_json(path: PathLike, document: Any, overwrite: bool = True) -> None:
    write_text(path, json.dumps(document, indent=2) + "\n", overwrite)


def parse_json(content: str | bytes, **options: Any) -> Any:
    """``json.loads`` that also raises ``ValueError`` for nesting beyond ``MAX_JSON_DEPTH``."""
    with contextlib.suppress(RecursionError):
        values = [document := json.loads(content, **options)]
        for _ in range(MAX_JSON_DEPTH + 1):
            containers = [value for value in values if isinstance(value, dict | list)]
            if not containers:
                return document
            values = [x for c in containers for x in (c.values() if isinstance(c, dict) else c)]
    raise ValueError(f"nested more than {MAX_JSON_DEPTH} levels deep")


def read_json(path: PathLike, key: str, command: str) -> dict[str, Any]:
    """Return the object under ``key`` in the JSON file ``path``, which ``command`` wrote."""
    with open_bytes(path) as file:
        content = file.read(MAX_JSON_BYTES + 1)
    if len(content) > MAX_JSON_BYTES:
        raise InputError(f"{path} exceeds {MAX_JSON_BYTES:,} bytes; give a file of `{command}`.")
    try:
        document = parse_json(content)
    except ValueError as error:
        raise InputError(f"{path} is not JSON ({error}); give a file of `{command}`.") from None
    if not isinstance(document, dict) or not isinstance(document.get(key), dict):
        raise InputError(f'{path} has no "{key}" object; give a file of `{command}`.')
    return document[key]


def _create_unique_file(path: Path) -> Path:
    """Create ``a.txt`` or, if it exists, the first unused name from ``a.2.txt`` on."""
    stem, suffix = path.stem, path.suffix
    alternatives = map(path.with_name, (f"{stem}.{n}{suffix}" for n in itertools.count(2)))
    while True:
        try:
            path.touch(exist_ok=False)
            return path
        except FileExistsError:
            path = next(alternatives)


def _rename_without_replacing(partial_path: Path, final_path: Path) -> None:
    try:
        os.link(partial_path, final_path)  # unlike rename(), it fails if the destination exists
    except OSError:  # also raised on a file system without hard links
        if not final_path.exists():
            partial_path.replace(final_path)
            return
        alternative_path = partial_path.replace(_create_unique_file(final_path))
        raise InputError(
            f"{final_path} appeared during this run and was not replaced; this run's complete "
            f"output is in {alternative_path}."
        ) from None
    partial_path.unlink()

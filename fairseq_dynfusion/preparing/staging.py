"""Builds a prepared directory in a staging area, and publishes it atomically."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import InputError
from ..io.files import lock_directory
from ..io.transaction import DirectoryTransaction
from ..text.manifest import MANIFEST, PARTS, TRANSLATION, Manifest

_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def stage_prepared_directory(output_directory: Path, overwrite: bool) -> Iterator[Path]:
    """Yield a directory with empty ``PARTS``, whose content then moves to ``output_directory``."""
    try:
        with lock_directory(output_directory):
            if (output_directory / MANIFEST).exists() and not overwrite:
                raise InputError(
                    f"{output_directory} is prepared already; pass --overwrite, or another --out."
                )
            transaction = DirectoryTransaction(output_directory, MANIFEST)
            transaction.recover()
            old_files = _list_prepared_files(output_directory)
            _check_no_other_files(output_directory, old_files)
            with transaction.stage(old_files) as build_directory:
                for part in PARTS:
                    (build_directory / part).mkdir()
                yield build_directory
                _check_no_other_files(output_directory, old_files)  # created during the run
    except OSError as error:
        if error.errno not in _NO_SPACE_ERRNOS:
            raise
        raise InputError(
            f"cannot write to {output_directory}: {error.strerror}; free disk space and run the "
            "same command again."
        ) from None


def list_data_files(directory: Path) -> list[Path]:
    """Return the dictionaries, datasets and text models of a prepared or fairseq data directory."""
    if (directory / TRANSLATION).is_dir():
        return sorted(map(directory.joinpath, _list_prepared_files(directory)))
    patterns = "dict*.txt", "lang*.txt", "train*.*-*.*", "valid*.*-*.*", "test*.*-*.*"
    return sorted(path for pattern in patterns for path in directory.glob(pattern))


def _list_prepared_files(directory: Path) -> set[str]:
    if not (directory / MANIFEST).exists():
        return set()
    manifest = Manifest.read(directory)
    return {MANIFEST, *manifest.files, *manifest.checksums}


def _check_no_other_files(directory: Path, prepared_files: set[str]) -> None:
    """Reject other files in ``PARTS``: fairseq could read them with the wrong dictionaries."""
    for part in filter(os.path.lexists, map(directory.joinpath, PARTS)):
        for path in sorted(part.iterdir()) if prepared_files and not part.is_symlink() else [part]:
            if path.relative_to(directory).as_posix() not in prepared_files:
                raise InputError(
                    f"{path} was not written by `dynfusion prepare`; move it, or choose another "
                    "--out."
                )

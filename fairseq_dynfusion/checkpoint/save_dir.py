"""Manages the checkpoints of one training run in its ``--save-dir``."""

import contextlib
import logging
import math
import os
import re
import shutil
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..io.files import atomic_write, lock_directory
from ..io.lines import PathLike
from .files import DamagedCheckpointError, read_checkpoint, save_checkpoint

logger = logging.getLogger(__name__)


class SaveDir:
    """The checkpoints in ``directory`` whose ``--checkpoint-suffix`` is ``suffix``.

    Every file is written atomically, and fairseq writes ``last`` after the others. An interrupted
    run therefore resumes from ``last`` and rewrites any newer file.
    """

    def __init__(self, directory: PathLike, suffix: str = "") -> None:
        self.directory, self.suffix = Path(directory), suffix
        self.best = self.directory / f"checkpoint_best{suffix}.pt"
        self.last = self.directory / f"checkpoint_last{suffix}.pt"
        self._name_pattern = (
            r"checkpoint(?:(?P<epoch>\d+)|_(?P<partial_epoch>\d+)_(?P<updates>\d+)|_best|_last"
            rf"|\.best_\w+_-?[\d.]+){re.escape(suffix)}\.pt"
        )

    @contextlib.contextmanager
    def lock_directory(self) -> Iterator[None]:
        """Lock out other runs, and delete the partial files of an interrupted run."""
        lock_path = self.directory / f"run{self.suffix}.lock" if self.suffix else self.directory
        with lock_directory(lock_path):
            for path in self.directory.iterdir():
                if re.fullmatch(rf"{self._name_pattern}(\.\d+)+\.partial", path.name):
                    path.unlink()
            yield

    def contains_path(self, path: PathLike) -> bool:
        return Path(path).parent.resolve() == self.directory.resolve()

    def list_checkpoints(self) -> list[Path]:
        """Return the checkpoint paths, numbered ones first, by descending epoch and update."""

        def get_sort_key(match: re.Match[str]) -> tuple[int, float]:
            epoch = int(match["epoch"] or match["partial_epoch"] or 0)
            return epoch, float(match["updates"] or math.inf)

        names = sorted(os.listdir(self.directory)) if self.directory.is_dir() else []
        matches = filter(None, (re.fullmatch(self._name_pattern, name) for name in names))
        ordered = sorted(matches, key=get_sort_key, reverse=True)
        return [self.directory / match[0] for match in ordered]

    def find_latest_checkpoint(self) -> Path | None:
        """Return the checkpoint to resume from: ``last``, unless it is missing or truncated."""
        if _is_complete(self.last):
            return self.last
        first = next(filter(_is_complete, self.list_checkpoints()), None)
        if first is None or first == self.best or not _is_complete(self.best):
            return first
        return max(first, self.best, key=lambda path: get_update_count(read_checkpoint(path)))

    def quarantine_checkpoint(self, path: Path, extension: str = ".damaged") -> None:
        if path.exists():
            logger.warning("renaming %s to %s", path, path.with_suffix(extension).name)
            path.rename(path.with_suffix(extension))

    def restore_best(self, newest: Path) -> bool:
        """Replace a missing or damaged ``best`` by a checkpoint with its score; False if none."""
        if _is_complete(self.best):
            return True
        self.quarantine_checkpoint(self.best)
        score = _read_extra_state(newest).get("best")
        if score is None:  # nothing has been validated yet
            return True
        for path in self.list_checkpoints():
            if _read_extra_state(path).get("val_loss") == score:
                logger.warning("restoring %s from %s", self.best, path.name)
                return copy_checkpoint(path, self.best)
        return False


def get_update_count(checkpoint: dict[str, Any]) -> int:
    return (checkpoint.get("optimizer_history") or [{}])[-1].get("num_updates", 0)


def write_checkpoint(state: dict[str, Any], target: PathLike) -> None:
    _write_replacing_symlink(Path(target), lambda path: save_checkpoint(state, path))


def copy_checkpoint(source: PathLike, target: PathLike) -> bool:
    """Copy atomically. With a hard link, a later write to one file would corrupt the other."""

    def write(path: Path) -> None:
        with open(source, "rb") as original, atomic_write(path, "wb") as file:
            shutil.copyfileobj(original, file, 2**20)

    _write_replacing_symlink(Path(target), write)
    return True


def _write_replacing_symlink(target: Path, write: Callable[[Path], None]) -> None:
    """Replace a symbolic link at ``target``: it may point to another run's model."""
    if target.is_symlink():
        write(staged := target.with_name(f"{target.name}.0.partial"))
        os.replace(staged, target)
    else:
        write(target)


def _is_complete(path: Path) -> bool:
    if not path.is_file():
        return False
    try:  # a zip archive ends with its index, so this rarely reads the whole file
        return zipfile.is_zipfile(path) or bool(read_checkpoint(path))
    except DamagedCheckpointError:
        return False


def _read_extra_state(path: Path) -> dict[str, Any]:
    try:
        return read_checkpoint(path).get("extra_state", {})
    except InputError:
        return {}

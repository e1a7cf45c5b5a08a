"""Replaces a set of files in a directory atomically, without modifying any other file in it.

The new files are built in ``STAGING/new``, and writing the journal commits them. Each path then
becomes a symlink through ``STAGING/current``, so that one rename switches all paths from the old
version to the new. Finally the new files replace the symlinks. A process that is killed at any
point leaves one complete version, and ``recover`` removes the staging directory.
"""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from ..errors import InputError
from .files import read_json, sync_file, write_json

STAGING = "dynfusion.partial"


class DirectoryTransaction:
    """The caller must hold the lock on ``directory``.

    ``marker`` names the file whose presence means that the directory is complete.
    """

    def __init__(self, directory: Path, marker: str) -> None:
        self._directory, self._marker = directory.resolve(), marker
        self._staging = self._directory / STAGING
        self._new, self._journal = self._staging / "new", self._staging / "journal.json"

    @contextlib.contextmanager
    def stage(self, old_files: Collection[str]) -> Iterator[Path]:
        """Yield an empty directory, whose content replaces ``old_files`` when the block exits.

        ``old_files`` are relative paths. If one is a directory, files in it may be replaced, but
        are not deleted. Raise ``InputError`` if a new file has the path of any other file.
        """
        self._new.mkdir(parents=True)
        try:
            yield self._new
            new_files = list_files(self._new)
            self._check_conflicts(old_files, new_files)
            for name in new_files:
                sync_file(self._new / name)
            obsolete_files = filter(self._contains_file, {*old_files} - {*new_files})
            files = {"old": sorted(old_files), "obsolete": sorted(obsolete_files)}
            write_json(self._journal, {"files": files})
        finally:
            self.recover()

    def recover(self) -> None:
        """Complete a committed transaction, or discard an uncommitted one."""
        if self._journal.exists():
            files = read_json(self._journal, "files", "dynfusion")
            pending_files = sorted(list_files(self._new), key=lambda name: name == self._marker)
            self._check_conflicts(files["old"], pending_files)
            for path in filter(Path.is_dir, self._new.rglob("*")):
                (self._directory / path.relative_to(self._new)).mkdir(parents=True, exist_ok=True)
            if self._marker in pending_files and (self._directory / self._marker).exists():
                try:
                    self._switch_version([*files["obsolete"], *pending_files])
                except OSError:  # no link support: at least never mark a mixture as complete
                    (self._directory / self._marker).unlink()
            for name in files["obsolete"]:
                self._remove_obsolete(name)
            for name in pending_files:
                os.replace(self._new / name, self._directory / name)
            self._journal.unlink()
        if self._staging.exists():
            shutil.rmtree(self._staging)

    def _contains_file(self, name: str) -> bool:
        """Return false also if ``name`` leaves the directory through ``..`` or a parent symlink."""
        path = self._directory / name
        return path.is_file() and path.parent.resolve().is_relative_to(self._directory)

    def _switch_version(self, names: list[str]) -> None:
        """Redirect ``names`` through one symlink to the old version, then switch it to the new."""
        current = self._staging / "current"
        if current.resolve() == self._new:
            return
        self._replace_with_symlink(current, self._staging / "old")
        for name in names:
            path, backup = self._directory / name, self._staging / "old" / name
            if path.exists() and not backup.exists():
                backup.parent.mkdir(parents=True, exist_ok=True)
                os.link(path.resolve(), backup)
            if path.parent.exists():
                self._replace_with_symlink(path, current / name)
        self._replace_with_symlink(current, self._new)

    def _replace_with_symlink(self, path: Path, target: Path) -> None:
        link = self._staging / "link"
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(target, path.parent))
        os.replace(link, path)

    def _remove_obsolete(self, name: str) -> None:
        (self._directory / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):  # rmdir() fails on a directory that is not empty
            for parent in Path(name).parents[:-1]:
                if not (self._new / parent).exists():
                    (self._directory / parent).rmdir()

    def _check_conflicts(self, old_files: Collection[str], new_files: list[str]) -> None:
        for name in map(Path, new_files):
            path, parents = self._directory / name, name.parents[:-1]
            is_replaceable = any(str(entry) in old_files for entry in (name, *parents))
            is_redirected = path.is_symlink() and STAGING in path.readlink().parts
            parent_paths = map(self._directory.joinpath, parents)
            conflicts = [x for x in parent_paths if x.is_symlink() or x.is_file()]
            if path.is_dir() or (os.path.lexists(path) and not (is_replaceable or is_redirected)):
                conflicts.append(path)
            if conflicts:
                raise InputError(
                    f"{conflicts[0]} was not written by dynfusion and would be replaced; move it, "
                    "or choose another --out."
                )


def list_files(directory: Path) -> list[str]:
    """Return the sorted relative paths of all files below ``directory``."""
    paths = filter(Path.is_file, directory.rglob("*"))
    return sorted(path.relative_to(directory).as_posix() for path in paths)

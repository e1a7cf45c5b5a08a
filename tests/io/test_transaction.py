import contextlib
import itertools
import os

import pytest

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.io.transaction import STAGING, DirectoryTransaction, list_files

OLD = {"marker": "old", "a/shared": "old", "obsolete/file": "old"}
NEW = {"marker": "new", "a/shared": "new", "added/file": "new"}
USER = {"a/notes": "user"}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_files(directory):
    names = (name for name in list_files(directory) if not name.startswith(STAGING))
    return {name: (directory / name).read_text() for name in names}


def publish_files(directory, old_files=OLD):
    with DirectoryTransaction(directory, "marker").stage(old_files) as staging:
        write_files(staging, NEW)


@pytest.mark.parametrize("has_links", [True, False])
def test_interruption_at_any_rename_is_recoverable(has_links, tmp_path, monkeypatch):
    replace, versions = os.replace, [OLD | USER, NEW | USER]

    def reject_link(*_):
        raise PermissionError

    def replace_or_interrupt(*paths):
        if next(countdown) <= 0:
            raise KeyboardInterrupt
        replace(*paths)

    if not has_links:
        monkeypatch.setattr(os, "symlink", reject_link)
    for rename_count in range(14):
        directory, countdown = tmp_path / str(rename_count), itertools.count(rename_count, -1)
        write_files(directory, OLD | USER)
        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(os, "replace", replace_or_interrupt)
            publish_files(directory)
        directory = directory.rename(tmp_path / f"moved{rename_count}")
        assert read_files(directory) in versions or not (
            has_links or (directory / "marker").exists()
        )
        DirectoryTransaction(directory, "marker").recover()
        assert read_files(directory) == versions[rename_count > 0]
        assert not any(path.is_symlink() or path.name == STAGING for path in directory.rglob("*"))
    assert next(countdown) >= 0 and not (directory / "obsolete").exists()


@pytest.mark.parametrize("name", ["added/file", "added"])
def test_conflicting_user_file_aborts_the_transaction(name, tmp_path):
    write_files(tmp_path, OLD | {name: "user"})
    with pytest.raises(InputError, match="was not written by dynfusion"):
        publish_files(tmp_path)
    assert read_files(tmp_path) == OLD | {name: "user"} and not (tmp_path / STAGING).exists()


def test_listed_paths_outside_the_directory_are_not_deleted(tmp_path):
    write_files(tmp_path, {"outside": "user"})
    publish_files(tmp_path / "out", ["../outside", str(tmp_path / "outside")])
    assert (tmp_path / "outside").read_text() == "user"

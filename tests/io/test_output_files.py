import gzip
import json
import os
import shutil
from pathlib import Path

import pytest

from fairseq_dynfusion.cli import main
from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.io.files import (
    atomic_write,
    check_output,
    lock_directory,
    open_output,
    write_json,
)


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir()}


def write_and_interrupt(writer, text):
    with pytest.raises(KeyboardInterrupt), writer as file:
        file.write(text)
        raise KeyboardInterrupt


def test_interrupted_write_preserves_the_old_file(tmp_path):
    write_json(tmp_path / "a", {"b": 1})
    write_and_interrupt(atomic_write(tmp_path / "a"), "new")
    assert os.listdir(tmp_path) == ["a"]
    assert json.loads((tmp_path / "a").read_text()) == {"b": 1}


def test_temporary_files_are_never_hidden(tmp_path):
    with lock_directory(tmp_path), atomic_write(tmp_path / ".lm.arpa.cache"):
        assert set(os.listdir(tmp_path)) == {
            "dynfusion.lock",
            f"lm.arpa.cache.{os.getpid()}.partial",
        }


@pytest.mark.parametrize("overwrite", [False, True])
def test_later_runs_preserve_partial_output(overwrite, tmp_path):
    for text in ("first", "", "second"):
        write_and_interrupt(open_output(tmp_path / "out.ja", overwrite), text)
    with open_output(tmp_path / "out.ja", overwrite) as file:
        file.write("complete")
    expected = {"out.ja.partial": "first", "out.ja.2.partial": "second", "out.ja": "complete"}
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("has_links", [True, False])
@pytest.mark.parametrize("writer", [open_output, atomic_write])
def test_concurrent_writers_both_keep_their_output(writer, has_links, tmp_path, monkeypatch):
    def reject_link(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(os, "link", reject_link)
    expected_error = pytest.raises(InputError, match=r"complete output is in .*out\.2\.ja")
    with expected_error, writer(tmp_path / "out.ja", overwrite=False) as outer_file:
        print("outer", file=outer_file, flush=True)
        with writer(tmp_path / "out.ja", overwrite=False) as inner_file:
            print("inner", file=inner_file)
        print("outer", file=outer_file)
    assert read_files(tmp_path) == {"out.ja": "inner\n", "out.2.ja": "outer\nouter\n"}


def test_file_suffix_selects_the_compression(tmp_path):
    with open_output(tmp_path / "out.gz") as file:
        file.write("猫\n")
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()).decode() == "猫\n"


def test_unwritable_output_path_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    check_output(tmp_path / "new/directory/out", overwrite=False)
    with pytest.raises(InputError, match="not a writable directory"):
        check_output(tmp_path / "file/out", overwrite=True)


@pytest.mark.parametrize(
    "command",
    [
        "translate --model model.pt --input file --output link",
        "translate --model adapted-1 --output adapted-1/models/lm1.arpa",
        "tune --model model.pt:file --output file",
        "lm --data data --mono text --exclude file --out ./file",
        "shortlist --data adapted-1/data --out adapted-1/data/translation/dict.ja.txt",
        "average file file --out file",
        "report --page file --save file",
    ],
)
def test_output_flag_cannot_name_an_input(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(Path(__file__).parents[1] / "stored/adapted-1", "adapted-1")
    Path("file").write_text("input")
    Path("link").symlink_to("file")
    assert main([*command.split(), "--overwrite"]) == 1
    assert "would replace the input" in capsys.readouterr().err


def test_report_save_requires_overwrite(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("user")
    assert main(["report", "--save", str(tmp_path / "notes.txt")]) == 1
    assert "--overwrite" in capsys.readouterr().err


def test_directory_lock_excludes_a_second_run_until_released(tmp_path):
    with lock_directory(tmp_path / "work") as directory:
        (directory / "result").write_text("1")
        for _ in range(2):  # a failed attempt does not release the lock
            with pytest.raises(InputError, match="another run"), lock_directory(directory):
                pass
    with lock_directory(directory), lock_directory(tmp_path / "unused"):
        pass
    assert os.listdir(tmp_path) == ["work"] and read_files(directory) == {"result": "1"}

import bz2
import gzip
import io
import lzma
import tarfile
import zipfile

import pytest
from xopen import xopen

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.io.lines import COMPRESSION_SUFFIXES, read_lines

LINES = [f"猫が{n}匹いる。" for n in range(50)]
TEXT = "".join(line + "\n" for line in LINES).encode()


@pytest.mark.parametrize("name", ["a", "a.GZ", "a.txt"])
@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_compression_is_detected_from_content(compress, name, tmp_path):
    (tmp_path / name).write_bytes(compress(TEXT[:42]) + compress(TEXT[42:]))  # joined with cat
    assert list(read_lines(tmp_path / name)) == LINES


def test_compressed_standard_input_is_read(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(TEXT))))
    assert list(read_lines("-")) == LINES


@pytest.mark.parametrize("suffix", COMPRESSION_SUFFIXES)
def test_corrupt_compressed_file_is_rejected(suffix, tmp_path):
    path = tmp_path / f"a{suffix}"
    with xopen(path, "wb", threads=0) as file:
        file.write(TEXT)
    assert list(read_lines(path)) == LINES
    content = path.read_bytes()
    for corrupt_content in (content[:-6], content[: len(content) // 2], TEXT):
        path.write_bytes(corrupt_content)
        with pytest.raises(InputError, match="truncated or not compressed"):
            list(read_lines(path))


def test_archive_is_rejected(tmp_path):
    (tmp_path / "a").write_bytes(TEXT)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(tmp_path / "a", "a")
    with tarfile.open(tmp_path / "a.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "a", "a")
    for name in ("a.zip", "a.tar.gz"):
        with pytest.raises(InputError, match="zip or tar archive"):
            list(read_lines(tmp_path / name))


@pytest.mark.parametrize(
    "text", ["a\rb\r", "a\rb\rc", "a\rb\r\n", "a\rb\rc\n", "a\rb\rc\r\n\n", "a\n" + "b\r" * 200]
)
def test_cr_line_endings_are_rejected(text, tmp_path):
    (tmp_path / "a").write_bytes(text.encode())
    with pytest.raises(InputError, match="CR alone"):
        list(read_lines(tmp_path / "a"))


def test_embedded_cr_does_not_end_a_line(tmp_path):
    (tmp_path / "a").write_bytes(b"a\rb\rc\r\nd\r\n")
    assert list(read_lines(tmp_path / "a")) == ["a b c", "d"]


def test_without_normalization_only_the_line_ending_and_bom_are_removed(tmp_path):
    path = tmp_path / "text"
    path.write_bytes("\ufeffcafe\u0301\u00a0 a\u200bb\t\r\n x\x01\n".encode())
    assert list(read_lines(path, normalize=False)) == ["cafe\u0301\u00a0 a\u200bb\t", " x\x01"]

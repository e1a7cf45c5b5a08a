"""Prepared directories of each format tokenize as recorded, and corruption is detected."""

import shutil
from pathlib import Path

import pytest
from fairseq.data import Dictionary
from fairseq.data.indexed_dataset import MMapIndexedDataset

from fairseq_dynfusion import InputError
from fairseq_dynfusion.text.data_directory import DataDirectory

STORED_DIRECTORY = Path(__file__).parent
PREPARED_DIRECTORIES = ["format-1/data", "format-2/data"]


@pytest.mark.parametrize("name", [*PREPARED_DIRECTORIES, "format-2/like"])
@pytest.mark.parametrize("lang", ["en", "ja"])
def test_raw_text_round_trips_through_stored_token_ids(name, lang):
    directory = DataDirectory(STORED_DIRECTORY / name)
    dictionary, pipeline = (
        Dictionary.load(str(directory.get_dictionary_path(lang))),
        directory.get_pipeline(lang),
    )
    dataset = MMapIndexedDataset(str(directory.binarized / f"valid.en-ja.{lang}"))
    lines = directory.get_raw_path("valid", lang).read_text(encoding="utf-8").splitlines()
    stored = [dictionary.string(dataset[i]).split() for i in range(len(dataset))]
    assert list(map(pipeline.encode, lines)) == stored
    assert list(map(pipeline.decode, stored)) == lines


@pytest.mark.parametrize("name", PREPARED_DIRECTORIES)
@pytest.mark.parametrize(
    "file, end_index",
    [
        ("text/bpe.en", -1),
        ("text/truecase.en", 0),
        ("translation/dict.en.txt", -1),
        ("raw/valid.en", -1),
    ],
)
def test_file_with_missing_lines_is_reported(name, file, end_index, tmp_path):
    path = shutil.copytree(STORED_DIRECTORY / name, tmp_path / "data") / file
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:end_index]))
    directory = DataDirectory(tmp_path / "data")
    with pytest.raises(InputError, match=f"{file} is damaged"):
        directory.get_pipeline("en")
        directory.get_raw_path("valid", "en")

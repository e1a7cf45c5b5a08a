"""Every ``--dataset-impl`` reads back as the text that fairseq binarized."""

import shutil
from argparse import Namespace

import pytest
import toy
from fairseq.data import Dictionary
from fairseq_cli.preprocess import _make_dataset

from fairseq_dynfusion import InputError
from fairseq_dynfusion.decoding.model_loader import load_task
from fairseq_dynfusion.models.validation_sample import ValidationSample
from fairseq_dynfusion.shortlisting import build_shortlist
from fairseq_dynfusion.text.data_directory import DataDirectory

PAIRS = [*toy.generate_pairs(20, seed=0), ("1 99", "ki unlisted")]


def binarize(directory, implementation):
    toy.write_dictionaries(directory)
    args = Namespace(
        dataset_impl=implementation, destdir=str(directory), source_lang="src", target_lang="tgt"
    )
    for lang, lines in zip(("src", "tgt"), zip(*PAIRS)):
        (directory / f"text.{lang}").write_text("\n".join(lines) + "\n")
        dictionary = Dictionary.load(str(directory / f"dict.{lang}.txt"))
        _make_dataset(dictionary, str(directory / "text"), "train", lang, args, 1)
    return directory


@pytest.mark.parametrize("implementation", ["mmap", "lazy", "cached", "raw"])
def test_dataset_matches_its_text(implementation, tmp_path):
    data = DataDirectory(binarize(tmp_path / "data", implementation))
    expected = [target.replace("unlisted", "<unk>").split() for _, target in PAIRS]
    assert data.read_sentences(["train"], "tgt") == expected
    assert data.read_sentences(["train"], "tgt", max_count=3) == expected[:3]
    task = load_task(data)
    targets = ValidationSample.from_task(task).targets
    assert [[task.target_dictionary[i] for i in ids] for ids in targets] == expected
    build_shortlist(data.root, tmp_path / "shortlist.txt", frequent=0, best=1)
    assert "\n5\tsaka" in (tmp_path / "shortlist.txt").read_text()


@pytest.mark.parametrize("implementation", ["mmap", "lazy"])
@pytest.mark.parametrize("suffix", ["bin", "idx"])
def test_truncated_dataset_is_rejected(implementation, suffix, tmp_path):
    path = binarize(tmp_path, implementation) / f"train.src-tgt.tgt.{suffix}"
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(InputError, match="is truncated or corrupt"):
        DataDirectory(tmp_path).read_sentences(["train"], "tgt")


def test_missing_data_directory_is_named(tmp_path):
    with pytest.raises(InputError, match="dtaa does not exist"):
        DataDirectory(tmp_path / "dtaa")
    with pytest.raises(InputError, match="dtaa is not a directory"):
        DataDirectory(shutil.copyfile(__file__, tmp_path / "dtaa"))

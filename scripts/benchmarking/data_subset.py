"""Build a small data directory from batches of the full corpus, so that padding is realistic."""

import shutil

import numpy as np
from fairseq.data import indexed_dataset

from fairseq_dynfusion.text.binarized import read_vocabulary


def load_dataset(prefix):
    return indexed_dataset.make_dataset(str(prefix), "mmap")


def save_subset(dataset, indices, prefix):
    builder = indexed_dataset.make_builder(f"{prefix}.bin", "mmap", vocab_size=2**30)
    for index in indices:
        builder.add_item(dataset[index])
    builder.finalize(f"{prefix}.idx")


def sample_batch_indices(datasets, batch_count, batch_size):
    """Return the indices of `batch_count` batches, evenly spaced in fairseq's length order."""
    order = np.lexsort([dataset.sizes for dataset in reversed(datasets)])
    starts = ((np.arange(batch_count) + 0.5) / batch_count * (len(order) - batch_size)).astype(int)
    return np.concatenate([order[start : start + batch_size] for start in starts])


def read_source_batches(directory, languages, batch_size):
    """Return the source subwords, without ``</s>``, batched as by fairseq-generate."""
    vocabulary = read_vocabulary(directory / f"dict.{languages[0]}.txt")
    sources = load_dataset(directory / f"train.{'-'.join(languages)}.{languages[0]}")
    rows = sorted(
        ([vocabulary[i] for i in token_ids[:-1].tolist()] for token_ids in sources), key=len
    )
    return [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]


def write_subset(data_directory, directory, languages, batch_count, batch_size):
    """Write the dictionaries and a subset of each training set to `directory`."""
    pair_names = [f"train.{'-'.join(languages)}.{lang}" for lang in languages]
    for subdirectory, names in (("translation", pair_names), ("lm", ["train"])):
        (directory / subdirectory).mkdir()
        for dictionary in (data_directory / subdirectory).glob("dict*.txt"):
            shutil.copy(dictionary, directory / subdirectory)
        datasets = [load_dataset(data_directory / subdirectory / name) for name in names]
        indices = sample_batch_indices(datasets, batch_count, batch_size)
        for name, dataset in zip(names, datasets):
            save_subset(dataset, indices, directory / subdirectory / name)

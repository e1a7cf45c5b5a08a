"""Parsing of ARPA files with varied formatting, truncation and corruption."""

import bz2
import gzip
import lzma
import os
import random

import pytest
import torch
from tiny_arpa import write_arpa

from fairseq_dynfusion.errors import InputError
from fairseq_dynfusion.lm.arpa import cache
from fairseq_dynfusion.lm.loading import load_lm

WORDS = ["a", "猫", "\u3000", "1.5", "\\end\\", "x\u2028y"]
COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".xz": lzma.compress, ".bz2": bz2.compress}


@pytest.fixture
def clean_content(tmp_path):
    return write_arpa(tmp_path / "clean.arpa", WORDS).read_bytes()


@pytest.fixture
def load_content(tmp_path):
    def load_bytes(content, name="lm.arpa"):
        (tmp_path / name).write_bytes(content)
        return load_lm(str(tmp_path / name))

    return load_bytes


def compute_scores(lm):
    """Return the scores after every word pair, independent of the file's vocabulary order."""
    ids = torch.tensor([lm.index[word] for word in ["</s>", "<unk>", *WORDS]])
    tokens = torch.cartesian_prod(ids[:1], ids[1:], ids[1:])
    return lm.logits(lm(tokens).flatten(0, 1))[:, ids]


@pytest.mark.parametrize("seed", range(15))
def test_file_formatting_does_not_change_scores(clean_content, load_content, seed, any_block_size):
    rng = random.Random(seed)
    lines = [rng.choice([b"", b"made by a toolkit"])]
    for section in clean_content.split(b"\n\n"):
        header, *rows = section.splitlines()
        if header != b"\\data\\":
            rng.shuffle(rows)
        for line in (header, *rows):
            separator, margin = rng.choice([b" ", b"\t", b" \t "]), rng.choice([b"", b" "])
            lines += [margin + separator.join(line.split()) + margin, *[b""] * (rng.random() < 0.1)]
    end = rng.choice([b"\n", b"\r\n"])
    content = rng.choice([b"", b"\xef\xbb\xbf"]) + end.join(lines).strip() + rng.choice([b"", end])
    suffix = rng.choice(list(COMPRESSORS))
    lm = load_content(COMPRESSORS[suffix](content), rng.choice(["lm.arpa", "lm"]) + suffix)
    assert torch.equal(compute_scores(lm), compute_scores(load_content(clean_content)))


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_truncation_at_any_offset_is_reported(clean_content, load_content, suffix):
    content = COMPRESSORS[suffix](clean_content.rstrip())
    ends = [*range(60), *random.Random(0).sample(range(len(content)), 50), *range(-12, 0)]
    for end in ends:
        with pytest.raises(InputError, match=rf"lm\.arpa{suffix} is truncated"):
            load_content(content[:end], "lm.arpa" + suffix)


def test_random_corruption_gives_finite_scores_or_input_error(clean_content, load_content):
    rng, rejected_count = random.Random(0), 0
    fragments = [b"", b" ", b"\n", b"\\", b"\xff", b"\0", b"nan ", b"e99", b"-inf ", b"9", b"<s>"]
    for _ in range(300):
        offset = rng.randrange(len(clean_content))
        try:
            lm = load_content(
                clean_content[:offset]
                + rng.choice(fragments)
                + clean_content[offset + rng.choice([0, 1, 9]) :]
            )
        except InputError as error:
            assert "lm.arpa" in str(error)
            rejected_count += 1
        else:
            tokens = torch.cartesian_prod(*[torch.arange(len(lm.symbols))] * 2)
            assert lm.logits(lm(tokens)[:, 1]).isfinite().all()
    assert 150 < rejected_count < 300


@pytest.mark.parametrize(
    "line, message",
    [
        (b"-1,5\ta a", r"line 18: expected a log-probability, 2 word"),
        (b"nan\ta a", r"line 18: expected a log-probability"),
        (b"7.5\ta a", r"line 18: expected a log-probability"),
        (b"-1\ta", r"line 18: expected a log-probability"),
        (b"-1\ta a a a", r"line 18: expected a log-probability"),
        (b"-1\ta dog", r"line 18: 'dog' is not among the 1-grams"),
        (b"", r"declares \d+ 2-grams but lists \d+"),
        (None, r"lists the n-gram '<s> .+' twice"),
    ],
)
def test_invalid_line_is_reported(clean_content, load_content, line, message, any_block_size):
    lines = clean_content.split(b"\n")
    assert lines[16] == b"\\2-grams:"
    lines[17] = lines[18] if line is None else line
    with pytest.raises(InputError, match=message):
        load_content(b"\n".join(lines))


@pytest.mark.parametrize(
    "transform, name, message",
    [
        (lambda text: text + text, "lm.arpa", "a second model"),
        (lambda text: text.replace(b"<s>", b"BOS"), "lm.arpa", "has no <s>"),
        (lambda text: text.replace("猫".encode(), "猫".encode("cp932")), "lm", "not UTF-8"),
        (lambda text: text.decode().encode("utf-16"), "lm.arpa", "as UTF-8 text"),
        (lambda text: text, "lm.arpa.gz", "not compressed as its name says"),
        (lambda text: b"iARPA\n" + text, "lm.ilm", "compile-lm --text=yes"),
        (lambda text: b"mmap lm format version 5\n\0\0", "lm.bin", "KenLM binary"),
    ],
)
def test_unsupported_format_is_identified(clean_content, load_content, transform, name, message):
    with pytest.raises(InputError, match=message):
        load_content(transform(clean_content), name)


@pytest.fixture
def parsed_paths(monkeypatch):
    """Enable caching for every model size, and return the list of parsed paths."""
    paths, original_read = [], cache.read_arpa
    monkeypatch.setattr(cache, "MIN_NGRAMS", 0)
    monkeypatch.setattr(cache, "read_arpa", lambda path: paths.append(path) or original_read(path))
    return paths


def test_large_file_is_parsed_once_until_content_changes(
    clean_content, load_content, parsed_paths, tmp_path, any_block_size
):
    expected = compute_scores(load_content(clean_content))
    assert (
        torch.equal(compute_scores(load_content(clean_content)), expected)
        and len(parsed_paths) == 1
    )
    path = tmp_path / "lm.arpa"
    before = path.stat()
    path.write_bytes(
        clean_content.replace(b"\n-0.", b"\n-3.")
    )  # same size; the mtime is restored below
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not torch.equal(compute_scores(load_lm(str(path))), expected) and len(parsed_paths) == 2


def test_truncated_or_unwritable_cache_is_ignored(
    clean_content, load_content, parsed_paths, tmp_path
):
    expected, path = compute_scores(load_content(clean_content)), tmp_path / ".lm.arpa.cache"
    complete_cache = path.read_bytes()
    for end in (0, 20, len(complete_cache) // 2, -1):
        path.write_bytes(complete_cache[:end])
        assert (
            torch.equal(compute_scores(load_content(clean_content)), expected)
            and path.read_bytes() == complete_cache
        )
    path.unlink()
    path.mkdir()
    assert torch.equal(compute_scores(load_content(clean_content)), expected)

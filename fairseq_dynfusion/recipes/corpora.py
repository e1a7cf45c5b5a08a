"""Convert a corpus from its distributed layout to {train,dev,test,mono}.LANG files."""

import contextlib
import fcntl
import hashlib
import itertools
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ..errors import InputError
from ..io.files import atomic_write
from ..io.lines import COMPRESSION_SUFFIXES, read_lines
from ..preparing.corpus import read_records
from .arguments import RecipeFlagParser, hash_arguments

ASPEC_PAIRS = 1_000_000
KFTT_PAIRS = 128_808  # of 440,288: about the thesis's proportion of parallel to monolingual text
TANAKA_PAIRS = 20_000  # of 50,000

_SEPARATOR = re.compile(r" ?\|\|\| ?")
_DATE = re.compile("(?<=.)［[０-９．]+］$")

Rows = Iterable[Sequence[str]]
Splits = dict[str, tuple[Sequence[str], Rows]]  # split name -> (languages, aligned lines)


class CorpusReader:
    """Locates the files in a corpus ``directory``, and reads them lazily."""

    def __init__(self, directory: Path, languages: Sequence[str], encoding: str) -> None:
        self.directory, self.languages, self.encoding = directory, sorted(set(languages)), encoding
        self.input_paths: list[Path] = []

    def find_file(self, *names: str) -> Path | None:
        suffixes = "", *COMPRESSION_SUFFIXES
        paths = (self.directory / (name + suffix) for name in names for suffix in suffixes)
        return next(filter(Path.is_file, paths), None)

    def require_file(self, *names: str) -> Path:
        path = self.find_file(*names)
        if path is None:
            raise InputError(
                f"{self.directory} has no {names[0]} (plain or compressed); docs/recipes.md "
                "shows the layout that each recipe expects."
            )
        self.input_paths.append(path)
        return path

    def read_pairs(self, *prefixes: str) -> Rows:
        paths = [self.require_file(*(f"{p}.{lang}" for p in prefixes)) for lang in self.languages]
        return read_records(paths, self.languages, self.encoding)

    def compute_digest(self, *options: object) -> str:
        hasher = hashlib.sha256(repr((self.languages, self.encoding, options)).encode())
        for path in self.input_paths:
            hasher.update(f"{path.name} {path.stat().st_size}".encode())
            with open(path, "rb") as file:
                hashlib.file_digest(file, lambda: hasher)
        return hasher.hexdigest()[:10]


def read_plain(reader: CorpusReader, pair_count: int | None) -> Splits:
    """Read train, dev (or valid) and test in both languages, and mono where it exists."""
    languages = reader.languages
    splits: Splits = {
        "train": (languages, _truncate_rows(reader.read_pairs("train"), pair_count)),
        "dev": (languages, reader.read_pairs("dev", "valid")),
        "test": (languages, reader.read_pairs("test")),
    }
    for lang in languages:
        if reader.find_file(f"mono.{lang}"):
            rows = read_records([reader.require_file(f"mono.{lang}")], [lang], reader.encoding)
            splits[f"mono.{lang}"] = [lang], rows
    return splits


def read_kyoto(reader: CorpusReader, pair_count: int | None) -> Splits:
    """Read the KFTT release, splitting train at ``pair_count``, or else the plain layout."""
    prefixes = [f"{x}kyoto-" for x in ("", "orig/", "data/orig/", "kftt-data-1.0/data/orig/")]
    if not reader.find_file(*(f"{prefix}train.{reader.languages[0]}" for prefix in prefixes)):
        return read_plain(reader, pair_count)
    train, dev, test = (
        reader.read_pairs(*(prefix + split for prefix in prefixes))
        for split in ("train", "dev", "test")
    )
    return _split_off_mono(reader.languages, train, dev, test, pair_count or KFTT_PAIRS)


def read_tanaka(reader: CorpusReader, pair_count: int | None) -> Splits:
    """Read train, dev and test in both languages, splitting train at ``pair_count``."""
    train, dev, test = map(reader.read_pairs, ("train", "dev", "test"))
    return _split_off_mono(reader.languages, train, dev, test, pair_count or TANAKA_PAIRS)


def read_aspec(reader: CorpusReader, pair_count: int | None) -> Splits:
    """Read ASPEC-JE or its parent directory. Training pairs are sorted by alignment score."""
    if reader.languages != ["en", "ja"]:
        raise InputError("ASPEC-JE is English and Japanese; choose en-ja, ja-en or both.")

    def read_file(fields: int, *names: str) -> Rows:
        path = reader.require_file(*names, *(f"ASPEC-JE/{name}" for name in names))
        return _read_aspec_rows(path, fields, reader.encoding)

    parts = [read_file(5, f"train/train-{n}.txt", f"train/train{n}.txt") for n in (1, 2, 3)]
    train = ((_DATE.sub("", ja), en) for ja, en in itertools.chain(*parts))
    dev, test = read_file(4, "dev/dev.txt"), read_file(4, "test/test.txt")
    return _split_off_mono(["ja", "en"], train, dev, test, pair_count or ASPEC_PAIRS)


def _read_aspec_rows(path: Path, count: int, encoding: str) -> Iterator[Sequence[str]]:
    for line_number, line in enumerate(read_lines(path, encoding), 1):
        fields = _SEPARATOR.split(line, count - 1)
        if len(fields) == count:
            yield fields[-2:]
        elif line:
            raise InputError(
                f"{path}, line {line_number}: {len(fields)} fields, where ASPEC has {count} "
                "between ||| separators; pass the unmodified files."
            )


def _truncate_rows(rows: Rows, count: int | None) -> Rows:
    """Yield the first ``count`` rows, but read all of them to detect unequal file lengths."""
    return (row for index, row in enumerate(rows) if count is None or index < count)


def _split_off_mono(
    languages: Sequence[str], train: Rows, dev: Rows, test: Rows, pair_count: int
) -> Splits:
    """Use the first ``pair_count`` training rows as parallel text, and the rest as mono."""
    mono = iter(train)
    splits = {"train": itertools.islice(mono, pair_count), "mono": mono, "dev": dev, "test": test}
    return {name: (languages, rows) for name, rows in splits.items()}


def _write_splits(splits: Splits, output_directory: Path, mono_limit: int | None) -> None:
    staging_directory = output_directory.with_suffix(".partial")
    shutil.rmtree(staging_directory, ignore_errors=True)
    for name, (languages, rows) in splits.items():
        split = name.split(".")[0]
        with contextlib.ExitStack() as stack:
            paths = (staging_directory / f"{split}.{lang}" for lang in languages)
            files = [stack.enter_context(atomic_write(path)) for path in paths]
            for row in _truncate_rows(rows, mono_limit if split == "mono" else None):
                for file, line in zip(files, row):
                    file.write(line + "\n")
    staging_directory.rename(output_directory)


LAYOUTS = {"plain": read_plain, "kyoto": read_kyoto, "tanaka": read_tanaka, "aspec": read_aspec}


class Corpus:
    """A corpus, stored in a work directory as ``corpus/FLAGS_DIGEST/CONTENT_DIGEST``.

    If ``directory`` is None, ``path`` is None too, and the data must already be prepared.
    """

    def __init__(
        self, directory: Path | None, languages: Sequence[str], flags: Sequence[str]
    ) -> None:
        parser = RecipeFlagParser(prog="corpus_flags")
        parser.add_argument("--layout", choices=LAYOUTS, default="plain")
        parser.add_argument("--pairs", type=int, help="the first N training pairs are parallel")
        parser.add_argument("--mono", type=int, help="take the first N monolingual lines")
        parser.add_argument("--encoding", default="utf-8")
        self._options = options = parser.parse_args(flags)
        if any(limit is not None and limit < 1 for limit in (options.pairs, options.mono)):
            raise InputError("--pairs and --mono are line counts and must be at least 1.")
        self.parent = f"corpus/{hash_arguments(*flags)}"
        self.path: str | None = None
        self._splits: Splits = {}
        if directory is not None:
            if not directory.is_dir():
                raise InputError(f"--corpus={directory} is not a directory.")
            reader = CorpusReader(directory, languages, options.encoding)
            self._splits = LAYOUTS[options.layout](reader, options.pairs)
            content_digest = reader.compute_digest(options.layout, options.pairs, options.mono)
            self.path = f"{self.parent}/{content_digest}"

    def has_mono(self, lang: str) -> bool:
        return "mono" in self._splits or f"mono.{lang}" in self._splits

    def copy_to(self, work_directory: Path) -> None:
        """Write the converted files to ``work_directory``, unless they already exist."""
        with open(work_directory / "corpus.lock", "ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if self.path and not (work_directory / self.path).exists():
                _write_splits(self._splits, work_directory / self.path, self._options.mono)

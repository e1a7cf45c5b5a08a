"""Build an ARPA file from raw text, in the target vocabulary of a translation model."""

import dataclasses
import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..errors import InputError
from ..io.files import check_output
from ..io.lines import PathLike, normalize, to_path_list
from ..io.parallel import count_available_cores, parallel_map
from ..preparing.filtering import TOO_LONG, OverlapFilter, pretokenize_rows
from ..preparing.like import read_held_out_lines
from ..preparing.prepare import MAX_DEFAULT_WORKERS
from ..preparing.splits import Reject, Row, Split, format_reasons
from ..text.binarized import read_vocabulary
from ..text.data_directory import DataDirectory, TextTools
from ..text.escaping import UNKNOWN_TOKEN
from ..text.pipeline import MAX_LINE_TOKENS
from .estimation import estimate_arpa
from .language_check import LanguageCheck

HELD_OUT = "in_valid_or_test"
LANGUAGE_CHECK_LINE_COUNT = 50  # per batch


def build_ngram_lm(
    data: PathLike,
    mono: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    order: int = 4,
    tools: TextTools = TextTools(),  # noqa: B008 (it is frozen)
    languages: tuple[str | None, str | None] = (None, None),
    exclude: Iterable[str] = (),
    words: bool = False,
    prune: bool = False,
    encoding: str = "utf-8",
    workers: int | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Estimate an LM from raw text in ``mono``, write it to ``out``, and return the JSON report.

    The vocabulary is the target dictionary of ``data`` or, with ``words``, the words of the text.
    Lines that duplicate a valid or test target of ``data``, or a sentence in ``exclude``, are
    dropped.
    """
    if workers is not None and workers < 1:
        raise InputError(f"--workers {workers} is out of range; use at least 1.")
    paths = to_path_list(mono)
    _validate_paths(paths, out, overwrite)
    data_directory = DataDirectory(data, tools, languages)
    workers = min(workers or MAX_DEFAULT_WORKERS, count_available_cores())
    tokenizer = _CorpusTokenizer(data_directory, exclude, words, workers)
    files = [Split("mono", [[path]], data_directory.languages[1:], encoding) for path in paths]
    sentences = itertools.chain.from_iterable(map(tokenizer.tokenize_file, files))
    vocabulary = () if words else tokenizer.vocabulary
    estimate = estimate_arpa(sentences, out, order, vocabulary, prune=prune, overwrite=overwrite)
    file_statistics = [{"path": str(file), **dataclasses.asdict(file.statistics)} for file in files]
    keys = "path", "read", "kept", "dropped", "first_line"
    return {
        "files": [{key: statistics[key] for key in keys} for statistics in file_statistics],
        **estimate._asdict(),
    }


def format_report(report: dict[str, Any]) -> str:
    lines = []
    for file in report["files"]:
        lines.append(f"{file['path']}: kept {file['kept']:,} of {file['read']:,} lines")
        if file["dropped"]:
            lines.append(f"  dropped {format_reasons(file, 'dropped')}")
    lines.append(f"{report['tokens']:,} tokens, {report['unknown']:,} unknown")
    lines.append(", ".join(f"{count:,} {n}-grams" for n, count in enumerate(report["ngrams"], 1)))
    return "\n".join(lines)


class _CorpusTokenizer:
    """Tokenizes files into LM tokens, dropping held-out and invalid lines."""

    def __init__(
        self, data_directory: DataDirectory, exclude: Iterable[str], words: bool, workers: int
    ) -> None:
        lang = data_directory.languages[1]
        vocabulary = read_vocabulary(data_directory.get_dictionary_path(lang))
        self.vocabulary = [token for token in vocabulary if token != "<pad>"]
        self._pipeline = data_directory.get_pipeline(lang)
        self._pipeline.pretokenize(".")  # load the tokenizer once, before the workers fork
        self._split = functools.lru_cache(maxsize=1 << 17)(self._pipeline.subwords.split)
        self._words, self._workers = words, workers
        self._language_check = LanguageCheck(data_directory)
        held_out = [*read_held_out_lines(data_directory, lang), *to_path_list(exclude)]
        self._vocabulary_set = set(self.vocabulary)
        self._held_out_has_unknowns = any(UNKNOWN_TOKEN in str(line) for line in held_out)
        self._overlap = OverlapFilter()
        self._overlap.add_held_out(HELD_OUT, -1, (normalize(str(line)) for line in held_out))
        self._overlap.freeze()

    def tokenize_file(self, file: Split) -> Iterator[list[str]]:
        evidence: Counter[str] = Counter()
        results = parallel_map(self._tokenize_batch, file.batches(), self._workers)
        for lines, rejects, batch_evidence in results:
            file.statistics.add_rejects(rejects)
            evidence.update(batch_evidence)
            yield from map(str.split, lines)
        if not file.statistics.kept:
            raise InputError(
                f"all lines of {file} were dropped "
                f"({format_reasons(vars(file.statistics), 'dropped') or 'no lines'}); pass text "
                "other than the dev and test sets, with one sentence per line."
            )
        self._language_check.check(evidence, str(file))

    def _tokenize_batch(self, rows: Sequence[Row]) -> tuple[list[str], list[Reject], Counter[str]]:
        rows, duplicates = self._overlap.filter_overlap(rows)
        pretokenized_rows, invalid_rows = pretokenize_rows(rows, [self._pipeline], MAX_LINE_TOKENS)
        subwords_by_line = {}
        for line_number, (text,) in pretokenized_rows:
            subwords = self._pipeline.truecase_words(text)
            if not self._pipeline.pretokenizes_subwords:
                subwords = list(itertools.chain.from_iterable(map(self._split, subwords)))
            if len(subwords) > MAX_LINE_TOKENS:
                invalid_rows.append((line_number, TOO_LONG))
            else:
                subwords_by_line[line_number] = subwords
        duplicates += self._find_masked_duplicates(subwords_by_line)
        dropped = dict(duplicates)
        kept = [subwords for n, subwords in subwords_by_line.items() if n not in dropped]
        stride = len(kept) // LANGUAGE_CHECK_LINE_COUNT + 1
        evidence = self._language_check.count_evidence(kept[::stride])
        sentences = map(self._pipeline.join, kept) if self._words else kept
        return list(map(" ".join, sentences)), duplicates + invalid_rows, evidence

    def _find_masked_duplicates(self, subwords_by_line: dict[int, list[str]]) -> list[Reject]:
        """Find lines that equal a binarized held-out line once rare tokens become ``<unk>``."""
        rows: list[Row] = []
        for line_number, subwords in subwords_by_line.items():
            if self._held_out_has_unknowns and not self._vocabulary_set.issuperset(subwords):
                masked = [x if x in self._vocabulary_set else UNKNOWN_TOKEN for x in subwords]
                rows.append((line_number, (self._pipeline.decode(masked),)))
        return self._overlap.filter_overlap(rows)[1]


def _validate_paths(mono: list[PathLike], out: PathLike, overwrite: bool) -> None:
    if os.fspath(out) == "-":
        raise InputError("--out requires a file name, such as lm.arpa or lm.arpa.gz.")
    if os.path.realpath(out) in map(os.path.realpath, mono):
        raise InputError(f"--out {out} would replace the text itself; choose another name.")
    check_output(out, overwrite)

"""Reads n-best lists: those of dynfusion, Moses, Marian, fairseq, Sockeye and OpenNMT."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from ..errors import InputError
from ..evaluation.generate_log import NBestEntry, is_generate_log, parse_generate_log
from ..io.files import parse_json
from ..io.lines import PathLike, normalize, read_lines

_SEPARATOR = "|||"
_START = re.compile(r"[0-9]{1,12} ?\|\|\|")
_FLOAT = r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|nan)"
_NUMBER = re.compile(_FLOAT, re.IGNORECASE)
_LAYOUT = "NUMBER ||| TRANSLATION ||| FEATURES ||| SCORE"
_MARIAN_FEATURES = re.compile(r" ?F0=")
_MARIAN_EXTRA = re.compile(r" ?(WordScores=.*|[-+0-9.,e ]*)")  # word scores or an alignment
_MOSES_SPAN = re.compile(r" \|[0-9]+-[0-9]+\|(?= |$)")  # of -report-segmentation
_UNNUMBERED = (
    re.compile(rf"(?P<score>(?=\S*[-.]){_FLOAT}) \|\|\|(?P<text>.*)"),  # OpenNMT-tf, CTranslate2
    re.compile(rf"(?P<text>[^\t]*)\t(?P<score>{_FLOAT})(\t{_FLOAT})?"),  # OpenNMT-py, eole
)

type IndexedCandidate = tuple[int, int, NBestEntry]  # with its line number and sentence index


def read_nbest(
    path: PathLike, encoding: str = "utf-8", sentences: int | None = None
) -> list[list[NBestEntry]]:
    """Each sentence's distinct candidates with the list's own scores, best first.

    ``sentences``, the number of source sentences, is needed for a list that does not number them.
    """
    raw_lines = list(read_lines(path, encoding, keep_tabs=True))
    lines = [" ".join(line.split()) for line in raw_lines]
    nonempty = [(number, line) for number, line in enumerate(lines, 1) if line]
    if not nonempty:
        raise InputError(f"the n-best list {path} is empty; give lines of {_LAYOUT}.")
    number, first = nonempty[0]
    layout = next((x for x in _UNNUMBERED if x.fullmatch(raw_lines[number - 1])), None)
    if first.startswith('{"'):
        lists = _group_by_sentence(_parse_json(nonempty, path), path)
    elif not _START.match(first) and is_generate_log(lines):
        lists = parse_generate_log(lines, path)
    elif not _START.match(first) and layout:
        lists = _parse_unnumbered(raw_lines, layout, sentences, path)
    else:
        lists = _group_by_sentence(
            ((n, *_parse_line(line, f"{path}, line {n}")) for n, line in nonempty), path
        )
    return [_deduplicate(candidates, i, path) for i, candidates in enumerate(lists)]


def _group_by_sentence(
    candidates: Iterable[IndexedCandidate], path: PathLike
) -> list[list[NBestEntry]]:
    sentences: dict[int, list[NBestEntry]] = {}
    current = None
    for number, sentence, candidate in candidates:
        if sentence != current and sentence in sentences:
            raise InputError(
                f"{path}, line {number}: sentence {sentence} starts a second time; keep each "
                "sentence's candidates together, and number the sentences of joined lists on."
            )
        sentences.setdefault(current := sentence, []).append(candidate)
    missing = next((i for i in range(len(sentences)) if i not in sentences), None)
    if missing is not None:
        raise InputError(
            f"{path} has no candidate for sentence {missing}; number the sentences from 0, and "
            "give each at least one line."
        )
    return [sentences[i] for i in range(len(sentences))]


def _parse_json(lines: Sequence[tuple[int, str]], path: PathLike) -> Iterator[IndexedCandidate]:
    """``dynfusion translate --json`` has a line for each candidate, Sockeye for each sentence."""
    for sentence, (number, line) in enumerate(lines):
        try:
            record = parse_json(line)
            if "translation" not in record:
                score = float(record["score"] or 0)
                yield number, int(record["line"]) - 1, NBestEntry(normalize(record["text"]), score)
                continue
            texts = record.get("translations", [record["translation"]])
            for i, cost in enumerate(record.get("scores", [record["score"]])):
                cost = cost[0] if isinstance(cost, list) else cost  # the others are its factors'
                score = -float(cost) if any(texts) else 0.0  # an empty source costs -inf
                yield number, sentence, NBestEntry(normalize(texts[i]), score)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path}, line {number}: not a whole JSON line of sockeye-translate or dynfusion "
                f"translate ({error!r}); give their output unedited."
            ) from None


def _parse_unnumbered(
    lines: Sequence[str], layout: re.Pattern[str], sentences: int | None, path: PathLike
) -> list[list[NBestEntry]]:
    """Every sentence has equally many lines, best first."""
    candidates = []
    for number, line in enumerate(lines, 1):
        if match := layout.fullmatch(line):
            text = match["text"].split(_SEPARATOR)[0]  # an alignment may follow
            candidates.append(NBestEntry(text.strip(), float(match["score"])))
        elif line:
            raise InputError(f"{path}, line {number}: {line[:40]!r} has no score; decode it again.")
    if not sentences:
        raise InputError(f"{path} does not number its sentences; give their sources with --input.")
    size, remainder = divmod(len(candidates), sentences)
    lists = [candidates[i * size : (i + 1) * size] for i in range(sentences)]
    if remainder or any(a.score < b.score for x in lists for a, b in zip(x, x[1:])):
        raise InputError(
            f"{path} does not number its sentences, and its {len(candidates)} lines are not "
            f"{sentences} equally long lists, each best first; give the whole list, and the "
            "sources that it was made from."
        )
    return lists


def _parse_line(line: str, location: str) -> tuple[int, NBestEntry]:
    """The score is the last number: a translation may hold ``|||``, and alignments may follow."""
    fields = line.split(_SEPARATOR)
    numeric = [i for i in range(3, len(fields)) if _NUMBER.fullmatch(fields[i].strip())]
    if not _START.match(line) or not numeric:
        raise InputError(
            f"{location}: {line[:40]!r} is not {_LAYOUT}; give an n-best list with its scores, "
            "of Moses, Marian, fairseq, Sockeye, OpenNMT or dynfusion translate."
        )
    *parts, features, score = fields[1 : numeric[-1] + 1]
    while (
        len(parts) > 1 and _MARIAN_FEATURES.match(features) and _MARIAN_EXTRA.fullmatch(parts[-1])
    ):
        parts.pop()
    text = _MOSES_SPAN.sub("", _SEPARATOR.join(parts)).strip()
    return int(fields[0]), NBestEntry(text, float(score))


def _deduplicate(
    candidates: Sequence[NBestEntry], sentence: int, path: PathLike
) -> list[NBestEntry]:
    """A translation that recurs keeps its best score; one with a score of -inf is dropped."""
    possible = [candidate for candidate in candidates if candidate.score != -math.inf]
    if not possible or not all(math.isfinite(candidate.score) for candidate in possible):
        raise InputError(
            f"{path}: the scores of sentence {sentence} are not finite; decode it again."
        )
    distinct: dict[str, NBestEntry] = {}
    for candidate in sorted(possible, key=lambda candidate: -candidate.score):
        distinct.setdefault(candidate.text, candidate)
    return list(distinct.values())

"""Parse the output of ``fairseq-generate`` and ``fairseq-interactive``."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import InputError

# io.lines has already replaced tabs with spaces.
_TAGGED_LINE = re.compile(r"([A-Z])-([0-9]{1,12})(?: |$)(.*)")
_SCORED_TEXT = re.compile(r"(-?(?:[0-9]+(?:\.[0-9]+|(?=e))(?:e[-+][0-9]+)?|inf|nan))(?: |$)(.*)")
_LOGGER_PREFIX = re.compile(r"\| (INFO|WARNING) \| fairseq")


class NBestEntry(NamedTuple):
    text: str
    score: float  # as fairseq prints it: base 2, after the length penalty


def is_generate_log(lines: Sequence[str]) -> bool:
    """Return whether `lines` is a fairseq log, complete or filtered by grep."""
    tagged_lines = [match for match in map(_TAGGED_LINE.match, lines) if match]
    has_scores = any(match[1] in "HD" and _SCORED_TEXT.match(match[3]) for match in tagged_lines)
    is_mostly_tagged = len(tagged_lines) > sum(map(bool, lines)) / 2
    return (has_scores and is_mostly_tagged) or any(map(_LOGGER_PREFIX.search, lines))


def parse_generate_log(lines: Sequence[str], path: object) -> list[list[NBestEntry]]:
    """Return the n-best list of each sentence, sorted by score, in test set order.

    Read the detokenized D- lines, or the H- lines if there are none. `path` is used in errors.
    """
    tagged_lines = [
        (line_number, match)
        for line_number, match in enumerate(map(_TAGGED_LINE.match, lines), 1)
        if match
    ]
    tag = "D" if any(match[1] == "D" for _, match in tagged_lines) else "H"
    sentences: dict[int, list[NBestEntry]] = {}
    current_id = None  # the sentence whose n-best list may continue
    for line_number, match in tagged_lines:
        sentence_id = int(match[2])
        if match[1] in "ST":
            current_id = None
        elif match[1] == tag:
            if sentence_id != current_id and sentence_id in sentences:
                raise InputError(
                    f"{path}, line {line_number}: sentence {sentence_id} is translated a second "
                    "time; write each fairseq-generate run to a separate file."
                )
            current_id = sentence_id
            sentences.setdefault(sentence_id, []).append(
                _parse_candidate(match[3], path, line_number)
            )
    _validate_complete(sentences, {int(match[2]) for _, match in tagged_lines}, path)
    return [
        sorted(sentences[i], key=lambda candidate: -candidate.score) for i in range(len(sentences))
    ]


def _parse_candidate(fields: str, path: object, line_number: int) -> NBestEntry:
    match = _SCORED_TEXT.match(fields)
    if not match:
        raise InputError(
            f"{path}, line {line_number}: no score follows the sentence ID; pass the unedited "
            "fairseq-generate output."
        )
    return NBestEntry(match[2], float(match[1]))


def _validate_complete(
    sentences: dict[int, list[NBestEntry]], sentence_ids: set[int], path: object
) -> None:
    if not sentences:
        raise InputError(
            f"{path} is a fairseq log without translations (H- or D- lines); run fairseq-generate "
            "to completion, without --quiet."
        )
    sentence_count = max(sentence_ids) + 1
    if len(sentences) < sentence_count:
        first_missing_id = next(i for i in range(sentence_count) if i not in sentences)
        raise InputError(
            f"{path} lacks {sentence_count - len(sentences)} of its {sentence_count} "
            f"translations, starting at sentence {first_missing_id} (zero-based); run "
            "fairseq-generate to completion, concatenate all shards, and omit "
            "--skip-invalid-size-inputs-valid-test."
        )

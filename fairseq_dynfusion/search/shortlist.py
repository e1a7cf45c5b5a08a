"""A shortlist file: the target tokens that each source token makes likely.

Each line is a source token, a tab, and target tokens between spaces. Those of a line with no
source token are always allowed. This is the format of CTranslate2's vocabulary maps.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

from fairseq.data import Dictionary
from torch import Tensor

from ..errors import InputError
from ..io.lines import PathLike, normalize, read_lines

MIN_KNOWN_SHARE = 0.9  # of the file's tokens, in the model's dictionaries
MIN_COVERAGE = 0.6  # of the tokens of real translations


class Shortlist:
    """A source token that the target dictionary has too, such as a number, allows itself."""

    def __init__(self, path: PathLike, source: Dictionary, target: Dictionary) -> None:
        self.path = path
        sources, targets = _index_by_string(source), _index_by_string(target)
        self.always = list(range(target.nspecial))
        self.candidates = [list(targets.get(normalize(token), ())) for token in source.symbols]
        entries = _read_entries(path)
        _validate_tokens(path, "source", {key for key, _ in entries if key}, sources)
        _validate_tokens(path, "target", {s for _, tokens in entries for s in tokens}, targets)
        for key, tokens in entries:
            token_ids = [i for token in tokens for i in targets.get(token, ())]
            for row in [self.candidates[i] for i in sources.get(key, ())] if key else [self.always]:
                row.extend(token_ids)
        self.always += targets.get("", ())  # tokens of white space alone, which no file can list

    def get_allowed_tokens(self, source: Tensor) -> Tensor:
        """The IDs of the target tokens that the (B, S) ``source`` allows."""
        return source.new_tensor(list(self._get_allowed_ids(source.flatten().tolist())))

    def validate_coverage(self, pairs: Sequence[tuple[Sequence[int], Sequence[int]]]) -> None:
        """Reject a shortlist of the other direction, which a joint dictionary cannot reveal."""
        covered = [
            token in allowed
            for x, y in pairs
            for allowed in [self._get_allowed_ids(x)]
            for token in y
        ]
        if sum(covered) < MIN_COVERAGE * len(covered):
            raise InputError(
                f"{self.path} allows only {sum(covered) / len(covered):.0%} of the tokens in the "
                "data directory's translations. Make one for this direction, with dynfusion "
                "shortlist."
            )

    def _get_allowed_ids(self, source: Iterable[int]) -> set[int]:
        return set(self.always).union(*(self.candidates[i] for i in set(source)))


def _read_entries(path: PathLike) -> list[tuple[str, list[str]]]:
    entries = []
    for number, line in enumerate(read_lines(path, keep_tabs=True), 1):
        key, tab, tokens = line.partition("\t")
        if " " in key and not tab:
            raise InputError(
                f"{path}, line {number}: a shortlist has a source token, a tab, and then target "
                "tokens. Make one with dynfusion shortlist."
            )
        if tokens:
            entries.append((key, tokens.split()))
    if not entries:
        raise InputError(f"{path} lists no target token; make it with dynfusion shortlist.")
    return entries


def _index_by_string(dictionary: Dictionary) -> dict[str, list[int]]:
    """Lines are normalized as they are read, so several tokens may share a string."""
    token_ids = defaultdict(list)
    for i, token in enumerate(dictionary.symbols):
        token_ids[normalize(token)].append(i)
    return dict(token_ids)


def _validate_tokens(
    path: PathLike, side: str, listed: set[str], known: dict[str, list[int]]
) -> None:
    if len(unknown := listed - known.keys()) > (1 - MIN_KNOWN_SHARE) * len(listed):
        raise InputError(
            f"{path} was made for other dictionaries, or for the other direction: the model lacks "
            f"{len(unknown):,} of its {len(listed):,} {side} tokens, such as {min(unknown)!r}."
        )

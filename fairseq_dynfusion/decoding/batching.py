"""Batches of sentences of similar length."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

from ..errors import InputError
from ..io.parallel import track_progress

type TokenIds = Sequence[int]  # a sentence, without </s> and language tags


def batch_by_length(
    lengths: Sequence[int],
    max_sentences: int,
    max_tokens: int,
    label: str,
    get_bucket: Callable[[int], Hashable] = lambda length: None,
) -> Iterable[list[int]]:
    """Group sentence indices, longest first, under a progress bar that shows ``label``.

    A batch has at least one sentence, and all its lengths have the same ``get_bucket``.
    """
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        batch = batches[-1] if batches else []
        if (
            0 < len(batch) < max_sentences
            and (len(batch) + 1) * (lengths[batch[0]] + 1) <= max_tokens
            and get_bucket(lengths[index]) == get_bucket(lengths[batch[0]])
        ):
            batch.append(index)
        else:
            batches.append([index])
    return track_progress(batches, label, None, unit=" batches")


def validate_lengths(sentences: Sequence[TokenIds], max_length: int) -> None:
    if (length := max(map(len, sentences), default=0)) > max_length:
        raise InputError(
            f"a sentence has {length:,} tokens and the model reads at most {max_length:,}; "
            "split it into shorter ones."
        )

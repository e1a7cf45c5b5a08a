"""Keeps a source's numbers: by ranking, or else by editing the hypotheses that lose the fewest."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..documents.numbers import Number
from ..documents.projection import locate_tokens
from ..glossary.matching import TermMatch
from .batching import TokenIds
from .features import Candidates, NumberFeature

if TYPE_CHECKING:
    from .pipeline import DecodingPipeline, Hypothesis

NUMBER_WEIGHT = 1000.0  # so high that no other feature outweighs a lost number

type Edit = tuple[int, int]  # the range of tokens that a number replaces; empty for an insertion


def mark_unpenalized(hypotheses: list[Hypothesis]) -> list[bool]:
    """Return False for each of ``hypotheses`` that :class:`NumberKeeper` has penalized."""
    best = max(hypothesis.total for hypothesis in hypotheses)
    return [hypothesis.total > best - NUMBER_WEIGHT / 2 for hypothesis in hypotheses]


class NumberKeeper:
    """Applies ``feature`` to the n-best list of one sentence, ``text``, encoded as ``source``.

    No step depends on ``lenpen``, which ``tune`` varies without another search.
    """

    def __init__(
        self, pipeline: DecodingPipeline, feature: NumberFeature, source: TokenIds, text: str
    ) -> None:
        self._pipeline, self._feature, self._source, self._text = pipeline, feature, source, text

    def revise_nbest(self, hypotheses: list[Hypothesis]) -> list[Hypothesis]:
        """Add the weighted feature, relative to the best of ``hypotheses``, to their totals."""
        values = self._compute_values(hypotheses)
        if (best := values.max()) < 0:
            pairs = zip(hypotheses, values)
            hypotheses = [self._restore_numbers(h) if x == best else h for h, x in pairs]
            values = self._compute_values(hypotheses)
        penalties = (NUMBER_WEIGHT * (values - values.max())).tolist()
        return [h._replace(total=h.total + x) for h, x in zip(hypotheses, penalties)]

    def _compute_values(self, hypotheses: Sequence[Hypothesis]) -> np.ndarray:
        count, targets = len(hypotheses), [hypothesis.ids for hypothesis in hypotheses]
        sources, texts = [self._source] * count, [self._text] * count
        candidates = Candidates(self._pipeline.ensemble, sources, targets, given_source_texts=texts)
        return np.array(self._feature.compute(candidates))

    def _restore_numbers(self, hypothesis: Hypothesis) -> Hypothesis:
        """For each lost number, make the first edit that loses no other number and no term."""
        pipeline, feature = self._pipeline, self._feature
        if not hypothesis.ids:
            return hypothesis
        if hypothesis.alignment is None:  # without attention, assume the source's order
            length = len(hypothesis.ids)
            alignment = [i * len(self._source) // length for i in range(length)]
            hypothesis = hypothesis._replace(alignment=alignment)
        target = self._detokenize(hypothesis.ids)
        has_terms = pipeline.follows_glossary(self._text, target)
        for number in (missing := feature.find_missing(self._text, target)):
            if number not in missing:  # an earlier edit restored the same value
                continue
            match = TermMatch(*number.span, (feature.readers[1].format_number(number),))
            (phrase,), positions, *_ = pipeline.phrase_encoder.build_constraint(
                self._text, match, len(self._source)
            )
            for edit in self._list_edits(hypothesis, target, number, positions):
                edited = self._apply_edit(hypothesis, edit, phrase, positions[0])
                text = self._detokenize(edited.ids)
                remaining = feature.find_missing(self._text, text)
                if set(remaining) < set(missing) and (
                    not has_terms or pipeline.follows_glossary(self._text, text)
                ):
                    hypothesis, target, missing = edited, text, remaining
                    break
        return hypothesis

    def _list_edits(
        self, hypothesis: Hypothesis, target: str, number: Number, positions: Sequence[int]
    ) -> Iterator[Edit]:
        """Yield the numbers of ``target`` that the source lacks, and then the gaps between words.

        Each kind is in order of how well it aligns with the source ``positions`` of ``number``.
        """
        ids, alignment = hypothesis.ids, np.array(hypothesis.alignment)
        joins_next, joins_previous = (
            mask[list(map(int, ids))].tolist() for mask in self._pipeline.phrase_encoder.boundaries
        )
        gaps = [0, *(i for i in range(1, len(ids)) if not (joins_next[i - 1] or joins_previous[i]))]
        source_reader, target_reader = self._feature.readers
        invented = source_reader.find_missing(target_reader.find_numbers(target), self._text)
        if invented and not number.is_month:
            forms = self._pipeline.ensemble.detokenize([[i] for i in ids], 1)
            offsets = locate_tokens(target, forms)
            edits = [tuple(bisect.bisect_left(offsets, x) for x in old.span) for old in invented]
            yield from sorted(
                ((i, j) for i, j in edits if i < j and i in gaps and j in (*gaps, len(ids))),
                key=lambda edit: abs(alignment[edit[0]] - positions[0]),
            )
        # A gap costs the tokens that align on its wrong side, unless the next aligns with `number`.
        costs = np.cumsum([0, *np.where(alignment >= positions[0], 1, -1)])
        for index in sorted(gaps, key=lambda i: (alignment[i] not in positions, costs[i])):
            yield index, index
        yield len(ids), len(ids)

    def _apply_edit(
        self, hypothesis: Hypothesis, edit: Edit, phrase: TokenIds, position: int
    ) -> Hypothesis:
        (start, end), limit = edit, self._pipeline.get_max_length(self._source)
        ids, alignment = hypothesis.ids, hypothesis.alignment or []
        return hypothesis._replace(
            ids=(*ids[:start], *phrase, *ids[end:])[:limit],
            alignment=[*alignment[:start], *[position] * len(phrase), *alignment[end:]][:limit],
        )

    def _detokenize(self, ids: TokenIds) -> str:
        return self._pipeline.ensemble.detokenize([ids], 1)[0]

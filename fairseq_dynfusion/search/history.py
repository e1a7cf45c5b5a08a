"""Backtracks through the step records of a search to extract the finished hypotheses."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from .beam import StepRecord

type NBestTensors = list[list[dict[str, Any]]]  # fairseq's form of each sentence's hypotheses


class History:
    """Keeps only back-pointers, so a step costs the same however long the hypotheses are."""

    def __init__(self, batch_size: int, beam_size: int) -> None:
        self.batch_size = batch_size
        self.beam_size = beam_size
        self.steps: list[tuple[Tensor, StepRecord]] = []
        self.deferred: list[int] = []  # the sentences whose search was abandoned

    def append(self, sentences: Tensor, record: StepRecord) -> None:
        """``sentences`` has the sentence index of each row of ``record``."""
        self.steps.append((sentences, record))

    def extract_hypotheses(self, eos: int, lenpen: float, source_length: int) -> NBestTensors:
        """Each sentence's hypotheses in fairseq's form, best ``score / length ** lenpen`` first."""
        k = self.beam_size
        scores, links = self._stack_field("scores"), self._stack_field("links")  # (steps, B, ...)
        tokens, parents, order = (links[:, :, i] for i in range(3))

        # A sentence keeps its first K finished hypotheses, by step and then by rank.
        is_finished = ((tokens == eos) & (scores > -np.inf))[:, :, :k].transpose(1, 0, 2)
        is_finished &= (
            is_finished.reshape(self.batch_size, -1).cumsum(1).reshape(is_finished.shape) <= k
        )
        is_finished[self.deferred] = False
        if is_finished.any((1, 2)).sum() < self.batch_size - len(set(self.deferred)):
            raise InputError(
                "The model gave no finite score for a sentence: its weights have diverged or "
                "overflow. Decode without --fp16, or use an earlier checkpoint."
            )
        sentence, last_step, rank = is_finished.nonzero()

        count = len(last_step)
        ranks = np.zeros((last_step.max() + 1, count), dtype=np.int64)  # (steps, hypotheses)
        for step in range(len(ranks) - 1, -1, -1):
            ranks[step] = rank
            if step:
                earlier = order[step - 1, sentence, parents[step, sentence, rank]]
                rank = np.where(last_step >= step, earlier, rank)
        index = (np.arange(len(ranks)), sentence[:, None], ranks.T)  # -> (hypotheses, steps)

        lengths = last_step + 1
        is_valid = index[0] < lengths[:, None]
        totals = np.where(is_valid, scores[index], 0)
        normalized = totals[np.arange(count), last_step] / (lengths**lenpen).astype(totals.dtype)
        fields = {
            "tokens": tokens[index],
            "positional_scores": np.diff(totals, prepend=np.float32(0)),
        }
        if self.steps[0][1].attention is not None:
            attention = self._stack_field("attention")[..., :source_length]
            fields["attention"] = attention[index[0], index[1], parents[index]]
        splits = {
            name: torch.from_numpy(column[is_valid]).split(lengths.tolist())
            for name, column in fields.items()
        }

        nbest: NBestTensors = [[] for _ in range(self.batch_size)]
        final_scores, empty = torch.from_numpy(normalized).unbind(), torch.empty(0)
        for i in np.argsort(-normalized, kind="stable").tolist():
            hypothesis = {name: parts[i] for name, parts in splits.items()}
            hypothesis["attention"] = hypothesis["attention"].T if "attention" in splits else empty
            nbest[sentence[i]].append({**hypothesis, "score": final_scores[i], "alignment": empty})
        return nbest

    def _stack_field(self, field: str) -> np.ndarray:
        """One field of every record as (steps, B, ...); zero once a sentence has finished."""
        rows = [(sentences, getattr(record, field)) for sentences, record in self.steps]
        shape = max(values.shape[1:] for _, values in rows)  # the beam's width varies
        table = rows[0][1].new_zeros(len(rows), self.batch_size, *shape)
        step = 0
        for _, group in itertools.groupby(rows, lambda row: (id(row[0]), row[1].shape)):
            sentences, values = zip(*group)
            table[step : step + len(values), sentences[0], : values[0].size(1)] = torch.stack(
                values
            )
            step += len(values)
        return table.cpu().numpy()

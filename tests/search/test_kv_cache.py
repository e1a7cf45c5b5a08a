"""Steps over the shared KV cache against the same layers reading each whole hypothesis."""

import pytest
import torch

from fairseq_dynfusion.nn import step_attention
from fairseq_dynfusion.nn.row_layout import RowLayout
from fairseq_dynfusion.nn.tensor_tree import select_rows
from fairseq_dynfusion.nn.transformer_stack import TransformerConfig, TransformerStack

SHAPE = TransformerConfig(8, 8, 8, 12, 2, 2, "relu", True, True, False, True, "sinusoidal", 1000)


def compute_full_sequence_states(stack, hypotheses):
    return stack(hypotheses, torch.zeros(hypotheses.shape[:2], dtype=torch.bool))[0][:, -1]


def sample_beam_order(n, size):
    """Three sentences become beams, whose rows then choose parents in their own sentence."""
    beam_size = n // 3
    return (torch.randint(beam_size, (3, size)) + torch.arange(3)[:, None] * beam_size).flatten()


@pytest.mark.parametrize(
    "reorder",
    [
        lambda n, step: sample_beam_order(n, 4),
        lambda n, step: sample_beam_order(n, 4) if step < 30 else torch.randint(4, (4,)),
        lambda n, step: torch.randint(n, (1 + step % 7,)),
    ],
    ids=["beams", "sentences leave", "any rows"],
)
@torch.no_grad()
def test_steps_match_full_forward_under_any_reordering(reorder):
    torch.manual_seed(0)
    stack, read = TransformerStack(SHAPE, 1).double().eval(), torch.zeros(3, 0, 8).double()
    state = stack.start(3)
    for step in range(60):
        x = torch.randn(len(read), 8).double()
        stack.step(x + 1, state)  # a trial, which must leave the state as it was
        actual, _, state = stack.step(x, state)
        read = torch.cat([read, x[:, None]], 1)
        torch.testing.assert_close(actual, compute_full_sequence_states(stack, read))
        rows = reorder(len(read), step)
        state, read = select_rows(state, rows), read[rows]


@pytest.mark.parametrize("is_sparse", [True, False])
@torch.no_grad()
def test_ragged_steps_attend_to_their_own_source(is_sparse, monkeypatch):
    monkeypatch.setattr(step_attention, "_uses_sparse_kernels", lambda _: is_sparse)
    torch.manual_seed(0)
    stack, x = TransformerStack(SHAPE, 1, source_dim=6).eval(), torch.randn(4, 3, 8)
    source = torch.randn(3, 5, 6), torch.arange(5) >= torch.tensor([[5], [2], [4]])
    sentences, layout = torch.tensor([0, 2, 2, 2]), RowLayout(torch.tensor([0, 6, 7, 8]), 3)
    memory = stack.build_memory(*select_rows(source, sentences))
    expected = stack(x, torch.zeros(4, 3, dtype=torch.bool), memory)
    state, memory = stack.start(4), stack.build_step_memory(*source)
    for step in range(3):
        *actual, state = stack.step(x[:, step], state, memory, layout)
        torch.testing.assert_close(actual, [part[:, step] for part in expected])


@torch.no_grad()
def test_long_search_bounds_copies_and_cache_length():
    torch.manual_seed(0)
    stack, stores = TransformerStack(SHAPE, 1).eval(), []
    state = stack.start(3)
    for _ in range(200):
        state = stack.step(torch.randn(len(state.entries), 8), state)[2]
        stores.append(state.store)
        state = select_rows(state, sample_beam_order(len(state.entries), 5))
    assert len(set(stores)) < 20
    assert state.store.length < 3 * 2 * 200  # 3 * 5 hypotheses of their own would hold 3 * 5 * 200

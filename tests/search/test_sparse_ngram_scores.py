"""The sparse n-gram scores of the search, against a softmax over the whole distribution."""

import pytest
import torch
import toy
from tiny_arpa import write_arpa

from fairseq_dynfusion.lm.arpa.model import load_arpa_lm


@pytest.mark.parametrize("order", [1, 2, 4])
def test_token_log_probs_match_softmax_for_repeated_and_omitted_ids(tmp_path, order):
    lm = load_arpa_lm(str(write_arpa(tmp_path / "lm.arpa", toy.WORDS, order)))
    torch.manual_seed(0)
    lm.log_probs = lm.log_probs + torch.rand(len(lm.log_probs))  # no longer normalized
    features = lm(torch.randint(len(lm.symbols), (20, 8))).flatten(0, 1)
    ids = torch.tensor([lm.unk, 7, 5, lm.unk, lm.eos, 9, 4, lm.unk])
    expected = lm.logits(features).log_softmax(1)[:, ids]
    torch.testing.assert_close(lm.compute_token_log_probs(features, ids), expected)

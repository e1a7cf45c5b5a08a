"""A Hugging Face LM that scores whole texts, which needs no key/value cache."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError, raise_if_out_of_memory
from ...io.parallel import track_progress
from ...nn.precision import has_bf16, has_int8, log_softmax, use_full_precision
from ...text.huggingface import HuggingFaceTokenizer
from . import pretrained
from .linear_layers import convert_linear_layers, quantize_linear_layers
from .prefix_tree import (
    MAX_TREE_NODES,
    PrefixTree,
    TokenSequence,
    batch_trees,
    compute_tree_logits,
    pack_trees,
    score_trees,
)

MAX_BATCH_LOGITS = {"cpu": 2**24, "cuda": 2**28}  # nodes times vocabulary size
# The mean difference of log-probabilities that rounding explains.
ROUNDING_TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}
_CALIBRATION_TEXT = (
    "The committee met on 12 March, and (after a long debate) it decided that we shouldn't build "
    'the new bridge. "Why not?" she asked.'
)
_FINAL_PUNCTUATION = tuple(".?!。？！")
_WINDOW_OPTIONS = "sliding_window", "window_size", "attention_chunk_size"


class PretrainedTextModel:
    """Loads ``name`` on ``device``. With the ``precision`` bf16, its weights are stored in bf16."""

    def __init__(self, name: str, device: torch.device, precision: str | None = None) -> None:
        self.name, self.device = name, device
        dtype = torch.bfloat16 if precision == "bf16" and has_bf16(device) else torch.float32
        _, model, tokenizer = pretrained.load_pretrained(name, dtype)
        self.end_id, self.start_id = pretrained.get_boundary_ids(tokenizer, model.config, name)
        self.vocabulary_size = len(model.get_output_embeddings().weight)
        definition = tokenizer.backend_tokenizer.to_str().encode()
        self._tokenizer = HuggingFaceTokenizer(definition)
        ids = tokenizer.get_vocab()
        regular_ids = sorted(ids[token] for token in self._tokenizer.get_vocabulary())
        pretrained.validate_vocabulary_size(max(*regular_ids, self.end_id) + 1, model, name)
        config = model.config.get_text_config()
        self.max_positions = getattr(config, "max_position_embeddings", None) or 100_000
        self.model = model.requires_grad_(False).eval().to(device)
        convert_linear_layers(model)
        # A tree's mask replaces that of local attention, so no path may exceed the window.
        windows = filter(None, (getattr(config, option, None) for option in _WINDOW_OPTIONS))
        self.max_tree_depth = min([MAX_TREE_NODES, *windows])
        if not self._probe_attention(regular_ids, ROUNDING_TOLERANCES[dtype]):
            self.max_tree_depth = 0
        if precision == "int8" and has_int8(device):
            calibration_ids = self.encode_sentence(_CALIBRATION_TEXT)[: self.max_positions]
            quantize_linear_layers(model, calibration_ids)

    def tokenize(self, text: str) -> list[int]:
        return self._tokenizer.encode(text)

    def encode_sentence(self, text: str) -> TokenSequence:
        """Return the start token, the token IDs of ``text``, and the end token if it is needed.

        Final punctuation already ends a sentence, and reading it costs a node for each text.
        """
        end_ids = () if text.endswith(_FINAL_PUNCTUATION) else (self.end_id,)
        return self.start_id, *self.tokenize(text), *end_ids

    @torch.no_grad()
    def score_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return the log-probability of each of ``texts``. A long one is read in windows."""
        size = self.max_positions
        windows = [
            [ids[start : start + size + 1] for start in range(0, len(ids) - 1, size)]
            for ids in map(self.encode_sentence, texts)
        ]
        scores: dict[TokenSequence, float] = {}
        batches = list(self.build_batches({window for row in windows for window in row}))
        with use_full_precision(self.device):  # the weights' dtypes decide, not fairseq's --amp
            for trees in track_progress(batches, "scoring", None, unit=" batches"):
                batch = (sequence for tree in trees for sequence in tree.sequences)
                scores.update(zip(batch, score_trees(self.model, trees).tolist()))
        return np.array([sum(scores[window] for window in row) for row in windows])

    def build_batches(self, sequences: Iterable[TokenSequence]) -> Iterator[list[PrefixTree]]:
        max_nodes = MAX_BATCH_LOGITS[self.device.type] // self.vocabulary_size
        return batch_trees(pack_trees(sequences, self.max_tree_depth), max_nodes)

    @torch.no_grad()
    def _probe_attention(self, token_ids: Sequence[int], tolerance: float) -> bool:
        """Reject a bidirectional model. Return whether a tree reproduces separate sequences.

        It does not with recurrent or convolutional layers, or with ALiBi.
        """
        a, b, c, d = (token_ids[len(token_ids) * i // 5] for i in range(1, 5))
        sequences = [(self.start_id, a, b, c, d, a, a), (self.start_id, a, c, b, a)]

        def compute_log_probs(max_depth: int) -> Tensor:
            """(2, 4, V): the distributions at the first 4 positions of each sequence."""
            trees = pack_trees(sequences, max_depth)
            log_probs = log_softmax(compute_tree_logits(self.model, trees))
            return torch.stack([x[p[:4]] for x, tree in zip(log_probs, trees) for p in tree.paths])

        def is_close(actual: Tensor, expected: Tensor) -> bool:
            return bool((actual - expected).abs().mean(-1).max() < tolerance)

        separate = compute_log_probs(0)
        if not is_close(separate[0, :2], separate[1, :2]):
            raise InputError(
                f"hf:{self.name} (model_type {self.model.config.model_type}) does not read left to "
                "right. Use a causal language model, such as hf:HuggingFaceTB/SmolLM2-135M."
            )
        try:
            return is_close(compute_log_probs(MAX_TREE_NODES), separate)
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            raise_if_out_of_memory(error, f"hf:{self.name}")
            return False

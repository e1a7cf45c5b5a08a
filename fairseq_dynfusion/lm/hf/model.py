"""A wrapper that runs a Hugging Face causal LM with transformers' layers."""

import functools
import itertools
import os
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...errors import InputError, raise_if_out_of_memory
from ...nn.matmul import linear
from ...nn.precision import use_full_precision
from ...nn.tensor_tree import TensorTree
from ...text.escaping import UNKNOWN_TOKEN
from ...text.huggingface import HuggingFaceTokenizer
from ..base import FullPrecisionLanguageModel, Spec, TextOnlyLMError
from . import kv_cache as cache
from . import pretrained

UNKNOWN_MARGIN = 10  # an added <unk> scores this many nats below the least likely token


class HuggingFaceLanguageModel(FullPrecisionLanguageModel):
    """A Hugging Face LM whose vocabulary has the tokenizer's tokens and ids.

    The end-of-text token is renamed ``</s>``, and as an input it is replaced by the start token.
    Other special tokens are renamed ``<pad>``. If the tokenizer has no ``<unk>``, one is appended.
    The state is ``(token count per row, KV cache)``.

    The model stays in fp32 under ``--fp16``: GPT-2's logits are near -100, where the resolution of
    fp16 is 0.06, and rounding only the output matrix shifts them almost as much.
    """

    has_growing_state = True

    def __init__(self, spec: Spec, model: Any = None) -> None:
        super().__init__(spec)
        self.model = (model or pretrained.build_model(spec["config"])).eval()
        self.output_size, self.hidden_size = self.model.get_output_embeddings().weight.shape
        config = self.model.config
        self.max_positions = getattr(config, "max_position_embeddings", None) or self.max_positions
        self.logit_cap = getattr(config, "final_logit_softcapping", None)
        logit_divisor = getattr(config, "logits_scaling", None) or 1
        self.logit_scale = (getattr(config, "logit_scale", None) or 1) / logit_divisor

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "encode"}

    @functools.cached_property
    def encode(self) -> Any:
        """``encode(text, is_sentence_start)`` returns the token ids of ``text``, with caching."""
        split = HuggingFaceTokenizer(self.spec["tokenizer"].encode()).split
        newline_tokens = split("\n")  # many tokenizers prepend a space to their input

        @functools.lru_cache(maxsize=1 << 17)
        def encode(text: str, is_sentence_start: bool) -> tuple[int, ...]:
            tokens = split(text if is_sentence_start else "\n" + text)
            if not is_sentence_start:
                tokens = tokens[len(os.path.commonprefix([newline_tokens, tokens])) :]
            return tuple(map(self.index.get, tokens, itertools.repeat(self.unk)))

        return encode

    def forward(self, tokens: Tensor) -> Tensor:
        ids = self._to_model_ids(tokens)
        output = self.model.base_model(ids, attention_mask=torch.ones_like(ids), use_cache=False)
        return output.last_hidden_state

    def start(self, batch_size: int) -> TensorTree:
        return next(self.parameters()).new_zeros(batch_size, dtype=torch.long), ()

    def step(self, tokens: Tensor, state: TensorTree) -> tuple[Tensor, TensorTree]:
        return self.step_where(torch.ones_like(tokens), tokens, state)

    def step_where(
        self, mask: Tensor, tokens: Tensor, state: TensorTree
    ) -> tuple[Tensor, TensorTree]:
        features, state = self.extend(tokens[:, None], mask.long(), state)
        return features[:, 0], state

    def extend(
        self, tokens: Tensor, keep_counts: Tensor, state: TensorTree
    ) -> tuple[Tensor, TensorTree]:
        """Consume (N, K) ``tokens``; return (N, K, F) features and the next state.

        The state retains only the first ``keep_counts`` (N,) of these tokens in each row.
        """
        lengths, layers = state
        ids = self._to_model_ids(tokens)
        features, layers = cache.extend_cache(
            self.model.base_model, ids, lengths, layers, self.max_positions
        )
        lengths, drop_counts = lengths + keep_counts, tokens.size(1) - keep_counts
        return features, (lengths, cache.truncate_cache(layers, drop_counts, lengths))

    def logits(self, features: Tensor) -> Tensor:
        head = self.model.get_output_embeddings()
        with use_full_precision(features.device):  # GPT-2's logits are near -100
            logits = linear(features, head.weight, head.bias)
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        if self.logit_cap:
            logits = (logits / self.logit_cap).tanh() * self.logit_cap
        if self.unk < self.output_size:
            return logits
        return torch.cat([logits, logits.amin(1, keepdim=True) - UNKNOWN_MARGIN], 1)

    def get_embeddings(self) -> Tensor:
        embeddings = self.model.get_input_embeddings().weight[: self.output_size]
        return pad(embeddings, (0, 0, 0, len(self.symbols) - self.output_size))

    def _to_model_ids(self, tokens: Tensor) -> Tensor:
        is_replaced = (tokens == self.eos) | (tokens >= self.output_size)
        return tokens.masked_fill(is_replaced, self.spec["bos"])


def load_hugging_face_lm(name: str) -> HuggingFaceLanguageModel:
    """Load the pretrained model ``name``: a model id on the hub, or a directory."""
    config, model, tokenizer = pretrained.load_pretrained(name)
    tokenizer_json = tokenizer.backend_tokenizer.to_str()
    eos, bos = pretrained.get_boundary_ids(tokenizer, model.config, name)
    spec = {"kind": "hf", "config": config, "tokenizer": tokenizer_json, "bos": bos}
    spec["symbols"] = _build_vocabulary(tokenizer, tokenizer_json, model, (eos, bos), name)
    try:
        network = HuggingFaceLanguageModel(spec, model)
        is_consistent = _matches_full_forward(network)
    except (AttributeError, TypeError, ValueError, LookupError, RuntimeError) as error:
        raise_if_out_of_memory(error, f"hf:{name}")
        raise _build_unsupported_error(name, config) from error
    if not is_consistent:
        raise _build_unsupported_error(name, config)
    return network


def _build_vocabulary(
    tokenizer: Any, tokenizer_json: str, model: Any, special_ids: tuple[int, int], name: str
) -> list[str]:
    vocabulary = ["<pad>"] * len(model.get_output_embeddings().weight)
    ids = tokenizer.get_vocab()
    regular_tokens = HuggingFaceTokenizer(tokenizer_json.encode()).get_vocabulary()
    id_to_token = {ids[token]: token for token in regular_tokens}
    if tokenizer.unk_token_id not in (None, *special_ids):
        id_to_token[tokenizer.unk_token_id] = UNKNOWN_TOKEN
    id_to_token[special_ids[0]] = "</s>"
    pretrained.validate_vocabulary_size(max(id_to_token) + 1, model, name)
    for token_id, token in id_to_token.items():
        vocabulary[token_id] = token
    return vocabulary if UNKNOWN_TOKEN in vocabulary else [*vocabulary, UNKNOWN_TOKEN]


@torch.no_grad()
def _matches_full_forward(network: HuggingFaceLanguageModel) -> bool:
    """Return whether cached decoding of two rows at different offsets matches the full pass."""
    ids = [i for i, token in enumerate(network.symbols[: network.output_size]) if token[0] != "<"]
    tokens = torch.tensor([[network.spec["bos"], ids[len(ids) // 3], ids[len(ids) // 2]]] * 2)
    expected = network.model(tokens[:1], use_cache=False).logits[0, -1].log_softmax(0)
    _, state = network.extend(tokens, torch.tensor([2, 1]), network.start(2))
    remaining_tokens = torch.stack([tokens[0, [2, 2]], tokens[1, 1:]])
    features = network.extend(remaining_tokens, torch.tensor([1, 2]), state)[0][[0, 1], [0, 1]]
    actual = network.logits(features)[:, : network.output_size].log_softmax(1)
    return torch.allclose(actual, expected, rtol=0, atol=5e-3)


def _build_unsupported_error(name: str, config: dict[str, Any]) -> InputError:
    return TextOnlyLMError(
        f"hf:{name} (model_type {config['model_type']}) cannot be fused: its scores are not "
        "reproduced by decoding left to right with a key/value cache. Use a model with attention "
        "layers alone, such as GPT-2 or Llama, or add this one to a trained model as --shallow-lm."
    )

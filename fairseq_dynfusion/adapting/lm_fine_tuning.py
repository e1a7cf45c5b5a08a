"""Fine-tunes a Hugging Face LM on the domain's text with LoRA (Hu et al. 2022)."""

from __future__ import annotations

import itertools
import math
import random
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..io.files import atomic_write, read_json, write_json
from ..io.lines import sample_evenly
from ..io.parallel import track_progress
from ..lm.hf.adapter import import_peft, save_adapter
from ..lm.hf.prefix_tree import TokenSequence, score_trees
from ..lm.hf.text_model import PretrainedTextModel

DEFAULT_TOKEN_BUDGETS = {"cpu": 30_000, "cuda": 3_000_000}
MAX_EPOCHS = 2
MIN_BATCH_TOKENS, MAX_UPDATES = 256, 1000  # a larger budget enlarges the batches
MAX_DEV_SENTENCES = 200
LORA_RANK = 16
LEARNING_RATE, WARMUP_FRACTION = 1e-3, 0.1  # at a hidden size of 576; wider models get less
CHECKPOINT_INTERVAL = 25  # updates
SEED = 1

ADAPTER, SUMMARY_FILE, STATE_FILE = "adapter", "summary.json", "state.pt"
_LAYER_INDEX = re.compile(r"\.(\d+)\.")


def fine_tune_lm(
    lm: PretrainedTextModel,
    texts: Sequence[str],
    dev_texts: Sequence[str],
    token_budget: int,
    output_directory: Path,
) -> dict[str, Any]:
    """Train ``lm`` in place, write its adapter to ``output_directory``, and return a summary.

    An interrupted call resumes from the last checkpoint in that directory.
    """
    dev_texts = sample_evenly(list(filter(None, dev_texts)), MAX_DEV_SENTENCES)
    original_perplexity = _compute_perplexity(lm, dev_texts)
    batches = list(_sample_batches(lm, texts, token_budget))
    peft_model = _add_adapter(lm.model)
    output_directory.mkdir(exist_ok=True)
    _run_updates(lm, batches, output_directory / STATE_FILE)
    save_adapter(peft_model, lm.name, output_directory / ADAPTER)
    summary = {
        "tokens": sum(map(_count_tokens, batches)),
        "original_perplexity": original_perplexity,
        "perplexity": _compute_perplexity(lm, dev_texts),
    }
    write_json(output_directory / SUMMARY_FILE, {"summary": summary})
    (output_directory / STATE_FILE).unlink(missing_ok=True)
    return summary


def read_summary(output_directory: Path) -> dict[str, Any] | None:
    """Return the summary that :func:`fine_tune_lm` wrote, or None if it has not finished."""
    path = output_directory / SUMMARY_FILE
    return read_json(path, "summary", "dynfusion adapt") if path.exists() else None


def _sample_batches(
    lm: PretrainedTextModel, texts: Sequence[str], token_budget: int
) -> Iterator[list[TokenSequence]]:
    """Yield batches of shuffled ``texts``, until ``token_budget`` or ``MAX_EPOCHS`` is reached."""
    rng, batch_tokens = random.Random(SEED), max(MIN_BATCH_TOKENS, token_budget // MAX_UPDATES)
    epochs = (rng.sample(texts, len(texts)) for _ in range(MAX_EPOCHS))
    batch: list[TokenSequence] = []
    total_count = batch_count = 0
    for text in itertools.chain.from_iterable(epochs):
        batch.append(lm.encode_sentence(text)[: lm.max_positions])
        batch_count += len(batch[-1]) - 1
        if total_count + batch_count >= token_budget:
            break
        if batch_count >= batch_tokens:
            yield batch
            batch, total_count, batch_count = [], total_count + batch_count, 0
    if batch:
        yield batch


def _add_adapter(model: Any) -> Any:
    """Adapt the linear layers in the upper half of ``model``, where the backward pass stops."""
    layer_indices = {
        name: int(match[1])
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and (match := _LAYER_INDEX.search(name))
    }
    first_index = (max(layer_indices.values()) + 1) // 2
    names = [name for name, index in layer_indices.items() if index >= first_index]
    peft = import_peft()
    config = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules=names)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(SEED)
        return peft.get_peft_model(model, config).eval()  # no dropout, so resuming is exact


def _run_updates(
    lm: PretrainedTextModel, batches: Sequence[list[TokenSequence]], state_path: Path
) -> None:
    parameters = [parameter for parameter in lm.model.parameters() if parameter.requires_grad]
    optimizer, start = torch.optim.Adam(parameters, betas=(0.9, 0.98)), 0
    if state_path.exists():
        start, weights, optimizer_state = torch.load(state_path, lm.device, weights_only=True)
        for parameter, weight in zip(parameters, weights, strict=True):
            parameter.data.copy_(weight)
        optimizer.load_state_dict(optimizer_state)
    hidden_size, count = lm.model.get_input_embeddings().weight.size(1), len(batches)
    peak_rate = LEARNING_RATE * min(576 / hidden_size, 1)
    for index in track_progress(range(start, count), "fine-tuning", count - start, " updates"):
        schedule = min((index + 1) / (WARMUP_FRACTION * count), 1 - index / count)
        optimizer.param_groups[0]["lr"] = peak_rate * schedule
        optimizer.zero_grad()
        for trees in lm.build_batches(batches[index]):
            (-score_trees(lm.model, trees).sum() / _count_tokens(batches[index])).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        if (index + 1) % CHECKPOINT_INTERVAL == 0:
            with atomic_write(state_path, "wb") as file:
                torch.save((index + 1, [x.data for x in parameters], optimizer.state_dict()), file)


def _compute_perplexity(lm: PretrainedTextModel, texts: Sequence[str]) -> float:
    token_count = _count_tokens(list(map(lm.encode_sentence, texts)))
    return math.exp(-lm.score_texts(texts).sum() / max(token_count, 1))


def _count_tokens(sequences: Sequence[TokenSequence]) -> int:
    return sum(len(sequence) - 1 for sequence in sequences)

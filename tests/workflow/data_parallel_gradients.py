"""Computes each rank's gradients under torch's DistributedDataParallel."""

import torch
import toy
from torch import distributed

LENGTHS = [((3, 5), (7, 2)), ((1, 6), (5, 4), (2, 2))]  # a batch for each rank


def compute_gradients(data_directory, flags, ranks, wrap=lambda model: model):
    """Run two passes: DDP detects a parameter without a gradient only in the next pass."""
    model, task, _ = toy.build_model(
        data_directory, f"--arch dynamic_fusion_lstm {toy.TINY_FLAGS} --dropout 0 {flags}"
    )
    wrapped = wrap(model.train())
    for rank in ranks * 2:
        sample = toy.build_batch(task, LENGTHS[rank], seed=rank)
        wrapped(**sample["net_input"], target=sample["target"], label_smoothing=0.1)[0].backward()
    return [p.grad / len(ranks) for p in model.parameters() if p.requires_grad]


def save_gradients(rank, data_directory, cases):
    distributed.init_process_group(
        "gloo", f"file://{data_directory}/store", world_size=2, rank=rank
    )
    ddp = torch.nn.parallel.DistributedDataParallel
    gradients = [compute_gradients(data_directory, flags, [rank], ddp) for flags in cases]
    torch.save(gradients, data_directory / f"rank{rank}.pt")
    distributed.destroy_process_group()

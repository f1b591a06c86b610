"""Trains an ordinary PyTorch model, which learns to add bits, in each of towercore's three ways.

python pytorch_model.py cells
python pytorch_model.py towers
torchrun --standalone --nproc-per-node 2 pytorch_model.py backend
"""

import argparse
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

import towercore as tc
import towercore.torch

Batches = Iterator[tuple[Tensor, Tensor]]


class Adder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(2, 32, batch_first=True), nn.Linear(32, 1)

    def forward(self, bits: Tensor, sums: Tensor) -> Tensor:
        logits = self.head(self.gru(bits)[0])[..., 0]
        return nn.functional.binary_cross_entropy_with_logits(logits, sums)


def batches(steps: int) -> Batches:
    """Pairs of numbers and their sums, each as 16 bits from the lowest up."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        a, b = torch.randint(2**15, (2, 60, 1), generator=generator)
        first, second, total = ((n >> torch.arange(16) & 1).float() for n in (a, b, a + b))
        yield torch.stack([first, second], -1), total


def adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam(model.parameters(), 0.02)


def train(model: nn.Module, data: Batches) -> nn.Module:
    optimizer = adam(model)
    for bits, sums in data:
        optimizer.zero_grad()
        model(bits, sums).backward()
        optimizer.step()
    return model


def with_cells(model: nn.Module, data: Batches) -> nn.Module:
    """Runs the model's GRU on towercore's kernels."""
    return train(tc.torch.convert(model), data)


def on_towers(model: nn.Module, data: Batches) -> nn.Module:
    """Trains a replica on each core, each with a shard of every batch."""

    def step(replica: nn.Module, optimizer: torch.optim.Optimizer, shard: tuple) -> None:
        bits, sums = map(torch.from_numpy, shard)
        optimizer.zero_grad()
        replica(bits, sums).backward()
        tc.torch.all_reduce_gradients(replica, weight=len(bits))
        optimizer.step()

    with tc.MirroredStrategy() as strategy:
        replicas = tc.torch.replicate(model)
        optimizers = strategy.for_each_tower(adam, replicas)
        for shards in strategy.distribute_batches(data, axis=0):
            strategy.for_each_tower(step, replicas, optimizers, shards)
    return replicas.values[0]


def on_the_backend(model: nn.Module, data: Batches) -> nn.Module | None:
    """Trains under DDP, in the processes that torchrun has started. Only rank 0 returns a model."""
    dist.init_process_group("towercore")
    rank, size = dist.get_rank(), dist.get_world_size()
    shards = ((bits[rank::size], sums[rank::size]) for bits, sums in data)
    train(nn.parallel.DistributedDataParallel(model), shards)
    dist.destroy_process_group()
    return model if rank == 0 else None


def main() -> None:
    ways = {"cells": with_cells, "towers": on_towers, "backend": on_the_backend}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("way", choices=ways)
    parser.add_argument("--steps", type=int, default=150)
    args = parser.parse_args()
    torch.manual_seed(0)
    model = ways[args.way](Adder(), batches(args.steps))
    if model is not None:
        print(f"loss {model(*next(batches(1))).item():.5f}")


if __name__ == "__main__":
    main()

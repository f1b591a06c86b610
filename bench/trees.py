"""Contests on the trees that programs have: tensors, many in turn, new ones and mixed ones."""

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

import towercore as tc
from bench import kernels, workloads
from bench.contest import Contest, Contestant, Score, torch_peers

Shapes = list[tuple[int, ...]]

SHARED_ITEMS = 100_000
SECONDS_PER_SHARED_ITEM = 30e-9


def own_tensors(shapes: Shapes, seed: int = 0) -> list[torch.Tensor]:
    return [torch.tensor(array) for array in workloads.arrays(shapes, seed=seed)]


def pack_tensors(shapes: Shapes) -> Contest:
    tensors = own_tensors(shapes)
    flatten = partial(torch._utils._flatten_dense_tensors, tensors)
    return Contest(
        Contestant("towercore", lambda: tc.pack(tensors)[0]),
        torch_peers("torch flatten_dense_tensors", flatten)
        + torch_peers("torch.cat", lambda: torch.cat([x.view(-1) for x in tensors])),
    )


def all_reduce_tensors(shapes: Shapes) -> Contest:
    first, second = pair = [own_tensors(shapes, seed) for seed in range(2)]

    def theirs() -> list[list[torch.Tensor]]:
        torch._foreach_add_(first, second)
        torch._foreach_copy_(second, first)
        return pair

    return Contest(
        Contestant("towercore", lambda: tc.all_reduce(pair, out=pair)),
        torch_peers("torch._foreach_add_, copy", theirs),
        reset=workloads.restorer([x.numpy() for x in first + second]),
    )


def all_reduce_in_turn(shapes: Shapes, count: int) -> Contest:
    """A call goes through all of `count` pairs of trees, so that each contestant meets them all."""
    contests = [kernels.all_reduce(shapes, out=True) for _ in range(count)]

    def in_turn(contestants: tuple[Contestant, ...]) -> Contestant:
        runs = [contestant.run for contestant in contestants]
        return replace(contestants[0], run=lambda: [run() for run in runs][-1])

    entries = zip(*([contest.ours, *contest.peers] for contest in contests), strict=True)
    ours, *peers = map(in_turn, entries)
    return Contest(ours, peers, reset=contests[-1].reset)


def pack_changing(shapes: Shapes, change: Callable[[list[Any]], list[Any]]) -> Contest:
    """Each call packs what `change` makes of the tree."""
    values = workloads.arrays(shapes)
    return Contest(
        Contestant("towercore", lambda: tc.pack(change(values))[0]),
        [
            Contestant("np.concatenate(axis=None)", lambda: np.concatenate(change(values), None)),
            Contestant(
                "np.concatenate", lambda: np.concatenate([x.ravel() for x in change(values)])
            ),
        ],
    )


def pack_first_call(shapes: Shapes) -> Contest:
    """An empty leaf of a new shape makes each tree one that has no plan yet."""
    widths = itertools.count()
    return pack_changing(shapes, lambda values: [*values, np.empty((0, next(widths)), np.float32)])


def pack_few_strided(shapes: Shapes) -> Contest:
    strided = workloads.arrays(shapes[:5], layout="transposed")
    return pack_changing(shapes[5:], lambda values: values + strided)


def shared_container(kind: type) -> Contest:
    """The whole call, against a budget for each item. The peer serves only to check the result."""
    strategy = tc.MirroredStrategy(2)
    words = [f"word{number}" for number in range(SHARED_ITEMS)]
    container = dict(zip(words, itertools.count())) if kind is dict else words
    if kind is dict:  # Python knows that a dict of only numbers holds no other object.
        container["options"] = []
    return Contest(
        Contestant("towercore", lambda: strategy.for_each_tower(len, container).values),
        [Contestant("a closure", lambda: strategy.for_each_tower(lambda: len(container)).values)],
        close=strategy.close,
        rescore=lambda score: Score(
            "30 ns an item", SHARED_ITEMS * SECONDS_PER_SHARED_ITEM, score.ours
        ),
    )

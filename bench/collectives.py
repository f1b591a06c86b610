"""Contests for all-reduce between towers and between ranks, against mpi4py and Gloo."""

import time
from functools import partial

import numpy as np
import torch

import towercore as tc
from bench import workloads
from bench.contest import Contest, Contestant
from bench.kernels import spans_of, tensors
from bench.limit import sum_limits
from bench.ranks import COUNT, RANKS


def mpi_per_tensor(values, comm):
    from mpi4py import MPI  # Importing it starts MPI, which only the ranks may do.

    def run():
        for value in values:
            comm.Allreduce(MPI.IN_PLACE, value)

    return run


def mpi_packed(values, comm):
    flat = np.concatenate(values, axis=None)
    views = [flat[a:b].reshape(shape) for a, b, shape in spans_of(values)]
    reduce = mpi_per_tensor([flat], comm)

    def run():
        np.concatenate([value.ravel() for value in values], out=flat)
        reduce()
        for value, view in zip(values, views, strict=True):
            value[...] = view

    return run


def gloo_packed(values, comm):
    own = tensors(values)
    flat = torch.cat([tensor.view(-1) for tensor in own])
    views = [flat[a:b].view(shape) for a, b, shape in spans_of(values)]

    def run():
        torch._foreach_copy_(views, own)
        torch.distributed.all_reduce(flat)
        torch._foreach_copy_(own, views)

    return run


def towercore_mpi(values, comm):
    return partial(tc.mpi.all_reduce, values, comm=comm, out=values)


def on_rank(way, workload, comm):
    values = workloads.arrays(workloads.SHAPES[workload], seed=comm.rank)
    run = way(values, comm)
    return Contestant(way.__name__, run, result=lambda: (run(), values)[1])


def against_ranks(ours, workload, close):
    ways = {
        "mpi4py, packed by hand": mpi_packed,
        "mpi4py, per tensor": mpi_per_tensor,
        "Gloo, packed by hand": gloo_packed,
    }
    return Contest(
        ours,
        [RANKS.contestant(name, on_rank, way, workload) for name, way in ways.items()],
        sum_limits(sum(4 * int(np.prod(shape)) for shape in workloads.SHAPES[workload])),
        close=lambda: (close(), RANKS.forget()),
    )


def between_ranks(workload):
    ours = RANKS.contestant("towercore", on_rank, towercore_mpi, workload)
    return against_ranks(ours, workload, lambda: None)


def between_towers(workload):
    strategy = tc.MirroredStrategy(COUNT)
    groups = [workloads.arrays(workloads.SHAPES[workload], seed=seed) for seed in range(COUNT)]

    def tower(calls):
        context = tc.current_tower_context()
        values = groups[context.tower_id]
        context.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            context.all_reduce(values, out=values)
        return time.perf_counter() - start

    def clock(calls):
        return max(strategy.for_each_tower(tower, calls).values)

    ours = Contestant(
        "towercore", result=lambda: (clock(1), groups[0])[1], clock=clock, scope=strategy.scope
    )
    return against_ranks(ours, workload, strategy.close)

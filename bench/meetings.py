"""Contests for each collective on one array, against mpi4py's on as many ranks."""

import ctypes
import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

import towercore as tc
from bench import workloads
from bench.contest import Contest, Contestant
from bench.limit import compile_library
from bench.ranks import COUNT, CROWD, RANKS

# Each is given the towers, an array and an `out`, and returns a call with no arguments.
OURS: dict[str, Callable[..., Callable[[], object]]] = {
    "all_reduce": lambda ctx, x, out: partial(ctx.all_reduce, x, out=x),
    "all_to_all": lambda ctx, x, out: partial(ctx.all_to_all, x, 0, 0, out=out),
    "shift": lambda ctx, x, out: partial(ctx.shift, x, out=out),
    "scan": lambda ctx, x, out: partial(ctx.scan, x, out=out),
    "all_gather": lambda ctx, x, out: partial(ctx.all_gather, x, 0, out=out),
    "reduce_scatter": lambda ctx, x, out: partial(ctx.reduce_scatter, x, 0, out=out),
    "broadcast": lambda ctx, x, out: partial(ctx.broadcast, x, out=x),
    "all_gather_object": lambda ctx, x, out: partial(ctx.all_gather_object, x),
    "all_reduce in a group": lambda ctx, x, out: partial(ctx.split(0).all_reduce, x, out=x),
}
FROM_C = "all_reduce from C"
IN_PLACE = {"all_reduce", "broadcast", "all_reduce in a group", FROM_C}


def arrays(name: str, nbytes: int, index: int, count: int = COUNT) -> tuple[np.ndarray, np.ndarray]:
    """The input of one of `count` towers, and where its result will be."""
    x = workloads.array((nbytes // 4,), seed=index)
    length = {"all_gather": x.size * count, "reduce_scatter": x.size // count}.get(name, x.size)
    return x, x if name in IN_PLACE else np.ones(length, x.dtype)


def mpi_call(name: str, comm: Any, x: np.ndarray, out: np.ndarray) -> Callable[[], object]:
    from mpi4py import MPI  # Importing it starts MPI, which only the ranks may do.

    after, before = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    return {
        "all_to_all": partial(comm.Alltoall, x, out),
        "shift": partial(comm.Sendrecv, x, after, 0, out, before),
        "scan": partial(comm.Scan, x, out),
        "all_gather": partial(comm.Allgather, x, out),
        "reduce_scatter": partial(comm.Reduce_scatter_block, x, out),
        "broadcast": partial(comm.Bcast, x),
        "all_gather_object": partial(comm.allgather, x),
    }.get(name, partial(comm.Allreduce, MPI.IN_PLACE, x))


def repeated(call: Callable[[], object], times: int) -> Callable[[], object]:
    return call if times == 1 else lambda: [call() for _ in range(times)]


def on_mpi4py(name: str, nbytes: int, times: int, comm: Any) -> Contestant:
    x, out = arrays(name, nbytes, comm.rank, comm.size)
    call = mpi_call(name, comm, x, out)
    return Contestant("", repeated(call, times), lambda: outcome(name, call(), out))


def on_function(nbytes: int, times: int, comm: Any) -> Contestant:
    x, _ = arrays("all_reduce", nbytes, comm.rank)

    def call() -> object:  # which is quicker than a `partial` with keywords
        return tc.mpi.all_reduce(x, comm=comm, out=x)

    return Contestant("", repeated(call, times), call)


def outcome(name: str, returned: object, out: np.ndarray) -> object:
    return returned if name == "all_gather_object" else out


@cache
def compiled_loop() -> Callable[[int, int, int], int]:
    library = compile_library(Path(__file__).with_name("calls.c"), f"-I{tc.get_include()}")
    library.repeat.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_long]
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)
    api = signature(("PyCapsule_Import", ctypes.pythonapi))(b"towercore._C_API", 0)
    return partial(library.repeat, api)


def on_towers(name: str, nbytes: int, strategy: tc.DistributionStrategy) -> Contestant:
    ids = strategy.for_each_tower(lambda: tc.current_tower_context().tower_id).values
    pairs = {tower: arrays(name, nbytes, tower, strategy.num_towers) for tower in ids}
    loop = compiled_loop() if name == FROM_C else None

    def tower(calls: int) -> tuple[float, object]:
        ctx = tc.current_tower_context()
        x, out = pairs[ctx.tower_id]
        call, returned = None if loop else OURS[name](ctx, x, out), None
        ctx.barrier()
        start = time.perf_counter()
        if loop:
            assert loop(x.ctypes.data, x.size, calls) == 0
        else:
            for _ in range(calls):
                returned = call()
        return time.perf_counter() - start, outcome(name, returned, out)

    return timed_on("towercore", strategy, tower)


def timed_on(name: str, strategy: Any, tower: Callable[[int], tuple[float, object]]) -> Contestant:
    """``tower(calls)`` returns its seconds and its result."""
    return Contestant(
        name,
        result=lambda: strategy.for_each_tower(tower, 1).values[0][1],
        clock=lambda calls: max(each[0] for each in strategy.for_each_tower(tower, calls).values),
    )


def on_strategy(name: str, nbytes: int, comm: Any) -> Contestant:
    return on_towers(name, nbytes, tc.mpi.MPIStrategy(comm, devices=1))


def function(nbytes: int, times: int = 1, crowded: bool = False) -> Contest:
    """``tc.mpi.all_reduce``, `times` in a row. A crowded job has two ranks on each of its cores."""
    ranks = CROWD if crowded else RANKS
    return Contest(
        ranks.contestant("towercore", on_function, nbytes, times),
        [ranks.contestant("mpi4py", on_mpi4py, "all_reduce", nbytes, times)],
        close=ranks.forget,
    )


def between_ranks(name: str, nbytes: int) -> Contest:
    ours = RANKS.contestant("towercore", on_strategy, name, nbytes)
    return Contest(
        ours, [RANKS.contestant("mpi4py", on_mpi4py, name, nbytes, 1)], close=RANKS.forget
    )


def between_threads(name: str, nbytes: int) -> Contest:
    strategy = tc.MirroredStrategy(COUNT)
    return Contest(
        on_towers(name, nbytes, strategy),
        [RANKS.contestant("mpi4py", on_mpi4py, name, nbytes, 1)],
        close=lambda: (strategy.close(), RANKS.forget()),
    )


def in_group_against_context() -> Contest:
    group, whole = (
        RANKS.contestant(name, on_strategy, name, 8)
        for name in ("all_reduce in a group", "all_reduce")
    )
    return Contest(group, [replace(whole, name="the same on ctx")], close=RANKS.forget)


def in_towers(strategy: Any, prepare: Callable[..., Callable[[], object]]) -> Contestant:
    """Times the call that ``prepare(ctx)`` returns on each tower."""

    def tower(calls: int) -> tuple[float, object]:
        ctx = tc.current_tower_context()
        call = prepare(ctx)
        ctx.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        return time.perf_counter() - start, result

    return timed_on("", strategy, tower)


def towers_of(comm: Any, packer: tc.Packer | None = None) -> tc.DistributionStrategy:
    """Two towers: one in each rank, or without `comm` two threads."""
    if comm is None:
        return tc.MirroredStrategy(COUNT, packer=packer)
    return tc.mpi.MPIStrategy(comm, devices=1, packer=packer)


def with_packer(has_packer: bool, comm: Any) -> Contestant:
    def prepare(ctx: Any) -> Callable[[], object]:
        tree = workloads.arrays([(256,)] * 200 + [(256, 320)] * 10, seed=ctx.tower_id)  # 3.5 MB
        return partial(ctx.all_reduce, tree, out=tree)

    return in_towers(
        towers_of(comm, tc.AggregateSmallTensorsPacker() if has_packer else None), prepare
    )


def with_list(has_list: bool, comm: Any) -> Contestant:
    def prepare(ctx: Any) -> Callable[[], object]:
        ids = [ctx.tower_id, 7, 8, 9]
        tree = {"x": np.ones((4, 8), np.float32), "ids": ids if has_list else np.array(ids)}
        return partial(ctx.all_gather, tree, 0)

    contestant = in_towers(towers_of(comm), prepare)
    result = contestant.result
    return replace(contestant, result=lambda: [np.asarray(leaf) for leaf in result().values()])


def against_itself(build: Callable[..., Contestant], peer: str, on_ranks: bool) -> Contest:
    """``build(True, comm)`` beside ``build(False, comm)``."""
    ours, theirs = (
        RANKS.contestant(name, build, flag) if on_ranks else replace(build(flag, None), name=name)
        for name, flag in [("towercore", True), (peer, False)]
    )
    return Contest(ours, [theirs], close=RANKS.forget)


def gather_by_strategy(by_strategy: bool, comm: Any) -> Contestant:
    x, strategy = workloads.array((16,), seed=comm.rank), towers_of(comm)
    if by_strategy:
        return Contestant("", partial(strategy.gather, tc.PerDevice([x]), 0))
    return Contestant("", lambda: tc.mpi.all_gather(x, 0, comm=comm))

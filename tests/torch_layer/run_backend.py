"""Compares the backend with Gloo. Each rank of torchrun runs it."""

import contextlib
import copy
import mmap
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import ReduceOp
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import towercore.torch
from towercore.torch import _backend, _collectives

dist.init_process_group("towercore", timeout=timedelta(seconds=60))
RANK, SIZE = dist.get_rank(), dist.get_world_size()
LAST, GLOO = SIZE - 1, dist.new_group(backend="gloo")
IS_SHARED = os.environ.get("TOWERCORE_SHARED_MEMORY") != "0"
CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


def check_if_shared(function):
    return check(function) if IS_SHARED and SIZE > 1 else function


def values(*shape, dtype=torch.float32, rank=RANK):
    """Small integers, so that no order of addition rounds."""
    numbers = (torch.arange(torch.Size(shape).numel()) * (rank + 1) + rank) % 3 + 1
    return numbers.reshape(shape).to(dtype)


SEEN = []
if IS_SHARED:
    run_shared = _collectives.CollectiveStarter._run_shared
    _collectives.CollectiveStarter._run_shared = lambda *a: (
        SEEN.append(a[3].__name__) or run_shared(*a)
    )


def collectives(n, dtype):
    """Each function's name, with its arguments."""
    own, many = values(n, 2, dtype=dtype), [values(n, 2, dtype=dtype, rank=r) for r in range(SIZE)]
    many = [x.flip(0) if RANK % 2 else x for x in many]
    whole, at_root = torch.cat(many), many if RANK == LAST else None
    sizes = [(RANK + other) % 3 * n for other in range(SIZE)]
    uneven = values(sum(sizes), 2, dtype=dtype)
    yield "broadcast", [own, LAST]
    yield "all_gather", [many, own]
    yield "all_gather_single", [whole, own]
    yield "gather", [own, at_root, LAST]
    yield "scatter", [own, at_root, LAST]
    yield "all_to_all_single", [whole * 0 if dtype != torch.bool else ~whole, whole]
    yield "all_to_all_single", [torch.zeros_like(uneven), uneven, sizes, sizes]
    yield "all_to_all", [[torch.zeros_like(x) for x in many], many]
    for op in (ReduceOp.SUM, ReduceOp.AVG, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX):
        if dtype.is_complex and op != ReduceOp.SUM:
            continue
        yield "all_reduce", [own, op]
        yield "all_reduce_coalesced", [[own, whole], op]
        yield "reduce", [own, LAST, op]
        yield "reduce_scatter", [own, many, op]
        yield "reduce_scatter_single", [own, whole, op]
    if dtype == torch.int64:
        yield "all_reduce", [own, ReduceOp.BXOR]
        yield "reduce", [own, LAST, ReduceOp.BOR]
        yield "reduce_scatter_single", [own, whole, ReduceOp.BAND]


def outcome(name, arguments, group, async_op):
    arguments = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, arguments)
    try:
        work = getattr(dist, name)(*arguments, group=group, async_op=async_op)
        if async_op:
            work.wait()
    except RuntimeError:
        return None
    tensors = [x for x in torch.utils._pytree.tree_leaves(arguments) if torch.is_tensor(x)]
    return [] if name == "reduce" and RANK != LAST else tensors  # Gloo spoils the others'.


@check
def every_collective_gives_what_gloo_does(group=None):
    names = "float32 float64 float16 bfloat16 complex64 int64 int32 int8 uint8 bool"
    cases = [(3, getattr(torch, name)) for name in names.split()]
    compared = set()
    for number, (n, dtype) in enumerate([*cases, (70_001, torch.float32), (0, torch.float32)]):
        for name, arguments in collectives(n, dtype):
            if n == 0 and name.startswith("all_to_all"):  # on which Gloo divides by zero
                assert not IS_SHARED or outcome(name, arguments, group, False) is not None
                continue
            want, before = outcome(name, arguments, GLOO, False), len(SEEN)
            got = outcome(name, arguments, group, bool(number % 2))
            if want is not None and not (
                arguments[-1] is ReduceOp.AVG and not dtype.is_floating_point
            ):
                torch.testing.assert_close(got, want, msg=lambda text: f"{name} {dtype}: {text}")  # noqa: B023
                compared.add(name)
            if IS_SHARED and dtype == torch.float32:
                assert got is not None, name
                assert ["gloo" in step for step in SEEN[before:]] == [False], name
    assert len(compared) >= 11, compared


@check
def a_groups_own_methods_take_their_short_forms():
    own, many, long = values(2), [values(2) + rank for rank in range(SIZE)], timedelta(seconds=50)
    calls = [
        ("allreduce", [own], {}),
        ("allreduce", [[own], ReduceOp.MAX, long], {}),
        ("allreduce", [own], {"op": ReduceOp.MIN, "timeout": None}),
        ("broadcast", [own, LAST], {}),
        ("broadcast", [[own]], {}),
        ("allgather", [many, own], {}),
        ("scatter", [own, many if RANK == LAST else []], {"root": LAST}),
        ("gather", [many if RANK == LAST else [], own, LAST], {}),
        ("all_to_all_single", [torch.cat(many) * 0, torch.cat(many), [], [], long], {}),
        ("barrier", [], {"timeout": long}),
    ]
    for name, arguments, named in calls:
        got, want = copy.deepcopy(arguments), copy.deepcopy(arguments)
        getattr(dist.group.WORLD, name)(*got, **named).wait()
        getattr(GLOO, name)(*want, **named).wait()
        assert repr(got) == repr(want), name


@check
def coalesced_calls_take_tied_tensors_and_any_dtype():
    outputs = [[torch.zeros(1), torch.zeros(2)] for _ in range(SIZE)]
    dist.all_gather_coalesced(outputs, [torch.ones(1), torch.full((2,), float(RANK))])
    assert [torch.cat(own).tolist() for own in outputs] == [[1, r, r] for r in range(SIZE)]
    tied = torch.ones(3)
    dist.all_reduce_coalesced([tied, torch.ones(2), tied, tied[1:]])
    assert tied.tolist() == [SIZE] * 3
    wholes = [torch.ones(SIZE, dtype=torch.int16), torch.ones(SIZE, dtype=torch.int64)]
    with pytest.raises(RuntimeError, match="Invalid scalar type"):
        dist.group.WORLD.reduce_scatter_single_coalesced([x[:1] * 0 for x in wholes], wholes).wait()


@check
def a_mean_of_integers_rounds_towards_zero():
    for dtype in torch.int8, torch.int16, torch.int64:
        own = torch.tensor([120 + RANK, -120 - RANK], dtype=dtype)
        want = [120 + LAST // 2, -120 - LAST // 2]
        dist.reduce_scatter_single(part := torch.zeros_like(own), own.repeat(SIZE), ReduceOp.AVG)
        dist.reduce(at_root := own.clone(), 0, ReduceOp.AVG)
        assert at_root.tolist() == (own.tolist() if RANK else want)
        dist.all_reduce(own, ReduceOp.AVG)
        assert own.tolist() == part.tolist() == want


@check
def a_mean_of_several_tensors_is_over_all_of_them():
    options = dist.AllreduceOptions()
    options.reduceOp = ReduceOp.AVG
    for dtype in torch.int64, torch.float32:
        parts = [torch.tensor([4], dtype=dtype), torch.tensor([12], dtype=dtype)]
        dist.group.WORLD.allreduce(parts, options).wait()
        assert [part.item() for part in parts] == [8, 8]


@check
def strided_and_lazy_tensors_are_reduced_where_they_are():
    for dtype, op in [(torch.int64, ReduceOp.BOR), (torch.float32, ReduceOp.SUM)]:
        matrix, want = (values(3, 2, dtype=dtype) for _ in range(2))
        dist.all_reduce(column := want[:, 0].clone(), op, GLOO)
        want[:, 0] = column
        with torch.inference_mode():
            dist.all_reduce(matrix[:, 0], op, async_op=True).wait()
        assert torch.equal(matrix, want)
    dist.all_reduce(negative := torch._neg_view(torch.ones(2)))
    assert negative.tolist() == [-SIZE] * 2
    sizes = np.ones(SIZE, int)
    dist.all_to_all_single(got := torch.zeros(SIZE), torch.full((SIZE,), 1.0 * RANK), sizes, sizes)
    assert got.tolist() == list(range(SIZE))


@check
def every_write_raises_a_version():
    for dtype in torch.float32, torch.int64:
        for name, arguments in collectives(3, dtype):
            arguments = copy.deepcopy(arguments)
            tensors = [x for x in torch.utils._pytree.tree_leaves(arguments) if torch.is_tensor(x)]
            before = [(x._version, x.clone()) for x in tensors]
            with contextlib.suppress(RuntimeError):  # Gloo lacks a few.
                getattr(dist, name)(*arguments)
            for x, (version, old) in zip(tensors, before, strict=True):
                assert x._version > version or torch.equal(x, old), name
    dist.broadcast(x := torch.ones(1), 0)
    assert (x._version > 0) == (RANK > 0)


@check
def ranks_meet_whatever_watches_some_of_them():
    class Marked(torch.Tensor):
        pass

    for scope in FlopCounterMode(display=False), torch.device("meta"), torch.autocast("cpu"):
        x = torch.ones(2).as_subclass(Marked if RANK == LAST else torch.Tensor)
        with contextlib.nullcontext() if RANK else scope:
            work = dist.all_reduce(x, async_op=True)
            dist.barrier()
        assert (work.get_future().wait()[0].tolist(), x.tolist()) == ([SIZE] * 2,) * 2

    def total(x):
        dist.all_reduce(y := x + 1)
        return y

    traced = make_fx(total)(x := torch.zeros(2))
    assert "c10d.allreduce_" in traced.code
    if RANK == 0:
        assert "c10d.allreduce_" in make_fx(total, tracing_mode="fake")(x).code
    # The trace does not wait for its call, which only shared memory has finished by then.
    ways = (
        traced if IS_SHARED else total,
        total,
        torch.compile(total, backend="aot_eager", fullgraph=True),
    )
    for first in range(3):
        assert ways[(first + RANK) % 3](x).tolist() == [SIZE] * 2


@check
def a_group_has_a_store_and_can_be_split():
    world = dist.group.WORLD
    world.get_group_store().set(f"key{RANK}", "value")
    with torch.device("meta"):
        half = world.split_group(list(range(RANK % 2, SIZE, 2)), group_name=f"half{RANK % 2}")
    half.allreduce(x := torch.ones(1)).wait()
    assert (half.name(), x.item()) == ("towercore", len(range(RANK % 2, SIZE, 2)))
    assert world.get_group_store().get("key0") == b"value"
    half.shutdown()


@check
def ddp_compiles_and_joins():
    model = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
    compiled = torch.compile(model, backend="aot_eager")
    for _ in range(3):
        model.zero_grad()
        compiled(torch.full((1, 1), 2.0 * RANK)).sum().backward()
        assert model.module.weight.grad.item() == pytest.approx(LAST)
    with model.join(divide_by_initial_world_size=False):
        for _ in range(1 + RANK):
            model.zero_grad()
            model(torch.full((1, 1), 3.0)).sum().backward()
            assert model.module.weight.grad.item() == pytest.approx(3)


@check
def objects_sparse_tensors_and_messages():
    everyone, sparse = [None] * SIZE, torch.eye(SIZE)[RANK].to_sparse()
    dist.all_gather_object(everyone, {"rank": "x" * RANK})
    assert everyone == [{"rank": "x" * rank} for rank in range(SIZE)]
    dist.broadcast_object_list(words := [RANK, "word"], LAST)
    assert words == [LAST, "word"]
    dist.all_reduce(sparse)
    dist.all_reduce(trained := nn.Parameter(torch.eye(SIZE)[RANK].to_sparse()))
    assert sparse.to_dense().tolist() == trained.to_dense().tolist() == [1] * SIZE
    with torch.profiler.profile() as profile:
        dist.all_reduce(torch.ones(1))
    assert "c10d::allreduce_" in [event.name for event in profile.events()]
    if SIZE > 1:
        received, work = torch.zeros(3), dist.isend(sent := values(3), (RANK + 1) % SIZE)
        dist.recv(received, (RANK - 1) % SIZE)
        work.wait()
        assert torch.equal(received, values(3, rank=(RANK - 1) % SIZE)), sent
    assert dist.get_backend() == "towercore"


@check_if_shared
def any_layout_and_overlap():
    total = sum(values(4, 3, rank=rank) for rank in range(SIZE))
    for x in (values(4, 3).T.contiguous().T, nn.Parameter(values(4, 3))):
        dist.all_reduce(x)
        assert torch.equal(x, total)
    everyone = [values(4, 3, rank=rank) for rank in range(SIZE)]
    for slot in (RANK, 0):
        whole = torch.zeros(SIZE, 4, 3)
        whole[slot] = values(4, 3)
        dist.all_gather_single(whole, whole[slot])
        assert torch.equal(whole, torch.stack(everyone))
    dist.all_to_all_single(whole.add_(RANK), whole)
    assert torch.equal(whole, values(4, 3) + torch.arange(SIZE)[:, None, None])
    for n in (2, 200_000):
        slots = [torch.full((n,), RANK * SIZE + to) for to in range(SIZE)]
        dist.all_to_all(outputs := slots[::-1], slots)
        assert all((x == rank * SIZE + RANK).all() for rank, x in enumerate(outputs))
        slots = [torch.full((n,), to) for to in range(SIZE)]
        dist.scatter(slots[LAST], None if RANK else slots)
        assert (slots[LAST] == RANK).all()
    flat = values(SIZE * 4)
    dist.reduce_scatter_single(flat[:4], flat)
    assert torch.equal(flat[:4], sum(values(SIZE, 4, rank=rank) for rank in range(SIZE))[RANK])
    with torch.inference_mode():
        x = values(4, 3)
        assert torch.equal(dist.all_reduce(x, async_op=True).get_future().wait()[0], total)


@check_if_shared
def an_asynchronous_call_does_not_wait():
    """The last rank joins each collective only after a message that the first sends after it."""
    x, y, token = values(3), values(3), torch.zeros(1)
    if RANK == LAST:
        dist.recv(token, 0)
    works = [dist.all_reduce(x, async_op=True), dist.broadcast(y, 0, async_op=True)]
    parts = [torch.ones(1)] * SIZE
    works.append(dist.reduce_scatter(total := torch.zeros(1), parts, async_op=True))
    parts.clear()
    if RANK == 0:
        assert not works[0].is_completed()
        with pytest.raises(dist.DistBackendError, match="had not ended"):
            works[1].wait(timedelta(seconds=0.05))
        dist.send(token, LAST)
    dist.all_reduce(y)  # which comes after those
    assert all(work.is_completed() and work.is_success() for work in works)
    assert torch.equal(y, SIZE * values(3, rank=0))
    assert total.item() == SIZE

    def again(future):
        dist.all_reduce(future.value()[0])
        return future.value()[0]

    ones = dist.all_reduce(torch.ones(2), async_op=True).get_future().then(again).wait()
    assert ones.tolist() == [SIZE**2] * 2


@check_if_shared
def calls_that_disagree_raise_everywhere_and_write_nothing():
    odd, x = RANK == LAST, torch.ones(4)
    many = [torch.ones(4) for _ in range(SIZE)]
    calls = {
        "different calls": lambda: dist.barrier() if odd else dist.all_reduce(x),
        r"all_reduce\(max\)": lambda: dist.all_reduce(x, ReduceOp.MAX if odd else ReduceOp.SUM),
        "through Gloo": lambda: dist.all_reduce(x.to_sparse() if odd else x),
        r"\(3,\) torch.int64": lambda: dist.all_reduce(x[odd:].long(), ReduceOp.BXOR),
        f"dst={LAST}": lambda: dist.reduce(x.long(), RANK, ReduceOp.BOR),
        r"shape \(4,\)": lambda: dist.all_reduce(x[odd:]),
        f"src={LAST}": lambda: dist.broadcast(x, RANK),
        "expects 3 values": lambda: dist.broadcast(x[odd:], 0),
        "sends 4 of torch.int32": lambda: dist.broadcast(x.int() if odd else x, LAST),
        "for each of the": lambda: dist.all_gather(many[odd:], x + 1),
        "do not make a length": lambda: dist.all_to_all_single(x, x + 1, [5] * SIZE, [5] * SIZE),
        "overlaps itself": lambda: dist.all_reduce(x[:1].expand(4) if odd else x),
        "ranks made": lambda: (
            dist.all_reduce(x, ReduceOp.MIN if odd else ReduceOp.SUM, async_op=True)
            .get_future()
            .wait()
        ),
    }
    for message, call in calls.items():
        with pytest.raises(RuntimeError, match=message):
            call()
        assert all((each == 1).all() for each in (x, *many))
    dist.all_reduce(x)
    assert (x == SIZE).all()


@check
def subgroups_meet_by_themselves():
    groups = [dist.new_group(range(first, SIZE, 2)) for first in range(min(2, SIZE))]
    x, own = torch.tensor([RANK]), groups[RANK % 2]
    dist.all_reduce(x, group=own)
    assert x.item() == sum(range(RANK % 2, SIZE, 2))
    assert isinstance(own, _backend.ProcessGroupTowercore)
    dist.destroy_process_group(own)


def losses(wrap):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 8, sparse=wrap is not shard), nn.Linear(8, 9)).double()
    model, found = wrap(model), []
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    for _ in range(50):
        tokens = torch.randint(9, (SIZE, 4))
        tokens = tokens.ravel() if wrap is nn.Sequential else tokens[RANK]
        loss = nn.functional.cross_entropy(model(tokens), tokens)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        found.append(loss.detach())
    dist.all_reduce(found := torch.stack(found))
    return found / SIZE


def shard(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (SIZE,)))


@check
def fifty_steps_follow_one_processs_losses():
    def with_hook(model):
        model[0].sparse = False
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=False)
        model.register_comm_hook(None, default_hooks.allreduce_hook)
        return model

    want = losses(nn.Sequential)
    for wrap in (nn.parallel.DistributedDataParallel, with_hook, shard):
        before = len(SEEN)
        torch.testing.assert_close(losses(wrap), want)
        assert len(SEEN) - before > 50 or not IS_SHARED or SIZE == 1
    assert want[-1] < want[0] / 4


@check
def functional_collectives_and_the_ways_they_take():
    x, world, ways = values(SIZE, 2), dist.group.WORLD, {}
    calls = {
        "all_reduce": lambda group: functional.all_reduce(x, "sum", group),
        "broadcast": lambda group: functional.broadcast(x, LAST, group),
        "all_to_all": lambda group: functional.all_to_all_single(x, None, None, group),
        "reduce_scatter": lambda group: functional.reduce_scatter_single(x, "sum", 0, group),
        "all_gather": lambda group: functional.all_gather_single(x, 0, group),
    }
    for name, call in calls.items():
        before = len(SEEN)
        assert torch.equal(call(world) + 0, call(GLOO) + 0)
        ways[name] = len(SEEN) > before
    assert ways == dict.fromkeys(calls, IS_SHARED), ways


@check_if_shared
def the_memory_is_private_and_nameless():
    links = {path: os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()}
    own = [path.stat() for path, target in links.items() if "towercore-" in target]
    assert own
    assert mmap.PAGESIZE > 4096 or {each.st_size for each in own} >= {SIZE * 516 * 1024}
    assert all((each.st_mode & 0o777, each.st_nlink) == (0o600, 0) for each in own)


@check_if_shared
def a_timeout_ends_a_group_for_all():
    for timeout, own in [(0.3, None), (50, timedelta(seconds=0.3))]:
        group = dist.new_group(timeout=timedelta(seconds=50))
        group.set_timeout(timedelta(seconds=timeout))
        start = time.monotonic()
        dist.barrier(group, timeout=timedelta(seconds=50))
        if RANK == 0:
            with pytest.raises(dist.DistBackendError, match=r"timeout of 0\.3 s expired"):
                dist.barrier(group, timeout=own)
        dist.barrier()
        with pytest.raises(dist.DistBackendError, match=r"out of step|rank \d died or left"):
            [dist.barrier(group, timeout=timedelta(seconds=50)) for _ in range(2)]
        assert time.monotonic() - start < 40


for each in CHECKS:
    print(each.__name__, file=sys.stderr)
    each()
dist.destroy_process_group()
print(f"rank {RANK} passed, with {towercore.torch.__name__}", flush=True)

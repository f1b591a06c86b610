"""Counts what each collective sends between hosts, against the table in CONTRIBUTING.md."""

import math
from pathlib import Path

import numpy as np
from job import RANK, WORLD
from job import SIZE as H

import towercore as tc
from towercore.distribute.mpi._channel import Channel

RECORD_BYTES, HEADER_BYTES, CALLS = 432, 300, 10
operations = []


def count_operations(name):
    begin = getattr(Channel, name)
    setattr(Channel, name, lambda *arguments: operations.append(name) or begin(*arguments))


def counters():
    """The bytes and the packets that the mean host has sent."""
    folder = Path("/sys/class/net/eth0/statistics")
    own = [int((folder / name).read_text()) for name in ("tx_bytes", "tx_packets")]
    return np.array(own) / H


def table(ctx, x):
    """Each call, with its operations of MPI and the bytes that they carry for the mean host."""
    b, others = x.nbytes, (H - 1) / H
    is_whole = b <= 2**16 / H
    sliced = 2 + math.ceil(math.log(H, 4)), 2 * b * others
    return {
        "all_reduce": (lambda: ctx.all_reduce(x), *((2, (H - 1) * b) if is_whole else sliced)),
        "reduce_scatter": (lambda: ctx.reduce_scatter(x, 0), 2, b * others),
        "all_to_all": (lambda: ctx.all_to_all(x, 0, 0), 2, b * others),
        "all_gather": (lambda: ctx.all_gather(x, 0), 2, (H - 1) * b),
        "broadcast": (lambda: ctx.broadcast(x), 2, b * others),
        "shift": (lambda: ctx.shift(x), 2, b),
        "scan": (
            lambda: ctx.scan(x),
            *((2, (H - 1) * b * others) if is_whole else (4, 2 * b * others)),
        ),
    }


def tower(x, measured):
    ctx = tc.current_tower_context()
    for name, (call, num_operations, nbytes) in table(ctx, x).items():
        call(), call()  # The first calls may also describe the tree.
        operations.clear()
        before = counters()
        for _ in range(CALLS):
            call()
        counted = len(operations) / CALLS
        ctx.barrier()  # after which all has been sent
        measured[name] = counted, (counters() - before) / CALLS, num_operations, nbytes


count_operations("gather")
count_operations("swap")
with tc.mpi.MPIStrategy(devices=1) as strategy:
    for size in (256, 8 << 10, 256 << 10):
        measured = {}
        strategy.for_each_tower(tower, np.ones(size // 8), measured)
        for name, (counted, own, num_operations, nbytes) in measured.items():
            sent, packets = WORLD.allreduce(own)
            if size == 256:  # which the agreement carries
                num_operations, nbytes = 1, 0
                assert packets <= 2 * math.log2(H), (name, packets)
            want = nbytes + (H - 1) * RECORD_BYTES
            most = (1.5 if name == "broadcast" else 1.1) * want + packets * HEADER_BYTES
            assert counted == num_operations, (name, size, counted)
            assert want <= sent <= most, (name, size, sent, want)


def neighbours_only():
    """A fill sends one message to each of two neighbours, with nothing for the other hosts."""
    ctx = tc.current_tower_context()
    halos = ctx.plan_halos(fields := tuple(np.ones((3, 3, 20))), 1, boundary="wrap")
    halos.fill(fields)
    ctx.barrier()
    operations.clear()
    before = counters()
    for _ in range(100):
        halos.fill(fields)
    assert not operations
    return (counters() - before) * H / 100


with tc.mpi.MPIStrategy(devices=1) as strategy:
    ((sent, packets),) = strategy.for_each_tower(neighbours_only).values
    assert 1.9 <= packets <= 4, packets
    assert 2 * 3 * 160 <= sent <= 2 * 3 * 160 + packets * HEADER_BYTES, sent
print(f"rank {RANK} passed", flush=True)

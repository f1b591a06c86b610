"""Looks at the memory that ranks share, as Linux shows it."""

import os
from pathlib import Path

import numpy as np
from job import RANK, SIZE, WORLD

import towercore as tc
from towercore.distribute.mpi import _window
from towercore.distribute.mpi._channel import channel_of


def mapping_of(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(word, 16) for word in line.split()[0].split("-"))
        if start <= address < end:
            return end - start, line
    raise AssertionError(address)


def window_of(comm):
    assert tc.mpi.all_reduce(1, comm=comm) == SIZE
    return channel_of(comm).window


nbytes, line = mapping_of(window_of(WORLD).addresses[RANK])
assert nbytes <= SIZE * (790 + 32 * 65) * 1024, line
assert line.endswith("(deleted)"), line  # so no one can open it, and no ending leaves it behind

comms = [WORLD.Dup() for _ in range(4)]
assert [window_of(comm) is not None for comm in comms] == [True, True, False, False]
for _ in range(10):
    comms.pop(0).Free()
    comms.append(WORLD.Dup())
    window_of(comms[-1])
    assert len(_window._windows) == 3

for comm in comms:
    comm.Free()
statvfs = os.statvfs
os.statvfs = lambda path: os.statvfs_result((0,) * 10) if RANK else statvfs(path)
assert window_of(WORLD.Dup()) is None  # One rank has found /dev/shm full.
os.statvfs = lambda path: os.statvfs_result((1024,) * 4 + (1024 + SIZE * (790 + 200),) * 6)
comm = WORLD.Dup()
assert len(window_of(comm).free_rings) == 1


def all_with_all():
    """With one ring, three of a rank's four pipes to another must use messages."""
    ctx = tc.current_tower_context()
    x = np.full(1 + ctx.num_towers, ctx.tower_id)
    ctx.plan_ghosts(x, range(ctx.num_towers)).fill(x)
    assert x[1:].tolist() == list(range(ctx.num_towers))


with tc.mpi.MPIStrategy(comm, devices=2) as strategy:
    strategy.for_each_tower(all_with_all)
    assert not channel_of(comm).window.free_rings
assert len(window_of(comm).free_rings) == 1
print(f"rank {RANK} passed", flush=True)

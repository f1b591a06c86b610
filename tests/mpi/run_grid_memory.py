"""Asks Linux how much memory each operation on a grid takes. The argument is the array's side."""

import re
import sys
import threading
from pathlib import Path

import numpy as np
from job import RANK, SIZE, WORLD
from numpy.lib.format import open_memmap

import towercore as tc

SIDE, SLACK_BYTES = int(sys.argv[1]), 32 << 20
BLOCK_BYTES = 8 * SIDE**2 // SIZE


def private_bytes():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def with_growth(function, *args, **options):
    """The result, and the peak of memory that is no file's. Linux keeps no such peak itself."""
    tc.release_memory()
    samples, is_over = [private_bytes()], threading.Event()

    def watch():
        while not is_over.wait(0.001):
            samples.append(private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    result = function(*args, **options)
    is_over.set()
    return result, max(*samples, private_bytes()) - samples[0]


class Rows:
    """A store whose every read makes a new array."""

    shape, dtype = (SIDE, SIDE), np.dtype(float)

    def __getitem__(self, region):
        return np.add.outer(np.arange(SIDE)[region[0]], np.arange(SIDE)[region[1]] / SIDE)


with tc.mpi.MPIStrategy(devices=1) as strategy:
    u, growth = with_growth(strategy.shard, Rows(), halo=1)
    assert 0.9 * BLOCK_BYTES < growth < BLOCK_BYTES + SLACK_BYTES, growth
    u, growth = with_growth(u.reshard, 1, halo=1)
    assert 0.9 * BLOCK_BYTES < growth < BLOCK_BYTES + SLACK_BYTES, growth
    for name in ("x.npy", "out.npy") if RANK == 0 else ():
        open_memmap(name, "w+", float, u.shape)
    WORLD.Barrier()
    _, growth = with_growth(u.gather, open_memmap("x.npy", "r+"))
    assert growth < SLACK_BYTES, growth
    _, growth = with_growth(u.store, open_memmap("x.npy", "r+"))
    assert growth < SLACK_BYTES, growth
    _, growth = with_growth(tc.checkpoint.save, "u.safetensors", None, extra=u)
    assert growth < SLACK_BYTES, growth
    x, out = np.load("x.npy", "r"), open_memmap("out.npy", "r+")
    _, growth = with_growth(strategy.map_overlap, np.negative, x, 4, (0, 1), boundary=0, out=out)
    assert growth < SLACK_BYTES, growth
    assert np.array_equal(out[::97], -Rows()[::97, :])
    _, growth = with_growth(strategy.shard, x, 1)
    assert growth < BLOCK_BYTES + SLACK_BYTES, growth

    def with_rows():
        """A rank's rows, of which a few leave or are wanted."""
        ctx, count = tc.current_tower_context(), BLOCK_BYTES // 64
        x, to = np.ones((count, 8)), np.full(count, RANK)
        to[::100], wanted = (RANK + 1) % SIZE, np.arange(0, count, 100)
        _, growth = with_growth(ctx.route, x, to)
        assert 0.9 * BLOCK_BYTES < growth < 1.15 * BLOCK_BYTES + SLACK_BYTES, growth
        _, growth = with_growth(lambda: ctx.plan_ghosts(x, wanted).fill(x))
        assert growth < SLACK_BYTES, growth

    strategy.for_each_tower(with_rows)
print(f"rank {RANK} passed", flush=True)

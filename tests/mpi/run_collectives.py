"""Runs the checks of the collectives. The arguments are each rank's number of towers."""

import os
import sys

import mpi4py

mpi4py.rc.thread_level = "funneled"

import numpy as np  # noqa: E402
from job import RANK, SIZE, assert_same_bits  # noqa: E402
from support import collective_suite, reduction_bits  # noqa: E402
from support.strategy_suite import in_towers  # noqa: E402

import towercore as tc  # noqa: E402

COUNTS = [int(word) for word in sys.argv[1:] if word.isdigit()]


def all_reduce_adds_each_ranks_towers_and_then_the_ranks(strategy):
    """That order makes the bits, which therefore do not depend on the hosts or the transport."""
    for length in (3, 5_001, 400_001):
        values = [np.random.default_rng(t).standard_normal(length, "f") for t in range(sum(COUNTS))]
        ends = np.cumsum(COUNTS)
        want = tc.reduce([tc.reduce(values[b - n : b]) for n, b in zip(COUNTS, ends, strict=True)])
        got = in_towers(strategy, lambda ctx, xs: ctx.all_reduce(xs[ctx.tower_id]), values)
        assert_same_bits(got.values, (want,) * COUNTS[RANK])


with tc.mpi.MPIStrategy(devices=COUNTS[RANK], sequential="sequential" in sys.argv) as strategy:
    channel = strategy._channel
    if SIZE > 1 and not os.environ.get("MPIR_CVAR_NOLOCAL"):
        assert (channel.window is not None and channel.link.num_hosts == 1) == (
            "shared" in sys.argv
        )
    all_reduce_adds_each_ranks_towers_and_then_the_ranks(strategy)
    reduction_bits.assert_unchanged(strategy, COUNTS)
    if "long" in sys.argv:
        collective_suite.mixed_run(strategy, SIZE, 400)
    else:
        for check in collective_suite.CHECKS:
            check(strategy)
print(f"rank {RANK} passed", flush=True)

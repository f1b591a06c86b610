"""The collectives in every placement of towers, and what they take of the machine."""

import os
import re
from pathlib import Path

import pytest
from support.ranks import launch

HERE = Path(__file__).parent
ROUTES = {
    "shared": {},
    "messages": {"TOWERCORE_SHARED_MEMORY": "0"},
    "mixed": {"MPIR_CVAR_NUM_CLIQUES": "2"},  # which makes MPICH see two hosts
}

pytestmark = pytest.mark.timeout(300)
on_one_host = pytest.mark.skipif("MPIR_CVAR_NOLOCAL" in os.environ, reason="MPI sees many hosts")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(route, num_ranks, program, *arguments):
        if route == "mixed" and "TOWERCORE_TEST_MPIEXEC" in os.environ:
            pytest.skip("only MPICH can pretend that there are two hosts")
        if route != "shared" and "MPIR_CVAR_NOLOCAL" in os.environ:
            pytest.skip("every route is by messages here")
        for name, value in ROUTES[route].items():
            monkeypatch.setenv(name, value)
        status, output = launch(num_ranks, HERE / program, *arguments, cwd=tmp_path, seconds=250)
        assert status == 0, output
        assert all(f"rank {rank} passed" in output for rank in range(num_ranks)), output

    return run


@pytest.mark.parametrize(
    ("route", "towers"),
    [
        ("shared", "1 1"),
        ("messages", "2 1"),
        slow("mixed", "1 2 1"),
        slow("shared", "1"),
        slow("shared", "2 2 sequential"),
        slow("shared", "1 3 1"),
        slow("shared", "2 2 2 2"),
        slow("shared", "1 1 1 1 1 1 1"),
        slow("messages", "1 1"),
        slow("messages", "1 3 2 sequential"),
        slow("mixed", "1 1 1 1 1"),
        slow("mixed", "3 1 2 2"),
        slow("shared", "1 1 long"),
        slow("shared", "2 1 2 long"),
        slow("mixed", "1 2 1 1 long"),
    ],
)
def test_every_placement(route, towers, run):
    run(route, len(re.findall(r"\d+", towers)), "run_collectives.py", route, *towers.split())


@pytest.mark.parametrize(
    ("route", "towers"),
    [
        ("shared", "1 1"),
        slow("mixed", "1 2 1"),
        slow("messages", "1 1"),
        slow("shared", "3 1 2"),
        slow("messages", "2 2 sequential"),
    ],
)
def test_grids_in_every_placement(route, towers, run):
    run(route, len(re.findall(r"\d+", towers)), "run_grids.py", *towers.split())


@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="a sanitizer keeps freed memory")
@pytest.mark.parametrize(
    ("route", "side"),
    [
        slow("shared", 4096),
        slow("messages", 4096),
        pytest.param("shared", 13_000, marks=pytest.mark.huge),
    ],
)
def test_a_rank_holds_little_more_than_its_blocks(route, side, run):
    run(route, 2, "run_grid_memory.py", str(side))


def test_many_groups_may_send_before_the_one_that_a_rank_waits_for():
    program = """
import time
import towercore as tc

def meet(is_second_rank):
    ctx = tc.current_tower_context()
    pair, own_rank = ctx.split(ctx.local_id), ctx.split(is_second_rank)
    is_last = ctx.local_id == 79
    if is_second_rank and not is_last:
        own_rank.barrier()
        return pair.all_reduce(1)
    time.sleep(0.3 * is_last)
    total = pair.all_reduce(1)
    own_rank.barrier()
    return total

with tc.mpi.MPIStrategy(devices=80) as strategy:
    assert strategy.for_each_tower(meet, strategy.rank).values == (2,) * 80
"""
    status, output = launch(2, "-c", program, seconds=40)
    assert status == 0, output


@on_one_host
def test_shared_memory_is_small_private_and_nameless(run):
    run("shared", 2, "run_windows.py")


@on_one_host
def test_a_timeout_names_the_ranks_of_its_host_that_did_not_come():
    program = """
import time
from mpi4py import MPI
import towercore as tc

tc.mpi.all_reduce(1)
time.sleep(60 * (MPI.COMM_WORLD.rank == 1))
tc.mpi.all_reduce(1, timeout=0.3)
"""
    status, output = launch(3, "-c", program, seconds=40)
    assert status != 0
    assert " waited for rank 1 in all_reduce" in output, output


def test_a_value_that_one_rank_cannot_unpickle_fails_the_call_on_all():
    program = """
import pytest
import towercore as tc

class Awkward:
    def __reduce__(self):
        return int, ("no number",)

def step():
    ctx = tc.current_tower_context()
    pair = ctx.split(ctx.tower_id % 2)
    with pytest.raises(ValueError, match="no number"):
        ctx.all_gather_object(Awkward() if ctx.tower_id == 0 else None)
    return pair.all_reduce(1)

with tc.mpi.MPIStrategy(devices=2) as strategy:
    assert strategy.for_each_tower(step).values == (2, 2)
"""
    status, output = launch(2, "-c", program, seconds=40)
    assert status == 0, output

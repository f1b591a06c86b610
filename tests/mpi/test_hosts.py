"""Jobs on simulated hosts, which are network namespaces of this machine."""

import os
import shutil
import time
from pathlib import Path

import pytest
from support.ranks import launch

HERE = Path(__file__).parent

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(300),
    pytest.mark.skipif(
        not shutil.which("ip") or os.geteuid() != 0, reason="the hosts need iproute2 and root"
    ),
    pytest.mark.skipif(
        bool({"TOWERCORE_TEST_MPIEXEC", "MPIR_CVAR_NOLOCAL"} & set(os.environ)),
        reason="the hosts choose their own launcher and network",
    ),
]


def assert_passes(hosts, program, *arguments):
    status, output = launch(hosts, HERE / program, *arguments, seconds=250)
    assert status == 0, output
    assert all(f"rank {rank} passed" in output for rank in range(sum(hosts))), output


def test_every_collective_on_hosts_with_unequal_numbers_of_ranks():
    assert_passes([1, 3, 2], "run_collectives.py", "hosts", *"111111")


def test_grids_and_plans_on_hosts_with_unequal_numbers_of_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOWERCORE_TEST_EXAMPLES", "10")
    assert_passes([1, 2, 1], "run_grids.py", *"1121")


def test_reductions_keep_their_bits_on_more_hosts_than_one_step_joins():
    program = """
import towercore as tc
from support import reduction_bits

with tc.mpi.MPIStrategy(devices=1) as strategy:
    assert strategy._channel.link.num_hosts == 6
    reduction_bits.assert_unchanged(strategy, [1] * 7)
"""
    status, output = launch([1, 2, 1, 1, 1, 1], "-c", program)
    assert status == 0, output


def test_the_traffic_is_as_the_manual_says():
    assert_passes([1] * 4, "run_traffic.py")


@pytest.mark.parametrize("length", [1, 1_000_000])
def test_a_link_that_is_cut_ends_the_job_within_its_timeout(length):
    program = f"""
import subprocess, time
import numpy as np
import towercore as tc

def step(is_cut):
    ctx = tc.current_tower_context()
    ctx.all_reduce(np.ones({length}))
    if is_cut:
        print("cut at", time.monotonic(), flush=True)
        subprocess.Popen(["ip", "link", "set", "eth0", "down"])
    while True:
        ctx.all_reduce(np.ones({length}))

with tc.mpi.MPIStrategy(devices=1, timeout=3) as strategy:
    strategy.for_each_tower(step, strategy.rank == 3)
"""
    status, output = launch([1, 2, 1], "-W", "default", "-c", program)
    assert status != 0
    assert "TowerTimeoutError: the timeout of 3 s expired" in output, output
    assert time.monotonic() - float(output.split("cut at ")[1].split()[0]) < 3 + 5

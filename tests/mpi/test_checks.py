from pathlib import Path

import pytest
from support.faults import MOST_POINTS
from support.ranks import launch

PROGRAM = str(Path(__file__).with_name("run_checks.py"))


@pytest.mark.parametrize(
    ("num_ranks", "parts"),
    [
        (2, "strategy"),
        pytest.param(3, "functions", marks=pytest.mark.slow),
        pytest.param(1, "functions strategy", marks=pytest.mark.slow),
        (2, "functions"),
        pytest.param(3, "strategy", marks=pytest.mark.slow),
        pytest.param(4, "functions strategy", marks=pytest.mark.slow),
        pytest.param(5, "functions strategy", marks=pytest.mark.slow),
    ],
)
def test_every_check_passes_on_every_rank(num_ranks, parts, tmp_path):
    status, output = launch(num_ranks, PROGRAM, *parts.split(), cwd=tmp_path)
    assert status == 0, output
    assert all(f"rank {rank} passed" in output for rank in range(num_ranks)), output


@pytest.mark.parametrize("kind", ["KeyboardInterrupt", "MemoryError"])
@pytest.mark.parametrize("action", ["update", "save", "load", "caller", "tower"])
@pytest.mark.slow
@pytest.mark.timeout(1000)
def test_an_exception_at_any_line_on_one_rank(kind, action, tmp_path):
    program = str(Path(PROGRAM).with_name("run_faults.py"))
    # An attempt that stops keeps four of MPICH's 2,048 communicators for the rest of its job.
    per_job = 400
    for first in range(0, MOST_POINTS, per_job):
        end = min(first + per_job, MOST_POINTS)
        _, output = launch(
            2, program, kind, action, str(first), str(end), cwd=tmp_path, seconds=100 + end - first
        )
        assert all(f"rank {rank} passed" in output for rank in range(2)), output
        if f"passed {per_job} points" not in output:
            break


@pytest.mark.huge
def test_more_elements_than_an_mpi_count_can_hold():
    program = """
import numpy as np
import towercore as tc

values = np.ones(2**31 + 5, np.int8)
tc.mpi.all_reduce(values, out=values)
assert values.min() == values.max() == 2
"""
    status, output = launch(2, "-c", program)
    assert status == 0, output

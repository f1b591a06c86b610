"""Jobs that go wrong end with a message and a status, and leave no process behind."""

import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.ranks import launch

START = """
import os, signal, sys, threading, time
import numpy as np
import towercore as tc
from mpi4py import MPI

strategy = tc.mpi.MPIStrategy(devices=2)
rank = strategy.rank
open(f"{os.getpid()}.pid", "w").close()
MPI.COMM_WORLD.Barrier()

def step(action):
    if rank == 1:
        action()
    tc.current_tower_context().barrier()
"""

ENDINGS = {
    "a tower raises": ("strategy.for_each_tower(step, lambda: 1 / 0)", "ZeroDivisionError"),
    "a rank raises beside a live thread": (
        """
threading.Thread(target=time.sleep, args=(999,)).start()
1 / (rank - 1)
MPI.COMM_WORLD.Barrier()
""",
        "ZeroDivisionError",
    ),
    "a rank is killed": (
        "strategy.for_each_tower(step, lambda: os.kill(os.getpid(), signal.SIGKILL))",
        "(?i)killed|signal 9",
    ),
    "a rank exits": ("sys.exit() if rank else tc.mpi.all_reduce(1)", "rank 1 exited"),
    "a rank finalizes": ("MPI.Finalize() if rank else tc.mpi.all_reduce(1)", "rank 1 exited"),
    "one rank has no out for a leaf": (
        """
tree = [np.ones(2), None if rank else np.ones(2)]
try:
    tc.mpi.all_reduce(tree, out=tree)
except tc.InvalidArgumentError as error:
    if rank == 0 and tree[0][0] == 1:
        raise RuntimeError(f"nothing was written: {error}") from None
""",
        r"nothing was written: out at \[1\]",
    ),
    "the trees differ": ("tc.mpi.all_reduce({'w': np.ones(rank + 1)})", r"rank 1 at \['w'\]"),
    "a tower is stuck": (
        """
strategy = tc.mpi.MPIStrategy(devices=1, timeout=1)
strategy.for_each_tower(step, lambda: time.sleep(999))
""",
        "the timeout of 1 s expired",
    ),
    "a timeout is caught": (
        """
time.sleep(999 * rank)
try:
    tc.mpi.all_reduce(1, timeout=0.1)
except tc.TowerTimeoutError:
    try:
        tc.mpi.all_reduce(1)
    except tc.ContextError as error:
        print(error, flush=True)
""",
        "out of step for good.*all_reduce",
    ),
    "a wait is interrupted": (
        """
signal.signal(signal.SIGINT, signal.default_int_handler)
time.sleep(999 * rank)
threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
tc.mpi.all_reduce(1)
""",
        "KeyboardInterrupt",
    ),
}


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def assert_both_ranks_end(folder):
    pids = [path.stem for path in folder.glob("*.pid")]
    assert len(pids) == 2
    deadline = time.monotonic() + 20
    while any(map(is_running, pids)):
        assert time.monotonic() < deadline, "a rank was left behind"
        time.sleep(0.02)


@pytest.mark.parametrize("name", ENDINGS)
def test_the_job_ends(name, tmp_path):
    program, message = ENDINGS[name]
    status, output = launch(2, "-c", START + program, cwd=tmp_path)
    assert status != 0, output
    assert re.search(message, output), output
    assert_both_ranks_end(tmp_path)


EARLY = """
import glob, os, sys, time
import towercore as tc
{start}
open(f"{{os.getpid()}}.pid", "w").close()
while len(pids := sorted(glob.glob("*.pid"))) < 2:
    time.sleep(0.01)
if pids[0] == f"{{os.getpid()}}.pid":
    {ending}
{wait}
"""
STARTED = "from mpi4py import MPI"


@pytest.mark.parametrize(
    ("start", "ending", "wait", "expected", "message"),
    [
        ("", "1 / 0", "tc.mpi.all_reduce(1)", 1, "ZeroDivisionError"),
        (STARTED, "1 / 0", "MPI.COMM_WORLD.Barrier()", 1, "ZeroDivisionError"),
        ("", "sys.exit('no file')", "tc.mpi.all_reduce(1)", 1, "no file"),
        ("", "raise SystemExit(3)", "tc.mpi.all_reduce(1)", 3, ""),
        (STARTED, "sys.exit(3)", "MPI.COMM_WORLD.Barrier()", 3, ""),
        (STARTED, "exit('no file')", "MPI.COMM_WORLD.Barrier()", 1, "no file"),
        (STARTED, "raise SystemExit(3)", "tc.mpi.MPIStrategy()", None, "rank . exited"),
        (
            STARTED + "; c = MPI.COMM_WORLD.Dup()",
            "exit()",
            "tc.mpi.broadcast(1, comm=c)",
            1,
            "exited",
        ),
    ],
)
def test_a_rank_that_ends_before_its_first_call_ends_the_job(
    start, ending, wait, expected, message, tmp_path
):
    status, output = launch(
        2, "-c", EARLY.format(start=start, ending=ending, wait=wait), cwd=tmp_path
    )
    assert status != 0, output
    assert expected in (None, status), output
    assert re.search(message, output), output
    assert_both_ranks_end(tmp_path)


def test_an_exit_that_is_caught_or_made_by_a_thread_or_a_child_ends_nothing(tmp_path):
    program = """
try:
    sys.exit(2)
except SystemExit as error:
    assert error.code == 2
thread = threading.Thread(target=sys.exit, args=(2,))
thread.start()
thread.join()
import subprocess
assert subprocess.run([sys.executable, "-c", "import sys, towercore; sys.exit(4)"]).returncode == 4
assert tc.mpi.all_reduce(1) == 2
"""
    status, output = launch(2, "-c", START + program, cwd=tmp_path)
    assert status == 0, output
    assert "SystemExit" not in output
    assert "_Exit" not in output


@pytest.mark.parametrize("ending", ["time.sleep(0.3 * rank)", "MPI.Finalize()"])
def test_a_good_job_ends_quietly(ending, tmp_path):
    status, output = launch(2, "-c", START + ending, cwd=tmp_path)
    assert status == 0, output
    assert "towercore" not in output


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("time.sleep(0.3 * rank)", 0),
        ("sys.exit(3) if rank else MPI.COMM_WORLD.Barrier()", 3),
        ("if rank: raise SystemExit(3)\nMPI.COMM_WORLD.Barrier()", 3),
    ],
)
@pytest.mark.parametrize("runner", ["mpi4py", "mpi4py.run"])
def test_a_job_under_mpi4py_ends_with_the_programs_status(runner, ending, expected, tmp_path):
    status, output = launch(2, "-m", runner, "-c", START + ending, cwd=tmp_path)
    assert status == expected, output
    assert_both_ranks_end(tmp_path)


def test_import_does_not_start_mpi_and_the_error_says_what_to_install():
    program = """
import sys
hook = sys.excepthook
import towercore as tc
assert sys.excepthook is hook
assert set(tc.mpi.__all__) == {name for name in dir(tc.mpi) if not name.startswith("_")}
tc.mpi.MPIStrategy
assert "mpi4py" not in sys.modules
sys.modules["mpi4py"] = None
tc.mpi.all_reduce(1)
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=60
    )
    assert re.search(r"TowercoreError: .*towercore\[mpi\].*pip install mpich", done.stderr)

"""Runs programs under mpiexec, with a time limit. TOWERCORE_TEST_MPIEXEC names another launcher."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

TIME_LIMIT_SECONDS = 100
HOSTS = Path(__file__).parents[2] / ".ci" / "hosts"


def _launcher():
    if "TOWERCORE_TEST_MPIEXEC" in os.environ:
        return shlex.split(os.environ["TOWERCORE_TEST_MPIEXEC"])
    search = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    return [shutil.which("mpiexec", path=search) or pytest.fail("no mpiexec: pip install mpich")]


def launch(ranks, *arguments, cwd=None, seconds=TIME_LIMIT_SECONDS):
    """The job's status, and its output with its errors.

    `ranks` is their number, or a list with the number on each of some simulated hosts.
    """
    path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(path), "OPENBLAS_NUM_THREADS": "1"}
    env["HYDRA_IFACE"] = "lo"
    if isinstance(ranks, list):
        env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), env.get("PATH", "")])
        launcher = [sys.executable, HOSTS, ",".join(map(str, ranks))]
    else:
        launcher = [*_launcher(), "-n", str(ranks)]
    command = [*launcher, sys.executable, "-W", "error", *arguments]
    with tempfile.TemporaryFile("w+") as log:
        job = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env, cwd=cwd
        )
        try:
            status = job.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            job.terminate()  # which the launcher passes on to the ranks
            job.wait()
        log.seek(0)
        output = log.read()
    assert status is not None, f"the job hung:\n{output}"
    return status, output

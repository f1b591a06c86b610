import subprocess
import sys
from importlib.metadata import version

import pytest

import towercore as tc

SCRIPT = """
import os, signal, sys
import numpy as np

def settings():
    return (
        len(os.listdir("/proc/self/task")),
        os.sched_getaffinity(0),
        dict(os.environ),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        sys.excepthook,
        sys.getswitchinterval(),
        np.geterr(),
        float(np.float32(1e-40) * np.float32(1)),
        getattr(sys, "_is_gil_enabled", bool)(),
    )

before = settings()
import towercore
assert settings() == before
heavy = {"mpi4py", "safetensors", "threadpoolctl", "numpy.random", "torch"} & set(sys.modules)
assert not heavy, heavy
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_importing_starts_nothing_and_changes_nothing():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_version_is_the_packages():
    assert tc.__version__ == version("towercore")

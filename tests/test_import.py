import subprocess
import sys
from importlib.metadata import version

import pytest

import towercore as tc

SCRIPT = """
import ctypes, os, signal, sys
import numpy as np

def allocator():
    # The struct that PyDataMem_DefaultHandler, entry 306 of NumPy's C API, points at.
    pointer_in = ctypes.pythonapi.PyCapsule_GetPointer
    pointer_in.restype, pointer_in.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    table = pointer_in(np._core._multiarray_umath._ARRAY_API, None)
    handler = ctypes.cast(table, ctypes.POINTER(ctypes.POINTER(ctypes.py_object)))[306][0]
    return pointer_in(handler, b"mem_handler")

def settings():
    return (
        len(os.listdir("/proc/self/task")),
        os.sched_getaffinity(0),
        dict(os.environ),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        (sys.excepthook, sys.exit, exit),
        allocator(),
        sys.getswitchinterval(),
        np.geterr(),
        float(np.float32(1e-40) * np.float32(1)),
        getattr(sys, "_is_gil_enabled", bool)(),
    )

before, loaded = settings(), set(sys.modules)
import towercore
assert settings() == before
lazy = {"towercore.checkpoint", "towercore.grids", "towercore.mpi", "towercore.nn"}
assert not lazy & set(sys.modules)
slow = {"hashlib", "fractions", "decimal"} & set(sys.modules) - loaded
assert not slow, slow
assert set(towercore.__all__) <= set(dir(towercore))

from towercore import *
assert lazy <= set(sys.modules)
assert settings() == before
heavy = {"mpi4py", "safetensors", "threadpoolctl", "numpy.random", "numba", "torch"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""

FIRST_USE_IN_TOWERS = """
import sys
import towercore as tc

sys.setswitchinterval(1e-5)
uses = [lambda: tc.checkpoint.save, lambda: tc.nn.Adam, lambda: tc.mpi.MPIStrategy] * 2

def use():
    ctx = tc.current_tower_context()
    ctx.barrier()
    return uses[ctx.tower_id]()

with tc.MirroredStrategy(len(uses)) as strategy:
    assert list(strategy.for_each_tower(use).values) == [use() for use in uses]
"""


def run(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_importing_starts_nothing_and_changes_nothing():
    run(SCRIPT)


def test_towers_may_all_be_the_first_to_use_a_subpackage():
    run(FIRST_USE_IN_TOWERS)


def test_without_pytorch_its_layer_says_what_to_install():
    run(
        "import sys, pytest, towercore as tc\n"
        "sys.modules['torch'] = None\n"
        "assert 'torch' not in tc.__all__\n"
        "with pytest.raises(ImportError, match=r'pip install .towercore.torch.'):\n"
        "    tc.torch"
    )


def test_a_misspelt_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="'towercore' has no attribute 'checkpoints'"):
        tc.checkpoints  # noqa: B018


def test_the_version_is_the_packages():
    assert tc.__version__ == version("towercore")

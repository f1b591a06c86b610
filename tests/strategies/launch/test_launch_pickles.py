"""What `launch` sends arrives as it was, or is refused, and nothing starts MPI in the caller."""

import tempfile

import numpy as np
import pytest
from support.machines import run_python

import towercore as tc


def test_writes_to_a_memmap_and_its_views_reach_the_file(tmp_path):
    def write(whole, views):
        from mpi4py import MPI

        assert isinstance(whole, np.memmap)
        assert not views["frozen"].flags.writeable
        if MPI.COMM_WORLD.rank:
            whole[0, 0] = 1
            whole.flush()
            views["private"][...] = 9
        else:
            views["column"][:] = [4, 3, 2]

    path = tmp_path / "out.npy"
    whole = np.lib.format.open_memmap(path, "w+", float, (3, 4))
    views = {
        "column": np.asarray(whole)[::-1, 2],
        "frozen": np.load(path, mmap_mode="r"),
        "private": np.load(path, mmap_mode="c"),
    }
    tc.mpi.launch(write, whole, views, ranks=2, timeout=60)
    assert np.load(path).tolist() == [[1, 0, 2, 0], [0, 0, 3, 0], [0, 0, 4, 0]]


def test_a_writable_memmap_of_a_file_with_no_name_is_refused():
    with tempfile.TemporaryFile() as file:
        out = np.memmap(file, float, "w+", shape=3)
        with pytest.raises(tc.InvalidArgumentError, match=r"args .* file with no name"):
            tc.mpi.launch(len, out, ranks=1, timeout=60)


@pytest.mark.slow
def test_a_scripts_cached_functions_are_sent_and_what_goes_by_name_is_refused():
    run_python("""
import functools, pytest

@functools.cache
def fib(n):
    return n if n < 2 else fib(n - 1) + fib(n - 2)

class Table:
    @staticmethod
    @functools.lru_cache(3, typed=True)
    def kind(x):
        return type(x).__name__

def work():
    return fib(80), Table.kind(1), Table.kind(1.0), Table.kind.cache_info().maxsize

assert tc.mpi.launch(work, ranks=1, timeout=60) == [(23416728348467685, "int", "float", 3)]

class Named:
    def __reduce__(self):
        return "_run"

_run = Named()
with pytest.raises(tc.InvalidArgumentError, match="args cannot be sent.*_run"):
    tc.mpi.launch(id, _run, ranks=1, timeout=60)
""")


@pytest.mark.slow
def test_no_result_starts_mpi_in_the_caller():
    run_python("""
import pytest, sys

def blocks():
    with tc.mpi.MPIStrategy(devices=1) as strategy:
        return strategy.shard(np.arange(5))

def fail():
    from mpi4py import MPI
    raise MPI.Exception(MPI.ERR_ARG)

first, second = tc.mpi.launch(blocks, ranks=2, timeout=60)
assert (second.values[0].tolist(), second.slices) == ([3, 4], ((slice(3, 5),),))
with pytest.raises(tc.ContextError, match="only the blocks"):
    first.gather()
with pytest.raises(tc.InvalidArgumentError, match="would start MPI"):
    tc.mpi.launch(tc.mpi.MPIStrategy, ranks=1, timeout=60)
with pytest.raises(tc.TowercoreError, match="rank 0 failed with Exception"):
    tc.mpi.launch(fail, ranks=1, timeout=60)
assert "mpi4py.MPI" not in sys.modules
""")


def test_a_rank_that_returns_while_another_waits_is_reported():
    def total():
        from mpi4py import MPI

        return None if MPI.COMM_WORLD.rank else tc.mpi.all_reduce(1.0)

    with pytest.raises(tc.TowerMismatchError, match="rank 1 exited"):
        tc.mpi.launch(total, ranks=2, timeout=60)

"""Starts MPI on first use, waits for its requests, and ends the job when a rank cannot go on."""

import contextlib
import functools
import importlib
import os
import sys
import time
from typing import Any

from towercore.errors import TowercoreError

_EAGER_TESTS = 16  # before the first yield: enough for a peer that is already there
_YIELD_SECONDS = 2e-3  # longer than a chunk takes, so that a transfer does not sleep
_MAX_SLEEP_SECONDS = 2e-3
_REPORT_SECONDS = 0.2  # for the launcher to forward the tracebacks, before an abort cuts them off


@functools.cache
def library() -> Any:
    """The module ``mpi4py.MPI``. The first call starts MPI."""
    try:
        mpi = importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise TowercoreError(
            "tc.mpi needs mpi4py and an MPI library: pip install 'towercore[mpi]', and either "
            f"load your system's MPI or pip install mpich ({error})"
        ) from error
    previous, pid = sys.excepthook, os.getpid()

    def end_job(*exc_info: Any) -> None:
        try:
            previous(*exc_info)
        finally:
            if os.getpid() == pid and not hasattr(sys, "ps1"):
                abort()

    sys.excepthook = end_job
    return mpi


def is_running() -> bool:
    mpi = library()
    return bool(mpi.Is_initialized() and not mpi.Is_finalized())


def abort() -> None:
    """End all ranks, if there are others. An ordinary exit would wait for them for ever."""
    if is_running() and library().COMM_WORLD.Get_size() > 1:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        time.sleep(_REPORT_SECONDS)
        library().COMM_WORLD.Abort(1)


def completes(requests: list[Any], timeout: float | None) -> bool:
    """Wait as ``MPI_Waitall`` would, but open to signals, and leaving the core to other ranks."""
    test = library().Request.Testall
    for _ in range(_EAGER_TESTS):
        if test(requests):
            return True
    start = time.monotonic()
    while not test(requests):
        waited = time.monotonic() - start
        if timeout is not None and waited > timeout:
            return False
        if waited < _YIELD_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 32, _MAX_SLEEP_SECONDS))
    return True

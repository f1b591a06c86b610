"""Starts MPI on first use, and waits for its requests."""

import functools
import importlib
import time
from collections.abc import Callable
from typing import Any

from towercore import _process
from towercore._kernels.runtime.sync import yield_core
from towercore.errors import TowercoreError

_EAGER_TESTS = 16  # before the first yield: enough for a peer that is already there
_YIELD_SECONDS = 2e-3  # longer than a chunk takes, so that a transfer does not sleep
_MAX_SLEEP_SECONDS = 2e-3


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
    _process.watch_mpi(mpi)
    if mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1:
        _process.watch_exceptions()
    return mpi


def is_running() -> bool:
    mpi = library()
    return bool(mpi.Is_initialized() and not mpi.Is_finalized())


def pause_after(waited: float) -> float:
    """How long to sleep between looks, in a wait that has lasted this long."""
    return min(waited / 32, _MAX_SLEEP_SECONDS)


def completes(
    requests: list[Any], timeout: float | None, idle: Callable[[float], object] | None = None
) -> bool:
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
        if idle is not None:
            idle(waited)
        if waited >= _YIELD_SECONDS or not yield_core():
            time.sleep(pause_after(waited))
    return True

"""Starts MPI on first use, and waits for its requests."""

import functools
import importlib
import time
from collections.abc import Callable
from typing import Any

from towercore import _process
from towercore._kernels.runtime import yield_core
from towercore.errors import TowercoreError

_YIELD_SECONDS = 2e-3  # A wait yields its core between polls for this long, and then sleeps.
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
    """Whether MPI has been initialized, and not yet finalized."""
    mpi = library()
    return bool(mpi.Is_initialized() and not mpi.Is_finalized())


def pause_after(waited: float) -> float:
    """The seconds to sleep between polls, in a wait that has lasted `waited` seconds."""
    return min(waited / 32, _MAX_SLEEP_SECONDS)


def wait_until(test: Callable[[], bool], idle: Callable[[float], object] | None = None) -> None:
    """Poll until `test` is true. Unlike ``MPI_Wait``, this sees signals and shares its core."""
    start = time.monotonic()
    while not test():
        waited = time.monotonic() - start
        if idle is not None:
            idle(waited)
        if waited >= _YIELD_SECONDS or not yield_core():
            time.sleep(pause_after(waited))

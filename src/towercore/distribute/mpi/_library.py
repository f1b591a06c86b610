"""Starts MPI on first use, waits for its requests, and ends the job when a rank cannot go on."""

import contextlib
import functools
import importlib
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

from towercore._kernels.runtime.sync import yield_core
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
    end_job_on_uncaught_exception()
    _watch_runner()
    return mpi


_exit_statuses: list[object] = []


def _watch_runner() -> None:
    """``python -m mpi4py`` aborts the job if the program fails, and says so only in this call."""
    runner: Any = sys.modules.get("mpi4py.run")
    if runner is None:
        return
    set_abort_status = runner.set_abort_status

    def note_status(status: object) -> None:
        _exit_statuses.append(status.code if isinstance(status, SystemExit) else status)
        set_abort_status(status)

    runner.set_abort_status = note_status


def will_abort() -> bool:
    """Whether mpi4py is about to abort the job, which a wait for other ranks would hold up."""
    return any(status not in (None, 0) for status in _exit_statuses)


class _Hook:
    """A `sys.excepthook` that lets the previous one report, and then ends the job."""

    def __init__(self) -> None:
        self._previous, self._pid = sys.excepthook, os.getpid()

    def __call__(self, *exc_info: Any) -> None:
        try:
            self._previous(*exc_info)
        finally:
            if os.getpid() == self._pid and not hasattr(sys, "ps1"):
                abort()


def allow_early_messages() -> None:
    """This takes effect only if MPI has not started yet.

    libfabric's TCP provider stops reading from a rank once 64 of its messages have come before
    their receives. Each group can have one such, so a run with more groups could wait for ever.
    """
    os.environ.setdefault("FI_TCP_MAX_SAVED", "1000000")


def end_job_on_uncaught_exception() -> None:
    """This does not start MPI."""
    if not isinstance(sys.excepthook, _Hook):
        sys.excepthook = _Hook()


def is_running() -> bool:
    mpi = library()
    return bool(mpi.Is_initialized() and not mpi.Is_finalized())


def _let_output_through() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    time.sleep(_REPORT_SECONDS)


def abort() -> None:
    """End all ranks, if there are others. An ordinary exit would wait for them for ever."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not mpi.Is_initialized():
        # MPICH's launcher overlooks the status of a rank that never started MPI, but not a signal.
        if os.environ.get("PMI_SIZE", "1") != "1":
            _let_output_through()
            signal.raise_signal(signal.SIGKILL)
    elif not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1:
        _let_output_through()
        mpi.COMM_WORLD.Abort(1)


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

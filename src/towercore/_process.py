"""What importing towercore changes in the user's process.

Outside an MPI job it adds only a finder for the module names in stored pickles. In a rank, an
uncaught exception or a failing exit is made to end the whole job, because the other ranks would
otherwise wait for this one for ever.
"""

import atexit
import builtins
import contextlib
import functools
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

from towercore import _old_names

_T = TypeVar("_T")


def keeping_mask(function: Callable[[], _T]) -> _T:
    """Call `function`, and restore this thread's affinity mask if an OpenMP runtime changes it."""
    mask = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    try:
        return function()
    finally:
        if mask is not None and os.sched_getaffinity(0) != mask:
            os.sched_setaffinity(0, mask)


if TYPE_CHECKING:
    from towercore._kernels import runtime
else:
    # With OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY set, loading libgomp binds this thread.
    runtime = keeping_mask(lambda: importlib.import_module("towercore._kernels.runtime"))

RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
"""An MPI launcher sets one of these in each rank."""

_REPORT_SECONDS = 0.2  # for the launcher to forward the tracebacks, before an abort cuts them off
_rank_pid = os.getpid()
_abort_statuses: list[int] = []


def set_up() -> None:
    """Called once, by ``import towercore``."""
    if isa := os.environ.get("TOWERCORE_ISA"):
        try:
            runtime.select_isa(isa.strip().lower())
        except ValueError as error:
            raise ImportError(f"TOWERCORE_ISA: {error}") from None
    sys.meta_path.append(_old_names.Finder())
    if not any(name in os.environ for name in RANK_VARIABLES):
        return
    watch_exceptions()
    atexit.register(_publish_exit)
    sys.exit = _watched(sys.exit)
    for name in {"exit", "quit"} & vars(builtins).keys():
        setattr(builtins, name, _watched(getattr(builtins, name)))
    if os.environ.get("PMI_FD", "").isdecimal() and os.environ.get("PMI_SIZE") != "1":
        runtime.watch_launcher(int(os.environ["PMI_FD"]))


def _running_job() -> Any:
    """``mpi4py.MPI``, if MPI is running in this process and there are other ranks."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or os.getpid() != _rank_pid or not mpi.Is_initialized() or mpi.Is_finalized():
        return None
    return mpi if mpi.COMM_WORLD.Get_size() > 1 else None


def abort() -> None:
    """End all ranks now, if there are others."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    if mpi := _running_job():
        time.sleep(_REPORT_SECONDS)
        mpi.COMM_WORLD.Abort(1)
    runtime.ask_launcher_to_abort(1)


class _ExceptHook:
    """A `sys.excepthook` that lets the previous one report, and then ends the job."""

    def __init__(self) -> None:
        self._previous = sys.excepthook

    def __call__(self, *exc_info: Any) -> None:
        try:
            self._previous(*exc_info)
        finally:
            if not hasattr(sys, "ps1"):
                abort()


def watch_exceptions() -> None:
    """End the job on an uncaught exception, also if the program has since set a hook of its own."""
    if not isinstance(sys.excepthook, _ExceptHook):
        sys.excepthook = _ExceptHook()


class _Exit(SystemExit):
    """Python reads `code` with no frame running only when this has ended the program."""

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None and _running_job():
            from mpi4py.run import set_abort_status

            watch_mpi(_running_job())
            set_abort_status(value)  # mpi4py then aborts, once the exit handlers have run.
        return value


def _watched(exit_function: Callable[..., NoReturn]) -> Any:
    @functools.wraps(exit_function)
    def watched(*args: object, **keywords: object) -> NoReturn:
        try:
            exit_function(*args, **keywords)
        except SystemExit as plain:
            # On another thread it ends only that thread, and `threading` knows no subclass.
            if plain.code in (None, 0) or threading.current_thread() is not threading.main_thread():
                raise
            status = plain.args
        raise _Exit(*status)

    return watched


@functools.cache
def watch_mpi(mpi: Any) -> None:
    """Learn when mpi4py plans to abort at exit, as ``python -m mpi4py`` makes it after a failure.

    It has no public way to ask, so its private setter is wrapped.
    """
    set_abort_status = mpi._set_abort_status

    def note_status(status: int) -> None:
        _abort_statuses.append(status)
        set_abort_status(status)

    mpi._set_abort_status = note_status


def will_abort() -> bool:
    """Whether mpi4py is about to abort the job, which a wait for other ranks would hold up."""
    return any(_abort_statuses)


def _exit_name(mpi: Any, rank: int | None) -> str | None:
    """The name that tells of this rank's exit, or with None of any rank's.

    Jobs that share a name service have namespaces of their own, but a spawned job may not.
    """
    job = os.environ.get("PMIX_NAMESPACE", "")
    return None if mpi.Comm.Get_parent() else f"towercore-{job}-exit-{rank}"


def _publish_exit() -> None:
    """Leave word with MPI's name service, for ranks that have yet to meet this one.

    They have no communicator of towercore's own, and a message on the user's might be taken by the
    user's own receives.
    """
    mpi = _running_job()
    for rank in (mpi.COMM_WORLD.Get_rank(), None) if mpi and not will_abort() else ():
        with contextlib.suppress(mpi.Exception):  # Another rank was first, or there is no service.
            if name := _exit_name(mpi, rank):
                mpi.Publish_name(name, "exited")


def first_exited(mpi: Any, world_ranks: Iterable[int]) -> int | None:
    """The first of these ranks that is known to have exited."""

    def is_published(rank: int | None) -> bool:
        try:
            return bool((name := _exit_name(mpi, rank)) and mpi.Lookup_name(name))
        except mpi.Exception:
            return False

    return next(filter(is_published, world_ranks), None) if is_published(None) else None

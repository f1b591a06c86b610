"""Runs a function in new MPI ranks, for a caller that is not a rank itself.

The caller starts `_launch_supervisor`, which starts mpiexec, which starts `_launch_rank`. They
share a private folder:

settings, call      what the caller gives the others
stdout, stderr      named pipes that carry what the ranks print
log                 what the supervisor and mpiexec print
N.result            what the function returned on rank N
N.failure           the exception that it raised itself
N.echo              the exception that it raised because another rank had failed
N.status            how its process ended
N.segments          the files that its MPI library made in /dev/shm
ended               the supervisor's message on why the job did not start, or has ended
"""

import codecs
import contextlib
import json
import math
import os
import pickle
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from towercore import _checks
from towercore._process import RANK_VARIABLES
from towercore.devices._layout import usable_cores
from towercore.devices._machine import topology
from towercore.distribute._context import refuse_in_tower
from towercore.errors import ContextError, InvalidArgumentError, TowercoreError, TowerTimeoutError
from towercore.protocol.notes import summary_of
from towercore.strategies.launch import _launch_supervisor
from towercore.strategies.launch._launch_pickles import without_starting_mpi, write_call

_T = TypeVar("_T")

MAX_RANKS = 1024  # more than a machine has cores, and few enough to catch a mistaken count
_POLL_MILLISECONDS = 10
# After an echo, the caller waits this long for the original exception, which may have been caught.
_ECHO_SECONDS = 2.0
_PIPE_BYTES = 1 << 20  # the most that Linux lets a pipe hold, so one read empties it


def launch(
    fn: Callable[..., _T], *args: Any, ranks: int | None = None, timeout: float | None = None
) -> list[_T]:
    """Run ``fn(*args)`` in new MPI ranks on this machine, and return their results in order.

    It needs no ``if __name__`` guard, and works from a notebook. Each call starts new interpreters,
    so put a loop inside `fn`. MPI is running when `fn` starts, so `fn` may use mpi4py too, but the
    calling process does not start MPI.

    Parameters
    ----------
    fn : callable
        It may be a closure or a lambda. It travels by cloudpickle, as do `args` and the results,
        through a folder in ``TMPDIR`` that only you can read. What the script or notebook defines
        is sent, and other modules are imported. Instances of the classes that were sent can also
        pass between ranks.
    *args
        Every rank gets its own copy, except that an array which is mapped from a file, such as a
        `numpy.memmap`, is mapped from that file again, so that writes reach the file.
    ranks : int, optional
        From 1 to 1024, which may be more than the cores. The default is one for each usable core.
    timeout : float, optional
        Seconds for the whole call, the start of the ranks included.

    Returns
    -------
    list
        What `fn` returned on each rank.

    Raises
    ------
    Exception
        The first that a rank raises, with a note that gives the rank and its traceback, even while
        others wait for that rank. If it cannot be pickled, a `TowercoreError` describes it.
    TowerMismatchError
        If a rank returns while another waits for it in a call of towercore's.
    TowerTimeoutError
        If `timeout` expires. It names the ranks that had not returned.
    InvalidArgumentError
        If `fn`, an argument or a result cannot be pickled, if a writable memmap's file has no name,
        or if a result would start MPI in the caller, as an `MPIStrategy` would.
    TowercoreError
        If a rank is killed, crashes or exits; if mpi4py, MPI, mpiexec or cloudpickle is missing; or
        if mpiexec belongs to another MPI. A crash also prints the rank's Python stack.
    ContextError
        In a tower, or in a rank of any MPI job.

    Notes
    -----
    The ranks have the caller's `sys.path`, `sys.argv`, working folder, environment and CPUs, but
    not its interpreter options. Outside towers, each rank's BLAS starts its usual number of
    threads. What they print goes to the caller's `sys.stdout` and `sys.stderr`, in whole lines of
    up to 4 KiB. Their stdin is empty.

    It takes the first mpiexec of the same family as mpi4py's library: beside that library, in the
    environment's scripts folder, or on ``PATH``. ``TOWERCORE_MPIEXEC`` names another. Open MPI
    refuses root unless its ``OMPI_ALLOW_RUN_AS_ROOT`` variables are set.

    After a failure or Ctrl-C the ranks are killed at once, so their ``finally`` blocks do not run.
    However the call ends, even by ``SIGKILL`` to the caller, a supervising process kills the ranks
    and all that they started, and removes the folder and MPI's files in ``/dev/shm``. It needs
    Linux's ``/proc`` for that. Elsewhere, or if the supervisor is itself killed, mpiexec is asked
    to end the ranks.

    Examples
    --------
    >>> tc.mpi.launch(lambda x: float(tc.mpi.all_reduce(x)), 1.5, ranks=2)
    [3.0, 3.0]
    """
    _checks.function(fn, "fn")
    count = usable_cores() if ranks is None else _checks.between(ranks, 1, MAX_RANKS, "ranks")
    seconds = _checks.timeout(timeout)
    _refuse_in_job()
    deadline = time.monotonic() + (seconds or math.inf)

    with contextlib.ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix="towercore-"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        relays = [stack.enter_context(_Relay(folder, name)) for name in ("stdout", "stderr")]
        supervisor = stack.enter_context(_supervised(folder, count))
        write_call(folder / "call", fn, args)
        _tell(supervisor, _launch_supervisor.START)
        return _await_results(folder, count, supervisor, relays, deadline, seconds)


def _await_results(
    folder: Path,
    count: int,
    supervisor: "subprocess.Popen[bytes]",
    relays: list["_Relay"],
    deadline: float,
    seconds: float | None,
) -> list[Any]:
    """Forward what the ranks print until all have returned, or raise why they will not."""
    printing = select.poll()
    for relay in relays:
        printing.register(relay.descriptor, select.POLLIN)
    echo_deadline = math.inf
    while True:
        is_over = supervisor.poll() is not None or (folder / "ended").exists()
        if results := _outcome(folder, count):
            return results
        if echoes := _reports(folder, "echo"):
            echo_deadline = min(echo_deadline, deadline, time.monotonic() + _ECHO_SECONDS)
            if is_over or len(echoes) == count or time.monotonic() >= echo_deadline:
                raise _exception(echoes)
        elif is_over:
            raise TowercoreError(_why_ended(folder))
        elif time.monotonic() >= deadline:
            late = sorted(set(range(count)) - set(_reports(folder, "result")))
            doing = f"before ranks {late} had returned" if late else "while the ranks exited"
            raise TowerTimeoutError(f"the timeout of {seconds:g} s expired {doing}")
        printing.poll(_POLL_MILLISECONDS)
        for relay in relays:
            relay.forward()


def _refuse_in_job() -> None:
    refuse_in_tower("tc.mpi.launch")
    for name in RANK_VARIABLES:
        if name in os.environ:
            raise ContextError(
                f"tc.mpi.launch starts an MPI job, but was called inside a rank ({name} is set); "
                "call it from a process that was started without mpiexec, srun or launch"
            )


@contextlib.contextmanager
def _supervised(folder: Path, count: int) -> Iterator["subprocess.Popen[bytes]"]:
    """Start the supervisor. Leaving the block ends every process of the job, and waits for that."""
    settings = {
        "ranks": count,
        "rank_variables": RANK_VARIABLES,
        "caller": os.getpid(),
        "cpus": sorted(topology().cpus),
        "cwd": os.getcwd(),
        "path": [entry for entry in sys.path if isinstance(entry, str)],
        "argv": list(map(str, sys.argv)),
    }
    (folder / "settings").write_text(json.dumps(settings))
    with open(folder / "log", "ab") as log:
        supervisor = subprocess.Popen(
            [sys.executable, "-P", _launch_supervisor.__file__, folder],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ,  # This omits variables that an MPI library has set from C.
            start_new_session=True,  # so that it survives a signal to the caller's whole group
        )
    with supervisor:
        try:
            yield supervisor
        finally:
            _tell(supervisor, _launch_supervisor.STOP)
            if supervisor.wait() < 0:  # It was killed, and has left mpiexec in its group.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(supervisor.pid, signal.SIGTERM)
                _launch_supervisor.remove_segments(folder, set())


def _tell(supervisor: "subprocess.Popen[bytes]", command: bytes) -> None:
    assert supervisor.stdin is not None
    with contextlib.suppress(BrokenPipeError):
        supervisor.stdin.write(command)


class _Relay:
    """Copies a named pipe to the stream of that name in `sys`, which a notebook replaces."""

    def __init__(self, folder: Path, name: str) -> None:
        os.mkfifo(folder / name, 0o600)
        self._name = name
        # It is opened for writing too, so that a read never finds the end of the file.
        self.descriptor = os.open(folder / name, os.O_RDWR | os.O_NONBLOCK)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def __enter__(self) -> "_Relay":
        return self

    def __exit__(self, *exc_info: object) -> None:
        try:
            self.forward()
        finally:
            os.close(self.descriptor)

    def forward(self) -> None:
        try:
            text = self._decoder.decode(os.read(self.descriptor, _PIPE_BYTES))
        except BlockingIOError:
            return
        if (stream := getattr(sys, self._name)) is not None:
            encoding = getattr(stream, "encoding", None) or "utf-8"
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()


def _reports(folder: Path, kind: str) -> dict[int, Path]:
    """The files of one kind that the ranks have written, in order of rank."""
    names = [name for name in os.listdir(folder) if name.endswith(f".{kind}")]
    return dict(sorted((int(name.partition(".")[0]), folder / name) for name in names))


def _outcome(folder: Path, count: int) -> list[Any] | None:
    """The results, if all ranks have ended well. Raises if one has died or failed by itself."""
    statuses, results = _reports(folder, "status"), _reports(folder, "result")
    for rank, path in statuses.items():
        status = int(path.read_text())
        if status or rank not in results:
            when = "after" if rank in results else "before"
            how = _launch_supervisor.ending_of(status)
            raise TowercoreError(f"rank {rank} {how} {when} its function returned")
    if failures := _reports(folder, "failure"):
        raise _exception(failures)
    return list(map(_read_result, results, results.values())) if len(statuses) == count else None


def _exception(reports: dict[int, Path]) -> BaseException:
    rank = min(reports)
    with without_starting_mpi():
        error: BaseException = pickle.loads(reports[rank].read_bytes()).exception(rank)
    return error


def _why_ended(folder: Path) -> str:
    """The error message for a job that ended before any rank reported a failure."""
    ended, log = folder / "ended", folder / "log"
    reason = ended.read_bytes() if ended.exists() else b"the process that watches the ranks died"
    return (reason + b"\n" + log.read_bytes()).decode(errors="replace").strip()


def _read_result(rank: int, path: Path) -> Any:
    try:
        with open(path, "rb") as file, without_starting_mpi():
            return pickle.load(file)
    except Exception as error:
        message = f"the result of rank {rank} cannot be unpickled: {summary_of(error)}"
        raise InvalidArgumentError(message) from error

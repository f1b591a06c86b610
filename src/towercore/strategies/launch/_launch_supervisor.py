"""The process between `launch` and mpiexec. It clears up even if the caller is killed.

It is run by its path and does not import towercore, so that it starts quickly.
"""

import contextlib
import ctypes
import importlib
import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any

START, STOP = b"1", b"0"  # what the caller writes to this process's stdin

_POLL_SECONDS = 0.02
_PR_SET_CHILD_SUBREAPER = 36
# The files of shared memory that MPI libraries remove only in MPI_Finalize. The program's own files
# do not match.
_SEGMENT = re.compile(r"/dev/shm/(?:mpich_|ucx_shm_|vader_segment|sm_segment|osc_|open_mpi)\S*$")


class _SetupError(Exception):
    """Something is missing, and the message says what to install."""


def ending_of(status: int) -> str:
    """Describe an exit status of `subprocess`, for an error message."""
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def _mapped_files(pid: int) -> list[str]:
    try:
        lines = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes()).splitlines()
    except OSError:
        return []
    return [line[line.index("/") :] for line in lines if "/" in line]


def segments_of(pid: int) -> set[str]:
    """The MPI library's files in /dev/shm that a process has mapped or open."""
    paths = _mapped_files(pid)
    with contextlib.suppress(OSError):
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                paths.append(os.readlink(link))
    return set(filter(_SEGMENT.match, paths))


def _vendor() -> str:
    """Load mpi4py's MPI library without starting it, and return its name."""
    os.environ["MPI4PY_RC_INITIALIZE"] = "false"
    for module, remedy in [
        ("mpi4py", "mpi4py: pip install 'towercore[mpi]'"),
        ("mpi4py.MPI", "an MPI library: pip install mpich, or load your system's MPI"),
    ]:
        try:
            loaded = importlib.import_module(module)
        except (ImportError, RuntimeError) as error:
            raise _SetupError(f"tc.mpi.launch needs {remedy} ({error})") from error
    return str(loaded.get_vendor()[0])


def _version_of(mpiexec: str) -> str:
    asked = subprocess.run([mpiexec, "--version"], stdin=subprocess.DEVNULL, capture_output=True)
    return asked.stdout.decode(errors="replace")


def _is_open_mpi(version: str) -> bool:
    return "Open MPI" in version or "OpenRTE" in version


def find_mpiexec(vendor: str, folders: list[str]) -> tuple[str, str]:
    """The first launcher in these folders that suits the library, and its version."""
    if chosen := os.environ.get("TOWERCORE_MPIEXEC"):
        if not (path := shutil.which(chosen)):
            raise _SetupError(f"TOWERCORE_MPIEXEC must name a program, got {chosen!r}")
        return path, _version_of(path)
    # Debian installs its MPI libraries side by side, and gives each launcher a suffix.
    suffix = ".openmpi" if _is_open_mpi(vendor) else ".mpich"
    others = []
    # Open MPI takes the folder above its launcher's as its prefix, and refuses the one above /bin.
    for folder in dict.fromkeys(map(os.path.realpath, folders)):
        for name in ("mpiexec" + suffix, "mpiexec"):
            if path := shutil.which(name, path=folder):
                version = _version_of(path)
                if _is_open_mpi(version) == _is_open_mpi(vendor):
                    return path, version
                others.append(f"; {path} belongs to another MPI")
    raise _SetupError(
        f"tc.mpi.launch needs the mpiexec of {vendor}, which mpi4py uses: put it on PATH, name it "
        f"in TOWERCORE_MPIEXEC, or pip install mpich{''.join(others)}"
    )


def _start(
    folder: Path, settings: dict[str, Any], mpiexec: str, version: str, env: dict[str, str]
) -> "subprocess.Popen[bytes]":
    """Start mpiexec, with options that keep all ranks on this machine, even in a batch job."""
    count, options = settings["ranks"], []
    env["OMPI_MCA_orte_tmpdir_base"] = env["PRTE_MCA_prte_tmpdir_base"] = str(folder)
    if _is_open_mpi(version):
        options = ["--host", f"localhost:{count}", "--oversubscribe", "--bind-to", "none"]
        # It is told of a slot for each rank, so it cannot see that they outnumber the CPUs.
        if count > len(settings["cpus"]):
            env.setdefault("OMPI_MCA_mpi_yield_when_idle", "1")
    elif "HYDRA" in version:
        options = ["-launcher", "fork", "-hosts", "localhost"]
    program = [sys.executable, "-P", str(Path(__file__).with_name("_launch_rank.py")), str(folder)]
    command = [mpiexec, *options, "-n", str(count), *program]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=env)


def _descendants() -> list[int]:
    """The ids of all processes that descend from this one, parents first."""
    children: dict[int, list[int]] = {}
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            parent = int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(entry.name))
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def _signal_all(pids: list[int], number: int) -> list[int]:
    """Send a signal to some processes, and return those that it reached."""
    reached = []
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
            reached.append(pid)
    return reached


def _end_job(job: "subprocess.Popen[bytes]", folder: Path) -> None:
    """Kill all that descends from this process, and remove the shared memory that MPI had."""
    segments: set[str] = set()
    # They are stopped first, so that none makes a segment after its segments have been listed.
    while pids := _signal_all(_descendants(), signal.SIGSTOP):
        segments.update(*map(segments_of, pids))
        for pid in _signal_all(pids, signal.SIGKILL):
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)  # Parents come first, so each is by now this process's child.
    job.terminate()  # Where there is no /proc, mpiexec ends the ranks.
    job.wait()
    remove_segments(folder, segments)


def remove_segments(folder: Path, others: set[str]) -> None:
    """Remove `others`, and the segments that the ranks listed, since some may already be dead."""
    listed = [name for path in folder.glob("*.segments") for name in path.read_text().split()]
    for segment in others.union(listed):
        with contextlib.suppress(OSError):
            os.unlink(segment)


def _next_command(caller: int, job: "subprocess.Popen[bytes] | None" = None) -> bytes | None:
    """Wait for the caller's command. Returns `STOP` if the caller dies, and None if `job` ends."""
    # A child that the caller forked may hold the pipe open, so the parent's id is checked too.
    while os.getppid() == caller:
        if select.select([0], [], [], _POLL_SECONDS)[0]:
            return os.read(0, 1) or STOP
        if job is not None and job.poll() is not None:
            return None
    return STOP


def _supervise(folder: Path, settings: dict[str, Any]) -> str | None:
    """Run the job. Returns why it is over, unless the caller has ended it."""
    env = dict(os.environ)
    vendor = _vendor()
    libraries = [Path(path) for path in _mapped_files(os.getpid()) if "/libmpi." in path]
    folders = [str(path.parent.parent / "bin") for path in libraries]
    folders += [sysconfig.get_path("scripts"), *os.get_exec_path()]
    mpiexec, version = find_mpiexec(vendor, folders)
    if _next_command(settings["caller"]) != START:
        return None
    job = _start(folder, settings, mpiexec, version, env)
    try:
        if _next_command(settings["caller"], job) is not None:
            return None
        return f"{mpiexec} {ending_of(job.returncode)} before the ranks had finished"
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _end_job(job, folder)


def _main(folder: Path) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("it was sent SIGTERM"))
    settings = json.loads((folder / "settings").read_text())
    sys.path[:] = settings["path"]
    try:
        if sys.platform == "linux":
            # Orphans become children of this process, so that none escapes `_end_job`.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
            os.sched_setaffinity(0, settings["cpus"])  # The calling thread may have been pinned.
        reason = _supervise(folder, settings)
    except (_SetupError, OSError, SystemExit) as error:
        is_setup = isinstance(error, _SetupError)
        reason = str(error) if is_setup else f"the process that watches the ranks failed: {error}"
    if reason is not None:
        (folder / "ended.draft").write_bytes(os.fsencode(reason))
        (folder / "ended.draft").rename(folder / "ended")
        while _next_command(settings["caller"]) != STOP:
            pass
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))

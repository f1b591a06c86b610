"""`tc.mpi.launch` gives results or a clear error, and leaves no process and no file behind."""

import contextlib
import io
import os
import signal
import stat
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import towercore as tc
from towercore.devices._layout import usable_cores
from towercore.strategies.launch._launch_supervisor import find_mpiexec

pytestmark = [
    pytest.mark.timeout(60),
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
]

WAITING_CALLER = """
import os, signal, subprocess, time
import towercore as tc

def wait():
    from mpi4py import MPI
    subprocess.Popen(["sleep", "999"], start_new_session=True)
    MPI.COMM_WORLD.Barrier()
    if MPI.COMM_WORLD.rank == 0:
        print(*(line.split()[-1] for line in open("/proc/self/maps") if "/dev/shm/" in line))
    time.sleep(999)

signal.signal(signal.SIGINT, signal.default_int_handler)
tc.mpi.launch(wait, ranks=2)
"""

SCRIPT = """
import dataclasses, os, sys
import towercore as tc
import neighbour

@dataclasses.dataclass
class Point:
    x: int

    def scaled(self):
        return self.x * scale

class Refusal(Exception):
    pass

def work(point):
    assert sys.stdin.read() == ""
    with tc.mpi.MPIStrategy(devices=1) as strategy:
        gather = lambda: tc.current_tower_context().all_gather_object([point, Refusal()])
        (both,) = strategy.for_each_tower(gather).values
    assert [list(map(type, each)) for each in both] == [[Point, Refusal]] * 2
    return Point(point.scaled() + neighbour.offset()), os.getcwd(), sys.argv[1:]

def refuse():
    raise Refusal("no")

print("started")
scale = 2
assert tc.mpi.launch(work, Point(3), ranks=2) == [(Point(7), os.getcwd(), ["a b"])] * 2
scale = 5
assert Point(1).scaled() == 5
assert "mpi4py" not in sys.modules
print(input())
try:
    tc.mpi.launch(refuse, ranks=1)
except Refusal:
    print("caught")
    raise
"""


def world():
    from mpi4py import MPI

    return MPI.COMM_WORLD


def named_segments(pid="self"):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return [line.split()[-1] for line in lines if line.split()[-1].startswith("/dev/shm/")]


def processes_of(folder):
    """Those that were started with this TMPDIR."""
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if b"TMPDIR=" + bytes(folder) in (entry / "environ").read_bytes():
                found.append(int(entry.name))
    return found


def existing(paths):
    return [path for path in paths if path.startswith("/") and os.path.exists(path)]


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    """The folder for temporary files, which also marks the test's processes."""
    folder = tmp_path / "temporary $(files); 'here'"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("HYDRA_IFACE", "lo")
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Ranks cannot import it.
    yield folder
    assert processes_of(folder) == []
    assert list(folder.iterdir()) == []


def program(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_a_closure_runs_on_more_ranks_than_cores_and_results_come_in_order():
    count, base = min(usable_cores() + 1, 5), 100

    def work(text):
        total = tc.mpi.all_reduce(np.array(base + world().rank))
        return world().rank, int(total), text

    total = base * count + sum(range(count))
    expected = [(rank, total, "$(exit); 'a' \0") for rank in range(count)]
    assert tc.mpi.launch(work, "$(exit); 'a' \0", ranks=count) == expected


def test_each_core_gets_a_rank_that_may_use_all_cores_even_from_a_device_scope():
    cpus = os.sched_getaffinity(0)
    with tc.device(min(tc.list_devices(), key=lambda device: len(device.cpus))):
        assert tc.mpi.launch(os.sched_getaffinity, 0) == [cpus] * usable_cores()


def test_large_arrays_travel_through_a_private_folder(temporary):
    def work(array):
        array += world().rank
        return array, [stat.S_IMODE(path.stat().st_mode) for path in temporary.glob("towercore-*")]

    array = np.arange(1 << 22)
    for rank, (result, modes) in enumerate(tc.mpi.launch(work, array, ranks=2)):
        assert np.array_equal(result, array + rank)
        assert result.flags.writeable
        assert modes == [0o700]


@pytest.mark.parametrize(
    "start",
    [["script.py"], pytest.param(["-c", SCRIPT], marks=pytest.mark.slow)],
    ids=["file", "-c"],
)
@pytest.mark.slow
def test_a_script_without_a_guard(start, tmp_path):
    folder = tmp_path / "my work"
    folder.mkdir()
    (folder / "script.py").write_text(SCRIPT)
    (folder / "neighbour.py").write_text("def offset(): return 1")
    result = subprocess.run(
        [sys.executable, "-W", "error", *start, "a b"],
        cwd=folder,
        env={**os.environ, "PATH": os.defpath},
        input="typed\n",
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout) == (1, "started\ntyped\ncaught\n"), result.stderr
    assert "Refusal: no\nRaised on rank 0" in result.stderr


def test_what_ranks_print_reaches_replaced_streams_in_whole_lines():
    def work():
        for _ in range(2000):
            print("rank", world().rank, "é" * 40)
        os.write(2, b"raw \xff\n")
        world().Barrier()
        if world().rank == 0:
            print("last words", end="")
            raise KeyError

    out, err = io.StringIO(), io.TextIOWrapper(io.BytesIO(), "ascii")
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err), pytest.raises(KeyError):
        tc.mpi.launch(work, ranks=2)
    lines = [f"rank {rank} {'é' * 40}" for rank in (0, 1) for _ in range(2000)]
    assert sorted(out.getvalue().splitlines()) == ["last words", *lines]
    assert err.buffer.getvalue().count(b"raw \\ufffd\n") == 2


def test_an_exception_comes_with_its_traceback_while_others_wait():
    def divide():
        try:
            {}["cause"]
        except KeyError:
            raise ZeroDivisionError(named_segments()) from sys.exception()

    with pytest.raises(ZeroDivisionError) as caught:
        tc.mpi.launch(lambda: divide() if world().rank else world().Barrier(), ranks=2)
    (note,) = caught.value.__notes__
    assert note.startswith("Raised on rank 1")
    assert "in divide" in note
    assert "KeyError: 'cause'" in note
    assert existing(caught.value.args[0]) == []


@pytest.mark.parametrize("is_caught", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_cause_is_preferred_to_its_echo(is_caught):
    def work():
        rank = world().rank
        try:
            with tc.mpi.MPIStrategy(devices=1) as strategy:
                strategy.for_each_tower(lambda: 1 / (rank - 1))
        except ZeroDivisionError as error:
            error.reporter = rank
            time.sleep(rank * (999 if is_caught else 0.2))
            raise

    with pytest.raises(ZeroDivisionError) as caught:
        tc.mpi.launch(work, ranks=2)
    assert caught.value.reporter == (0 if is_caught else 1)


class Unreadable:
    def __reduce__(self):
        return int, ("unreadable",)


def raise_unpicklable():
    raise ValueError("held", threading.Lock())


ENDINGS = {
    "killed": (lambda: signal.raise_signal(signal.SIGKILL), "rank 1 was killed by signal 9"),
    "segfault": (lambda: signal.raise_signal(signal.SIGSEGV), "rank 1 was killed by signal 11"),
    "sys.exit": (lambda: sys.exit(0), "rank 1 failed with SystemExit: 0"),
    "os._exit": (lambda: os._exit(0), "rank 1 exited with status 0 before its function returned"),
    "abort": (lambda: world().Abort(7), "exited with status 7"),
    "unpicklable exception": (raise_unpicklable, "rank 1 failed with ValueError: .*held"),
    "unpicklable result": (threading.Lock, "the result of rank 1 cannot be sent back.*lock"),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_a_rank_that_ends_badly_is_named(name, tmp_path):
    action, message = ENDINGS[name]

    def work():
        (tmp_path / f"{world().rank}.segments").write_text(" ".join(named_segments()))
        world().Barrier()
        return action() if world().rank else world().Barrier()

    with pytest.raises(tc.TowercoreError, match=message):
        tc.mpi.launch(work, ranks=2)
    for path in tmp_path.glob("*.segments"):
        assert existing(path.read_text().split()) == []


def test_a_result_that_cannot_be_unpickled():
    with pytest.raises(tc.TowercoreError, match="the result of rank 0 cannot be unpickled"):
        tc.mpi.launch(Unreadable, ranks=1)


def test_a_rank_may_not_launch_and_what_it_starts_ends_with_it():
    def work():
        os.system("setsid sleep 999 &")
        try:
            tc.mpi.launch(int)
        except tc.ContextError as error:
            return str(error)

    assert "inside a rank" in tc.mpi.launch(work, ranks=1)[0]


def test_a_tower_may_not_launch():
    with tc.MirroredStrategy(1) as strategy, pytest.raises(tc.ContextError, match="inside tower"):
        strategy.for_each_tower(lambda: tc.mpi.launch(int))


@pytest.mark.parametrize("seconds", [0.001, 1])
def test_a_timeout(seconds):
    def work():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(999)

    with pytest.raises(tc.TowerTimeoutError, match=rf"{seconds} s expired before ranks \[0, 1\]"):
        tc.mpi.launch(work, ranks=2, timeout=seconds)


@pytest.mark.slow
def test_a_timeout_at_any_stage_of_the_start_leaves_no_segment(temporary):
    seen, done = set(), threading.Event()

    def watch():
        while not done.wait(0.005):
            for pid in processes_of(temporary):
                with contextlib.suppress(OSError):
                    seen.update(named_segments(pid))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        for seconds in np.arange(0.1, 2, 0.1):
            with pytest.raises(tc.TowerTimeoutError):
                tc.mpi.launch(time.sleep, 999, ranks=3, timeout=seconds)
            assert processes_of(temporary) == []
    finally:
        done.set()
        watcher.join()
    assert existing(seen) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "sigkill"])
@pytest.mark.slow
def test_the_job_ends_with_its_caller(number, temporary):
    with subprocess.Popen(
        [sys.executable, "-c", WAITING_CALLER],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as caller:
        try:
            segments = caller.stdout.readline().split()
            assert len(processes_of(temporary)) > 4
        finally:
            os.killpg(caller.pid, number)
        assert ("KeyboardInterrupt" in caller.stderr.read()) == (number == signal.SIGINT)
    while number == signal.SIGKILL and processes_of(temporary):
        time.sleep(0.02)
    assert existing(segments) == []


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["sigterm", "sigkill"])
def test_the_job_ends_with_its_supervisor(number, temporary, tmp_path):
    def work():
        (tmp_path / f"{world().rank}.segments").write_text(" ".join(named_segments()))
        world().Barrier()
        for pid in processes_of(temporary) if world().rank == 0 else []:
            if b"_launch_supervisor" in Path(f"/proc/{pid}/cmdline").read_bytes():
                os.kill(pid, number)
                break
        time.sleep(999)

    with pytest.raises(tc.TowercoreError, match="the process that watches the ranks"):
        tc.mpi.launch(work, ranks=2)
    while number == signal.SIGKILL and processes_of(temporary):
        time.sleep(0.02)
    for path in tmp_path.glob("*.segments"):
        assert existing(path.read_text().split()) == []


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([3], {}, "fn must be a function"),
        ([int], {"ranks": 0}, "ranks must be from 1 to 1024, got 0"),
        ([int], {"ranks": 1025}, "ranks must be from 1 to 1024"),
        ([int], {"ranks": 2.0}, "ranks must be an integer"),
        ([int], {"ranks": True}, "ranks must be an integer"),
        ([int], {"timeout": 0}, "timeout must be more than 0"),
        ([int], {"timeout": "1"}, "timeout must be a finite real number"),
        ([int, threading.Lock()], {}, "args cannot be sent to the ranks.*lock"),
        ([threading.Lock().acquire], {}, "fn cannot be sent to the ranks.*lock"),
    ],
)
def test_bad_arguments_are_refused(arguments, options, message):
    with pytest.raises(tc.InvalidArgumentError, match=message):
        tc.mpi.launch(*arguments, **options)


def test_missing_cloudpickle(monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    with pytest.raises(tc.TowercoreError, match=r"needs cloudpickle: pip install 'towercore\[mpi"):
        tc.mpi.launch(int)


def test_missing_mpi4py(monkeypatch, tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ModuleNotFoundError('mpi4py')")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(tc.TowercoreError, match=r"needs mpi4py: pip install 'towercore\[mpi"):
        tc.mpi.launch(int)


def test_a_missing_mpi_library(monkeypatch, tmp_path):
    monkeypatch.setenv("MPI4PY_LIBMPI", str(tmp_path / "libmpi.so"))
    with pytest.raises(tc.TowercoreError, match="needs an MPI library: pip install mpich"):
        tc.mpi.launch(int)


def test_a_missing_mpiexec(monkeypatch, tmp_path):
    monkeypatch.setenv("TOWERCORE_MPIEXEC", str(tmp_path / "mpiexec"))
    with pytest.raises(tc.TowercoreError, match="TOWERCORE_MPIEXEC must name a program"):
        tc.mpi.launch(int)


def test_the_launcher_of_another_mpi_is_passed_over(tmp_path):
    open_mpi = program(tmp_path / "a/mpiexec", "echo 'mpiexec (OpenRTE) 4.1.4'")
    hydra = program(tmp_path / "b/mpiexec", "echo 'HYDRA build details:'")
    folders = [str(tmp_path / "a"), str(tmp_path / "b")]
    assert find_mpiexec("MPICH", folders)[0] == hydra
    assert find_mpiexec("Open MPI", folders[::-1])[0] == open_mpi
    (tmp_path / "bin").symlink_to("a")
    assert find_mpiexec("Open MPI", [str(tmp_path / "bin")])[0] == open_mpi
    with pytest.raises(Exception, match=r"needs the mpiexec of MPICH.*pip install mpich.*another"):
        find_mpiexec("MPICH", folders[:1])


def test_a_launcher_whose_ranks_do_not_find_each_other(monkeypatch, tmp_path):
    text = '[ "$1" = -n ] || exit; shift 2; "$@" & "$@"; wait'
    monkeypatch.setenv("TOWERCORE_MPIEXEC", program(tmp_path / "mpiexec", text))
    with pytest.raises(tc.TowercoreError, match=r"does not match mpi4py.*a world of size 1"):
        tc.mpi.launch(int, ranks=2)


def test_a_launcher_that_fails_is_quoted(monkeypatch, tmp_path):
    text = "echo no slots >&2; exit 3"
    monkeypatch.setenv("TOWERCORE_MPIEXEC", program(tmp_path / "mpiexec", text))
    with pytest.raises(tc.TowercoreError, match=r"mpiexec exited with status 3.*\nno slots"):
        tc.mpi.launch(int)

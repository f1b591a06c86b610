"""The kernels' helpers: when they run, and that no call depends on them or is harmed by a limit."""

import ctypes
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.machines import run_python

import towercore as tc
from towercore._kernels.exchange import Meeting
from towercore.devices._layout import usable_cores
from towercore.distribute._group import Group

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="asks Linux about threads"),
    pytest.mark.timeout(120),
]

KERNELS = Path(__file__).parents[3] / "src" / "towercore" / "_kernels"

EVERY_KERNEL = """
def every_kernel():
    a = np.arange(700 * 600, dtype=np.float32).reshape(700, 600) % 1000
    results = [tc.reduce([a.T.astype("f2")] * 9, "mean"), tc.reduce([a] * 70), tc.pack([a.T])[0][0]]
    results += tc.partition(a.astype("u1").T, 4, 1) + tc.partition(a.reshape(-1, 3), 3, 1)
    for batch in (1, 12):
        x = np.sin(a[: 40 * batch, :16]).reshape(40, batch, 16)
        cells = [tc.nn.LSTMCell("l", 128, projection=70), tc.nn.GRUCell("g", 128)]
        rnn = tc.nn.RNN("r", tc.nn.StackedCell("s", cells))
        (y, _), pullback = rnn.vjp(x)
        results += [y, *pullback(y)[1].values()]
    return [result.tobytes() for result in results]

tc.set_num_threads(1)
expected = every_kernel()
tc.set_num_threads(None)
"""


def with_every_kernel(code, **variables):
    run_python(f"exec({EVERY_KERNEL!r})\nif True:{code}", **variables)


def test_only_work_that_repays_it_wakes_a_helper():
    run_python("""
        tc.set_num_threads(2)
        pair, out = [np.ones(1 << 17, np.float32)] * 2, np.empty(1 << 17, np.float32)
        for _ in range(20):
            time.sleep(0.005)
            tc.reduce(pair, out=out)
        assert len(thread_ids()) == 1
        wait_for(lambda: [tc.reduce(pair, out=out) for _ in range(100)] and len(thread_ids()) == 2)
    """)


def test_idle_helpers_sleep_and_end_with_their_thread():
    run_python("""
        tc.set_num_threads(4)

        def work():
            run_kernel()
            settled.append(settled_threads(5))

        settled = []
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        assert settled
        settled_threads(1)
    """)


def test_a_forked_child_starts_its_own_helpers():
    with_every_kernel("""
        import signal
        tc.set_num_threads(4)
        every_kernel()
        child = os.fork()
        signal.alarm(60)
        assert every_kernel() == expected
        tc.release_memory()  # or the pool's thread would stay for ten seconds
        settled_threads(4)
        if child:
            assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.skipif(usable_cores() < 2, reason="needs two cores")
def test_helpers_that_lose_their_core_change_no_bit():
    with_every_kernel("""
        import subprocess, sys
        cpus = sorted(os.sched_getaffinity(0))[:2]
        os.sched_setaffinity(0, cpus)
        spin = "import time\\nend = time.time() + 60\\nwhile time.time() < end: pass"
        neighbour = subprocess.Popen([sys.executable, "-c", spin])
        try:
            os.sched_setaffinity(neighbour.pid, cpus[1:])
            for _ in range(15):
                assert every_kernel() == expected
        finally:
            neighbour.kill()
        assert all(os.sched_getaffinity(thread) == set(cpus) for thread in settled_threads(2))
    """)


@pytest.mark.parametrize("batch", [1, 8])
def test_one_thread_finishes_a_cell_whose_partners_never_come(small_thresholds, team_of, batch):
    rnn = tc.nn.RNN("rnn", tc.nn.GRUCell("gru", 100, reset_after=False))
    x = np.random.default_rng(0).standard_normal((9, batch, 5))

    def train():
        (y, _), pullback = rnn.vjp(x)
        return y, pullback(y)

    with team_of(1):
        expected = train()
    got, meeting = [], Meeting(Group(tuple(tc.simulated_devices(3)), None), 0, 3)
    meeting.perform(lambda *_: got.append(train()) or got, "train", None)
    np.testing.assert_equal(got, [expected])


@pytest.fixture
def round_upward():
    upward = {"x86_64": 0x800, "aarch64": 0x400000}[platform.machine()]
    libm = ctypes.CDLL("libm.so.6")
    yield lambda: libm.fesetround(upward)
    libm.fesetround(0)


def test_helpers_and_towers_take_the_callers_floating_point_mode(team_of, round_upward):
    pair = [np.ones(1 << 22, np.float32), np.full(1 << 22, 1e-20, np.float32)]
    with team_of(3), tc.MirroredStrategy(2) as strategy:

        def sums():
            return [tc.reduce(pair) for _ in range(5)] + [
                *strategy.for_each_tower(tc.reduce, pair).values
            ]

        assert all((total == 1).all() for total in sums())
        round_upward()
        assert all((total > 1).all() for total in sums())


def test_kernels_fit_a_small_stack():
    with_every_kernel("""
        threading.stack_size(max(64 << 10, os.sysconf("SC_THREAD_STACK_MIN")))
        got = []
        thread = threading.Thread(target=lambda: got.extend(every_kernel()))
        thread.start()
        thread.join()
        assert got == expected
    """)


@pytest.mark.parametrize("size", ["16K", "512M", "4000G"])
def test_any_openmp_stack_size(size):
    code = """
        tc.set_num_threads(4)
        assert every_kernel() == expected
        tc.release_memory()
        settled_threads(4)
    """
    with_every_kernel(code, OMP_STACKSIZE=size)


@pytest.mark.parametrize("megabytes", [0, 1, 2, 3, 4, 12, 400])
def test_a_limit_on_address_space_leaves_fewer_threads(megabytes):
    if "asan" in os.environ.get("LD_PRELOAD", ""):
        pytest.skip("the sanitizer itself needs address space")
    run_python(f"""
        import resource
        tc.set_num_threads(64)
        x = np.arange(1 << 22, dtype=np.float32).reshape(2048, 2048) % 1000
        expected, out, flat = memoryview(x + x.T), np.empty_like(x), [x.ravel().copy()]
        transposed = memoryview(x.T.ravel())
        with open("/proc/self/statm") as statm:
            used = int(statm.read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        resource.setrlimit(resource.RLIMIT_AS, (used + (({megabytes} << 20) + 500_000), -1))
        for _ in range(3):
            out.fill(0), flat[0].fill(0)
            assert memoryview(tc.reduce([x, x.T], out=out)) == expected
            assert memoryview(tc.pack([x.T], out=flat)[0][0]) == transposed
    """)


@pytest.mark.parametrize("limit", [12, 16, 24])
def test_threads_that_race_for_the_last_room_under_a_limit(limit):
    run_python(f"""
        import resource
        if os.getuid() == 0:  # whom the limit does not bind
            os.setuid(54321)
        tc.set_num_threads(6)
        done = []

        def work():
            run_kernel()
            done.append(True)

        resource.setrlimit(resource.RLIMIT_NPROC, ({limit}, {limit}))
        for _ in range(40):
            started = []
            for thread in [threading.Thread(target=work) for _ in range(8)]:
                try:
                    thread.start()
                    started.append(thread)
                except RuntimeError:
                    pass
            for thread in started:
                thread.join()
            assert len(done) == len(started)
            done.clear()
        run_kernel()
    """)


@pytest.mark.parametrize("variables", [{"OMP_THREAD_LIMIT": "3"}, {"OMP_MAX_ACTIVE_LEVELS": "0"}])
def test_a_region_that_openmp_makes_smaller(variables):
    code = """
        tc.set_num_threads(6)
        assert every_kernel() == expected
        wait_for(lambda: len(thread_ids()) <= int(os.environ.get("OMP_THREAD_LIMIT", 6)))
    """
    with_every_kernel(code, **variables)


def build_stress(folder, *flags):
    program = folder / "stress"
    names = "drivers/team drivers/lanes drivers/relay system/affinity system/crew system/event"
    sources = [
        KERNELS / f"{name}.c" for name in [*names.split(), "system/headroom", "system/region"]
    ]
    command = ["cc", "-O1", "-g", "-D_GNU_SOURCE", "-pthread", "-Wl,--wrap=pthread_create", *flags]
    command += [f"-I{KERNELS}", f"-I{KERNELS.parent / 'include'}", *sources]
    command += [Path(__file__).with_name("team_stress.c"), "-lm", "-o", program]
    subprocess.run(command, check=True, timeout=100)
    return program


def succeeds(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=100, check=False)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize("threads", ["0", "1", "2", "5", "held"])
def test_jobs_finish_however_few_threads_can_start(tmp_path, threads):
    # The runtime's own calls of pthread_create are counted only if it is linked statically.
    succeeds(build_stress(tmp_path, "-fopenmp", "-static"), threads)


@pytest.mark.slow
def test_the_team_is_clean_under_thread_sanitizer(tmp_path):
    # Older sanitizer runtimes cannot start under the wide address randomisation of newer kernels.
    program = build_stress(tmp_path, "-fsanitize=thread")
    succeeds("setarch", platform.machine(), "-R", program, "1000")

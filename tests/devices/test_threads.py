"""Kernel threads, in the environments that launchers and containers make."""

import os
import shutil
import sys

import pytest
from support.machines import run_python
from threadpoolctl import threadpool_info, threadpool_limits

import towercore as tc
from towercore.devices._layout import usable_cores

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="asks Linux about threads"),
    pytest.mark.skipif(usable_cores() < 2, reason="needs two cores"),
]


def test_set_num_threads_leaves_openmp_alone():
    default, libraries = tc.get_num_threads(), threadpool_info()
    try:
        tc.set_num_threads(default + 3)
        assert tc.get_num_threads() == default + 3
        assert threadpool_info() == libraries
    finally:
        tc.set_num_threads(None)
    assert tc.get_num_threads() == default


@pytest.mark.parametrize("count", [0, -1, 2.0, True, 10**6])
def test_bad_thread_counts(count):
    with pytest.raises(tc.InvalidArgumentError):
        tc.set_num_threads(count)


def test_threadpoolctl_limits_the_kernels():
    with threadpool_limits(1, "openmp"):
        assert tc.get_num_threads() == 1


@pytest.mark.parametrize("before", ["", "import threadpoolctl"])
def test_threadpoolctl_limits_only_the_calling_thread_and_only_for_a_while(before):
    code = """
        import sys
        from concurrent.futures import ThreadPoolExecutor
        from importlib.util import find_spec
        assert find_spec("threadpoolctl")
        import threadpoolctl
        assert type(threadpoolctl.__loader__) is type(tc.__loader__)

        with threadpoolctl.threadpool_limits(1):
            tc.set_num_threads(5)
            run_kernel()
            assert tc.get_num_threads() == len(thread_ids()) == 1
            assert ThreadPoolExecutor(1).submit(tc.get_num_threads).result() == 5
            with threadpoolctl.threadpool_limits(3):
                assert tc.get_num_threads() == 3
            assert tc.get_num_threads() == 1
        assert tc.get_num_threads() == 5
        with threadpoolctl.threadpool_limits(1, "blas"):
            assert tc.get_num_threads() == 5
        assert tc.get_num_threads() == 5
    """
    run_python(code, before=before, OMP_NUM_THREADS="1")


def test_the_count_follows_a_mask_that_widens_after_import():
    before = "import os; full = os.sched_getaffinity(0); os.sched_setaffinity(0, {min(full)})"
    code = f"""
        assert tc.get_num_threads() == 1
        os.sched_setaffinity(0, full)
        assert tc.get_num_threads() == {tc.get_num_threads()}
        run_kernel()
        assert len(thread_ids()) > 1
    """
    if "OMP_NUM_THREADS" in os.environ:
        pytest.skip("this process's count is not the default")
    run_python(code, before=before)


def test_the_default_obeys_a_quota():
    run_python("""
        from towercore.devices import _machine, _topology
        _topology.cpu_quota = lambda root: 0.5
        _machine._read()
        run_kernel()
        assert tc.get_num_threads() == len(thread_ids()) == 1
    """)


def test_omp_num_threads():
    code = """
        run_kernel()
        assert tc.get_num_threads() == len(thread_ids()) == 1
        tc.set_num_threads(2)
        run_kernel()
        assert len(thread_ids()) == 2
    """
    run_python(code, OMP_NUM_THREADS="1")


@pytest.mark.skipif(not shutil.which("taskset"), reason="needs taskset")
def test_taskset():
    cpu = max(os.sched_getaffinity(0))
    code = f"""
        assert [d.cpus for d in tc.list_devices() if d.cpus] == [({cpu},)] * 2
        run_kernel()
        assert tc.get_num_threads() == len(thread_ids()) == 1
    """
    run_python(code, launcher=["taskset", "-c", str(cpu)])


def test_devices_follow_a_mask_that_changes_after_import(cores):
    mask = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores[1].cpus)
    try:
        with tc.device("/cpu:0"):
            assert os.sched_getaffinity(0) == set(cores[1].cpus)
    finally:
        os.sched_setaffinity(0, mask)
    assert tc.list_devices()[:2] == cores


@pytest.mark.parametrize("name", ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"])
def test_openmp_binding_variables_move_no_thread(name):
    mask = os.sched_getaffinity(0)
    values = {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads"}
    code = f"""
        from concurrent.futures import ThreadPoolExecutor
        from towercore._kernels.runtime import Placement

        def on_a_core():
            before = thread_ids()
            with tc.device("/cpu:1") as core:
                team_of_two = Placement((), -1, False, 2).bind()
                run_kernel()
                (member,) = thread_ids() - before
                assert os.sched_getaffinity(0) == set(core.cpus)
                wait_for(lambda: os.sched_getaffinity(member) == set(core.cpus))
                team_of_two.restore()

        tc.set_num_threads(4)
        run_kernel()
        wait_for(lambda: [os.sched_getaffinity(t) for t in settled_threads(4)] == [{mask}] * 4)
        ThreadPoolExecutor(1).submit(on_a_core).result()
        assert "shrunk" not in tc.device_report()
    """
    run_python(code, **{name: values.get(name, ",".join(map(str, mask)))})


def test_the_report_says_when_another_library_shrank_the_mask():
    paths = [lib["filepath"] for lib in threadpool_info() if lib["prefix"] == "libgomp"]
    if not paths:
        pytest.skip("needs libgomp")
    before = f"import ctypes; ctypes.CDLL({paths[0]!r})"
    report = run_python("print(tc.device_report())", before=before, OMP_PROC_BIND="true")
    assert "may have shrunk the affinity mask" in report


def test_kernels_run_on_both_sides_of_a_fork():
    run_python("""
        import signal
        run_kernel()
        child = os.fork()
        signal.alarm(30)
        run_kernel()
        assert len(thread_ids()) > 1
        with tc.device("/cpu:1") as core:
            run_kernel()
            assert os.sched_getaffinity(0) == set(core.cpus)
        if child:
            assert os.waitpid(child, 0)[1] == 0
    """)


def test_kernels_run_when_no_thread_can_start():
    run_python("""
        from support.machines import refuse
        refuse(errno.EAGAIN, "clone", "clone3")
        run_kernel()
        assert len(thread_ids()) == 1
    """)


def test_everything_runs_when_binding_is_refused():
    run_python("""
        from support.machines import refuse
        refuse(errno.EPERM, "sched_setaffinity", "mbind", "set_mempolicy", "move_pages")
        with tc.device("/cpu:1") as core:
            assert tc.memory_node(run_kernel()) is None
        assert "CPU binding (Operation not permitted)" in core.not_granted[0]
        assert "Not granted to /device:CPU:0" in tc.device_report()
    """)

"""Towers beside other libraries' threads. `.ci/portability mkl` runs these on MKL and libomp."""

import os
import sys

import pytest
from support.machines import run_python
from threadpoolctl import threadpool_info

from towercore.devices._layout import usable_cores

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="asks Linux about threads"),
    pytest.mark.skipif(usable_cores() < 2, reason="needs two cores"),
]

LIMITS = """
from threadpoolctl import threadpool_info

def limits(api):
    return {each["num_threads"] for each in threadpool_info() if each["user_api"] == api}
"""
BINDINGS = pytest.mark.parametrize("binding", [{}, {"OMP_PROC_BIND": "true"}], ids=["", "bound"])
# With a binding variable, loading an OpenMP runtime shrinks the mask. This is the manual's remedy.
RESTORING = "import os; mask = os.sched_getaffinity(0)\n{}\nos.sched_setaffinity(0, mask)\n"


@pytest.mark.parametrize("where", ["load()", "strategy.for_each_tower(load_and_check)"])
def test_a_blas_that_is_loaded_in_the_scope_or_in_a_tower(where):
    code = f"""
        def load():
            import scipy.linalg

        def load_and_check():
            load()
            assert limits("blas") == {{1}}

        with tc.MirroredStrategy(tc.simulated_devices(1)) as strategy:
            {where}
            assert strategy.for_each_tower(limits, "blas").values == ({{1}},)
        assert limits("blas") == {{2}}
    """
    run_python(code, before=LIMITS, OPENBLAS_NUM_THREADS="2", MKL_NUM_THREADS="2")


@BINDINGS
def test_products_and_kernels_leave_towers_and_scopes_where_they_are(binding):
    code = """
        from concurrent.futures import ThreadPoolExecutor
        a = np.ones((400, 400))

        def mask_after_work():
            run_kernel()
            a @ a
            return os.sched_getaffinity(0)

        def tower():
            before = thread_ids()
            mask = mask_after_work()
            assert thread_ids() <= before and limits("blas") == {1} and limits("openmp") == {1}
            return mask

        def in_a_scope():
            with tc.device(devices[1]):
                return mask_after_work()

        cpus = sorted(mask)[:2]
        devices = [tc.Device(f"own{cpu}", cpus=[cpu]) for cpu in cpus]
        outside = limits("blas"), limits("openmp")
        with tc.MirroredStrategy(devices, sequential=True) as strategy:
            assert limits("blas") == {1}
            for _ in range(2):
                assert strategy.for_each_tower(tower).values == ({cpus[0]}, {cpus[1]})
        assert (limits("blas"), limits("openmp")) == outside
        assert ThreadPoolExecutor(1).submit(in_a_scope).result() == {cpus[1]}
    """
    before = RESTORING.format("import numpy, towercore" + LIMITS + "limits('blas')")
    run_python(code, before=before, OPENBLAS_NUM_THREADS="2", **binding)


def test_mkl_is_present_where_it_is_meant_to_be():
    if "TOWERCORE_TEST_MKL" not in os.environ:
        pytest.skip("only .ci/portability has MKL")
    assert {"libmkl_rt", "libomp"} <= {library["prefix"] for library in threadpool_info()}


@pytest.mark.skipif("TOWERCORE_TEST_MKL" not in os.environ, reason="only .ci/portability has MKL")
def test_ctrl_c_does_not_lose_a_threads_limit_in_mkl():
    code = """
        import random, signal
        from threadpoolctl import ThreadpoolController

        (mkl,) = ThreadpoolController().select(internal_api="mkl").lib_controllers
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        strategy, rng = tc.MirroredStrategy(2), random.Random(0)
        with strategy.scope():
            assert mkl.get_num_threads() == 1
        for _ in range(3000):
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-4, 4e-4))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    with strategy.scope():
                        pass
                time.sleep(0.01)  # The signal may still be on its way.
            except KeyboardInterrupt:
                pass
            assert mkl.get_num_threads() == 2
    """
    run_python(code, before="import time", MKL_NUM_THREADS="2")


@pytest.mark.peer
@BINDINGS
@pytest.mark.parametrize("setting", ["pass", "torch.set_num_threads(3)"])
def test_pytorch_and_scikit_learn_stay_within_a_towers_device(binding, setting):
    code = f"""
        from concurrent.futures import ThreadPoolExecutor
        {setting}
        x = np.random.default_rng(0).random((3000, 200), np.float32)

        def counts():
            later = ThreadPoolExecutor(1).submit(torch.get_num_threads).result()
            return torch.get_num_threads(), later

        def tower():
            before, cpus = thread_ids(), os.sched_getaffinity(0)
            t = torch.from_numpy(x)
            (t @ t.T).exp().sum()
            torch.nn.functional.conv2d(t.reshape(30, 2, 100, 100), torch.ones(8, 2, 3, 3))
            sklearn.cluster.KMeans(3, max_iter=2).fit(x)
            assert thread_ids() <= before and os.sched_getaffinity(0) == cpus
            return torch.get_num_threads(), cpus

        outside = counts()
        with tc.MirroredStrategy(["/cpu:0", "/cpu:1"], sequential=True) as strategy:
            seen = strategy.for_each_tower(tower).values
        assert seen == tuple((1, set(device.cpus)) for device in strategy.devices), seen
        with tc.MirroredStrategy([tc.Device("pair", cpus=sorted(mask)[:2])]) as strategy:
            assert strategy.for_each_tower(torch.get_num_threads).values == (min(2, outside[0]),)
        assert counts() == outside
    """
    run_python(code, before=RESTORING.format("import torch, sklearn.cluster"), **binding)


@pytest.mark.peer
def test_pytorch_imported_inside_a_tower():
    run_python("""
        def tower():
            import torch
            return torch.get_num_threads()

        tc.set_num_threads(1)
        with tc.MirroredStrategy(tc.simulated_devices(1)) as strategy:
            assert strategy.for_each_tower(tower).values == (1,)
    """)


@pytest.mark.peer
def test_pytorchs_settings_change_neither_the_kernels_count_nor_their_bits():
    run_python("""
        import torch
        default = tc.get_num_threads()
        torch.set_num_threads(1)
        assert tc.get_num_threads() == default
        x = np.full(1 << 22, 1e-40, np.float32)
        assert tc.reduce([x, x]).view(np.uint32).all()
        torch.set_flush_denormal(True)
        assert not any(tc.reduce([x, x]).view(np.uint32).any() for _ in range(5))
    """)


def test_a_scope_needs_no_scan_of_the_libraries_to_succeed():
    run_python("""
        import resource
        tc.list_devices()
        resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
        with tc.device("/cpu:1") as core:
            assert os.sched_getaffinity(0) == set(core.cpus)
    """)

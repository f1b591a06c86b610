"""How many threads the kernels use."""

from towercore import _checks
from towercore._kernels import runtime
from towercore._process import MAX_THREADS
from towercore.devices._machine import topology


def get_num_threads() -> int:
    """The most threads that a kernel called from this thread uses.

    By default it is the least of the CPUs in the thread's affinity mask, the cgroup's CPU quota
    (rounded up, in version 1 or 2, parents included) and ``OMP_NUM_THREADS``. `set_num_threads`
    replaces that default. A device keeps the number within its own CPUs, and a ``CPU`` device has
    one thread. ``OMP_THREAD_LIMIT`` caps them all. Both variables are read at import, and the mask
    at each call.

    ``threadpoolctl.threadpool_limits`` also caps it, on the calling thread. towercore is listed
    there under ``user_api="openmp"``, except by a ``ThreadpoolController`` that was made before
    towercore was imported. ``torch.set_num_threads``, and anything else that changes OpenMP's own
    setting, has no effect here.

    Notes
    -----
    Each thread that calls a kernel has kernel threads of its own, which end with it. No result
    depends on how many take part, and a call never waits for one to arrive. They follow the
    caller's CPUs, memory policy, rounding mode and flushing of subnormal numbers. Idle ones spin
    for 0.2 ms and then sleep. They are woken for a call of 1.5 MiB or two million multiply-adds,
    or for a quick run of smaller ones. If the system will not start them all, there are fewer.
    Kernels work in a forked child, and on a stack of 64 KiB.

    A strategy limits other libraries, so that towers do not compete for cores:

    - OpenBLAS, which NumPy's and SciPy's wheels use, and BLIS have one pool for the process. It
      has one thread while a strategy's scope is open or its towers run.
    - MKL has one thread in a tower, and on the thread that opened the strategy's scope.
    - In a tower, numba and OpenMP (PyTorch, scikit-learn) have no more threads than its device.
      With an OpenBLAS that is built on OpenMP, every OpenMP team in a tower has one thread.
    - The stages of a pipeline have a tower's limits for MKL, numba and OpenMP.
    - When the scope ends, all settings outside the towers are as they were.

    A library that is imported later is limited from the next `for_each_tower`, or at once if a
    tower imports it. Import libraries outside towers and device scopes all the same, because many
    take the importing thread's CPUs for the whole machine. A thread that is started in a tower,
    as by SciPy's FFT or a ``ThreadPoolExecutor``, gets all CPUs when the call returns, or in a
    tower of several cores, when the strategy is closed.

    ``OMP_PROC_BIND``, ``OMP_PLACES`` and ``GOMP_CPU_AFFINITY`` move neither towercore's threads
    nor a thread in a device scope. But with one of them set, each library that brings its own
    OpenMP binds the thread that imports it to one CPU. Unset the variable, or restore the mask
    with ``os.sched_setaffinity`` after your imports.

    Examples
    --------
    >>> with tc.device("/cpu:0"):
    ...     tc.get_num_threads()
    1
    """
    topology()  # This reads the quota again if the affinity mask has changed.
    return runtime.team_threads()


def set_num_threads(count: int | None) -> None:
    """Set the kernels' number of threads for the whole process, from 1 to 4,096.

    None brings back the default, which `get_num_threads` describes. OpenMP's own setting, which
    other libraries may share, is left alone.

    Examples
    --------
    >>> tc.set_num_threads(1)
    >>> tc.get_num_threads()
    1
    >>> tc.set_num_threads(None)
    """
    if count is not None:
        count = _checks.between(count, 1, MAX_THREADS, "the number of threads")
    runtime.request_threads(count or 0)

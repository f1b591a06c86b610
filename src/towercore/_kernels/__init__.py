"""The compiled kernels. Importing this package loads them, and the OpenMP runtime."""

import importlib
import os


def _openmp_outlived_fork() -> bool:
    """Whether this is a forked child whose parent may have had libgomp threads, now lost."""
    forked_without_exec = 0x40  # PF_FORKNOEXEC, in the flags field of /proc/pid/stat
    try:
        with open("/proc/self/stat", "rb") as stat:
            if not int(stat.read().rpartition(b")")[2].split()[6]) & forked_without_exec:
                return False
        with open("/proc/self/maps", "rb") as maps:
            return b"libgomp" in maps.read()
    except (OSError, ValueError, IndexError):
        return False


def _load() -> None:
    # With OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY set, loading libgomp binds this thread.
    mask = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    orphaned = _openmp_outlived_fork()
    threads = importlib.import_module("towercore._kernels.threads")
    if mask is not None and os.sched_getaffinity(0) != mask:
        os.sched_setaffinity(0, mask)
    if orphaned:
        threads.forbid_openmp_here()
    if isa := os.environ.get("TOWERCORE_ISA"):
        try:
            threads.select_isa(isa.strip().lower())
        except ValueError as error:
            raise ImportError(f"TOWERCORE_ISA: {error}") from None


_load()

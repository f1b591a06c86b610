"""The compiled kernels. Importing this package loads them, and the OpenMP runtime."""

import importlib
import os


def _load() -> None:
    # With OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY set, loading libgomp binds this thread.
    mask = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    threads = importlib.import_module("towercore._kernels.runtime.threads")
    if mask is not None and os.sched_getaffinity(0) != mask:
        os.sched_setaffinity(0, mask)
    if isa := os.environ.get("TOWERCORE_ISA"):
        try:
            threads.select_isa(isa.strip().lower())
        except ValueError as error:
            raise ImportError(f"TOWERCORE_ISA: {error}") from None


_load()

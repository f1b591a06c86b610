"""The compiled kernels. Importing this package loads them, and the OpenMP runtime."""

import importlib
import os
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def keeping_mask(function: Callable[[], _T]) -> _T:
    """Call `function`, and restore this thread's affinity mask if an OpenMP runtime changes it."""
    mask = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    try:
        return function()
    finally:
        if mask is not None and os.sched_getaffinity(0) != mask:
            os.sched_setaffinity(0, mask)


def _load() -> None:
    # With OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY set, loading libgomp binds this thread.
    threads = keeping_mask(lambda: importlib.import_module("towercore._kernels.runtime.threads"))
    if isa := os.environ.get("TOWERCORE_ISA"):
        try:
            threads.select_isa(isa.strip().lower())
        except ValueError as error:
            raise ImportError(f"TOWERCORE_ISA: {error}") from None


_load()

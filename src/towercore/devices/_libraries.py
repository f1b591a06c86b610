"""Keeps other libraries' threads within towers' devices, and their OpenMP from moving threads.

OpenBLAS has one pool and one limit for the whole process. MKL, OpenMP runtimes, numba and
PyTorch have limits for each thread, which are set on the tower's own thread and touch no other.
"""

import contextlib
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from towercore._process import keeping_mask
from towercore.devices import _imports, _numba


class _Loaded(NamedTuple):
    """threadpoolctl's controllers, by the way in which each library is limited."""

    num_modules: int = 0
    pooled_blas: tuple[tuple[Any, Callable[[int], object]], ...] = ()  # each with its setter
    mkl: tuple[Any, ...] = ()
    openmp: tuple[Any, ...] = ()
    blas_follows_openmp: bool = False


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.prepared_for = 0  # the number of modules when this thread last met the libraries
        self.max_threads = 0  # of other libraries' teams; 0 unless this is a worker
        self.holders: set[object] = set()
        self.mkl_limits: dict[str, tuple[Any, int]] = {}  # from before the first of them


_loaded = _Loaded()
_thread = _ThreadState()
_lock = threading.RLock()  # re-entrant, because a finalizer may release at any moment
_holders: set[object] = set()  # of the limit on BLAS, in all threads
_saved: dict[str, tuple[Callable[[int], object], int]] = {}


def _setter_of(library: Any) -> Any:
    """For OpenBLAS, its own function. threadpoolctl's heeds only the thread that came first,
    which need not be the last to leave, and takes a lock that Ctrl-C can leave held.
    """
    if library.internal_api != "openblas":
        return library.set_num_threads
    names = (name.replace("_get_", "_set_") for name in library.check_symbols)
    found = (getattr(library.dynlib, name) for name in names if hasattr(library.dynlib, name))
    return next(found, library.set_num_threads)


def _scan() -> _Loaded:
    from threadpoolctl import ThreadpoolController

    num_modules = len(sys.modules)  # first, since another thread may be importing
    found = ThreadpoolController().lib_controllers
    blas = [each for each in found if each.user_api == "blas"]
    mkl = [each for each in blas if each.internal_api == "mkl"]
    on_openmp = [b for b in blas if b.internal_api == "openblas" and b.threading_layer == "openmp"]
    for each in mkl:
        each.get_num_threads()  # MKL loads its OpenMP on first use
    if mkl:
        found = ThreadpoolController().lib_controllers
    return _Loaded(
        num_modules,
        tuple((each, _setter_of(each)) for each in blas if each not in mkl + on_openmp),
        tuple(mkl),
        tuple(each for each in found if each.internal_api == "openmp"),
        bool(on_openmp),
    )


def _can_pin() -> bool:
    try:
        os.sched_setaffinity(0, os.sched_getaffinity(0))
    except OSError:
        return False
    return True


def _start_torch() -> None:
    """At a thread's first call, PyTorch sets its limits anew, and may copy MKL's for good."""
    if get_num_threads := getattr(sys.modules.get("torch._C"), "get_num_threads", None):
        get_num_threads()


def _confine(loaded: _Loaded, max_threads: int) -> None:
    """Limit the calling thread, which is one of towercore's own, for good."""
    _start_torch()
    for runtime in loaded.openmp:
        most = 1 if loaded.blas_follows_openmp else max_threads
        runtime.set_num_threads(min(runtime.get_num_threads(), most))
    libraries = [mkl.dynlib for mkl in loaded.mkl]
    # PyTorch has an MKL of its own inside, which threadpoolctl does not see.
    if path := getattr(sys.modules.get("torch._C"), "__file__", None):
        libraries.append(ctypes.CDLL(path))
    for library in libraries:
        if hasattr(library, "MKL_Set_Num_Threads_Local"):
            library.MKL_Set_Num_Threads_Local(1)
    _numba.confine(max_threads)


def prepare_thread() -> None:
    """Make this thread's first calls into each library, before it is pinned or does a tower's work.

    LLVM's OpenMP resets a thread's mask at its first call, and with ``OMP_PROC_BIND`` any OpenMP
    does at its first region. A scan takes milliseconds, so it is repeated only after an import.
    """
    if _thread.prepared_for != len(sys.modules):
        keeping_mask(_meet_libraries)


def _meet_libraries() -> None:
    global _loaded
    loaded = _loaded
    if loaded.num_modules != len(sys.modules):
        # With no file descriptor free, or at shutdown, the last scan has to serve.
        with contextlib.suppress(ImportError, OSError):
            loaded = _loaded = _scan()
    if sys.platform == "linux" and not _can_pin():  # LLVM's OpenMP would end the process
        loaded = loaded._replace(openmp=tuple(r for r in loaded.openmp if r.prefix == "libgomp"))
    for runtime in (each.dynlib for each in loaded.openmp):
        runtime.omp_get_max_threads()
        if hasattr(runtime, "GOMP_parallel"):  # an empty region of one thread
            runtime.GOMP_parallel(runtime.omp_get_thread_num, None, 1, 0)
    if _thread.max_threads:
        _confine(loaded, _thread.max_threads)
    _thread.prepared_for = loaded.num_modules


def confine_thread(max_threads: int) -> None:
    """From now on, `prepare_thread` holds this thread's BLAS to one, and OpenMP to this many."""
    _thread.max_threads, _thread.prepared_for = max_threads, 0
    _watch_imports()


def _limit_pools() -> None:
    for library, set_threads in _loaded.pooled_blas:
        if library.filepath not in _saved:
            threads = library.get_num_threads() or 1
            _saved[library.filepath] = set_threads, threads
            if threads > 1:
                set_threads(1)


def limit_blas(holder: object) -> None:
    """Limit every BLAS to one thread, until each holder has had its `release_blas`."""
    prepare_thread()
    with _lock:
        _holders.add(holder)
        _limit_pools()
    if _loaded.mkl:
        _start_torch()
        _thread.holders.add(holder)
    for mkl in _loaded.mkl:
        if mkl.filepath not in _thread.mkl_limits:
            # Only the setter tells the old limit. One compiled call sets the new and keeps the
            # old, so that no signal can come between them.
            old = zip([mkl], map(mkl.dynlib.MKL_Set_Num_Threads_Local, [1]), strict=True)
            _thread.mkl_limits.update(zip([mkl.filepath], old, strict=True))


def release_blas(holder: object) -> None:
    """Undo as much as `limit_blas` has done. It does no harm to repeat this."""
    _thread.holders.discard(holder)
    if _thread.mkl_limits and not _thread.holders:
        for mkl, threads in _thread.mkl_limits.values():
            mkl.dynlib.MKL_Set_Num_Threads_Local(threads)
        _thread.mkl_limits = {}
    with _lock:
        _holders.discard(holder)
        if _saved and not _holders:
            for set_threads, threads in list(_saved.values()):
                if threads > 1:
                    set_threads(threads)
            _saved.clear()


def _after_extension(module: object) -> None:
    """An extension that a running tower imports may bring a BLAS or an OpenMP of its own."""
    prepare_thread()
    with _lock:
        if _holders:
            _limit_pools()


def _after_numba(module: object) -> None:
    if _thread.max_threads:
        keeping_mask(lambda: _numba.confine(_thread.max_threads))


@functools.cache
def _watch_imports() -> None:
    _imports.after_extensions(lambda: _thread.max_threads > 0, _after_extension)
    _imports.after_import("numba", _after_numba)


def _unlock_in_child() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_unlock_in_child)

"""Everything that towercore changes in the user's process, outside its own objects.

The list says when each change is made and whether it is undone. Its code is in this file unless
another is named. towercore sets no signal handler and no environment variable in the user's
process. Only the processes that `tc.mpi.launch` starts have some set (`strategies/launch`).

At ``import towercore``, and never undone:

- `sys.meta_path` gets a finder for the module names in old pickles (`_old_names.py`), and one that
  waits for threadpoolctl. Once threadpoolctl is imported, towercore is in its registry.
- The OpenMP runtime is loaded. If that moves the importing thread, the thread is moved back.
- Fork handlers are added, which reset only towercore's own locks, threads and memory. Besides the
  one here, they are in `devices/_worker.py`, `strategies/_mirrored.py`, and `census.c`, `crew.c`,
  `pool.c` and `slabs.c` in `_kernels/system`. Importing `tc.nn` adds one (`nn/_parameters.py`),
  and importing `tc.mpi` two (`_channel.py` and `_window.py` in `distribute/mpi`).
- Under an MPI launcher only, `sys.excepthook`, `sys.exit`, `exit` and `quit` are wrapped so that a
  failure ends the whole job. An exit handler tells the other ranks that this one has ended, and
  one in C reports a failing status to the launcher (`_kernels/system/launcher.c`).

In a device scope, on the calling thread, and undone when the scope ends:

- The affinity mask, the memory policy and NumPy's allocator follow the device
  (`_kernels/runtime/threads.pxi`). The allocator changes only if there are several nodes, and only
  in the current `contextvars` context.
- Before the thread is pinned, it makes its first call to each loaded OpenMP runtime, which imports
  threadpoolctl. This cannot be undone.

While a strategy's scope is open or its towers run, and undone afterwards:

- OpenBLAS and BLIS have one thread in the whole process, and MKL has one on the calling thread.

When the first tower or pipeline stage gets a thread, and never undone:

- On towercore's own threads, MKL, OpenMP runtimes, numba and PyTorch are limited to the device.
- `sys.meta_path` gets finders that wait for numba, and for extension modules that those threads
  import. Once numba is imported, it has a listener for its compiler's lock.
- Threads that other code starts inside a tower or a stage get all CPUs back, and two files in
  `/proc` stay open to detect them (`devices/_started_threads.py`, `_kernels/system/census.c`).
- With several towers, `sys.meta_path` gets a finder that waits for PyTorch, whose `torch.random`
  then sees a stand-in for the default generator. When a tower first saves or restores the random
  state, PyTorch's random operators get kernels of towercore's (`strategies/_torch_random.py`).

At the first use of MPI through `tc.mpi`, and never undone:

- MPI is started (`distribute/mpi/_library.py`), and mpi4py's `_set_abort_status` is wrapped. With
  several ranks `sys.excepthook` is wrapped, even if the program has replaced it since the import.
- An exit handler, and a callback in `MPI.Finalize`, take leave of the other ranks
  (`distribute/mpi/_channel.py`).

At the first use of the layers for other libraries, and never undone:

- `tc.numba` registers its overloads with numba, and the C API's symbols with LLVM (`numba.py`).
  It also registers numba's type for an `Exchange` (`protocol/numba_type.py`).
- `tc.torch` registers the backend "towercore" with `torch.distributed` (`torch/_backend.py`). Its
  first process group adds kernels to PyTorch's collective operators (`torch/_operators.py`).

For a limited time:

- A kernel's own threads last until their caller ends or forks (`_kernels/system/crew.c`), and
  the pool's thread until the pool is empty (`pool.c`). Signals are blocked while one is started.
- A process group with a thread for asynchronous calls has an exit handler until it is closed
  (`torch/_work.py`).
- While `tc.mpi.launch` unpickles results, a finder keeps its thread from importing `mpi4py.MPI`
  (`strategies/launch/_launch_pickles.py`).
- Garbage collection is off while stacks are read for an error message (`protocol/failures.py`).
- Some kernels flush subnormal numbers to zero while they run (`_kernels/drivers/denormals.h`).
"""

import atexit
import builtins
import contextlib
import ctypes
import functools
import importlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NoReturn, TypeVar

from towercore import _old_names

_T = TypeVar("_T")


def _keeping_mask(function: Callable[[], _T]) -> _T:
    """Call `function`, and restore this thread's affinity mask if an OpenMP runtime changes it."""
    mask = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    try:
        return function()
    finally:
        if mask is not None and os.sched_getaffinity(0) != mask:
            os.sched_setaffinity(0, mask)


if TYPE_CHECKING:
    from towercore._kernels import runtime
else:
    # With OMP_PROC_BIND, OMP_PLACES or GOMP_CPU_AFFINITY set, loading libgomp binds this thread.
    runtime = _keeping_mask(lambda: importlib.import_module("towercore._kernels.runtime"))

MAX_THREADS = 4096
"""The largest team of a kernel, which is TC_MAX_THREADS in C."""

RANK_VARIABLES = ("PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK")
"""An MPI launcher sets one of these in each rank."""


def set_up() -> None:
    """Make the changes that belong to ``import towercore``, which calls this once."""
    if isa := os.environ.get("TOWERCORE_ISA"):
        try:
            runtime.select_isa(isa.strip().lower())
        except ValueError as error:
            raise ImportError(f"TOWERCORE_ISA: {error}") from None
    sys.meta_path.append(_old_names.Finder())
    after_import("threadpoolctl", _register_with_threadpoolctl)
    os.register_at_fork(after_in_child=_renew_blas_lock)
    if not any(name in os.environ for name in RANK_VARIABLES):
        return
    watch_exceptions()
    atexit.register(_publish_exit)
    sys.exit = _watched(sys.exit)
    for name in {"exit", "quit"} & vars(builtins).keys():
        setattr(builtins, name, _watched(getattr(builtins, name)))
    if os.environ.get("PMI_FD", "").isdecimal() and os.environ.get("PMI_SIZE") != "1":
        runtime.watch_launcher(int(os.environ["PMI_FD"]))


# Import hooks. Python has no way of its own to call a function after a module has been imported.


class _ImportWatcher(NamedTuple):
    """A finder that lets the later finders find a module, and adds a callback to their loader."""

    is_wanted: Callable[[str], bool]
    loader_type: type
    callback: Callable[[ModuleType], object]

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not self.is_wanted(name):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec is not None and isinstance(spec.loader, self.loader_type):
            spec.loader = _NotifyingLoader(spec, self.callback)  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    """Wraps a loader to call back after the module has run. The module sees only the original."""

    def __init__(self, spec: ModuleSpec, callback: Callable[[ModuleType], object]) -> None:
        self._spec, self._callback = spec, callback
        self._loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._callback(module)


def after_import(name: str, callback: Callable[[ModuleType], object]) -> None:
    """Call `callback` with the module of this name, now or whenever it is imported."""
    sys.meta_path.insert(0, _ImportWatcher(name.__eq__, object, callback))
    if name in sys.modules:
        callback(__import__(name))  # This waits if another thread is still importing the module.


# threadpoolctl's registry.


class _DefaultCount(int):
    """The count that threadpoolctl reads on a thread with no limit. Setting it lifts the limit."""


def _register_with_threadpoolctl(threadpoolctl: ModuleType) -> None:
    """Let threadpoolctl limit the kernels. They ignore OpenMP's limit, which PyTorch changes."""

    class TowercoreController(threadpoolctl.LibController):  # type: ignore[name-defined, misc]
        user_api, internal_api = "openmp", "towercore"
        filename_prefixes: ClassVar = ("libtowercore",)
        check_symbols: ClassVar = ("tc_limit_threads",)

        def get_num_threads(self) -> int:
            return runtime.thread_limit() or _DefaultCount(runtime.default_threads())

        def set_num_threads(self, count: int) -> None:
            lifts = isinstance(count, _DefaultCount)
            runtime.limit_threads(0 if lifts else max(1, min(count, MAX_THREADS)))

        def get_version(self) -> None:
            return None

    threadpoolctl.register(TowercoreController)


# Other libraries' threads. OpenBLAS and BLIS have one pool and one limit for the whole process.
# MKL, OpenMP runtimes, numba and PyTorch have a limit for each thread. That is set on each worker,
# which is the thread of a tower or of a pipeline's stage, and affects no other thread.


class _Libraries(NamedTuple):
    """threadpoolctl's controllers of the loaded libraries, grouped by how each is limited."""

    num_modules: int = 0  # The size of `sys.modules` when they were found.
    pooled_blas: tuple[tuple[Any, Callable[[int], object]], ...] = ()  # Each has its setter.
    mkl: tuple[Any, ...] = ()
    openmp: tuple[Any, ...] = ()
    blas_follows_openmp: bool = False


class _ThreadLimits(threading.local):
    """What has been done to other libraries on one thread."""

    def __init__(self) -> None:
        self.num_modules = 0  # The size of `sys.modules` when the thread was last prepared.
        self.max_threads = 0  # The limit on their teams, which is 0 unless this is a worker.
        self.numba_threads = 0  # The same for numba, which is 0 until numba is imported.
        self.has_limited_numba = False
        self.mkl_holders: set[object] = set()
        self.saved_mkl: dict[str, tuple[Any, int]] = {}  # By path, each MKL and its old limit.


_libraries = _Libraries()
_limits = _ThreadLimits()
_blas_lock = threading.RLock()  # A finalizer may call `release_blas` while this is held.
_blas_holders: set[object] = set()
_saved_blas: dict[str, tuple[Callable[[int], object], int]] = {}  # By path, a setter and a limit.


def _renew_blas_lock() -> None:
    global _blas_lock
    _blas_lock = threading.RLock()


def _setter_of(library: Any) -> Any:
    """The function that sets a BLAS library's number of threads.

    For OpenBLAS it is the library's own. threadpoolctl's obeys only the thread that called first,
    which need not be the last to release the limit, and takes a lock that Ctrl-C can leave held.
    """
    if library.internal_api != "openblas":
        return library.set_num_threads
    names = (name.replace("_get_", "_set_") for name in library.check_symbols)
    found = (getattr(library.dynlib, name) for name in names if hasattr(library.dynlib, name))
    return next(found, library.set_num_threads)


def _find_libraries() -> _Libraries:
    from threadpoolctl import ThreadpoolController

    num_modules = len(sys.modules)  # This is read first, since another thread may be importing.
    found = ThreadpoolController().lib_controllers
    blas = [each for each in found if each.user_api == "blas"]
    mkl = [each for each in blas if each.internal_api == "mkl"]
    on_openmp = [b for b in blas if b.internal_api == "openblas" and b.threading_layer == "openmp"]
    for each in mkl:
        each.get_num_threads()  # MKL loads its OpenMP runtime on first use.
    if mkl:
        found = ThreadpoolController().lib_controllers
    return _Libraries(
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
    """Make this thread's first call to PyTorch, before any limit is set.

    That call resets the thread's limits, and may copy MKL's current one permanently.
    """
    if get_num_threads := getattr(sys.modules.get("torch._C"), "get_num_threads", None):
        get_num_threads()


def _limit_worker(libraries: _Libraries) -> None:
    """Permanently limit the libraries on the calling thread, which is a worker's."""
    _start_torch()
    most = 1 if libraries.blas_follows_openmp else _limits.max_threads
    for openmp in libraries.openmp:
        openmp.set_num_threads(min(openmp.get_num_threads(), most))
    handles = [mkl.dynlib for mkl in libraries.mkl]
    # PyTorch has an MKL of its own inside, which threadpoolctl does not see.
    if path := getattr(sys.modules.get("torch._C"), "__file__", None):
        handles.append(ctypes.CDLL(path))
    for handle in handles:
        if hasattr(handle, "MKL_Set_Num_Threads_Local"):
            handle.MKL_Set_Num_Threads_Local(1)
    _limit_numba()


def prepare_thread() -> None:
    """Make this thread's first calls into each library, before it is pinned or does a tower's work.

    LLVM's OpenMP resets a thread's mask at its first call, and with ``OMP_PROC_BIND`` any OpenMP
    does at its first region. Finding the libraries takes milliseconds, so it is repeated only
    after an import.
    """
    if _limits.num_modules != len(sys.modules):
        _keeping_mask(_call_libraries)


def _call_libraries() -> None:
    global _libraries
    libraries = _libraries
    if libraries.num_modules != len(sys.modules):
        # The search fails at shutdown or with no free file descriptor. The last result then serves.
        with contextlib.suppress(ImportError, OSError):
            libraries = _libraries = _find_libraries()
    if sys.platform == "linux" and not _can_pin():  # LLVM's OpenMP would then end the process.
        only_gnu = tuple(each for each in libraries.openmp if each.prefix == "libgomp")
        libraries = libraries._replace(openmp=only_gnu)
    for openmp in (each.dynlib for each in libraries.openmp):
        openmp.omp_get_max_threads()
        if hasattr(openmp, "GOMP_parallel"):  # This runs an empty region of one thread.
            openmp.GOMP_parallel(openmp.omp_get_thread_num, None, 1, 0)
    if _limits.max_threads:
        _limit_worker(libraries)
    _limits.num_modules = libraries.num_modules


def confine_thread(max_threads: int) -> None:
    """Make `prepare_thread` limit this thread's MKL to one thread, and other teams to this many."""
    _limits.max_threads, _limits.num_modules = max_threads, 0
    _watch_workers_imports()


@functools.cache
def _watch_workers_imports() -> None:
    """Limit the libraries that a running tower imports, such as an extension's own BLAS."""

    def is_on_worker(name: str) -> bool:
        return _limits.max_threads > 0

    def after_extension(module: ModuleType) -> None:
        prepare_thread()
        with _blas_lock:
            if _blas_holders:
                _limit_pooled_blas()

    def after_numba(module: ModuleType) -> None:
        if _limits.max_threads:
            _keeping_mask(_limit_numba)

    sys.meta_path.insert(0, _ImportWatcher(is_on_worker, ExtensionFileLoader, after_extension))
    after_import("numba", after_numba)


def _limit_pooled_blas() -> None:
    for library, set_threads in _libraries.pooled_blas:
        if library.filepath not in _saved_blas:
            threads = library.get_num_threads() or 1
            _saved_blas[library.filepath] = set_threads, threads
            if threads > 1:
                set_threads(1)


def limit_blas(holder: object) -> None:
    """Limit every BLAS to one thread, until `release_blas` has been called for each holder."""
    prepare_thread()
    with _blas_lock:
        _blas_holders.add(holder)
        _limit_pooled_blas()
    if _libraries.mkl:
        _start_torch()
        _limits.mkl_holders.add(holder)
    for mkl in _libraries.mkl:
        if mkl.filepath not in _limits.saved_mkl:
            # Only the setter returns the old limit. The iterators are lazy, so `update` both sets
            # the new limit and saves the old, and no signal handler can run in between.
            old = zip([mkl], map(mkl.dynlib.MKL_Set_Num_Threads_Local, [1]), strict=True)
            _limits.saved_mkl.update(zip([mkl.filepath], old, strict=True))


def release_blas(holder: object) -> None:
    """Undo as much as `limit_blas` has done. It does no harm to repeat this."""
    _limits.mkl_holders.discard(holder)
    if _limits.saved_mkl and not _limits.mkl_holders:
        for mkl, threads in _limits.saved_mkl.values():
            mkl.dynlib.MKL_Set_Num_Threads_Local(threads)
        _limits.saved_mkl = {}
    with _blas_lock:
        _blas_holders.discard(holder)
        if _saved_blas and not _blas_holders:
            for set_threads, threads in list(_saved_blas.values()):
                if threads > 1:
                    set_threads(threads)
            _saved_blas.clear()


# numba's threads. `numba.set_num_threads` would start numba's threading layer, after which a forked
# child that runs a parallel loop is killed. So the limit goes straight to each layer's compiled
# module, which keeps it for each thread whether or not the layer has been started.


def _limit_numba() -> None:
    """Permanently limit numba on the calling thread, which is a worker's, if numba is imported."""
    numba: Any = sys.modules.get("numba")
    # The first call imports the layers, and each of those imports calls this again. Such a nested
    # call takes neither branch.
    if hasattr(numba, "set_num_threads") and not _limits.numba_threads:
        _limits.numba_threads = min(_limits.max_threads, numba.config.NUMBA_NUM_THREADS)
        _limit_numba_layers()
    elif _limits.has_limited_numba:  # The work queue may have started since the last call.
        _limit_numba_layers()


def _limit_numba_layers() -> None:
    if not (most := _limits.numba_threads):
        return
    started = None
    with contextlib.suppress(ValueError):
        started = sys.modules["numba"].threading_layer()
    for name, (get_threads, set_threads) in _numba_layers().items():
        # The work queue is left alone until it has started. Each call would make it try to start,
        # and each try uses up one of the process's 1,024 keys for thread-local storage.
        if (name != "workqueue" or name == started) and not 0 < get_threads() <= most:
            set_threads(most)
    _limits.has_limited_numba = True


@functools.cache
def _numba_layers() -> dict[str, tuple[Callable[[], int], Callable[[int], None]]]:
    """The getter and the setter of each threading layer that is installed."""
    events: Any = importlib.import_module("numba.core.event")

    class Listener(events.Listener):  # type: ignore[misc]
        """Sets the limit again after a compilation, which may start a layer and so reset it."""

        def on_start(self, event: object) -> None:
            pass

        def on_end(self, event: object) -> None:
            _limit_numba_layers()

    events.register("numba:compiler_lock", Listener())
    getter, setter = ctypes.CFUNCTYPE(ctypes.c_int), ctypes.CFUNCTYPE(None, ctypes.c_int)
    found = {}
    for name in ("tbbpool", "omppool", "workqueue"):
        with contextlib.suppress(ImportError, AttributeError):
            layer = importlib.import_module(f"numba.np.ufunc.{name}")
            found[name] = getter(layer.get_num_threads), setter(layer.set_num_threads)
    return found  # type: ignore[return-value]


# Ending an MPI job. A rank that fails must end the whole job, because the other ranks would
# otherwise wait for it for ever.

_REPORT_SECONDS = 0.2  # The launcher needs time to forward tracebacks, which an abort cuts off.
_rank_pid = os.getpid()
_abort_statuses: list[int] = []


def _running_job() -> Any:
    """``mpi4py.MPI``, if MPI is running in this process and there are other ranks."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or os.getpid() != _rank_pid or not mpi.Is_initialized() or mpi.Is_finalized():
        return None
    return mpi if mpi.COMM_WORLD.Get_size() > 1 else None


def abort() -> None:
    """End all ranks now, if there are others."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    if mpi := _running_job():
        time.sleep(_REPORT_SECONDS)
        mpi.COMM_WORLD.Abort(1)
    runtime.ask_launcher_to_abort(1)


class _ExceptHook:
    """A `sys.excepthook` that lets the previous one report, and then ends the job."""

    def __init__(self) -> None:
        self._previous = sys.excepthook

    def __call__(self, *exc_info: Any) -> None:
        try:
            self._previous(*exc_info)
        finally:
            if not hasattr(sys, "ps1"):
                abort()


def watch_exceptions() -> None:
    """End the job on an uncaught exception, also if the program has since set a hook of its own."""
    if not isinstance(sys.excepthook, _ExceptHook):
        sys.excepthook = _ExceptHook()


class _Exit(SystemExit):
    """A failing exit that aborts the job, unless the program catches it.

    Python reads `code` with no frame running only when the exception has ended the program.
    """

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None and _running_job():
            from mpi4py.run import set_abort_status

            watch_mpi(_running_job())
            set_abort_status(value)  # mpi4py then aborts, once the exit handlers have run.
        return value


def _watched(exit_function: Callable[..., NoReturn]) -> Any:
    """Wrap a function such as `sys.exit`, so that a failing status raises `_Exit`."""

    @functools.wraps(exit_function)
    def watched(*args: object, **keywords: object) -> NoReturn:
        try:
            exit_function(*args, **keywords)
        except SystemExit as plain:
            # On another thread an exit ends only that thread, and `threading` would print a
            # traceback for a subclass of SystemExit.
            if plain.code in (None, 0) or threading.current_thread() is not threading.main_thread():
                raise
            status = plain.args
        raise _Exit(*status)

    return watched


@functools.cache
def watch_mpi(mpi: Any) -> None:
    """Learn when mpi4py plans to abort at exit, as ``python -m mpi4py`` makes it after a failure.

    It has no public way to ask, so its private setter is wrapped.
    """
    set_abort_status = mpi._set_abort_status

    def note_status(status: int) -> None:
        _abort_statuses.append(status)
        set_abort_status(status)

    mpi._set_abort_status = note_status


def will_abort() -> bool:
    """Whether mpi4py is about to abort the job, which a wait for other ranks would hold up."""
    return any(_abort_statuses)


def _exit_name(mpi: Any, rank: int | None) -> str | None:
    """The name that is published when this rank exits, or for a rank of None, when any does.

    A spawned job gets no name, because it may share its parent's namespace.
    """
    job = os.environ.get("PMIX_NAMESPACE", "")
    return None if mpi.Comm.Get_parent() else f"towercore-{job}-exit-{rank}"


def _publish_exit() -> None:
    """Announce this exit in MPI's name service, for ranks that have not yet met this one.

    They have no communicator of towercore's own, and a message on the user's might be taken by the
    user's own receives.
    """
    mpi = _running_job()
    for rank in (mpi.COMM_WORLD.Get_rank(), None) if mpi and not will_abort() else ():
        with contextlib.suppress(mpi.Exception):  # Another rank was first, or there is no service.
            if name := _exit_name(mpi, rank):
                mpi.Publish_name(name, "exited")


def first_exited(mpi: Any, world_ranks: Iterable[int]) -> int | None:
    """The first of these ranks that is known to have exited."""

    def is_published(rank: int | None) -> bool:
        try:
            return bool((name := _exit_name(mpi, rank)) and mpi.Lookup_name(name))
        except mpi.Exception:
            return False

    return next(filter(is_published, world_ranks), None) if is_published(None) else None

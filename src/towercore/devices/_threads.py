"""How many threads the kernels use."""

from types import ModuleType
from typing import ClassVar

from towercore import _checks
from towercore._kernels import runtime
from towercore.devices import _imports
from towercore.devices._machine import topology

_MAX_THREADS = 4096


def get_num_threads() -> int:
    """The most threads that a kernel called from this thread uses.

    By default the least of the affinity mask, the cgroup quota and ``OMP_NUM_THREADS``.
    `set_num_threads` and threadpoolctl change it, and a device keeps it within its own CPUs.

    Examples
    --------
    >>> with tc.device("/cpu:0"):
    ...     tc.get_num_threads()
    1
    """
    topology()
    return runtime.team_threads()


def set_num_threads(count: int | None) -> None:
    """Set the kernels' thread count for the whole process. None brings back the default.

    OpenMP's own setting, which other libraries may share, is left alone.

    Examples
    --------
    >>> tc.set_num_threads(1)
    >>> tc.get_num_threads()
    1
    >>> tc.set_num_threads(None)
    """
    if count is not None:
        count = _checks.between(count, 1, _MAX_THREADS, "the number of threads")
    runtime.request_threads(count or 0)


class _Default(int):
    """The count that threadpoolctl sees on a thread with no limit. Setting it lifts the limit."""


def _register_with(threadpoolctl: ModuleType) -> None:
    """Give threadpoolctl a limit of towercore's own, since PyTorch too changes OpenMP's."""

    class TowercoreController(threadpoolctl.LibController):  # type: ignore[name-defined, misc]
        user_api, internal_api = "openmp", "towercore"
        filename_prefixes: ClassVar = ("libtowercore",)
        check_symbols: ClassVar = ("tc_limit_threads",)

        def get_num_threads(self) -> int:
            return runtime.thread_limit() or _Default(runtime.default_threads())

        def set_num_threads(self, count: int) -> None:
            lifts = isinstance(count, _Default)
            runtime.limit_threads(0 if lifts else max(1, min(count, _MAX_THREADS)))

        def get_version(self) -> None:
            return None

    threadpoolctl.register(TowercoreController)


_imports.after_import("threadpoolctl", _register_with)

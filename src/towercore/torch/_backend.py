"""The ``"towercore"`` backend of `torch.distributed`: a process group that wraps one of Gloo's.

A call with plain tensors in eager mode goes straight to the group's `CollectiveStarter`. Any other
call goes to PyTorch, which parses the arguments and shows the operator to its profiler, tracers,
modes and subclasses. If data is really to move, the kernel in `_operators.py` then passes the call
to the same starter. So ranks meet even if they have come by different ways.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from towercore.torch import _operators
from towercore.torch._collectives import CollectiveStarter
from towercore.torch._gate import is_eager, uncompiled
from towercore.torch._segment import connect

NAME = "towercore"
_CPU = torch.device("cpu")
_is_profiled = torch._C._autograd._profiler_enabled
_ProcessGroup: Any = dist.ProcessGroup  # Its type stubs do not suit a subclass.


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])


def _create(settings: Any, options: object) -> Any:
    """Make a process group for PyTorch. As in Gloo, `options` (the ``pg_options``) is unused."""
    place = settings.store, settings.group_rank, settings.group_size
    gloo: Any = dist.ProcessGroupGloo(*place, settings.timeout)
    gloo.options.global_ranks_in_group = settings.global_ranks_in_group
    gloo.options.group_name = settings.group_id
    gloo._set_sequence_number_for_group()
    inner = _ProcessGroup(*place)
    _give_backend(inner, gloo)
    return ProcessGroupTowercore(inner)


def _give_backend(group: Any, gloo: Any) -> None:
    group._set_default_backend(_ProcessGroup.BackendType.GLOO)
    group._register_backend(_CPU, _ProcessGroup.BackendType.GLOO, gloo)


class ProcessGroupTowercore(_ProcessGroup):  # type: ignore[misc]
    """The methods have PyTorch's names and arguments, since its Python and C++ call them.

    A subclass in Python cannot be given a store, so the `inner` group has that.
    """

    def __init__(self, inner: Any) -> None:
        super().__init__(inner.rank(), inner.size())
        gloo = inner._get_backend(_CPU)
        _give_backend(self, gloo)
        self._set_group_desc(inner.group_desc)
        self._inner, self._children = inner, list[ProcessGroupTowercore]()
        self.starter = CollectiveStarter(
            inner, gloo.options, connect(gloo, self.rank(), self.size())
        )
        _operators.intercept(ProcessGroupTowercore)

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> Any:
        return self._inner.get_group_store()

    def split_group(self, *args: Any, **named: Any) -> "ProcessGroupTowercore | None":
        inner = self._inner.split_group(*args, **named)
        return None if inner is None else ProcessGroupTowercore(inner)

    def splitGroup(self, *args: Any) -> "ProcessGroupTowercore | None":
        """C++ calls this, and does not keep the new group's Python object alive, so this does."""
        if (child := self.split_group(*args)) is not None:
            self._children.append(child)
        return child

    def merge_remote_group(self, *args: Any, **named: Any) -> "ProcessGroupTowercore":
        return ProcessGroupTowercore(self._inner.merge_remote_group(*args, **named))

    def shutdown(self) -> None:
        self.starter.close()
        self.starter.leave("the process group was destroyed")
        super().shutdown()

    def abort(self) -> None:
        self.starter.leave("the process group was aborted")
        self.starter.close()
        super().abort()


def _method(name: str, operator: _operators.Operator) -> Callable[..., Any]:
    """The group's method of this name, such as ``allreduce``."""
    inherited = getattr(_ProcessGroup, name)

    def method(self: ProcessGroupTowercore, *args: Any, **named: Any) -> Any:
        usual = (*args, named.get("opts")) if named else args
        if len(named) < 2 and operator.fits(usual) and is_eager() and not _is_profiled():
            return self.starter.start(name, usual[:-1], usual[-1])
        try:
            return inherited(self, *args, **named)
        finally:
            self.starter.latest = None

    # pybind11 looks at the calling function's name, to keep `inherited` from calling this again.
    method.__code__ = method.__code__.replace(co_name=name)
    return functools.wraps(inherited, ("__name__", "__doc__"))(uncompiled(method))


for _name, _operator in _operators.BY_METHOD.items():
    setattr(ProcessGroupTowercore, _name, _method(_name, _operator))

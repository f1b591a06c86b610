"""The ``"towercore"`` backend of `torch.distributed`: a process group around one of Gloo's.

A call in the usual form, with plain tensors in eager mode, goes straight to the group's
`Collectives`. PyTorch gets any other call. It parses the arguments and shows the operator to its
profiler, tracers, modes and subclasses. If data is really to move, the operator's kernel brings the
call to the same `Collectives`. So ranks meet whichever way each has come.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from towercore.torch import _operators
from towercore.torch._collectives import Collectives
from towercore.torch._gate import is_eager, uncompiled
from towercore.torch._segment import connect

NAME = "towercore"
_CPU = torch.device("cpu")
_is_profiled = torch._C._autograd._profiler_enabled
_ProcessGroup: Any = dist.ProcessGroup  # Its stubs have overloads that only its users need.


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu"])


def _create(settings: Any, options: object) -> Any:
    """Like Gloo, it has no use for a `pg_options`."""
    place = settings.store, settings.group_rank, settings.group_size
    gloo: Any = dist.ProcessGroupGloo(*place, settings.timeout)
    gloo.options.global_ranks_in_group = settings.global_ranks_in_group
    gloo.options.group_name = settings.group_id
    gloo._set_sequence_number_for_group()
    inner = _ProcessGroup(*place)
    _give_backend(inner, gloo)
    return Group(inner)


def _give_backend(group: Any, gloo: Any) -> None:
    group._set_default_backend(_ProcessGroup.BackendType.GLOO)
    group._register_backend(_CPU, _ProcessGroup.BackendType.GLOO, gloo)


class Group(_ProcessGroup):  # type: ignore[misc]
    """The methods have PyTorch's names and arguments, since its Python and C++ call them.

    A subclass in Python cannot be given a store, so the `inner` group has that.
    """

    def __init__(self, inner: Any) -> None:
        super().__init__(inner.rank(), inner.size())
        gloo = inner._get_backend(_CPU)
        _give_backend(self, gloo)
        self._set_group_desc(inner.group_desc)
        self._inner, self._children = inner, list[Group]()
        self.collectives = Collectives(inner, gloo.options, connect(gloo, self.rank(), self.size()))
        _operators.intercept(Group)

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> Any:
        return self._inner.get_group_store()

    def split_group(self, *args: Any, **named: Any) -> "Group | None":
        inner = self._inner.split_group(*args, **named)
        return None if inner is None else Group(inner)

    def splitGroup(self, *args: Any) -> "Group | None":
        """For C++, which keeps only its own half of the new group alive."""
        if (child := self.split_group(*args)) is not None:
            self._children.append(child)
        return child

    def merge_remote_group(self, *args: Any, **named: Any) -> "Group":
        return Group(self._inner.merge_remote_group(*args, **named))

    def shutdown(self) -> None:
        self.collectives.close()
        self.collectives.leave("the process group was destroyed")
        super().shutdown()

    def abort(self) -> None:
        self.collectives.leave("the process group was aborted")
        self.collectives.close()
        super().abort()


def _method(name: str, operator: _operators.Operator) -> Callable[..., Any]:
    inherited = getattr(_ProcessGroup, name)

    def method(self: Group, *args: Any, **named: Any) -> Any:
        usual = (*args, named.get("opts")) if named else args
        if len(named) < 2 and operator.fits(usual) and is_eager() and not _is_profiled():
            return self.collectives.start(name, usual[:-1], usual[-1])
        try:
            return inherited(self, *args, **named)
        finally:
            self.collectives.latest = None

    # By this name, pybind11 tells that the inherited method is not to call this one again.
    method.__code__ = method.__code__.replace(co_name=name)
    return functools.wraps(inherited, ("__name__", "__doc__"))(uncompiled(method))


for _name, _operator in _operators.BY_METHOD.items():
    setattr(Group, _name, _method(_name, _operator))

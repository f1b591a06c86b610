"""PyTorch's operators for collectives: their arguments, and kernels that serve towercore's groups.

PyTorch's own kernels would give every call to Gloo, since they need a backend that is written in
C++. So these are registered just above them, and below all tracers, modes and subclasses. They pass
on the calls of other groups.
"""

import functools
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from towercore.torch._gate import is_plain, uncompiled

_C: Any = torch._C
_KEY = "BackendSelect"
_BELOW = _C._dispatch_keyset_full_after(getattr(_C.DispatchKey, _KEY))
_OPTIONS = {"root_rank": "rootRank", "root_tensor": "rootTensor", "async_op": "asyncOp"}
_UNUSED = "tensor", "sparse_indices", "device_ids"  # which only backends for GPUs read
# By an argument's type, how many lists enclose its tensors. A list of sizes has None.
_DEPTHS = {"Tensor": 0, "List[Tensor]": 1, "List[List[Tensor]]": 2, "List[int]": None}


class Operator:
    """One of PyTorch's collective operators.

    The matching method of a process group takes the operator's data, which is its tensors and
    sizes, and then an instance of `options`.
    """

    def __init__(self, name: str, options: type) -> None:
        self.overload, self.options = getattr(torch.ops.c10d, name).default, options
        self._arguments = self.overload._schema.arguments
        data = [a for a in self._arguments if str(a.type) in _DEPTHS and a.name not in _UNUSED]
        self._names, self._depths = [a.name for a in data], [_DEPTHS[str(a.type)] for a in data]

    def fits(self, args: Sequence[Any]) -> bool:
        """Whether a method's arguments have the usual form, and only plain tensors."""
        if len(args) != len(self._depths) + 1 or type(args[-1]) is not self.options:
            return False
        return all(map(_fits, args, self._depths))

    def as_method_takes(self, args: Sequence[Any]) -> tuple[list[Any], Any]:
        """The data and the options among a kernel's arguments."""
        named = {each.name: each.default_value for each in self._arguments}
        named.update(zip(named, args, strict=False))
        opts = self.options()
        for name in _OPTIONS.keys() & named:
            setattr(opts, _OPTIONS[name], named[name])
        if "reduce_op" in named:
            opts.reduceOp = dist.ReduceOp(dist.ReduceOp.RedOpType(named["reduce_op"].op()))
        opts.timeout = timedelta(milliseconds=named.get("timeout", -1))
        return [_without_class(named[name]) for name in self._names], opts


def _fits(item: Any, depth: int | None) -> bool:
    if depth == 0:
        return is_plain(item)
    if type(item) is not list:
        return False
    if depth is None:
        return all(type(size) is int for size in item)
    return all(map(is_plain, item) if depth == 1 else (_fits(each, 1) for each in item))


def _without_class(item: Any) -> Any:
    """The same memory as a plain tensor. A subclass that reaches a kernel has seen the call."""
    if isinstance(item, list):
        return list(map(_without_class, item))
    if not isinstance(item, Tensor) or type(item) is Tensor or item.is_sparse:
        return item
    with _C._DisableTorchDispatch():
        return Tensor.detach(item)


BY_METHOD = {
    "barrier": Operator("barrier", c10d.BarrierOptions),
    "allreduce": Operator("allreduce_", c10d.AllreduceOptions),
    "allreduce_coalesced": Operator("allreduce_coalesced_", c10d.AllreduceCoalescedOptions),
    "reduce": Operator("reduce_", c10d.ReduceOptions),
    "broadcast": Operator("broadcast_", c10d.BroadcastOptions),
    "gather": Operator("gather_", c10d.GatherOptions),
    "scatter": Operator("scatter_", c10d.ScatterOptions),
    "allgather": Operator("allgather_", c10d.AllgatherOptions),
    "allgather_coalesced": Operator("allgather_coalesced_", c10d.AllgatherOptions),
    "all_gather_single": Operator("_allgather_base_", c10d.AllgatherOptions),
    "all_gather_single_coalesced": Operator(
        "allgather_into_tensor_coalesced_", c10d.AllgatherOptions
    ),
    "reduce_scatter": Operator("reduce_scatter_", c10d.ReduceScatterOptions),
    "reduce_scatter_single": Operator("_reduce_scatter_base_", c10d.ReduceScatterOptions),
    "reduce_scatter_single_coalesced": Operator(
        "reduce_scatter_tensor_coalesced_", c10d.ReduceScatterOptions
    ),
    "alltoall": Operator("alltoall_", c10d.AllToAllOptions),
    "all_to_all_single": Operator("alltoall_base_", c10d.AllToAllOptions),
}


@functools.cache
def intercept(kind: type) -> torch.library.Library:
    """Register the kernels, which pass the calls of groups of this class to their `starter`."""
    library = torch.library.Library("c10d", "IMPL")  # type: ignore[no-untyped-call]
    kernels = {
        operator.overload: functools.partial(_collective, kind, name, operator)
        for name, operator in BY_METHOD.items()
    }
    for receive in torch.ops.c10d.recv_.default, torch.ops.c10d.recv_any_source_.default:
        kernels[receive] = functools.partial(_receive, kind, receive)
    for overload, kernel in kernels.items():
        library.impl(overload, kernel, _KEY, with_keyset=True)  # type: ignore[no-untyped-call]
    return library


def _group_in(args: Sequence[Any]) -> Any:
    return dist.ProcessGroup.unbox(next(a for a in args if isinstance(a, torch.ScriptObject)))


@uncompiled
def _collective(kind: type, name: str, operator: Operator, keys: Any, *args: Any) -> Any:
    group, overload, keys = _group_in(args), operator.overload, keys & _BELOW
    key = keys.highestPriorityTypeId()
    is_for_gloo = key.name in ("CPU", "SparseCPU") and overload.has_kernel_for_dispatch_key(key)
    if not (isinstance(group, kind) and is_for_gloo):
        return overload.redispatch(keys, *args)
    starter = group.starter  # type: ignore[attr-defined]
    with _C.DisableTorchFunction():
        starter.latest = work = starter.start(name, *operator.as_method_takes(args))
    return work.boxed() if len(overload._schema.returns) == 1 else (args[0], work.boxed())


@uncompiled
def _receive(kind: type, overload: Any, keys: Any, *args: Any) -> Any:
    """Gloo receives the message, but does not tell autograd that it has written the tensors."""
    if isinstance(_group_in(args), kind):
        torch.autograd.graph.increment_version(args[0])
    return overload.redispatch(keys & _BELOW, *args)

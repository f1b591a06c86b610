"""The ``"towercore"`` backend of `torch.distributed`.

Gloo is the group's inner backend, to which PyTorch sends every call that has no method here.
"""

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from towercore import _checks
from towercore.errors import InvalidArgumentError, TowercoreError
from towercore.torch import _exchanges
from towercore.torch._exchanges import Parcels, exchange, for_each_rank, pieces
from towercore.torch._segment import Segment, connect
from towercore.torch._signatures import takes
from towercore.torch._work import Line, Work

NAME = "towercore"
_OPS = {"SUM": "sum", "AVG": "mean", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_LOGICAL_OPS = {"sum": "max", "prod": "min", "min": "min", "max": "max"}
_REALS = torch.float32, torch.float64, torch.float16, torch.bfloat16
_INTEGERS = torch.int64, torch.int32, torch.int8, torch.uint8
_Tensors = list[Tensor]
_ProcessGroup: Any = dist.ProcessGroup  # Its stubs have overloads that only its users need.


class Refusal(dist.DistBackendError, InvalidArgumentError):
    """Gloo refuses arguments with a `RuntimeError` or a `ValueError`, and this is both."""


def register() -> None:
    dist.Backend.register_backend(NAME, _create, devices=["cpu"])


def _create(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
    segment = connect(gloo, rank, size)
    if segment is None:
        group = dist.ProcessGroup(store, rank, size)
    else:
        group = SharedMemoryGroup(segment, gloo)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    return group


def _op_of(opts: Any, tensors: _Tensors) -> str | None:
    """towercore's name for a reduction, or None for one that is left to Gloo."""
    op = _OPS.get(opts.reduceOp.op.name)
    for tensor in tensors:
        if len(tensors) == 1 and tensor.dtype == torch.bool and tensor.layout == torch.strided:
            return op and _LOGICAL_OPS.get(op)
        is_covered = tensor.dtype in _REALS or (tensor.dtype in _INTEGERS and op != "mean")
        if tensor.layout != torch.strided or not is_covered:
            return None
    return op


def _lone(items: list[Any]) -> Any:
    if len(items) != 1:
        raise InvalidArgumentError(f"expected one tensor for each process, got {len(items)}")
    return items[0]


class SharedMemoryGroup(_ProcessGroup):  # type: ignore[misc]
    """The methods have PyTorch's names and arguments, since its Python and C++ call them."""

    def __init__(self, link: Segment, gloo: Any) -> None:
        super().__init__(link.rank, link.size)
        self._link, self._gloo = link, gloo
        self._settings = gloo.options  # PyTorch changes a group's timeout there.
        self._line = Line(functools.partial(link.leave, "the program has ended"))

    def getBackendName(self) -> str:
        return NAME

    def shutdown(self) -> None:
        self._line.close()
        self._link.leave("the process group was destroyed")
        super().shutdown()

    def abort(self) -> None:
        self._link.leave("the process group was aborted")
        self._line.close()
        super().abort()

    def _submit(
        self, opts: Any, outputs: _Tensors, step: Callable[..., object], *args: Any
    ) -> Work:
        """Run ``step(link, *args)`` after all earlier collectives."""
        link = self._link
        if (seconds := opts.timeout.total_seconds()) <= 0:
            seconds = self._settings._timeout.total_seconds()

        def job() -> _Tensors:
            try:
                with link.turn(seconds), link.transfer():
                    step(link, *args)
            except TowercoreError as error:
                kind = Refusal if isinstance(error, ValueError) else dist.DistBackendError
                raise kind(str(error)) from error
            finally:
                if link.broken:
                    link.leave(link.broken)
            return outputs

        return self._line.submit(job, opts.asyncOp)

    def _by_gloo(self, method: str, opts: Any, outputs: _Tensors, *calls: tuple[Any, ...]) -> Work:
        """A reduction in its place in the order. Each of `calls` has arguments, the input last.

        The ranks first compare their calls, since Gloo aborts the process if they differ.
        """
        inputs = [f"{tuple(x.shape)} {x.dtype}" for x in _flat([args[-1] for args in calls])]
        root = [f"dst={opts.rootRank}"] if method == "reduce" else []
        words = ", ".join([*inputs, opts.reduceOp.op.name, *root])

        def step(link: Segment) -> None:
            link.agree(f"{method}({words}) through Gloo")
            try:
                for args in calls:
                    getattr(self._gloo, method)(*args, opts).wait()
            except (RuntimeError, TypeError, ValueError) as error:
                raise InvalidArgumentError(str(error)) from error

        return self._submit(opts, outputs, step)

    @takes(c10d.BarrierOptions)
    def barrier(self, opts: Any) -> Work:
        return self._submit(opts, [], Segment.agree, "barrier()")

    @takes(c10d.AllreduceOptions, "op")
    def allreduce(self, tensors: _Tensors, opts: Any) -> Work:
        if len(tensors) != 1 or (op := _op_of(opts, tensors)) is None:
            return self._by_gloo("allreduce", opts, tensors, (tensors,))
        call = f"all_reduce({op})"
        return self._submit(opts, tensors, _exchanges.all_reduce, call, op, tensors, True)

    @takes(c10d.AllreduceCoalescedOptions)
    def allreduce_coalesced(self, tensors: _Tensors, opts: Any) -> Work:
        if (op := _op_of(opts, tensors)) is None:
            return self._by_gloo("allreduce_coalesced", opts, tensors, (tensors,))
        call = f"all_reduce_coalesced({op})"
        return self._submit(opts, tensors, _exchanges.all_reduce, call, op, tensors, True)

    @takes(c10d.ReduceOptions, "root", "op")
    def reduce(self, tensors: _Tensors, opts: Any) -> Work:
        root = opts.rootRank
        if len(tensors) != 1 or not 0 <= root < self.size() or not (op := _op_of(opts, tensors)):
            return self._by_gloo("reduce", opts, tensors, (tensors,))
        call, keeps = f"reduce({op}, dst={root})", root == self._link.rank
        return self._submit(opts, tensors, _exchanges.all_reduce, call, op, tensors, keeps)

    @takes(c10d.BroadcastOptions, "root")
    def broadcast(self, tensors: _Tensors, opts: Any) -> Work:
        root, link = opts.rootRank, self._link

        def plan() -> tuple[Parcels, Parcels]:
            if _checks.between(root, 0, link.size - 1, "src") != link.rank:
                return {}, {root: _lone(tensors)}
            return {to: _lone(tensors) for to in range(link.size) if to != root}, {}

        return self._submit(opts, tensors, exchange, f"broadcast(src={root})", plan, True)

    @takes(c10d.GatherOptions, "root")
    def gather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> Work:
        root, link = opts.rootRank, self._link

        def plan() -> tuple[Parcels, Parcels]:
            is_root = _checks.between(root, 0, link.size - 1, "dst") == link.rank
            receives = for_each_rank(link, _lone(outputs), "gather_list") if is_root else {}
            return {root: _lone(inputs)}, receives

        return self._submit(opts, _flat(outputs), exchange, f"gather(dst={root})", plan)

    @takes(c10d.ScatterOptions, "root")
    def scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any) -> Work:
        root, link = opts.rootRank, self._link

        def plan() -> tuple[Parcels, Parcels]:
            is_root = _checks.between(root, 0, link.size - 1, "src") == link.rank
            sends = for_each_rank(link, _lone(inputs), "scatter_list") if is_root else {}
            return sends, {root: _lone(outputs)}

        return self._submit(opts, outputs, exchange, f"scatter(src={root})", plan)

    @takes(c10d.AllgatherOptions)
    def allgather(self, outputs: list[_Tensors], inputs: _Tensors, opts: Any) -> Work:
        def step(link: Segment) -> None:
            _all_gather(link, lambda: (_lone(outputs), _lone(inputs)))

        return self._submit(opts, _flat(outputs), step)

    @takes(c10d.AllgatherOptions, has_lists=False)
    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    @takes(c10d.AllgatherOptions)
    def all_gather_single_coalesced(self, outputs: _Tensors, inputs: _Tensors, opts: Any) -> Work:
        def step(link: Segment) -> None:
            for whole, own in zip(outputs, inputs, strict=True):
                _all_gather(link, lambda: (pieces(link, whole, "output"), own))  # noqa: B023

        return self._submit(opts, outputs, step)

    @takes(c10d.ReduceScatterOptions, "op")
    def reduce_scatter(self, outputs: _Tensors, inputs: list[_Tensors], opts: Any) -> Work:
        if len(outputs) != 1 or (op := _op_of(opts, outputs)) is None:
            return self._by_gloo("reduce_scatter", opts, outputs, (outputs, inputs))
        arguments = f"reduce_scatter({op})", op, outputs[0], lambda: _lone(inputs)
        return self._submit(opts, outputs, _exchanges.reduce_scatter, *arguments)

    @takes(c10d.ReduceScatterOptions, has_lists=False)
    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    @takes(c10d.ReduceScatterOptions)
    def reduce_scatter_single_coalesced(
        self, outputs: _Tensors, inputs: _Tensors, opts: Any
    ) -> Work:
        pairs = list(zip(outputs, inputs, strict=True))
        if (op := _op_of(opts, outputs)) is None:
            return self._by_gloo("_reduce_scatter_base", opts, outputs, *pairs)

        def step(link: Segment) -> None:
            for own, whole in pairs:
                parts = functools.partial(pieces, link, whole, "input")
                _exchanges.reduce_scatter(link, f"reduce_scatter({op})", op, own, parts)

        return self._submit(opts, outputs, step)

    @takes(c10d.AllToAllOptions)
    def alltoall(self, outputs: _Tensors, inputs: _Tensors, opts: Any) -> Work:
        link = self._link

        def plan() -> tuple[Parcels, Parcels]:
            return for_each_rank(link, inputs, "input"), for_each_rank(link, outputs, "output")

        return self._submit(opts, outputs, exchange, "all_to_all()", plan)

    @takes(c10d.AllToAllOptions, has_lists=False)
    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: Any, input_sizes: Any, opts: Any
    ) -> Work:
        link = self._link

        def plan() -> tuple[Parcels, Parcels]:
            sends = pieces(link, input, "input", input_sizes)
            receives = pieces(link, output, "output", output_sizes)
            return for_each_rank(link, sends, "input"), for_each_rank(link, receives, "output")

        return self._submit(opts, [output], exchange, "all_to_all()", plan)


def _all_gather(link: Segment, arguments: Callable[[], tuple[_Tensors, Tensor]]) -> None:
    def plan() -> tuple[Parcels, Parcels]:
        outputs, own = arguments()
        return dict.fromkeys(range(link.size), own), for_each_rank(link, outputs, "output")

    exchange(link, "all_gather()", plan, True)


def _flat(nested: Any) -> _Tensors:
    return [nested] if isinstance(nested, Tensor) else [x for item in nested for x in _flat(item)]

"""Starts a process group's collectives, in shared memory or else through Gloo."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from towercore.distribute._group import Group
from towercore.errors import InvalidArgumentError, TowercoreError
from towercore.torch import _calls
from towercore.torch._segment import Segment
from towercore.torch._staging import StagedData, flat, is_integer
from towercore.torch._work import JobQueue

_OPS = {"SUM": "sum", "AVG": "mean", "PRODUCT": "prod", "MIN": "min", "MAX": "max"}
_LOGICAL_OPS = {"sum": "max", "prod": "min", "min": "min", "max": "max"}
_REALS = torch.float32, torch.float64, torch.float16, torch.bfloat16
_NUMBERS = frozenset([*_REALS, torch.int64, torch.int32, torch.int8, torch.uint8])


class Refusal(dist.DistBackendError, InvalidArgumentError):
    """Gloo refuses arguments with a `RuntimeError` or a `ValueError`, and this is both."""


class CollectiveStarter:
    """Starts the collectives of one process group.

    `inner` is a group of Gloo's, and `settings` its options, in which PyTorch changes the timeout.
    Without a `segment`, the ranks share no memory, and Gloo carries everything.
    """

    def __init__(self, inner: Any, settings: Any, segment: Segment | None) -> None:
        self._inner, self._settings, self._segment = inner, settings, segment
        self._rank, self._size = inner.rank(), inner.size()
        self._queue = JobQueue(functools.partial(_leave, segment, "the program has ended"))
        self.latest: Any = None  # This keeps a handle alive on its way through the dispatcher.

    def leave(self, reason: str) -> None:
        _leave(self._segment, reason)

    def close(self) -> None:
        self._queue.close()

    def start(self, name: str, data: Sequence[Any], opts: Any) -> Any:
        """Start a call of the group's method `name`, and return its handle.

        The choice of shared memory or Gloo depends only on what must be equal on all ranks.
        """
        outputs, segment = flat(data[0]) if data else [], self._segment
        root = opts.rootRank if name in ("reduce", "broadcast") else None
        writes = root is None or (root == self._rank) == (name == "reduce")
        how, is_shared, divisor = opts, segment is not None, 0
        if name in _calls.REDUCTIONS:
            kinds = tuple([None if x.is_sparse else x.dtype for x in outputs])
            num_parts = len(outputs) if name == "allreduce" else 1
            how = _reduction_options(int(opts.reduceOp.op), kinds, root, num_parts > 1)
            is_shared &= how.op is not None
            if how.is_for_mean:
                divisor, opts = self._size * num_parts, _with_sum(opts)
        staged = StagedData(
            data, not is_shared, divisor, is_shared and name == "allreduce_coalesced"
        )
        if segment is None:
            work = self._by_gloo(name, staged, opts, writes)
            if not staged.copies:
                return work

        def job() -> list[Tensor]:
            if segment is None:
                work.wait()
            elif is_shared:
                self._run_shared(segment, opts, getattr(_calls, name), *staged.data, how)
            else:
                self._run_shared(segment, opts, self._agree_on_gloo, name, staged, opts, writes)
            if writes and staged.copies:
                staged.write_back()
            return outputs

        return self._queue.submit(job, opts.asyncOp)

    def _run_shared(self, segment: Segment, opts: Any, step: Any, *args: Any) -> None:
        """Run `step` on the segment's ranks, and turn towercore's errors into PyTorch's."""
        if (seconds := opts.timeout.total_seconds()) <= 0:
            seconds = self._settings._timeout.total_seconds()
        try:
            segment.group.timeout = seconds
            step(segment.group, *args)
        except TowercoreError as error:
            kind = Refusal if isinstance(error, ValueError) else dist.DistBackendError
            raise kind(str(error)) from error
        finally:
            if segment.link.broken:
                segment.leave(segment.link.broken)

    def _by_gloo(self, name: str, staged: StagedData, opts: Any, writes: bool) -> Any:
        # Gloo's `reduce` also overwrites the tensors of the ranks that are not its root.
        if staged.data and (writes or name == "reduce"):
            torch.autograd.graph.increment_version(flat(staged.data[0]))
        with torch.no_grad():
            return getattr(self._inner, name)(*staged.data, opts)

    def _agree_on_gloo(
        self, ranks: Group, name: str, staged: StagedData, opts: Any, writes: bool
    ) -> None:
        """The ranks first compare their calls, since Gloo aborts the process if they differ."""
        inputs = [f"{tuple(x.shape)} {x.dtype}" for x in flat(staged.data[-1])]
        root = [f"dst={opts.rootRank}"] if name == "reduce" else []
        call = f"{name}({', '.join([*inputs, opts.reduceOp.op.name, *root])}) through Gloo"
        with ranks.guard(call):
            ranks.agree(last=True)
        try:
            self._by_gloo(name, staged, opts, writes).wait()
        except (RuntimeError, TypeError, ValueError) as error:
            raise InvalidArgumentError(str(error)) from error


def _leave(segment: Segment | None, reason: str) -> None:
    if segment is not None:
        segment.leave(reason)


@functools.lru_cache(256)
def _reduction_options(
    code: int, dtypes: tuple[torch.dtype | None, ...], root: Any, has_parts: bool
) -> _calls.ReductionOptions:
    """How to run a reduction. In `dtypes`, a sparse tensor has None.

    Gloo's mean overflows for integers, and is wrong if a rank brings several tensors (`has_parts`).
    So such a mean is run as a sum, and divided afterwards.
    """
    op = _OPS.get(dist.ReduceOp.RedOpType(code).name)
    integers = {dtype for dtype in dtypes if dtype is not None and is_integer(dtype)}
    if op == "mean" and (integers or has_parts):
        is_covered = _NUMBERS.issuperset(set(dtypes) - integers)
        return _calls.ReductionOptions("sum" if is_covered else None, "sum for a mean", True, root)
    if not _NUMBERS.issuperset(dtypes):
        op = _LOGICAL_OPS.get(op or "") if dtypes == (torch.bool,) else None
    return _calls.ReductionOptions(op, str(op), False, root)


def _with_sum(opts: Any) -> Any:
    """A copy of the options that asks for a sum. The caller may use its own again."""
    other = type(opts)()
    for name in "asyncOp", "timeout", "rootRank":
        if hasattr(opts, name):
            setattr(other, name, getattr(opts, name))
    return other

"""Where code is running: in a tower, or across them."""

from __future__ import annotations

import dataclasses
import functools
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import Context, ContextVar, copy_context
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar

import numpy as np

from towercore import _checks
from towercore._kernels.arrays.keys import literal_key
from towercore._kernels.arrays.leaves import read
from towercore._kernels.arrays.trees import flatten
from towercore._kernels.ops.reduce_plan import OPS
from towercore._kernels.runtime.guard import Changes
from towercore.devices._device import Device
from towercore.devices._layout import cores_of
from towercore.distribute._run import Call, Run, Status
from towercore.distribute._values import PerDevice, unwrap
from towercore.errors import ContextError, InvalidArgumentError

if TYPE_CHECKING:
    from towercore.distribute._strategy import DistributionStrategy

_current: ContextVar[DistributionContext | None] = ContextVar("context", default=None)
_running: ContextVar[tuple[InTowerContext, Run, Context] | None] = ContextVar("run", default=None)
"""In a tower: its context, its run, and the Python context of whoever started that."""
merging: ContextVar[bool] = ContextVar("merging", default=False)
"""Whether this runs in the function of a `merge_call`."""

_T = TypeVar("_T")

default_strategy: list[DistributionStrategy] = []
"""Filled in by the module that defines it, which is above this one."""


def current_context() -> DistributionContext | None:
    """The running tower's context, or that of a strategy's scope or merge function, or None."""
    return _current.get()


def current_tower_context() -> InTowerContext | None:
    """The running tower's context. None elsewhere, and so inside a merge function."""
    context = _current.get()
    return context if isinstance(context, InTowerContext) else None


def current_strategy() -> DistributionStrategy:
    """The strategy in whose scope this runs. Outside any, it is a default one with one tower."""
    context = _current.get()
    return default_strategy[0] if context is None else context.strategy


def is_cancelled() -> bool:
    """Whether this runs in a tower whose call has failed."""
    running = _running.get()
    return running is not None and running[1].error is not None


def unless_left_behind(action: Callable[..., _T], *args: Any) -> _T:
    """Touch state that outlives a call, unless this runs in a tower that was left behind."""
    running = _running.get()
    return action(*args) if running is None else running[1].status.unless_abandoned(action, *args)


def refuse_in_tower(name: str) -> None:
    running = _running.get()
    context = current_tower_context() if running is None else running[0]
    if context is not None:
        raise ContextError(
            f"{name} works across towers, but was called inside tower {context.tower_id}; "
            "call it outside for_each_tower, or from a merge_call"
        )


def refuse_in_one_tower_of_several(name: str) -> None:
    context = current_tower_context()
    if context is not None and context.num_towers > 1:
        raise ContextError(
            f"{name} inside one tower of {context.num_towers} would race with the others; "
            "use merge_call or an optimizer"
        )


@dataclasses.dataclass(frozen=True)
class DistributionContext:
    """The base of the two contexts. Both are frozen values."""

    strategy: DistributionStrategy

    def __post_init__(self) -> None:
        if not hasattr(self.strategy, "_group"):
            raise InvalidArgumentError(
                f"strategy: expected a DistributionStrategy, got a {type(self.strategy).__name__}"
            )

    def scope(self) -> AbstractContextManager[Self]:
        """Make this the current context."""
        return Changes(self._begin_scope)

    def _begin_scope(self, changes: Changes) -> Self:
        changes.set(_current, self)
        return self


@dataclasses.dataclass(frozen=True)
class CrossTowerContext(DistributionContext):
    """The context of a strategy's scope and of a merge function."""


@dataclasses.dataclass(frozen=True)
class InTowerContext(DistributionContext):
    """The context of one tower, with its collectives.

    Every tower must make the same collective calls in the same order, and each owns its result.

    Examples
    --------
    >>> def step():
    ...     ctx = tc.current_tower_context()
    ...     return int(ctx.all_reduce(ctx.tower_id + 1))
    >>> with tc.MirroredStrategy(3) as strategy:
    ...     strategy.for_each_tower(step).values
    (6, 6, 6)
    """

    tower_id: int
    _status: ClassVar[Status] = Status()  # which a running tower's context replaces with its own

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_status"}

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(
            self, "tower_id", _checks.position(self.tower_id, self.num_towers, "tower_id")
        )

    @property
    def num_towers(self) -> int:
        """The number of towers, in all processes."""
        return self.strategy._group.size

    @property
    def local_id(self) -> int:
        """The tower's position among those of this process."""
        tower_ids = self.strategy._group.tower_ids
        if not tower_ids[0] <= self.tower_id <= tower_ids[-1]:
            raise ContextError(f"tower {self.tower_id} belongs to another process")
        return self.tower_id - tower_ids[0]

    @property
    def device(self) -> str:
        """The name of the tower's device."""
        return self.strategy.devices[self.local_id].name

    @property
    def devices(self) -> tuple[Device, ...]:
        """The cores of the tower's device, such as for the stages of a pipeline."""
        return cores_of(self.strategy.devices[self.local_id])

    @property
    def rng(self) -> np.random.Generator:
        """A generator that derives from the strategy's seed and step, and from `tower_id`."""
        return self._status.unless_abandoned(self.strategy._streams.of_tower, self.tower_id)

    @property
    def cancelled(self) -> bool:
        """True once the call has failed, timed out or been interrupted, so that a loop can end."""
        return self._status.has_failed

    def _enter(self, name: str) -> tuple[Run, Context, int]:
        """The run, the Python context of whoever started that, and `local_id`."""
        running = _running.get()
        if running is not None:
            context, run, outer = running
            local = context.tower_id - run.group.tower_ids[0]
            if (
                context.strategy is self.strategy
                and context.tower_id == self.tower_id
                and run.thread_ids[local] == threading.get_ident()
                and local in run.running
            ):
                return run, outer, local
        raise ContextError(
            f"{name.partition('(')[0]} must be called by tower {self.tower_id} itself, "
            "during for_each_tower"
        )

    def _meet(self, name: str, payload: Any, work: Callable[..., list[Any]], *args: Any) -> Any:
        run, _, local = self._enter(name)
        return run.meet(local, Call(name, None, payload), functools.partial(work, *args))

    def all_reduce(self, tree: Any, op: str = "sum", *, weight: Any = None, out: Any = None) -> Any:
        """Reduce a tree over all towers, as `tc.reduce` does.

        Parameters
        ----------
        tree : tree
        op : {"sum", "mean", "min", "max", "prod"}
        weight : number, optional
            This tower's weight, such as its number of rows. All towers give one, or none does.
        out : tree, optional
            Receives the result; `out=tree` is in place. All towers give one, or none does.
        """
        op = _checks.one_of(op, OPS, "op")
        name = f"all_reduce({op!r}{given(weight, 'weight')}{given(out, 'out')})"
        leaves = _read_early(tree)
        targets = None if out is None else leaves if out is tree else _read_early(out)
        result = self._meet(name, (leaves, weight, targets), self.strategy._group.all_reduce, op)
        return result if out is None else out

    def reduce_scatter(self, tree: Any, axis: Any, op: str = "sum", *, weight: Any = None) -> Any:
        """Reduce over all towers, and return this tower's balanced shard along `axis`."""
        op = _checks.one_of(op, OPS, "op")
        flatten(axis)  # refuses one that holds itself
        name = f"reduce_scatter(axis={_axis_text(axis)}, {op!r}{given(weight, 'weight')})"
        return self._meet(name, (tree, weight), self.strategy._group.reduce_scatter, op, axis)

    def all_gather(self, tree: Any, axis: Any) -> Any:
        """Join all towers' trees along `axis`, an integer or a tree of them."""
        flatten(axis)  # refuses one that holds itself
        name = f"all_gather(axis={_axis_text(axis)})"
        return self._meet(name, tree, self.strategy._group.all_gather, axis)

    def broadcast(self, tree: Any, root: int = 0) -> Any:
        """A copy of tower `root`'s tree. The other towers' trees are not read."""
        root = _checks.position(root, self.num_towers, "root")
        payload = tree if root == self.tower_id else None
        return self._meet(f"broadcast(root={root})", payload, self.strategy._group.broadcast, root)

    def barrier(self) -> None:
        """Wait for all towers."""
        self._meet("barrier()", None, self.strategy._group.barrier)

    def merge_call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Pause all towers, and run ``fn(strategy, *args)`` once, with each argument a `PerDevice`.

        The first tower's `fn` runs, on the thread that called `for_each_tower`. Each tower gets
        the result, or its own part of any `PerDevice` in it.
        """
        run, outer, local = self._enter("merge_call")
        _checks.function(fn, "fn")
        label, code = _code_of(fn)
        arguments = "".join([", ..."] * len(args) + [f", {key}=..." for key in sorted(kwargs)])
        call = Call(f"merge_call({label}{arguments})", code, (fn, args, kwargs))
        return run.meet(local, call, lambda given: outer.copy().run(self._merge, given), True)

    merge_run = merge_call

    def _merge(self, payloads: list[Any]) -> list[Any]:
        fns, args, kwargs = zip(*payloads, strict=True)
        wrap: Callable[..., PerDevice[Any]] = self.strategy._per_device
        _current.set(CrossTowerContext(self.strategy))
        merging.set(True)
        result = fns[0](
            self.strategy,
            *map(wrap, zip(*args, strict=True)),
            **{key: wrap([each[key] for each in kwargs]) for key in kwargs[0]},
        )
        return unwrap(result, len(payloads))


def tower_contexts(strategy: DistributionStrategy, run: Run) -> list[Context]:
    """For each tower, a copy of the caller's Python context, in which it is running."""
    outer = copy_context()
    copies = []
    for tower in run.group.tower_ids:
        # Made afresh, since a strategy that kept them would be in a cycle, and its threads would
        # outlive it until a collection. The checks would be a tenth of an empty call.
        context = object.__new__(InTowerContext)
        context.__dict__.update(strategy=strategy, tower_id=tower, _status=run.status)
        copy = outer.copy()
        copy.run(_current.set, context)
        copy.run(_running.set, (context, run, outer))
        copies.append(copy)
    return copies


def _read_early(tree: Any) -> Any:
    """A tower reads its own tree before it meets the others, since its core has those objects.

    If that fails, the tower that leads reads it again, and so all towers get the error.
    """
    try:
        return read(tree, "tree{at}")
    except Exception:
        return tree


def given(value: Any, name: str) -> str:
    return "" if value is None else f", {name}=..."


def _axis_text(axis: Any) -> str:
    """The same for equal trees of axes."""
    if isinstance(axis, Mapping):
        items = (f"{literal_key(key)!r}: {_axis_text(part)}" for key, part in axis.items())
        return "{" + ", ".join(sorted(items)) + "}"
    if isinstance(axis, tuple | list):
        return f"({', '.join(map(_axis_text, axis))})"
    return str(axis)


def _code_of(fn: Any) -> tuple[str, object]:
    """A function's name and its code, which its closures and bound methods share."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    code = getattr(fn, "__code__", None)
    if code is not None:
        return f"{code.co_name} of line {code.co_firstlineno}", code
    return getattr(fn, "__qualname__", type(fn).__qualname__), None

"""Where code is running: in a tower, or across them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from towercore import _checks
from towercore._kernels import exchange as kernels
from towercore._kernels.exchange import Run, Seat, Status
from towercore._kernels.runtime import Changes
from towercore.devices._device import Device
from towercore.devices._layout import cores_of
from towercore.distribute._collectives import Collectives
from towercore.distribute._group import LONE_GROUP, Group
from towercore.distribute._origins import Origin
from towercore.distribute._random import Streams
from towercore.distribute._values import PerDevice, unwrap
from towercore.errors import ContextError, InvalidArgumentError

_current: ContextVar[DistributionContext | None] = kernels.current
_running: ContextVar[tuple[InTowerContext, Run] | None] = kernels.running
merging: ContextVar[bool] = ContextVar("merging", default=False)
"""Whether this runs in the function of a `merge_call`."""

_T = TypeVar("_T")


def current_context() -> DistributionContext | None:
    """The running tower's context, or that of a strategy's scope or merge function, or None."""
    return _current.get()


def current_tower_context() -> InTowerContext | None:
    """The running tower's context. None elsewhere, and so inside a merge function."""
    context = _current.get()
    return context if isinstance(context, InTowerContext) else None


def current_group() -> Group:
    """The towers of the current strategy."""
    context = _current.get()
    return LONE_GROUP if context is None else context._group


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
    context = _current.get() if running is None else running[0]
    if context is not None and isinstance(context, InTowerContext):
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

    strategy: Any  # a DistributionStrategy

    def __post_init__(self) -> None:
        if not hasattr(self.strategy, "_group"):
            raise InvalidArgumentError(
                f"strategy: expected a DistributionStrategy, got a {type(self.strategy).__name__}"
            )

    @property
    def _group(self) -> Group:
        group: Group = self.strategy._group
        return group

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
class InTowerContext(DistributionContext, Collectives):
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
    # A running tower's context replaces these two with its own.
    _status: ClassVar[Status] = Status()
    _seat: ClassVar[Seat | None] = None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(
            self, "tower_id", _checks.between(self.tower_id, 0, self.num_towers - 1, "tower_id")
        )

    @property
    def num_towers(self) -> int:
        """The number of towers, in all processes."""
        return self._group.size

    @property
    def local_id(self) -> int:
        """The tower's position among those of this process."""
        tower_ids = self._group.tower_ids
        if not tower_ids[0] <= self.tower_id <= tower_ids[-1]:
            raise ContextError(f"tower {self.tower_id} belongs to another process")
        return self.tower_id - tower_ids[0]

    @property
    def device(self) -> str:
        """The name of the tower's device."""
        return self._group.devices[self.local_id].name

    @property
    def devices(self) -> tuple[Device, ...]:
        """The cores of the tower's device, such as for the stages of a pipeline."""
        return cores_of(self._group.devices[self.local_id])

    @property
    def _streams(self) -> Streams:
        streams: Streams = self.strategy._progress.streams
        return streams

    @property
    def rng(self) -> np.random.Generator:
        """A generator that derives from the strategy's seed and step, and from `tower_id`."""
        return self._status.unless_abandoned(self._streams.of_tower, self.tower_id)

    @property
    def cancelled(self) -> bool:
        """True once the call has failed, timed out or been interrupted, so that a loop can end."""
        return self._status.has_failed

    def rng_for(self, index: int) -> np.random.Generator:
        """A new generator that derives only from the strategy's seed and step, and from `index`.

        So a task draws the same numbers on whichever tower it runs, however many there are.
        """
        index = _checks.seed(index, "index")
        return self._status.unless_abandoned(self._streams.of_task, index)

    def _enter(self, name: str) -> tuple[Run, Seat]:
        """For a context that may be only equal to the running tower's own."""
        running = _running.get()
        if running is not None:
            context, run = running
            is_same = context.strategy is self.strategy and context.tower_id == self.tower_id
            if is_same and context._seat is not None and context._seat.is_mine():
                return run, context._seat
        raise ContextError(
            f"{name} must be called by tower {self.tower_id} itself, during for_each_tower"
        )

    def _seat_for(self, name: str) -> Seat:
        seat = self._seat
        return seat if seat is not None and seat.is_mine() else self._enter(name)[1]

    def merge_call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Pause all towers, and run ``fn(strategy, *args)`` once, with each argument a `PerDevice`.

        The first tower's `fn` runs, on the thread that called `for_each_tower`. Each tower gets
        the result, or its own part of any `PerDevice` in it.
        """
        run, seat = self._enter("merge_call")
        _checks.function(fn, "fn")
        label, code = _code_of(fn)
        arguments = "".join([", ..."] * len(args) + [f", {key}=..." for key in sorted(kwargs)])
        name = f"merge_call({label}{arguments})"
        return seat.meet(name, self._merge, run, (fn, args, kwargs), code, True)

    merge_run = merge_call

    def _merge(self, group: Group, payloads: list[Any], run: Run) -> list[Any]:
        _, args, kwargs = payloads[0]
        differs = group.compare({**dict(enumerate(args)), **kwargs})
        return run.outer.copy().run(self._run_merge_function, payloads, Origin(differs=differs))

    def _run_merge_function(self, payloads: list[Any], origin: Origin) -> list[Any]:
        fns, args, kwargs = zip(*payloads, strict=True)

        def wrap(key: int | str, trees: Any) -> PerDevice[Any]:
            values = [tree[key] for tree in trees]
            group = self._group
            return PerDevice._of(
                values, group.devices, group.tower_ids, origin._replace(path=(key,))
            )

        _current.set(CrossTowerContext(self.strategy))
        merging.set(True)
        result = fns[0](
            self.strategy,
            *[wrap(position, args) for position in range(len(args[0]))],
            **{key: wrap(key, kwargs) for key in kwargs[0]},
        )
        return unwrap(result, len(payloads))


def _code_of(fn: Any) -> tuple[str, object]:
    """A function's name and its code, which its closures and bound methods share."""
    while isinstance(fn, functools.partial):
        fn = fn.func
    code = getattr(fn, "__code__", None)
    if code is not None:
        return f"{code.co_name} of line {code.co_firstlineno}", code
    return getattr(fn, "__qualname__", type(fn).__qualname__), None

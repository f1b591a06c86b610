"""The contexts, which say whether code is running in a tower or outside them, and for whom."""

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
"""Whether the current code runs in the function of a `merge_call`."""

_T = TypeVar("_T")


def current_context() -> DistributionContext | None:
    """The context in which the calling code runs, or None if there is none.

    It is an `InTowerContext` in a tower, and a `CrossTowerContext` in a strategy's scope or in the
    function of a `merge_call`.
    """
    return _current.get()


def current_tower_context() -> InTowerContext | None:
    """The `InTowerContext` of the running tower, which has its id and its collectives.

    It is None outside the towers, and so also in the function of a `merge_call`.
    """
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
    """Call `action`, which changes lasting state. A tower that was left behind ends instead."""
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
    """The base of `InTowerContext` and `CrossTowerContext`.

    A context is a frozen value, whose `strategy` is the one that it belongs to.
    """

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
        """A context manager that makes this the current context."""
        return Changes(self._begin_scope)

    def _begin_scope(self, changes: Changes) -> Self:
        changes.set(_current, self)
        return self


@dataclasses.dataclass(frozen=True)
class CrossTowerContext(DistributionContext):
    """The context outside the towers: in a strategy's scope, or in a `merge_call`'s function."""


@dataclasses.dataclass(frozen=True)
class InTowerContext(DistributionContext, Collectives):
    """The context of one tower, which `tc.current_tower_context()` returns.

    `tower_id` counts the towers of all processes, from 0. Most of the methods are collectives:
    every tower must call the same ones in the same order, from its own thread, and each gets a
    result of its own. If a collective refuses a tower's tree or `out`, every tower gets the
    exception, and may catch it. An invalid option, such as an unknown `op`, raises only in the
    tower that gave it.

    Notes
    -----
    An `out` may be the input itself, or overlap it in any other way. If any tower's is refused,
    none is written. If the call of `for_each_tower` fails during a collective, `out` may be written
    until that call raises. A tree with a column, which is a list of items, takes no `out`.

    A tree may hold None and `IndexedSlices`. A sparse leaf stays sparse when it is reduced, cut or
    joined, unless some tower's is dense. Between processes, columns and sparse leaves travel as
    pickles. Labels, units, and dicts whose keys are not strings, integers or tuples of those cost a
    further round of messages, in which the ranks compare them.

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
    # These defaults are for a context that a user makes. A running tower's has its own values.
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
        """This tower's generator, which derives from the seed, the step and `tower_id`.

        It carries on from call to call until the strategy's step changes. Dropout has separate
        streams, which only training advances.
        """
        return self._status.unless_abandoned(self._streams.of_tower, self.tower_id)

    @property
    def cancelled(self) -> bool:
        """Whether this call of `for_each_tower` has failed, timed out or been interrupted.

        That includes a failure in another rank. A long loop with no collective can look at it, and
        end early. Recurrent layers do so between the pieces of a long sequence.
        """
        return self._status.has_failed

    def rng_for(self, index: int) -> np.random.Generator:
        """A new generator that derives only from the strategy's seed and step, and from `index`.

        So a task draws the same numbers on whichever tower it runs, however many there are. `index`
        is an integer from 0 to below ``2**8192``.
        """
        index = _checks.seed(index, "index")
        return self._status.unless_abandoned(self._streams.of_task, index)

    def _enter(self, name: str) -> tuple[Run, Seat]:
        """The run and seat of the calling tower, of whose context this one may be a copy."""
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
        """Pause all towers, and call ``fn(strategy, *args, **kwargs)`` once.

        Each argument arrives as a `PerDevice` of what the towers gave. `fn` runs on the thread that
        called `for_each_tower`, and under MPI once in each rank. It may assign to variables and
        call the strategy's methods, but may not run the towers or close the strategy. All towers
        must give the same function; of several closures, the first tower's is called.

        Each tower gets the result, with its own value of any `PerDevice` in it. If `fn` raises,
        every tower gets the exception. `merge_run` is another name for this method.

        Examples
        --------
        >>> def step(x):
        ...     return tc.current_tower_context().merge_call(lambda _, xs: max(xs.values), x)
        >>> with tc.MirroredStrategy(2) as strategy:
        ...     strategy.for_each_tower(step, tc.PerDevice([3, 8])).values
        (8, 8)
        """
        run, seat = self._enter("merge_call")
        _checks.function(fn, "fn")
        label, code = _code_of(fn)
        arguments = "".join([", ..."] * len(args) + [f", {key}=..." for key in sorted(kwargs)])
        name = f"merge_call({label}{arguments})"
        return seat.meet(name, self._merge, run, (fn, args, kwargs), code, True)

    merge_run = merge_call

    def _merge(self, group: Group, payloads: list[Any], run: Run) -> list[Any]:
        """Compare the arguments between ranks, for `fetch`, and call the merge function."""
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

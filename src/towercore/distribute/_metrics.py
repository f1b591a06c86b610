"""Values of which each tower has its own, and which are combined when they are read."""

import itertools
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore import _migration
from towercore._kernels.arrays import Reduction, copy
from towercore.distribute._context import (
    InTowerContext,
    current_group,
    current_tower_context,
    unless_left_behind,
)
from towercore.distribute._digests import checksum
from towercore.distribute._group import OUTSIDE, Group
from towercore.distribute._variable import fitted, frozen, native_copy
from towercore.errors import ContextError, InvalidArgumentError, TowerMismatchError
from towercore.foreign.meaning import Meaning, compare, meaning_of

_READ = f"the read of a TowerLocalVariable{OUTSIDE}"
_clock = itertools.count()
_runs: "weakref.WeakKeyDictionary[Group, int]" = weakref.WeakKeyDictionary()
_last_run_on_ranks: list[tuple[int, Group]] = []


def note_run_on_ranks(group: Group) -> None:
    """Record that towers are about to run on several ranks.

    Another rank's towers may then write to any `TowerLocalVariable` that exists now, even if this
    rank's do not, so reading it has to involve all ranks.
    """
    _runs[group] = _runs.get(group, 0) + 1
    _last_run_on_ranks[:] = [(next(_clock), group)]


class TowerLocalVariable:
    """A value of which each tower has its own, such as a metric.

    Inside a tower, every method acts on that tower's value. Outside, `value` is the reduction of
    all towers' values, and reads back what was assigned there, on any number of towers.

    Under MPI the reduction is over all ranks, in the strategy's scope or after it, so all ranks
    must read it together. Outside towers they must also all make the same changes to it.

    Parameters
    ----------
    value : array
        What each tower starts from, so a sum usually starts from zero. It fixes the shape and the
        dtype: write ``0.0`` for a sum of floats.
    op : {"sum", "mean", "min", "max", "prod"}
        How the towers' values combine.

    Examples
    --------
    >>> rows = tc.TowerLocalVariable(0)
    >>> with tc.MirroredStrategy(2) as strategy:
    ...     _ = strategy.for_each_tower(rows.assign_add, tc.PerDevice([3, 2]))
    >>> int(rows.value)
    5
    """

    def __init__(self, value: Any, op: str = "sum") -> None:
        self._initial = frozen(native_copy(value))
        Reduction(op, None, 1).run([self._initial], [None])  # refuses what `value` would
        self._op = op
        self._restart(self._initial, self._initial)
        self._was_set = False

    def _restart(self, first: NDArray[Any], others: NDArray[Any]) -> None:
        """Drop what towers have written. Tower 0 starts from `first`, the rest from `others`."""
        self._starts = first, others
        self._values: dict[int, NDArray[Any]] = {}  # by local id
        self._num_towers = 1  # the most towers in this process of any strategy that has written
        self._writers: Group | None = None
        self._is_partial = False  # whether the towers of other ranks have values too
        self._since = next(_clock)
        self._was_set = True  # whether it has changed outside towers since the ranks last read it
        # A rank that restarts later than the others drops its towers' parts, which a read detects.
        self._runs_before = _runs.copy()
        self._labels: list[Meaning] = []  # the labels of the first value that had any

    def _fitted(self, value: Any, name: str, broadcast: bool = False) -> NDArray[Any]:
        array = fitted(value, self._initial, name, broadcast)
        if (labels := meaning_of(value)) is not None:
            # Appending before comparing lets one of two racing towers see the other's labels.
            self._labels.append(labels)
            del self._labels[1:]
            compare([self._labels[0], labels], ["an earlier value", name].__getitem__)
        return array

    @property
    def op(self) -> str:
        """How the towers' values combine."""
        return self._op

    def _of_tower(self, local: int, tower: int) -> NDArray[Any]:
        return self._values.get(local, self._starts[tower > 0])

    def _write(self, context: InTowerContext, array: NDArray[Any]) -> None:
        unless_left_behind(self._values.__setitem__, context.local_id, frozen(array))
        group = self._writers = context._group
        self._num_towers = max(self._num_towers, len(group.devices))
        self._is_partial = group.spans_processes

    def _readers(self) -> Group:
        """The towers whose values make up the result."""
        group = current_group()
        if group.spans_processes:
            return group
        if self._writers is not None:
            return self._writers if self._is_partial else group
        for when, ranks in _last_run_on_ranks:
            if when > self._since:
                return ranks
        if self._is_partial:
            raise ContextError(
                "this TowerLocalVariable was copied on one rank, and has only that rank's part; "
                "read it in an MPIStrategy's scope, or copy its value in its place"
            )
        return group

    @property
    def value(self) -> NDArray[Any]:
        """This tower's value, or outside a tower, the reduction of all. It is read-only."""
        if (context := current_tower_context()) is not None:
            return self._of_tower(context.local_id, context.tower_id)
        group = self._readers()
        count = max(self._num_towers, len(group.devices))
        values = [self._of_tower(local, group.first + local) for local in range(count)]
        if group.spans_processes:
            runs = self._runs_before.get(group, 0)
            change = (checksum(self._starts[0]), runs) if self._was_set else ()
            with group.guard(_READ):
                own = change, values, next(iter(self._labels), None)
                changes, by_rank, labels = zip(*group.all_values([own], last=True), strict=True)
            compare(labels, "rank {}'s value".format)
            if len(set(changes)) > 1:
                raise TowerMismatchError(
                    "the ranks have changed a TowerLocalVariable differently outside their towers; "
                    "call reset or assign alike on all ranks, and add a rank's own part in a tower"
                )
            values, self._was_set = [value for own in by_rank for value in own], False
        return frozen(Reduction(self._op, None, len(values)).run(values, [None])[0])

    def assign(self, value: Any) -> None:
        """Replace this tower's value. Outside a tower, make `value` the reduction of all."""
        array = frozen(copy(self._fitted(value, "value")))
        if (context := current_tower_context()) is not None:
            self._write(context, array)
        elif self._op in ("sum", "prod"):  # The other towers then count for nothing.
            self._restart(array, frozen(np.full_like(array, self._op == "prod")))
        else:
            self._restart(array, array)

    def assign_add(self, delta: Any) -> None:
        """Add an array or a number to this tower's value, or outside a tower, to the reduction.

        A product over several towers can be added to only inside a tower.
        """
        array = self._fitted(delta, "delta", broadcast=True)

        def plus(value: NDArray[Any]) -> NDArray[Any]:
            return frozen(np.asarray(np.add(value, array)))

        if (context := current_tower_context()) is not None:
            return self._write(context, plus(self.value))
        group = self._writers or current_group()
        if self._op == "prod" and max(self._num_towers, current_group().size, group.size) > 1:
            raise InvalidArgumentError("a product over towers can be added to only inside a tower")
        to_all = self._op not in ("sum", "prod")  # Otherwise only tower 0's value changes.
        first, others = self._starts
        self._starts = plus(first), plus(others) if to_all else others
        self._was_set = True
        for local, value in list(self._values.items()):
            if to_all or group.first + local == 0:
                self._values[local] = plus(value)

    def reset(self) -> None:
        """Go back to the starting value: on this tower, or outside a tower, on all of them."""
        if (context := current_tower_context()) is not None:
            self._write(context, self._initial)
        else:
            self._restart(self._initial, self._initial)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.value, dtype=dtype, copy=copy)

    def __getstate__(self) -> dict[str, Any]:
        return {
            k: v
            for k, v in vars(self).items()
            if k not in ("_writers", "_since", "_labels", "_runs_before")
        }

    def __setstate__(self, state: Any) -> None:
        _migration.restore(self, state, _migration.tower_local_variable)
        self._writers, self._since, self._labels = None, next(_clock), []
        self._runs_before = _runs.copy()

    def __repr__(self) -> str:
        initial = self._initial
        return f"TowerLocalVariable(shape={initial.shape}, dtype={initial.dtype}, op={self._op!r})"

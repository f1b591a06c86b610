"""An optimizer's state, packed so that one kernel call updates all parameters of a dtype."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.ops.pack import pack_tree, unpack_tree
from towercore._kernels.ops.pack_plan import PackInformation, plan_of
from towercore.distribute._variables import Variable


class Slot(NamedTuple):
    """One parameter's state."""

    updates: int
    moments: Sequence[NDArray[Any]]


def flatten(arrays: Sequence[NDArray[Any]], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A new buffer of `dtype` with the arrays end to end."""
    return pack_tree([array.astype(dtype, copy=False) for array in arrays], None)[0][0]


def zeros_like(variable: Variable, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.broadcast_to(dtype.type(0), variable.shape)


def plan_for(variables: dict[str, Variable], dtype: np.dtype[Any]) -> PackInformation:
    return plan_of([zeros_like(variable, dtype) for variable in variables.values()])


class FlatState(NamedTuple):
    """The state of the parameters that are updated in one dtype. No buffer is ever rewritten."""

    variables: dict[str, Variable]
    info: PackInformation  # of each buffer
    updates: list[int]
    moments: list[NDArray[Any]]
    # The variables' values, for as long as their versions are these.
    weights: NDArray[Any] | None = None
    versions: list[int] | None = None

    @classmethod
    def of(
        cls,
        variables: dict[str, Variable],
        dtype: np.dtype[Any],
        slots: Mapping[str, Slot],
        num_moments: int,
    ) -> "FlatState":
        """Parameters that are not in `slots` start afresh."""
        own = [
            slots.get(path) or Slot(0, [zeros_like(variable, dtype)] * num_moments)
            for path, variable in variables.items()
        ]
        return cls(
            variables,
            plan_for(variables, dtype),
            [slot.updates for slot in own],
            [flatten([slot.moments[i] for slot in own], dtype) for i in range(num_moments)],
        )

    def views(self, buffer: NDArray[Any]) -> list[NDArray[Any]]:
        views: list[NDArray[Any]] = unpack_tree(buffer, self.info, None)
        return views

    def slots(self) -> dict[str, Slot]:
        views = [self.views(moment) for moment in self.moments]
        return {
            path: Slot(self.updates[i], [moment[i] for moment in views])
            for i, path in enumerate(self.variables)
        }

    def current_weights(self, dtype: np.dtype[Any]) -> NDArray[Any]:
        variables = self.variables.values()
        if self.weights is not None and self.versions == [v.version for v in variables]:
            return self.weights
        return flatten([variable.value for variable in variables], dtype)

    def runs(self, keys: Sequence[int]) -> Iterator[tuple[int, slice]]:
        """The spans of neighbouring parameters that have the same key."""
        start = 0
        pairs = zip(keys, self.variables.values(), strict=True)
        for key, members in itertools.groupby(pairs, itemgetter(0)):
            stop = start + sum(math.prod(variable.shape) for _, variable in members)
            yield key, slice(start, stop)
            start = stop

"""An optimizer's state, packed so that one kernel call updates all parameters of a dtype."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays import pack_tree, plan_of, unpack_tree
from towercore.distribute._variable import Variable


class Slot(NamedTuple):
    """One parameter's state."""

    updates: int
    moments: Sequence[NDArray[Any]]


def flatten(arrays: Sequence[NDArray[Any]], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A new buffer of `dtype` with the arrays end to end."""
    return pack_tree([array.astype(dtype, copy=False) for array in arrays], None)[0][0]


def zeros_like(variable: Variable, dtype: np.dtype[Any]) -> NDArray[Any]:
    return np.broadcast_to(dtype.type(0), variable.shape)


class Moments(NamedTuple):
    """The state of the parameters that are updated in one dtype. No buffer is ever rewritten."""

    variables: dict[str, Variable]
    updates: list[int]
    moments: list[NDArray[Any]]  # each with a part for every variable, end to end

    @classmethod
    def of(
        cls,
        variables: dict[str, Variable],
        dtype: np.dtype[Any],
        slots: Mapping[str, Slot],
        num_moments: int,
    ) -> "Moments":
        """Parameters that are not in `slots` start afresh."""
        own = [
            slots.get(path) or Slot(0, [zeros_like(variable, dtype)] * num_moments)
            for path, variable in variables.items()
        ]
        return cls(
            variables,
            [slot.updates for slot in own],
            [flatten([slot.moments[i] for slot in own], dtype) for i in range(num_moments)],
        )

    def slots(self) -> dict[str, Slot]:
        variables = self.variables.values()
        views = [
            unpack_tree(moment, plan_of([zeros_like(v, moment.dtype) for v in variables]), None)
            for moment in self.moments
        ]
        return {
            path: Slot(self.updates[i], [moment[i] for moment in views])
            for i, path in enumerate(self.variables)
        }

"""An optimizer's moments, packed so that one kernel call updates all parameters of a dtype."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays import pack_tree, plan_of, unpack_tree
from towercore.distribute._variable import Variable


class ParameterState(NamedTuple):
    """One parameter's moments, and the number of updates that it has had."""

    updates: int
    moments: Sequence[NDArray[Any]]


def end_to_end(arrays: Sequence[NDArray[Any]], dtype: np.dtype[Any]) -> NDArray[Any]:
    """A new buffer of `dtype` with the arrays end to end."""
    return pack_tree([array.astype(dtype, copy=False) for array in arrays], None)[0][0]


def zeros_like(variable: Variable, dtype: np.dtype[Any]) -> NDArray[Any]:
    """Read-only zeros of the variable's shape, which take no memory."""
    return np.broadcast_to(dtype.type(0), variable.shape)


class Moments(NamedTuple):
    """The moments of all parameters that are updated in one dtype.

    An update makes new buffers and never writes to the old, so a checkpoint can read those
    meanwhile.
    """

    variables: dict[str, Variable]
    updates: list[int]
    moments: list[NDArray[Any]]  # each with a part for every variable, end to end

    @classmethod
    def of(
        cls,
        variables: dict[str, Variable],
        dtype: np.dtype[Any],
        known: Mapping[str, ParameterState],
        num_moments: int,
    ) -> "Moments":
        """Pack the parameters' states. One that is not in `known` starts from zeros."""
        own = [
            known.get(path) or ParameterState(0, [zeros_like(variable, dtype)] * num_moments)
            for path, variable in variables.items()
        ]
        return cls(
            variables,
            [state.updates for state in own],
            [end_to_end([state.moments[i] for state in own], dtype) for i in range(num_moments)],
        )

    def by_path(self) -> dict[str, ParameterState]:
        """Each parameter's state, with views of the packed moments."""
        variables = self.variables.values()
        views = [
            unpack_tree(moment, plan_of([zeros_like(v, moment.dtype) for v in variables]), None)
            for moment in self.moments
        ]
        return {
            path: ParameterState(self.updates[i], [moment[i] for moment in views])
            for i, path in enumerate(self.variables)
        }

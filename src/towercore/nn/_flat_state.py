"""An optimizer's state, packed so that one kernel call updates all parameters of a dtype."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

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


class _Fields(NamedTuple):
    variables: dict[str, Variable]
    info: PackInformation  # of each moment's buffer
    updates: list[int]
    moments: list[NDArray[Any]]


class FlatState(_Fields):
    """The state of the parameters that are updated in one dtype. No buffer is ever rewritten."""

    __slots__ = ()

    def __new__(cls, *fields: Any) -> Self:
        """Pickles of release 0.1.0 have further fields, which are dropped."""
        return super().__new__(cls, *fields[: len(cls._fields)])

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

    def slots(self) -> dict[str, Slot]:
        views = [unpack_tree(moment, self.info, None) for moment in self.moments]
        return {
            path: Slot(self.updates[i], [moment[i] for moment in views])
            for i, path in enumerate(self.variables)
        }

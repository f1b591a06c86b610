"""The recurrent state of a stream's slots."""

from typing import Any

import numpy as np

from towercore._kernels.arrays.containers import children_of, with_children
from towercore._kernels.arrays.trees import container_kind, flatten
from towercore.errors import InvalidArgumentError
from towercore.nn._foreign_states import state_advice
from towercore.nn.cells import _inputs
from towercore.nn.cells._sweep import Array

Index = slice | Array


class States:
    """An array for each leaf of the state, with a row for each slot.

    Parameters
    ----------
    zero : tree of arrays
        What the slots start from.
    """

    def __init__(self, zero: Any) -> None:
        leaves, self._structure = flatten(zero)
        self._leaves = [None if leaf is None else np.array(leaf) for leaf in leaves]

    def fits(self, state: Any) -> bool:
        """Whether `state` has the same form and shapes, for any number of slots."""
        try:
            leaves = self._structure.flatten(state, "state", lenient=True)
        except InvalidArgumentError:
            return False
        return list(map(_row_shape, leaves)) == list(map(_row_shape, self._leaves))

    def move_to(self, arrays: tuple[Array, ...]) -> None:
        """Keep the state in a plan's arrays from now on."""
        if arrays:  # A model with no RNN has None for its state.
            for array, leaf in zip(arrays, self._leaves, strict=True):
                array[...] = leaf
            self._leaves = list(arrays)

    def read(self, index: Index) -> Any:
        """A copy of some slots' state."""
        rows = [None if leaf is None else np.array(leaf[index]) for leaf in self._leaves]
        return self._structure.rebuild(rows)

    def widen(self, state: Any) -> None:
        """Make room for the dtypes of a state that the model returned."""
        for i, rows in enumerate(self._structure.flatten(state, "the new state", lenient=True)):
            if (leaf := self._leaves[i]) is not None:
                self._leaves[i] = leaf.astype(np.result_type(leaf, rows), copy=False)

    def write(self, index: Index, state: Any) -> None:
        """Replace some slots' state with one that the model gave."""
        values = self._structure.flatten(state, "the new state", lenient=True)
        for leaf, rows in zip(self._leaves, values, strict=True):
            if leaf is not None:
                leaf[index] = rows

    def assign(self, state: Any, any_float: bool) -> None:
        """Replace all slots' state, or nothing. With `any_float`, floats keep their own dtype."""
        try:
            values = self._structure.flatten(state, "Stream: state", lenient=True)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{error}{state_advice(state)}") from None
        arrays: list[Array | None] = []
        for i, (leaf, value) in enumerate(zip(self._leaves, values, strict=True)):
            name = self._structure.name("state", i)
            if leaf is None:
                if value is not None:
                    raise InvalidArgumentError(f"Stream: expected None for {name}")
                arrays.append(None)
                continue
            array = _inputs.shaped(value, leaf.shape, "Stream", name)
            dtype = array.dtype.newbyteorder("=")
            # As in a cell's call, zeros may be of the other float type.
            is_float = dtype in _inputs.REALS and leaf.dtype in _inputs.REALS
            if dtype != leaf.dtype and not (is_float and (any_float or not array.any())):
                raise InvalidArgumentError(f"Stream: expected {name} of {leaf.dtype}, got {dtype}")
            arrays.append(np.array(array, dtype, order="C") if any_float else array)
        if any_float:
            self._leaves = arrays
        else:  # In place, since a plan may hold these arrays.
            self.write(slice(None), self._structure.rebuild(arrays))


def _row_shape(leaf: Any) -> tuple[int, ...] | None:
    return None if leaf is None else np.shape(leaf)[1:]


def with_zeros(state: Any, zero: Any) -> Any:
    """`state`, with the same part of `zero` wherever it has None, as `initial_state` may."""
    if state is None:
        return zero
    if not (container_kind(state) and container_kind(zero)):
        return state
    zeros, parts = children_of(zero), children_of(state)
    return with_children(state, [with_zeros(part, zeros.get(key)) for key, part in parts.items()])

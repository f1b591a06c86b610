"""The built-in cells' weights, padded and packed as the kernels read them."""

import math
from typing import Any, NamedTuple

import numpy as np

from towercore._kernels.nn import recurrent
from towercore._kernels.nn.matmul import Panels
from towercore.distribute._variables import Variable
from towercore.nn.cells._sweep import Array


class Equations(NamedTuple):
    """What a built-in cell computes, apart from its parameters."""

    kind: str
    num_gates: int
    units: int
    outputs: int
    forget_bias: float
    cell_clip: float | None
    projection_clip: float | None


def _padded(matrix: Array, rows: int, cols: int) -> Array:
    if matrix.shape == (rows, cols):
        return matrix
    result = np.zeros((rows, cols), matrix.dtype)
    result[: matrix.shape[0], : matrix.shape[1]] = matrix
    return result


class Weights:
    """One version of a cell's parameters. Each packed form is made by the first sweep to use it."""

    def __init__(self, equations: Equations, values: dict[str, Array]) -> None:
        self.equations = equations
        self.values = values
        self.dtype: np.dtype[Any] = values["kernel"].dtype
        self.inputs = len(values["kernel"])
        self.padded_units = recurrent.padded(equations.units, self.dtype.itemsize)
        self.padded_outputs = recurrent.padded(equations.outputs, self.dtype.itemsize)
        self._cell: recurrent.Cell | None = None
        self._transposed: tuple[Panels, Panels, Panels | None] | None = None

    def pad_gates(self, array: Array) -> Array:
        """Pad each gate on the last axis."""
        units = self.equations.units
        if units == self.padded_units:
            return array
        gates = _padded(array.reshape(-1, units), array.size // units, self.padded_units)
        return gates.reshape(*array.shape[:-1], array.shape[-1] // units * self.padded_units)

    def trim_gates(self, array: Array) -> Array:
        """The inverse of `pad_gates`."""
        units = self.equations.units
        if units == self.padded_units:
            return array
        gates = np.ascontiguousarray(array.reshape(-1, self.padded_units)[:, :units])
        return gates.reshape(*array.shape[:-1], array.shape[-1] // self.padded_units * units)

    def _biases(self) -> tuple[Array, Array | None]:
        equations, units = self.equations, self.padded_units
        bias = np.zeros(equations.num_gates * units, self.dtype)
        candidate = np.zeros(units, self.dtype) if equations.kind == "gru_after" else None
        if "recurrent_bias" in self.values:
            bias += self.pad_gates(self.values["recurrent_bias"])
            if candidate is not None:  # the reset gate multiplies this part
                candidate[:] = bias[2 * units :]
                bias[2 * units :] = 0
        if "bias" in self.values:
            bias += self.pad_gates(self.values["bias"])
        if equations.forget_bias:
            bias[units : units + equations.units] += equations.forget_bias
        return bias, candidate

    def cell(self) -> recurrent.Cell:
        """The kernel's view of the cell. Threads that arrive together pack equal copies."""
        if self._cell is None:
            equations, values = self.equations, self.values
            projection = peepholes = None
            if "projection" in values:
                matrix = _padded(values["projection"], equations.units, self.padded_outputs)
                projection = Panels(matrix)
            if "peepholes" in values:
                peepholes = np.ascontiguousarray(self.pad_gates(values["peepholes"]))
            self._cell = recurrent.Cell(
                equations.kind,
                Panels(self.pad_gates(values["kernel"])),
                Panels(self.pad_gates(values["recurrent_kernel"])),
                projection,
                *self._biases(),
                peepholes,
                equations.units,
                equations.cell_clip or math.inf,
                equations.projection_clip or math.inf,
            )
        return self._cell

    def transposed(self) -> tuple[Panels, Panels, Panels | None]:
        """The kernel, the recurrent kernel and the projection, for the backward pass."""
        if self._transposed is None:
            values, projection = self.values, None
            if "projection" in values:
                matrix = _padded(values["projection"], self.padded_units, self.equations.outputs)
                projection = Panels(matrix.T)
            matrix = self.pad_gates(values["recurrent_kernel"])
            self._transposed = (
                Panels(self.pad_gates(values["kernel"]).T),
                Panels(_padded(matrix, self.padded_outputs, matrix.shape[1]).T),
                projection,
            )
        return self._transposed


class Stamp(NamedTuple):
    """What a cell's `Weights` were made from, apart from its equations."""

    isa: object
    parameters: object  # the layer's dict, which is replaced when it gains one
    versions: list[tuple[Variable, int]]


class WeightCache:
    """The latest `Weights` on each memory node. Copies and pickles of it are empty."""

    def __init__(self) -> None:
        self.by_node: dict[int, tuple[Stamp, Weights]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightCache, ()

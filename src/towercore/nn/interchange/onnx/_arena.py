"""Tensors as arrays of addresses, and the few operations that all of ONNX's are lowered to.

One caller's values live in an arena, which is a flat array of float32, and an address is an index
into it. A tensor is an array of addresses, so an operator that only moves values makes a new such
array and no operation. A negative address is that of a constant.

A value that does not depend on the inputs is a plain NumPy array.
"""

import math
import re
from bisect import bisect_right
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import numpy as np

from towercore._kernels import program as kernels
from towercore.nn._dense import Linear
from towercore.nn._inputs import FLOAT32, Array, Shape
from towercore.nn._quantizable import Quantizable
from towercore.nn.interchange.onnx._limits import (
    MAX_PARTS,
    MAX_TOTAL_ITEMS,
    checked_size,
    refuse_past,
)

# Marks an operator's input that must not depend on the data. It is an array, or None if absent.
Constant = Annotated[Any, "constant"]

ZERO = -1  # the address of the constant 0
ABSENT = np.iinfo(np.int32).min  # marks an entry of a fold's table that is left out

# How each tc_function is computed on constants, in the order of that enum.
FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    # Integers are divided towards zero.
    "divide": lambda a, b: a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b,
    "power": lambda a, b: np.power(a, b, dtype=np.result_type(a, b, 1.0)),
    "lesser": np.minimum,
    "greater": np.maximum,
    "exceeds": np.greater,
    "where": lambda a, b: np.where(a, b, 0),
    "unless": lambda a, b: np.where(a, 0, b),
    "leaky_relu": lambda a, b: np.where(a < 0, a * b, a),
    "elu": lambda a, b: np.where(a < 0, np.expm1(a) * b, a),
    "abs": lambda a, _: abs(a),
    "root": lambda a, _: np.sqrt(a),
    "exp": lambda a, _: np.exp(a),
    "log": lambda a, _: np.log(a),
    "erf": lambda a, _: np.vectorize(math.erf, [float])(a),
    "sigmoid": lambda a, _: 1 / (1 + np.exp(-a)),
    "tanh": lambda a, _: np.tanh(a),
}


class Tensor:
    """A value that depends on the inputs. A bool is held as 0 or 1."""

    def __init__(self, addresses: Array, is_bool: bool = False) -> None:
        self.addresses, self.is_bool = addresses, is_bool
        self.shape: Shape = addresses.shape
        self.ndim, self.size = addresses.ndim, addresses.size
        self.dtype = np.dtype(bool) if is_bool else FLOAT32


class AddressRange(NamedTuple):
    """A range of consecutive addresses."""

    start: int
    size: int


class LoweredOperation(NamedTuple):
    """An operation whose addresses are not final yet.

    A gather's or a fold's `source` is a table of addresses, and any other operand that is an array
    holds constants. In the file format, the `details` come before the weights of any `layer`.
    """

    kind: int
    source: AddressRange | Array
    other: AddressRange | Array | None
    target: AddressRange
    details: tuple[int, ...] = ()
    layer: Quantizable | None = None


class Arena:
    """Collects a graph's operations and constants while its nodes are lowered.

    `blocks` has the range of each input and result, in order. An unused address follows each, so
    that no range spans two blocks, which the linker may move apart.

    `opset` is the file's, and `node` and `num_outputs` are of the node that is being lowered.
    """

    def __init__(self, opset: int) -> None:
        self.opset, self.node, self.num_outputs = opset, "", 1
        self.operations: list[LoweredOperation] = []
        self.blocks: list[AddressRange] = []
        self._constants, self._num_constants = np.zeros(1024, FLOAT32), 1
        self._gathered: dict[bytes, AddressRange] = {}
        self._names: set[str] = {"constants"}
        self._total_items = self._total_parts = 0

    def charge(self, shape: Any) -> None:
        """Count an array that is about to be made against the limits."""
        self._total_items += checked_size(shape)
        refuse_past(self._total_items, MAX_TOTAL_ITEMS, "items in its weights and tensors")

    def charge_parts(self, count: int) -> None:
        """Count the turns of a loop that is about to begin, so that no node takes long."""
        self._total_parts += count
        refuse_past(self._total_parts, MAX_PARTS, "matrices and parts of sequences")

    def new(self, size: int) -> AddressRange:
        self.charge([size])
        self.blocks.append(AddressRange(sum(self.blocks[-1]) + 1 if self.blocks else 0, size))
        return self.blocks[-1]

    def _append(self, kind: int, source: Any, other: Any, size: int, *rest: Any) -> Array:
        self.operations.append(
            LoweredOperation(kind, source, other, target := self.new(size), *rest)
        )
        refuse_past(len(self.operations), kernels.MAX_OPERATIONS, "operations")
        return spread(target)

    def _holding(self, layer: Quantizable, weights: dict[str, Any]) -> Quantizable:
        """The layer with these weights, which are not trainable, named after the present node."""
        name = stem = re.sub(r"[^\w.-]+", ".", self.node).strip(".") or "node"
        count = len(self._names)
        while name in self._names:
            name, count = f"{stem}.{count}", count + 1
        self._names.add(name)
        layer.name, layer._parameters = name, {}
        for key, value in weights.items():
            if value is not None:
                layer._variable(key, FLOAT32, value.shape, lambda *_, v=value: v, None, False)
        return layer

    def addresses(self, value: Any) -> Array:
        """The addresses of a tensor, or new addresses for the items of a constant."""
        if isinstance(value, Tensor):
            return value.addresses
        values, start = np.asarray(value, FLOAT32), self._num_constants
        self.charge(values.shape)
        self._num_constants += values.size
        if self._num_constants > len(self._constants):
            self._constants = np.resize(self._constants, 2 * self._num_constants)
        self._constants[start : self._num_constants] = values.ravel()
        own = -1 - np.arange(start, self._num_constants, dtype=np.int32).reshape(values.shape)
        return np.where(values.view(np.int32) == 0, np.int32(ZERO), own)

    def constants_at(self, addresses: Array) -> Array:
        return np.asarray(self._constants[-1 - addresses])

    def value_at(self, addresses: Array, is_bool: bool = False) -> Any:
        """A tensor, or a constant if all of the addresses are constants'."""
        addresses = np.asarray(addresses)
        if addresses.size and addresses.max() >= 0:
            return Tensor(addresses, is_bool)
        return self.constants_at(addresses).astype(bool if is_bool else FLOAT32)

    def move(self, function: Callable[..., Any], *values: Any) -> Any:
        """Apply a NumPy function that only moves items. It may return a list of arrays."""
        tensors = [value for value in values if isinstance(value, Tensor)]
        if not tensors:
            return function(*values)
        result, is_bool = function(*map(self.addresses, values)), tensors[0].is_bool
        if isinstance(result, list):
            return [self.value_at(part, is_bool) for part in result]
        return self.value_at(result, is_bool)

    def as_range(self, addresses: Array) -> AddressRange:
        """A range that holds these items in order. They are copied there if need be."""
        flat = np.ascontiguousarray(addresses, np.int32).ravel()
        if flat[0] >= 0 and (np.diff(flat) == 1).all():
            return AddressRange(int(flat[0]), flat.size)
        if (key := flat.tobytes()) not in self._gathered:
            self._append(kernels.GATHER, flat, None, flat.size)
            self._gathered[key] = self.operations[-1].target
        return self._gathered[key]

    def contiguous(self, addresses: Array) -> Array:
        """As `as_range`, but returns the addresses, and leaves pure constants where they are."""
        if not addresses.size or addresses.max() < 0:
            return addresses
        return spread(self.as_range(addresses)).reshape(addresses.shape)

    def map(self, name: str, a: Any, b: Any = None) -> Any:
        """Apply an elementwise function, with broadcasting.

        The result has the memory order of the most compact operand of full size, to save a copy.
        """
        operands = [
            x if isinstance(x, Tensor) else np.asarray(x) for x in (a, a if b is None else b)
        ]
        shape = np.broadcast_shapes(*[x.shape for x in operands])
        size, is_bool = checked_size(shape), name == "exceeds"
        if not any(isinstance(x, Tensor) for x in operands):
            result = np.asarray(FUNCTIONS[name](*operands))
            return result if is_bool else result.astype(operands[name in ("where", "unless")].dtype)
        if not size:
            return np.zeros(shape, bool if is_bool else FLOAT32)
        whole = [x.addresses.ravel() for x in operands if isinstance(x, Tensor) and x.size == size]
        lead = min(whole, key=np.ptp, default=np.arange(size))
        order = np.argsort(lead, kind="stable")
        first, second = (self._operand(x, shape, order) for x in operands)
        details = (list(FUNCTIONS).index(name),)
        addresses = np.empty(size, np.int32)
        addresses[order] = self._append(kernels.MAP, first, second, size, details)
        return Tensor(addresses.reshape(shape), is_bool)

    def _operand(self, value: Any, shape: Shape, order: Array) -> AddressRange | Array:
        """An operand of `map` in this order, or a single item if all of its items are the same."""
        is_tensor = isinstance(value, Tensor)
        items = value.addresses if is_tensor else value.astype(FLOAT32).view(np.int32)
        is_single = (items == items.flat[0]).all()
        items = items.ravel()[:1] if is_single else np.broadcast_to(items, shape).ravel()[order]
        if is_tensor:
            return self.as_range(items)
        self.charge(items.shape)
        return np.asarray(items.view(FLOAT32))

    def fold(self, table: Array, is_maximum: bool, weights: Array | None = None) -> Array:
        """The addresses of the sum, or of the maximum, of each row of a table of addresses.

        These are all of the arena or all of constants, and an entry that is ABSENT is left out.
        """
        self.charge(table.shape)
        is_present = table != ABSENT
        if table.max() < 0:
            terms = self.constants_at(np.where(is_present, table, ZERO))
            if is_maximum:
                return self.addresses(np.where(is_present, terms, -np.inf).max(axis=1))
            return self.addresses((terms if weights is None else terms * weights).sum(axis=1))
        # Rows that continue the one before them are computed as a vector, of the widest that fits.
        follows = np.where(is_present[:-1], table[1:] == table[:-1] + 1, ~is_present[1:]).all(
            axis=1
        )
        width = int(np.gcd.reduce([len(table), *(np.flatnonzero(~follows) + 1)]))
        if weights is not None:
            weights = weights.reshape(-1, width, table.shape[1]).transpose(0, 2, 1)
            weights = (
                (weights[0] if (weights == weights[0]).all() else weights).astype(FLOAT32).ravel()
            )
        details = (is_maximum, weights is not None, len(table) // width, table.shape[1], width)
        return self._append(kernels.FOLD, table[::width].copy(), weights, len(table), details)

    def product(self, rows: Array, matrix: Array, bias: Array | None, shift: int = 0) -> Array:
        """The addresses of ``rows @ matrix + bias``, for a matrix of addresses.

        If each row repeats the one before it, moved by `shift` items, as a convolution's do, then
        the rows are stored overlapping.
        """
        self.charge(rows.shape)
        self.charge(matrix.shape)
        self.charge((len(rows), matrix.shape[1]))
        if not rows.size or not matrix.size or rows.max() < 0:
            result = (
                self.constants_at(rows) @ matrix
                if matrix.size
                else np.zeros((len(rows), matrix.shape[1]))
            )
            return self.addresses(result if bias is None else result + bias)
        # Columns that are only padding are dropped, and the matrix is permuted to suit the order of
        # the items in memory, so that the rows can often be read where they are.
        used = np.flatnonzero((rows != ZERO).any(axis=0))
        columns = used[np.argsort(rows[len(rows) // 2, used], kind="stable")]
        order = np.argsort(rows[:, columns[0]], kind="stable")
        source, stride = self._rows_in_place(rows[order][:, columns]) or (None, len(columns))
        if source is None:
            order = np.arange(len(rows))
            if (
                0 < shift < len(used) == rows.shape[1]
                and (rows[1:, :-shift] == rows[:-1, shift:]).all()
            ):
                columns, stride = used, shift
                source = self.as_range(np.concatenate([rows[0], rows[1:, -shift:].ravel()]))
            else:
                source = self.as_range(rows[:, columns])
        layer = self._holding(
            Linear(None, matrix.shape[1], bias is not None),
            {"kernel": matrix[columns], "bias": bias},
        )
        addresses = np.empty((len(rows), matrix.shape[1]), np.int32)
        made = self._append(
            kernels.PRODUCT, source, None, addresses.size, (len(rows), stride), layer
        )
        addresses[order] = made.reshape(addresses.shape)
        return addresses

    def _rows_in_place(self, rows: Array) -> tuple[AddressRange, int] | None:
        """The range and the stride of rows that are contiguous and evenly spaced in one block."""
        first, last = int(rows[0, 0]), int(rows[-1, -1])
        stride = int(rows[1, 0]) - first if len(rows) > 1 else 0
        expected = first + stride * np.arange(len(rows))[:, None] + np.arange(rows.shape[1])
        if first < 0 or (rows != expected).any():
            return None
        block = self.blocks[bisect_right(self.blocks, (first, math.inf)) - 1]
        return (AddressRange(first, last + 1 - first), stride) if last < sum(block) else None

    def sequence(self, cell: Any, x: Array, state: Array, is_reversed: bool) -> tuple[Array, Array]:
        """A cell's outputs and final state. `x` is (steps, batch, inputs), and `state` has h and
        any c, as (1 or 2, batch, units)."""
        steps, batch, _ = x.shape
        size = steps * batch * cell.units
        operands = self.as_range(x), self.as_range(state)
        self._holding(cell, {key: found.variable.value for key, found in cell._parameters.items()})
        made = self._append(
            kernels.INNER_SEQUENCE, *operands, size + state.size, (steps, batch, is_reversed), cell
        )
        return made[:size].reshape(steps, batch, -1), made[size:].reshape(state.shape)


def spread(items: AddressRange) -> Array:
    return np.arange(items.start, sum(items), dtype=np.int32)

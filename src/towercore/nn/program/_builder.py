"""Collects the operations that a model's layers append, and all that they depend on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from towercore._kernels import program as kernels
from towercore._kernels.runtime import current_node
from towercore.devices._device import Device
from towercore.devices._scope import current, has_device_function
from towercore.distribute._variable import Variable
from towercore.errors import InvalidArgumentError
from towercore.nn._fields import Fields
from towercore.nn._frames import Scope, join
from towercore.nn._inputs import Array, Shape
from towercore.nn._layer import Layer, Mode
from towercore.nn.program._forms import Form, Leaf
from towercore.nn.program._operations import Dropout, Operation, Value
from towercore.nn.program._schedule import on_device

# Binds a user's cell anew for one call, and returns its entries of `Builder.cells`. It returns None
# if the cell no longer fits the program.
Rebind = Callable[[], list[Any] | None]


def is_replaced(layer: Layer, *methods: str) -> bool:
    """Whether a user has replaced one of these methods, in a class or on the layer itself."""
    for name in methods:
        method = getattr(layer, name)
        # A decorator copies `__module__` to its wrapper, so the globals must tell whose it is.
        module = getattr(method, "__globals__", {}).get("__name__", "")
        if getattr(method, "__self__", None) is not layer or not module.startswith("towercore."):
            return True
    return False


def is_built_in(layer: Layer, *methods: str) -> bool:
    """Whether the layer can append its own operations, and no user has replaced these methods."""
    return hasattr(layer, "_append_operations") and not is_replaced(layer, *methods)


def packing_of(
    layer: Layer,
    variables: dict[Any, Variable],
    pack: Callable[[dict[Any, Any]], object],
    encode: Callable[[dict[Any, Any]], bytes],
) -> kernels.Packing:
    """The layer's packing on the current memory node, which is made on first use.

    `pack` and `encode` take the variables' values. The first returns the kernels' form of them, and
    the second their part of a saved stream.
    """
    packing: kernels.Packing | None = kernels.cached(layer, current_node())
    if packing is None:
        device = current() if current_node() >= 0 else None
        packing = kernels.Packing(variables, partial(_pack_on, device, pack), encode)
        layer._watch_in(stamp := kernels.Stamp(layer))
        kernels.remember(layer, current_node(), stamp, packing)
    return packing


def _pack_on(device: Device | None, pack: Callable[[Any], object], variables: Any) -> object:
    with on_device(device):
        return pack({name: _summable(variable) for name, variable in variables.items()})


def _summable(variable: Variable) -> Array:
    """The variable's value, unless it is int16 whose sums could overflow int32.

    `quantize` scales int16 so that they cannot, but a user may have assigned others.
    """
    value = variable.value
    if value.dtype == np.int16 and np.einsum("i...,i...", value, value, dtype=int).max() >= 2**31:
        raise InvalidArgumentError(
            f"{variable.name}: expected columns with an L2 norm of at most 46,340, since their "
            "sums would overflow: make the integers smaller, and their scales larger"
        )
    return value


class Builder:
    """Collects a program's operations.

    A built-in layer's ``_append_operations(builder, x)`` appends its own, and returns the `Value`
    of its output. `root` is the layer that will keep the program. For a cell's program `dtype` is
    None, which stands for that of each call's input.
    """

    def __init__(
        self, root: Layer, mode: Mode, shape: Shape | Fields, dtype: np.dtype[Any] | None
    ) -> None:
        self.root, self.mode, self.stamp = root, mode, kernels.Stamp(root)
        # A device function is asked about each layer in each call, so the program is not kept.
        self.stamp.is_void = has_device_function()
        self.labels: tuple[str, ...] = ()
        self.path = ""
        self.operations = [Operation(kernels.LOAD_STATE)]
        self.leaves: list[Leaf | None] = []  # of the state, in the order of their operations
        self.forms: list[Form] = []  # A layer replaces those of the layers inside it with its own.
        self.starts_at_zero = True
        self.without_gradients: str | None = None  # why there is no backward pass
        self.dropouts: list[Dropout] = []
        self.open_dropouts: list[Dropout] = []
        # the input dtype that each cell needs, and that cell's label
        self.dtypes: list[tuple[np.dtype[Any], str]] = []
        self.bindings: list[Rebind] = []
        self.cells: list[Any] = []  # the users' bound cells, in the order of their operations
        self.source = Value(shape, dtype)
        self.input = self.append(kernels.COPY, (self.source,), shape, dtype)

    @contextmanager
    def inside(self, layer: Layer, scope: Scope) -> Iterator[None]:
        """Label the operations that the layer appends, so that a trace shows them and not `scope`.

        The caller enters `scope` itself, since after a Ctrl-C this generator might leave it only
        when it is collected.
        """
        outer = self.labels, self.path
        self.labels += (scope.label,) if scope.label else ()
        self.path = self.path if layer is self.root else join(self.path, layer.name)
        scope.label = None
        yield
        self.labels, self.path = outer

    def append(
        self,
        kind: int,
        inputs: tuple[Any, ...],
        shape: Shape | Fields,
        dtype: np.dtype[Any] | None,
        detail: Any = None,
    ) -> Value:
        """Append an operation that has no state, and return its output."""
        output = Value(shape, dtype)
        self.append_as_placed(Operation(kind, inputs, (output,), detail, self.labels))
        return output

    def append_as_placed(self, operation: Operation) -> None:
        """Append an operation that has no state. Only a device function gives it a device."""
        if operation.detail is not None and has_device_function():
            operation = operation._replace(is_placed=True, device=current())
        self.operations.append(operation)

    def append_cell(
        self, kind: int, x: Value, shape: Shape | Fields, detail: Any, form: Form, leaves: list[Any]
    ) -> Value:
        """Append an operation with a state, on the current device, and return its output."""
        output = Value(shape, x.dtype)
        part = slice(len(self.leaves), len(self.leaves) + len(leaves))
        inputs = (x, *[self._masked(leaf, None) for leaf in leaves])
        self.operations.append(
            Operation(
                kind, inputs, (output,), detail, self.labels, True, current(), self.path, part
            )
        )
        self.leaves += leaves
        self.forms.append(form)
        return output

    def _masked(self, leaf: Leaf | None, mask: Value | None) -> Value | None:
        """The dropout mask of a leaf of the state. Each enclosing wrapper gives it a factor."""
        for dropout in self.open_dropouts:
            if leaf is not None and not leaf.is_memory and dropout.state_rate:
                mask = mask or Value(leaf.shape, None)
                dropout.draws.append((mask, dropout.state_rate))
        return mask

    def converted(self, x: Value, dtype: np.dtype[Any] | None) -> Value:
        return self.append(kernels.CONVERT, (x,), x.shape, dtype)

    def need_features(self, x: Value) -> None:
        """Does nothing here. A stream's builder overrides it to refuse rows with no axis."""

    def splice(self, other: "Builder", x: Value, output: Value, name: str | None) -> Value:
        """Append what another builder has, with `x` for its input and `name` before its paths."""
        renamed: dict[Any, Any] = {other.input: x, None: None}

        def rename(value: Value) -> Value:
            if value not in renamed:
                renamed[value] = Value(value.fields or value.shape, value.dtype or x.dtype)
            result: Value = renamed[value]
            return result

        for dropout in other.dropouts:
            draws = [(rename(mask), rate) for mask, rate in dropout.draws]
            self.dropouts.append(dropout._replace(draws=draws))
        shift = len(self.leaves)
        # Its first two operations, which load the state and copy the input, are left out.
        for op in other.operations[2:]:
            inputs: list[Any] = [*map(rename, op.inputs)]
            for index, leaf in enumerate(other.leaves[op.leaves], 1):
                inputs[index] = self._masked(leaf, inputs[index])
            self.operations.append(
                op._replace(
                    inputs=tuple(inputs),
                    outputs=tuple(map(rename, op.outputs)),
                    labels=tuple(dict.fromkeys(self.labels + op.labels)),
                    path=join(join(self.path, name), op.path),
                    leaves=slice(op.leaves.start + shift, op.leaves.stop + shift),
                )
            )
        self.leaves += other.leaves
        self.forms += other.forms
        self.dtypes += other.dtypes
        self.starts_at_zero &= other.starts_at_zero
        self.without_gradients = self.without_gradients or other.without_gradients
        return rename(output)

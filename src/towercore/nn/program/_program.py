"""A finished list of operations, and the backward list that follows from it."""

from functools import cached_property
from typing import Any

from towercore._kernels import program as kernels
from towercore._kernels.arrays import flatten
from towercore.devices._device import Device
from towercore.errors import InvalidArgumentError
from towercore.nn.program._builder import Builder
from towercore.nn.program._forms import Leaf, Tree
from towercore.nn.program._operations import Operation, Value
from towercore.nn.program._schedule import Schedule


def _has_only_vectors(outline: Any) -> bool:
    if isinstance(outline, tuple):
        return all(map(_has_only_vectors, outline))
    return isinstance(outline, Leaf) and not outline.is_open and len(outline.shape) == 1


class Program:
    """A model's operations, ready to run. It does not change, so threads share it.

    `parts` is its builder, without the references to layers: the layer keeps its program, and they
    would make a cycle.
    """

    def __init__(self, builder: Builder, outputs: list[Value]) -> None:
        self.parts, self.outputs = builder, outputs
        self.form = builder.forms[0] if builder.forms else Tree("", None)
        self.structure = flatten(self.form.outline)[1]
        self.leaves, self._has_users_cells = builder.leaves, bool(builder.cells)
        # A state that is tuples of the built-in cells' arrays needs no checks in Python.
        is_usual = builder.starts_at_zero and _has_only_vectors(self.form.outline)
        self.usual_outline = self.form.outline if is_usual else None
        self.forward = self._listing(builder.operations, outputs, False)
        self.device: Device | None = self.forward.schedule.device
        del builder.root, builder.cells

    def _listing(
        self, operations: list[Operation], outputs: list[Value], is_backward: bool
    ) -> kernels.Listing:
        operations = [*operations, Operation(kernels.STORE_STATE)]
        schedule = Schedule(operations, self._has_users_cells)
        return kernels.Listing(operations, outputs, self, schedule, is_backward)

    def bind_again(self) -> list[Any] | None:
        """The users' cells, bound to their present parameters; None if one has changed its form."""
        cells = []
        for rebind in self.parts.bindings:
            if (bound := rebind()) is None:
                return None
            cells += bound
        return cells

    @cached_property
    def variables(self) -> list[Any]:
        """The variables that the built-in layers read."""
        details = [op.detail for op in self.parts.operations if type(op.detail) is kernels.Packing]
        return [variable for packing in details for variable in packing.variables.values()]

    @cached_property
    def backward(self) -> kernels.Listing:
        """The backward pass of a cell's program, which visits the operations in reverse.

        A value's gradient is the sum of one term from each operation that reads it.
        """
        if self.parts.without_gradients:
            raise InvalidArgumentError(self.parts.without_gradients)
        (output,), operations = self.outputs, [Operation(kernels.LOAD_STATE)]

        def append(model: Operation, like: Value, *inputs: Any) -> Value:
            result = Value(like.shape, like.dtype)
            operations.append(model._replace(inputs=inputs, outputs=(result,)))
            return result

        def total(value: Value) -> Value:
            result, *others = reversed(terms.pop(value))
            for term in others:
                result = append(Operation(kernels.ADD), value, result, term)
            return result

        terms = {output: [append(Operation(kernels.COPY), output, Value(output.shape, None))]}
        for origin, op in reversed(list(enumerate(self.parts.operations))[2:]):
            gradient, (x, *others) = total(op.outputs[0]), op.inputs
            if op.kind == kernels.ADD:
                terms.setdefault(others[0], []).append(gradient)
            else:
                kind = kernels.CELL_BACKWARD if op.kind == kernels.CELL else op.kind
                labels = tuple([f"{label} (backward)" for label in op.labels])
                gradient = append(
                    op._replace(kind=kind, labels=labels, origin=origin), x, gradient, *others
                )
            terms.setdefault(x, []).append(gradient)
        return self._listing(operations, [total(self.parts.input)], True)

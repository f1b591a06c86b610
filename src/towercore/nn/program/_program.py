"""A finished list of operations, and the backward list that follows from it."""

from functools import cached_property
from typing import Any

from towercore._kernels.arrays.trees import flatten
from towercore._kernels.program import core
from towercore.errors import InvalidArgumentError
from towercore.nn.program._builder import Builder
from towercore.nn.program._forms import Tree
from towercore.nn.program._operations import Operation, Value
from towercore.nn.program._schedule import Schedule


class Program:
    """It does not change, so threads share it. `parts` is the builder, which holds no layer now."""

    def __init__(self, builder: Builder, outputs: list[Value]) -> None:
        self.parts, self.outputs = builder, outputs
        self.form = builder.forms[0] if builder.forms else Tree("", None)
        self.structure = flatten(self.form.outline)[1]
        self.has_users_cells = bool(builder.cells)
        operations = [*builder.operations, Operation(core.STORE_STATE)]
        self.forward = Schedule(
            operations, outputs, len(builder.leaves), False, bool(builder.cells)
        )
        del builder.root, builder.cells

    def bind_again(self) -> list[Any] | None:
        """The users' cells, bound to their present parameters; None if one has changed its form."""
        cells = []
        for binding in self.parts.bindings:
            if (bound := binding()) is None:
                return None
            cells += bound
        return cells

    @cached_property
    def backward(self) -> Schedule:
        """For a cell's program. A value's gradient is the sum of a term from each reader."""
        (output,), operations = self.outputs, [Operation(core.LOAD_STATE)]

        def append(model: Operation, like: Value, *inputs: Any) -> Value:
            result = Value(like.shape, like.dtype)
            operations.append(model._replace(inputs=inputs, outputs=(result,)))
            return result

        def total(value: Value) -> Value:
            result, *others = reversed(terms.pop(value))
            for term in others:
                result = append(Operation(core.ADD), value, result, term)
            return result

        terms = {output: [append(Operation(core.COPY), output, Value(output.shape, None))]}
        for origin, op in reversed(list(enumerate(self.parts.operations))[2:]):
            if op.kind == core.CELL and op.detail.is_quantized:
                raise InvalidArgumentError("a quantized model's weights have no gradients")
            gradient, (x, *others) = total(op.outputs[0]), op.inputs
            if op.kind == core.ADD:
                terms.setdefault(others[0], []).append(gradient)
            else:
                kind = core.CELL_BACKWARD if op.kind == core.CELL else op.kind
                labels = tuple([f"{label} (backward)" for label in op.labels])
                gradient = append(
                    op._replace(kind=kind, labels=labels, origin=origin), x, gradient, *others
                )
            terms.setdefault(x, []).append(gradient)
        result = total(self.parts.input)
        operations.append(Operation(core.STORE_STATE))
        return Schedule(operations, [result], len(self.parts.leaves), True, self.has_users_cells)

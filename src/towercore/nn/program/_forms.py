"""The form of a state says what tree it is, with what shapes and dtypes.

A form checks the state that a user gives, and lists its leaves in the order of a program's
operations.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from towercore._kernels.arrays import children_of, container_kind, flatten, with_children
from towercore.devices._scope import current
from towercore.errors import InvalidArgumentError
from towercore.nn import _inputs
from towercore.nn._foreign_states import state_advice
from towercore.nn._inputs import Shape
from towercore.nn._tuples import LSTMState
from towercore.nn.program._operations import Course


class Form(Protocol):
    shape: Any  # the state's tree with the shape of a row for each array, as in `state_shape`

    @property
    def outline(self) -> Any:
        """The same tree, with a `Leaf` for each array."""

    def leaves(self, state: Any, course: Course, is_gradient: bool = False) -> list[Any]:
        """The checked leaves of a state or of its gradient. None stands for zeros, in both."""


class Leaf:
    """The form of one array of a state.

    A leaf `is_open` if it is of a user's cell, and may then be given in any dtype. `dtype` is that
    of its zeros, and None stands for the input's. A leaf of a quantized cell `narrows`: it takes
    any floats, and converts them.
    """

    is_open = narrows = False

    def __init__(self, label: str, name: str, shape: Shape, dtype: np.dtype[Any] | None) -> None:
        self.label, self.name, self.shape, self.dtype = label, name, shape, dtype
        self.device = current()
        self.is_memory = False  # This is true for an LSTM's `c`, which dropout leaves alone.

    @property
    def outline(self) -> "Leaf":
        return self

    def leaves(self, state: Any, course: Course, is_gradient: bool = False) -> list[Any]:
        shape, dtype = (course.batch, *self.shape), self.dtype
        if state is None or (
            type(state) is np.ndarray and state.shape == shape and state.dtype is dtype
        ):
            return [state]
        if self.is_open or dtype is None:
            return [_inputs.shaped(state, shape, self.label, self.name)]
        if is_gradient:
            return [_inputs.gradient(state, shape, dtype, self.label, f"d_{self.name}")]
        array = _inputs.shaped(state, shape, self.label, f"a state {self.name}")
        # The zero state of a cell that has seen no input may be of the other float type.
        is_convertible = array.dtype.kind == "f" and (self.narrows or not array.any())
        if array.dtype.type is not dtype.type and not is_convertible:
            raise InvalidArgumentError(
                f"{self.label}: expected a state {self.name} of {dtype}, got {array.dtype}"
            )
        return [array.astype(dtype, copy=False)]


class TupleForm:
    """The form of a tuple of states, or with `kind` of a named tuple."""

    def __init__(self, label: str, expected: str, parts: list[Form], kind: Any = tuple) -> None:
        self._label, self._expected, self._parts = label, expected, parts
        self.outline = tuple.__new__(kind, [part.outline for part in parts])
        self.shape = tuple.__new__(kind, [part.shape for part in parts])

    def leaves(self, state: Any, course: Course, is_gradient: bool = False) -> list[Any]:
        parts = self._parts
        if not isinstance(state, tuple) or len(state) != len(parts):
            state = _inputs.parts(state, len(parts), self._label, self._expected)
        leaves = []
        for index, part in enumerate(parts):
            leaves += part.leaves(state[index], course, is_gradient)
        return leaves


class Tree:
    """The form of a user's cell's state, which is any tree. A leaf may be None."""

    def __init__(self, label: str, outline: Any, shape: Any = None) -> None:
        self.label, self.outline, self.shape = label, outline, shape
        self.parts, self.structure = flatten(outline)

    @classmethod
    def of_shapes(cls, label: str, shapes: Any, dtype: np.dtype[Any] | None) -> "Tree":
        return cls(label, _outline(label, shapes, dtype, False), shapes)

    @classmethod
    def like(cls, label: str, state: Any, is_open: bool) -> "Tree":
        values, structure = flatten(state)
        parts = [None if value is None else np.asarray(value) for value in values]
        leaves = [a if a is None else Leaf(label, "", a.shape[1:], a.dtype) for a in parts]
        for index, leaf in enumerate(leaves):
            if leaf is not None:
                leaf.is_open, leaf.name = is_open, structure.path(index) or "h"
        return cls(label, structure.rebuild(leaves))

    def leaves(
        self, state: Any, course: Course, is_gradient: bool = False, what: str = "state"
    ) -> list[Any]:
        if state is None:
            return [None] * len(self.parts)
        what = "d_state" if is_gradient else what
        try:
            values = self.structure.flatten(state, f"{self.label}: {what}", lenient=True)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"{error}{state_advice(state)}") from None
        for index, (leaf, value) in enumerate(zip(self.parts, values, strict=True)):
            if value is None or (
                type(value) is np.ndarray
                and leaf is not None
                and value.shape == (course.batch, *leaf.shape)
                and (leaf.is_open or value.dtype is leaf.dtype)
            ):
                continue
            name = self.structure.name(what, index)
            if leaf is None:
                raise InvalidArgumentError(f"{self.label}: expected None for {name}")
            if leaf.is_open:
                values[index] = _inputs.shaped(value, (course.batch, *leaf.shape), self.label, name)
            else:
                values[index] = leaf.leaves(value, course)[0]
        return values


def _outline(label: str, shapes: Any, dtype: np.dtype[Any] | None, is_memory: bool) -> Any:
    """The tree of a `state_shape`, with a `Leaf` for each shape. A tuple of sizes is one shape."""
    if shapes is None:
        return None
    if isinstance(shapes, LSTMState):
        h, c = shapes
        return LSTMState(_outline(label, h, dtype, is_memory), _outline(label, c, dtype, True))
    kind = container_kind(shapes)
    if kind and not (kind in ("tuple", "list") and all(hasattr(n, "__index__") for n in shapes)):
        parts = [_outline(label, part, dtype, is_memory) for part in children_of(shapes).values()]
        return with_children(shapes, parts)
    leaf = Leaf(label, "state", _inputs.as_shape(shapes, f"{label}: a size in state_shape"), dtype)
    leaf.is_open, leaf.is_memory = True, is_memory
    return leaf


class Started:
    """A form for which None stands for a user's ``zero_state(batch, dtype)``, and not for zeros."""

    def __init__(
        self, form: Form, zero_state: Callable[[int, Any], Any], dtype: np.dtype[Any] | None
    ) -> None:
        self._form, self._zero_state, self._dtype = form, zero_state, dtype
        self.outline, self.shape = form.outline, form.shape

    def leaves(self, state: Any, course: Course, is_gradient: bool = False) -> list[Any]:
        if state is None and not is_gradient:
            state = self._zero_state(course.batch, self._dtype or course.dtype)
        return self._form.leaves(state, course, is_gradient)


class Unreached:
    """The empty form of a layer that a stream's unfinished program does not yet reach."""

    outline = shape = ()

    def leaves(self, state: Any, course: Course, is_gradient: bool = False) -> list[Any]:
        return []

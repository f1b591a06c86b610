"""Sweeps of a user's cell, which call it once for each step on the rows that are active."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from towercore import _checks
from towercore._kernels.arrays.containers import children_of, with_children
from towercore._kernels.arrays.trees import container_kind, flatten
from towercore.errors import InvalidArgumentError
from towercore.nn._gradients import add_gradients
from towercore.nn._tuples import LSTMState
from towercore.nn.cells import _inputs
from towercore.nn.cells._bound import BoundCell, SweepingCell
from towercore.nn.cells._stages import stop_if_cancelled
from towercore.nn.cells._sweep import Array, Course, ForwardSweep, Gradients, Shape, Sweep

Rows = slice | Array
_ALL = slice(None)


class _Leaf:
    """Stands for one array of a state, since a shape would be taken for a tree."""

    def __init__(self, shape: Shape, is_memory: bool) -> None:
        self.shape, self.is_memory = shape, is_memory


def as_shape(shape: object, name: str) -> Shape:
    """A sequence of sizes, or one size, as a tuple."""
    sizes = shape if isinstance(shape, (tuple, list)) else (shape,)
    return tuple([_checks.at_least(size, 0, name) for size in sizes])


def _outline(shapes: Any, name: str, is_memory: bool = False) -> Any:
    if shapes is None:
        return None
    if isinstance(shapes, LSTMState):
        return LSTMState(_outline(shapes.h, name, is_memory), _outline(shapes.c, name, True))
    kind = container_kind(shapes)
    if not kind or (kind in ("tuple", "list") and all(hasattr(n, "__index__") for n in shapes)):
        return _Leaf(as_shape(shapes, name), is_memory)
    parts = [_outline(part, name, is_memory) for part in children_of(shapes).values()]
    return with_children(shapes, parts)


def zeros_of(state_shape: Any, batch: int, dtype: np.dtype[Any], label: str) -> Any:
    """A state of zeros for a tree of shapes."""
    leaves, structure = flatten(_outline(state_shape, f"{label}: a size in state_shape"))
    return structure.rebuild([leaf and np.zeros((batch, *leaf.shape), dtype) for leaf in leaves])


def _take(leaves: list[Any], rows: Rows) -> list[Any]:
    return [None if leaf is None else leaf[rows] for leaf in leaves]


def _put(leaves: list[Any], rows: Rows, parts: list[Any]) -> list[Any]:
    """New leaves with `rows` replaced. The old ones may be among what a step has saved."""
    if rows is _ALL:
        return parts
    merged = [
        None if leaf is None else leaf.astype(np.result_type(leaf, part))
        for leaf, part in zip(leaves, parts, strict=True)
    ]
    for leaf, part in zip(merged, parts, strict=True):
        if leaf is not None:
            leaf[rows] = part
    return merged


def _copies(leaves: list[Any]) -> list[Any]:
    return [None if leaf is None else leaf.copy() for leaf in leaves]


class StepwiseCell(SweepingCell):
    """Gives sweeps to a bound cell that has only steps."""

    def __init__(self, label: str, cell: BoundCell, input_shape: Shape) -> None:
        for name in ("output_shape", "state_shape", "step"):
            if not hasattr(cell, name):
                raise InvalidArgumentError(
                    f"{label}: expected create_cell_without_context to return a BoundCell, "
                    f"got a {type(cell).__name__} with no {name}"
                )
        self._label, self._input_shape, self._cell = label, input_shape, cell
        self.output_shape = as_shape(cell.output_shape, f"{label}: a size in output_shape")
        self.state_shape = cell.state_shape
        outline = _outline(cell.state_shape, f"{label}: a size in state_shape")
        self._leaves, self._structure = flatten(outline)

    def _flatten(self, state: Any, batch: int, dtype: np.dtype[Any], what: str) -> list[Any]:
        """The checked leaves of a state or of its gradient, with zeros for None."""
        if state is None:
            values = [None] * len(self._leaves)
        else:
            values = self._structure.flatten(state, f"{self._label}: {what}", lenient=True)
        leaves: list[Any] = []
        for index, (leaf, value) in enumerate(zip(self._leaves, values, strict=True)):
            if value is None:
                leaves.append(leaf and np.zeros((batch, *leaf.shape), dtype))
                continue
            name = self._structure.name(what, index)
            if leaf is None:
                raise InvalidArgumentError(f"{self._label}: expected None for {name}")
            leaves.append(_inputs.shaped(value, (batch, *leaf.shape), self._label, name))
        return leaves

    def _begin(self, course: Course, state: Any) -> ForwardSweep:
        return _Forward(
            self, course, _copies(self._flatten(state, course.batch, course.dtype, "state"))
        )


class _Forward(ForwardSweep):
    def __init__(self, cell: StepwiseCell, course: Course, state: list[Any]) -> None:
        self.cell, self.course, self._state = cell, course, state
        self.saved: dict[int, Any] = {}
        self._masks = [
            course.state_mask(leaf.shape)
            if leaf and not leaf.is_memory and value.dtype.kind == "f"
            else None
            for leaf, value in zip(cell._leaves, state, strict=True)
        ]

    def rows(self, step: int) -> tuple[Rows, int]:
        """The rows that are active at a step, and how many they are."""
        active = self.course.active
        if active is None or active[step].all():
            return _ALL, self.course.batch
        rows = np.flatnonzero(active[step])
        return rows, len(rows)

    def masked(self, leaves: list[Any], step: int, rows: Rows) -> list[Any]:
        """Apply a step's dropout and resets to rows of the state, or of its gradient."""
        leaves = [
            leaf if mask is None else leaf * mask[step, rows]
            for leaf, mask in zip(leaves, self._masks, strict=True)
        ]
        resets = self.course.resets
        if resets is not None and resets[step, rows].any():
            leaves = _copies(leaves)
            for leaf in leaves:
                if leaf is not None:
                    leaf[resets[step, rows]] = 0
        return leaves

    def run(self, start: int, source: Array, target: Array) -> None:
        cell, course = self.cell, self.course
        for step, x in enumerate(source, start):
            stop_if_cancelled()
            rows, count = self.rows(step)
            if rows is not _ALL:
                target[step - start] = 0
            if not count:
                continue
            state = cell._structure.rebuild(self.masked(_take(self._state, rows), step, rows))
            # The step may save its input or make it the state, and chunks are not ours to keep.
            output, state, saved = _three(cell._cell.step(x[rows].copy(), state), cell, "step")
            shape = (count, *cell.output_shape)
            target[step - start, rows] = _inputs.shaped(output, shape, cell._label, "an output")
            leaves = cell._flatten(state, count, course.dtype, "the new state")
            self._state = _put(self._state, rows, leaves)
            if course.keep:
                self.saved[step] = saved

    def finish(self) -> Any:
        return self.cell._structure.rebuild(_copies(self._state))

    def reverse(self, d_state: Any, wrt_state: bool) -> Sweep:
        leaves = self.cell._flatten(d_state, self.course.batch, self.course.dtype, "d_state")
        return _Backward(self, _copies(leaves))


class _Backward(Sweep):
    def __init__(self, forward: _Forward, d_state: list[Any]) -> None:
        self._forward, self._d_state = forward, d_state
        self._grads: Gradients = {}

    def run(self, start: int, source: Array, target: Array) -> None:
        forward = self._forward
        cell, dtype = forward.cell, forward.course.dtype
        for step in reversed(range(start, start + len(source))):
            stop_if_cancelled()
            rows, count = forward.rows(step)
            if rows is not _ALL:
                target[step - start] = 0
            if not count:
                continue
            d_state = cell._structure.rebuild(_take(self._d_state, rows))
            d_output = source[step - start, rows].copy()
            result = cell._cell.step_backward(forward.saved[step], d_output, d_state)
            dx, d_state, grads = _three(result, cell, "step_backward")
            if not isinstance(grads, Mapping):
                raise InvalidArgumentError(
                    f"{cell._label}: expected a dict of gradients from step_backward, "
                    f"empty if there are no parameters, got a {type(grads).__name__}"
                )
            shape = (count, *cell._input_shape)
            target[step - start, rows] = _inputs.gradient(dx, shape, dtype, cell._label, "dx")
            leaves = cell._flatten(d_state, count, dtype, "d_state")
            self._d_state = _put(self._d_state, rows, forward.masked(leaves, step, rows))
            add_gradients(self._grads, grads)

    def finish(self) -> tuple[Any, Gradients]:
        return self._forward.cell._structure.rebuild(self._d_state), self._grads


def _three(result: Any, cell: StepwiseCell, method: str) -> Any:
    what = f"three values from {method}"
    return _inputs.parts(() if result is None else result, 3, cell._label, what)

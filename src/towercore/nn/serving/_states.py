"""The recurrent state of a stream's slots."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from towercore._kernels import program as kernels
from towercore._kernels.arrays import children_of, container_kind, flatten, with_children
from towercore.errors import InvalidArgumentError
from towercore.nn._inputs import FLOAT32
from towercore.nn._layer import Layer
from towercore.nn.cells import RNNCell
from towercore.nn.program._builder import is_built_in
from towercore.nn.program._forms import Form, Tree
from towercore.nn.program._operations import Course
from towercore.nn.program._schedule import on_device

_CHANGED = "Stream: the model's state has changed its form: reset all slots, or assign a state"


class Foreseen:
    """The form of a model's state as `zero_state` shows it, for when no program is at hand."""

    def __init__(self, model: Any) -> None:
        has_state = model._recurrent or isinstance(model, RNNCell)
        self._start = model._starting_state if has_state else lambda rows: None
        # Only a step can show the dtypes of a user's cell, or of one that has no weights yet.
        cells = [layer for _, layer in model._walk() if isinstance(layer, RNNCell)]
        self.is_open = not all(_is_settled(cell) for cell in cells)
        self._tree = Tree.like("Stream", self._start(1), self.is_open)
        self.outline = self.shape = self._tree.outline

    def leaves(self, state: Any, course: Course, is_gradient: bool = False) -> list[Any]:
        if any(leaf is None for leaf in flatten(state)[0]):
            state = _with_zeros(state, self._start(course.batch))
        return self._tree.leaves(state, course)


def _is_settled(cell: Layer) -> bool:
    return is_built_in(cell, "create_cell_without_context") and bool(cell.parameters())


def _holds_numbers(form: Form, index: int) -> bool:
    return np.dtype(flatten(form.outline)[0][index].dtype).kind in "biufc"


def _with_zeros(state: Any, zero: Any) -> Any:
    """`state`, with the same part of `zero` wherever it has None, as `initial_state` may."""
    if state is None:
        return zero
    if not (container_kind(state) and container_kind(zero)):
        return state
    zeros, parts = children_of(zero), children_of(state)
    return with_children(state, [_with_zeros(part, zeros.get(key)) for key, part in parts.items()])


class States:
    """A table for each leaf of the state, with a row for each slot, or None before there are any.

    The tables outlast the programs that step them.
    """

    def __init__(self, total: int) -> None:
        self.slots = kernels.Slots(total)
        self._structure: Any = None
        self._widens: list[bool] = []

    def _leaves(self, form: Form, state: Any, rows: int) -> list[Any]:
        return form.leaves(state, Course(1, rows, FLOAT32))

    def _fitted(self, form: Form, state: Any, rows: int) -> list[Any]:
        """As `_leaves`, but a misfit means that the model has changed under its tables."""
        try:
            return self._leaves(form, state, rows)
        except InvalidArgumentError as error:
            if self.slots.tables is None:
                raise
            raise InvalidArgumentError(f"{_CHANGED} ({error})") from None

    def start_for(self, form: Form, first_state: list[Any]) -> Any:
        """The chosen slots' state, for a program that may stop short of the model's end.

        Before there are tables, `first_state` collects the leaves that all slots start from. A
        `zero_state` may be random, so the tables must then be made of those same leaves.
        """
        if self.slots.tables is None:
            first_state += self._leaves(form, None, self.slots.total)[len(first_state) :]
            return flatten(form.outline)[1].rebuild([*map(self.slots.rows_in, first_state)])
        self._fitted(form, state := self.read(None), self.slots.count)
        return state

    def adopt(self, form: Form, moved: bool = False, first_state: Sequence[Any] = ()) -> list[Any]:
        """Return tables of this form, which begin with any leaves that `start_for` has collected.

        Tables that already fit are kept, unless they are to be `moved` to their cells' devices.
        """
        if form is self.slots.form and self.slots.tables is not None:
            return self.slots.tables
        old = self.slots.tables or []
        state = None if self.slots.tables is None else self._structure.rebuild(list(old))
        values = [*first_state, *self._fitted(form, state, self.slots.total)[len(first_state) :]]
        parts, structure = flatten(form.outline)
        kept = set() if moved else set(map(id, old))
        tables = []
        for leaf, value in zip(parts, values, strict=True):
            with on_device(leaf and leaf.device):
                if leaf is not None and value is None:
                    value = np.zeros((self.slots.total, *leaf.shape), leaf.dtype or FLOAT32)
                elif leaf is not None and id(value) not in kept:
                    value = np.array(value, order="C")
            tables.append(value)
        widens = [leaf is not None and leaf.is_open for leaf in parts]
        self._hold(form, tables, structure, widens)
        return tables

    def _hold(self, form: Form | None, tables: Any, structure: Any, widens: list[bool]) -> None:
        """Ctrl-C cannot come between these assignments, since they call no function."""
        self._structure, self._widens = structure, widens
        self.slots.form, self.slots.tables = form, tables

    def read(self, form: Form | None) -> Any:
        """A copy of the chosen slots' state. If there are no tables, `form` gives their start."""
        if form is None:
            return self._structure.rebuild([self.slots.rows_in(t) for t in self.slots.tables or ()])
        fresh = States(max(1, self.slots.count))
        leaves = [leaf if leaf is None else leaf[: self.slots.count] for leaf in fresh.adopt(form)]
        return fresh._structure.rebuild(leaves)

    def write(self, form: Form, is_zero: bool, state: Any) -> None:
        """Replace the chosen slots' state. If `state` is refused, no slot changes.

        `is_zero` says that the model starts from plain zeros, so a reset need not ask it.
        """
        slots = self.slots
        if state is None and is_zero and form is self.slots.form and self.slots.tables is not None:
            slots.store(self.slots.tables, [None] * len(self.slots.tables), self._widens)
            return
        if (
            state is None
            and slots.count == slots.total
            and isinstance(form, Foreseen)
            and form.is_open
        ):
            self._hold(None, None, None, [])  # The next step makes tables of the right dtypes.
            return
        try:
            leaves = self._leaves(form, state, slots.count)
        except InvalidArgumentError as error:
            prefix = "" if str(error).startswith("Stream") else "Stream: "
            raise InvalidArgumentError(f"{prefix}{error}") from None
        for index, leaf in enumerate(leaves):
            # NumPy would widen a table of numbers to strings, and so ruin all of its slots.
            if leaf is not None and leaf.dtype.kind in "SUTmM" and _holds_numbers(form, index):
                raise InvalidArgumentError(f"Stream: expected a state of numbers, got {leaf.dtype}")
        if slots.count < slots.total:
            slots.store(self.adopt(form), leaves, self._widens)
            return
        fresh = States(slots.total)  # All slots are replaced, so the old ones need not fit.
        tables = fresh.adopt(form)
        for index, leaf in enumerate(leaves):
            if leaf is not None and fresh._widens[index]:  # A user's state keeps its own dtype.
                tables[index] = tables[index].astype(leaf.dtype, copy=False)
        slots.store(tables, leaves, fresh._widens)
        self._hold(form, tables, fresh._structure, fresh._widens)

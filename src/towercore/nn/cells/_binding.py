"""Adds a user's cell to a program, and binds it to its parameters anew in each call."""

import weakref
from typing import Any

from towercore._kernels import program as kernels
from towercore.devices._scope import current
from towercore.nn._frames import Scope, current_frame
from towercore.nn._inputs import Shape
from towercore.nn._layer import Layer, Mode, input_dtype
from towercore.nn.cells._bound import ProgramCell
from towercore.nn.cells._stepwise import UsersCell
from towercore.nn.program._builder import Builder
from towercore.nn.program._operations import Value
from towercore.nn.program._schedule import on_device


class _Rebinder:
    """Binds a user's cell again, in the scope in which its program was built.

    The program stays valid for as long as the bound cell has the same `signature`. The cell keeps
    the program, which holds this, so the reference to the cell is weak.
    """

    def __init__(self, layer: Any, mode: Mode, shape: Shape) -> None:
        self._layer, self._arguments = weakref.ref(layer), (mode, shape)
        self._path_and_dtype, self._device = current_frame.get()[1:], current()
        self.signature: object = None
        self.form: Any = None  # the form of the state, which later calls reuse

    def bind(self, layer: Any) -> tuple[ProgramCell | UsersCell, object]:
        """Call `create_cell_without_context`, and return the bound cell and its signature.

        A subclass may return a built-in cell's program, such as its base class's. That is spliced
        into the caller's, where it reads the present weights. So if it was bound to older ones, it
        is run step by step instead, like any user's cell.
        """
        cell = layer.create_cell_without_context(*self._arguments)
        if isinstance(cell, ProgramCell) and cell.has_present_weights():
            return cell, (cell.program, cell.name)
        users = UsersCell(layer._label(), cell)
        return users, (users.output_shape, cell.state_shape)

    def __call__(self) -> list[Any] | None:
        """The users' bound cells for one call, or None if the program must be built anew."""
        if (layer := self._layer()) is None:
            return None
        with on_device(self._device), Scope((layer, *self._path_and_dtype), None, None):
            cell, signature = self.bind(layer)
        if signature != self.signature:
            return None
        if isinstance(cell, ProgramCell):
            layer._known_state = (cell.state_shape,)
            return cell.cells
        cell.form, layer._known_state = self.form, (self.form.shape,)
        return [cell]


def append_users_cell(builder: Builder, layer: Layer, x: Value) -> Value:
    """Inside the cell's scope, append the operations of what it binds to."""
    rebinder = _Rebinder(layer, builder.mode, x.shape)
    cell, rebinder.signature = rebinder.bind(layer)
    builder.bindings.append(rebinder)
    if isinstance(cell, ProgramCell):
        cell.check_input(x.shape, input_dtype())
        builder.cells += cell.cells
        return builder.splice(cell.program.parts, x, cell.program.outputs[0], cell.name)
    builder.cells.append(cell)
    rebinder.form = cell.form
    return builder.append_cell(kernels.CALL, x, cell.output_shape, None, cell.form, cell.form.parts)

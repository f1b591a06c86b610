"""How a user's cell joins a program, which binds it anew in each call."""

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


class _Binding:
    """The scope in which a cell was first bound, and the form that it then had.

    The cell keeps the program that holds this, so the reference to it is weak.
    """

    def __init__(self, layer: Any, mode: Mode, shape: Shape) -> None:
        self._layer, self._arguments = weakref.ref(layer), (mode, shape)
        self._path_and_dtype, self._device = current_frame.get()[1:], current()
        self.form: object = None
        self.tree: Any = None  # of the state, which is not worked out again

    def bind(self, layer: Any) -> tuple[ProgramCell | UsersCell, object]:
        """The cell that a subclass gives may be a built-in one's, such as its base class's.

        Its operations would read the present weights, so if it has others it is called as it is.
        """
        cell = layer.create_cell_without_context(*self._arguments)
        if isinstance(cell, ProgramCell) and cell.has_present_weights():
            return cell, (cell.program, cell.name)
        users = UsersCell(layer._label(), cell)
        return users, (users.output_shape, cell.state_shape)

    def __call__(self) -> list[Any] | None:
        if (layer := self._layer()) is None:
            return None
        with on_device(self._device), Scope((layer, *self._path_and_dtype), None, None):
            cell, form = self.bind(layer)
        if form != self.form:
            return None
        if isinstance(cell, ProgramCell):
            layer._known_state = (cell.state_shape,)
            return cell.cells
        cell.form, layer._known_state = self.tree, (self.tree.shape,)
        return [cell]


def append_users_cell(builder: Builder, layer: Layer, x: Value) -> Value:
    """Inside the cell's scope, append the operations of what it binds to."""
    binding = _Binding(layer, builder.mode, x.shape)
    cell, binding.form = binding.bind(layer)
    builder.bindings.append(binding)
    if isinstance(cell, ProgramCell):
        cell.check_input(x.shape, input_dtype())
        builder.cells += cell.cells
        return builder.splice(cell.program.parts, x, cell.program.outputs[0], cell.name)
    builder.cells.append(cell)
    binding.tree = cell.form
    return builder.append_cell(kernels.CALL, x, cell.output_shape, None, cell.form, cell.form.parts)

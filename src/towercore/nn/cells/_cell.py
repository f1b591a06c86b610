"""The base class of recurrent cells."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from towercore import _checks, tracing
from towercore._kernels import program as kernels
from towercore._kernels.arrays import map_leaves
from towercore._kernels.runtime import current_node
from towercore._quoting import quoted
from towercore.devices import _scope
from towercore.devices._scope import has_device_function
from towercore.errors import InvalidArgumentError
from towercore.nn import _inputs
from towercore.nn._fields import Fields, joined
from towercore.nn._frames import current_frame
from towercore.nn._inputs import Shape
from towercore.nn._layer import Layer, Mode, Pullback, input_dtype
from towercore.nn._parameters import creation
from towercore.nn._tuples import RNNTuple
from towercore.nn.cells._binding import append_users_cell
from towercore.nn.cells._bound import BoundCell, ProgramCell, take_step, take_step_back
from towercore.nn.program._builder import Builder, is_built_in, is_replaced
from towercore.nn.program._forms import Started, Tree
from towercore.nn.program._operations import Value, new_tuple
from towercore.nn.program._program import Program
from towercore.nn.program._sweep import Bound, Sweep


class RNNCell(Layer):
    """A layer that maps ``RNNTuple(input, state)`` to ``RNNTuple(output, state)``: one step.

    A subclass writes `create_cell_without_context`. It then works with every wrapper and driver.
    A state of None stands for `zero_state`. The pullback of `vjp` takes an `RNNTuple` of gradients
    (or ``d_output, d_state``) and returns ``(RNNTuple(dx, d_state), grads)``.

    That method is called in each call of the cell or of its driver, and the bound cell then runs in
    Python, step by step. In a pipeline it overlaps with other stages only while NumPy releases the
    GIL.

    Examples
    --------
    >>> class BoundTotal(tc.nn.BoundCell):
    ...     output_shape = state_shape = (2,)
    ...
    ...     def step(self, x, state):
    ...         return state + x, state + x, None
    >>> class Total(tc.nn.RNNCell):
    ...     def create_cell_without_context(self, mode, input_shape):
    ...         return BoundTotal()
    >>> tc.nn.RNN("sums", Total("total"))(np.ones((3, 1, 2))).state
    array([[3., 3.]])
    """

    # The state's shapes, as of the last time that the cell was bound.
    _known_state: tuple[Any] | None = None
    # Whether its input may be a dict of arrays.
    _takes_dicts = False

    def create_cell_without_context(self, mode: Mode, input_shape: Shape) -> BoundCell:
        """Override this to get the parameters, and to return a `BoundCell` that uses them.

        It runs inside the cell's scope. `input_shape` is that of one row, without the batch.
        """
        if not hasattr(self, "_append_operations"):
            raise NotImplementedError(f"{self.layer_type} must define create_cell_without_context")
        bound = self._bound_program(mode, tuple(input_shape), input_dtype(), True)
        return ProgramCell(bound, self._label(), None)

    def create_cell(
        self, mode: Mode, input_shape: Sequence[int], dtype: DTypeLike | None = None
    ) -> BoundCell:
        """Bind the cell to its parameters as they are now, creating them if need be.

        Parameters
        ----------
        mode : Mode
        input_shape : tuple of int
            The shape of one row of the input, without the batch.
        dtype : dtype, optional
            That of the inputs, for a cell that takes its parameters' dtype from them. By default
            that of the enclosing call, or float32.
        """
        label = self._label()
        if not isinstance(mode, Mode):
            raise self._error(f"mode must be a tc.nn.Mode, got {quoted(mode)}")
        shape = _inputs.as_shape(input_shape, f"{label}: a size in input_shape")
        given = input_dtype() if dtype is None else _inputs.real_dtype(dtype, label)
        return ProgramCell(self._bound_program(mode, shape, given), label, self.name)

    def zero_state(self, batch_size: int, dtype: DTypeLike | None = None) -> Any:
        """A state of zeros. `dtype` defaults to that of the parameters, or else float32.

        An override, on a built-in cell too, gives the state from which a sequence, a segment or a
        stream's slot starts. Before a cell of your own has had an input, this finds the state's
        shapes by binding copies of the cell. If they depend on the input, pass None as the state,
        or override this.
        """
        label = self._label()
        batch = _checks.at_least(batch_size, 0, f"{label}: batch_size")
        checked = None if dtype is None else _inputs.real_dtype(dtype, label)
        scope = self._scope()
        scope.label = None
        with scope:
            return self._zeros(batch, checked)

    def forward(self, input: Any, mode: Mode = Mode.INFERENCE, **options: Any) -> Any:
        """One step: ``RNNTuple(output, state)`` from ``RNNTuple(input, state)``."""
        # This skips the cell's own scope, which is slow to enter and which its program already
        # accounts for. Only a user's method, a trace or a device function needs it.
        is_plain = getattr(self.forward_without_context, "__func__", None) is _PLAIN_FORWARD
        if not is_plain or tracing._active or has_device_function() or options:
            return super().forward(input, mode, **options)
        if type(mode) is not Mode:
            raise self._wrong_mode(mode)
        result = self._call(input, mode, False)[0]
        if self._checked is not creation.token:
            self._check_paths()
        return result

    def forward_without_context(self, input: Any, mode: Mode) -> RNNTuple:
        return self._call(input, mode, keep=False)[0]

    def vjp_without_context(self, input: Any, mode: Mode) -> tuple[RNNTuple, Pullback]:
        result, sweep = self._call(input, mode, keep=True)
        label = self._label()

        def pullback(d_output: Any, d_state: Any = None) -> tuple[Any, ...]:
            if isinstance(d_output, tuple) and d_state is None:
                d_output, d_state = _inputs.parts(d_output, 2, label, "an RNNTuple")
            dx, d_state, grads = take_step_back(sweep, d_output, d_state, label, None)
            return RNNTuple(dx, d_state), grads

        return result, pullback

    def _call(self, input: Any, mode: Mode, keep: bool) -> tuple[RNNTuple, Sweep]:
        if not isinstance(input, tuple) or len(input) != 2:
            if isinstance(input, np.ndarray):
                raise self._error(
                    "expected an RNNTuple(input, state), got an array; "
                    "to run a cell over a sequence, put it in a tc.nn.RNN"
                )
            input = _inputs.parts(input, 2, self._label(), "an RNNTuple(input, state)")
        x, fields = input[0], None
        if type(x) is not np.ndarray and isinstance(x, Mapping):
            x, fields = joined(x, 1, f"{self._label()}: the input")
        x = _inputs.real_input(x, self._label, ("batch",))
        bound = self._bound_program(mode, fields or x.shape[1:], x.dtype)
        output, state, sweep = take_step(bound, x, input[1], keep)
        return new_tuple(RNNTuple, (output, state)), sweep

    def _bound_program(
        self,
        mode: Mode,
        shape: Shape | Fields,
        dtype: np.dtype[Any] | None,
        as_built_in: bool = False,
    ) -> Bound:
        """The cell's program, and the users' cells in it, bound to their parameters as they are.

        With `as_built_in`, a subclass's own `create_cell_without_context` is ignored. That is how
        its call of ``super()`` gets the built-in cell.
        """
        (running, path, _), node = current_frame.get(), current_node()
        # The key has all that building reads and the stamp does not cover. The path includes the
        # cell's name only if the cell is `running`. A mode's id is quicker to hash than the mode.
        # The cell's id is there because a shallow copy shares its cache.
        device, _, functions, _, _ = _scope._state.frames[-1]
        key = (id(self), id(mode), shape, dtype, as_built_in, running is self, path, device, node)
        program = None if functions else kernels.cached(self, key)
        if program is not None:
            cells = program.bind_again() if program.parts.bindings else []
            if cells is not None:
                return program, cells, None
        builder = Builder(self, mode, shape, None)
        output, cells = self._append_to(builder, builder.input, dtype, as_built_in), builder.cells
        program = Program(builder, [output])
        kernels.remember(self, key, builder.stamp, program)
        return program, cells, None

    def _append_to(
        self,
        builder: Builder,
        x: Value,
        dtype: np.dtype[Any] | None = None,
        as_built_in: bool = False,
    ) -> Value:
        """Append the cell's operations, and append the form of its state to `builder.forms`."""
        with builder.inside(self, scope := self._scope(dtype)), scope:
            builder.stamp.add(self, ("name", "create_cell_without_context", "zero_state"))
            is_own = as_built_in or is_built_in(self, "create_cell_without_context")
            if x.fields is not None and not (is_own and self._takes_dicts):
                raise self._error("expected an array for its input, got a dict")
            if is_own:
                output: Value = self._append_operations(builder, x)  # type: ignore[attr-defined]
            else:
                output = append_users_cell(builder, self, x)
            self._known_state = (builder.forms[-1].shape,)
            if is_replaced(self, "zero_state") and not as_built_in:
                builder.forms[-1] = Started(builder.forms[-1], self.zero_state, input_dtype())
                builder.starts_at_zero = False
        return output

    def _starting_state(self, rows: int) -> Any:
        return self.zero_state(rows)

    def _zeros(self, batch: int, dtype: np.dtype[Any] | None) -> Any:
        if dtype is None:
            dtypes = [variable.dtype for variable in self.parameters().values()]
            dtype = next((d for d in dtypes if d in _inputs.REALS), _inputs.FLOAT32)
        outline = Tree.of_shapes(self._label(), self._state_shape(), dtype).outline
        return map_leaves(lambda leaf: np.zeros((batch, *leaf.shape), dtype), outline)

    def _state_shape(self) -> Any:
        """The state's shapes. Before the first input, copies bound to two sizes must agree."""
        if self._known_state is not None:
            return self._known_state[0]
        message = "the shape of the state is not known before the first input: use None for it"
        try:
            first, second = (
                copy.deepcopy(self).create_cell(Mode.INFERENCE, (n,)).state_shape for n in (1, 2)
            )
        except Exception as error:
            raise self._error(message) from error
        if first != second:
            raise self._error(message)
        return first


_PLAIN_FORWARD = RNNCell.forward_without_context


def as_cell(cell: object, name: str) -> RNNCell:
    """Refuse anything but an RNNCell."""
    if not isinstance(cell, RNNCell):
        raise InvalidArgumentError(f"{name} must be an RNNCell, got {quoted(cell)}")
    return cell

"""The base class of recurrent cells."""

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from towercore import _checks, tracing
from towercore._kernels.nn.stamp import Stamp
from towercore._kernels.runtime.threads import current_node
from towercore._quoting import quoted
from towercore.devices._scope import current, has_device_function
from towercore.errors import InvalidArgumentError
from towercore.nn._frames import current_frame
from towercore.nn._layer import Layer, Mode, Pullback
from towercore.nn._parameters import creation
from towercore.nn._tuples import RNNTuple
from towercore.nn.cells import _inputs
from towercore.nn.cells._bound import BoundCell, SweepingCell
from towercore.nn.cells._reuse import BoundCells, Watched
from towercore.nn.cells._scoped import ScopedCell
from towercore.nn.cells._stepwise import StepwiseCell, as_shape, zeros_of
from towercore.nn.cells._sweep import STAY, Shape, new_tuple

# A cell keeps about this many bound forms at most, which is enough for a tower on every core.
_MOST_BOUND = 1024
_BINDING_METHODS = ("create_cell_without_context", "forward_without_context")


class RNNCell(Layer):
    """A layer that maps ``RNNTuple(input, state)`` to ``RNNTuple(output, state)``: one step.

    A subclass writes `create_cell_without_context`. It then works with every wrapper and driver.
    A state of None stands for `zero_state`. The pullback of `vjp` takes an `RNNTuple` of gradients
    (or ``d_output, d_state``) and returns ``(RNNTuple(dx, d_state), grads)``.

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
    _bound_cells: BoundCells | None = None

    def create_cell_without_context(self, mode: Mode, input_shape: Shape) -> BoundCell:
        """Get the parameters and return a `BoundCell`. `create_cell` runs this in the scope."""
        raise NotImplementedError(f"{self.layer_type} must define create_cell_without_context")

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
        shape = as_shape(input_shape, f"{label}: a size in input_shape")
        return self._create(
            mode, shape, None if dtype is None else _inputs.real_dtype(dtype, label)
        )

    def zero_state(self, batch_size: int, dtype: DTypeLike | None = None) -> Any:
        """A state of zeros. `dtype` defaults to that of the parameters, or else float32."""
        label = self._label()
        batch = _checks.at_least(batch_size, 0, f"{label}: batch_size")
        checked = None if dtype is None else _inputs.real_dtype(dtype, label)
        scope = self._scope()
        scope.label = None
        with scope:
            return self._zeros(batch, checked)

    def forward(self, input: Any, mode: Mode = Mode.INFERENCE, **options: Any) -> Any:
        """One step: ``RNNTuple(output, state)`` from ``RNNTuple(input, state)``."""
        # A cell that keeps its bound forms runs no user's code, so its scope matters only to a
        # trace or a device function.
        needs_scope = tracing._active or has_device_function()
        if self._bound_cells is None or needs_scope or options or type(mode) is not Mode:
            return super().forward(input, mode, **options)
        result = self._call(input, mode, False)[0]
        if self._checked is not creation.token:
            self._check_paths()
        return result

    def forward_without_context(self, input: Any, mode: Mode) -> RNNTuple:
        return self._call(input, mode, keep=False)[0]

    def vjp_without_context(self, input: Any, mode: Mode) -> tuple[RNNTuple, Pullback]:
        result, saved = self._call(input, mode, keep=True)
        cell = saved[0]

        def pullback(d_output: Any, d_state: Any = None) -> tuple[Any, ...]:
            if isinstance(d_output, tuple) and d_state is None:
                d_output, d_state = _inputs.parts(d_output, 2, cell._label, "an RNNTuple")
            dx, d_state, grads = cell.step_backward(saved, d_output, d_state)
            return RNNTuple(dx, d_state), grads

        return result, pullback

    def _call(self, input: Any, mode: Mode, keep: bool) -> tuple[RNNTuple, Any]:
        if not isinstance(input, tuple) or len(input) != 2:
            if isinstance(input, np.ndarray):
                raise self._error(
                    "expected an RNNTuple(input, state), got an array; "
                    "to run a cell over a sequence, put it in a tc.nn.RNN"
                )
            input = _inputs.parts(input, 2, self._label(), "an RNNTuple(input, state)")
        x = _inputs.real_input(input[0], self._label, ("batch",))
        output, state, saved = self._with_bound(
            mode, x.shape[1:], x.dtype, True, SweepingCell._step, x, input[1], keep
        )
        return new_tuple(RNNTuple, (output, state)), saved

    def _watch_binding(self) -> Watched | None:
        """The attributes that binding depends on, or None if the cell is bound for every call."""
        return None

    def _watched(self) -> Watched | None:
        """As `_watch_binding`, unless a user's own method may depend on more than that names."""
        author: Any = next(base for base in type(self).__mro__ if "_watch_binding" in vars(base))
        for name in _BINDING_METHODS:
            method = getattr(getattr(self, name), "__func__", None)
            if method is not getattr(author, name) or not method.__module__.startswith(
                "towercore."
            ):
                return None
        watched = self._watch_binding()
        return watched and [(self, _BINDING_METHODS[:1]), *watched]

    def _with_bound(
        self,
        mode: Mode,
        shape: Shape,
        dtype: np.dtype[Any],
        is_step: bool,
        use: Callable[..., Any],
        *args: Any,
    ) -> Any:
        """Return ``use(cell, *args)``, with the bound cell of an earlier call if that still holds.

        A new one is bound and used in a single visit to its device.
        """
        bound = self._bound_cells
        running, path, _ = current_frame.get()
        # All else that binding reads. The path has the cell's name only if it is `running`, and a
        # mode's id is quicker to hash than the mode.
        call = (id(mode), shape, dtype, is_step, running is self, path, current(), current_node())
        if has_device_function():  # It must be asked about each layer in each call.
            bound = None
        elif bound is None or not bound.stamp.holds(self) or len(bound.by_call) > _MOST_BOUND:
            watched = self._watched()
            bound = self._bound_cells = (
                None if watched is None else BoundCells(Stamp(self, watched))
            )
        elif (cell := bound.by_call.get(call)) is not None:
            return use(cell, *args)
        with self._home():
            cell = self._create(mode, shape, dtype, is_step)
            if bound is not None:
                bound.by_call[call] = cell
            return use(cell, *args)

    def _create(
        self, mode: Mode, shape: Shape, dtype: np.dtype[Any] | None = None, is_step: bool = False
    ) -> SweepingCell:
        """Bind the cell. The layer's own call traces a step, and names its gradients."""
        if (bound := self._bound_cells) is not None and not bound.stamp.holds(self):
            self._bound_cells = None  # It may not be called alone again, to free the old weights.
        scope = self._scope(dtype)
        scope.label = None  # a trace shows the sweeps
        with scope:
            label, cell = self._label(), self.create_cell_without_context(mode, shape)
            if not isinstance(cell, SweepingCell):
                cell = StepwiseCell(label, cell, shape)
            self._known_state = (cell.state_shape,)
            start = None if type(self).zero_state is RNNCell.zero_state else self.zero_state
            if not is_step:
                return ScopedCell(cell, label, self.name, True, start)
            if start is not None or isinstance(cell, StepwiseCell):
                return ScopedCell(cell, label, None, False, start)
            return cell

    def _home(self) -> AbstractContextManager[object]:
        """The device that the whole cell is known to be on, so that a call enters it only once."""
        return STAY

    def _zeros(self, batch: int, dtype: np.dtype[Any] | None) -> Any:
        if dtype is None:
            dtypes = [variable.dtype for variable in self.parameters().values()]
            dtype = next((d for d in dtypes if d in _inputs.REALS), _inputs.FLOAT32)
        return zeros_of(self._state_shape(), batch, dtype, self._label())

    def _state_shape(self) -> Any:
        """Before the first input, copies of the cell are bound to inputs of two sizes."""
        if self._known_state is not None:
            return self._known_state[0]
        message = "the shape of the state is not known before the first input: use None for it"
        try:
            first, second = (
                copy.deepcopy(self)._create(Mode.INFERENCE, (size,)).state_shape for size in (1, 2)
            )
        except Exception as error:
            raise self._error(message) from error
        if first != second:
            raise self._error(message)
        return first


def as_cell(cell: object, name: str) -> RNNCell:
    """Refuse anything but an RNNCell."""
    if not isinstance(cell, RNNCell):
        raise InvalidArgumentError(f"{name} must be an RNNCell, got {quoted(cell)}")
    return cell

"""Independent sequences that are served a step or a block of steps at a time."""

from contextvars import copy_context
from typing import Any

import numpy as np

from towercore import _checks
from towercore._kernels.arrays.convert import as_array
from towercore.errors import InvalidArgumentError
from towercore.nn._inputs import Array
from towercore.nn._layer import Layer
from towercore.nn._parameters import is_serving
from towercore.nn.program._calls import ReshapedError
from towercore.nn.program._forms import Form
from towercore.nn.serving._planning import Plan, as_layer, is_batch_first
from towercore.nn.serving._states import Foreseen, States

_MOST_SLOTS = 1 << 24


class Stream:
    """Keeps the state of `slots` independent sequences, and takes any of them one step further.

    The built-in layers of a call run natively, without the GIL, and a row's bits do not depend on
    which other slots step with it. Assigned weights show in the next call. A call that fails or is
    interrupted leaves all slots as they were before it, or all as they are after it. One thread at
    a time uses a stream; several streams can share a model.

    Parameters
    ----------
    model : Layer
        A cell, a forward `RNN`, or a `Sequential` of such RNNs and stateless layers. Stateless
        layers may be combined with ``>>`` and ``+``. It must have its weights by the first step.
    slots : int

    Examples
    --------
    >>> rnn = tc.nn.RNN("rnn", tc.nn.LSTMCell("lstm", 8))
    >>> model = tc.nn.Sequential("model", [rnn, tc.nn.Linear("out", 2)])
    >>> stream = tc.nn.Stream(model.build(np.ones((1, 1, 3), np.float32)), slots=4)
    >>> stream.step(np.ones((2, 3), np.float32), slots=[3, 0]).shape
    (2, 2)
    >>> stream.reset([3])
    >>> stream.state.h.any(axis=1)
    array([ True, False, False, False])
    """

    def __init__(self, model: Layer, slots: int = 1) -> None:
        is_batch_first(as_layer(model, "Stream"))
        self._model = model
        self._states = States(_checks.between(slots, 1, _MOST_SLOTS, "Stream: slots"))
        self._slots = self._states.slots
        self._plan: Plan | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy goes on from the same state, by itself."""
        state = None if self._states.tables is None else self.state
        return type(self), (self._model, self._slots.total), {"state": state}

    def __setstate__(self, kept: dict[str, Any]) -> None:
        self.state = kept["state"]

    def __repr__(self) -> str:
        return f"Stream({self._model!r}, slots={self._slots.total})"

    def step(self, x: Any, slots: Any = None, out: Any = None) -> Any:
        """Advance some slots by one time step, and return the model's output for them.

        Parameters
        ----------
        x : array of shape (len(slots), features)
            For a model that starts with an `Embedding`, ids of shape (len(slots),).
        slots : distinct integers, optional
            The slot of each row of `x`. By default all of them, in order.
        out : array, or list of arrays, optional
            Takes the output, whose form, shape and dtype it must have.
        """
        return self._advance(x, 1, slots, out)

    def run(self, x: Any, slots: Any = None, out: Any = None) -> Any:
        """As `step`, for several steps in one call, with the same bits.

        `x` and the output are (time, len(slots), ...), even if the model's RNNs are `batch_first`.

        Examples
        --------
        >>> block = np.ones((64, 1, 3), np.float32)
        >>> tc.nn.Stream(tc.nn.RNN("rnn", tc.nn.GRUCell("gru", 8)).build(block)).run(block).shape
        (64, 1, 8)
        """
        return self._advance(x, 2, slots, out)

    def reset(self, slots: Any = None) -> None:
        """Start new sequences in some slots, or by default in all."""
        self.set_state(slots, None)

    def get_state(self, slots: Any) -> Any:
        """A copy of some slots' state, in the form that `initial_state` has. None is all slots.

        Examples
        --------
        >>> x = np.ones((1, 3), np.float32)
        >>> model = tc.nn.RNN("rnn", tc.nn.GRUCell("gru", 8)).build(x[None])
        >>> here, there = tc.nn.Stream(model, slots=4), tc.nn.Stream(model, slots=2)
        >>> _ = here.step(x, [3])
        >>> there.set_state([0], here.get_state([3]))  # The caller moves to another stream.
        >>> np.array_equal(there.step(x, [0]), here.step(x, [3]))
        True
        """
        with self._slots:
            self._slots.choose(slots)
            return self._states.read(self._form()[0] if self._states.tables is None else None)

    def set_state(self, slots: Any, state: Any) -> None:
        """Replace some slots' state with one from `get_state`. None, for it or a part, resets."""
        with self._slots:
            self._slots.choose(slots)
            if state is not None or self._states.tables is not None:
                self._states.write(*self._form(), state)

    @property
    def state(self) -> Any:
        """A copy of all slots' state, in the form that `initial_state` has. It can be assigned."""
        return self.get_state(None)

    @state.setter
    def state(self, state: Any) -> None:
        self.set_state(None, state)

    def _form(self) -> tuple[Form, bool]:
        """The form of the model's state as it is now, and whether that starts as plain zeros."""
        plan = self._plan
        if plan is None or plan.program.parts.bindings or not plan.stamp.holds(self._model):
            return Foreseen(self._model), False
        return plan.program.form, plan.program.parts.starts_at_zero

    def _advance(self, x: Any, axes: int, slots: Any, out: Any) -> Any:
        """With two `axes`, time comes before the rows."""
        if type(x) is not np.ndarray or not x.dtype.isnative:
            x = as_array(x, "Stream: x")
            x = x.astype(x.dtype.newbyteorder("="), copy=False)
        with self._slots:
            self._slots.choose(slots)
            plan = self._plan
            results: list[Any] = []
            if plan is not None and (cells := plan.cells_for(self._model, x, axes)) is not None:
                try:
                    tables = self._states.adopt(plan.program.form)
                    return plan.advance(x, axes, out, tables, cells, results)
                except ReshapedError:
                    pass
            plan, tables = copy_context().run(self._make_plan, x, axes, results)
            cells, plan.cells, self._plan = plan.cells, [], plan
            return plan.advance(x, axes, out, tables, cells, results)

    def _make_plan(self, x: Array, axes: int, results: list[Any]) -> tuple[Plan, list[Any]]:
        if x.ndim < axes or x.shape[axes - 1] != self._slots.count or x.dtype.hasobject:
            raise InvalidArgumentError(
                f"Stream: expected x {'by time, ' * (axes - 1)}with one row for each of "
                f"{self._slots.count} slots, got shape {x.shape} of {x.dtype}"
            )
        is_serving.set(True)
        plan = Plan(self._model, x, axes, self._states, results)
        return plan, self._states.adopt(plan.program.form, is_placed=self._plan is None)

"""Independent sequences that are served one time step at a time."""

from typing import Any

import numpy as np

from towercore import _checks, tracing
from towercore._kernels.arrays.convert import as_array
from towercore._kernels.arrays.trees import flatten
from towercore._kernels.nn.stream import Slots, checked_targets
from towercore.devices._scope import has_device_function
from towercore.errors import InvalidArgumentError
from towercore.nn._layer import Layer
from towercore.nn.cells._sweep import Array
from towercore.nn.serving import _anatomy
from towercore.nn.serving._planning import Planned, can_plan
from towercore.nn.serving._states import States, with_zeros

_MOST_SLOTS = 1 << 24
_ALL = slice(None)
_CHANGED = "Stream: the model's state has changed its form: reset all slots, or assign a state"


class Stream:
    """Keeps the state of `slots` independent sequences, and takes any of them one step further.

    If all of the model's layers are built in, a step is one native call, without the GIL, and a
    row's bits do not depend on which other slots step with it. Assigned weights show in the
    next step. One thread at a time uses a stream; several streams can share a model.

    Parameters
    ----------
    model : Layer
        A cell, a forward `RNN`, or a `Sequential` of such RNNs and stateless layers. Stateless
        layers may be combined with ``>>`` and ``+``.
    slots : int

    Examples
    --------
    >>> rnn = tc.nn.RNN("rnn", tc.nn.LSTMCell("lstm", 8))
    >>> stream = tc.nn.Stream(tc.nn.Sequential("model", [rnn, tc.nn.Linear("out", 2)]), slots=4)
    >>> stream.step(np.ones((2, 3), np.float32), slots=[3, 0]).shape
    (2, 2)
    >>> stream.reset([3])
    >>> stream.state.h.any(axis=1)
    array([ True, False, False, False])
    """

    def __init__(self, model: Layer, slots: int = 1) -> None:
        _anatomy.check_model(model)
        self._model = model
        self._slots = Slots(_checks.between(slots, 1, _MOST_SLOTS, "Stream: slots"))
        self._states: States | None = None  # None until a step or an assignment
        self._has_stepped = False
        self._planned: Planned | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy goes on from the same state, by itself."""
        state = None if self._states is None else self.state
        return type(self), (self._model, self._slots.total), {"state": state}

    def __setstate__(self, kept: dict[str, Any]) -> None:
        self.state = kept["state"]

    def __repr__(self) -> str:
        return f"Stream({self._model!r}, slots={self._slots.total})"

    def step(self, x: Any, slots: Any = None, out: Any = None) -> Any:
        """Advance some slots by one time step, and return the model's output for them.

        A step that is refused changes no slot's state.

        Parameters
        ----------
        x : array of shape (len(slots), features)
            For a model that starts with an `Embedding`, ids of shape (len(slots),).
        slots : distinct integers, optional
            The slot of each row of `x`. By default all of them, in order.
        out : array, or list of arrays, optional
            Takes the output, whose form, shape and dtype it must have.
        """
        if type(x) is not np.ndarray:
            x = as_array(x, "Stream: x")
        with self._slots:
            self._slots.choose(slots)
            planned = self._planned
            if tracing._active or has_device_function():  # Both must see each layer's call.
                planned = None
            elif planned is None or not planned.serves(x):
                if not (x.dtype.isnative and x.flags.aligned):
                    x = x.astype(x.dtype.newbyteorder("="))
                planned = self._plan(x)
            if planned is None:
                return self._step_in_python(x, out)
            return planned.plan.step(x, planned.outputs, out)

    def reset(self, slots: Any = None) -> None:
        """Start new sequences in some slots, or by default in all."""
        with self._slots:
            self._slots.choose(slots)
            if self._states is None:
                return
            # It is asked for each time, since a user's cell may derive it from its weights.
            zero = _anatomy.zero_state(self._model, self._slots.count)
            if self._states.fits(zero):
                self._states.write(self._slots.index, zero)
            elif self._slots.count == self._slots.total:
                self._states, self._planned, self._has_stepped = None, None, False
            else:
                raise InvalidArgumentError(_CHANGED)

    @property
    def state(self) -> Any:
        """A copy of all slots' state, in the form that `initial_state` has. It can be assigned."""
        with self._slots:
            return (self._states or States(self._zero_state())).read(_ALL)

    @state.setter
    def state(self, state: Any) -> None:
        if state is None:
            self.reset()
            return
        with self._slots:
            zero = self._zero_state()
            state = with_zeros(state, zero)
            if self._states and self._has_stepped and self._states.fits(zero):
                self._states.assign(state, any_float=False)
                return
            states = States(zero)
            states.assign(state, any_float=_anatomy.has_open_dtypes(self._model))
            self._states, self._planned, self._has_stepped = states, None, False

    def _zero_state(self) -> Any:
        return _anatomy.zero_state(self._model, self._slots.total)

    def _new_states(self) -> States:
        """Zeros for the model as it is now that it has run, which the state so far must fit."""
        zero = self._zero_state()
        if self._states is not None and not self._states.fits(zero):
            raise InvalidArgumentError(_CHANGED)
        return States(zero)

    def _check_rows(self, x: Array) -> None:
        if not x.ndim or len(x) != self._slots.count:
            raise InvalidArgumentError(
                f"Stream: expected x with one row for each of {self._slots.count} slots, "
                f"got shape {x.shape}"
            )
        if x.ndim == 1 and _anatomy.needs_features(self._model):
            raise InvalidArgumentError(
                f"Stream: expected x of shape ({len(x)}, features), got {x.shape}"
            )

    def _plan(self, x: Array) -> Planned | None:
        """A plan that takes `x`, or None if the step must run in Python."""
        planned = self._planned
        if planned and planned.serves(x):
            return planned
        self._check_rows(x)
        if not can_plan(self._model, x):
            return None
        _anatomy.check_model(self._model)
        _anatomy.call_once(self._model, x, None)  # This builds the model, or refuses `x`.
        states = self._new_states()
        if self._states is not None:
            states.assign(self._states.read(_ALL), any_float=False)
        planned = Planned(self._model, x, self._slots)
        states.move_to(planned.plan.state)
        self._states, self._planned, self._has_stepped = states, planned, True
        return planned

    def _step_in_python(self, x: Array, out: Any) -> Any:
        self._check_rows(x)
        index = self._slots.index
        before = None if self._states is None else self._states.read(index)
        output, state = _anatomy.call_once(self._model, x, before)
        states = self._states if self._states and self._has_stepped else self._new_states()
        if out is not None:
            results, structure = flatten(output)
            forms = [(result.shape, result.dtype) for result in results]
            for target, result in zip(checked_targets(out, structure, forms), results, strict=True):
                target[...] = result
        states.widen(state)
        if self._states and self._states is not states:  # A state was assigned before any step.
            states.write(_ALL, self._states.read(_ALL))
        states.write(index, state)
        self._states, self._has_stepped = states, True
        return output if out is None else out

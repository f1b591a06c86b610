"""Independent sequences that are served a step or a block of steps at a time."""

import os
from typing import Any, Self

from towercore import _checks
from towercore._kernels import program as kernels
from towercore._replacement import replace
from towercore.nn._layer import Layer
from towercore.nn.program._forms import Form
from towercore.nn.serving._planning import Planner, as_layer, is_batch_first
from towercore.nn.serving._saved import SavedModel
from towercore.nn.serving._saving import file_of
from towercore.nn.serving._states import Foreseen, States

_MOST_SLOTS = 1 << 24


class Stream:
    """Keeps the state of `slots` independent sequences, and takes any of them one step further.

    A slot holds one sequence's state between calls, and starts at the model's `zero_state`. The
    built-in layers of a call run natively, without the GIL. A row's bits do not depend on which
    other slots step with it, and a NaN in one slot reaches no other.

    Parameters
    ----------
    model : Layer
        A cell, a forward `RNN`, or a `Sequential` of such RNNs and stateless layers. Stateless
        layers may be combined with ``>>`` and ``+``. An RNN inside ``>>``, ``+``, `map` or a layer
        of your own is refused, since its state would be lost. A step refuses a model that lacks
        any of its weights.
    slots : int
        From 1 to 16,777,216.

    Notes
    -----
    Your own layers and `map` functions are called once in each call, and your own cells once in
    each time step. A layer sees only the call's steps, so it must not mix time steps. It gets its
    own copy of a built-in layer's output, so writing to that changes no other layer's input.

    Weights that are assigned or loaded show in the next call. After a change of cells that alters
    the form of the state, reset all slots or assign a state.

    A call that is refused or fails changes no state. After Ctrl-C, its slots are all as they were
    before it, or all as they are after it.

    One thread at a time may use a stream, and a second gets a `ContextError`. Any number of streams
    can share a model. A copy or a pickle of a stream goes on from the same state by itself.

    A stream keeps up to 16 MiB of working memory for its next call, and frees any more than that
    after each call. It runs on the current device, or on that of a `DeviceWrapper` in the model.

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
        self._planner = Planner(model, self._states)
        self._server = kernels.Server(self._slots, self._planner)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy goes on from the same state, by itself."""
        state = None if self._slots.tables is None else self.state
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
            For a model that starts with an `Embedding`, ids of shape (len(slots),). For one from
            `load_onnx` with several inputs, a dict of arrays that share one dtype.
        slots : distinct integers, optional
            The slot of each row of `x`. By default all of them, in order. Other slots stay as they
            are.
        out : array, or list or dict of arrays, optional
            Takes the output, whose form, shape and dtype it must have. Built-in layers write
            straight to it if its rows are contiguous.

        Returns
        -------
        array, or list or dict of arrays
            The model's output without the state, with a row for each of `slots`.
        """
        return self._server.advance(x, 1, slots, out)

    def run(self, x: Any, slots: Any = None, out: Any = None) -> Any:
        """As `step`, for several steps in one call, with the same bits.

        `x` and the output are (time, len(slots), ...), even if the model's RNNs are `batch_first`.

        Examples
        --------
        >>> block = np.ones((64, 1, 3), np.float32)
        >>> tc.nn.Stream(tc.nn.RNN("rnn", tc.nn.GRUCell("gru", 8)).build(block)).run(block).shape
        (64, 1, 8)
        """
        return self._server.advance(x, 2, slots, out)

    def reset(self, slots: Any = None) -> None:
        """Return some slots, or by default all, to the model's present `zero_state`.

        Like `get_state` and `set_state`, it takes time only for the slots that it is given.
        """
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
            return self._states.read(self._form()[0] if self._slots.tables is None else None)

    def set_state(self, slots: Any, state: Any) -> None:
        """Replace some slots' state with one in the form that `get_state` returns.

        None, in place of the state or of a part of it, stands for the zero state.
        """
        with self._slots:
            self._slots.choose(slots)
            if state is not None or self._slots.tables is not None:
                self._states.write(*self._form(), state)

    @property
    def state(self) -> Any:
        """A copy of all slots' state, in the form that `initial_state` has. It can be assigned."""
        return self.get_state(None)

    @state.setter
    def state(self, state: Any) -> None:
        self.set_state(None, state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model's program and weights to one file, for `load` or the C library.

        The slots' state and the devices are not saved. The file is replaced atomically. A model
        with a layer, a cell or a `zero_state` of your own is refused.

        The saved stream takes rows of the shape and dtype that the latest step had, or, before any
        step, those that the model's first weights take. The file may have 2 GiB. A row may have
        2^24 items, one slot's values and state 2^26, and its step about 2^33 multiply-adds.

        Examples
        --------
        >>> import tempfile
        >>> x = np.ones((1, 3), np.float32)
        >>> stream = tc.nn.Stream(tc.nn.RNN("rnn", tc.nn.GRUCell("gru", 8)).build(x[None]))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     stream.save(f"{folder}/model.stream")
        ...     loaded = tc.nn.Stream.load(f"{folder}/model.stream")
        >>> np.array_equal(loaded.step(x), stream.step(x))
        True
        """
        name, contents = _checks.file_name(path, "Stream.save: path"), file_of(self._planner)
        replace(name, lambda file: file.writelines([contents]))

    @classmethod
    def load(cls, path: str | os.PathLike[str], slots: int = 1) -> Self:
        """A stream of the model that `save` wrote, which needs neither its code nor `onnx`.

        All of its `slots` start at zeros. Files from earlier versions always load.

        Raises
        ------
        InvalidArgumentError
            If the file is damaged, is past the limits that `save` gives, or was saved by a
            later version.
        """
        return cls(SavedModel.read(_checks.file_name(path, "Stream.load: path")), slots)

    def _form(self) -> tuple[Form, bool]:
        """The form of the model's state as it is now, and whether that starts as plain zeros."""
        plan = self._planner.plan
        if plan is None or not plan.stamp.holds(self._model) or plan.bind_again() is None:
            return Foreseen(self._model), False
        parts = plan.program.parts  # A user's cell may have widened the dtype of its zeros.
        return plan.program.form, parts.starts_at_zero and not parts.bindings

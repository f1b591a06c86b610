"""The named tuples that recurrent layers take and return."""

from typing import Any, NamedTuple


class RNNTuple(NamedTuple):
    """An output and a state, which a cell or an `RNN` returns.

    A cell also takes one, with its input in the place of `output`.

    Examples
    --------
    >>> output, state = tc.nn.RNNTuple(np.zeros((4, 3)), None)
    >>> output.shape
    (4, 3)
    """

    output: Any
    state: Any


class LSTMState(NamedTuple):
    """An LSTM's last output `h` and its memory cell `c`, each ``(batch, features)``.

    Examples
    --------
    >>> tc.nn.LSTMState(np.zeros((4, 3)), np.ones((4, 3))).c.shape
    (4, 3)
    """

    h: Any
    c: Any

"""The inputs and attributes of ONNX's RNN, GRU and LSTM operators."""

from typing import Any

from numpy.typing import DTypeLike

from towercore._quoting import quoted
from towercore.errors import InvalidArgumentError
from towercore.nn._layer import Layer
from towercore.nn.interchange._assembly import GATES, Imported, assemble, choice, ordered, weight

_ORDER = {"RNN": "h", "GRU": "zrn", "LSTM": "iofg"}
# Each direction lists the activation of its gates, if it has any, and then this many others.
_NUM_ACTIVATIONS = {"RNN": 1, "GRU": 1, "LSTM": 2}
_UNSUPPORTED = {
    "clip": "it bounds the input of every activation, and cell_clip bounds only the memory cell",
    "activation_alpha": "the cells' activations take no parameters",
    "activation_beta": "the cells' activations take no parameters",
    "sequence_lens": "pass it to each call, as lengths",
    "initial_h": "pass it to each call, in initial_state",
    "initial_c": "pass it to each call, in initial_state",
}


def _text(value: Any) -> Any:
    """ONNX holds strings as bytes, and its runtimes ignore their case."""
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    return value.lower() if isinstance(value, str) else value


def _activations(kind: str, given: Any, directions: int) -> list[str]:
    """The `activation` of each direction's cell."""
    allowed = [["sigmoid"]] * (kind != "RNN") + [["tanh", "relu"]] * _NUM_ACTIVATIONS[kind]
    count = len(allowed)
    if given is None:
        return ["tanh"] * directions
    if kind == "RNN" and directions == 1 and isinstance(given, list | tuple) and len(given) == 2:
        given = given[:1]  # The operator's own default has two, whatever the direction.
    if not isinstance(given, list | tuple) or len(given) != count * directions:
        raise InvalidArgumentError(
            f"from_onnx: activations: expected a list of {count * directions}, got {quoted(given)}"
        )
    remedy = "Another needs an RNNCell of your own"
    names = [
        choice(_text(given[i]), f"from_onnx: activations[{i}]", options, remedy)
        for i, options in enumerate(allowed * directions)
    ]
    if kind == "LSTM" and names[1::count] != names[2::count]:
        raise InvalidArgumentError(
            "from_onnx: activations: an LSTMCell has one activation for both its candidate and "
            f"its output, got {quoted(given)}. A mixture needs an RNNCell of your own"
        )
    return names[count - 1 :: count]


def from_onnx(
    op_type: str,
    W: Any = None,
    R: Any = None,
    B: Any = None,
    P: Any = None,
    *,
    name: str | None = "rnn",
    dtype: DTypeLike | None = None,
    **attributes: Any,
) -> Layer:
    """A built recurrent layer that computes what an ONNX recurrent node does.

    Unlike the cell from `load_onnx`, it can be trained. Its output has the directions joined on the
    last axis. The node's ``sequence_lens`` is the call's `lengths`. The state of direction ``d`` is
    ``initial_h[d]``, or for an LSTM ``(initial_h[d], initial_c[d])``, and a bidirectional layer
    takes the pair of them as `initial_state`. With ``layout=1``, index them with ``[:, d]``.

    Parameters
    ----------
    op_type : {"RNN", "GRU", "LSTM"}
    W : array of shape (directions, gates * hidden, inputs)
    R : array of shape (directions, gates * hidden, hidden)
    B : array of shape (directions, 2 * gates * hidden), optional
    P : array of shape (directions, 3 * hidden), optional
        An LSTM's peepholes.
    name : str or None
        The result's name.
    dtype : float32 or float64, optional
        By default that of the weights, with half types widened to float32.
    **attributes
        The node's, as ``{a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}``.
        Relu may stand in place of every Tanh of a direction. Other activations, `clip` and
        ``input_forget=1`` are refused.

    Notes
    -----
    The weights are copied and transposed. ONNX's gates, i o f g and z r n, are reordered to i f g o
    and r z n. By default ONNX's GRU resets before the product, which is ``reset_after=False``.

    Examples
    --------
    >>> W, R = np.ones((2, 12, 5), np.float32), np.ones((2, 12, 4), np.float32)
    >>> gru = tc.nn.from_onnx("GRU", W, R, direction="bidirectional", linear_before_reset=1)
    >>> gru(np.ones((7, 3, 5), np.float32)).output.shape
    (7, 3, 8)
    """

    def take(key: str, *allowed: Any) -> Any:
        return choice(_text(attributes.pop(key, allowed[0])), f"from_onnx: {key}", allowed)

    if hasattr(op_type, "op_type") or hasattr(op_type, "graph"):
        raise InvalidArgumentError(
            "from_onnx: got an ONNX node or model itself. Pass the node's op_type, its weights as "
            "arrays, and each attribute as onnx.helper.get_attribute_value gives it. load_onnx "
            "reads a whole model from its file"
        )
    remedy = "Import the float model, and pass the result to tc.nn.quantize"
    kind = choice(op_type, "from_onnx: op_type", GATES, remedy * ("Quantize" in str(op_type)))
    direction = take("direction", "forward", "reverse", "bidirectional")
    directions = 2 if direction == "bidirectional" else 1
    batch_first = take("layout", 0, 1) == 1
    activations = _activations(kind, attributes.pop("activations", None), directions)
    reset_after = kind == "GRU" and take("linear_before_reset", 0, 1) == 1
    if kind == "LSTM":
        take("input_forget", 0)
    elif P is not None:
        raise InvalidArgumentError(f"from_onnx: only an LSTM has peepholes P, and this is {kind}")

    R = weight(R, "from_onnx: R", (directions, "gates * hidden", "hidden"))
    units = take("hidden_size", R.shape[2])
    width = len(GATES[kind]) * units
    R = weight(R, "from_onnx: R", (directions, width, units))
    W = weight(W, "from_onnx: W", (directions, width, "inputs"))
    B = None if B is None else weight(B, "from_onnx: B", (directions, 2 * width))
    P = None if P is None else weight(P, "from_onnx: P", (directions, 3 * units))
    for key, value in attributes.items():
        if key not in _UNSUPPORTED:
            raise InvalidArgumentError(f"from_onnx: {kind} has no attribute {quoted(key)}")
        if not (value is None or (isinstance(value, list | tuple) and not value)):
            raise InvalidArgumentError(f"from_onnx: {key} is not supported: {_UNSUPPORTED[key]}")

    cells = []
    for d in range(directions):
        values = {"kernel": W[d].T, "recurrent_kernel": R[d].T}
        if B is not None:
            values |= {"bias": B[d, :width], "recurrent_bias": B[d, width:]}
        values = {key: ordered(value, kind, _ORDER[kind]) for key, value in values.items()}
        if P is not None:
            values["peepholes"] = P[d].reshape(3, units)[[0, 2, 1]]  # From i o f to i f o.
        options = {"reset_after": reset_after} if kind == "GRU" else {}
        cells.append(Imported(kind, {**options, "activation": activations[d]}, values))
    return assemble(name, [cells], dtype, batch_first, reverse=direction == "reverse")

"""The cells that run in the kernels: Elman's, the LSTM and the GRU."""

import math
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from towercore import _checks, _migration
from towercore._kernels import program as kernels
from towercore.distribute._variable import Variable
from towercore.nn import _inputs
from towercore.nn._inputs import Shape
from towercore.nn._layer import input_dtype
from towercore.nn._quantizable import Quantizable
from towercore.nn._tuples import LSTMState
from towercore.nn.cells._cell import RNNCell
from towercore.nn.program import _file
from towercore.nn.program._builder import Builder, packing_of
from towercore.nn.program._forms import Form, Leaf, TupleForm
from towercore.nn.program._operations import Value

_ACTIVATIONS = ("tanh", "relu")


class _BuiltInCell(RNNCell, Quantizable):
    """What the three cells share. Each gives the shapes of its weights, and its options."""

    _gates_per_unit = 1
    _watched_attributes: tuple[str, ...] = (
        "units",
        "use_bias",
        "recurrent_bias",
        "dtype",
        "_activation_name",
    )

    def __init__(
        self,
        name: str | None,
        units: int,
        activation: str,
        use_bias: bool,
        recurrent_bias: bool,
        dtype: DTypeLike | None,
    ) -> None:
        super().__init__(name)
        label = self._label()
        self.units = _checks.at_least(units, 1, f"{label}: units")
        self.use_bias = _checks.flag(use_bias, f"{label}: use_bias")
        self.recurrent_bias = _checks.flag(recurrent_bias, f"{label}: recurrent_bias")
        self.dtype = None if dtype is None else _inputs.real_dtype(dtype, label)
        self.activation = activation

    def __setstate__(self, state: Any) -> None:
        _migration.restore(self, state, _migration.gated_cell)

    @property
    def activation(self) -> str:
        """Either "tanh" or "relu"."""
        return self._activation_name

    @activation.setter
    def activation(self, name: str) -> None:
        self._activation_name = _checks.one_of(name, _ACTIVATIONS, f"{self._label()}: activation")

    @abstractmethod
    def _options(self) -> tuple[Any, ...]:
        """The arguments of `Weights` that follow the values."""

    def _shapes(self, inputs: int) -> dict[str, Shape]:
        gates = self._gates_per_unit * self.units
        shapes: dict[str, Shape] = {
            "kernel": (inputs, gates),
            "recurrent_kernel": (self.units, gates),
        }
        if self.use_bias:
            shapes["bias"] = (gates,)
        if self.recurrent_bias:
            shapes["recurrent_bias"] = (gates,)
        return shapes

    def _append_operations(self, builder: Builder, x: Value) -> Value:
        self._refuse_quantized_training(builder.mode)
        builder.need_features(x)
        variables, label = self._variables(x.shape, input_dtype()), self._label()
        self._watch_in(builder.stamp)
        options = self._options()
        packing = packing_of(
            self, variables, lambda v: kernels.Weights(v, *options), self._encoder()
        )
        dtype, shapes = self._float_dtype or variables["kernel"].dtype, self._state_shape()
        own = dtype if self._float_dtype is None else _inputs.FLOAT32
        if self._float_dtype is not None:
            builder.without_gradients = f"{label}: quantized weights have no gradients"
        builder.dtypes.append((dtype, label))
        is_pair = isinstance(shapes, LSTMState)
        named = zip("hc", shapes if is_pair else [shapes], strict=False)
        leaves = [Leaf(label, name, shape, own) for name, shape in named]
        is_wider = dtype != own  # A quantized cell computes in float32.
        for leaf in leaves:
            leaf.narrows, leaf.is_memory = is_wider, leaf.name == "c"
        form: Form = leaves[0]
        if is_pair:
            form = TupleForm(label, "an LSTMState(h, c)", [*leaves], LSTMState)
        source = builder.converted(x, own) if is_wider else x
        output = builder.append_cell(kernels.CELL, source, leaves[0].shape, packing, form, leaves)
        return builder.converted(output, x.dtype) if is_wider else output

    def _encoder(self) -> Callable[[dict[str, Any]], bytes]:
        return partial(_file.encode_cell, self._options())

    def _variables(self, input_shape: Shape, given: np.dtype[Any] | None) -> dict[str, Variable]:
        if len(input_shape) != 1 or input_shape[0] < 1:
            raise self._error(
                f"expected each row of the input to have shape (features,), got {input_shape}"
                + "; if this is a single sequence, add a batch axis" * (not input_shape)
            )
        dtype, kernel = self.dtype, self._parameters.get("kernel")
        if kernel is not None:
            dtype = self._float_dtype or kernel.variable.dtype
            if self.dtype is not None and self.dtype != dtype:
                raise self._error(f"dtype is {self.dtype}, but the weights were made in {dtype}")
            inputs = kernel.variable.shape[0]
            if inputs != input_shape[0]:
                raise self._error(f"expected an input of {inputs} features, got {input_shape[0]}")
        elif dtype is None:
            dtype = _inputs.FLOAT32 if given is None else _inputs.real_dtype(given, self._label())
        if given is not None and given != dtype:
            raise self._error(f"expected an input of {dtype}, got {given}")
        return self._weight_variables(self._shapes(input_shape[0]), dtype)

    def _zeros(self, batch: int, dtype: np.dtype[Any] | None) -> Any:
        own = self.dtype if self._float_dtype is None else _inputs.FLOAT32
        return super()._zeros(batch, own if dtype is None else dtype)

    def _state_shape(self) -> Any:
        return (self.units,)


class BasicRNNCell(_BuiltInCell):
    """``h = activation(x @ kernel + h @ recurrent_kernel + bias)``. Output and state are both h.

    Its parameters are ``kernel``, (inputs, units); ``recurrent_kernel``, (units, units); and
    ``bias`` and ``recurrent_bias``, each (units,), which are both added if present.

    Parameters
    ----------
    name : str or None
    units : int
    activation : {"tanh", "relu"}
    use_bias, recurrent_bias : bool
        Whether it has the parameters ``bias`` and ``recurrent_bias``. PyTorch's cells have both.
    dtype : float32 or float64, optional
        By default, that of the first input.

    Examples
    --------
    >>> cell = tc.nn.BasicRNNCell("rnn", 4, activation="relu")
    >>> cell(tc.nn.RNNTuple(np.ones((2, 3)), cell.zero_state(2))).output.shape
    (2, 4)
    """

    def __init__(
        self,
        name: str | None,
        units: int,
        *,
        activation: str = "tanh",
        use_bias: bool = True,
        recurrent_bias: bool = False,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name, units, activation, use_bias, recurrent_bias, dtype)

    def __setstate__(self, state: Any) -> None:
        _migration.restore(self, state, _migration.basic_cell)

    def _options(self) -> tuple[Any, ...]:
        return "basic", self.units, self._activation_name == "relu"


class LSTMCell(_BuiltInCell):
    """Long short-term memory, with gates in the order i f g o. Its state is an `LSTMState`.

    With ``a = x @ kernel + bias`` and ``b = h @ recurrent_kernel + recurrent_bias``, each cut into
    the four gates, and with `p` for the peepholes, a step computes:

        i = sigmoid(a_i + b_i + p_i * c)
        f = sigmoid(a_f + b_f + p_f * c + forget_bias)
        c = clip(f * c + i * activation(a_g + b_g))
        h = sigmoid(a_o + b_o + p_o * c) * activation(c)
        h = clip(h @ projection)    # only with a projection

    The output is `h`. Its parameters are ``kernel``, (inputs, 4 * units); ``recurrent_kernel``,
    (projection or units, 4 * units); ``bias`` and ``recurrent_bias``, each (4 * units,);
    ``peepholes``, (3, units); and ``projection``, (units, projection).

    Parameters
    ----------
    name : str or None
    units : int
        The size of the memory cell `c`.
    activation : {"tanh", "relu"}
        Of the candidate `g`, and of `c` on its way to `h`.
    peepholes : bool
        Let the gates i, f and o see `c`, through the parameter ``peepholes`` of shape (3, units).
    projection : int, optional
        The size of `h`, to which the parameter ``projection`` maps the output.
    cell_clip, projection_clip : float, optional
        Limits on the magnitudes of `c` and of the projected `h`.
    forget_bias : float
        A constant added to the forget gate, beside its bias.
    use_bias, recurrent_bias : bool
        Whether it has the parameters ``bias`` and ``recurrent_bias``. PyTorch's cells have both.
    dtype : float32 or float64, optional
        By default, that of the first input.

    Examples
    --------
    >>> cell = tc.nn.LSTMCell("lstm", 8, projection=4)
    >>> output, state = cell(tc.nn.RNNTuple(np.ones((2, 3)), cell.zero_state(2)))
    >>> state.h.shape, state.c.shape
    ((2, 4), (2, 8))
    """

    _gates_per_unit = 4
    _watched_attributes = (
        *_BuiltInCell._watched_attributes,
        "peepholes",
        "projection",
        "cell_clip",
        "projection_clip",
        "forget_bias",
    )

    def __init__(
        self,
        name: str | None,
        units: int,
        *,
        activation: str = "tanh",
        peepholes: bool = False,
        projection: int | None = None,
        cell_clip: float | None = None,
        projection_clip: float | None = None,
        forget_bias: float = 0.0,
        use_bias: bool = True,
        recurrent_bias: bool = False,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(name, units, activation, use_bias, recurrent_bias, dtype)
        label = self._label()
        self.peepholes = _checks.flag(peepholes, f"{label}: peepholes")
        self.projection = (
            None if projection is None else _checks.at_least(projection, 1, f"{label}: projection")
        )
        self.cell_clip = self._limit(cell_clip, "cell_clip")
        self.projection_clip = self._limit(projection_clip, "projection_clip")
        self.forget_bias = _checks.number(forget_bias, f"{label}: forget_bias")
        if projection is None and projection_clip is not None:
            raise self._error("projection_clip needs a projection")

    def _limit(self, value: float | None, name: str) -> float | None:
        if value is None or (isinstance(value, (float, np.floating)) and value == math.inf):
            return None
        return _checks.rate(value, f"{self._label()}: {name}", positive=True)

    def _options(self) -> tuple[Any, ...]:
        limits = self.cell_clip, self.projection_clip
        return "lstm", self.units, self._activation_name == "relu", self.forget_bias, *limits

    def _shapes(self, inputs: int) -> dict[str, Shape]:
        shapes = super()._shapes(inputs)
        if self.peepholes:
            shapes["peepholes"] = (3, self.units)
        if self.projection:
            shapes["recurrent_kernel"] = (self.projection, 4 * self.units)
            shapes["projection"] = (self.units, self.projection)
        return shapes

    def _state_shape(self) -> Any:
        return LSTMState((self.projection or self.units,), (self.units,))


class GRUCell(_BuiltInCell):
    """A gated recurrent unit, with gates in the order r z n. Output and state are both h.

    With ``a = x @ kernel + bias`` and ``b = h @ recurrent_kernel + recurrent_bias``, each cut into
    the three gates, a step computes:

        r = sigmoid(a_r + b_r)
        z = sigmoid(a_z + b_z)
        n = activation(a_n + r * b_n)
        h = (1 - z) * n + z * h

    Without `reset_after`, ``n = activation(a_n + b_n)``, where `b_n` is computed from ``r * h`` in
    the place of `h`. Its parameters are ``kernel``, (inputs, 3 * units); ``recurrent_kernel``,
    (units, 3 * units); and ``bias`` and ``recurrent_bias``, each (3 * units,).

    Parameters
    ----------
    name : str or None
    units : int
    activation : {"tanh", "relu"}
        Of the candidate `n`.
    reset_after : bool
        Whether the reset gate multiplies the recurrent product, as in PyTorch and Keras, or the
        state that goes into it, as in ONNX by default.
    use_bias : bool
    recurrent_bias : bool, optional
        Whether the recurrent product has a bias of its own. By default it does with `reset_after`
        and `use_bias`.
    dtype : float32 or float64, optional
        By default, that of the first input.

    Examples
    --------
    >>> cell = tc.nn.GRUCell("gru", 4).build(tc.nn.RNNTuple(np.ones((2, 3)), None))
    >>> list(cell.parameters())
    ['gru/kernel', 'gru/recurrent_kernel', 'gru/bias', 'gru/recurrent_bias']
    """

    _gates_per_unit = 3
    _watched_attributes = (*_BuiltInCell._watched_attributes, "reset_after")

    def __init__(
        self,
        name: str | None,
        units: int,
        *,
        activation: str = "tanh",
        reset_after: bool = True,
        use_bias: bool = True,
        recurrent_bias: bool | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if recurrent_bias is None:  # Values that are not bools are refused below.
            flags = (reset_after, use_bias)
            recurrent_bias = all(isinstance(each, (bool, np.bool_)) and each for each in flags)
        super().__init__(name, units, activation, use_bias, recurrent_bias, dtype)
        self.reset_after = _checks.flag(reset_after, f"{self._label()}: reset_after")

    def _options(self) -> tuple[Any, ...]:
        kind = "gru_after" if self.reset_after else "gru_before"
        return kind, self.units, self._activation_name == "relu"

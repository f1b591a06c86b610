"""`Embedding` and `Linear`, the layers that usually stand before and after an RNN."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from towercore import _checks, _migration
from towercore._kernels import program as kernels
from towercore._kernels.arrays import as_array, container_kind, copy, empty
from towercore._kernels.program import Panels, add_rows, matmul, outer_sums
from towercore.errors import InvalidArgumentError
from towercore.nn._inputs import FLOAT32, REALS, Shape
from towercore.nn._layer import Layer, Mode, Pullback
from towercore.nn._parameters import as_dtype
from towercore.nn._quantizable import Quantizable
from towercore.nn.program import _file
from towercore.nn.program._builder import packing_of
from towercore.nn.program._stream_builder import StreamBuilder


def _read(layer: Layer, value: Any, label: str) -> NDArray[Any]:
    if type(value) is np.ndarray:
        return value
    if container_kind(value) == "named":
        raise layer._error(
            f"{label}: expected an array, got {type(value).__name__}; "
            "a Sequential passes on an RNN's output without its state"
        )
    try:
        return as_array(value, label)
    except InvalidArgumentError as error:
        raise layer._error(str(error)) from None


def _rows(array: NDArray[Any], dtype: np.dtype[Any], own: bool = False) -> NDArray[Any]:
    """`array` as the kernels take it, ``(1, rows, features)``; in new memory if `own`."""
    if array.dtype != dtype:
        array = array.astype(dtype, order="C")
    elif own or not (array.flags.c_contiguous and array.flags.aligned):
        array = copy(array)
    return array.reshape(1, math.prod(array.shape[:-1]), array.shape[-1])


def _gradient_rows(
    layer: Layer, d_output: Any, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> NDArray[Any]:
    gradient = _read(layer, d_output, "d_output")
    if gradient.shape != shape or gradient.dtype.kind not in "fiu":
        raise layer._error(
            f"d_output: expected real numbers of shape {shape}, "
            f"got shape {gradient.shape} and dtype {gradient.dtype}"
        )
    return _rows(gradient, dtype)


def checked_ids(layer: Layer, input: Any) -> NDArray[np.int64]:
    """A copy of the token ids, each of which must be one that the layer looks up."""
    given, num_ids = _read(layer, input, "input"), layer._num_ids()
    if given.dtype.kind not in "iu" and given.size:
        raise layer._error(f"expected integer token ids, got dtype {given.dtype}")
    ids = given.astype(np.int64, order="C")
    # Read as unsigned, a negative id is a huge one.
    if ids.size and ids.view(np.uint64).max() >= num_ids:
        bad = given[ids.view(np.uint64) >= num_ids].flat[0]
        raise layer._error(f"expected token ids in [0, {num_ids}), got {bad}")
    return ids


def _normal(shape: tuple[int, ...], dtype: np.dtype[Any], rng: "np.random.Generator") -> Any:
    return rng.standard_normal(shape)


class Embedding(Layer):
    """Looks up a vector for each token id: ``(...)`` integers give ``(..., dim)``.

    Its parameter ``table``, ``(num_embeddings, dim)``, starts as standard normal draws. `dtype` is
    float32 or float64. An id that is negative, or not below `num_embeddings`, is refused. Its
    pullback gives None for the input's gradient.

    Examples
    --------
    >>> tc.nn.Embedding("embedding", 10, 4)([[1, 2, 9]]).shape
    (1, 3, 4)
    """

    _watched_attributes = ("num_embeddings", "dim", "dtype")
    _overridable = ("get_parameter",)

    def __init__(
        self, name: str | None, num_embeddings: int, dim: int, dtype: DTypeLike = np.float32
    ) -> None:
        super().__init__(name)
        self.num_embeddings = _checks.at_least(
            num_embeddings, 1, f"{self._label()}: num_embeddings"
        )
        self.dim = _checks.at_least(dim, 1, f"{self._label()}: dim")
        self.dtype = as_dtype(dtype, self._label())
        if self.dtype not in REALS:
            raise self._error(f"dtype must be float32 or float64, got {self.dtype}")

    def forward_without_context(self, input: Any, mode: Mode) -> Any:
        return self._look_up(checked_ids(self, input))

    def vjp_without_context(self, input: Any, mode: Mode) -> tuple[Any, Pullback]:
        ids = checked_ids(self, input)

        def pullback(d_output: Any) -> tuple[Any, ...]:
            rows = _gradient_rows(self, d_output, (*ids.shape, self.dim), self.dtype)
            d_table = empty((self.num_embeddings, self.dim), self.dtype)
            d_table.fill(0)
            add_rows(d_table, ids.reshape(-1), rows)
            return None, {"table": d_table}

        return self._look_up(ids), pullback

    def _append_operations(self, builder: StreamBuilder, x: Any) -> Any:
        if (ids := builder.ids_of(x, partial(checked_ids, self), self.num_embeddings)) is None:
            return builder.call_layer(self, x)
        table = self._variable("table", self.dtype, (self.num_embeddings, self.dim), _normal)
        packing = packing_of(self, {"table": table}, itemgetter("table"), _file.encode_table)
        return builder.append(kernels.LOOK_UP, (ids,), (*ids.shape, self.dim), self.dtype, packing)

    def _input_row(self) -> tuple[Any, np.dtype[Any]]:
        return (), np.dtype(np.int64)

    def _num_ids(self) -> int:
        return self.num_embeddings

    def _look_up(self, ids: NDArray[np.int64]) -> Any:
        table = self.get_parameter("table", self.dtype, (self.num_embeddings, self.dim), _normal)
        output = empty((*ids.shape, self.dim), self.dtype)
        # With any mode but "raise", NumPy writes straight into `out`.
        return table.take(ids, axis=0, out=output, mode="clip")


def _panels(activation: str | None, values: dict[str, NDArray[Any]]) -> Panels:
    return Panels(values["kernel"], values.get("bias"), activation, values.get("kernel_scale"))


# The gradient that passes through each activation, given its result.
_BACKWARD: dict[str, Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]] = {
    "relu": lambda gradient, y: np.where(y <= 0, 0, gradient),
    "tanh": lambda gradient, y: gradient * (1 - y * y),
    "sigmoid": lambda gradient, y: gradient * y * (1 - y),
}


class Linear(Quantizable):
    """``activation(input @ kernel + bias)``, from ``(..., features)`` to ``(..., units)``.

    The first input fixes `features` and the dtype, float32 or float64. The bits of a result do not
    depend on the number of threads.

    Its parameter ``kernel``, ``(features, units)``, starts as Glorot uniform. With `use_bias` it
    also has ``bias``, ``(units,)``, which starts as zeros.

    Parameters
    ----------
    name : str or None
    units : int
    use_bias : bool
    activation : {None, "relu", "tanh", "sigmoid"}

    Examples
    --------
    >>> layer = tc.nn.Linear("out", 2).build(np.ones((5, 3), np.float32))
    >>> {path: variable.shape for path, variable in layer.parameters().items()}
    {'out/kernel': (3, 2), 'out/bias': (2,)}
    """

    _watched_attributes = ("units", "use_bias", "_activation_name")

    def __init__(
        self, name: str | None, units: int, use_bias: bool = True, *, activation: str | None = None
    ) -> None:
        super().__init__(name)
        self.units = _checks.at_least(units, 1, f"{self._label()}: units")
        self.use_bias = _checks.flag(use_bias, f"{self._label()}: use_bias")
        self.activation = activation

    def __setstate__(self, state: Any) -> None:
        _migration.restore(self, state, _migration.linear)

    @property
    def activation(self) -> str | None:
        """The name of the function that follows the product, or None."""
        return self._activation_name

    @activation.setter
    def activation(self, name: str | None) -> None:
        label = f"{self._label()}: activation"
        self._activation_name = None if name is None else _checks.one_of(name, (*_BACKWARD,), label)

    def forward_without_context(self, input: Any, mode: Mode) -> Any:
        self._refuse_quantized_training(mode)
        x = _read(self, input, "input")
        panels = self._packing_for(x.shape, x.dtype).get()
        output = _product(_rows(x, panels.dtype), panels, x.shape)
        return output if self._float_dtype is None else output.astype(self._float_dtype, copy=False)

    def vjp_without_context(self, input: Any, mode: Mode) -> tuple[Any, Pullback]:
        self._refuse_quantized_training(Mode.TRAINING)
        x = _read(self, input, "input")
        panels = self._packing_for(x.shape, x.dtype).get()
        shape, dtype, activation = x.shape, panels.dtype, panels.activation
        rows = _rows(x, dtype, own=True)
        output = _product(rows, panels, shape)
        activated = _rows(output, dtype, own=True) if activation else rows[..., :0]

        def pullback(d_output: Any) -> tuple[Any, ...]:
            d_rows = _gradient_rows(self, d_output, (*shape[:-1], self.units), dtype)
            inputs, outputs = _without_unused(d_rows, rows, activated)
            if activation:
                d_rows = _BACKWARD[activation](d_rows, outputs)
            grads = {"kernel": empty((panels.depth, panels.cols), dtype)}
            if panels.has_bias:
                grads["bias"] = empty((panels.cols,), dtype)
            outer_sums(inputs, d_rows, grads["kernel"], grads.get("bias"))
            return _product(d_rows, panels.transposed, shape), grads

        return output, pullback

    def _append_operations(self, builder: StreamBuilder, x: Any) -> Any:
        if (rows := builder.rows_of(x, partial(_read, self, label="input"))) is None:
            return builder.call_layer(self, x)
        builder.need_features(rows)
        packing = self._packing_for(rows.shape, np.dtype(rows.dtype))
        is_wider = self._float_dtype is not None and rows.dtype != FLOAT32
        source = builder.converted(rows, FLOAT32) if is_wider else rows
        shape = (*rows.shape[:-1], self.units)
        output = builder.append(kernels.PRODUCT, (source,), shape, source.dtype, packing)
        return builder.converted(output, rows.dtype) if is_wider else output

    def _packing_for(self, shape: Shape, given: np.dtype[Any]) -> kernels.Packing:
        dtype = given if given.isnative else given.newbyteorder("=")
        if dtype not in REALS:
            raise self._error(f"expected an input of float32 or float64, got {given}")
        if not shape or not shape[-1]:
            raise self._error(f"expected an input of shape (..., features), got {shape}")
        shapes: dict[str, Shape] = {"kernel": (shape[-1], self.units)}
        if self.use_bias:
            shapes["bias"] = (self.units,)
        variables = self._weight_variables(shapes, dtype)
        pack = partial(_panels, self._activation_name)
        return packing_of(self, variables, pack, self._encoder())

    def _encoder(self) -> Callable[[dict[str, Any]], bytes]:
        return partial(_file.encode_product, self._activation_name)


def _without_unused(d_rows: NDArray[Any], *saved: NDArray[Any]) -> Sequence[NDArray[Any]]:
    """The saved arrays, with zeros in the rows whose gradient is zero if any is not finite.

    Such rows, as under a mask, may hold anything, and 0 times NaN is NaN.
    """
    unused = np.flatnonzero(d_rows[0, :, 0] == 0)
    if not unused.size or all(np.isfinite(rows[0, unused]).all() for rows in saved):
        return saved
    is_used = d_rows.any(axis=-1, keepdims=True)
    return [np.where(is_used, rows, 0) for rows in saved]


def _product(rows: NDArray[Any], panels: Panels, shape: tuple[int, ...]) -> NDArray[Any]:
    result = empty((1, rows.shape[1], panels.cols), rows.dtype)
    matmul(rows, panels, result)
    return result.reshape(*shape[:-1], panels.cols)

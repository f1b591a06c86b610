"""What the layers whose matrices can be quantized have in common."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from towercore.distribute._variable import Variable
from towercore.errors import InvalidArgumentError
from towercore.nn._layer import Layer, Mode
from towercore.nn._parameters import zeros

# `quantize` stores these parameters as float16 or as integers. A matrix of integers has a further
# parameter, NAME_scale, with a scale for each column.
MATRICES = ("kernel", "recurrent_kernel", "projection")
# These stay in float32 in a quantized layer.
VECTORS = ("bias", "recurrent_bias", "peepholes")


class Quantizable(Layer):
    """A built-in cell or a `Linear`."""

    # Once it is quantized, the dtype of its inputs and outputs. It then computes in float32.
    _float_dtype: np.dtype[Any] | None = None

    def _weight_variables(
        self, shapes: Mapping[str, tuple[int, ...]], dtype: np.dtype[Any]
    ) -> dict[str, Variable]:
        """The parameters of these shapes, for inputs of `dtype`. Only matrices start random."""
        if self._float_dtype is None:
            return {
                name: self._variable(name, dtype, shape, None if name in MATRICES else zeros)
                for name, shape in shapes.items()
            }
        if dtype != self._float_dtype:
            raise self._error(f"expected an input of {self._float_dtype}, got {dtype}")
        variables, narrow = {}, self._parameters["kernel"].variable.dtype
        for name, shape in shapes.items():
            if name not in MATRICES:
                variables[name] = self._variable(name, np.float32, shape, zeros)
                continue
            variables[name] = self._variable(name, narrow, shape)
            if narrow.kind == "i":
                variables[f"{name}_scale"] = self._variable(f"{name}_scale", np.float32, shape[1:])
        return variables

    def _input_row(self) -> tuple[Any, np.dtype[Any]] | None:
        if (kernel := self._parameters.get("kernel")) is None:
            return None
        return kernel.variable.shape[:1], self._float_dtype or kernel.variable.dtype

    def _encoder(self) -> Callable[[dict[str, Any]], bytes]:
        """The function that turns its parameters' values into its part of a saved stream."""
        raise NotImplementedError

    def get_parameter(
        self, name: str, dtype: DTypeLike, shape: Sequence[int], *args: Any, **options: Any
    ) -> NDArray[Any]:
        """As `Layer.get_parameter`. A subclass that reads its quantized weights gets floats."""
        found = self._parameters.get(name) if name in MATRICES + VECTORS else None
        if found is None or self._float_dtype is None or dtype != self._float_dtype:
            return super().get_parameter(name, dtype, shape, *args, **options)
        value = super().get_parameter(name, found.variable.dtype, shape, *args, **options)
        value = value.astype(dtype)
        if (scales := self._parameters.get(f"{name}_scale")) is not None:
            value *= scales.variable.value
        return value

    def _refuse_quantized_training(self, mode: Mode) -> None:
        if self._float_dtype is not None and mode is Mode.TRAINING:
            raise self._error(_refusal("train"))


def _refusal(verb: str) -> str:
    return f"cannot {verb} a quantized model: {verb} the original, and quantize that"


def is_quantized(layer: Layer) -> bool:
    return isinstance(layer, Quantizable) and layer._float_dtype is not None


def refuse_quantized(model: Layer, verb: str) -> None:
    """Refuse a model with a quantized layer in it."""
    if any(is_quantized(layer) for _, layer in model._walk()):
        raise InvalidArgumentError(_refusal(verb))

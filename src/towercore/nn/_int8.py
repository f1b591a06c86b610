"""What the layers that can hold int8 weights have in common."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from towercore.distribute._variable import Variable
from towercore.errors import InvalidArgumentError
from towercore.nn._layer import Layer, Mode
from towercore.nn._parameters import zeros

# Each of these parameters can be int8. Its columns' scales are then under its name and "_scale".
MATRICES = ("kernel", "recurrent_kernel", "projection")
# These are float32 beside them.
VECTORS = ("bias", "recurrent_bias", "peepholes")


class Quantizable(Layer):
    """A built-in cell or a `Linear`."""

    _is_int8 = False
    # Once it is int8, the dtype of its inputs and outputs. It computes in float32.
    _float_dtype: np.dtype[Any]

    def _weight_variables(
        self, shapes: Mapping[str, tuple[int, ...]], dtype: np.dtype[Any]
    ) -> dict[str, Variable]:
        """The parameters of these shapes, for inputs of `dtype`. Only matrices start random."""
        if not self._is_int8:
            return {
                name: self._variable(name, dtype, shape, None if name in MATRICES else zeros)
                for name, shape in shapes.items()
            }
        if dtype != self._float_dtype:
            raise self._error(f"expected an input of {self._float_dtype}, got {dtype}")
        variables = {}
        for name, shape in shapes.items():
            if name in MATRICES:
                variables[name] = self._variable(name, np.int8, shape)
                name, shape = f"{name}_scale", shape[1:]
            variables[name] = self._variable(name, np.float32, shape, zeros)
        return variables

    def get_parameter(
        self, name: str, dtype: DTypeLike, shape: Sequence[int], *args: Any, **options: Any
    ) -> NDArray[Any]:
        """As `Layer.get_parameter`. A subclass that reads its quantized weights gets floats."""
        if not (self._is_int8 and name in MATRICES + VECTORS and dtype == self._float_dtype):
            return super().get_parameter(name, dtype, shape, *args, **options)
        stored = np.int8 if name in MATRICES else np.float32
        value = super().get_parameter(name, stored, shape, *args, **options).astype(dtype)
        if name in MATRICES:
            value *= self._parameters[f"{name}_scale"].variable.value
        return value

    def _refuse_int8_training(self, mode: Mode) -> None:
        if self._is_int8 and mode is Mode.TRAINING:
            raise self._error(_refusal("train"))


def _refusal(verb: str) -> str:
    return f"cannot {verb} a quantized model: {verb} the original, and quantize that"


def refuse_int8(model: Layer, verb: str) -> None:
    """Refuse a model with a quantized layer in it."""
    if any(isinstance(layer, Quantizable) and layer._is_int8 for _, layer in model._walk()):
        raise InvalidArgumentError(_refusal(verb))

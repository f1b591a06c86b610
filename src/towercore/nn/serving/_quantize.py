"""Copies of models with narrow weights."""

import copy
import math
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from towercore import _checks
from towercore._kernels.program import MAX_INTEGER_DEPTH
from towercore._quoting import quoted
from towercore.distribute._variable import Variable
from towercore.errors import InvalidArgumentError
from towercore.nn._layer import Layer
from towercore.nn._parameters import Parameter
from towercore.nn._quantizable import MATRICES, VECTORS, Quantizable, is_quantized
from towercore.nn.serving._planning import as_layer

_Model = TypeVar("_Model", bound=Layer)

_DTYPES = ("float16", "int16", "int8")
# Two vectors of this L2 norm have a product under 2^31.
_MOST_NORM = 46340


def quantize(model: _Model, dtype: DTypeLike = "float16", *, skip: Iterable[str] = ()) -> _Model:
    """A copy of a built model, for inference, whose cells and `Linear` layers have narrow matrices.

    Biases, activations and state are float32, and all other layers stay as they are. A float64
    model still takes and gives float64. The copy cannot be trained or given to `to_torch`. It can
    be saved in a checkpoint, which loads into a model that was quantized in the same way.

    Parameters
    ----------
    model : Layer
        It may be, or contain, a cell from `load_onnx`.
    dtype : {"float16", "int16", "int8"}
        With float16, only the weights are rounded. With integers, so are the inputs and the state
        as they enter a product, to about 13 bits or to 8.
    skip : strings
        The paths of layers that stay as they are, with all the layers inside them.

    Raises
    ------
    InvalidArgumentError
        Naming a matrix that is not finite; for float16, one whose largest weight is outside 6.1e-5
        to 65,504; or for integers, one of more than 65,536 rows.

    Notes
    -----
    In float16, a single weight below about 3e-8 becomes zero.

    An integer matrix has a scale for each column, such as ``kernel_scale`` in `parameters()`. Each
    row of an input gets its own scale as it comes, so no calibration is needed. The row's features
    share that scale, so normalize those that differ by orders of magnitude. Sums of integers are
    exact. A row with a NaN or an infinity gives NaN. A row whose values are all below 3e-36 for
    int8, or about 4e-34 for int16, counts as zeros. If you assign an int16 matrix, each column must
    have an L2 norm of at most 46,340, so that its sums cannot overflow.

    A subclass that reads its own kernel with `get_parameter` gets the rounded values, as floats.

    Examples
    --------
    >>> x = np.ones((5, 2, 3), np.float32)
    >>> model = tc.nn.RNN("rnn", tc.nn.GRUCell("gru", 4)).build(x)
    >>> small = tc.nn.quantize(model)
    >>> small.parameters()["rnn/gru/kernel"].dtype
    dtype('float16')
    >>> np.allclose(small(x).output, model(x).output, atol=0.002)
    True
    """
    as_layer(model, "quantize")
    name = dtype if isinstance(dtype, str) else _checks.dtype(dtype, "quantize: dtype").name
    narrow = np.dtype(_checks.one_of(name, _DTYPES, "quantize: dtype"))
    try:
        small = copy.deepcopy(model)
    except TypeError as error:
        raise InvalidArgumentError(f"quantize: the model cannot be copied: {error}") from error
    layers = [(path, each) for path, each in small._walk() if isinstance(each, Quantizable)]
    if not layers:
        raise InvalidArgumentError("quantize: the model has no built-in cell and no Linear")
    skipped = _skipped(small, skip)
    for path, layer in layers:
        if id(layer) not in skipped:
            _convert(layer, path or layer.layer_type, narrow)
    return small


def _skipped(model: Layer, skip: Any) -> set[int]:
    """The ids of the layers at these paths, and of those inside them."""
    layers, skipped = list(model._walk()), set[int]()
    for wanted in skip if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]:
        _checks.text(wanted, "quantize: a path in skip")
        found = [layer for path, layer in layers if path == wanted]
        if not found:
            known = ", ".join(dict.fromkeys(path for path, _ in layers[:40] if path))
            raise InvalidArgumentError(
                f"quantize: skip: no layer has the path {quoted(wanted)}; the paths include {known}"
            )
        skipped.update(id(inner) for layer in found for _, inner in layer._walk())
    return skipped


def _convert(layer: Quantizable, path: str, dtype: np.dtype[Any]) -> None:
    if "kernel" not in layer._parameters:
        raise InvalidArgumentError(
            f"quantize: {path} has no weights yet: call model.build(example) first"
        )
    before = layer._parameters["kernel"].variable.dtype
    if is_quantized(layer):
        if before != dtype:
            raise InvalidArgumentError(f"quantize: {path} is {before} already: use the original")
        return
    parameters = {}
    for name, found in layer._parameters.items():
        value = found.variable.value
        if name in MATRICES + VECTORS and not (abs(value) <= np.finfo(np.float32).max).all():
            raise InvalidArgumentError(
                f"quantize: {path}/{name} has values that are not finite in float32"
            )
        if name in MATRICES:
            arrays = _narrowed(value, f"{path}/{name}", dtype)
        else:  # A subclass may have added a parameter, which stays as it is.
            arrays = [value.astype(np.float32) if name in VECTORS else value]
        for suffix, array in zip(("", "_scale"), arrays, strict=False):
            variable = Variable(array, name=f"{found.variable.name}{suffix}", trainable=False)
            parameters[name + suffix] = Parameter(variable, None, found.collections)
    layer._parameters, layer._float_dtype = parameters, before


@np.errstate(under="ignore")
def _narrowed(matrix: NDArray[Any], path: str, dtype: np.dtype[Any]) -> list[NDArray[Any]]:
    """The matrix in `dtype`, and for integers the scale of each column."""
    largest = np.abs(matrix).max(axis=0)
    if dtype.kind == "f":
        most, limits = float(largest.max()), np.finfo(dtype)
        # Below its least normal number, float16 keeps fewer and fewer digits.
        if most > float(limits.max) or 0 < most < float(limits.smallest_normal):
            raise InvalidArgumentError(
                f"quantize: the largest weight of {path} is {most:.3g}, and float16 holds "
                f'{limits.smallest_normal:.2g} to {limits.max:.0f}: use "int16", or skip the layer'
            )
        return [matrix.astype(dtype)]
    if len(matrix) > MAX_INTEGER_DEPTH:
        raise InvalidArgumentError(
            f"quantize: {path} has {len(matrix)} rows, and {dtype} sums hold "
            f"{MAX_INTEGER_DEPTH} at most"
        )
    scales = largest / np.iinfo(dtype).max
    if dtype == np.int16:  # Rounding adds at most half the root of the rows to a column's norm.
        norms = np.linalg.norm(matrix.astype(np.float64), axis=0)
        scales = np.maximum(scales, norms / (_MOST_NORM - math.sqrt(len(matrix)) / 2))
    scales = np.maximum(scales, np.finfo(np.float32).tiny).astype(np.float32)
    return [np.rint(matrix / scales).astype(dtype), scales]

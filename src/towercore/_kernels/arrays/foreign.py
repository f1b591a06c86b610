"""Turns whatever counts as an array into a NumPy array, without a copy."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore.errors import InvalidArgumentError

_DLPACK_HOST_MEMORY = (1, 3, 11)  # CPU, and the pinned host memory of CUDA and ROCm


def to_array(value: Any) -> NDArray[Any]:
    """Convert one value, or say in an `InvalidArgumentError` why not."""
    masked = sys.modules.get("numpy.ma")
    if masked is not None and isinstance(value, masked.MaskedArray):
        raise InvalidArgumentError(
            "expected an array, got a masked array, whose mask would be lost; use .filled()"
        )
    try:
        array = _convert(value)
    except InvalidArgumentError:
        raise
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise InvalidArgumentError(
            f"cannot read a {type(value).__name__} as an array: {error}"
        ) from error
    if array.dtype.hasobject or array.dtype.kind == "T":
        raise InvalidArgumentError(
            f"expected a fixed-size dtype, got {array.dtype}, which holds objects"
        )
    return array


def to_output(value: Any) -> NDArray[Any]:
    """Like `to_array`, for a value that is to be written, and so must not have been copied."""
    array = to_array(value)
    if isinstance(value, np.ndarray):
        return array
    is_number = isinstance(value, np.generic | int | float | complex)
    if is_number or (array.size and array.ctypes.data != to_array(value).ctypes.data):
        raise InvalidArgumentError(f"expected a writable array, got a {type(value).__name__}")
    return array


def _convert(value: Any) -> NDArray[Any]:
    if isinstance(value, np.ndarray | np.generic | int | float | complex):
        return np.asarray(value)
    if getattr(value, "requires_grad", False):
        raise InvalidArgumentError("the tensor requires a gradient; pass tensor.detach()")
    if hasattr(value, "__dlpack_device__") and (
        value.__dlpack_device__()[0] not in _DLPACK_HOST_MEMORY
    ):
        raise InvalidArgumentError("expected an array on the CPU, got one on another device")
    if str(getattr(value, "dtype", "")) == "torch.bfloat16":
        return _torch_bfloat16(value)
    if any(hasattr(value, name) for name in ("__array__", "__array_interface__")):
        return np.asarray(value)
    if hasattr(value, "__dlpack__"):
        return np.from_dlpack(value)
    try:
        buffer = memoryview(value)
    except TypeError:
        got = "None" if value is None else f"a {type(value).__name__}"
        raise InvalidArgumentError(f"expected an array, got {got}") from None
    return np.asarray(buffer)


def _torch_bfloat16(tensor: Any) -> NDArray[Any]:
    try:
        import ml_dtypes
    except ImportError:
        raise InvalidArgumentError("bfloat16 needs the ml_dtypes package") from None
    bits = np.asarray(tensor.view(sys.modules["torch"].int16))
    array: NDArray[Any] = bits.view(ml_dtypes.bfloat16)
    return array

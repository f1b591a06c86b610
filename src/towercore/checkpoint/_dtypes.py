"""Converts dtypes to and from their descriptions in the manifest and in safetensors' index."""

import ast
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore.errors import InvalidArgumentError

_STANDARD_CHARS = "?bBhHiIlLqQefd"
_ML_DTYPES = "ml_dtypes."


def safetensors_code(dtype: np.dtype[Any]) -> str | None:
    """The code of a dtype that every version of safetensors takes. Others are stored as bytes."""
    if dtype.char not in _STANDARD_CHARS or _is_from_ml_dtypes(dtype) or dtype.names is not None:
        return None
    return "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"


def little_endian(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which values are stored. Fields keep their own byte order."""
    is_big = dtype.byteorder == ">" or (dtype.byteorder == "=" and not np.little_endian)
    return dtype.newbyteorder("<") if is_big and dtype.names is None else dtype


def entry_for(dtype: np.dtype[Any], label: str) -> dict[str, Any]:
    """A tensor's `dtype` in the manifest, and its `exact_dtype` if the first does not say all."""
    stored = little_endian(dtype)
    entry: dict[str, Any] = {"dtype": _name(stored)}
    # Earlier releases take any dtype with a standard `char` for NumPy's own, so such a dtype is
    # stored as raw bytes.
    is_mistakable = dtype.char in _STANDARD_CHARS and safetensors_code(dtype) is None
    if is_mistakable or not _gives(entry, stored):
        entry["dtype"] = f"|V{dtype.itemsize}"
    if not _gives(entry, dtype):
        entry["exact_dtype"] = _describe(dtype)
    if not dtype.itemsize or not _gives(entry, dtype):
        raise InvalidArgumentError(f"{label}: the dtype {dtype} cannot be stored")
    return entry


def stored_dtype(entry: Mapping[str, Any]) -> np.dtype[Any]:
    return _parse(entry["dtype"])


def restored(data: NDArray[np.uint8], entry: Mapping[str, Any]) -> NDArray[Any]:
    """The flat array whose stored bytes are `data`."""
    dtype = _exact_dtype(entry)
    return np.frombuffer(data, little_endian(dtype)).astype(dtype, copy=False)


def _exact_dtype(entry: Mapping[str, Any]) -> np.dtype[Any]:
    return _parse(entry.get("exact_dtype", entry["dtype"]))


def _gives(entry: dict[str, Any], dtype: np.dtype[Any]) -> bool:
    """Whether a reader of `entry` gets `dtype`."""
    try:
        found = _exact_dtype(json.loads(json.dumps(entry)))
    except (LookupError, SyntaxError, TypeError, ValueError):
        return False
    return found == dtype and found.names == dtype.names


def _is_from_ml_dtypes(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def _name(dtype: np.dtype[Any]) -> str:
    if _is_from_ml_dtypes(dtype):
        return _ML_DTYPES + dtype.type.__name__
    try:
        return repr(dtype.descr) if dtype.names else dtype.str
    except ValueError:  # The fields overlap, or are out of order.
        return dtype.str


def _describe(dtype: np.dtype[Any]) -> Any:
    """JSON for any dtype, with the byte orders, offsets and ml_dtypes that a name can lose."""
    if dtype.subdtype is not None:
        return {"base": _describe(dtype.base), "shape": dtype.shape}
    if dtype.names is None or dtype.fields is None:
        stored = little_endian(dtype)
        return _name(dtype) if stored == dtype else {"base": _name(stored), "byteorder": ">"}
    fields = [dtype.fields[name] for name in dtype.names]
    return {
        "base": dtype.str,
        "fields": {
            "names": dtype.names,
            "formats": [_describe(field[0]) for field in fields],
            "offsets": [field[1] for field in fields],
            "titles": [field[2] if len(field) > 2 else None for field in fields],
            "itemsize": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        },
    }


def _parse(description: Any) -> np.dtype[Any]:
    """The inverse of `_name` and of `_describe`."""
    dtype: np.dtype[Any]
    if not isinstance(description, str):
        dtype = _parse(description["base"])
        if "shape" in description:
            dtype = np.dtype((dtype, tuple(description["shape"])))
        elif "byteorder" in description:
            dtype = dtype.newbyteorder(description["byteorder"])
        else:
            fields: Any = dict(description["fields"])
            fields["formats"] = list(map(_parse, fields["formats"]))
            dtype = np.dtype(fields if dtype.kind == "V" else (dtype, fields))
    elif description.startswith(_ML_DTYPES):
        import ml_dtypes

        dtype = np.dtype(vars(ml_dtypes)[description.removeprefix(_ML_DTYPES)])
    elif description.startswith("["):
        dtype = np.lib.format.descr_to_dtype(ast.literal_eval(description))
    else:
        dtype = np.dtype(description)
    if dtype.hasobject:
        raise ValueError(f"the dtype {description} holds objects")
    return dtype

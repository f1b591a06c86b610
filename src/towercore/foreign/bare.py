"""Takes the values out of other libraries' arrays, unless that would change one or lose a mask."""

import functools
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore._quoting import quoted
from towercore.errors import InvalidArgumentError

# Each row has a module, a class in it, and the name of its family. A library that has not been
# imported has no instances, so none is imported here. The first match counts, so each subclass
# comes before its bases.
_FAMILIES = (
    ("numpy.ma", "MaskedArray", "numpy masked"),
    ("astropy.utils.masked", "Masked", "astropy masked"),
    ("astropy.units", "Quantity", "astropy array"),
    ("astropy.table", "Column", "astropy array"),
    ("astropy.table", "Table", "astropy table"),
    ("astropy.table", "Row", "astropy table"),
    ("astropy.nddata", "NDDataArray", "astropy image"),
    ("pint.facets.plain", "PlainQuantity", "pint"),
    ("pandas", "DataFrame", "frame"),
    ("pandas", "Series", "series"),
    ("pandas", "Index", "pandas array"),
    ("pandas.api.extensions", "ExtensionArray", "pandas array"),
    ("xarray", "DataArray", "xarray"),
    ("xarray", "Variable", "xarray"),
    ("scipy.sparse", "sparray", "scipy sparse"),
    ("scipy.sparse", "spmatrix", "scipy sparse"),
    ("dask.array", "Array", "dask"),
    ("dask.dataframe", "DataFrame", "dask"),
    ("dask.dataframe", "Series", "dask"),
    ("netCDF4", "Variable", "netcdf"),
    ("h5py", "Dataset", "store"),
    ("zarr", "Array", "store"),
)
LAZY_FAMILIES = ("dask", "netcdf", "store")
"""The values of these families are read or computed only when they are asked for."""


@functools.lru_cache(256)
def _family_of_class(kind: type) -> str | None:
    for module, name, family in _FAMILIES:
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return family
    return None


def family_of(value: object) -> str | None:
    """Which of the other libraries' kinds of array `value` is, if any."""
    kind: type = type(value)
    return _family_of_class(kind)


def bare_values(value: Any) -> object:
    """Return what NumPy can convert without a warning or a loss, which may be `value` itself.

    The caller adds the leaf's name to a refusal.
    """
    family = family_of(value)
    if family is None:
        return value
    if family == "numpy masked":
        if hides_values(value):
            raise _lost_mask("a masked array", ".filled()")
        return np.ma.getdata(value, subok=False)
    if family == "dask":  # Its own conversion would drop the masks of its chunks.
        return bare_values(value.compute())
    if family == "scipy sparse":
        raise InvalidArgumentError(
            f"expected an array, got a {type(value).__name__}, which is sparse; use .toarray()"
        )
    if family == "pint":
        return _wrapped_values(value.magnitude)
    if family == "xarray":
        return _wrapped_values(value.data)
    if family == "frame":
        return _frame_values(value)
    if family in ("series", "pandas array"):
        _check_column(value, f"the {type(value).__name__}")
    elif family == "astropy table":
        for name in value.colnames:
            if hides_values(value[name]):
                raise _lost_mask(f"a table with masked values in {quoted(name)}", ".filled()")
    elif family == "astropy masked" and hides_values(value):
        raise _lost_mask("a masked array", ".filled(fill_value)")
    elif family == "astropy image" and hides_values(value):
        raise _lost_mask(f"a masked {type(value).__name__}", ".data and .mask as two arrays")
    return value


def _lost_mask(got: str, remedy: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"expected an array, got {got}, whose mask would be lost; use {remedy}"
    )


def hides_values(value: Any) -> bool:
    """Whether `value` has a mask in which some cell is set."""
    mask = getattr(value, "mask", None)
    # The mask of a structured array is structured too, so its bytes are what is counted.
    return mask is not None and bool(np.ascontiguousarray(mask).view(np.uint8).any())


def _wrapped_values(inner: Any) -> object:
    if family_of(inner) == "numpy masked" and hides_values(inner):
        raise _lost_mask("one that wraps a masked array", ".filled() on the array inside")
    return bare_values(inner)


def _check_column(column: Any, name: str) -> None:
    """Refuse what only pandas' own dtypes can hold."""
    dtype, pandas = column.dtype, sys.modules["pandas"]
    if isinstance(dtype, np.dtype):
        return
    if getattr(dtype, "tz", None) is not None:
        raise InvalidArgumentError(
            f"{name} has the time zone {dtype.tz}, which would be lost; "
            "use tz_convert(None) for times in UTC"
        )
    if dtype.na_value is pandas.NA and column.isna().any():
        raise InvalidArgumentError(
            f"{name} has missing values (NA), whose mask would be lost; "
            "use .fillna(), or .to_numpy(float, na_value=np.nan)"
        )
    if isinstance(dtype, pandas.CategoricalDtype) and column.isna().any():
        present = np.asarray(column.dropna())
        if present.dtype.kind in "iu" and not _is_exact(present, present.astype(np.float64)):
            raise InvalidArgumentError(
                f"{name} has missing values, so its integers would be rounded to float64; "
                "use .fillna()"
            )


def _frame_values(frame: Any) -> object:
    """Refuse a frame if one of its columns would change in the dtype that they all share."""
    dtypes = set(frame.dtypes)
    if len(dtypes) <= 1 and all(isinstance(dtype, np.dtype) for dtype in dtypes):
        return frame
    array = np.asarray(frame)
    for position, dtype in enumerate(frame.dtypes):
        if isinstance(dtype, np.dtype) and (dtype == array.dtype or dtype.kind not in "iumM"):
            continue
        column, name = frame.iloc[:, position], f"the column {quoted(frame.columns[position])}"
        _check_column(column, name)
        if not array.dtype.hasobject and not _is_exact(np.asarray(column), array[:, position]):
            raise InvalidArgumentError(
                f"{name} has {dtype} values that would change in the frame's common dtype, "
                f"{array.dtype}; pass the columns apart, as dict(frame), or use .astype()"
            )
    return array


def _is_exact(original: NDArray[Any], converted: NDArray[Any]) -> bool:
    if original.dtype.kind in "mM":
        return np.array_equal(converted.astype(original.dtype), original, equal_nan=True)
    if original.dtype.kind not in "iu" or converted.dtype.kind not in "fc":
        return True
    # The largest integers round up to a float that cannot be converted back.
    fits = (converted.real < float(np.iinfo(original.dtype).max + 1)).all()
    return bool(fits) and np.array_equal(converted.real.astype(original.dtype), original)

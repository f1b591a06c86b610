"""Reads and compares the meaning of a leaf: its labels, its names of dimensions and its unit.

Values are combined by position, so inputs must agree in these beforehand. Results keep only units.
"""

import datetime
import functools
import sys
from _blake2 import blake2b  # This is hashlib's, which would also load OpenSSL.
from collections.abc import Callable, Hashable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from towercore._quoting import quoted
from towercore.errors import InvalidArgumentError
from towercore.foreign.bare import family_of
from towercore.foreign.units import Unit, product_of, unit_of

_BY_POSITION = "pass .to_numpy() to combine by position"


class _Labels:
    """The labels along one axis. They are read only if needed, and pickled without pandas."""

    def __init__(self, index: Any) -> None:
        self._index = index

    @functools.cached_property
    def keys(self) -> Sequence[Hashable]:
        """The labels as built-in values. Evenly spaced integers always become a range."""
        index = self._index
        if isinstance(index, sys.modules["pandas"].RangeIndex) and len(index) > 1:
            return range(index.start, index.start + len(index) * index.step, index.step)
        keys = _keys_of(index)
        if len(keys) > 1 and type(keys[0]) is type(keys[1]) is int and keys[0] != keys[1]:
            step = keys[1] - keys[0]
            even = range(keys[0], keys[0] + len(keys) * step, step)
            if keys[-1] == even[-1] and keys == list(even):
                return even
        return keys

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Labels):
            return NotImplemented
        ours, theirs = self._index, other._index
        are_alike = ours is not None and theirs is not None and ours.dtype == theirs.dtype
        return (are_alike and ours.equals(theirs)) or self.keys == other.keys

    def __getstate__(self) -> dict[str, Any]:
        return {"_index": None, "keys": self.keys}


class _Axis(NamedTuple):
    """One axis of a leaf. `names` has its name or None, or one for each level of a MultiIndex."""

    names: tuple[Hashable, ...]
    labels: _Labels | None


class Meaning(NamedTuple):
    """The labels and the unit of one leaf.

    `unit` is None for pure numbers. `stated_unit` is the attribute "units" of an xarray or a store,
    which is only text, and which arithmetic may drop.
    """

    axes: tuple[_Axis, ...] = ()
    unit: Unit | None = None
    stated_unit: str | None = None
    is_of_out: bool = False  # whether the leaf is an output

    @property
    def has_labels(self) -> bool:
        """Whether some axis has labels other than its positions."""
        keys = [axis.labels.keys for axis in self.axes if axis.labels is not None]
        return any(own != range(len(own)) and own not in ([], [0]) for own in keys)

    def as_out(self) -> "Meaning":
        """The same meaning, marked as an output's."""
        return self._replace(is_of_out=True)

    def digest_text(self) -> str:
        """A short string that is equal for equal meanings, in any process."""
        axes = [(axis.names, axis.labels and axis.labels.keys) for axis in self.axes]
        text = ascii((axes, self.unit and self.unit.definition, self.stated_unit, self.is_of_out))
        return blake2b(text.encode(), digest_size=16).hexdigest()


class Labelled:
    """A NumPy array with a meaning. It stands for another library's array, in any process."""

    def __init__(self, array: NDArray[Any], meaning: Meaning) -> None:
        self.array, self.meaning = array, meaning

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self.array, dtype, copy=copy)


def meaning_of(value: Any) -> Meaning | None:
    """Return the meaning of a leaf, or None if it has no labels, named dimensions or unit."""
    family = family_of(value)
    if family is None:
        return value.meaning if type(value) is Labelled else None
    if family in ("frame", "series"):
        return Meaning(tuple(map(_axis_of, value.axes)))
    if family == "xarray":
        axes = tuple(_dimension_of(value, name) for name in value.dims)
        stated = value.attrs.get("units")
        return Meaning(axes, unit_of(value.data), None if stated is None else str(stated))
    if family == "dask" and family_of(value._meta) in ("frame", "series"):
        return meaning_of(value.compute())
    if family in ("netcdf", "store"):
        axes = tuple(_Axis((name,), None) for name in getattr(value, "dimensions", ()))
        stated = getattr(value, "units", None) if family == "netcdf" else value.attrs.get("units")
        text = stated.decode(errors="replace") if isinstance(stated, bytes) else stated
        return Meaning(axes, None, text and str(text)) if axes or text else None
    unit = unit_of(value)
    return None if unit is None else Meaning(unit=unit)


def unit_in(value: Any) -> Unit | None:
    """The unit of a leaf, whatever else it has. Unlike `meaning_of`, this reads no labels."""
    if type(value) is Labelled:
        return value.meaning.unit
    return unit_of(value.data if family_of(value) == "xarray" else value)


def refuse_unit(value: Any, name: str, holder: str) -> None:
    """Refuse a quantity, where `holder` would keep only its numbers."""
    if type(value) is not np.ndarray and (unit := unit_in(value)) is not None:
        raise InvalidArgumentError(
            f"{name} has the unit {quoted(unit.text)}, which {holder} would lose; pass its bare "
            "numbers, as .to_value(unit) or .m_as(unit) gives them"
        )


def _axis_of(index: Any) -> _Axis:
    return _Axis(tuple(map(_key_of, index.names)), _Labels(index))


def _dimension_of(array: Any, name: Hashable) -> _Axis:
    if name not in getattr(array, "coords", ()) or array.coords[name].dims != (name,):
        return _Axis((_key_of(name),), None)
    return _axis_of(array.coords[name].to_index())


def _keys_of(index: Any) -> list[Any]:
    if index.nlevels > 1:
        levels = [_keys_of(index.get_level_values(level)) for level in range(index.nlevels)]
        return list(zip(*levels, strict=True))
    if isinstance(index, sys.modules["pandas"].DatetimeIndex):
        times = index if index.tz is None else index.tz_convert(None)
        keys: list[Any] = _time_keys(times.to_numpy(), index.tz).tolist()
        return [None if key == "NaT" else key for key in keys] if index.hasnans else keys
    return [label if type(label) in (str, int) else _key_of(label) for label in index.tolist()]


def _time_keys(times: Any, zone: object) -> Any:
    """The shortest text of each time, so that neither resolution nor zone tells two apart."""
    return np.datetime_as_string(times, "auto", "naive" if zone is None else "UTC")


def _key_of(label: Any) -> Hashable:
    """A built-in value that stands for a label. All kinds of missing label are None."""
    pandas = sys.modules["pandas"]
    if isinstance(label, str):
        return str.__str__(label)  # `str` would give an enum's name
    if isinstance(label, tuple):
        return tuple(map(_key_of, label))
    if isinstance(label, frozenset):
        return f"{{{', '.join(sorted(repr(_key_of(part)) for part in label))}}}"
    if pandas.isna(label) is True:
        return None
    if isinstance(label, float | np.floating):
        return int(label) if label.is_integer() else float(label)
    if isinstance(label, Integral | np.bool_):
        return int(label)
    if isinstance(label, datetime.date | np.datetime64):
        time = pandas.Timestamp(label)
        return str(_time_keys(time.to_datetime64(), time.tz))
    if isinstance(label, pandas.Interval):
        return (_key_of(label.left), _key_of(label.right), label.closed)
    return repr(label)


def compare(
    meanings: Sequence[Meaning | None],
    names: Callable[[int], str],
    *,
    joined_axes: tuple[int, ...] = (),
    product: bool = False,
) -> Unit | None:
    """Refuse corresponding leaves that cannot be combined by position, or give the result's unit.

    None stands for a bare array, which fits any labels and is a pure number. So the caller leaves
    out the leaves that bring no values: absent ones, empty pieces and those of weight 0.
    `names` gives the name of the leaf at a position in `meanings`.
    """
    known = {number: meaning for number, meaning in enumerate(meanings) if meaning is not None}
    if not known:
        return None
    units = {number: None if m is None else m.unit for number, m in enumerate(meanings)}
    if product:
        outs = {number: meaning.unit for number, meaning in known.items() if meaning.is_of_out}
        factors = [unit for number, unit in units.items() if number not in outs]
        units = {-1: product_of(factors), **outs}
    else:
        stated = {n: m.stated_unit for n, m in known.items() if m.stated_unit is not None}
        _compare_units({n: Unit(text, text) for n, text in stated.items()}, names)
    _compare_units(units, lambda number: "the product" if number < 0 else names(number))
    axes = {number: meaning.axes for number, meaning in known.items() if meaning.axes}
    ndims = set(map(len, axes.values()))
    if len(axes) > 1 and len(ndims) == 1:  # The caller refuses shapes that differ.
        _compare_dimensions(axes, names, joined_axes)
        for axis in range(ndim := ndims.pop()):
            if axis not in joined_axes and axis - ndim not in joined_axes:
                labels = {n: found for n, own in axes.items() if (found := own[axis].labels)}
                _compare_labels(labels, names, axis)
    return next(iter(units.values()))


def _compare_units(units: dict[int, Unit | None], names: Callable[[int], str]) -> None:
    def describe(number: int) -> str:
        unit = units[number]
        return "no unit" if unit is None else f"the unit {quoted(unit.text)}"

    first = next(iter(units), 0)
    for number, unit in units.items():
        if unit != units[first]:
            raise InvalidArgumentError(
                f"{names(number)} has {describe(number)}, but {names(first)} has "
                f"{describe(first)}; convert them to the same units first, as with .to()"
            )


def _compare_dimensions(
    axes: dict[int, tuple[_Axis, ...]], names: Callable[[int], str], joined_axes: tuple[int, ...]
) -> None:
    """Refuse names that differ. One that has only moved is reported first, with its own remedy."""
    axes_by_name: dict[Hashable, tuple[int, list[int]]] = {}
    first_named: dict[int, int] = {}
    renamed = None
    for number, own in axes.items():
        for axis, (levels, _) in enumerate(own):
            named = [name for name in levels if name is not None]
            if not named:
                continue
            for name in named:
                places = [place for place, each in enumerate(own) if name in each.names]
                other, expected = axes_by_name.setdefault(name, (number, places))
                if set(places).isdisjoint(expected):
                    raise InvalidArgumentError(
                        f"the dimension {quoted(name)} is axis {axis} of {names(number)}, but axis "
                        f"{expected[0]} of {names(other)}; use .transpose() to give them one order"
                    )
            other = first_named.setdefault(axis, number)
            theirs = axes[other][axis].names
            if levels == theirs:
                continue
            difference = (
                f"axis {axis} is named {', '.join(map(repr, levels))} in {names(number)}, "
                f"but {', '.join(map(repr, theirs))} in {names(other)}"
            )
            if not any(
                name in theirs and theirs.index(name) != levels.index(name) for name in named
            ):
                renamed = renamed or difference
            elif axis not in joined_axes:
                raise InvalidArgumentError(f"{difference}; use .reorder_levels() on one of them")
    if renamed:
        raise InvalidArgumentError(f"{renamed}; rename one, or {_BY_POSITION}")


def _compare_labels(labels: dict[int, _Labels], names: Callable[[int], str], axis: int) -> None:
    first = next(iter(labels), 0)
    others = [number for number, own in labels.items() if number != first and own != labels[first]]
    if not others:
        return
    seen: dict[Hashable, tuple[int, list[int]]] = {}
    for number in (first, *others):
        positions: dict[Hashable, list[int]] = {}
        for position, key in enumerate(labels[number].keys):
            positions.setdefault(key, []).append(position)
        for key, own in positions.items():
            other, expected = seen.setdefault(key, (number, own))
            if own != expected:
                raise InvalidArgumentError(
                    f"the label {quoted(key)} on axis {axis} is at {_listed(own)} in "
                    f"{names(number)}, but at {_listed(expected)} in {names(other)}; "
                    f"align them first, as with .reindex() or .sort_index(), or {_BY_POSITION}"
                )
    ours, theirs = labels[others[0]].keys, labels[first].keys
    if len(ours) != len(theirs):  # The caller refuses shapes that differ.
        return
    at = next(position for position, key in enumerate(ours) if key != theirs[position])
    raise InvalidArgumentError(
        f"position {at} on axis {axis} has the label {quoted(ours[at])} in {names(others[0])}, "
        f"but {quoted(theirs[at])} in {names(first)}; align them first, as with .reindex(), "
        f"or {_BY_POSITION}"
    )


def _listed(positions: list[int]) -> str:
    if len(positions) == 1:
        return f"position {positions[0]}"
    return f"positions {', '.join(map(str, positions[:8]))}{', ...' * (len(positions) > 8)}"

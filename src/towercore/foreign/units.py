"""The units of astropy's and pint's quantities: compared, multiplied, and given to new arrays."""

import functools
import importlib
import operator
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from towercore.errors import InvalidArgumentError
from towercore.foreign.bare import family_of

_Powers = tuple[tuple[str, float], ...]

# The class of the last pint quantity that was seen. A unit from another process joins its registry.
_latest_pint_class: list[Any] = []


class Unit:
    """A unit, and its `text` for messages. Two are equal if their `definition` in base units is."""

    def __init__(self, definition: str, text: str) -> None:
        self.definition, self.text = definition, text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Unit) and self.definition == other.definition

    def __hash__(self) -> int:
        return hash(self.definition)

    def attach(self, array: NDArray[Any]) -> Any:
        """A quantity that shares the array's memory."""
        raise NotImplementedError

    def differs_from(self, text: str) -> bool:
        """Whether the text, as this unit's library reads it, names another unit."""
        one = self.attach(np.ones(()))
        try:
            return unit_of(type(one)(1.0, text)) != self
        except Exception:  # Each library has errors of its own for text that it cannot read.
            return False


class _AstropyUnit(Unit):
    def __init__(self, definition: str, text: str, unit: Any) -> None:
        super().__init__(definition, text)
        self.unit = unit

    def attach(self, array: NDArray[Any]) -> Any:
        quantity = importlib.import_module("astropy.units").Quantity
        return quantity(array, self.unit, array.dtype, copy=False, subok=True)


class _TableUnits(Unit):
    """The units of the columns of an astropy table, whose class is `kind`."""

    def __init__(self, definition: str, text: str, kind: type, units: dict[str, Any]) -> None:
        super().__init__(definition, text)
        self.kind, self.units = kind, units

    def attach(self, array: NDArray[Any]) -> Any:
        return self.kind(array.reshape(-1), units=self.units, copy=False)


class _PintUnit(Unit):
    """`kind` is the class of its registry's quantities, or None if it is from another process."""

    def __init__(self, definition: str, text: str, powers: _Powers, kind: Any) -> None:
        super().__init__(definition, text)
        self.powers, self.kind = powers, kind

    def attach(self, array: NDArray[Any]) -> Any:
        kind = self.kind or next(iter(_latest_pint_class), None)
        kind = kind or importlib.import_module("pint").get_application_registry().Quantity
        return kind.from_tuple((array, self.powers))

    def __reduce__(self) -> tuple[Any, ...]:
        return _PintUnit, (self.definition, self.text, self.powers, None)


def attached(array: Any, unit: Unit | None) -> Any:
    """The array as a quantity of `unit`, or as it is if that is None."""
    return array if unit is None else unit.attach(array)


def product_of(units: Sequence[Unit | None]) -> Unit | None:
    """The unit of a product. None stands for a pure number."""
    quantities = [unit.attach(np.ones(())) for unit in units if unit is not None]
    if len(set(map(family_of, quantities))) > 1:
        raise InvalidArgumentError("the units of astropy and of pint cannot be multiplied")
    try:
        return unit_of(functools.reduce(operator.mul, quantities, 1))
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"the units cannot be multiplied: {error}") from error


def unit_of(value: Any) -> Unit | None:
    """The unit of a quantity, or None for a pure number or any other value."""
    family = family_of(value) or ""
    if family == "pint":
        kind: type = type(value)
        _latest_pint_class[:] = [kind]
        return _pint_unit(kind, value.to_tuple()[1])
    if family == "dask":  # `_meta` is an empty example of its chunks.
        return unit_of(value._meta)
    if family == "numpy masked":  # astropy's MaskedColumn is one, and others may wrap a quantity.
        return _astropy_unit(value if hasattr(value, "unit") else value.data)
    if family == "astropy table":
        units = {name: _astropy_unit(value.columns[name]) for name in value.colnames}
        known = {name: unit for name, unit in units.items() if unit is not None}
        definition = repr({name: unit.definition for name, unit in known.items()})
        text = ", ".join(f"{name}: {unit.text}" for name, unit in known.items())
        kind = type(getattr(value, "table", value))  # A row refers to its table.
        own = {name: unit.unit for name, unit in known.items()}
        return _TableUnits(definition, text, kind, own) if known else None
    return _astropy_unit(value) if family.startswith("astropy") else None


def _astropy_unit(value: Any) -> _AstropyUnit | None:
    unit = getattr(value, "unit", None)
    if unit is None:
        return None
    if not isinstance(unit, sys.modules["astropy.units"].UnitBase):  # logarithmic or structured
        return _AstropyUnit(str(unit), str(unit), unit)
    base = unit.decompose()
    powers = [(part.name, power) for part, power in zip(base.bases, base.powers, strict=True)]
    definition = _definition(0, base.scale, powers)
    return _AstropyUnit(definition, str(unit), unit) if definition else None


@functools.lru_cache(256)
def _pint_unit(kind: Any, powers: _Powers) -> Unit | None:
    zero, one = (kind.from_tuple((magnitude, powers)) for magnitude in (0, 1))
    scale, root_powers = one.to_root_units().to_tuple()
    definition = _definition(zero.to_root_units().magnitude, scale, root_powers)
    return _PintUnit(definition, str(one.units), powers, kind) if definition else None


def _definition(zero: float, one: float, powers: Sequence[tuple[str, float]]) -> str:
    """What 0 and 1 of a unit are in base units, or "" for a pure number.

    Twelve digits hide rounding errors.
    """
    bases = sorted((name, float(power)) for name, power in powers)
    definition = f"{float(zero):.12g} {float(one):.12g} {bases}"
    return "" if definition == "0 1 []" else definition

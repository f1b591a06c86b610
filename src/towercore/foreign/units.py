"""The units of astropy's and pint's quantities: compared, multiplied, and given to new arrays."""

import dataclasses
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

_latest_pint_class: list[Any] = []


@dataclasses.dataclass(frozen=True, eq=False)
class Unit:
    """Units are equal if their definitions are, as a newton's and kg m / s2's."""

    definition: str
    text: str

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


@dataclasses.dataclass(frozen=True, eq=False)
class _AstropyUnit(Unit):
    unit: Any

    def attach(self, array: NDArray[Any]) -> Any:
        quantity = importlib.import_module("astropy.units").Quantity
        return quantity(array, self.unit, array.dtype, copy=False, subok=True)


@dataclasses.dataclass(frozen=True, eq=False)
class _TableUnits(Unit):
    kind: type
    units: dict[str, Any]

    def attach(self, array: NDArray[Any]) -> Any:
        return self.kind(array.reshape(-1), units=self.units, copy=False)


@dataclasses.dataclass(frozen=True, eq=False)
class _PintUnit(Unit):
    powers: tuple[tuple[str, float], ...]
    kind: Any  # Each registry has a class of its own. It is None for a unit from another process.

    def attach(self, array: NDArray[Any]) -> Any:
        kind = self.kind or next(iter(_latest_pint_class), None)
        kind = kind or importlib.import_module("pint").get_application_registry().Quantity
        return kind.from_tuple((array, self.powers))

    def __reduce__(self) -> tuple[Any, ...]:
        return _PintUnit, (self.definition, self.text, self.powers, None)


def attached(array: Any, unit: Unit | None) -> Any:
    return array if unit is None else unit.attach(array)


def product_of(units: Sequence[Unit | None]) -> Unit | None:
    quantities = [unit.attach(np.ones(())) for unit in units if unit is not None]
    if len(set(map(family_of, quantities))) > 1:
        raise InvalidArgumentError("the units of astropy and of pint cannot be multiplied")
    try:
        return unit_of(functools.reduce(operator.mul, quantities, 1))
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"the units cannot be multiplied: {error}") from error


def unit_of(value: Any) -> Unit | None:
    """None for a pure number, and for anything that is no quantity."""
    family = family_of(value) or ""
    if family == "pint":
        kind: type = type(value)
        _latest_pint_class[:] = [kind]
        return _pint_unit(kind, value.to_tuple()[1])
    if family == "dask":  # which has an empty example of its chunks
        return unit_of(value._meta)
    if family == "numpy masked":  # astropy's MaskedColumn is one, and others may wrap a quantity.
        return _astropy_unit(value if hasattr(value, "unit") else value.data)
    if family == "astropy table":
        units = {name: _astropy_unit(value.columns[name]) for name in value.colnames}
        known = {name: unit for name, unit in units.items() if unit is not None}
        definition = repr({name: unit.definition for name, unit in known.items()})
        text = ", ".join(f"{name}: {unit.text}" for name, unit in known.items())
        kind = type(getattr(value, "table", value))  # which a row has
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
def _pint_unit(kind: Any, powers: tuple[tuple[str, float], ...]) -> Unit | None:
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

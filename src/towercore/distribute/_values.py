"""`PerDevice`, which holds a value for each tower, and how it is unwrapped in arguments."""

import math
from collections.abc import Iterable
from typing import Any, Generic, NoReturn, Self, TypeVar, cast

from towercore import _migration
from towercore._kernels.arrays import Search, children_of, container_kind, with_children
from towercore._quoting import quoted
from towercore.devices._device import Device
from towercore.devices._scope import resolve
from towercore.distribute._origins import Origin
from towercore.errors import InvalidArgumentError

_T = TypeVar("_T")


class PerDevice(Generic[_T]):
    """One value for each of this process's towers.

    Wherever it stands in the arguments of `for_each_tower`, each tower gets its own value. It is
    not iterable: use `values` for the towers' values, and `unzip` for the parts of each.

    Parameters
    ----------
    values : iterable
        One for each tower, in order.
    devices : iterable of str or Device, optional
        Each value's device. This only labels the values, and does not move them.
    tower_ids : iterable of int, optional
        0, 1, 2 and so on by default. These too are only labels.

    Examples
    --------
    >>> losses, counts = tc.PerDevice([(0.5, 3), (0.25, 2)]).unzip()
    >>> counts.values
    (3, 2)
    """

    __slots__ = ("_devices", "_origin", "_tower_ids", "_values")

    _origin: Origin | None  # None unless a strategy made it

    def __init__(
        self,
        values: Iterable[_T],
        devices: Iterable[str | Device] | None = None,
        tower_ids: Iterable[int] | None = None,
    ) -> None:
        if not isinstance(values, Iterable) or isinstance(values, PerDevice):
            raise InvalidArgumentError(
                f"values: expected a value for each tower, got a {type(values).__name__}"
            )
        self._values, self._origin = tuple(values), None
        self._devices = () if devices is None else tuple(_as_device(d) for d in devices)
        self._tower_ids = tuple(range(len(self._values)) if tower_ids is None else tower_ids)
        count = len(self._values)
        if not count or len(self._tower_ids) != count or len(self._devices) not in (0, count):
            raise InvalidArgumentError(
                f"expected one or more values with a device and a tower id each, got {count} "
                f"values, {len(self._devices)} devices and {len(self._tower_ids)} tower ids"
            )

    @classmethod
    def _of(
        cls,
        values: Iterable[_T],
        devices: tuple[Device, ...],
        tower_ids: tuple[int, ...],
        origin: Origin | None = None,
    ) -> Self:
        """Make one from arguments that need no checks."""
        self = cls.__new__(cls)
        self._values, self._devices, self._tower_ids = tuple(values), devices, tower_ids
        self._origin = origin
        return self

    def __getstate__(self) -> Any:
        """The origin is stored as a plain tuple, without its outline, which holds for one job."""
        in_dict, in_slots = cast(tuple[Any, dict[str, Any]], super().__getstate__())
        origin = in_slots.pop("_origin")
        return in_dict, {**in_slots, "_origin": origin and (*origin._replace(outline=None),)}

    def __setstate__(self, state: Any) -> None:
        _migration.restore(self, state, _migration.per_device)
        self._origin = self._origin and Origin(*self._origin)

    @property
    def values(self) -> tuple[_T, ...]:
        """The values, in order of tower."""
        return self._values

    @property
    def devices(self) -> tuple[Device, ...]:
        """Each value's device. It is empty if none were given."""
        return self._devices

    @property
    def tower_ids(self) -> tuple[int, ...]:
        """The id of each value's tower."""
        return self._tower_ids

    def unzip(self) -> Any:
        """Turn the towers' tuples, lists, dicts or dataclasses into one that holds `PerDevice`s.

        It goes one level deep, and all towers must have the same keys or length.
        """
        rows: list[dict[Any, Any]] = []
        for tower, value in zip(self._tower_ids, self._values, strict=True):
            if not container_kind(value):
                raise InvalidArgumentError(
                    f"tower {tower}: expected a tuple, list, dict or dataclass to unzip, "
                    f"got a {type(value).__name__}"
                )
            rows.append(children_of(value))
            if rows[-1].keys() != rows[0].keys():
                raise InvalidArgumentError(
                    f"tower {tower}: expected the items {quoted(list(rows[0]))}, "
                    f"got {quoted(list(rows[-1]))}"
                )
        columns = [self._column(key, [row[key] for row in rows]) for key in rows[0]]
        return with_children(self._values[0], columns)

    def _column(self, key: Any, values: list[Any]) -> Self:
        origin = self._origin
        if origin is not None and origin.differs:
            origin = origin._replace(path=(*origin.path, key))
        return self._of(values, self._devices, self._tower_ids, origin)

    def __iter__(self) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} is not iterable: use .unzip() for the parts of each tower's "
            "result, or .values for the towers"
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({dict(zip(self._tower_ids, self._values, strict=True))})"


class Mirrored(PerDevice[_T]):
    """A `PerDevice` whose values are all equal, such as `strategy.broadcast` returns.

    `fetch` takes the first value without comparing them.
    """

    __slots__ = ()


def _as_device(name: str | Device) -> Device:
    device = resolve(name)
    if device is None:
        raise InvalidArgumentError("devices: expected a device, got ''")
    return device


_search = Search(PerDevice)


def _origin_by_sizes(value: PerDevice[Any]) -> Origin | None:
    """The origin of arrays that a user has cut, with their sizes in place of lengths.

    Each tower's array may stand alone, or first in a tuple or a dict. Other values have no origin.
    """
    sizes = []
    for part in value._values:
        if type(part) in (tuple, dict):
            part = next(iter(part.values() if type(part) is dict else part), None)
        if not isinstance(shape := getattr(part, "shape", None), tuple) or None in shape:
            return None
        sizes.append(math.prod(shape))
    return Origin(frozenset([tuple(sizes)]))


def origins_of(values: list[PerDevice[Any]]) -> list[Origin]:
    """The origins of those values that have one."""
    return [origin for value in values if (origin := value._origin or _origin_by_sizes(value))]


def unwrap(node: Any, num_towers: int, met: list[PerDevice[Any]] | None = None) -> list[Any]:
    """What each tower sees of `node`. A container with no `PerDevice` in it is shared.

    Each `PerDevice` is added to `met`.
    """
    if isinstance(node, PerDevice):
        if len(node._values) != num_towers:
            raise InvalidArgumentError(
                f"expected a PerDevice of {num_towers} values, one for each tower, "
                f"got {len(node._values)}"
            )
        if met is not None:
            met.append(node)
        return list(node._values)
    found = _search.run(node)
    if found is None:
        return [node] * num_towers
    columns = [unwrap(value, num_towers, met) for value in found.instances]
    return found.replaced(columns, num_towers)

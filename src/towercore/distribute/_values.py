"""Values that differ from tower to tower."""

from collections.abc import Iterable, Mapping
from typing import Any, Generic, NoReturn, Self, TypeVar

from towercore._kernels.runtime.search import Search
from towercore._quoting import quoted
from towercore.devices._device import Device
from towercore.devices._scope import resolve
from towercore.distribute._outline import Outline
from towercore.errors import InvalidArgumentError

_T = TypeVar("_T")


class PerDevice(Generic[_T]):
    """One value for each of this process's towers.

    Wherever it stands in the arguments of `for_each_tower`, each tower gets its own value.

    Parameters
    ----------
    values : iterable
    devices : iterable of str or Device, optional
    tower_ids : iterable of int, optional
        0, 1, 2 and so on by default.

    Examples
    --------
    >>> losses, counts = tc.PerDevice([(0.5, 3), (0.25, 2)]).unzip()
    >>> counts.values
    (3, 2)
    """

    __slots__ = ("_devices", "_outline", "_tower_ids", "_values")

    # Of the global batch that the values were cut from. It is unset unless ranks must compare it.
    _outline: Outline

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
        self._values = tuple(values)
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
        cls, values: Iterable[_T], devices: tuple[Device, ...], tower_ids: tuple[int, ...]
    ) -> Self:
        """Without checks."""
        self = cls.__new__(cls)
        self._values, self._devices, self._tower_ids = tuple(values), devices, tower_ids
        return self

    @property
    def values(self) -> tuple[_T, ...]:
        """The values, in order of tower."""
        return self._values

    @property
    def devices(self) -> tuple[Device, ...]:
        """Each value's device."""
        return self._devices

    @property
    def tower_ids(self) -> tuple[int, ...]:
        """Each value's tower."""
        return self._tower_ids

    def unzip(self) -> Any:
        """Turn per-tower tuples, lists or dicts into one such container of per-tower values."""
        first: Any = self._values[0]
        for tower, value in zip(self._tower_ids, self._values, strict=True):
            if not isinstance(value, tuple | list | Mapping):
                raise InvalidArgumentError(
                    f"tower {tower}: expected a tuple, list or dict to unzip, "
                    f"got a {type(value).__name__}"
                )
            if _keys(value) != _keys(first):
                raise InvalidArgumentError(
                    f"tower {tower}: expected the items {quoted(list(_keys(first)))}, "
                    f"got {quoted(list(_keys(value)))}"
                )
        values: tuple[Any, ...] = self._values
        columns = [
            self._of([value[key] for value in values], self._devices, self._tower_ids)
            for key in _keys(first)
        ]
        for column in columns if hasattr(self, "_outline") else ():
            column._outline = self._outline
        return _like(first, columns)

    def __iter__(self) -> NoReturn:
        raise TypeError(
            f"{type(self).__name__} is not iterable: use .unzip() for the parts of each tower's "
            "result, or .values for the towers"
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({dict(zip(self._tower_ids, self._values, strict=True))})"


class Mirrored(PerDevice[_T]):
    """A `PerDevice` whose values are all equal."""

    __slots__ = ()


def _as_device(name: str | Device) -> Device:
    device = resolve(name)
    if device is None:
        raise InvalidArgumentError("devices: expected a device, got ''")
    return device


def _keys(node: Any) -> Any:
    return node.keys() if isinstance(node, Mapping) else range(len(node))


def _like(node: Any, children: list[Any]) -> Any:
    if isinstance(node, Mapping):
        return dict(zip(node, children, strict=True))
    if isinstance(node, list):
        return children
    return node._make(children) if hasattr(node, "_make") else tuple(children)


_search = Search(PerDevice, Mapping)


def unwrap(node: Any, num_towers: int, outlines: list[Outline] | None = None) -> list[Any]:
    """What each tower sees of `node`. A container with no `PerDevice` in it is shared.

    The outlines of the global batches among the values are added to `outlines`.
    """
    if isinstance(node, PerDevice):
        if len(node._values) != num_towers:
            raise InvalidArgumentError(
                f"expected a PerDevice of {num_towers} values, one for each tower, "
                f"got {len(node._values)}"
            )
        if outlines is not None and (outline := getattr(node, "_outline", None)):
            outlines.append(outline)
        return list(node.values)
    found = _search.run(node)
    if found is None:
        return [node] * num_towers
    columns = [unwrap(value, num_towers, outlines) for value in found.instances]
    return found.replaced(columns, num_towers)

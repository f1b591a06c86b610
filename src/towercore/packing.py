"""Packing many small arrays into a few large ones, and back."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from towercore import _checks
from towercore._kernels.arrays import (
    PackInformation,
    pack_grouped,
    pack_tree,
    unpack_grouped,
    unpack_tree,
)

__all__ = ["AggregateSmallTensorsPacker", "PackInformation", "Packer", "pack", "unpack"]

Grouped = Sequence[Sequence[Any]]


class Packer(ABC):
    """Regroups each device's values before a reduction, and restores them after it.

    A subclass must treat all devices alike, so that reducing the packed values position by position
    and then unpacking equals reducing the values.

    Examples
    --------
    >>> class Reversed(tc.Packer):
    ...     def pack(self, grouped, out=None):
    ...         return [values[::-1] for values in grouped], None
    ...     def unpack(self, packed, info, out=None):
    ...         return [values[::-1] for values in packed]
    >>> Reversed().pack([[1, 2]])
    ([[2, 1]], None)
    """

    __slots__ = ()

    @property
    def _packs_in_transit(self) -> bool:
        """Whether `pack` and `unpack` are the built-in ones.

        Those only lay values end to end, which the link between ranks does anyway as it sends them.
        """
        own = AggregateSmallTensorsPacker
        methods = getattr(self.pack, "__func__", None), getattr(self.unpack, "__func__", None)
        return methods == (own.pack, own.unpack)

    @abstractmethod
    def pack(self, grouped: Grouped, out: Grouped | None = None) -> tuple[list[list[Any]], Any]:
        """Regroup ``grouped[device][value]``, and return ``(packed, info)``.

        `packed` has a list of arrays for each device, and `info` is whatever `unpack` needs. `out`,
        if given, is shaped like `packed`, and is where to write it.
        """

    @abstractmethod
    def unpack(self, packed: Grouped, info: Any, out: Grouped | None = None) -> list[list[Any]]:
        """Undo `pack`, for any number of devices, and return a list of values for each.

        `out`, if given, is shaped like the result, and is where to write it.
        """


class AggregateSmallTensorsPacker(Packer):
    """Concatenates small values of one dtype into 1-D aggregates.

    Small values of one dtype go, in order, into aggregates of at most `max_groups` values. The
    other values are not copied. So reducing the packed lists in place changes the large values at
    once, and the small ones only when they are unpacked into `out`.

    Parameters
    ----------
    max_bytes : int
        A value is small if its ``nbytes`` is at most this.
    max_groups : int
        The most values in one aggregate.

    Examples
    --------
    >>> packer = tc.AggregateSmallTensorsPacker(max_bytes=16)
    >>> packed, info = packer.pack([[np.ones(2), np.zeros(3), np.full(1, 2.0)]])
    >>> packed
    [[array([1., 1., 2.]), array([0., 0., 0.])]]
    >>> packer.unpack(packed, info)
    [[array([1., 1.]), array([0., 0., 0.]), array([2.])]]
    """

    def __init__(self, max_bytes: int = 1 << 20, max_groups: int = 16) -> None:
        self._max_bytes = _checks.at_least(max_bytes, 1, "max_bytes")
        self._max_groups = _checks.at_least(max_groups, 1, "max_groups")

    @property
    def max_bytes(self) -> int:
        """The size of the largest value that is aggregated."""
        return self._max_bytes

    @property
    def max_groups(self) -> int:
        """The most values in one aggregate."""
        return self._max_groups

    def pack(
        self, grouped: Grouped, out: Grouped | None = None
    ) -> tuple[list[list[Any]], PackInformation | None]:
        """Aggregate each device's small values.

        Parameters
        ----------
        grouped : list of lists
            ``grouped[device][value]``. Devices must agree in the number of values, and in their
            shapes and dtypes.
        out : list of lists, optional
            Shaped like `packed`, such as that of an earlier call.

        Returns
        -------
        packed : list of lists
            For each device, the aggregates come first. The other values follow as the same objects:
            large ones, a small one that would be alone in its aggregate, ``None`` and
            `IndexedSlices`.
        info : PackInformation or None
            ``None`` if nothing was aggregated.
        """
        return pack_grouped(grouped, self._max_bytes, self._max_groups, out)

    def unpack(
        self, packed: Grouped, info: PackInformation | None, out: Grouped | None = None
    ) -> list[list[Any]]:
        """Undo `pack`, for any number of devices.

        Parameters
        ----------
        packed : list of lists
            Shaped like what `pack` returned. It may have fewer devices, such as only the result of
            a `reduce`.
        info : PackInformation or None
            What `pack` returned. With ``None`` the values come back as they are, and an aggregate
            that `pack` allocated is refused.
        out : list of lists, optional
            Where to copy the values, such as the `grouped` that was packed.

        Returns
        -------
        list of lists
            `out`, or else each device's values in their first order, where those that were
            aggregated are views of the aggregates.
        """
        return unpack_grouped(packed, info, out)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(max_bytes={self._max_bytes}, max_groups={self._max_groups})"


def pack(tree: Any, out: Any = None) -> tuple[list[NDArray[Any]], PackInformation]:
    """Concatenate a tree's leaves, each in C order, into one 1-D buffer for each dtype.

    Parameters
    ----------
    tree : tree of arrays
        A mapping's leaves are taken in the order of its sorted keys. ``None`` takes no room, and an
        `IndexedSlices` is packed as its indices and its values.
    out : list of arrays, optional
        The buffers to fill, such as those of an earlier call.

    Returns
    -------
    buffers : list of arrays
        In the order in which their dtypes first appear. The two byte orders of a type get a buffer
        each.
    info : PackInformation
        What `unpack` needs.

    Examples
    --------
    >>> buffers, info = tc.pack({"w": np.eye(2), "b": np.full(1, 5.0)})
    >>> buffers
    [array([5., 1., 0., 0., 1.])]
    """
    return pack_tree(tree, out)


def unpack(buffers: Any, info: PackInformation, out: Any = None) -> Any:
    """Undo `pack`, and return the tree.

    Parameters
    ----------
    buffers : list of arrays
        Shaped like those that `pack` returned. A single buffer needs no list.
    info : PackInformation
        What `pack` returned for this tree, or for any with the same structure, shapes and dtypes.
    out : tree of arrays, optional
        Where to copy the values.

    Returns
    -------
    tree
        `out`, or else views into `buffers`, so that writing to a leaf fills its buffer.

    Examples
    --------
    >>> buffers, info = tc.pack({"w": np.zeros(2), "b": np.zeros(1)})
    >>> tc.unpack(buffers, info)["w"][:] = 7
    >>> buffers
    [array([0., 7., 7.])]
    """
    return unpack_tree(buffers, info, out)

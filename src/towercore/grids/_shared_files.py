"""Helps `ShardedArray.store` write to a file that the ranks share, each cell from one tower."""

import os
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays import native
from towercore.devices._mappings import mapped_file
from towercore.distribute._group import Group
from towercore.errors import InvalidArgumentError
from towercore.foreign.bare import family_of
from towercore.grids._geometry import Region, region_of
from towercore.grids._storage import Storage, pieces

_REMEDY = "give a memmap or a Zarr array that all ranks share, or use gather(out)"


def shared_place(storage: Storage, group: Group) -> str:
    """Describe where `out` is, in words that are equal on ranks that share it. Refuse an `out` that
    ranks cannot share."""
    if group.link is None or 0 in storage.shape:
        return ""
    if storage.array is not None:
        file = mapped_file(storage.array)
        if file is None or not file.is_shared:
            raise InvalidArgumentError(f"out is in the memory of one rank; {_REMEDY}")
        # Each host has its own numbers for a file.
        name = os.path.basename(file.path or "") if group.link.num_hosts > 1 else file.identity
        return f"the file {name} at {file.offset}, strides={storage.array.strides}"
    place = str(getattr(storage.value, "store_path", ""))
    if "memory://" in place:
        raise InvalidArgumentError(f"out is in the memory of one rank; {_REMEDY}")
    if "zip://" in place or (family_of(storage.value) is not None and not place):
        kind = "zip file" if place else type(storage.value).__name__
        raise InvalidArgumentError(f"out is a {kind}, which only one process can write; {_REMEDY}")
    if place.startswith("file://"):
        place = os.path.realpath(place.removeprefix("file://"))
    return f"{place}, chunks={storage.chunks}"


class Writer:
    """Writes one rank's pieces.

    Nothing shows beforehand whether the ranks share a store of the user's own class. So each rank
    notes one cell that it changes, and `finish` checks that all ranks see those changes.
    """

    def __init__(self, storage: Storage, group: Group) -> None:
        self._storage, self._group = storage, group
        is_known = storage.array is not None or family_of(storage.value) is not None
        self._must_check = group.link is not None and not is_known
        self._changed: list[tuple[Region, bytes]] = []

    def write(self, region: Region, values: NDArray[Any]) -> None:
        if self._must_check and not self._changed and values.size:
            old, new = (_items(each) for each in (self._storage.read(region), values))
            for first in np.flatnonzero(old != new)[:1]:
                place = zip(region, np.unravel_index(first, values.shape), strict=True)
                cell = tuple(slice(span.start + at, span.start + at + 1) for span, at in place)
                self._changed.append((cell, new[first].tobytes()))
        self._storage.write(region, values)

    def finish(self) -> None:
        link, owner = self._group.link, cast(Any, self._storage.array)
        if link is not None and link.num_hosts > 1 and owner is not None and owner.size:
            while not hasattr(owner, "flush"):
                owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
            owner.flush()
        for cell, value in self._group.all_values(self._changed):
            if _items(self._storage.read(cell)).tobytes() != value:
                raise InvalidArgumentError(f"out lacks what other ranks have written; {_REMEDY}")


def _items(values: NDArray[Any]) -> NDArray[Any]:
    """The items in C order, with a dtype that compares their bits."""
    return np.ascontiguousarray(values, native(values.dtype)).ravel().view(f"V{values.itemsize}")


def shares_of(storage: Storage, interiors: list[Region], group: Group) -> list[Iterator[Region]]:
    """The pieces that each tower writes: the chunks whose first cells are in its block.

    A mapped file goes back to its disk in whole pages, so two hosts that wrote to one page would
    undo each other's work. Between hosts, the first tower therefore writes all of it.
    """
    shape, dtype, chunks = storage.shape, storage.dtype, storage.chunks
    if chunks is None and group.link is not None and group.link.num_hosts > 1:
        return [pieces(region_of(shape), dtype, (1,) * len(shape))]

    def rounded(interior: Region) -> Region:
        return tuple(
            slice(*(min(-(-end // chunk) * chunk, length) for end in (span.start, span.stop)))
            for span, chunk, length in zip(
                interior, chunks or (1,) * len(shape), shape, strict=True
            )
        )

    return [pieces(rounded(interior), dtype, chunks) for interior in interiors]

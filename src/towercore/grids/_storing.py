"""Decides which tower writes which cells of an array that the ranks share."""

import os
from collections.abc import Iterator

from towercore._kernels.arrays.bare import family_of
from towercore.devices._mappings import mapped_file
from towercore.distribute._group import Group
from towercore.errors import InvalidArgumentError
from towercore.grids._geometry import Region, region_of
from towercore.grids._storage import Storage, pieces

_REMEDY = "give a memmap or a Zarr array that all ranks share, or use gather(out)"


def shared_place(storage: Storage, group: Group) -> str:
    """A text that is the same on ranks whose `out` is the same. It refuses one that cannot be."""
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
    if place.startswith("memory://"):
        raise InvalidArgumentError(f"out is in the memory of one rank; {_REMEDY}")
    if family_of(storage.value) is not None and not place:
        kind = type(storage.value).__name__
        raise InvalidArgumentError(f"out is a {kind}, which only one process can write; {_REMEDY}")
    if place.startswith("file://"):
        place = os.path.realpath(place.removeprefix("file://"))
    return f"{place}, chunks={storage.chunks}"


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

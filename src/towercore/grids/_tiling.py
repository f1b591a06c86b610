"""Cuts an array into tiles for `map_overlap`."""

import math

from towercore._kernels.exchange import block_slices
from towercore.grids._geometry import Geometry, Region, least_surface

TILE_BYTES = 2 << 20  # A filter's passes over a tile of this size stay near the core.
_MIN_DEPTHS = 8  # in a tile's side, so that the overlap adds at most a quarter along that axis
_MAX_TILES = 1 << 16


def tiles_of(
    geometry: Geometry, nbytes: int, chunks: tuple[int, ...] | None, num_towers: int
) -> list[Region]:
    """Halve the towers' blocks along their longest sides, until they are small enough.

    All of them together have `nbytes`. They are made of whole chunks, unless that would leave some
    tower without any.
    """
    shape, axes, _, depths = geometry
    units = chunks or (1,) * len(shape)
    grid = tuple(-(-length // unit) for length, unit in zip(shape, units, strict=True))
    counts = list(least_surface(shape, axes, num_towers, lambda k, n: n > grid[axes[k]]))
    if any(count > grid[axis] for axis, count in zip(axes, counts, strict=True)):
        return block_slices(shape, axes, least_surface(shape, axes, num_towers))
    while nbytes > TILE_BYTES * math.prod(counts) and 2 * math.prod(counts) <= _MAX_TILES:
        sides = [shape[axis] // count for axis, count in zip(axes, counts, strict=True)]
        long = [
            k
            for k, side in enumerate(sides)
            if side // 2 >= _MIN_DEPTHS * depths[k] and counts[k] < grid[axes[k]]
        ]
        if not long:
            break
        k = max(long, key=lambda k: (sides[k], -axes[k]))
        counts[k] = min(2 * counts[k], grid[axes[k]])
    return [
        tuple(
            slice(span.start * unit, min(span.stop * unit, length))
            for span, unit, length in zip(tile, units, shape, strict=True)
        )
        for tile in block_slices(grid, axes, tuple(counts))
    ]

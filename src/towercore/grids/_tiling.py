"""Cuts an array into tiles for `map_overlap`."""

import math

from towercore._kernels.exchange import block_slices
from towercore.grids._geometry import Geometry, Region, least_surface

TILE_BYTES = 2 << 20  # A filter's passes over a tile of this size stay in the cache.
# A tile's side is at least this many times the depth, so the overlap adds at most a quarter to it.
_MIN_DEPTHS = 8
_MAX_TILES = 1 << 16


def tiles_of(
    geometry: Geometry, nbytes: int, chunks: tuple[int, ...] | None, num_towers: int
) -> list[Region]:
    """Halve the towers' blocks along their longest sides, until they are small enough.

    `nbytes` is the size of all inputs together. Tiles are made of whole `chunks`, unless that would
    leave some tower without a tile.
    """
    shape, axes, _, depths = geometry
    chunk_shape = chunks or (1,) * len(shape)
    grid = tuple(-(-length // chunk) for length, chunk in zip(shape, chunk_shape, strict=True))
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
            slice(span.start * chunk, min(span.stop * chunk, length))
            for span, chunk, length in zip(tile, chunk_shape, shape, strict=True)
        )
        for tile in block_slices(grid, axes, tuple(counts))
    ]

"""Builds the error messages for blocks that cannot exchange halos.

drivers/halos.c applies the same rules in every call, but gives only a status.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from towercore._quoting import quoted
from towercore.errors import InvalidArgumentError
from towercore.protocol.mismatch import ValuesMismatch

Sides = tuple[object, object]
"""What lies past the low end of an axis, and past the high end."""


class BlockArguments(NamedTuple):
    """What one tower gave for one of its blocks. The last four have an item for each axis."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    unit: object
    dims: object
    axis: tuple[int, ...]
    num_splits: tuple[int, ...]
    width: tuple[int, ...]
    boundary: tuple[Sides, ...]


def lack_of_room(interiors: Sequence[int], width: int, sides: Sides) -> str | None:
    """Why blocks of these lengths, in order along one axis, cannot have such halos; or None."""
    shortest = min(interiors)
    if shortest < width and (len(interiors) > 1 or sides[0] == "wrap"):
        return (
            f"is wider than the interior of a neighbour: block {interiors.index(shortest)} of the "
            f"{len(interiors)} along that axis has length {shortest}"
        )
    for boundary, at_edge in zip(sides, (interiors[0], interiors[-1]), strict=True):
        least = {"reflect": width + 1, "edge": 1, "symmetric": 1}.get(str(boundary), 0)
        if width and at_edge < least:
            return (
                f"needs an interior of length {least} or more at the array's edge for "
                f"boundary={quoted(boundary)}, got {at_edge}"
            )
    return None


def check_room(interiors: Sequence[int], width: int, sides: Sides, axis: int, name: str) -> None:
    """Raise if blocks lack room for their halos. `name` is the argument that gave the width."""
    if problem := lack_of_room(interiors, width, sides):
        raise InvalidArgumentError(f"{name}={width} on axis {axis} {problem}")


def as_given(boundaries: Sequence[Sides]) -> tuple[object, ...]:
    """Each axis's boundaries, in the form in which a user writes them."""
    return tuple(low if low == high else {"low": low, "high": high} for low, high in boundaries)


def refuse(towers: list[list[BlockArguments]], noun: str) -> NoReturn:
    """Find why the towers' blocks were refused, and raise that. `noun` is "tower" or "rank"."""
    paths = [[block.path for block in own] for own in towers]
    for tower in (tower for tower, own in enumerate(paths) if own != paths[0]):
        raise ValuesMismatch(
            f"{noun} {tower}: expected blocks at {quoted(paths[0])}, like {noun} 0's, got "
            f"{quoted(paths[tower])}"
        )
    for path, blocks in zip(paths[0], zip(*towers, strict=True), strict=True):
        try:
            _check(blocks, noun)
        except InvalidArgumentError as error:
            raise type(error)(f"the blocks at {path}: " * bool(path) + str(error)) from None
    raise ValuesMismatch(f"the {noun}s have the same blocks in different kinds of container")


def _check(blocks: Sequence[BlockArguments], noun: str) -> None:
    first = blocks[0]
    for tower, own in enumerate(blocks):
        if len(own.shape) != len(first.shape):
            raise ValuesMismatch(
                f"{noun} {tower}: expected a block of {len(first.shape)} dimensions, like "
                f"{noun} 0's, got shape {own.shape}"
            )
        for name, ours, theirs in zip(BlockArguments._fields[2:], first[2:], own[2:], strict=True):
            if ours != theirs:
                ours, theirs = (getattr(each, "text", each) for each in (ours, theirs))  # for units
                if name == "boundary":
                    ours, theirs = as_given(first.boundary), as_given(own.boundary)
                raise ValuesMismatch(
                    f"the halos have {name}={theirs} on {noun} {tower}, and {ours} on {noun} 0"
                )
    towers = np.arange(len(blocks)).reshape(first.num_splits)
    rows = [np.moveaxis(towers, k, -1).reshape(-1, n) for k, n in enumerate(first.num_splits)]
    for axis, along in zip(first.axis, rows, strict=True):
        for before, tower in (pair for row in along.tolist() for pair in itertools.pairwise(row)):
            ours, theirs = blocks[before].shape, blocks[tower].shape
            if ours[:axis] + ours[axis + 1 :] != theirs[:axis] + theirs[axis + 1 :]:
                raise ValuesMismatch(
                    f"{noun}s {before} and {tower} are neighbours on axis {axis}, so their blocks "
                    f"may differ only in that length; got the shapes {ours} and {theirs}"
                )
    for axis, width, boundary, along in zip(
        first.axis, first.width, first.boundary, rows, strict=True
    ):
        interiors = [blocks[tower].shape[axis] - 2 * width for tower in along[0]]
        if min(interiors) < 0:
            tower = int(along[0][np.argmin(interiors)])
            raise InvalidArgumentError(
                f"width={width} on axis {axis} needs a block of length {2 * width} or more, for "
                f"its two halos; {noun} {tower}'s has length {blocks[tower].shape[axis]}"
            )
        check_room(interiors, width, boundary, axis, "width")

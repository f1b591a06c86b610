"""Puts into words why blocks cannot exchange halos. drivers/halos.c applies the same rules."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from towercore._kernels.exchange.mismatch import ValuesMismatch
from towercore._quoting import quoted
from towercore.errors import InvalidArgumentError


class Request(NamedTuple):
    """What one tower gave `exchange_halo`. The last four have an item for each axis."""

    shape: tuple[int, ...]
    dtype: str
    unit: object
    axis: tuple[int, ...]
    num_splits: tuple[int, ...]
    width: tuple[int, ...]
    boundary: tuple[str | None, ...]


def lack_of_room(interiors: Sequence[int], width: int, boundary: object) -> str | None:
    """Why blocks of these lengths, in order along one axis, cannot have such halos; or None."""
    shortest, at_edge = min(interiors), min(interiors[0], interiors[-1])
    if shortest < width and (len(interiors) > 1 or boundary == "wrap"):
        return (
            f"is wider than the interior of a neighbour: block {interiors.index(shortest)} of the "
            f"{len(interiors)} along that axis has length {shortest}"
        )
    least = {"reflect": width + 1, "edge": 1, "symmetric": 1}.get(str(boundary), 0)
    if width and at_edge < least:
        return (
            f"needs an interior of length {least} or more at the array's edge for "
            f"boundary={quoted(boundary)}, got {at_edge}"
        )
    return None


def check_room(
    interiors: Sequence[int], width: int, boundary: object, axis: int, name: str
) -> None:
    """`name` is what the caller calls the width."""
    if problem := lack_of_room(interiors, width, boundary):
        raise InvalidArgumentError(f"{name}={width} on axis {axis} {problem}")


def refuse(requests: list[Request], noun: str) -> NoReturn:
    """Raise the cause for which the requests of all towers were refused."""
    first = requests[0]
    for tower, own in enumerate(requests):
        if len(own.shape) != len(first.shape):
            raise ValuesMismatch(
                f"{noun} {tower}: expected a block of {len(first.shape)} dimensions, like "
                f"{noun} 0's, got shape {own.shape}"
            )
        for name, ours, theirs in zip(Request._fields[1:], first[1:], own[1:], strict=True):
            if ours != theirs:
                ours, theirs = (getattr(each, "text", each) for each in (ours, theirs))  # a unit's
                raise ValuesMismatch(
                    f"exchange_halo got {name}={theirs} on {noun} {tower}, and {ours} on {noun} 0"
                )
    towers = np.arange(len(requests)).reshape(first.num_splits)
    rows = [np.moveaxis(towers, k, -1).reshape(-1, n) for k, n in enumerate(first.num_splits)]
    for axis, along in zip(first.axis, rows, strict=True):
        for before, tower in (pair for row in along.tolist() for pair in itertools.pairwise(row)):
            ours, theirs = requests[before].shape, requests[tower].shape
            if ours[:axis] + ours[axis + 1 :] != theirs[:axis] + theirs[axis + 1 :]:
                raise ValuesMismatch(
                    f"{noun}s {before} and {tower} are neighbours on axis {axis}, so their blocks "
                    f"may differ only in that length; got the shapes {ours} and {theirs}"
                )
    for axis, width, boundary, along in zip(
        first.axis, first.width, first.boundary, rows, strict=True
    ):
        interiors = [requests[tower].shape[axis] - 2 * width for tower in along[0]]
        if min(interiors) < 0:
            tower = int(along[0][np.argmin(interiors)])
            raise InvalidArgumentError(
                f"width={width} on axis {axis} needs a block of length {2 * width} or more, for "
                f"its two halos; {noun} {tower}'s has length {requests[tower].shape[axis]}"
            )
        check_room(interiors, width, boundary, axis, "width")
    raise AssertionError("the blocks fit each other")

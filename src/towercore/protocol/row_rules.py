"""Checks the rows of `route` and `plan_ghosts`, and finds the owners of ghosts."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from towercore._kernels.arrays import Form, IndexedSlices, as_array, native
from towercore.errors import InvalidArgumentError
from towercore.protocol.mismatch import ValuesMismatch

_Numbers = NDArray[np.int64]


def numbers_in(given: Any, tower: str, name: str) -> _Numbers:
    """Check that an argument has an integer for each row, and return it as contiguous int64."""
    numbers = as_array(given, f"{tower}: {name}")
    if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
        raise InvalidArgumentError(
            f"{tower}: {name} must have one integer for each row, but has shape {numbers.shape} "
            f"and dtype {numbers.dtype}"
        )
    if numbers.size and numbers.dtype.kind == "u" and numbers.max() >= 2**63:
        row = numbers.argmax()
        raise InvalidArgumentError(f"{tower}: row {row} of {name} is {numbers[row]}: too large")
    return np.require(numbers, np.int64, ["C", "A"])


def check_rows(leaf: Any, count: int, name: str) -> None:
    """Refuse a leaf that lacks a row for each of `count` destinations."""
    if leaf is None:
        return
    if isinstance(leaf, IndexedSlices):
        raise InvalidArgumentError(f"{name}: IndexedSlices cannot be routed; route its two arrays")
    shape = (len(leaf),) if isinstance(leaf, list) else leaf.shape
    if not shape:
        raise InvalidArgumentError(f"{name}: expected {count} rows, like to, got a single value")
    if shape[0] != count:
        lack = "has no destination" if shape[0] > count else "is missing"
        raise InvalidArgumentError(
            f"{name}: expected {count} rows, like to, got {shape[0]}, so row "
            f"{min(count, shape[0])} {lack}"
        )


def own_rows(
    lengths: dict[int, tuple[int, ...]], num_ghosts: int, name_of: Callable[[int], str]
) -> int:
    """How many rows come before the ghosts. `lengths` has the start of each leaf's shape."""
    first = next(iter(lengths), None)
    for leaf, length in lengths.items():
        if not length:
            raise InvalidArgumentError(f"{name_of(leaf)}: expected rows, got a single value")
        if length[0] < num_ghosts:
            raise InvalidArgumentError(
                f"{name_of(leaf)}: expected the tower's own rows and then {num_ghosts} ghosts, "
                f"got {length[0]} rows, so row {length[0]} is missing"
            )
        if first is not None and length != lengths[first]:
            raise InvalidArgumentError(
                f"{name_of(leaf)}: expected {lengths[first][0]} rows, like {name_of(first)}, got "
                f"{length[0]}, so one of them lacks row {min(length, lengths[first])[0]}"
            )
    return 0 if first is None else lengths[first][0] - num_ghosts


def owners_of(wanted: _Numbers, counts: Sequence[int], tower: str) -> tuple[_Numbers, _Numbers]:
    """The position of each ghost's owner, and the row there. Tower i owns `counts[i]` rows."""
    ends = np.cumsum(counts)
    for row in np.flatnonzero((wanted < 0) | (wanted >= ends[-1]))[:1]:
        raise InvalidArgumentError(
            f"{tower}: row {row} of wanted is {wanted[row]}, but the towers own {ends[-1]} rows, "
            "which are numbered from 0"
        )
    owners = np.searchsorted(ends, wanted, "right")
    return owners, wanted - (ends - counts)[owners]


def partners_among(askers: _Numbers, owners: _Numbers) -> tuple[list[int], ...]:
    """List the towers that one tower exchanges rows with.

    Both arguments are sorted positions of towers. It returns the positions that are in either, how
    often each is in `askers`, and how often each is in `owners`.
    """
    partners = np.union1d(*(each[np.diff(each, prepend=-1) > 0] for each in (askers, owners)))
    counts = (
        np.searchsorted(each, partners, "right") - np.searchsorted(each, partners)
        for each in (askers, owners)
    )
    return partners.tolist(), *(each.tolist() for each in counts)


def describe(form: Form | None, unit: Any, dims: object) -> str:
    """Describe a leaf's rows, for `refuse_rows` to compare."""
    if form is None:
        return "None"
    text = f"rows of shape {form.shape[1:]} and dtype {native(form.dtype)}"
    text += "" if dims is None else f", on the dimensions {dims}"
    return text if unit is None else f"{text}, in {unit.text}"


def refuse_rows(towers: list[dict[str, str]], noun: str) -> NoReturn:
    """Raise the first difference between the towers' leaves, which are described by their paths."""
    for tower, own in enumerate(towers):
        for path in {**towers[0], **own}:
            ours, theirs = (each.get(path, "no such leaf") for each in (towers[0], own))
            if ours != theirs:
                name = f"{noun} {tower}" + f" at {path}" * bool(path)
                raise ValuesMismatch(f"{name}: expected {ours}, like {noun} 0's, got {theirs}")
    raise ValuesMismatch(f"the {noun}s have the same leaves in different kinds of container")

"""The limits on an ONNX file, and the errors that refuse one."""

import math
from collections.abc import Iterable
from typing import Any

from towercore._kernels import program as kernels
from towercore.errors import InvalidArgumentError

MAX_FILE_BYTES = 1 << 30  # with a copy of a function for each call
MAX_NODES = 20_000  # with those of all branches and functions
MAX_DEPTH = 16  # of branches and functions inside each other
MAX_PARTS = 20_000  # matrices of products, and tensors in sequences, in all nodes together
MAX_AXES = 16
MAX_ITEMS = kernels.MAX_ITEMS  # in one tensor, and in all that one caller's step holds at once
MAX_TOTAL_ITEMS = 1 << 26  # in all weights, tensors and tables of addresses together
MAX_MULTIPLICATIONS = 1 << 30  # in a product of two constants


class LimitError(InvalidArgumentError):
    """A file is past a limit, so the loading ends at once."""


class UnsupportedError(Exception):
    """A node or a tensor cannot be lowered. The loading goes on, to find all such problems."""


def refuse_past(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise LimitError(f"it has more than {limit:,} {what}")


def checked_size(shape: Iterable[Any]) -> int:
    """The number of items, for a shape that is about to be allocated."""
    sizes = [int(size) for size in shape]
    if any(size < 0 for size in sizes):
        raise ValueError(f"the shape {tuple(sizes)} has a negative size")
    refuse_past(len(sizes), MAX_AXES, "axes in a tensor")
    refuse_past(math.prod(max(size, 1) for size in sizes), MAX_ITEMS, "items in a tensor")
    return math.prod(sizes)

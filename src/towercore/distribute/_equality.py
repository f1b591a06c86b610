"""Whether two towers hold the same leaf."""

import contextlib
from typing import Any

import numpy as np

from towercore._kernels.arrays.bare import family_of
from towercore._kernels.arrays.meaning import compare, meaning_of
from towercore._kernels.arrays.sparse import IndexedSlices, working_dtype
from towercore._kernels.arrays.trees import flatten, is_record
from towercore.errors import InvalidArgumentError


def are_equal(ours: Any, theirs: Any, our_name: str, their_name: str) -> bool:
    """NaN equals NaN. Labels and units are compared as in a reduction, under these names."""
    if ours is theirs:
        return True
    if is_record(ours) or isinstance(ours, IndexedSlices):
        with contextlib.suppress(ValueError, RuntimeError):  # from the truth of an array or tensor
            if ours == theirs:
                return True
        return _have_equal_parts(ours, theirs, our_name, their_name)
    if family_of(ours) == family_of(theirs) == "scipy sparse":
        return bool(ours.shape == theirs.shape and not (ours != theirs).count_nonzero())
    compare([meaning_of(ours), meaning_of(theirs)], (our_name, their_name).__getitem__)
    a, b = (np.asarray(x.magnitude if family_of(x) == "pint" else x) for x in (ours, theirs))
    has_nan = working_dtype(a.dtype).kind in "fcmM" and a.dtype == b.dtype
    return np.array_equal(a, b, equal_nan=has_nan)


def _have_equal_parts(ours: Any, theirs: Any, our_name: str, their_name: str) -> bool:
    try:
        leaves, structure = flatten(ours, True)
        others = structure.flatten(theirs, their_name)
    except InvalidArgumentError:
        return False
    return all(
        are_equal(a, b, structure.name(our_name, index), structure.name(their_name, index))
        for index, (a, b) in enumerate(zip(leaves, others, strict=True))
    )

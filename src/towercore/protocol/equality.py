"""Compares two towers' leaves, for `fetch` and for leaves that a join takes only once."""

from typing import Any

import numpy as np

from towercore._kernels.arrays import IndexedSlices, working_dtype
from towercore.foreign.bare import family_of, hides_values
from towercore.foreign.meaning import compare, meaning_of


def are_equal(ours: Any, theirs: Any, our_name: str, their_name: str) -> bool:
    """Whether two leaves have the same values and masks. NaN equals NaN.

    Labels or units that differ raise, as in a reduction, with these names in the message.
    """
    if ours is theirs:
        return True
    if isinstance(ours, IndexedSlices) and isinstance(theirs, IndexedSlices):
        parts = [(x.dense_shape, x.indices, x.values) for x in (ours, theirs)]
        return all(are_equal(a, b, our_name, their_name) for a, b in zip(*parts, strict=True))
    if family_of(ours) == family_of(theirs) == "scipy sparse":
        return bool(ours.shape == theirs.shape and not (ours != theirs).count_nonzero())
    compare([meaning_of(ours), meaning_of(theirs)], (our_name, their_name).__getitem__)
    (a, hidden), (b, also_hidden) = _values_and_mask(ours), _values_and_mask(theirs)
    if hidden is not None or also_hidden is not None:
        if hidden is None or also_hidden is None or not np.array_equal(hidden, also_hidden):
            return False
        a, b = (a, b) if hidden.dtype.names else (a[~hidden], b[~hidden])
    has_nan = working_dtype(a.dtype).kind in "fcmM" and a.dtype == b.dtype
    return np.array_equal(a, b, equal_nan=has_nan)


def _values_and_mask(leaf: Any) -> tuple[np.ndarray[Any, Any], np.ndarray[Any, Any] | None]:
    values = leaf.magnitude if family_of(leaf) == "pint" else leaf
    is_masked = family_of(values) in ("numpy masked", "astropy masked") and hides_values(values)
    return np.asarray(values), np.asarray(values.mask) if is_masked else None

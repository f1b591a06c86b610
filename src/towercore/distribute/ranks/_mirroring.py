"""Gives new variables the values that they have on rank 0."""

import gc
import warnings
import zlib

import numpy as np

from towercore._kernels.arrays.layout import digest_of
from towercore._kernels.ops.copy import copy
from towercore.distribute import _variables
from towercore.distribute._variables import Variable
from towercore.distribute.ranks._loads import Loads
from towercore.distribute.ranks._transport import Transport

_Kind = tuple[str | None, tuple[int, ...], str]


def _by_kind(serials: range) -> dict[_Kind, list[Variable]]:
    """The variables that are still alive, in the order in which they were made."""
    kinds: dict[_Kind, list[Variable]] = {}
    for variable in map(_variables.alive.get, serials):
        if variable is not None:
            kinds.setdefault((variable.name, variable.shape, str(variable.dtype)), []).append(
                variable
            )
    return kinds


def _checksums(kinds: dict[_Kind, list[Variable]]) -> dict[_Kind, list[int]]:
    return {
        kind: [zlib.crc32(each._state.array.reshape(-1).view(np.uint8).data) for each in variables]
        for kind, variables in kinds.items()
    }


def mirror_variables(transport: Transport, loads: Loads, call: str, since: int) -> int:
    """Settle the loads, equalize the variables from number `since` on, and return the next `since`.

    Variables match by name, shape, dtype and order. A kind of which the ranks have different
    numbers cannot be matched, and stays each rank's own.
    """
    serials = range(since, next(_variables.serials))
    sums = _checksums(_by_kind(serials)) if transport.size > 1 else {}
    digest = digest_of(repr(sorted(map(repr, sums.items())))) if sums else 0
    are_equal = transport.agree(call, digest, loads.standing)
    loads.settle(call, list(map(int, transport.amounts)))
    if are_equal:
        return serials.stop + 1

    gc.collect()  # or a discarded model would still count on some ranks
    kinds = _by_kind(serials)
    by_rank = transport.gather(call, _checksums(kinds))
    unequal = [
        kinds[kind][index]
        for kind, first in by_rank[0].items()
        if all(len(sums.get(kind, ())) == len(first) for sums in by_rank)
        for index in range(len(first))
        if any(sums[kind][index] != first[index] for sums in by_rank)
    ]
    arrays = transport.gather(call, [v._state.array for v in unequal if transport.rank == 0])[0]
    with transport.preparing(call):
        assignments = [v._assignment(copy(a)) for v, a in zip(unequal, arrays, strict=True)]
    transport.commit(call, assignments)
    for kind in kinds:
        counts = [len(sums.get(kind, ())) for sums in by_rank]
        if len(set(counts)) > 1 and sum(map(bool, counts)) > 1:
            warnings.warn(
                f"the ranks have made {counts} variables of name, shape and dtype {kind}, so "
                "these cannot be given rank 0's values; give them names that tell them apart",
                RuntimeWarning,
                stacklevel=1,
            )
    return serials.stop + 1

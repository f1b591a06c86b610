"""Gives the ranks of a reduction trees that match by position and dtype, if theirs do not yet.

Python's numbers take a dtype that depends on those of all towers. And keys that have no order of
their own may sort differently in each process, so such a tree becomes a dict of its leaves by path.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from towercore._kernels.arrays.keys import literal_key
from towercore._kernels.arrays.python_numbers import settled
from towercore._kernels.arrays.trees import Structure
from towercore._kernels.ops.reduce import Reduction
from towercore._quoting import shortened
from towercore.distribute._digests import digest
from towercore.distribute._mismatch import ValuesMismatch
from towercore.distribute.ranks._transport import Transport
from towercore.errors import InvalidArgumentError


class Encoded(NamedTuple):
    """Trees to reduce in place of this rank's, and the ways to and from their form."""

    trees: list[Any]
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def paths_of(structure: Structure) -> list[str]:
    """A text for each leaf that tells apart even keys that print alike."""
    paths = []
    for index in range(structure.num_leaves):
        keys = () if structure.is_literal else map(literal_key, structure.keys(index))
        marks = [f" #{digest(key) % 2**32:08x}" for key in keys if not _prints_whole(key)]
        paths.append("".join([structure.path(index), *marks]))
    if len(set(paths)) < len(paths):
        twice = next(path for index, path in enumerate(paths) if path in paths[index + 1 :])
        raise InvalidArgumentError(
            f"two leaves are at tree{shortened(twice)}, under keys that other ranks cannot tell "
            "apart; use strings, numbers or tuples of them"
        )
    return paths


def _prints_whole(key: Any) -> bool:
    return all(map(_prints_whole, key)) if type(key) is tuple else type(key) in (str, int, float)


def encoded(transport: Transport, call: str, op: str, local: Reduction) -> Encoded | None:
    """None, on all ranks alike, if the trees can be compared as they are."""
    structure = local.plan.common.structure
    with transport.preparing(call):
        paths = paths_of(structure)
        own = [paths[index] for index in local.with_numbers()]
    listings = transport.gather(call, (paths, own), False)
    if any(set(theirs) != set(paths) for theirs, _ in listings):
        _refuse_other_keys([theirs for theirs, _ in listings])
        return None
    with_numbers = sorted({path for _, theirs in listings for path in theirs})
    is_in_order = all(theirs == paths for theirs, _ in listings)
    if is_in_order and not with_numbers:
        return None
    with transport.preparing(call):
        positions = {path: index for index, path in enumerate(paths)}
        columns = [local.column_of(positions[path]) for path in with_numbers]
    by_rank = transport.gather(call, (columns, local.weights, len(local.inputs)), False)
    first = sum(count for *_, count in by_rank[: transport.rank])
    weights = local.weights and [weight for _, each, _ in by_rank for weight in each]
    replacements = {}
    for number, path in enumerate(with_numbers):
        column = [value for theirs, *_ in by_rank for value in theirs[number]]
        try:
            replacements[positions[path]] = settled(op, column, weights)[first:]
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"tree{shortened(path)}: {error}") from None
    trees = local.replace_numbers(replacements)
    if is_in_order:
        return Encoded(trees, lambda tree: tree, lambda tree: tree)

    def encode(tree: Any) -> Any:
        return dict(zip(paths, structure.flatten(tree, "tree", lenient=True), strict=True))

    def decode(by_path: Any) -> Any:
        return structure.rebuild([by_path[path] for path in paths])

    return Encoded(list(map(encode, trees)), encode, decode)


def _refuse_other_keys(paths_by_rank: list[list[str]]) -> None:
    """Keys that differ but print alike would pass the comparison of structures."""
    for rank, paths in enumerate(paths_by_rank):
        for ours, theirs in zip(paths_by_rank[0], paths, strict=False):
            if ours != theirs and ours.partition(" #")[0] == theirs.partition(" #")[0]:
                raise ValuesMismatch(
                    f"rank 0 and rank {rank} have different keys that print alike, at "
                    f"tree{shortened(ours.partition(' #')[0])}"
                )

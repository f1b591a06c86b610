"""What a `PerDevice` remembers of the call that made it.

`fetch` uses that to know whether the ranks' values differ, and an optimizer to know whether the
shards differ in length.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from towercore._kernels.arrays import Structure
from towercore._quoting import shortened
from towercore.distribute._digests import Path


class Outline(NamedTuple):
    """What the ranks compare of a batch that `distribute` takes to be the same on all of them."""

    digest: int
    structure: Structure
    shapes: list[tuple[int, ...] | None]
    axes: list[int | None]
    values: list[int]  # the digest of each leaf

    def describe(self) -> list[str]:
        """Phrases for an error message, on the leaves' shapes, the containers and the values."""
        names = [self.structure.name("tree", index) for index in range(len(self.shapes))]
        phrases = []
        for name, shape, axis in zip(names, self.shapes, self.axes, strict=True):
            cut = "" if axis is None else f", cut along axis {axis}"
            phrases.append(f"{name} with {'no shape' if shape is None else f'shape {shape}{cut}'}")
        phrases.append(f"the end of a batch that is {self.structure}")
        pairs = zip(names, self.values, strict=True)
        return phrases + [f"{name} with values of digest {own % 2**32:08x}" for name, own in pairs]


class Origin(NamedTuple):
    """What is known of a `PerDevice` besides this process's values."""

    # The lengths of this process's shards, for each batch that the values were cut or made from.
    lengths: frozenset[tuple[int, ...]] = frozenset()
    are_shards: bool = False
    outline: Outline | None = None
    # By path, whether the ranks differ in that part of their first tower's value, or None if they
    # have not compared it. It is empty if there are no other ranks.
    differs: Mapping[Path, bool | None] = {}
    path: Path = ()  # where these values were in the result that `unzip` took them from

    def difference_between_ranks(self) -> str | None:
        """Why these values cannot be taken to be the same on all ranks, if they cannot."""
        path = self.path
        while path and path not in self.differs:
            path = path[:-1]
        if self.differs.get(path, False) is False:
            return None
        if self.differs[path] is None:
            return "the ranks have not compared it"
        inner = (each for each, differs in self.differs.items() if differs)
        deepest = max((each for each in inner if each[: len(path)] == path), key=len)
        where = "".join(f"[{key!r}]" for key in deepest[len(self.path) :])
        return f"it differs between the ranks{f' at {shortened(where)}' if where else ''}"


UNKNOWN = Origin(differs={(): None})
"""The origin of values that each rank has made by itself."""


def lengths_in(origins: Iterable[Origin]) -> frozenset[tuple[int, ...]]:
    """The lengths of the shards among a call's arguments.

    If there are none, it gives the lengths of the shards from which the arguments were computed.
    """
    known = [origin for origin in origins if origin.lengths]
    chosen = [origin for origin in known if origin.are_shards] or known
    return frozenset().union(*[origin.lengths for origin in chosen])

"""What a `PerDevice` remembers of the call that made it."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from towercore._kernels.arrays import Structure
from towercore._quoting import shortened
from towercore.distribute._digests import Path


class Outline(NamedTuple):
    """What ranks compare of a global batch, which `distribute` takes to be the same on all."""

    digest: int
    structure: Structure
    shapes: list[tuple[int, ...] | None]
    axes: list[int | None]
    values: list[int]  # the digest of each leaf

    def describe(self) -> list[str]:
        """A phrase for each leaf's shape, for the containers, and for each leaf's values."""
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
    # Whether the ranks differ in each part of the first value: None if they have not compared it.
    # It is empty if there are no other ranks.
    differs: Mapping[Path, bool | None] = {}
    path: Path = ()  # of the part that `unzip` has taken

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
"""Of values that each rank has made by itself."""


def lengths_in(origins: Iterable[Origin]) -> frozenset[tuple[int, ...]]:
    """The lengths of a call's shards, or if it has none, of those behind its other arguments."""
    known = [origin for origin in origins if origin.lengths]
    chosen = [origin for origin in known if origin.are_shards] or known
    return frozenset().union(*[origin.lengths for origin in chosen])

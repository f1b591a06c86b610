"""The short way for a rank's one tree of plain arrays, once a tree like it has been reduced.

It sends what the general way would, so the other ranks need not take it too.
"""

from collections import deque
from typing import Any

from numpy.typing import NDArray

from towercore._kernels.memory import empty
from towercore._kernels.plans import PackInformation
from towercore._kernels.reduce import Reduction
from towercore._kernels.survey import Survey
from towercore.distribute.mpi._exchange import Pair
from towercore.packing import Packer


class Routine:
    """What the general way found for `op` on a tree: its digest, and how `packer` packs it."""

    def __init__(self, tree: Survey, op: str, digest: int, packer: Packer) -> None:
        self.op, self.digest = op, digest
        self.layout, self.structure = tree.layout, tree.structure
        # Integers and half types change their dtype on the way, unless they are sent as they are.
        dtypes = {leaf.dtype for leaf in tree.leaves}
        self.takes_weight = all(dtype.kind in "fc" and dtype.itemsize > 2 for dtype in dtypes)
        self._packer = packer
        leaves = [leaf.view() for leaf in tree.leaves]  # tells apart an array that is listed twice
        (buckets,), info = packer.pack([leaves])
        self._info: PackInformation | None = info
        passed = set(map(id, buckets))
        self._passing = [index for index, leaf in enumerate(leaves) if id(leaf) in passed]
        aggregates = buckets[: len(buckets) - len(self._passing)]
        self._aggregates = [(aggregate.shape, aggregate.dtype) for aggregate in aggregates]

    def fill(self, tree: Survey, weight: float | None, in_place: bool) -> list[Pair]:
        """The buckets to send, and where their sums go."""
        sources: list[NDArray[Any]] = [empty(shape, dtype) for shape, dtype in self._aggregates]
        count, leaves = len(sources), tree.leaves
        if self._info is not None:
            tree.move(self._info, sources, True)
        passing = [leaves[index] for index in self._passing]
        sources += passing
        if weight is not None:
            sources = Reduction("sum", [weight], 1).run([sources], [None])[0]
        if not in_place and weight is None:
            passing = [empty(leaf.shape, leaf.dtype) for leaf in passing]
        elif not in_place:
            passing = sources[count:]
        return list(zip(sources, sources[:count] + passing, strict=True))

    def deliver(self, pairs: list[Pair], tree: Survey, in_place: bool) -> Any:
        """The result, unless that is in place."""
        buckets = [target for _, target in pairs]
        if not in_place:
            return tree.structure.rebuild(self._packer.unpack([buckets], self._info)[0])
        if self._info is not None:
            tree.move(self._info, buckets, False)
        return None


_recent: deque[Routine] = deque(maxlen=8)


def remember(routine: Routine) -> None:
    _recent.appendleft(routine)


def recall(tree: Survey, op: object) -> Routine | None:
    for routine in tuple(_recent) if type(op) is str else ():
        fits = routine.layout == tree.layout and routine.op == op
        if fits and routine.structure.matches(tree.structure):
            return routine
    return None

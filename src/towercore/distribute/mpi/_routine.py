"""The short way for a rank's one tree of plain arrays, once a tree like it has been reduced.

It sends what the general way would, so the other ranks need not take it too.
"""

from collections import deque
from typing import Any

from numpy.typing import NDArray

from towercore import _checks
from towercore._kernels.arrays.memory import empty
from towercore._kernels.ops.plans import PackInformation
from towercore._kernels.ops.reduce import Reduction
from towercore._kernels.ops.survey import Survey
from towercore.distribute.mpi._exchange import Pair
from towercore.errors import InvalidArgumentError
from towercore.packing import Packer


def adds_exactly(weight: float) -> bool:
    """Whether the ranks' weights can be summed in any order, as those of rows can."""
    return 0 <= weight <= 2.0**24 and weight.is_integer()


class Routine:
    """What the general way found for `op` on a tree: its digest, and how `packer` packs it."""

    def __init__(self, tree: Survey, op: str, digest: int, packer: Packer) -> None:
        self.op, self.digest = op, digest
        self.layout, self.structure = tree.layout, tree.structure
        # Integers and half types change their dtype on the way, unless they are sent as they are.
        dtypes = {leaf.dtype for leaf in tree.leaves}
        is_wide = all(dtype.kind in "fc" and dtype.itemsize > 2 for dtype in dtypes)
        self._takes_weight = is_wide and op in ("sum", "mean")
        self._packer = packer
        leaves = [leaf.view() for leaf in tree.leaves]  # tells apart an array that is listed twice
        (buckets,), info = packer.pack([leaves])
        self._info: PackInformation | None = info
        passed = set(map(id, buckets))
        self._passing = [index for index, leaf in enumerate(leaves) if id(leaf) in passed]
        aggregates = buckets[: len(buckets) - len(self._passing)]
        self._aggregates = [(aggregate.shape, aggregate.dtype) for aggregate in aggregates]

    def fill(self, tree: Survey, weights: Any, in_place: bool) -> tuple[list[Pair], float] | None:
        """The buckets with their targets, and this rank's weight. None leaves the call, and any
        error in it, to the general way."""
        weight = None if weights is None else self._weight_of(weights)
        # Reducing one input into itself changes nothing, but checks that it can be written.
        if weight == 0 or (
            in_place and not Reduction("prod", None, 1).run_surveyed([tree], [tree])
        ):
            return None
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
        return list(zip(sources, sources[:count] + passing, strict=True)), weight or 1

    def _weight_of(self, weights: Any) -> float:
        """0 for any that the short way does not take."""
        if not self._takes_weight or type(weights) is not list or len(weights) != 1:
            return 0
        try:
            weight = _checks.weight(weights[0], "weight")
        except InvalidArgumentError:
            return 0
        return weight if adds_exactly(weight) else 0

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
        if fits and routine.structure.outline() == tree.structure.outline():
            return routine
    return None

"""The towers of a strategy or of a `split`, and the operations that all of them share."""

from time import perf_counter
from typing import Any

import numpy as np

from towercore import _checks, tracing
from towercore._kernels.arrays import digest_of
from towercore._kernels.exchange import AllReduce, Link, Roster, collective_of
from towercore._kernels.runtime import Placement
from towercore.devices._device import Device, simulated_devices
from towercore.distribute import _digests
from towercore.errors import InvalidArgumentError
from towercore.packing import Packer

OUTSIDE = " outside towers"  # Error messages add this to the name of a call that no tower makes.


def _record(call: str, start: float, waited: float, tower: int | None) -> None:
    tracing._record("collective", call.partition("(")[0], start, perf_counter(), waited, tower)


class Group(Roster):
    """A set of towers, which may span processes.

    `members` has the ids of all of them, and `tower_ids` the ids of those in this process. If they
    span processes, `counts` has the number in each of the link's ranks.

    The methods take lists with an item for each tower in this process. All ranks must call them
    together, inside a `guard`.
    """

    mirror: Any = None  # the `Mirror` of a strategy that has several ranks

    def __init__(
        self,
        devices: tuple[Device, ...],
        packer: Packer | None,
        members: tuple[int, ...] | None = None,
        noun: str = "tower",
        link: Link | None = None,
        counts: list[int] | None = None,
    ) -> None:
        placements: list[Placement | None] = [device._placement for device in devices] or [None]
        super().__init__(link, counts or [len(placements)], placements, packer, noun, members)
        self.devices, self.members = devices, members or tuple(range(self.size))
        self.tower_ids = self.members[self.first : self.first + len(placements)]
        self.spans_processes = link is not None
        self.traces, self.record = tracing._active, _record

    def reduce(self, trees: list[Any], op: str, weights: Any = None, last: bool = False) -> Any:
        """One copy of the reduction over all towers."""
        reduction = collective_of(AllReduce, OUTSIDE, (op, False, False))
        return self.run(reduction, trees, weights, None, [None], last)[0]

    def mean_gradients(self, payloads: list[Any]) -> dict[str, Any]:
        """The weighted mean of the towers' gradients, from a (gradients, weight) pair of each.

        A parameter for which a tower has no gradient counts as zeros there.
        """
        grads, weights = map(list, zip(*payloads, strict=True))
        if self.size == 1:
            check_lone_weight(weights[0])
            return dict(grads[0])
        paths = list(dict.fromkeys(path for tree in grads for path in tree))
        if self.spans_processes and not self.agree(digest_of(repr(sorted(map(repr, paths))))):
            paths = list(dict.fromkeys(self.all_values(paths)))
        trees = [{path: tree.get(path) for path in paths} for tree in grads]
        mean: dict[str, Any] = self.reduce(trees, "mean", None if weights[0] is None else weights)
        return mean

    def compare(self, tree: Any) -> dict[Any, bool]:
        """Whether the ranks differ in each part of a tree, by its path.

        It must be the last step of its guarded call.
        """
        if not self.spans_processes:
            return {}
        parts = {(): 0} if tree is None else _digests.of_parts(tree)
        if self.agree(parts[()], last=True):
            return {(): False}
        by_rank = self.all_values([np.fromiter(parts.values(), np.int64).tobytes()], last=True)
        common = set.intersection(*[set(memoryview(data).cast("q")) for data in by_rank])
        return {path: digest not in common for path, digest in parts.items()}


LONE_GROUP = Group(tuple(simulated_devices(1)), None)
"""The one tower that there is outside any strategy's scope."""


def check_lone_weight(weight: Any) -> None:
    """Refuse a weight of 0 for a single tower, as the mean over several would."""
    if weight is not None and _checks.number(weight, "weight") == 0:
        raise InvalidArgumentError("the weights of a mean must not be all 0, got [0]")


def check_packer(packer: object) -> None:
    if packer is not None and not isinstance(packer, Packer):
        raise InvalidArgumentError(f"packer: expected a Packer, got a {type(packer).__name__}")

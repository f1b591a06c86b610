"""The towers of several ranks."""

import collections
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from towercore._kernels.arrays.layout import digest_of
from towercore._kernels.arrays.leaves import Leaves
from towercore._kernels.ops.reduce import Reduction
from towercore._kernels.runtime.threads import Placement
from towercore.devices._device import Device
from towercore.distribute import _digests
from towercore.distribute._group import Courier, Group
from towercore.distribute.ranks._mirror import Mirror
from towercore.distribute.ranks._reduction import RankReduction
from towercore.errors import TowerMismatchError
from towercore.packing import Packer

_COMMIT = "the commit of an update"


class RankGroup(Group):
    """`counts` has the number of towers of each of the transport's ranks."""

    spans_processes = True
    mirror: Mirror  # of a strategy's group

    def __init__(
        self,
        transport: Any,
        counts: list[int],
        devices: tuple[Device, ...],
        packer: Packer | None,
        timeout: float | None = None,
        members: tuple[int, ...] | None = None,
        noun: str = "tower",
    ) -> None:
        super().__init__(devices, packer, members, noun, transport, counts)
        self.transport, self.counts, self._timeout = transport, counts, timeout

    def reduce_irregular(
        self,
        call: str,
        op: str,
        local: Reduction,
        outputs: list[Leaves] | None,
        placements: list[Placement | None],
    ) -> list[Any]:
        return RankReduction(self, call, op, local, outputs).run(placements)

    def subgroup(self, tags: dict[int, int], courier: Courier | None) -> Group:
        ranks = self.ranks
        counts = collections.Counter(ranks[tower] for tower in tags)
        if len(counts) == 1 or courier is None:
            return super().subgroup(tags, courier)
        by_rank = {ranks[tower]: tag for tower, tag in tags.items()}
        devices = tuple(self.devices[t - self.first] for t in tags if t in self.tower_ids)
        branch = courier.branch(by_rank)
        return RankGroup(branch, [*counts.values()], devices, self.packer, None, (*tags,), "member")

    def turn(self) -> AbstractContextManager[None]:
        turn: AbstractContextManager[None] = self.transport.turn(self._timeout)
        return turn

    def new_courier(self) -> Courier | None:
        courier: Courier = self.transport.new_courier()
        return courier

    def has_failed_elsewhere(self) -> bool:
        return bool(self.transport.has_notice())

    def all_values(self, call: str, values: list[Any]) -> list[Any]:
        with self.turn():
            return [value for own in self.transport.gather(call, values) for value in own]

    def all_objects(self, call: str, values: list[Any]) -> list[Any]:
        return [value for own in self.transport.gather(call, values, False) for value in own]

    def swap_values(self, call: str, rows: list[dict[int, Any]]) -> list[list[Any]]:
        with self.preparing(call):
            ranks = self.ranks
            by_rank: list[list[dict[int, Any]]] = [[{} for _ in rows] for _ in self.counts]
            for sender, row in enumerate(rows):
                for to, value in row.items():
                    by_rank[ranks[to]][sender][to] = value
        received = self.transport.swap(call, by_rank)
        return super().swap_values(call, [row for own in received for row in own])

    def all_paths(self, call: str, paths: list[str]) -> list[str]:
        if self.transport.agree(call, digest_of(repr(sorted(map(repr, paths))))):
            return paths
        by_rank = self.transport.gather(call, paths)
        return list(dict.fromkeys(path for own in by_rank for path in own))

    def agree(self, call: str) -> None:
        with self.turn():
            self.transport.agree(call)

    def compare(self, call: str, tree: Any) -> dict[Any, bool]:
        """The digests of the parts are exchanged only if those of the wholes differ."""
        transport = self.transport
        with self.turn():
            with self.preparing(call):
                parts = {(): 0} if tree is None else _digests.of_parts(tree)
            are_equal = transport.agree(call, parts[()], len(parts))
            with self.transfer():
                counts = list(map(int, transport.amounts))
                if are_equal or max(counts) == 1:
                    return {(): not are_equal}
                with self.preparing(call):
                    own = np.fromiter(parts.values(), np.int64).tobytes()
                    others = [(peer, bytearray(8 * counts[peer])) for peer in transport.peers]
                transport.move(call, [(transport.rank, own)], others, True)
                sets = [set(memoryview(data).cast("q")) for _, data in others]
                common = sets[0].intersection(*sets)
                return {path: digest not in common for path, digest in parts.items()}

    def check_mirrored(
        self, call: str, optimizer: Any, parameters: dict[str, Any], amount: float
    ) -> set[float]:
        with self.turn():
            return self.mirror.check(call, optimizer, parameters, amount)

    def share_failure(self, error: BaseException) -> None:
        with self.turn():
            if self.transport.delegate:
                cause = type(error).__name__
                self.transport.broken = f"{self.transport.call} was cut short by {cause}"
            self.transport.fail(error, with_notice=True)

    def preparing_commit(self) -> AbstractContextManager[None]:
        return self.preparing(_COMMIT)

    def commit(self, assignments: list[tuple[object, str, object]], digest: int) -> None:
        with self.turn():
            if not self.transport.commit(_COMMIT, assignments, digest):
                raise TowerMismatchError(
                    "the ranks were about to apply different gradients, so none has; with "
                    "reduced=True all must give the same, and all must have the same regularizers"
                )
            self.mirror.note_update(assignments)

    def once(self, function: Callable[[], object]) -> None:
        call = "a write by rank 0"
        with self.turn():
            self.transport.agree(call)
            with self.preparing(call):
                if self.transport.rank == 0:
                    function()
            self.transport.agree(call)

"""The towers of all ranks."""

from collections.abc import Callable
from typing import Any

from towercore._kernels.runtime.threads import Placement
from towercore.devices._device import Device
from towercore.distribute._group import Group
from towercore.distribute.mpi._channel import Channel, digest_of
from towercore.distribute.mpi._reduction import RankReduction
from towercore.packing import Packer


class RankGroup(Group):
    """`counts` has the number of towers of each rank."""

    spans_processes = True

    def __init__(
        self,
        channel: Channel,
        counts: list[int],
        devices: tuple[Device, ...],
        packer: Packer | None,
        timeout: float | None,
    ) -> None:
        super().__init__(devices, packer, sum(counts[: channel.rank]), sum(counts))
        self._channel, self._counts, self._timeout = channel, counts, timeout

    def reduce(
        self,
        trees: list[Any],
        op: str,
        weights: Any,
        placements: list[Placement | None],
        outs: list[Any] | None = None,
    ) -> list[Any]:
        with self._channel.turn(self._timeout):
            if self._channel.size == 1:
                return super().reduce(trees, op, weights, placements, outs)
            reduction = RankReduction(self._channel, self._counts, self.packer, op, "tower")
            return reduction.run(trees, weights, placements, outs)

    def all_values(self, values: list[Any]) -> list[Any]:
        with self._channel.turn(self._timeout):
            return [value for own in self._channel.gather("a gather", values) for value in own]

    def all_paths(self, paths: list[str]) -> list[str]:
        call, digest = "the listing of gradients", digest_of(repr(sorted(map(repr, paths))))
        with self._channel.turn(self._timeout):
            if all(record.digest == digest for record in self._channel.agree(call, digest)):
                return paths
            by_rank = self._channel.gather(call, paths)
        return list(dict.fromkeys(path for own in by_rank for path in own))

    def agree(self, call: str, describe: Callable[[], list[str]]) -> None:
        with self._channel.turn(self._timeout):
            self._channel.agree(f"the towers' call {call!r}", describe=describe)

    def share_failure(self, error: BaseException) -> None:
        with self._channel.turn(self._timeout):
            self._channel.fail(error)

    def once(self, function: Callable[[], object]) -> None:
        call = "a write by rank 0"
        with self._channel.turn(self._timeout):
            self._channel.agree(call)
            with self._channel.preparing(call):
                if self._channel.rank == 0:
                    function()
            self._channel.agree(call)

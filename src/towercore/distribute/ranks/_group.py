"""The towers of all ranks."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from towercore._kernels.arrays.layout import digest_of
from towercore._kernels.runtime.threads import Placement
from towercore.devices._device import Device
from towercore.distribute._group import Group
from towercore.distribute.ranks._reduction import RankReduction
from towercore.distribute.ranks._transport import Transport
from towercore.packing import Packer

_COMMIT = "the commit of an update"


class RankGroup(Group):
    """`counts` has the number of towers of each rank."""

    spans_processes = True

    def __init__(
        self,
        transport: Transport,
        counts: list[int],
        devices: tuple[Device, ...],
        packer: Packer | None,
        timeout: float | None,
    ) -> None:
        super().__init__(devices, packer, sum(counts[: transport.rank]), sum(counts))
        self._transport, self._counts, self._timeout = transport, counts, timeout

    def reduce(
        self,
        trees: list[Any],
        op: str,
        weights: Any,
        placements: list[Placement | None],
        outs: list[Any] | None = None,
    ) -> list[Any]:
        with self._transport.turn(self._timeout):
            if self._transport.size == 1:
                return super().reduce(trees, op, weights, placements, outs)
            reduction = RankReduction(self._transport, self._counts, self.packer, op, "tower")
            return reduction.run(trees, weights, placements, outs)

    def all_values(self, values: list[Any]) -> list[Any]:
        with self._transport.turn(self._timeout):
            return [value for own in self._transport.gather("a gather", values) for value in own]

    def all_paths(self, paths: list[str]) -> list[str]:
        call, digest = "the listing of gradients", digest_of(repr(sorted(map(repr, paths))))
        with self._transport.turn(self._timeout):
            if all(record.digest == digest for record in self._transport.agree(call, digest)):
                return paths
            by_rank = self._transport.gather(call, paths)
        return list(dict.fromkeys(path for own in by_rank for path in own))

    def agree(self, call: str, describe: Callable[[], list[str]]) -> None:
        with self._transport.turn(self._timeout):
            self._transport.agree(f"the towers' call {call!r}", describe=describe)

    def share_failure(self, error: BaseException) -> None:
        with self._transport.turn(self._timeout):
            self._transport.fail(error)

    def preparing_commit(self) -> AbstractContextManager[None]:
        return self._transport.preparing(_COMMIT)

    def commit(self, assignments: list[tuple[object, str, object]]) -> None:
        with self._transport.turn(self._timeout):
            self._transport.commit(_COMMIT, assignments)

    def once(self, function: Callable[[], object]) -> None:
        call = "a write by rank 0"
        with self._transport.turn(self._timeout):
            self._transport.agree(call)
            with self._transport.preparing(call):
                if self._transport.rank == 0:
                    function()
            self._transport.agree(call)

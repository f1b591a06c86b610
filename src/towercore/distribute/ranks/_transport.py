"""What ranks do over a link in Python: they report failures, and exchange Python values."""

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

from towercore._kernels.arrays.layout import Layout, digest_of
from towercore._kernels.collectives.link import BATCH_TAG, EXITED, FAILED, READY, Link
from towercore._kernels.runtime.sync import set_attributes
from towercore.devices._layout import usable_cores
from towercore.devices._machine import topology
from towercore.distribute._mismatch import ValuesMismatch
from towercore.distribute._origins import difference
from towercore.distribute.ranks import _messages
from towercore.distribute.ranks._messages import Failure, Parcel, encode
from towercore.errors import TowerMismatchError, TowerTimeoutError

HURRIED_SECONDS = 0.5  # how long a rank that was interrupted waits to tell the others
MAX_SHARING = 256  # ranks in shared memory, past which a box would be too small to be worth a round
_REPORT = "the report of a failure"


class Transport(Link):
    """All ranks make the same calls in the same order. A subclass carries the messages.

    `numbers` has each rank's number in the whole job, for the words of an error.
    """

    def __init__(self, rank: int, numbers: list[int]) -> None:
        super().__init__(rank, len(numbers))
        self.numbers = numbers
        self.peers = [peer for peer in range(self.size) if peer != rank]
        self.stale_notices: list[int] = []  # the senders of those whose failures have been reported
        self.neighbours = [rank]  # the ranks that have its host and its affinity mask

    def count_neighbours(self) -> None:
        place = digest_of(repr((self._host(), sorted(topology().cpus))))
        self.agree("the sharing out of cores", place)
        self.neighbours = [rank for rank, each in enumerate(self.records) if each.digest == place]
        self.max_threads = max(1, usable_cores() // len(self.neighbours))
        self.set_crowded(len(self.neighbours) > usable_cores())

    def _host(self) -> str:
        """It differs between the ranks of different hosts."""
        return ""

    def _check_timeout(self, waited: float) -> None:
        if self.timeout is not None and waited > self.timeout:
            raise TowerTimeoutError(
                f"the timeout of {self.timeout:g} s expired while rank {self.rank} waited "
                f"for the other ranks in {self.call}"
            )

    def gather(self, call: str, value: Any, is_tree: bool = True) -> list[Any]:
        """Every rank's value. This rank's is the same object."""
        if self.size == 1:
            return [value]
        with self.preparing(call):
            parcel = encode(value, is_tree)
        with self.transfer():
            return self._open_parcels(call, self._circulate(call, parcel), value)

    def swap(self, call: str, values: list[Any]) -> list[Any]:
        """Send each rank its value, and return the one that each has sent here."""
        with self.preparing(call):
            parcels = {peer: encode(values[peer], True) for peer in self.peers}
            lengths = [
                (peer, len(parcels[peer].header).to_bytes(8, "little")) for peer in self.peers
            ]
            expected = [(peer, bytearray(8)) for peer in self.peers]
        with self.transfer():
            self.move(call, lengths, expected, False)
            sizes = {peer: int.from_bytes(length, "little") for peer, length in expected}
            received = self._move_parcels(call, parcels, sizes, False)
            return self._open_parcels(call, received, values[self.rank])

    def _circulate(self, call: str, parcel: Parcel) -> dict[int, Parcel]:
        self.agree(call, 0, len(parcel.header))
        sizes = {rank: int(size) for rank, size in enumerate(self.amounts) if rank != self.rank}
        return self._move_parcels(call, {self.rank: parcel}, sizes, True)

    def _move_parcels(
        self, call: str, parcels: dict[int, Parcel], sizes: dict[int, int], to_all: bool
    ) -> dict[int, Parcel]:
        with self.preparing(call):
            headers = [(peer, bytearray(size)) for peer, size in sizes.items()]
        self.move(call, [(peer, each.header) for peer, each in parcels.items()], headers, to_all)
        with self.preparing(call):
            received = {peer: Parcel.with_room(header) for peer, header in headers}
            sends, receives = (
                [(peer, body) for peer, each in side.items() for body in each.bodies]
                for side in (parcels, received)
            )
        if sends or receives or not to_all:
            self.move(call, sends, receives, to_all)
        return received

    def _open_parcels(self, call: str, parcels: dict[int, Parcel], own: Any) -> list[Any]:
        with self.preparing(call):
            values = [parcels[r].open() if r in parcels else own for r in range(self.size)]
        self.agree(call)
        return values

    def commit(
        self, call: str, assignments: list[tuple[object, str, object]], digest: int = 0
    ) -> bool:
        """Make the assignments if all ranks have this digest, and say whether they had.

        A rank that cannot tell if the others have made them stops for good.
        """
        with self.transfer():
            are_equal = self.agree(call, digest)
            set_attributes(assignments if are_equal else [])
        return are_equal

    def fail(self, error: BaseException, call: str = _REPORT, with_notice: bool = False) -> None:
        """Have the other ranks raise `error` from their next agreement, unless they have left.

        A notice is a message that tells them at once, so that their towers can stop work.
        """
        if self.broken or self.ending is not None:
            return
        is_hurried = isinstance(error, KeyboardInterrupt | TowerTimeoutError)
        timeout = HURRIED_SECONDS if is_hurried else None
        with contextlib.suppress(TowerTimeoutError), self.turn(timeout), self.transfer():
            if with_notice:
                self._send_notices()
            self.announce(FAILED, call, with_notice)
            if self._exited_rank() is None:
                self._exchange_reports(Failure.of(error), lambda reports: error)

    def _disagree(self) -> NoReturn:
        """Raise what the records of the last agreement have to say."""
        records, call = self.records, self.call
        if (rank := self._exited_rank()) is not None:
            self._refuse_exit(rank, call)
        if all(record[:2] == (READY, records[0].call) for record in records):
            tag = next(record.batches for record in records if record.batches) & BATCH_TAG
            ranks = [
                rank for rank, record in enumerate(records) if record.batches & BATCH_TAG == tag
            ]
            odd = next(r for r in ranks if records[r].batches != records[ranks[0]].batches)
            outlines = self.compared if self.rank in ranks else []
            phrases = [phrase for outline in outlines for phrase in outline.describe()]
            raise self._exchange_reports(
                phrases, lambda reports: ValuesMismatch(difference(reports, ranks[0], odd))
            )
        lines = [] if self.attendant is None else self.attendant.describe()
        if not any(call in line or line.count(" from C") for line in lines):
            lines.append(f"called {call}")
        raise self._exchange_reports(lines, self._cause_in)

    def _cause_in(self, reports: list[Any]) -> BaseException:
        numbered = list(zip(self.numbers, reports, strict=True))
        for rank, report in numbered:
            if isinstance(report, Failure):
                return report.exception(rank)
        listed = [f"rank {rank}: {line}" for rank, own in numbered for line in own]
        return TowerMismatchError("\n  ".join(["the ranks made different calls:", *listed]))

    def _exchange_reports(
        self, report: object, conclusion: Callable[[list[Any]], BaseException]
    ) -> BaseException:
        are_apart = len({record.call for record in self.records}) > 1
        self.stale_notices += [
            rank
            for rank, record in enumerate(self.records)
            if rank != self.rank and record.state == FAILED and record.amount
        ]
        parcels = self._circulate(_REPORT, encode(report, False))
        error = conclusion(
            [parcels[rank].open() if rank in parcels else report for rank in range(self.size)]
        )
        self.reported = id(error)
        if are_apart:
            self._note_parting(error)
        return error

    def _exited_rank(self) -> int | None:
        for rank, record in zip(self.numbers, self.records, strict=True):
            if record.state == EXITED:
                self._note_exit(rank)
                return rank
        return None

    def _send_notices(self) -> None:
        raise NotImplementedError

    def _note_exit(self, rank: int) -> None:
        self.broken = f"rank {rank} exited"

    def _refuse_exit(self, rank: int, call: str) -> NoReturn:
        raise TowerMismatchError(f"rank {rank} exited while rank {self.rank} was in {call}")

    def _note_parting(self, error: BaseException) -> None:
        """The ranks were in different calls when they all got this error."""

    def _encode_layout(self, layout: Layout) -> bytes:
        return _messages.encode_layout(layout)

    def _decode_layouts(self, data: bytes) -> list[Layout]:
        return _messages.decode_layouts(data)

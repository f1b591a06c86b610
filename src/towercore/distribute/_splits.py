"""The groups that the towers of one run have made with `split`."""

from collections.abc import Callable
from time import monotonic
from typing import Any

from towercore._kernels.collectives.meeting import Meeting, Seat, Tower
from towercore.devices._worker import POLL_SECONDS
from towercore.distribute._deadlock import Members, Position, position_of, stuck_towers
from towercore.distribute._group import Courier, Group
from towercore.errors import InvalidArgumentError

MAX_GROUPS = 4096  # of one tower, in one run


class Splits:
    """Groups of the same towers share a meeting, and serial numbers tell their calls apart."""

    def __init__(
        self, whole: Meeting, towers: list[Tower], new_meeting: Callable[[Group], Meeting]
    ) -> None:
        self._whole: Group = whole.group
        self._towers, self._new_meeting = towers, new_meeting
        self.meetings: dict[Members, Meeting] = {self._whole.members: whole}
        self.courier: Courier | None = None
        self._serials = [0] * len(towers)
        self._num_groups = [0] * len(towers)
        self._positions: dict[int, Position] = {}  # of the towers here, at the last look
        self._told: dict[int, Position] = {}
        self._next_look = 0.0

    def split(self, parent: Group, call: str, colors: list[int]) -> list[tuple[Seat, int]]:
        """Each tower's seat in its new group, and the group's serial number."""
        here = [tower - self._whole.first for tower in parent.tower_ids]
        with parent.preparing(call):
            offers = list(map(self._offer, here, colors))
        with parent.transfer():  # All ranks make the group and its courier, or none does.
            offers = parent.all_values(call, offers)
            self.courier = self.courier or self._whole.new_courier()
            serial = 1 + max(offer[1] for offer in offers)
            meetings = {color: self._meeting_of(parent, offers, color) for color in set(colors)}
            seats = []
            for local, color in zip(here, colors, strict=True):
                self._serials[local], meeting = serial, meetings[color]
                index = meeting.group.tower_ids.index(self._whole.first + local)
                seats.append((self._towers[local].seat(meeting, index), serial))
            return seats

    def _offer(self, local: int, color: int) -> tuple[int, int, int]:
        """With a tag for the new group's messages, which no other group has in this process."""
        if self._num_groups[local] >= MAX_GROUPS:
            raise InvalidArgumentError(
                f"a tower can be in at most {MAX_GROUPS} different groups in one for_each_tower"
            )
        return color, self._serials[local], self._num_groups[local] * len(self._towers) + local

    def _meeting_of(self, parent: Group, offers: list[Any], color: int) -> Meeting:
        tags = {m: o[2] for m, o in zip(parent.members, offers, strict=True) if o[0] == color}
        members = tuple(tags)
        if members not in self.meetings:
            group = self._whole.subgroup(tags, self.courier)
            self.meetings[members] = self._new_meeting(group)
            for tower in group.tower_ids:
                self._num_groups[tower - self._whole.first] += 1
        return self.meetings[members]

    def is_deadlocked(self) -> bool:
        """Whether a tower here waits for ever in a group. The caller asks as often as it likes."""
        if monotonic() < self._next_look:
            return False
        self._next_look = monotonic() + POLL_SECONDS
        before = self._positions
        own = dict(enumerate(map(position_of, self._towers), self._whole.first))
        self._positions = own
        if self.courier is None:
            return bool(stuck_towers(own))
        if own != self._told and any(before.get(tower) == own[tower] for tower in own):
            self.courier.tell(own)
            self._told = own
        # A rank whose towers all wait for the whole group hears of it from one whose do not.
        stuck = stuck_towers({**self.courier.positions, **own})
        return any(tower in stuck and own[tower].group != self._whole.members for tower in own)

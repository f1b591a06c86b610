"""The groups that the towers of one run have made with `split`."""

import collections
from typing import Any

from towercore._kernels.exchange import Meeting, Run, Seat
from towercore.distribute._group import Group
from towercore.errors import InvalidArgumentError
from towercore.protocol.deadlock import Members

MAX_GROUPS = 4096  # the most different groups that one tower may join in one run


def split(parent: Group, colors: list[int], run: Run) -> list[tuple[Seat, int]]:
    """Each tower's seat in its new group, and the group's serial number."""
    splits: Splits = run.splits or Splits(run)
    run.splits = splits
    return splits.split(parent, colors)


class Splits:
    """The groups of one run.

    Groups of the same towers share one meeting. Each has a serial number in the names of its calls,
    so that calls on two of them do not match.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._towers, self._courier = run, run.towers, run.courier
        self._whole: Group = run.group
        self._meetings: dict[Members, Meeting] = {self._whole.members: run.meetings[0]}
        self._serials = [0] * len(self._towers)
        self._num_groups = [0] * len(self._towers)

    def split(self, parent: Group, colors: list[int]) -> list[tuple[Seat, int]]:
        """Exchange the towers' colors, and seat each tower of this process in its group.

        With each color, a rank offers an area of shared memory in which that group could meet.
        """
        here = [tower - self._whole.first for tower in parent.tower_ids]
        if max(self._num_groups[local] for local in here) >= MAX_GROUPS:
            raise InvalidArgumentError(
                f"a tower can be in at most {MAX_GROUPS} different groups in one for_each_tower"
            )
        areas = {color: parent.link and self._courier.offer() for color in dict.fromkeys(colors)}
        own = [(c, self._serials[local], areas[c]) for local, c in zip(here, colors, strict=True)]
        with parent.unbroken(after_last=True):  # All ranks make the group, or none goes on.
            offers = parent.all_values(own, last=True)
            serial, seats = 1 + max(offer[1] for offer in offers), []
            meetings = {color: self._meeting_of(parent, offers, color) for color in areas}
            for local, color in zip(here, colors, strict=True):
                self._serials[local], meeting = serial, meetings[color]
                index = meeting.group.tower_ids.index(self._whole.first + local)
                seats.append((self._towers[local].seat_at(meeting, index), serial))
            return seats

    def _meeting_of(self, parent: Group, offers: list[Any], color: int) -> Meeting:
        """The meeting of one color's towers. An offered area that goes unused is taken back."""
        areas = {m: o[2] for m, o in zip(parent.members, offers, strict=True) if o[0] == color}
        members, whole, link = tuple(areas), self._whole, None
        here = [tower - whole.first for tower in members if tower in parent.tower_ids]
        counts = collections.Counter(map(whole.rank_of, members))
        if len(counts) > 1 and members not in self._meetings:
            link = self._courier.connect(members, {whole.rank_of(m): areas[m] for m in members})
        elif parent.link is not None:
            self._courier.take_back(areas[whole.first + here[0]])
        if members not in self._meetings:
            devices = tuple(whole.devices[local] for local in here)
            group = Group(devices, whole.packer, members, "member", link, [*counts.values()])
            self._meetings[members] = self._run.new_meeting(group)
            for local in here:
                self._num_groups[local] += 1
        return self._meetings[members]

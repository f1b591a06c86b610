"""Finds towers that wait for each other: in different groups, or in a fill and elsewhere."""

from time import monotonic
from typing import Any, NamedTuple

Members = tuple[int, ...]

_QUIET_SECONDS = 0.2  # that a tower waits before its rank tells all others where its towers are


class Position(NamedTuple):
    """Where a tower waits, or last did. The counts of all its arrivals are read after that."""

    group: Members  # which is empty while it waits in a fill
    awaited: Members  # the towers that must come too: the group, or one partner in the fill
    count_there: int  # it is this many arrivals at the group, or fills with the partner
    arrivals: dict[Members, int]
    fills: dict[int, int]  # that it has begun with each partner

    def lacks(self, tower: int, position: "Position") -> bool:
        """Whether this tower has yet to come to the position of another."""
        if position.group:
            return self.arrivals.get(position.group, 0) < position.count_there
        return self.fills.get(tower, 0) < position.count_there


def position_of(tower: Any) -> Position:
    fill = tower.awaited
    seat, count, arrivals = tower.position()
    counts = {each.meeting.group.members: number for each, number in arrivals.items()}
    if fill is not None:
        return Position((), fill[:1], fill[1], counts, tower.fills())
    group = () if seat is None else seat.meeting.group.members
    return Position(group, group, count, counts, tower.fills())


def stuck_towers(positions: dict[int, Position]) -> set[int]:
    """Those that wait for one of the others to arrive, so that none of them can be the first.

    That stays true for good, so the positions may be of different ages, and some may be missing.
    """
    stuck = set(positions)
    while True:
        still = {
            tower
            for tower in stuck
            for own in [positions[tower]]
            if any(m in stuck and positions[m].lacks(tower, own) for m in own.awaited)
        }
        if still == stuck:
            return stuck
        stuck = still


class Watch:
    """What the caller of one run has seen of its towers."""

    def __init__(self) -> None:
        self._since: dict[int, tuple[Position, float]] = {}
        self._told: dict[int, Position] = {}

    def finds_deadlock(self, run: Any) -> bool:
        """Whether a tower here waits for ever, in a fill or in a group of some of the towers."""
        own = dict(enumerate(map(position_of, run.towers), run.group.first))
        if run.courier is None:
            return bool(stuck_towers(own))
        now, is_stalled = monotonic(), False
        for (number, position), tower in zip(own.items(), run.towers, strict=True):
            if self._since.get(number, (None,))[0] != position:
                self._since[number] = position, now
            is_waiting = tower.is_waiting or tower.awaited is not None
            is_stalled |= is_waiting and now - self._since[number][1] >= _QUIET_SECONDS
        if is_stalled and own != self._told:
            run.courier.tell(own)
            self._told = own
        # A rank whose towers all wait for the whole group hears of it from one whose do not.
        stuck = stuck_towers({**run.courier.positions(), **own})
        return any(tower in stuck and own[tower].group != run.group.members for tower in own)

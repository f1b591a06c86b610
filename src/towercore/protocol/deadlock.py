"""Finds towers that wait for each other for ever, in different groups or in fills of a plan."""

from time import monotonic
from typing import Any, NamedTuple

Members = tuple[int, ...]

# Once a tower has waited this long, its rank tells all other ranks where its towers are.
_QUIET_SECONDS = 0.2


class Position(NamedTuple):
    """Where a tower waits, or last waited.

    `arrivals` and `fills` are read after the other fields, so they are at least as recent.
    """

    group: Members  # the group that it waits in, or () in a fill
    awaited: Members  # the towers that must come too: the group, or one partner in the fill
    count_there: int  # the number of this arrival at the group, or of this fill with the partner
    arrivals: dict[Members, int]  # how often it has arrived at each of its groups
    fills: dict[int, int]  # how many fills it has begun with each partner

    def lacks(self, tower: int, position: "Position") -> bool:
        """Whether the tower that is here has yet to come to `position`, where `tower` waits."""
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
    """The largest set of towers of which each waits for another in the set, so that none can go on.

    A deadlock never ends, so the positions may be of different ages, and some may be missing.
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
    """Looks for deadlocks in one run, and remembers since when each tower has been where it is."""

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
        # Towers that wait for the whole group need not report: another rank's failure frees them.
        stuck = stuck_towers({**run.courier.positions(), **own})
        return any(tower in stuck and own[tower].group != run.group.members for tower in own)

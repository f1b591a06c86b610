"""Finds towers that wait for each other in different groups."""

from typing import NamedTuple

from towercore._kernels.exchange.core import Tower

Members = tuple[int, ...]


class Position(NamedTuple):
    """The group at which a tower last arrived, as its `count`th arrival there.

    `arrivals` has such a count for each of its groups, and is read after the others.
    """

    group: Members
    count_there: int
    arrivals: dict[Members, int]


def position_of(tower: Tower) -> Position:
    seat, count, arrivals = tower.position()
    counts = {each.meeting.group.members: number for each, number in arrivals.items()}
    return Position(() if seat is None else seat.meeting.group.members, count, counts)


def stuck_towers(positions: dict[int, Position]) -> set[int]:
    """Those that wait for one of the others to arrive, so that none of them can be the first.

    That stays true for good, so the positions may be of different ages, and some may be missing.
    """
    stuck = set(positions)
    while True:
        still = {
            tower
            for tower in stuck
            for group, count, _ in [positions[tower]]
            if any(m in stuck and positions[m].arrivals.get(group, 0) < count for m in group)
        }
        if still == stuck:
            return stuck
        stuck = still

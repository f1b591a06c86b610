"""Decides which of the ranks' new variables are the same one.

Variables of one name, shape and dtype are matched in the order in which they were made. If the
ranks have made different numbers of them, the further ones are each rank's own.
"""

import collections
from collections.abc import Iterable
from typing import NamedTuple

from towercore.distribute._variable import Birth, Variable

Kind = tuple[str | None, tuple[int, ...], str]


class Candidates(NamedTuple):
    """One rank's variables that have not been matched yet, by name, shape and dtype.

    The `new` ones were made since the last check, and the `older` ones found no match before.
    """

    new: dict[Kind, list[Variable]]
    older: dict[Kind, list[Variable]]

    @classmethod
    def of(cls, new: Iterable[Variable], older: Iterable[Variable]) -> "Candidates":
        return cls(_by_kind(new), _by_kind(each for each in older if not each._birth.is_copy))

    def births(self) -> "Births":
        """How each was made, which is all that the other ranks need to know of it."""
        new, older = ({k: [v._birth for v in own] for k, own in part.items()} for part in self)
        return Births(new, older)


class Births(NamedTuple):
    new: dict[Kind, list[Birth]]
    older: dict[Kind, list[Birth]]


def _by_kind(variables: Iterable[Variable]) -> dict[Kind, list[Variable]]:
    kinds: dict[Kind, list[Variable]] = {}
    for variable in variables:
        if not variable._birth.is_local:
            kinds.setdefault((variable.name, variable.shape, str(variable.dtype)), []).append(
                variable
            )
    return kinds


def match(own: Candidates, by_rank: list[Births]) -> tuple[list[Variable], bool]:
    """This rank's variables that all ranks have, in an order that is the same on all.

    It also returns whether the ranks had different numbers of some kind, so that it had to choose.
    """
    matched, is_ambiguous = [], False
    for kind in dict.fromkeys(kind for births in by_rank for kind in births.new):
        # What one rank's towers build on first use, another rank may have built beforehand.
        is_lazy = any(each.is_in_tower for births in by_rank for each in births.new.get(kind, ()))
        lists = [b.new.get(kind) or (b.older.get(kind, []) if is_lazy else []) for b in by_rank]
        fewest = min(lists, key=len)
        if fewest:
            is_ambiguous |= len(fewest) < max(map(len, lists))
            matched += _most_like(fewest, own.new.get(kind) or own.older[kind])
    return matched, is_ambiguous


def _most_like(births: list[Birth], variables: list[Variable]) -> list[Variable]:
    """Choose as many variables as there are `births`, and keep them in their order.

    It prefers those that the same calls made, then originals to copies, and then earlier ones.
    """
    wanted, ranking = collections.Counter(births), []
    for position, variable in enumerate(variables):
        ranking.append((wanted[variable._birth] <= 0, variable._birth.is_copy, position))
        wanted[variable._birth] -= 1
    chosen = sorted(position for *_, position in sorted(ranking)[: len(births)])
    return [variables[position] for position in chosen]

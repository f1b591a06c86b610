"""Checks that all ranks give an operation on a grid the same arguments."""

from collections.abc import Callable
from typing import Any, Protocol

from towercore._kernels.arrays import digest_of
from towercore._kernels.exchange import sides_text
from towercore.distribute._group import Group
from towercore.protocol.halo_rules import Sides, as_given
from towercore.protocol.mismatch import ValuesMismatch


class Strategy(Protocol):
    """What a grid needs of the strategy that it is on."""

    _group: Group

    def for_each_tower(self, fn: Callable[[], Any], /) -> Any: ...


def compare_ranks(group: Group, arguments: str) -> None:
    """Raise on all ranks unless they describe their arguments in the same words."""
    if group.link is None or group.agree(digest_of(arguments)):
        return
    texts = group.all_values([arguments])
    odd = next(rank for rank, text in enumerate(texts) if text != texts[0])
    raise ValuesMismatch(
        f"the ranks gave {group.link.call.partition('(')[0]} different arguments:\n"
        f"  rank 0: {texts[0]}\n  rank {odd}: {texts[odd]}"
    )


def common_chunks(group: Group, own: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """The shape of the chunks of the first rank that has any. All must move the same pieces."""
    return next(filter(None, group.all_values([own])), None)


def boundary_text(boundaries: tuple[Sides, ...]) -> str:
    return f"boundary={as_given(list(map(sides_text, boundaries)))}"

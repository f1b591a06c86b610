from collections.abc import Callable
from typing import Any

from towercore._kernels.collectives.roster import Roster

def deliver(
    group: Roster, call: str, make: Callable[[], list[Any]], outs: list[Any], are_equal: bool
) -> list[Any]: ...

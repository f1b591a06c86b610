from typing import Any

from towercore._kernels.collectives.roster import Roster

def reduce_scatter(
    group: Roster, call: str, payloads: list[Any], option: tuple[str, Any]
) -> list[Any]: ...

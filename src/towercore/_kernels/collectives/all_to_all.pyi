from typing import Any

from towercore._kernels.collectives.roster import Roster

def all_to_all(
    group: Roster, call: str, payloads: list[Any], option: tuple[Any, Any]
) -> list[Any]: ...

from typing import Any

from towercore._kernels.collectives.roster import Roster

def all_gather(group: Roster, call: str, payloads: list[Any], axis: Any) -> list[Any]: ...

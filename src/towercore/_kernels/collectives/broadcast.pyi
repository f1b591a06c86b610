from typing import Any

from towercore._kernels.collectives.roster import Roster

def broadcast(group: Roster, call: str, payloads: list[Any], root: int) -> list[Any]: ...

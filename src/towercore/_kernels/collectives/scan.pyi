from typing import Any

from towercore._kernels.collectives.roster import Roster

def scan(group: Roster, call: str, payloads: list[Any], option: tuple[str, bool]) -> list[Any]: ...

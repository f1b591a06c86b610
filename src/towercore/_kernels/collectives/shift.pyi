from typing import Any

from towercore._kernels.collectives.roster import Roster

def shift(group: Roster, call: str, payloads: list[Any], option: tuple[int, bool]) -> list[Any]: ...

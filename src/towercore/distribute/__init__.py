"""The contexts and groups of towers, and the values and variables that towers share."""

from towercore.distribute._collectives import TowerGroup
from towercore.distribute._context import (
    CrossTowerContext,
    DistributionContext,
    InTowerContext,
    current_context,
    current_tower_context,
)
from towercore.distribute._metrics import TowerLocalVariable
from towercore.distribute._values import Mirrored, PerDevice
from towercore.distribute._variable import Variable

__all__ = [
    "CrossTowerContext",
    "DistributionContext",
    "InTowerContext",
    "Mirrored",
    "PerDevice",
    "TowerGroup",
    "TowerLocalVariable",
    "Variable",
    "current_context",
    "current_tower_context",
]

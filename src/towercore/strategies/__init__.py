"""The strategies, which own the towers, hand out their data and run functions on them."""

from towercore.strategies._mirrored import MirroredStrategy
from towercore.strategies._strategy import DistributionStrategy, current_strategy

__all__ = ["DistributionStrategy", "MirroredStrategy", "current_strategy"]

"""The strategies, which run towers and offer all that the packages under this one can do."""

from towercore.strategies._mirrored import MirroredStrategy
from towercore.strategies._strategy import DistributionStrategy, current_strategy

__all__ = ["DistributionStrategy", "MirroredStrategy", "current_strategy"]

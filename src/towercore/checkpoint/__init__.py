"""Save and restore a model, its optimizer, the step and the random streams."""

from towercore.checkpoint._state import load, save

__all__ = ["load", "save"]

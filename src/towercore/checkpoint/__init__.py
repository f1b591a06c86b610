"""Save and restore a model, its optimizer, the step and the random streams."""

from towercore.checkpoint._state import load, load_weights, save

__all__ = ["load", "load_weights", "save"]

"""Serves trained models, with streams and narrow weights."""

from towercore.nn.serving._quantize import quantize
from towercore.nn.serving._stream import Stream

__all__ = ["Stream", "quantize"]

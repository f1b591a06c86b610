"""Layers, recurrent cells and optimizers."""

from towercore.nn._combinators import Compose, Concatenate, Sequential
from towercore.nn._layer import Layer, Mode, Reuse
from towercore.nn._tuples import LSTMState, RNNTuple

__all__ = [
    "Compose",
    "Concatenate",
    "LSTMState",
    "Layer",
    "Mode",
    "RNNTuple",
    "Reuse",
    "Sequential",
]

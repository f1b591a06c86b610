"""Layers, recurrent cells and optimizers."""

from towercore.nn._combinators import Compose, Concatenate, Sequential
from towercore.nn._dense import Embedding, Linear
from towercore.nn._layer import Layer, Mode, Reuse
from towercore.nn._loss import softmax_cross_entropy
from towercore.nn._optimizers import SGD, Adam
from towercore.nn._tuples import LSTMState, RNNTuple

__all__ = [
    "SGD",
    "Adam",
    "Compose",
    "Concatenate",
    "Embedding",
    "LSTMState",
    "Layer",
    "Linear",
    "Mode",
    "RNNTuple",
    "Reuse",
    "Sequential",
    "softmax_cross_entropy",
]

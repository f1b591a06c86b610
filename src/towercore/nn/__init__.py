"""Layers, recurrent cells and optimizers."""

from towercore.nn._combinators import Compose, Concatenate, Sequential
from towercore.nn._dense import Embedding, Linear
from towercore.nn._layer import Layer, Mode
from towercore.nn._loss import mean_squared_error, softmax_cross_entropy
from towercore.nn._optimizers import SGD, Adam
from towercore.nn._parameters import Reuse
from towercore.nn._tuples import LSTMState, RNNTuple
from towercore.nn.cells import (
    RNN,
    BasicRNNCell,
    BidirectionalRNN,
    BoundCell,
    DeviceWrapper,
    DropoutWrapper,
    GRUCell,
    LSTMCell,
    ResidualWrapper,
    RNNCell,
    StackedCell,
)
from towercore.nn.interchange import from_keras, from_onnx, from_torch, load_onnx, to_torch
from towercore.nn.serving import Stream, quantize

__all__ = [
    "RNN",
    "SGD",
    "Adam",
    "BasicRNNCell",
    "BidirectionalRNN",
    "BoundCell",
    "Compose",
    "Concatenate",
    "DeviceWrapper",
    "DropoutWrapper",
    "Embedding",
    "GRUCell",
    "LSTMCell",
    "LSTMState",
    "Layer",
    "Linear",
    "Mode",
    "RNNCell",
    "RNNTuple",
    "ResidualWrapper",
    "Reuse",
    "Sequential",
    "StackedCell",
    "Stream",
    "from_keras",
    "from_onnx",
    "from_torch",
    "load_onnx",
    "mean_squared_error",
    "quantize",
    "softmax_cross_entropy",
    "to_torch",
]

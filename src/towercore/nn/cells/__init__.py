"""Recurrent cells, their wrappers, and the drivers that run them over sequences."""

from towercore.nn.cells._bound import BoundCell
from towercore.nn.cells._builtin import BasicRNNCell, GRUCell, LSTMCell
from towercore.nn.cells._cell import RNNCell
from towercore.nn.cells._device_wrapper import DeviceWrapper
from towercore.nn.cells._drivers import RNN, BidirectionalRNN
from towercore.nn.cells._stack import StackedCell
from towercore.nn.cells._wrappers import DropoutWrapper, ResidualWrapper

__all__ = [
    "RNN",
    "BasicRNNCell",
    "BidirectionalRNN",
    "BoundCell",
    "DeviceWrapper",
    "DropoutWrapper",
    "GRUCell",
    "LSTMCell",
    "RNNCell",
    "ResidualWrapper",
    "StackedCell",
]

"""A user's own classes. Stored pickles and checkpoints name them, so they must stay here."""

import dataclasses

import numpy as np

from towercore import nn


@dataclasses.dataclass
class Position:
    rows: np.ndarray
    epoch: float


class Scale(nn.Layer):
    def forward_without_context(self, x, mode):
        return x * self.get_parameter("w", x.dtype, x.shape[-1:])


class BoundAverage(nn.BoundCell):
    def __init__(self, weights):
        self.weights = weights
        self.output_shape = self.state_shape = weights.shape[1:]

    def step(self, x, state):
        h = 0.5 * state + x @ self.weights
        return h, h, None


class Average(nn.RNNCell):
    def create_cell_without_context(self, mode, input_shape):
        return BoundAverage(self.get_parameter("weights", np.float64, (*input_shape, 2)))

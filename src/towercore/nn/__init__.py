"""Layers, recurrent cells, losses and optimizers; and the importing and serving of models.

A cell computes one step, and a driver, which is `RNN` or `BidirectionalRNN`, runs a cell over a
sequence. Wrappers and stacks are cells made of other cells. A wrapper has the state of the cell
that it wraps, and the name None leaves the paths of that cell's parameters as they are.

Cells
-----
`BasicRNNCell`, `LSTMCell` and `GRUCell` run whole sequences in C, without the GIL, on the current
device's cores. They do so inside wrappers and stacks too. A step has the bits of a sequence of
length one, and no result depends on the number of threads. The last bits can differ between
instruction sets, since some fuse multiplication with addition.

Their matrices start as Glorot uniform, and their biases and peepholes as zeros. Once a cell has
weights, it refuses an input of another dtype. It keeps them packed for the kernels from call to
call, and packs them anew after an assignment.

If the initial `h` is None or all zeros, the first step skips its product with ``recurrent_kernel``
and its share of that gradient. So an infinite or NaN weight there first shows in the second step.

Accuracy
--------
The kernels' sigmoid and tanh have a relative error under 2 machine epsilons: 2.4e-7 in float32 and
4.5e-16 in float64. The bound is measured, and not proved. Over 3 million random arguments on
x86-64, against ``long double``, the largest errors were 1.24 epsilons for the sigmoid and 1.66 for
tanh. ``pytest tests/nn/cells -k documented_bound`` checks the bound on your CPU.

Below -87 in float32, or -708 in float64, the sigmoid stays at its value there, which is about
1.6e-38 or 3.3e-308. NaN passes through. Subnormal numbers count as zero inside the built-in cells
and graphs from `load_onnx`, and nowhere else.
"""

from towercore.nn._dense import Embedding, Linear
from towercore.nn._layer import Compose, Concatenate, Layer, Mode
from towercore.nn._loss import mean_squared_error, softmax_cross_entropy
from towercore.nn._optimizers import SGD, Adam
from towercore.nn._parameters import Reuse
from towercore.nn._sequential import Sequential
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

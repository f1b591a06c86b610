"""Writes one of each picklable kind of object, with the results that it should give.

    python tests/support/pickled.py FILE

Run it with a release installed, and keep the file unchanged from then on.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

import towercore as tc
from towercore import nn

TOKENS = np.arange(12).reshape(4, 3) % 5
X = np.sin(np.arange(36.0)).reshape(4, 3, 3)
TREE = {"b": [np.arange(6.0).reshape(2, 3), np.arange(3)], "a": (np.float32(2),)}


def model():
    lstm = nn.LSTMCell("lstm", 4, peepholes=True, projection=3, cell_clip=2, recurrent_bias=True)
    cells = [
        nn.DeviceWrapper("pinned", lstm, "/cpu:0"),
        nn.ResidualWrapper("residual", nn.BasicRNNCell("tanh", 3)),
        nn.DropoutWrapper("dropout", nn.BasicRNNCell("relu", 5, activation="relu"), input_rate=0.5),
    ]
    grus = nn.GRUCell("after", 2), nn.GRUCell("before", 3, reset_after=False)
    layers = [
        nn.Embedding("embedding", 5, 3, float),
        nn.RNN("rnn", nn.StackedCell("stack", cells), reverse=True),
        nn.BidirectionalRNN("both", *grus),
        nn.Linear("linear", 2),
    ]
    return nn.Sequential("model", layers).build(TOKENS)


def train(optimizer):
    """One step without dropout. Returns the output before it."""
    (output, _), pullback = optimizer.model.vjp(TOKENS, nn.Mode.EVALUATION)
    optimizer.apply(pullback(output - 1)[1])
    return output


def optimizer_case(optimizer):
    train(optimizer)
    return pickle.dumps(optimizer), [train(optimizer) for _ in range(3)]


def cases():
    """Each pickle is kept apart, as bytes, beside plain data."""
    buffers, info = tc.pack(TREE)
    packer = tc.AggregateSmallTensorsPacker(max_bytes=64, max_groups=3)
    packed, packer_info = packer.pack([[X[0], X, X[1]]])
    heads = (nn.Linear("a", 2) >> (nn.Linear("b", 1) + nn.Linear("c", 2).map(np.tanh))).build(X)
    variable = tc.Variable(np.arange(3.0), name="v", trainable=False)
    variable.assign(variable.value + 1)
    devices = [tc.list_devices()[0], tc.simulated_devices(2)[1], tc.Device("own", cpus=[0])]
    with tc.MirroredStrategy(2, packer=packer, seed=7, timeout=30) as strategy:
        return {
            "pack": (pickle.dumps(info), buffers),
            "packer": (pickle.dumps((packer, packer_info)), packed),
            "slices": pickle.dumps(tc.IndexedSlices([2, 0, 2], np.ones((3, 2)), (4, 2))),
            "sgd": optimizer_case(nn.SGD(model(), 0.25, momentum=0.5)),
            "adam": optimizer_case(nn.Adam(model(), 0.05, clip_norm=0.1)),
            "unbuilt": pickle.dumps(nn.RNN("rnn", nn.LSTMCell("lstm", 2), batch_first=True)),
            "heads": (pickle.dumps(heads), heads(X)),
            "variable": pickle.dumps(variable),
            "devices": pickle.dumps(devices),
            "strategy": pickle.dumps(strategy),
            "shards": pickle.dumps(strategy.distribute(np.arange(5), axis=0)),
        }


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(cases()))

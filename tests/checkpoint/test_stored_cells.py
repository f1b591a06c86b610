"""A stored file pins the paths, layouts and meaning of every built-in layer's parameters."""

import math
from pathlib import Path

import numpy as np

import towercore as tc
from towercore import nn

STORED = Path(__file__).with_name("version1-cells.safetensors")
TOKENS = np.arange(12).reshape(4, 3) % 5


def make():
    lstm = nn.LSTMCell("lstm", 4, peepholes=True, projection=3, forget_bias=1, recurrent_bias=True)
    stack = nn.StackedCell("stack", [lstm, nn.BasicRNNCell("basic", 2)])
    grus = nn.GRUCell("after", 2), nn.GRUCell("before", 3, reset_after=False)
    layers = [nn.Embedding("embedding", 5, 3, float), nn.RNN("rnn", stack)]
    layers += [nn.BidirectionalRNN("both", *grus), nn.Linear("linear", 2)]
    model = nn.Sequential("model", layers).build(TOKENS)
    return model, nn.SGD(model, 0.25, momentum=0.5)


def step(model, optimizer):
    (output, _), pullback = model.vjp(TOKENS)
    optimizer.apply(pullback(output - 1)[1])
    return output


def test_the_stored_model_computes_and_trains_as_it_did():
    with tc.MirroredStrategy(1) as strategy:
        model, optimizer = make()
        extra = tc.checkpoint.load(STORED, model, optimizer)
        assert (strategy.step, strategy.seed) == (2, 11)
        outputs = [step(model, optimizer) for _ in range(2)]
    np.testing.assert_allclose(outputs, extra["next_outputs"], rtol=1e-9)
    assert extra["plain"] == (b"\x00\xff", 1 + 2j, -math.inf, None, "text", True)
    assert type(extra["state"]) is nn.LSTMState

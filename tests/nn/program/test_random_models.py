"""Random models, run in every way, against their equations in NumPy."""

import numpy as np
import pytest
from support.cells import (
    CELLS,
    Leaky,
    assert_close,
    assert_same,
    check_gradients,
    random_like,
    randomize,
    reference_step,
    sigmoid,
)

import towercore as tc
from towercore import nn
from towercore._kernels import program as kernels
from towercore._kernels.arrays import map_leaves

pytestmark = pytest.mark.timeout(60)
ACTIVATIONS = {None: lambda x: x, "tanh": np.tanh, "sigmoid": sigmoid}


class Gain(nn.Layer):
    def forward_without_context(self, input, mode):
        return input * self.get_parameter("gain", input.dtype, input.shape[-1:])

    def vjp_without_context(self, input, mode):
        gain = self.get_parameter("gain", input.dtype, input.shape[-1:])
        return input * gain, lambda d: (d * gain, {"gain": (d * input).sum((0, 1))})


class Delegating(nn.RNNCell):
    """A user's cell that binds to what another cell does."""

    def __init__(self, name, cell):
        super().__init__(name)
        self.cell = cell

    def create_cell_without_context(self, mode, input_shape):
        return self.cell.create_cell(mode, input_shape)


def random_cell(rng, name, inputs, units, depth):
    kinds = ["plain", "stack", "residual", "dropout", "device", "delegating"]
    kind = rng.choice(kinds) if depth else "plain"

    def inner(name="in", inputs=inputs, units=units):
        return random_cell(rng, name, inputs, units, depth - 1)

    if kind == "stack":
        sizes = [inputs, *rng.choice([units, 3, 17], rng.integers(3)), units]
        cells = [inner(f"c{i}", *map(int, sizes[i : i + 2])) for i in range(len(sizes) - 1)]
        return nn.StackedCell(name, cells)
    if kind == "residual" and inputs == units:
        return nn.ResidualWrapper(name, inner())
    if kind == "dropout":
        rates = zip(
            ("input_rate", "output_rate", "state_rate"), rng.choice([0, 0.3], 3), strict=True
        )
        return nn.DropoutWrapper(name, inner(), **dict(rates))
    if kind == "device":
        return nn.DeviceWrapper(name, inner(), f"SIM:{rng.integers(3)}")
    if kind == "delegating":
        return Delegating(name, inner())
    smooth = [key for key in CELLS if "relu" not in key and key != "lstm_full"]
    return CELLS[rng.choice([*smooth, "user"])](name, units)


def random_model(rng):
    layers, width = [], 4
    for index in range(rng.integers(1, 5)):
        kind, units = rng.choice(5) if index else 0, int(rng.choice([width, width, 5, 18]))
        linear = nn.Linear(f"l{index}", units, activation=rng.choice(list(ACTIVATIONS)))
        if kind < 2:
            layers.append(nn.RNN(f"r{index}", random_cell(rng, "cell", width, units, 3)))
        elif kind == 2:
            layers.append(Gain(f"g{index}") >> linear)
        else:
            layers.append(linear if kind == 3 else linear.map(np.sin, lambda x, d: d * np.cos(x)))
        width = units
    if rng.random() < 0.3:
        layers.insert(0, Gain("front"))
    if rng.random() < 0.3:
        layers[:2] = [nn.Sequential("inner", layers[:2])]
    if rng.random() < 0.3:
        layers.append(nn.Linear("head", 2) + Gain("tail"))
    return nn.Sequential("model", layers)


def expected_step(layer, x, state):
    """The output and the new state, from the layer's attributes and parameters alone."""
    own = {name: found.variable.value for name, found in layer._parameters.items()}
    if isinstance(layer, nn.Sequential | nn.StackedCell):
        members = layer.layers if isinstance(layer, nn.Sequential) else layer.cells
        carriers = [each for each in members if each._recurrent or isinstance(each, nn.RNNCell)]
        is_bare = isinstance(layer, nn.Sequential) and len(carriers) == 1
        states, new = iter([state] if is_bare else state), []
        for member in members:
            x, after = expected_step(member, x, next(states) if member in carriers else None)
            new += [after] * (member in carriers)
        return x, new[0] if is_bare else tuple(new)
    if hasattr(layer, "cell"):
        y, state = expected_step(layer.cell, x, state)
        return y + x if isinstance(layer, nn.ResidualWrapper) else y, state
    if isinstance(layer, Leaky):
        h = np.tanh(x @ own["w"] + 0.5 * state["h"] + state["more"][0][:, None])
        return h, {"h": h, "more": [h.mean(1), None]}
    if isinstance(layer, nn.RNNCell):
        return reference_step(layer, x, state)
    if isinstance(layer, nn.Linear):
        return ACTIVATIONS[layer.activation](x @ own["kernel"] + own["bias"]), None
    if isinstance(layer, nn.Concatenate):
        return [expected_step(each, x, None)[0] for each in layer.layers], None
    if isinstance(layer, nn.Compose):
        return expected_step(layer.second, expected_step(layer.first, x, None)[0], None)
    return x * own["gain"] if own else np.sin(expected_step(layer.layer, x, None)[0]), None


@pytest.fixture(params=range(60))
def case(request, monkeypatch, small_thresholds):
    """The thresholds make cells on several devices a pipeline, and the rows make many chunks."""
    rng = np.random.default_rng(request.param)
    for name in "CHUNK_ROWS", "SEGMENT_ROWS", "RING_ROWS", "TILE_ROWS":
        monkeypatch.setattr(kernels, name, int(rng.choice([1, 7, 1000])))
    model, x = random_model(rng), rng.standard_normal((11, 3, 4))
    return model, x, randomize(model, x, rng), rng


def test_the_sequence_its_steps_and_a_stream_agree_with_numpy(case):
    model, x, first, _ = case
    whole, final = model(x, initial_state=first)
    stream, block = nn.Stream(model, 3), nn.Stream(model, 3)
    stream.state = block.state = expected = state = first
    for t in range(len(x)):
        y, expected = expected_step(model, x[t], expected)
        single, state = model(x[t : t + 1], initial_state=state)
        assert_close(map_leaves(lambda leaf, t=t: leaf[t], whole), y)
        assert_close((map_leaves(lambda leaf: leaf[0], single), stream.step(x[t])), (y, y))
    assert_same(block.run(x), whole)
    assert_close((final, state, stream.state, block.state), (expected,) * 4)


def test_gradients_agree_with_differences(case):
    model, x, state, rng = case
    options = {"lengths": [11, 0, 7], "resets": rng.random((11, 3)) < 0.2}
    check_gradients(model, x, state, rng, **(options if rng.random() < 0.5 else {}))


def test_devices_and_chunks_change_no_bit(case, monkeypatch):
    model, x, state, _ = case

    def both_ways():
        with tc.MirroredStrategy(1, seed=1):
            result, pullback = model.vjp(x, initial_state=state, lengths=[11, 0, 7])
        return result, pullback(*random_like(result, np.random.default_rng(0)), wrt_state=True)

    expected = both_ways()
    monkeypatch.setattr(kernels, "CHUNK_ROWS", 1000)
    for _, layer in model._walk():
        if isinstance(layer, nn.DeviceWrapper):
            layer.device = ""
    assert_same(both_ways(), expected)

import os
import sys

import numpy as np
import pytest
from support.cells import BUILT_IN, assert_same, leaves, random_like, randomize

import towercore as tc
from towercore import nn
from towercore.nn.cells import _builtin

AROUND = {
    "bare": lambda cell: cell,
    "device": lambda cell: nn.DeviceWrapper("d", cell, "/cpu:0"),
    "all": lambda cell: nn.StackedCell(
        "s",
        [
            nn.DeviceWrapper(None, nn.ResidualWrapper("r", cell)),
            nn.DropoutWrapper("d", nn.GRUCell("top", 16), input_rate=0.5),
        ],
    ),
}


def built(cell, features=16, batch=2, dtype=np.float64):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, batch, features)).astype(dtype)
    state = randomize(nn.RNN(None, cell), x, rng)
    cell((x[0], state))  # packs the new weights
    return x, state


def general(cell, x, state):
    return cell.vjp(nn.RNNTuple(x, state), nn.Mode.INFERENCE)[0]


def python_calls(function, *args, **keywords):
    events = []
    sys.setprofile(lambda frame, event, arg: events.append(event))
    try:
        function(*args, **keywords)
    finally:
        sys.setprofile(None)
    return events.count("call")


@pytest.mark.parametrize("kind", BUILT_IN)
@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize(
    ("units", "batch", "dtype"), [(16, 1, np.float32), (5, 3, np.float64), (5, 0, np.float32)]
)
def test_a_stream_has_the_bits_of_the_sequence(kind, around, units, batch, dtype):
    cell = AROUND[around](BUILT_IN[kind]("cell", units))
    x, initial = built(cell, units, batch, dtype)
    for first in (initial, None):
        expected, state, outputs = nn.RNN(None, cell)(x, initial_state=first), first, []
        for x_t in np.asfortranarray(x):
            before = [leaf.copy() for leaf in leaves(state)]
            output, new = cell(nn.RNNTuple(x_t, state))
            assert_same(leaves(state), before)
            assert not any(np.shares_memory(output, leaf) for leaf in leaves(new))
            state = new
            outputs.append(output)
        assert_same(nn.RNNTuple(np.stack(outputs), state), expected)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("batch", [1, 3])
def test_a_sequence_of_one_step(batch_first, batch):
    rnn = nn.RNN("rnn", nn.LSTMCell("lstm", 5), batch_first=batch_first)
    x, state = built(rnn.cell, batch=batch)
    x = x[:1].swapaxes(0, int(batch_first))
    assert_same(rnn(x, initial_state=state), rnn.vjp(x, initial_state=state)[0])
    assert not rnn(x, lengths=[0] * batch).output.any()
    assert python_calls(rnn, x, initial_state=state) <= 30


@pytest.mark.parametrize(("around", "most"), [("bare", 16), ("device", 28), ("all", 42)])
def test_a_step_makes_few_python_calls(around, most):
    cell = AROUND[around](nn.LSTMCell("lstm", 16))
    x, state = built(cell)
    assert python_calls(cell, nn.RNNTuple(x[0], state)) <= most


@pytest.mark.parametrize("around", AROUND)
def test_any_change_shows_in_the_next_step(around):
    lstm, rng = BUILT_IN["lstm_full"]("lstm", 16), np.random.default_rng(1)
    cell = AROUND[around](lstm)
    x, state = built(cell)

    def check(change, *args):
        before = cell((x[0], state))
        change(*args)
        after = cell((x[0], state))
        assert not np.array_equal(after.output, before.output)
        assert_same(after, general(cell, x[0], state))

    for variable in cell.parameters().values():
        check(variable.assign, random_like(variable.value, rng) / 4)
    check(setattr, lstm, "forget_bias", -1.0)
    check(nn.SGD(cell).apply, {path: v.value for path, v in cell.parameters().items()})


@pytest.mark.parametrize("around", AROUND)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, state: (x[:, 1:], state),
        lambda x, state: (x[1:], state),
        lambda x, state: (x[0], state),
        lambda x, state: (x.astype(np.float32), state),
        lambda x, state: (x, state[:1]),
        lambda x, state: (x, x),
        lambda x, state: (np.ma.array(x), state),
    ],
)
def test_a_warm_cell_still_refuses_bad_arguments(around, spoil):
    cell = AROUND[around](nn.LSTMCell("lstm", 16))
    x, state = built(cell)
    with pytest.raises(tc.InvalidArgumentError, match=f"^{cell.name}"):
        cell(spoil(x[0], state))


def test_a_step_runs_on_its_device(monkeypatch):
    device, seen, step = tc.list_devices()[0], [], _builtin.quick_step
    cell = nn.DeviceWrapper(None, nn.GRUCell("gru", 4), device.name)
    x, state = built(cell)
    monkeypatch.setattr(
        _builtin, "quick_step", lambda *args: seen.append(os.sched_getaffinity(0)) or step(*args)
    )
    cell((x[0], state))
    assert seen == [set(device.cpus)]


def test_device_functions_and_traces_see_every_step():
    cell, seen = nn.GRUCell("gru", 4), []
    x, state = built(cell)
    with tc.device("", device_function=lambda op: seen.append(op.name)):
        cell((x[0], state))
    nn.DeviceWrapper("d", cell, device_function=lambda op: seen.append(op.name))((x[0], state))
    assert list(dict.fromkeys(seen)) == ["gru", "d/gru"]
    with tc.trace() as trace:
        cell((x[0], state))
    assert [event.name for event in trace.events] == ["gru"]


def test_a_step_in_training_has_dropout():
    cell = nn.DropoutWrapper(None, nn.GRUCell("gru", 64), output_rate=0.5)
    x, state = built(cell)
    assert not cell((x[0], state), nn.Mode.TRAINING).output.all()


def test_a_subclass_is_not_bypassed():
    class Counted(nn.GRUCell):
        def create_cell_without_context(self, mode, input_shape):
            self.bindings += 1
            return super().create_cell_without_context(mode, input_shape)

    cell = Counted("gru", 4)
    cell.bindings = 0
    for _ in range(3):
        nn.StackedCell(None, [cell])((np.ones((1, 2)), None))
    assert cell.bindings == 3

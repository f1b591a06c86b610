import copy
import gc
import pickle
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.cells import BUILT_IN, assert_same, leaves, random_like, randomize

import towercore as tc
from towercore import nn
from towercore._kernels import runtime
from towercore.nn.cells._builtin import _BuiltInCell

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


def afresh(cell, x, state):
    return copy.deepcopy(cell)((x, state))


@pytest.fixture
def bindings(monkeypatch):
    """The labels of the built-in cells, as each is bound."""
    labels, append = [], _BuiltInCell._append_operations
    monkeypatch.setattr(
        _BuiltInCell, "_append_operations", lambda *a: labels.append(a[0]._label()) or append(*a)
    )
    return labels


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


@pytest.mark.parametrize(("around", "most"), [("bare", 18), ("device", 28), ("all", 30)])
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
        assert_same(after, afresh(cell, x[0], state))

    for variable in cell.parameters().values():
        check(variable.assign, random_like(variable.value, rng) / 4)
    for option in ("use_bias", "recurrent_bias", "peepholes"):
        check(setattr, lstm, option, False)
    for option, value in {"forget_bias": -1.0, "cell_clip": 0.05, "projection_clip": 1e-3}.items():
        check(setattr, lstm, option, value)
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
        lambda x, state: (np.ma.array(x, mask=True), state),
    ],
)
def test_a_warm_cell_still_refuses_bad_arguments(around, spoil):
    cell = AROUND[around](nn.LSTMCell("lstm", 16))
    x, state = built(cell)
    with pytest.raises(tc.InvalidArgumentError, match=f"^{cell.name}"):
        cell(spoil(x[0], state))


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


@pytest.mark.parametrize("device", ["", "/cpu:0", "SIM:1"])
def test_a_warm_cell_is_not_bound_again(device, bindings):
    cell = nn.DeviceWrapper("d", AROUND["all"](nn.LSTMCell("lstm", 16)), device)
    x, state = built(cell)
    rnn, both = nn.RNN("rnn", cell), nn.BidirectionalRNN("both", cell, cell)
    for _ in range(3):
        bindings.clear()
        cell((x[0], state)), rnn(x), rnn.vjp(x), both(x)
    assert not bindings


def test_changes_to_wrappers_and_stacks_show_in_the_next_call():
    lower, other = nn.BasicRNNCell("a", 16), nn.GRUCell("b", 16)
    residual = nn.ResidualWrapper("r", lower)
    dropout = nn.DropoutWrapper("d", residual)
    stack = nn.StackedCell("s", [dropout])
    rnn, x = nn.RNN("rnn", stack), built(other)[0]

    def run(rnn):
        with tc.MirroredStrategy(1, seed=1):
            result, pullback = rnn.vjp(x)
        return result.output, pullback(result.output)[1]

    def check(change, *args):
        for _ in range(3):
            before = run(rnn)
        change(*args)
        after = run(rnn)
        assert after[1].keys() != before[1].keys() or not np.array_equal(after[0], before[0])
        assert_same(after, run(copy.deepcopy(rnn)))

    check(setattr, lower, "activation", "relu")
    for rate in ("input_rate", "output_rate", "state_rate"):
        check(setattr, dropout, rate, 0.5)
    for layer in (lower, residual, dropout, stack):
        check(setattr, layer, "name", layer.name * 2)
    check(setattr, residual, "cell", other)
    check(setattr, other, "reset_after", False)
    check(setattr, stack, "cells", [lower])
    check(stack.cells.append, other)


def test_each_call_has_its_own_mode_and_path():
    cell = nn.DropoutWrapper(None, nn.GRUCell("gru", 64), output_rate=0.5)
    x, _ = built(cell)
    for name in "abab":
        rnn = nn.RNN(name, cell)
        assert rnn(x).output.all()
        assert not rnn(x, nn.Mode.TRAINING).output.all()
        with pytest.raises(tc.InvalidArgumentError, match=f"^{name}/gru: expected a state h"):
            rnn(x, initial_state=x)


def test_each_call_has_its_own_device():
    wrapper = nn.DeviceWrapper(None, nn.GRUCell("gru", 4))
    rnn, x = nn.RNN(None, wrapper), built(wrapper)[0]

    def device_of_a_call():
        with tc.trace() as trace:
            rnn(x), rnn(x)
        (device,) = {event.device for event in trace.events if event.name == "gru"}
        return device

    assert device_of_a_call() == ""
    for name in ("/device:SIM:1", "/device:SIM:2"):
        with tc.device(name):
            assert device_of_a_call() == name
    for wrapper.device in ("/device:SIM:3", "/device:SIM:4"):
        assert device_of_a_call() == wrapper.device
    wrapper.device_function = lambda op: "SIM:5"
    assert device_of_a_call() == "/device:SIM:5"


def test_a_device_that_takes_a_name_takes_its_cells(bindings):
    cpus = tc.list_devices()[0].cpus
    tc.Device("cells-here", cpus)
    cell = nn.DeviceWrapper(None, nn.GRUCell("gru", 4), "cells-here")
    x, state = built(cell)
    bindings.clear()
    cell((x[0], state))
    assert not bindings
    tc.Device("cells-here", cpus)
    cell((x[0], state))
    assert bindings


def test_a_warm_cell_warns_when_towers_come_to_share_its_device():
    cell = nn.DeviceWrapper(None, nn.GRUCell("gru", 4), "SIM:7")
    x, state = built(cell)
    for device in tc.simulated_devices(2):
        with tc.device(device):
            cell((x[0], state))
    strategy = tc.MirroredStrategy(tc.simulated_devices(2))
    with strategy, pytest.warns(RuntimeWarning, match="several towers share"):
        strategy.for_each_tower(lambda: cell((x[0], state)))


def test_a_warm_cell_follows_the_instruction_set():
    cell, before = nn.LSTMCell("lstm", 5), runtime.active_isa()
    x, state = built(cell)
    try:
        for isa in runtime.available_isas():
            runtime.select_isa(isa)
            assert_same(cell((x[0], state)), afresh(cell, x[0], state))
    finally:
        runtime.select_isa(before)


def test_copies_have_bindings_of_their_own():
    cell = nn.LSTMCell("lstm", 4)
    x, state = built(cell)
    expected = cell((x[0], state))
    assert b"Cache" not in pickle.dumps(cell)
    for twin in copy.copy(cell), copy.deepcopy(cell), pickle.loads(pickle.dumps(cell)):
        assert_same(twin((x[0], state)), expected)
        twin.forget_bias = 1.0
        assert not np.array_equal(twin((x[0], state)).output, expected.output)
        assert_same(cell((x[0], state)), expected)


@pytest.mark.parametrize("around", AROUND)
def test_a_warm_cell_is_freed_without_the_collector(around):
    cell = AROUND[around](nn.LSTMCell("lstm", 16))
    gc.disable()
    try:
        x, _ = built(cell)
        nn.RNN("rnn", cell)(x)
        variable = weakref.ref(next(iter(cell.parameters().values())))
        del cell
        assert variable() is None
    finally:
        gc.enable()


def test_threads_share_a_cell_whose_weights_change():
    cell = AROUND["all"](nn.LSTMCell("lstm", 16))
    x, state = built(cell)
    rnn, kernel = nn.RNN(None, cell), next(iter(cell.parameters().values()))
    values, expected = [kernel.value, -kernel.value], []

    def run():
        return rnn(x, initial_state=state).output.tobytes()

    for value in values:
        kernel.assign(value)
        expected.append(run())
    with ThreadPoolExecutor(3) as pool:
        others = [pool.submit(lambda: {run() for _ in range(300)}) for _ in range(3)]
        for turn in range(200):
            kernel.assign(values[turn % 2])
            assert run() == expected[turn % 2]
        assert all(other.result() <= set(expected) for other in others)


def test_a_cell_that_was_once_called_alone_keeps_no_old_weights():
    cell, x = nn.LSTMCell("c", 8), np.ones((2, 1, 8), np.float32)
    rnn = nn.RNN("r", nn.StackedCell("s", [cell])).build(x)
    cell(nn.RNNTuple(x[0], None))
    kernel = cell.parameters()["c/kernel"]
    old = weakref.ref(kernel.value)
    kernel.assign(kernel.value + 1)
    rnn(x)
    assert old() is None


@pytest.mark.parametrize("on_class", [False, True])
def test_a_method_that_is_patched_later_runs_in_every_call(on_class, monkeypatch):
    class Mine(nn.GRUCell):
        pass

    cell, x, calls = Mine("c", 2), np.ones((2, 1, 3)), []
    rnn = nn.RNN("r", nn.StackedCell("s", [cell]))
    rnn(x), rnn(x)

    def counted(*args):
        calls.append(1)
        return nn.GRUCell.create_cell_without_context(cell, *args[-2:])

    monkeypatch.setattr(Mine if on_class else cell, "create_cell_without_context", counted)
    rnn(x), rnn(x), rnn(x)
    assert len(calls) == 3


def test_a_rate_that_changes_in_place_takes_effect():
    dropout, x = nn.DropoutWrapper("d", nn.GRUCell("c", 50)), np.ones((2, 1, 3))
    rnn, dropout.output_rate = nn.RNN("r", dropout), np.array(0.0)
    for _ in range(3):
        assert rnn(x, nn.Mode.TRAINING).output.all()
    dropout.output_rate[...] = 0.5
    assert not rnn(x, nn.Mode.TRAINING).output.all()

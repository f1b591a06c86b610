import numpy as np
import pytest
from support.cells import CELLS, Leaky, assert_close, assert_same, both_ways, random_like, randomize

import towercore as tc
from towercore import nn


@pytest.mark.parametrize("kind", CELLS)
@pytest.mark.parametrize("through", ["layer", "bound"])
def test_single_steps_equal_the_sequence_both_ways(kind, through):
    rng = np.random.default_rng(0)
    cell = nn.StackedCell("stack", [nn.ResidualWrapper("r", CELLS[kind]("a", 4)), Leaky("b", 3)])
    rnn, x = nn.RNN(None, cell), rng.standard_normal((4, 2, 4))
    state = randomize(rnn, x, rng)
    result, pullback = rnn.vjp(x, initial_state=state)
    dy, d_state = random_like(result, rng)
    dx, grads, d_initial = pullback(dy, d_state, wrt_state=True)
    bound, kept, total = cell.create_cell(nn.Mode.TRAINING, (4,)), [], dict.fromkeys(grads, 0)
    for t in range(4):
        if through == "layer":
            assert_same(cell(nn.RNNTuple(x[t], state)).output, result.output[t])
            (output, state), saved = cell.vjp(nn.RNNTuple(x[t], state))
        else:
            output, state, saved = bound.step(x[t], state)
        kept.append(saved)
        assert_same(output, result.output[t])
    assert_same(state, result.state)
    for t in reversed(range(4)):
        if through == "layer":
            (dx_t, d_state), more = kept[t](nn.RNNTuple(dy[t], d_state))
        else:
            dx_t, d_state, more = bound.step_backward(kept[t], dy[t], d_state)
        assert_close(dx_t, dx[t])
        total = {path: total[path] + more[path] for path in total}
    assert_close((d_state, total), (d_initial, grads))


class Lambda(nn.RNNCell):
    """A cell made of the attributes that `describe(self, input_shape)` returns."""

    def __init__(self, describe):
        super().__init__("mine")
        self.describe = describe

    def create_cell_without_context(self, mode, input_shape):
        return type("Bound", (nn.BoundCell,), self.describe(self, input_shape))()


def delay(cell, shape):
    return {"output_shape": shape, "state_shape": shape, "step": lambda _, x, s: (s, x, None)}


def test_an_unbuilt_cell_has_a_zero_state_and_stays_unbuilt():
    cell = nn.DeviceWrapper(None, Leaky("leaky", 3), "SIM:1")
    assert_same(cell.zero_state(2), {"h": np.zeros((2, 3)), "more": [np.zeros(2), None]})
    assert not cell.parameters()


def test_a_state_that_depends_on_the_input_is_known_after_the_first():
    cell, x = Lambda(delay), np.arange(24.0).reshape(3, 2, 2, 2)
    with pytest.raises(tc.InvalidArgumentError, match="mine: the shape of the state is not known"):
        cell.zero_state(2)
    output, state = nn.RNN(None, cell)(x)
    assert_same((output, state), (np.concatenate([0 * x[:1], x[:-1]]), x[-1]))
    assert cell.zero_state(5).shape == (5, 2, 2)


def test_a_cells_own_zero_state_is_used():
    class Counter(Lambda):
        def zero_state(self, batch_size, dtype=None):
            return np.full(batch_size, 10)

    step = {"output_shape": (), "state_shape": (), "step": lambda _, x, n: (x * n, n + 1, None)}
    cell = nn.DropoutWrapper(None, Counter(lambda *_: step), state_rate=0.9)
    output, state = nn.RNN(None, cell)(np.ones((3, 2)), nn.Mode.TRAINING, lengths=[3, 1])
    assert output.tolist() == [[10, 10], [11, 0], [12, 0]]
    assert (state.tolist(), state.dtype.kind) == ([13, 11], "i")


def test_a_zero_state_has_the_shape_of_the_latest_input():
    cell = Lambda(delay)
    for features in 3, 5, 3:
        cell((np.ones((2, features)), None))
        assert cell.zero_state(2).shape == (2, features)


def test_a_zero_state_may_be_replaced_on_one_cell():
    rnn, x = nn.RNN(None, nn.GRUCell("gru", 4)), np.ones((3, 2, 5), np.float32)
    rnn.build(x).cell.zero_state = lambda batch_size, dtype=None: np.ones((batch_size, 4), "f")
    expected = rnn(x, initial_state=np.ones((2, 4), np.float32))
    assert_same(rnn(x), expected)
    assert_same(nn.Stream(rnn, 2).run(x), expected.output)


def test_a_cell_that_a_subclass_has_bound_keeps_the_weights_of_that_moment():
    class Halved(nn.GRUCell):
        def create_cell_without_context(self, mode, input_shape):
            super().create_cell_without_context(mode, input_shape)
            kernel = self.parameters()["gru/kernel"]
            kernel.assign(kernel.value / 2)
            bound = super().create_cell_without_context(mode, input_shape)
            kernel.assign(kernel.value * 2)
            return bound

    x, halved = np.ones((3, 2, 5)), nn.RNN(None, Halved("gru", 4))
    plain = nn.RNN(None, nn.GRUCell("gru", 4)).build(x)
    kernel = plain.parameters()["gru/kernel"]
    kernel.assign(kernel.value / 2)
    for _ in range(2):
        assert_close(both_ways(halved, x), both_ways(plain, x))
    assert_close(nn.Stream(halved, 2).run(x), plain(x).output)


def test_a_users_wrapper_can_step_a_built_in_cell():
    def describe(cell, shape):
        inner = cell.inner.create_cell(nn.Mode.TRAINING, shape)
        return {
            "output_shape": inner.output_shape,
            "state_shape": inner.state_shape,
            "step": lambda _, *args: inner.step(*args),
            "step_backward": lambda _, *args: inner.step_backward(*args),
        }

    cell, x = Lambda(describe), np.random.default_rng(1).random((4, 3, 2))
    cell.inner = nn.LSTMCell("lstm", 5)
    plain = nn.RNN(None, cell.inner)
    result, dx, grads, d_state = both_ways(nn.RNN(None, cell), x, lengths=[4, 2, 0])
    grads = {path.removeprefix("mine/"): gradient for path, gradient in grads.items()}
    assert_close((result, dx, grads, d_state), both_ways(plain, x, lengths=[4, 2, 0]))


def test_a_layer_called_in_a_step_gets_its_full_path():
    def describe(cell, shape):
        return {**delay(cell, shape), "step": lambda _, x, s: (cell.linear(x), s, None)}

    cell = Lambda(describe)
    cell.linear = nn.Linear("linear", 2)
    rnn = nn.RNN("rnn", cell).build(np.ones((1, 1, 2)))
    assert [v.name for v in rnn.parameters().values()] == list(rnn.parameters()) != []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"step": lambda _, x, s: (x, s)}, "mine: expected three values from step"),
        ({"step": lambda _, x, s: (x[0], s, 0)}, r"mine: expected an output of shape \(2, 3\)"),
        ({"step": lambda _, x, s: (x, s[0], 0)}, r"mine: expected the new state of shape \(2, 3\)"),
        ({"output_shape": (-1,)}, "mine: a size in output_shape must be at least 0"),
        ({}, "Bound has no step_backward"),
    ],
)
def test_a_faulty_cell_is_told_so(changes, message):
    rnn = nn.RNN(None, Lambda(lambda *args: {**delay(*args), **changes}))
    with pytest.raises(tc.InvalidArgumentError, match=message):
        both_ways(rnn, np.ones((2, 2, 3)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda cell: cell(np.ones((2, 3))), r"gru: expected an RNNTuple\(input, state\)"),
        (lambda cell: cell.zero_state(-1), "gru: batch_size must be at least 0"),
        (lambda cell: cell.create_cell("train", (3,)), "gru: mode must be a tc.nn.Mode"),
        (lambda cell: nn.RNN("rnn", nn.Linear("a", 1)), "rnn: cell must be an RNNCell"),
        (lambda cell: nn.StackedCell("stack", []), "stack: expected one cell or more"),
        (lambda cell: nn.StackedCell("stack", cell), "stack: cells must be a list"),
        (
            lambda cell: nn.DropoutWrapper("d", cell, input_rate=1),
            r"input_rate must be a number in \[0, 1",
        ),
        (lambda cell: nn.DeviceWrapper("d", cell, 0), "d: device must be a name or a Device"),
        (lambda cell: nn.DeviceWrapper("d", cell, "", ""), "d: device_function must be a function"),
        (
            lambda cell: nn.ResidualWrapper("r", cell)((np.ones((2, 3)), None)),
            r"r: expected an input of the output's shape \(4,\), got \(3,\)",
        ),
        (
            lambda cell: cell.create_cell(nn.Mode.INFERENCE, (3,)).step(np.ones((2, 3)), None),
            "gru: expected an input of float32, got float64",
        ),
    ],
)
def test_bad_calls_are_refused(call, message):
    with pytest.raises(tc.InvalidArgumentError, match=message):
        call(nn.GRUCell("gru", 4))

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cells import (
    BUILT_IN,
    assert_close,
    assert_same,
    both_ways,
    check_gradients,
    randomize,
    reference_step,
)

import towercore as tc
from towercore import nn
from towercore._kernels import runtime

kinds = pytest.mark.parametrize("kind", BUILT_IN)


@pytest.fixture(params=runtime.available_isas())
def isa(request):
    before = runtime.active_isa()
    runtime.select_isa(request.param)
    yield
    runtime.select_isa(before)


def check_equations(kind, dtype, steps, batch, inputs, units):
    rng = np.random.default_rng(0)
    rnn = nn.RNN("rnn", BUILT_IN[kind]("cell", units))
    x = rng.standard_normal((steps, batch, inputs)).astype(dtype)
    state = randomize(rnn, x, rng)
    result = rnn(x, initial_state=state)
    assert result.output.dtype == dtype
    assert_same(rnn.vjp(x, initial_state=state)[0], result)
    outputs = []
    for row in x:
        output, state = reference_step(rnn.cell, row, state)
        outputs.append(output)
    expected = nn.RNNTuple(np.stack(outputs), state)
    assert_close(result, expected, 1e-5 if dtype == np.float32 else 1e-13)


@kinds
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_cells_follow_their_equations(kind, dtype, isa):
    check_equations(kind, dtype, 23, 7, 5, 19)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from(list(BUILT_IN)),
    st.sampled_from([np.float32, np.float64]),
    st.integers(1, 9),
    st.sampled_from([1, 2, 3, 4, 6, 7, 13, 50, 150]),
    st.sampled_from([1, 8, 17, 400]),
    st.sampled_from([1, 15, 16, 17, 64, 81]),
)
def test_sizes_around_the_tiles(kind, dtype, steps, batch, inputs, units):
    check_equations(kind, dtype, steps, batch, inputs, units)


@kinds
@pytest.mark.parametrize("units", [5, 32])
def test_gradients_match_finite_differences(kind, units, isa):
    rng = np.random.default_rng(1)
    rnn, x = nn.RNN("rnn", BUILT_IN[kind]("cell", units)), rng.standard_normal((6, 3, 4))
    check_gradients(rnn, x, randomize(rnn, x, rng), rng)


@kinds
def test_float32_gradients_match_float64(kind, isa):
    rng = np.random.default_rng(2)
    single, double = (nn.RNN("rnn", BUILT_IN[kind]("cell", 35)) for _ in range(2))
    x = rng.standard_normal((20, 9, 21)).astype(np.float32)
    randomize(single, x, rng)
    for path, variable in double.build(x.astype(float)).parameters().items():
        variable.assign(single.parameters()[path].value.astype(float))
    assert_close(both_ways(single, x), both_ways(double, x.astype(float)), 1e-4)


@kinds
@pytest.mark.parametrize("batch", [1, 2, 7, 30])
@pytest.mark.parametrize("from_zeros", [False, True])
def test_bits_do_not_depend_on_the_threads(kind, batch, from_zeros):
    rng = np.random.default_rng(3)
    rnn = nn.RNN("rnn", BUILT_IN[kind]("cell", 50))
    x = rng.standard_normal((9, batch, 11)).astype(np.float32)
    options = {
        "initial_state": randomize(rnn, x, rng),
        "lengths": rng.integers(5, 10, batch),
        "resets": rng.random((9, batch)) < 0.2,
    }
    if from_zeros:
        options["initial_state"] = None
    before, results = runtime.thresholds(), []
    runtime.set_thresholds(1, 1, before["stream_bytes"])
    try:
        for count in (1, 2, 3, 4):
            binding = runtime.Placement((), -1, False, count).bind()
            try:
                results.append((both_ways(rnn, x, **options), rnn(x, **options)))
            finally:
                binding.restore()
    finally:
        runtime.set_thresholds(**before)
    for result in results[1:]:
        assert_same(result, results[0])


def activations(x):
    """The kernels' tanh and sigmoid of each value, through cells with chosen weights."""
    column = x.reshape(1, -1, 1)
    basic = nn.RNN(None, nn.BasicRNNCell(None, 1)).build(column[:, :1])
    basic.parameters()["kernel"].assign(np.ones((1, 1), x.dtype))
    # With g = 0 and c = 1, the new c is the forget gate.
    lstm = nn.RNN(None, nn.LSTMCell(None, 1)).build(column[:, :1])
    lstm.parameters()["kernel"].assign(np.array([[0, 1, 0, 0]], x.dtype))
    state = np.zeros_like(column[0]), np.ones_like(column[0])
    return basic(column).output.ravel(), lstm(column, initial_state=state).state.c.ravel()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sigmoid_and_tanh_keep_their_documented_bound(dtype, isa):
    if np.finfo(np.longdouble).eps >= np.finfo(dtype).eps:
        pytest.skip("no wider type to compare with")
    rng, count = np.random.default_rng(4), 10_000
    spans = [rng.uniform(-limit, limit, count) for limit in (1e-20, 1, 20, 87)]
    x = np.concatenate(spans).astype(dtype)
    wide = x.astype(np.longdouble)
    for got, exact in zip(activations(x), (np.tanh(wide), 1 / (1 + np.exp(-wide))), strict=True):
        assert np.abs(got / exact - 1).max() < 2 * np.finfo(dtype).eps


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_activations_saturate_and_pass_nan(dtype, isa):
    tanh, sigmoid = activations(np.array([-1e30, 1e30, 0, np.nan], dtype))
    np.testing.assert_array_equal(tanh, [-1, 1, 0, np.nan])
    np.testing.assert_allclose(sigmoid, [0, 1, 0.5, np.nan], rtol=0, atol=2e-38)


def test_denormals_are_flushed_inside_the_kernels_only():
    tiny = np.full((1, 1, 1), 1e-40, np.float32)
    rnn = nn.RNN(None, nn.BasicRNNCell(None, 1, activation="relu")).build(tiny)
    rnn.parameters()["kernel"].assign(np.ones((1, 1), np.float32))
    assert rnn(tiny).output.view(np.uint32) == 0
    both_ways(rnn, tiny)
    assert (tiny * np.float32(2)).view(np.uint32) > tiny.view(np.uint32)


@kinds
def test_any_change_to_a_variable_shows_in_the_next_call(kind):
    rng = np.random.default_rng(5)
    rnn, x = nn.RNN("rnn", BUILT_IN[kind]("cell", 16)), rng.standard_normal((3, 2, 4))
    randomize(rnn, x, rng)
    for variable in rnn.parameters().values():
        before = both_ways(rnn, x)
        variable.assign(variable.value * 0.5)
        after = both_ways(rnn, x)
        assert not np.array_equal(after[0].output, before[0].output)
        assert_same(after, both_ways(copy.deepcopy(rnn), x))


def test_an_optimizer_step_shows_in_the_next_call():
    rnn, x = nn.RNN("rnn", nn.LSTMCell("cell", 4)), np.ones((3, 2, 4))
    result, _, grads, _ = both_ways(rnn, x)
    nn.SGD(rnn, 0.1).apply(grads)
    assert not np.array_equal(rnn(x).output, result.output)
    assert_same(rnn(x), pickle.loads(pickle.dumps(rnn))(x))


def test_the_dtype_comes_from_the_first_input():
    cell = nn.LSTMCell("lstm", 4)
    assert cell.zero_state(2).c.dtype == np.float32
    assert cell(nn.RNNTuple(np.ones((2, 3)), cell.zero_state(2))).state.c.dtype == np.float64
    assert cell.zero_state(2).h.dtype == np.float64
    assert cell.zero_state(2, np.float32).h.dtype == np.float32
    assert nn.GRUCell("gru", 4, dtype="float64").zero_state(1).dtype == np.float64
    with pytest.raises(tc.InvalidArgumentError, match="lstm: expected an input of float64, got"):
        cell(nn.RNNTuple(np.ones((2, 3), np.float32), None))
    with pytest.raises(tc.InvalidArgumentError, match="lstm: expected a state c of float64, got"):
        cell(nn.RNNTuple(np.ones((2, 3)), (None, np.ones((2, 4), np.float32))))


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (nn.LSTMCell, {"units": 0}, "units must be at least 1"),
        (nn.LSTMCell, {"units": 2.5}, "units"),
        (nn.LSTMCell, {"projection": 0}, "projection must be at least 1"),
        (nn.LSTMCell, {"projection_clip": 1.0}, "projection_clip needs a projection"),
        (nn.LSTMCell, {"cell_clip": 0}, "cell_clip must be a number in .0, inf"),
        (nn.LSTMCell, {"forget_bias": float("nan")}, "forget_bias must be a finite real number"),
        (nn.LSTMCell, {"peepholes": "no"}, "peepholes must be True or False"),
        (nn.GRUCell, {"dtype": np.float16}, "expected float32 or float64, got float16"),
        (nn.GRUCell, {"dtype": "real"}, "dtype must be a dtype"),
        (nn.BasicRNNCell, {"activation": np.tanh}, "activation must be 'tanh' or 'relu'"),
    ],
)
def test_bad_options_are_refused(cls, options, message):
    with pytest.raises(tc.InvalidArgumentError, match=f"cell: {message}"):
        cls("cell", **{"units": 4, **options})


@pytest.mark.parametrize("option", ["reset_after", "use_bias"])
def test_a_grus_default_bias_does_not_hide_a_bad_option(option):
    with pytest.raises(tc.InvalidArgumentError, match=f"gru: {option} must be True or False"):
        nn.GRUCell("gru", 2, **{option: np.ones(2)})
    assert nn.GRUCell("gru", 2, **{option: np.True_}).recurrent_bias

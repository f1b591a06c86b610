import pickle

import numpy as np
import pytest
from support.cells import (
    CELLS,
    assert_close,
    assert_same,
    both_ways,
    check_gradients,
    random_like,
    randomize,
)

import towercore as tc
from towercore import nn
from towercore._kernels import program as kernels
from towercore._kernels.arrays import flatten, map_leaves

WRAPPERS = {
    "bare": lambda make, name: make(name, 4),
    "device": lambda make, name: nn.DeviceWrapper(name, make("cell", 4), f"SIM:{len(name)}"),
    "residual": lambda make, name: nn.ResidualWrapper(name, make("cell", 4)),
    "dropout": lambda make, name: nn.DropoutWrapper(
        name, make("cell", 4), input_rate=0.2, output_rate=0.3, state_rate=0.4
    ),
    "stack": lambda make, name: nn.StackedCell(name, [make("a", 5), make("b", 3)]),
    "pipeline": lambda make, name: nn.StackedCell(
        name, [nn.DeviceWrapper(None, make(f"c{i}", 3 + i), f"SIM:{i}") for i in range(2)]
    ),
}
DRIVERS = {
    "forward": lambda cell, **options: nn.RNN("rnn", cell("one"), **options),
    "reverse": lambda cell, **options: nn.RNN("rnn", cell("one"), reverse=True, **options),
    "both": lambda cell, **options: nn.BidirectionalRNN(
        "rnn", cell("one"), cell("other"), **options
    ),
}
some_kinds = pytest.mark.parametrize("kind", ["lstm_full", "gru_before", "user"])
drivers = pytest.mark.parametrize("driver", DRIVERS)
pytestmark = pytest.mark.timeout(60)


def build(kind, wrapper, driver, **options):
    return DRIVERS[driver](lambda name: WRAPPERS[wrapper](CELLS[kind], name), **options)


@pytest.mark.parametrize("kind", ["relu", "lstm_full", "gru_after", "gru_before", "user"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@drivers
def test_every_combination_has_true_gradients_and_pickles(kind, wrapper, driver):
    rng = np.random.default_rng(0)
    rnn, x = build(kind, wrapper, driver), rng.standard_normal((4, 3, 4))
    state = randomize(rnn, x, rng)
    options = {"lengths": [4, 0, 3], "resets": np.arange(12).reshape(4, 3) == 6}
    check_gradients(rnn, x, state, rng, **options)
    twin = pickle.loads(pickle.dumps(rnn))
    assert_same(twin(x, initial_state=state, **options), rnn(x, initial_state=state, **options))


@some_kinds
@pytest.mark.parametrize("wrapper", ["bare", "residual", "pipeline"])
@drivers
def test_each_ragged_row_equals_that_row_alone(kind, wrapper, driver):
    rng, lengths = np.random.default_rng(1), [5, 0, 2, 6]
    rnn, x = build(kind, wrapper, driver), rng.standard_normal((7, 4, 4))
    state = randomize(rnn, x, rng)
    padding = np.arange(7)[:, None] >= lengths
    x[padding] = np.nan
    result, pullback = rnn.vjp(x, lengths=lengths, initial_state=state)
    dy, d_final = random_like(result, rng)
    dy[padding] = np.nan
    dx, grads, d_state = pullback(dy, d_final, wrt_state=True)
    assert not result.output[padding].any()
    assert not dx[padding].any()
    total = dict.fromkeys(grads, 0)
    for row, length in enumerate(lengths):
        part = np.s_[:length, row : row + 1]

        def of_row(tree, row=row):
            return map_leaves(lambda leaf: leaf[row : row + 1], tree)

        alone, pull = rnn.vjp(x[part], initial_state=of_row(state))
        dx_alone, more, d_alone = pull(dy[part], of_row(d_final), wrt_state=True)
        assert_close(
            (result.output[part], of_row(result.state), dx[part], of_row(d_state)),
            (*alone, dx_alone, d_alone),
        )
        total = {path: total[path] + more.get(path, 0) for path in total}
    assert_close(grads, total)


@some_kinds
def test_reverse_and_bidirectional_are_the_flipped_sequence(kind):
    rng = np.random.default_rng(2)
    both, x = build(kind, "bare", "both"), rng.standard_normal((5, 2, 4))
    state = randomize(both, x, rng)
    ahead = nn.RNN(None, both.forward_cell)(x, initial_state=state[0])
    back = nn.RNN(None, both.backward_cell)(x[::-1], initial_state=state[1])
    reverse = nn.RNN(None, both.backward_cell, reverse=True)(x, initial_state=state[1])
    assert_same(tuple(reverse), (back.output[::-1], back.state))
    joined = np.concatenate([ahead.output, reverse.output], -1)
    assert_same(tuple(both(x, initial_state=state)), (joined, (ahead.state, back.state)))


@some_kinds
@drivers
def test_resets_cut_a_row_into_sequences_of_their_own(kind, driver):
    rng = np.random.default_rng(3)
    rnn, x = build(kind, "stack", driver), rng.standard_normal((9, 1, 4))
    randomize(rnn, x, rng)
    resets = np.isin(np.arange(9), [3, 4, 7])[:, None]  # the last lies in the padding
    result, pullback = rnn.vjp(x, lengths=[7], resets=resets)
    dy = random_like(result.output, rng)
    dx = pullback(dy)[0]
    for part in np.s_[:3], np.s_[3:4], np.s_[4:7]:
        alone, pull = rnn.vjp(x[part])
        assert_close((result.output[part], dx[part]), (alone.output, pull(dy[part])[0]))


def test_a_reset_in_the_padding_keeps_the_initial_state_in_reverse():
    rng = np.random.default_rng(3)
    rnn, x = build("lstm", "bare", "reverse"), rng.standard_normal((4, 1, 4))
    options = {"initial_state": randomize(rnn, x, rng), "lengths": [2]}
    assert_same(rnn(x, resets=[[0], [0], [1], [0]], **options), rnn(x, **options))


@some_kinds
@drivers
def test_batch_first_swaps_inputs_outputs_and_resets(kind, driver):
    rng = np.random.default_rng(4)
    x, resets = rng.standard_normal((5, 3, 4)), rng.random((5, 3)) < 0.3
    result, pullback = build(kind, "stack", driver).vjp(x, lengths=[5, 1, 4], resets=resets)
    swapped, pull = build(kind, "stack", driver, batch_first=True).vjp(
        x.swapaxes(0, 1).copy(), lengths=[5, 1, 4], resets=resets.T
    )
    (dx, grads), (dx_swapped, grads_swapped) = pullback(result.output), pull(swapped.output)
    assert swapped.output.flags.c_contiguous
    assert_close(
        (swapped.output.swapaxes(0, 1), swapped.state, dx_swapped.swapaxes(0, 1), grads_swapped),
        (*result, dx, grads),
    )


@pytest.mark.parametrize(
    "layout",
    [
        np.asfortranarray,
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: x[::-1, ::-1, ::-1].copy()[::-1, ::-1, ::-1],
        lambda x: np.frombuffer(b"?" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    ],
)
def test_any_layout_gives_the_same_bits(layout, monkeypatch):
    monkeypatch.setattr(kernels, "CHUNK_ROWS", 6)
    rnn, x = build("lstm", "bare", "both"), np.random.default_rng(5).random((5, 3, 4))
    result, pullback = rnn.vjp(x, lengths=[5, 3, 1])
    assert_same(rnn(layout(x), lengths=[5, 3, 1]), result)
    pull = rnn.vjp(layout(x), lengths=[5, 3, 1])[1]
    assert_same(pull(layout(result.output)), pullback(result.output))


@some_kinds
@pytest.mark.parametrize("wrapper", ["bare", "dropout", "pipeline"])
@pytest.mark.parametrize("shape", [(0, 2, 4), (3, 0, 4)])
def test_empty_sequences_and_batches(kind, wrapper, shape):
    rnn, x = build(kind, wrapper, "both"), np.zeros(shape)
    state = randomize(rnn, x, np.random.default_rng(6))
    result, dx, grads, _ = both_ways(rnn, x, initial_state=state, lengths=[0] * shape[1])
    assert (result.output.shape[:2], dx.shape) == (shape[:2], shape)
    assert_same(result.state, state)
    assert not any(gradient.any() for gradient in grads.values())


@pytest.mark.parametrize("kind", ["lstm", "user"])
@pytest.mark.parametrize("wrapper", ["bare", "dropout", "pipeline"])
def test_a_pullback_outlives_changes_to_everything_around_it(kind, wrapper):
    rng = np.random.default_rng(7)
    rnn, x = build(kind, wrapper, "forward"), rng.standard_normal((5, 2, 4))
    state, lengths, resets = randomize(rnn, x, rng), np.array([5, 3]), rng.random((5, 2)) < 0.2
    result, pullback = rnn.vjp(x, initial_state=state, lengths=lengths, resets=resets)
    cotangent = random_like(result, rng)
    first = pullback(*cotangent, wrt_state=True)
    expected = map_leaves(np.copy, first)
    map_leaves(lambda leaf: leaf.fill(1), (x, state, lengths, resets, result, first))
    randomize(rnn, x, rng)
    assert_same(pullback(*cotangent, wrt_state=True), expected)


@pytest.mark.parametrize("wrapper", ["bare", "residual", "stack", "pipeline"])
def test_inference_needs_little_memory_beside_its_output(wrapper):
    rnn, x = build("lstm", wrapper, "reverse"), np.ones((200_000, 8, 8))[..., ::2]
    rnn(x[:1000])
    tc.release_memory()
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # The peak starts again.
    before = peak_bytes()
    output = rnn(x).output
    assert peak_bytes() - before < output.nbytes + x.nbytes / 3


def peak_bytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input": np.ones(3)}, r"rnn: expected an input of shape \(time, batch, features\)"),
        ({"input": np.ones((3, 2))}, r"rnn/one/a: expected each row .* \(features,\), got \(\)"),
        ({"input": np.ones((3, 2, 5))}, "rnn/one/a: expected an input of 4 features, got 5"),
        ({"input": np.ones((3, 2, 4), int)}, "rnn: the input: expected float32 or float64"),
        ({"lengths": [1]}, r"rnn: expected lengths of shape \(2,\), got \(1,\)"),
        ({"lengths": [1, 4]}, "rnn: expected lengths from 0 to 3, got 4 in row 1"),
        ({"lengths": [-1, 2]}, "rnn: expected lengths from 0 to 3, got -1 in row 0"),
        ({"lengths": [1.0, 2.0]}, "rnn: expected lengths of integers"),
        ({"lengths": [1, [2]]}, "rnn: lengths: .* inhomogeneous"),
        ({"resets": np.ones((2, 3), bool)}, r"rnn: expected resets of shape \(3, 2\)"),
        ({"resets": np.full((3, 2), 2)}, "rnn: expected resets of bools"),
        ({"initial_state": (None,)}, "rnn/one: expected a tuple of 2 states, got a tuple of 1"),
        ({"initial_state": (np.ones((2, 5)), None)}, "rnn/one/a: expected an LSTMState"),
        (
            {"initial_state": (None, (np.ones((1, 3)), None))},
            r"rnn/one/b: expected a state h of shape \(2, 3\), got \(1, 3\)",
        ),
    ],
)
def test_bad_arguments_name_the_layer(options, message):
    x = np.ones((3, 2, 4))
    rnn = build("lstm", "stack", "forward").build(x)
    with pytest.raises(tc.InvalidArgumentError, match=message):
        rnn(**{"input": x, **options})


def test_bad_gradients_name_the_layer():
    result, pullback = build("lstm", "bare", "forward").vjp(np.ones((3, 2, 4)))
    with pytest.raises(tc.InvalidArgumentError, match=r"rnn: expected d_output of shape \(3, 2, 4"):
        pullback(result.output[-1])
    with pytest.raises(tc.InvalidArgumentError, match="rnn: expected d_output of float64"):
        pullback(result.output * 1j)
    with pytest.raises(tc.InvalidArgumentError, match="rnn/one: expected d_c of shape"):
        pullback(None, (None, np.ones(4)))


def test_a_gradient_of_none_is_zeros():
    result, pullback = build("lstm", "residual", "both").vjp(np.ones((3, 2, 4)))
    assert_same(pullback(None, result.state), pullback(0 * result.output, result.state))


def test_a_cell_used_twice_sums_its_gradients():
    x, cell = np.random.default_rng(8).random((3, 2, 4)), nn.GRUCell("gru", 4)
    for rnn in (
        nn.BidirectionalRNN("rnn", cell, cell),
        nn.RNN("rnn", nn.StackedCell(None, [cell] * 2)),
    ):
        rng = np.random.default_rng(9)
        state = randomize(rnn, x, rng)
        assert len(flatten(state)[0]) == 2
        check_gradients(rnn, x, state, rng)


@pytest.mark.parametrize("kind", ["relu", "lstm_full", "gru_after", "gru_before"])
@pytest.mark.parametrize("segment_rows", [1, 9, 15])
def test_weight_gradients_are_summed_segment_by_segment(kind, segment_rows, monkeypatch):
    rng = np.random.default_rng(0)
    x, options = rng.standard_normal((31, 3, 4)), {"lengths": [31, 0, 17]}
    piped = build(kind, "pipeline", "forward")
    state = randomize(piped, x, rng)
    at_once = both_ways(piped, x, initial_state=state, **options)
    monkeypatch.setattr(kernels, "SEGMENT_ROWS", segment_rows)
    got = both_ways(piped, x, initial_state=state, **options)
    assert_close(got, at_once)
    for wrapper in piped.cell.cells:  # without a pipeline the chunks differ, and the bits do not
        wrapper.device = ""
    assert_same(both_ways(piped, x, initial_state=state, **options), got)

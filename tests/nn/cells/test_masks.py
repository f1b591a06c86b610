from operator import itemgetter

import numpy as np
import pytest
from support.cells import CELLS, assert_close, assert_same, both_ways, random_like, randomize

import towercore as tc
from towercore import nn
from towercore._kernels.arrays import map_leaves

X = np.random.default_rng(0).standard_normal((8, 5, 4))
# By row: holes, padding in front, nothing, everything, and padding behind.
MASK = np.array(
    [list(map(int, row)) for row in ["10011010", "00011111", "0" * 8, "1" * 8, "11100000"]], bool
).T
# test_resets.py has those that lie before a row's first step or after its last.
RESETS = np.array(
    [list(map(int, row)) for row in ["01000010", "00010100", "00000000", "10010000", "01000000"]],
    bool,
).T

WRAPPERS = {
    "bare": lambda make, name: make(name, 4),
    "residual": lambda make, name: nn.ResidualWrapper(name, make("cell", 4)),
    "pipeline": lambda make, name: nn.StackedCell(
        name, [nn.DeviceWrapper(None, make(f"c{i}", 3 + i), f"SIM:{i}") for i in range(2)]
    ),
}
DRIVERS = {
    "forward": lambda cell, **options: nn.RNN("rnn", cell("a"), **options),
    "reverse": lambda cell, **options: nn.RNN("rnn", cell("a"), reverse=True, **options),
    "both": lambda cell, **options: nn.BidirectionalRNN("rnn", cell("a"), cell("b"), **options),
}


def gru(name="rnn"):
    return nn.RNN(name, nn.GRUCell("gru", 4))


@pytest.mark.parametrize("kind", ["lstm_full", "gru_before", "gru_after", "user"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("lengths", [None, [6, 8, 8, 5, 2]])
def test_each_row_equals_its_true_steps_alone(kind, wrapper, driver, lengths):
    rng, x = np.random.default_rng(1), X.copy()
    rnn = DRIVERS[driver](lambda name: WRAPPERS[wrapper](CELLS[kind], name))
    state = randomize(rnn, x, rng)
    active = MASK & (np.arange(8)[:, None] < (lengths or 8))
    x[~active] = np.nan
    result, pullback = rnn.vjp(x, mask=MASK, lengths=lengths, resets=RESETS, initial_state=state)
    dy, d_final = random_like(result, rng)
    dy[~active] = np.nan
    dx, grads, d_state = pullback(dy, d_final, wrt_state=True)
    assert not result.output[~active].any()
    assert not dx[~active].any()
    total = dict.fromkeys(grads, 0)
    for row in range(5):
        part = np.s_[np.flatnonzero(active[:, row]), row : row + 1]
        starts = np.diff(RESETS.cumsum(0)[part], axis=0, prepend=0) > 0
        first, final, d_first, d_last = map_leaves(
            itemgetter([row]), (state, result.state, d_state, d_final)
        )
        alone, pull = rnn.vjp(x[part], resets=starts, initial_state=first)
        dx_alone, more, d_alone = pull(dy[part], d_last, wrt_state=True)
        assert_close((result.output[part], final, dx[part], d_first), (*alone, dx_alone, d_alone))
        total = {path: total[path] + more.get(path, 0) for path in total}
    assert_close(grads, total)


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_mask_is_laid_out_like_the_input(driver):
    by_time, by_row = (
        DRIVERS[driver](lambda name: nn.GRUCell(name, 4), batch_first=first)
        for first in (False, True)
    )
    output = by_row(X.swapaxes(0, 1), mask=MASK.T.astype(float).tolist(), resets=RESETS.T).output
    assert_same(output.swapaxes(0, 1), by_time(X, mask=MASK, resets=RESETS).output)


def test_a_mask_of_prefixes_has_the_bits_of_lengths_under_dropout():
    rates = {"input_rate": 0.2, "output_rate": 0.3, "state_rate": 0.4}
    rnn, lengths = nn.RNN("r", nn.DropoutWrapper(None, nn.LSTMCell("c", 3), **rates)), range(3, 8)
    results = []
    for options in {"lengths": lengths}, {"mask": np.arange(8)[:, None] < lengths}:
        with tc.MirroredStrategy(1, seed=3):
            results.append(both_ways(rnn, X, **options))
    assert_same(*results)


def test_a_pullback_keeps_its_own_mask():
    mask = np.ascontiguousarray(MASK)
    result, pullback = gru().vjp(X, mask=mask)
    before = pullback(result.output)
    mask[...] = False
    assert_same(pullback(result.output), before)


def test_combinators_give_the_mask_to_every_rnn():
    first, second = gru("first"), gru("second")
    output_of = first.map(lambda result: result.output, lambda result, d: d)
    middle, pull_first = first.vjp(X, mask=MASK)
    expected, pull_second = second.vjp(middle.output, mask=MASK)
    dx = pull_first(pull_second(X)[0])[0]
    for model in nn.Sequential(None, [first, second]), output_of >> second:
        result, pullback = model.vjp(X, mask=MASK)
        assert_same((result.output, pullback(X)[0]), (expected.output, dx))
    assert_same((output_of + second)(X, mask=MASK)[0], middle.output)


class Gate(nn.Layer):
    def forward_without_context(self, input, mode, mask=2):
        return input * np.expand_dims(mask, -1)


class Earlier(nn.RNN):
    def forward_without_context(self, input, mode, lengths=None, initial_state=None, resets=None):
        return super().forward_without_context(input, mode, lengths, initial_state, resets)


def test_a_layers_own_mask_keeps_its_default_until_one_is_given():
    model = nn.Sequential(None, [Gate(None)])
    assert_same((model(X), model(X, mask=None), Gate(None)(X, mask=3)), (2 * X, 2 * X, 3 * X))
    assert_same(model(X, mask=MASK), X * MASK[..., None])


def test_a_subclass_that_takes_no_mask_works_without_one():
    model = nn.Sequential(None, [Earlier("rnn", nn.GRUCell("gru", 4))])
    assert_same(model(X, mask=None), gru()(X))
    with pytest.raises(tc.InvalidArgumentError, match="must take mask=None"):
        model(X, mask=MASK)


@pytest.mark.parametrize(
    ("model", "mask", "message"),
    [
        (gru(), MASK.T, r"rnn: mask: expected shape \(8, 5\), got \(5, 8\)"),
        (gru(), 2 * MASK, "rnn: mask: expected bools"),
        (gru(), [[True], [True, False]], "rnn: mask: "),
        (nn.Linear("a", 2) >> nn.Linear("b", 2), MASK, "mask needs an RNN"),
    ],
)
def test_refusals(model, mask, message):
    with pytest.raises(tc.InvalidArgumentError, match=message):
        model(X, mask=mask)

import numpy as np
import pytest
from support.cells import BUILT_IN, assert_close, assert_same, both_ways, leaves, randomize

from towercore import nn
from towercore._kernels import program as kernels
from towercore._kernels.arrays import map_leaves

kinds = pytest.mark.parametrize("kind", BUILT_IN)


def built(kind, steps, dtype=np.float64, **options):
    rng = np.random.default_rng(0)
    rnn = nn.RNN(None, BUILT_IN[kind](None, 5), **options)
    x = rng.standard_normal((steps, 3, 4)).astype(dtype)
    return rnn, x, randomize(rnn, x, rng)


@kinds
@pytest.mark.parametrize(("steps", "segment_rows"), [(1, 1024), (7, 1024), (7, 3), (7, 6)])
@pytest.mark.parametrize("reverse", [False, True])
def test_zeros_give_what_a_negligible_state_does(kind, steps, segment_rows, reverse, monkeypatch):
    monkeypatch.setattr(kernels, "SEGMENT_ROWS", segment_rows)
    rnn, x, state = built(kind, steps, reverse=reverse)
    lengths = [steps, 0, 1]
    expected = both_ways(rnn, x, lengths=lengths)
    for factor, check in (1e-100, assert_close), (0.0, assert_same):
        # A relu has the slope of zero on the negative side.
        small = map_leaves(lambda leaf, factor=factor: -abs(leaf) * factor, state)
        check(both_ways(rnn, x, initial_state=small, lengths=lengths), expected)


@kinds
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_only_a_first_step_from_zeros_skips_the_recurrent_kernel(kind, dtype):
    rnn, x, state = built(kind, 2, dtype)
    kernel = rnn.parameters()["recurrent_kernel"]
    kernel.assign(kernel.value * np.nan)
    zeros = map_leaves(lambda leaf: leaf * 0, state)  # of both signs
    for first in None, zeros:
        output = rnn(x, initial_state=first).output
        assert np.isfinite(output[0]).all()
        assert np.isnan(output[1]).all()
    leaves(zeros)[0][-1, -1] = 1
    assert np.isnan(rnn(x, initial_state=zeros).output[0]).all()


@kinds
def test_the_states_gradient_changes_no_other(kind, monkeypatch):
    monkeypatch.setattr(kernels, "SEGMENT_ROWS", 6)
    rnn, x, state = built(kind, 5)
    result, pullback = rnn.vjp(x, initial_state=state)
    assert_same(pullback(*result), pullback(*result, wrt_state=True)[:2])

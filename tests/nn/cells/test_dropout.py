import numpy as np
import pytest
from support.cells import assert_same

import towercore as tc
from towercore import nn

TRAINING = nn.Mode.TRAINING


def identity(**rates):
    """Dropout around a cell whose output is its input, and an input of ones."""
    cell, x = nn.BasicRNNCell(None, 8, activation="relu"), np.ones((40, 10, 8))
    rnn = nn.RNN(None, nn.DropoutWrapper(None, cell, **rates)).build(x)
    rnn.parameters()["kernel"].assign(np.eye(8))
    rnn.parameters()["recurrent_kernel"].assign(np.zeros((8, 8)))
    return rnn, x


@pytest.mark.parametrize("option", ["input_rate", "output_rate"])
def test_dropout_drops_its_share_in_training_only(option):
    rnn, x = identity(**{option: 0.2})
    result, pullback = rnn.vjp(x)
    assert set(result.output.ravel()) == {0, 1.25}
    assert abs((result.output == 0).mean() - 0.2) < 0.04
    assert not np.array_equal(result.output[0], result.output[1])
    assert_same(pullback(x)[0], result.output)
    for mode in nn.Mode.EVALUATION, nn.Mode.INFERENCE:
        assert_same(rnn(x, mode).output, x)


def test_state_dropout_reaches_h_and_spares_c():
    cell = nn.DropoutWrapper(None, nn.StackedCell(None, [nn.LSTMCell(None, 30)]), state_rate=0.5)
    rnn, x = nn.RNN(None, cell), np.ones((1, 4, 3))
    result, pullback = rnn.vjp(x, initial_state=rnn(x).state)
    ((dh, dc),) = pullback(np.ones_like(result.output), wrt_state=True)[2]
    assert 0.3 < (dh == 0).mean() < 0.7
    assert dc.all()


@pytest.mark.timeout(60)
def test_masks_follow_the_seed_and_differ_between_calls_and_towers():
    rnn, x = identity(output_rate=0.5)

    def masks(seed):
        with tc.MirroredStrategy(tc.simulated_devices(2), seed=seed) as strategy:
            runs = [strategy.for_each_tower(lambda: rnn(x, TRAINING).output) for _ in range(2)]
        return [output.tobytes() for run in runs for output in run.values]

    assert masks(1) == masks(1)
    assert len({*masks(1), *masks(2)}) == 8

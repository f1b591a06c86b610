"""Whatever lies under a mask or past a length changes no result and no gradient."""

import numpy as np
import pytest

import towercore as tc
from towercore import nn

X = np.random.default_rng(0).standard_normal((5, 3, 2))
LENGTHS = np.array([5, 2, 0])
MASK = np.arange(5)[:, None] < LENGTHS


def rnn(**options):
    return nn.RNN("rnn", nn.GRUCell("gru", 2), **options)


def sine():
    return nn.Linear("front", 3).map(np.sin, lambda value, d: d * np.cos(value))


class Block(nn.Layer):
    def __init__(self):
        super().__init__("block")
        self.front, self.rnn = nn.Linear("front", 3, activation="tanh"), rnn()

    def vjp_without_context(self, x, mode, mask=None, lengths=None):
        h, pull_front = self.front.vjp(x, mode)
        result, pull_rnn = self.rnn.vjp(h, mode, mask=mask, lengths=lengths)

        def pullback(d_output):
            dh, grads = pull_rnn(d_output)
            dx, more = pull_front(dh)
            return dx, grads | more

        return result, pullback


MODELS = {
    "linear": lambda: nn.Sequential("m", [nn.Linear("front", 3, activation="sigmoid"), rnn()]),
    "map": lambda: nn.Sequential("m", [sine(), rnn(), nn.Linear("out", 2)]),
    "composed": lambda: sine() >> rnn(),
    "nested": lambda: nn.Sequential("m", [nn.Sequential("in", [sine(), rnn()])]),
    "own": Block,
}


def gradients(model, x, **options):
    (y, _), pullback = model.vjp(x, **options)
    return y, pullback(np.ones_like(y))[1]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("options", [{"mask": MASK}, {"lengths": LENGTHS}], ids=["mask", "lengths"])
@pytest.mark.parametrize("filler", [np.nan, np.inf])
def test_padding_may_hold_anything(name, options, filler):
    model, spoilt = MODELS[name](), np.where(MASK[..., None], X, filler)
    np.testing.assert_equal(gradients(model, spoilt, **options), gradients(model, X, **options))
    assert not np.isfinite(spoilt[~MASK]).any()


@pytest.mark.parametrize("filler", [-1, 7])
def test_padding_may_hold_any_id(filler):
    model = nn.Sequential("m", [nn.Embedding("ids", 7, 2), rnn(batch_first=True)])
    ids = np.arange(15).reshape(3, 5) % 7
    padded = np.where(MASK.T, ids, filler).tolist()
    np.testing.assert_equal(*(gradients(model, x, lengths=LENGTHS) for x in (padded, ids)))
    with pytest.raises(tc.InvalidArgumentError, match="expected token ids"):
        model(padded, lengths=[5, 3, 0])


def test_a_value_that_is_not_masked_still_shows():
    spoilt = X.copy()
    spoilt[0, 0] = np.nan
    assert np.isnan(gradients(MODELS["map"](), spoilt, mask=MASK)[1]["m/front/kernel"]).all()


def test_rows_that_only_the_loss_leaves_out_do_not_reach_a_linears_gradient():
    model, results = nn.Linear("a", 3, activation="tanh") >> nn.Linear("b", 1), []
    for x in (X, np.where(MASK[..., None], X, np.nan)):
        y, pullback = model.vjp(x)
        results.append(pullback(nn.mean_squared_error(y, np.ones_like(y), MASK)[1]))
    np.testing.assert_equal(*results)


def test_a_derivative_that_is_infinite_at_the_padding_reaches_no_gradient():
    root = nn.Linear("front", 3).map(np.cbrt, lambda y, d: d / (3 * np.cbrt(y) ** 2))
    model, found = nn.Sequential("model", [root, rnn()]), []
    for padding in 0, 1:
        with np.errstate(invalid="ignore"):
            (y, _), pullback = model.vjp(np.where(MASK[..., None], X, padding), lengths=LENGTHS)
            found.append(pullback(np.ones_like(y))[1])
    np.testing.assert_equal(*found)


def test_padding_may_be_an_id_that_only_the_larger_of_two_tables_has():
    tables = (nn.Embedding("a", 4, 2) + nn.Embedding("b", 9, 2)).map(sum)
    model = nn.Sequential("model", [tables, rnn()])
    np.testing.assert_equal(*(model(np.where(MASK, 1, pad), lengths=LENGTHS) for pad in (0, 4)))

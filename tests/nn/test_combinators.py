import numpy as np
import pytest
from support.layers import Scale, check_gradients

import towercore as tc
from towercore import nn

rng = np.random.default_rng(0)
X = rng.normal(size=(4, 2, 3))


def tanh(layer):
    return layer.map(np.tanh, vjp=lambda value, d: d / np.cosh(value) ** 2)


def rnn(name, units):
    return nn.RNN(name, nn.LSTMCell("cell", units))


def test_compose_and_map():
    a, b = nn.Linear("a", 5), nn.Linear("b", 2)
    assert isinstance(a >> b, nn.Compose)
    assert (a >> b).name is None
    model = tanh(a).compose(b)
    np.testing.assert_equal(model(X), b(np.tanh(a(X))))
    y, pullback = model.vjp(X)
    check_gradients(model, lambda x: (model(x) ** 2).sum(), X, *pullback(2 * y))


def test_concatenate_is_flat_however_it_is_spelt():
    a, b, c = map(Scale, "abc")
    for model in a + b + c, a + (b + c), a.__add__([b, c]), a.concatenate(b, c):
        assert isinstance(model, nn.Concatenate)
        assert model.layers == (a, b, c)
        np.testing.assert_equal(model(X), [a(X), b(X), c(X)])
    assert len((nn.Concatenate("named", [a, b]) + c).layers) == 2


def test_concatenate_sums_gradients_and_skips_unused_outputs():
    model = Scale("a") + nn.Linear("b", 2)
    (a, b), pullback = model.vjp(X)
    loss = lambda x: sum((y**2).sum() for y in model(x))  # noqa: E731
    check_gradients(model, loss, X, *pullback([2 * a, 2 * b]))
    assert list(pullback([a, None])[1]) == ["a/w"]


def test_map_keeps_its_own_copy():
    model = nn.Linear("a", 3).map(lambda y: y, vjp=lambda value, d: value * d)
    y, pullback = model.vjp(X)
    expected = pullback(X)
    y[...] = np.nan
    np.testing.assert_equal(pullback(X), expected)


def test_map_can_pick_from_an_rnn():
    last = rnn("r", 3).map(
        lambda r: r.state.h, vjp=lambda r, d: nn.RNNTuple(0 * r.output, nn.LSTMState(d, 0 * d))
    )
    y, pullback = last.vjp(X, lengths=[4, 2])
    check_gradients(last, lambda x: (last(x, lengths=[4, 2]) ** 2).sum(), X, *pullback(2 * y))


def test_sequential_carries_one_state():
    model = nn.Sequential("m", [nn.Linear("in", 4), rnn("r", 5), nn.Linear("out", 2)])
    whole, head = model(X), model(X[:2])
    assert isinstance(whole, nn.RNNTuple)
    assert isinstance(whole.state, nn.LSTMState)
    np.testing.assert_allclose(model(X[2:], initial_state=head.state).output, whole.output[2:])


def test_sequential_with_several_rnns():
    inner = nn.Sequential("inner", [rnn("b", 2), Scale("s")])
    model = nn.Sequential("m", [rnn("a", 5), tanh(nn.Linear("mid", 4)), inner])
    initial = model(X).state
    assert [state.h.shape for state in initial] == [(2, 5), (2, 2)]
    options = {"lengths": [4, 3], "resets": np.eye(4, 2, -2, dtype=bool)}

    def loss(x, start=initial):
        y, state = model(x, initial_state=start, **options)
        return ((y**2).sum() + sum((part**2).sum() for each in state for part in each)) / 2

    (y, state), pullback = model.vjp(X, initial_state=initial, **options)
    assert not y[3, 1].any()
    dx, grads, d_initial = pullback(y, state, wrt_state=True)
    check_gradients(model, loss, X, dx, grads)
    for i in range(2):
        moved = [list(initial), list(initial)]
        for start, h in zip(moved, (1e-6, -1e-6), strict=True):
            start[i] = initial[i]._replace(c=initial[i].c + h)
        slope = (loss(X, moved[0]) - loss(X, moved[1])) / 2e-6
        assert d_initial[i].c.sum() == pytest.approx(slope, rel=1e-5)


def test_a_loss_on_the_state_alone():
    model = nn.Sequential("m", [nn.Linear("in", 4), rnn("r", 5), nn.Linear("out", 2)])
    (y, state), pullback = model.vjp(X)
    np.testing.assert_equal(pullback(None, state)[0], pullback(0 * y, state)[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Scale("a") >> np.tanh, "expected a Layer, got ufunc"),
        (lambda: Scale("a") + 1, "expected a Layer, got int"),
        (lambda: nn.Sequential("m", []), "m: expected at least one layer"),
        (lambda: nn.Sequential("m", Scale("a")), "expected a list of layers"),
        (lambda: Scale("a").map(3), "map takes functions"),
        (lambda: Scale("a").map(np.tanh).vjp(X)[1](X), "a: a backward pass.*vjp="),
        (lambda: (Scale("a") + Scale("b")).vjp(X)[1]([X]), "list of 2 gradients"),
        (lambda: nn.Sequential("m", [Scale("a")])(X, lengths=[1, 1]), "lengths needs an RNN"),
        (lambda: nn.Sequential("m", [Scale("a")]).vjp(X)[1](X, X), "need an RNN"),
        (lambda: nn.Sequential("m", [rnn("a", 2)])(X, length=3), "got length="),
        (lambda: (rnn("a", 2) >> nn.Linear("b", 2))(X), "b: .*got RNNTuple"),
        (
            lambda: nn.Sequential("m", [rnn("a", 2), rnn("b", 2)])(X, initial_state=(None,)),
            "tuple of 2 states",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tc.InvalidArgumentError, match=message):
        call()


@pytest.mark.parametrize(
    "hide",
    [
        lambda layer: layer,
        lambda layer: nn.Linear("before", 3) >> layer,
        lambda layer: nn.Sequential("inner", [layer]),
        lambda layer: (layer + nn.Linear("beside", 4)).map(sum, lambda _, d: [d, d]),
    ],
)
def test_lengths_reach_an_rnn_inside_a_combinator(hide):
    back = nn.RNN("back", nn.GRUCell("gru", 4), reverse=True)
    hidden = hide(back.map(lambda result: result.output, lambda _, d: d))
    model = nn.Sequential("model", [hidden, nn.RNN("top", nn.GRUCell("gru", 2))])
    x = np.random.default_rng(0).standard_normal((6, 1, 3))
    alone = model(x[:2]).output
    np.testing.assert_allclose(model(x, lengths=[2]).output[:2], alone)
    resets = np.arange(6)[:, None] == 2
    result, pullback = model.vjp(x, resets=resets)
    np.testing.assert_allclose(result.output[:2], alone)
    dx, _ = pullback(np.concatenate([alone, np.zeros((4, 1, 2))]))
    assert dx[:2].all()
    assert not dx[2:].any()


def test_a_keyword_that_no_layer_takes_is_refused():
    model = nn.Linear("a", 2) >> nn.Linear("b", 2)
    with pytest.raises(tc.InvalidArgumentError, match="lengths needs an RNN"):
        model(np.ones((1, 1, 2)), lengths=[1])
    with pytest.raises(tc.InvalidArgumentError, match="got initial_state=; a Sequential"):
        model(np.ones((1, 1, 2)), initial_state=np.ones(2))


def test_a_cell_without_a_driver_is_explained():
    with pytest.raises(tc.InvalidArgumentError, match=r"model/gru: .* put it in a tc\.nn\.RNN"):
        nn.Sequential("model", [nn.GRUCell("gru", 2)])(X)

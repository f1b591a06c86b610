import numpy as np
import pytest
from scipy.special import log_softmax
from support.layers import values

import towercore as tc
from towercore import nn

DTYPES = [np.float32, np.float64]


def assert_close(got, expected, dtype):
    assert (got.dtype, got.shape) == (dtype, np.shape(expected))
    tolerance = 300 * np.finfo(dtype).eps
    np.testing.assert_allclose(got, expected, tolerance, tolerance)


@pytest.mark.usefixtures("every_path")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "units"), [((1,), 1), ((7, 5), 16), ((3, 23, 33), 49), ((300, 270), 3), ((0, 4), 3)]
)
def test_linear_against_numpy(dtype, shape, units):
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape[::-1]).astype(dtype).T
    d = rng.normal(size=(*shape[:-1], units))
    layer = nn.Linear(None, units).build(x)
    layer.parameters()["bias"].assign(rng.normal(size=units))
    kernel, bias = values(layer).values()
    y, pullback = layer.vjp(x)
    dx, grads = pullback(d)
    np.testing.assert_equal(layer(x), y)
    assert_close(y, x.astype(float) @ kernel + bias, dtype)
    assert_close(dx, d @ kernel.T, dtype)
    assert_close(grads["kernel"], x.reshape(-1, shape[-1]).T @ d.reshape(-1, units), dtype)
    assert_close(grads["bias"], d.reshape(-1, units).sum(0), dtype)


def test_linear_without_bias_sees_every_assignment():
    layer = nn.Linear("a", 2, use_bias=False).build(np.eye(2))
    layer.parameters()["a/kernel"].assign([[1, 2], [3, 4]])
    y, pullback = layer.vjp(np.eye(2, dtype=">f8"))
    assert y.tolist() == [[1, 2], [3, 4]]
    assert list(pullback(y)[1]) == ["a/kernel"]


@pytest.mark.parametrize("kind", ["linear", "embedding"])
def test_a_pullback_outlives_changes_to_input_output_and_weights(kind):
    layer = nn.Linear("a", 3) if kind == "linear" else nn.Embedding("a", 4, 3)
    x = np.arange(4.0).reshape(2, 2) if kind == "linear" else np.array([1, 3])
    d = np.arange(6.0).reshape(2, 3)
    expected = layer.vjp(x)[1](d)
    y, pullback = layer.vjp(x)
    x[...], y[...] = 0, 0
    for variable in layer.parameters().values():
        variable.assign(variable.value + 1)
    layer(x)
    for gradient in pullback(d)[1].values():
        gradient[...] = np.nan
    np.testing.assert_equal(pullback(d), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "ids", [np.array([[4, 0, 4], [1, 4, 0]], "u1").T, 2, np.zeros((0, 2), int)]
)
def test_embedding_against_numpy(dtype, ids):
    layer = nn.Embedding("e", 5, 19, dtype)
    y, pullback = layer.vjp(ids)
    np.testing.assert_array_equal(y, values(layer)["e/table"][ids], strict=True)
    expected = np.zeros((5, 19))
    np.add.at(expected, ids, y)
    dx, grads = pullback(y)
    assert dx is None
    assert_close(grads["e/table"], expected, dtype)


@pytest.mark.usefixtures("every_path")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("classes", [1, 3, 8, 97, 1030])
def test_cross_entropy_against_scipy(dtype, classes):
    rng = np.random.default_rng(0)
    logits = (1000 + 5 * rng.normal(size=(classes, 7, 3))).astype(dtype).T
    labels, mask = rng.integers(classes, size=(3, 7)), rng.random((3, 7)) < 0.7
    logs, chosen = log_softmax(logits.astype(float), -1), np.eye(classes)[labels]
    assert nn.softmax_cross_entropy(logits, labels)[::2] == pytest.approx(
        (-(logs * chosen).sum() / 21, 21)
    )
    logits[~mask], labels[~mask] = np.nan, -100
    loss, gradient, count = nn.softmax_cross_entropy(logits, labels, mask.astype(int))
    assert (loss, count) == pytest.approx((-(logs * chosen)[mask].sum() / mask.sum(), mask.sum()))
    assert_close(gradient * count, (np.exp(logs) - chosen) * mask[..., None], dtype)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("dtype", DTYPES)
def test_cross_entropy_of_extreme_logits(dtype):
    def of(logits, label):
        return nn.softmax_cross_entropy(np.array(logits, dtype), label)

    assert of([0, -np.inf, -1e30], 0)[0] == 0
    assert of([0, -np.inf, -1e30], 0)[1].tolist() == [0, 0, 0]
    assert of([0, -1e4], 1)[0] == 1e4
    assert of([0, -np.inf], 1)[0] == np.inf
    assert np.isnan(of([0, np.nan, 1], 0)[0])
    assert np.isnan(of([0, np.nan, 1], 0)[1]).all()


@pytest.mark.parametrize("rows", [0, 2])
def test_cross_entropy_of_nothing_is_zero(rows):
    result = nn.softmax_cross_entropy(np.ones((rows, 3)), [0] * rows, [False] * rows)
    np.testing.assert_equal(result, (0.0, np.zeros((rows, 3)), 0))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.Linear("a", 0), "a: units must be at least 1"),
        (lambda: nn.Linear("a", 2.5), "a: units must be an integer"),
        (lambda: nn.Linear("a", 2)([1, 2]), "a: expected an input of float32 or float64"),
        (lambda: nn.Linear("a", 2)(1.0), r"a: expected an input of shape \(\.\.\., features\)"),
        (lambda: nn.Linear("a", 2)(None), "a: input"),
        (lambda: nn.Linear("a", 2).build([1.0])([1.0, 2.0]), r"a/kernel has shape \(1, 2\)"),
        (lambda: nn.Linear("a", 2).vjp([1.0])[1]([1.0]), r"a: d_output: .*shape \(2,\)"),
        (lambda: nn.Linear("a", 2, 8), "a: use_bias must be True or False"),
        (lambda: nn.Embedding("e", 3, 2, int), "e: dtype must be"),
        (lambda: nn.Embedding("e", 3, 2)([0, 3]), r"e: expected token ids in \[0, 3\), got 3"),
        (lambda: nn.Embedding("e", 3, 2)(-1), "got -1"),
        (lambda: nn.Embedding("e", 3, 2)([1.0]), "e: expected integer token ids"),
        (lambda: nn.softmax_cross_entropy([1, 2], 0), "logits: expected float32"),
        (lambda: nn.softmax_cross_entropy([1.0, 2.0], [0]), r"labels: .*shape \(\)"),
        (lambda: nn.softmax_cross_entropy([1.0, 2.0], 0.0), "labels: expected integers"),
        (lambda: nn.softmax_cross_entropy([1.0, 2.0], 2), r"in \[0, 2\), got 2"),
        (lambda: nn.softmax_cross_entropy([1.0, 2.0], -1), "got -1"),
        (lambda: nn.softmax_cross_entropy([1.0, 2.0], 0, 0.5), "mask: expected bools"),
        (lambda: nn.softmax_cross_entropy([1.0, 2.0], 0, [1]), "mask: expected shape"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tc.InvalidArgumentError, match=message):
        call()


@pytest.mark.parametrize("path", ["fit/kernel", "fit/bias"])
def test_linear_does_not_compute_with_weights_that_were_undone(path):
    x = np.ones((1, 1))
    layer = nn.Linear("fit", 1).build(x)
    variable = layer.parameters()[path]
    before = variable._state
    variable.assign(variable.value + 1)
    layer(x)
    variable._state = before  # as when a load fails on another rank
    variable.assign(variable.value + 2)
    assert_close(layer(x), [[sum(w.item() for w in values(layer).values())]], np.float64)


ACTIVATIONS = {
    "relu": (lambda z: z.clip(0), lambda z: z > 0),
    "tanh": (np.tanh, lambda z: np.cosh(z) ** -2),
    "sigmoid": (lambda z: 1 / (1 + np.exp(-z)), lambda z: 0.25 / np.cosh(z / 2) ** 2),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize(("rows", "units"), [(1, 1), (3, 37), (50, 16), (2, 600)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_activation_acts_in_both_passes(name, rows, units, dtype, every_path):
    rng, (function, slope) = np.random.default_rng(0), ACTIVATIONS[name]
    x, d_output = rng.standard_normal((rows, 5)).astype(dtype), rng.standard_normal((rows, units))
    z, plain_pullback = tc.nn.Linear("layer", units).vjp(x)
    layer = tc.nn.Linear("layer", units, activation=name)
    output, pullback = layer.vjp(x)
    assert output.dtype == dtype
    assert np.array_equal(output, layer(x))
    np.testing.assert_allclose(output, function(z), 1e-6)
    output[...] = 0  # The pullback has its own copy.
    (dx, grads), (plain_dx, plain_grads) = pullback(d_output), plain_pullback(d_output * slope(z))
    for got, expected in zip((dx, *grads.values()), (plain_dx, *plain_grads.values()), strict=True):
        np.testing.assert_allclose(got, expected, 1e-4, 1e-5)


@pytest.mark.parametrize("kind", [tc.nn.Linear, tc.nn.LSTMCell, tc.nn.GRUCell])
def test_an_assigned_activation_takes_effect(kind):
    x = -np.ones((2, 3)) if kind is tc.nn.Linear else (-np.ones((2, 3)), None)
    layer, expected = kind("layer", 4).build(x), kind("layer", 4, activation="relu")
    streams = tc.nn.Stream(layer, 2), tc.nn.Stream(expected, 2)
    streams[0].step(np.zeros((2, 3)))
    layer.activation = "relu"
    np.testing.assert_equal(layer(x), expected(x))
    np.testing.assert_equal(*(stream.step(-np.ones((2, 3))) for stream in streams))
    with pytest.raises(tc.InvalidArgumentError, match=r"layer: activation .* 'gelu'"):
        layer.activation = "gelu"
    with pytest.raises(tc.InvalidArgumentError, match=r"layer: activation .* 'gelu'"):
        kind("layer", 4, activation="gelu")

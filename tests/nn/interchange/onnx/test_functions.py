"""The elementwise functions, sums and maxima on each instruction set, against NumPy in float64."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.onnx_graphs import Graph, floats

import towercore as tc

pytestmark = pytest.mark.peer

SPECIAL = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, 2, -3, 3e38, -3e38, 2e-38])
MAGNITUDES = np.concatenate([np.geomspace(1e-30, 1e30, 301), np.linspace(0.01, 110, 1100)])
VALUES = np.concatenate([SPECIAL, MAGNITUDES, -MAGNITUDES], dtype=np.float32)
erf = np.vectorize(math.erf)
UNARY = {
    "Abs": abs,
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Erf": erf,
    "Exp": np.exp,
    "LeakyRelu": lambda x: np.where(x < 0, x * np.float32(0.01), x),
    "Log": np.log,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sqrt": np.sqrt,
    "Tanh": np.tanh,
}
BINARY = {
    "Add": np.add,
    "Div": np.divide,
    "Greater": np.greater,
    "Less": np.less,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "PRelu": lambda x, slope: np.where(x < 0, x * slope, x),
    "Pow": np.power,
    "Sub": np.subtract,
}


def computed(g, folder, x, **outputs):
    cell = tc.nn.load_onnx(g.save(folder, **outputs), state={})
    return cell(tc.nn.RNNTuple(x, None)).output


def assert_close(found, function, *operands, name):
    """Results too small to be normal numbers may be zero."""
    with np.errstate(all="ignore"):
        expected = function(*[x.astype(float) for x in operands]).astype(np.float32)
    assert_allclose(found, expected, rtol=1e-6, atol=2e-38, err_msg=name, strict=True)


@pytest.mark.parametrize("size", [1, 3, 16, 37])
def test_functions_of_one_value(size, isa, tmp_path):
    g, x = Graph(), np.resize(VALUES, (-(-len(VALUES) // size), size))
    g.input("x", [1, size])
    found = computed(g, tmp_path, x, **{kind: g(kind, "x") for kind in UNARY})
    for kind, function in UNARY.items():
        assert_close(found[kind], function, x, name=kind)


@pytest.mark.parametrize("sizes", [(1, 1), (13, 1), (1, 13), (13, 13), (169, 169)], ids=str)
def test_functions_of_two_values(sizes, isa, tmp_path):
    g = Graph()
    pairs = np.meshgrid(SPECIAL, SPECIAL, indexing="xy" if sizes[0] > 1 else "ij")
    a, b = (x.reshape(-1, max(sizes))[:, :size] for x, size in zip(pairs, sizes, strict=True))
    names = g.input("a", [1, sizes[0]]), g.input("b", [1, sizes[1]])
    outputs = {kind: g("Cast", g(kind, *names), to=1) for kind in BINARY}
    found = computed(g, tmp_path, {"a": a, "b": b}, **outputs)
    for kind, function in BINARY.items():
        assert_close(found[kind], function, a, b, name=kind)


def test_where_gives_the_bits_that_it_chooses(isa, tmp_path):
    g, (a, b) = Graph(), np.meshgrid(SPECIAL, SPECIAL)
    names = g.input("a", [1, 13]), g.input("b", [1, 13])
    found = computed(g, tmp_path, {"a": a, "b": b}, y=g("Where", g("Less", *names), *names))
    assert_array_equal(found.view(np.int32), np.where(a < b, a, b).view(np.int32))


@pytest.mark.parametrize("shape", [(5, 1), (3, 4), (2, 7), (3, 16), (2, 37), (70, 1)], ids=str)
def test_sums_and_maxima(shape, isa, tmp_path):
    g, x = Graph(), floats(np.random.default_rng(0), 5, *shape)
    x[0, 0, 0], x[1, -1, -1], x[2, 1], x[3] = np.nan, np.nan, np.inf, -np.inf
    g.input("x", [1, *shape])
    functions = {"ReduceMax": np.max, "ReduceMean": np.mean, "ReduceSum": np.sum}
    found = computed(g, tmp_path, x, **{kind: g(kind, "x", [1]) for kind in functions})
    for kind, function in functions.items():
        assert_allclose(found[kind], function(x, 1, keepdims=True), atol=1e-5, strict=True)


def test_softmax_of_large_and_masked_values(isa, tmp_path):
    g, x = Graph(), np.float32([[1e30, 1e30, 0], [-np.inf, -1e4, -1e4]])
    found = computed(g, tmp_path, x, y=g("Softmax", g.input("x", [1, 3])))
    assert_array_equal(found, [[0.5, 0.5, 0], [0, 0.5, 0.5]])

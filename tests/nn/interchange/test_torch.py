import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.state_dicts import random_state_dict, torch_formula

import towercore as tc
from towercore import nn

X = np.random.default_rng(1).standard_normal((6, 3, 5))


@pytest.mark.parametrize(("kind", "projection"), [("RNN", 0), ("GRU", 0), ("LSTM", 0), ("LSTM", 3)])
@pytest.mark.parametrize(("depth", "directions"), [(1, 1), (1, 2), (11, 1), (2, 2)])
@pytest.mark.parametrize("bias", [True, False])
def test_import_follows_the_formula_and_exports_the_same_bits(
    kind, projection, depth, directions, bias
):
    weights = random_state_dict(kind, depth, directions, bias, projection)
    rnn = nn.from_torch(dict(sorted(weights.items())))
    assert_allclose(rnn(X).output, torch_formula(kind, weights, X), atol=1e-10)
    exported = nn.to_torch(rnn)
    assert list(exported) == list(weights)
    for key, array in exported.items():
        assert_array_equal(array, weights[key], strict=True)
        assert array.flags.c_contiguous
        assert array.flags.writeable


@pytest.mark.parametrize(("depth", "directions"), [(1, 1), (1, 2), (2, 1), (2, 2)])
def test_variables_are_named_by_their_paths(depth, directions):
    parameters = nn.from_torch(random_state_dict("GRU", depth, directions), name="e").parameters()
    assert f"e/l{depth - 1}{'_reverse' * (directions - 1)}/recurrent_bias" in parameters
    assert [variable.name for variable in parameters.values()] == list(parameters)


def test_weights_are_copied_both_ways_and_pickle():
    weights = random_state_dict("LSTM")
    rnn = nn.from_torch(weights)
    expected = torch_formula("LSTM", weights, X)
    for array in [*weights.values(), *nn.to_torch(rnn).values()]:
        array[...] = 0
    assert_allclose(rnn(X).output, expected, atol=1e-10)
    assert_allclose(pickle.loads(pickle.dumps(rnn))(X).output, expected, atol=1e-10)


def test_prefix_batch_first_and_a_single_cell():
    weights = random_state_dict("GRU")
    whole = {f"enc.{key.removesuffix('_l0')}": value for key, value in weights.items()}
    rnn = nn.from_torch({**whole, "head.bias": np.ones(2)}, prefix="enc.", batch_first=True)
    expected = torch_formula("GRU", weights, X).swapaxes(0, 1)
    assert_allclose(rnn(X.swapaxes(0, 1)).output, expected, atol=1e-10)
    assert list(nn.to_torch(rnn, prefix="m.")) == [f"m.{key}" for key in weights]


@pytest.mark.parametrize(
    ("stored", "asked", "used"),
    [
        (np.float16, None, np.float32),
        (ml_dtypes.bfloat16, None, np.float32),
        (">f8", None, np.float64),
        (np.float64, np.float32, np.float32),
        (np.float32, np.float64, np.float64),
    ],
)
def test_dtypes(stored, asked, used):
    weights = random_state_dict("LSTM", dtype=stored)
    for key, array in nn.to_torch(nn.from_torch(weights, dtype=asked)).items():
        assert_array_equal(array, weights[key].astype(used), strict=True)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"bias_hh_l1": None}, {}, "bias_hh_l1 is missing"),
        ({"bias_ih_l0": None}, {}, "bias_ih_l0 is missing"),
        ({"weight_hh_l0": None}, {}, "weight_hh_l0 is missing"),
        ({"weight_ih_l1": None}, {}, "weight_hh_l1 is no part of the 1-layer LSTM"),
        ({"fc.weight": np.ones(3)}, {}, "fc.weight is no part"),
        ({"weight_ih_l1": np.ones((28, 5))}, {}, r"l1: expected shape \(28, 7\), got \(28, 5\)"),
        ({"weight_hh_l0": np.ones((28, 14))}, {}, "1, 3 or 4 times"),
        ({"weight_hh_l0": np.ones((0, 0))}, {}, "expected shape"),
        ({"weight_hr_l0": np.ones((3, 7))}, {}, "weight_hr_l0: expected shape"),
        ({"bias_ih_l0": np.ones(28, np.int8)}, {}, "expected floats .* int8"),
        ({3: np.ones(3)}, {}, "mapping of names"),
        ({}, {"prefix": "lstm."}, "lstm.weight_ih_l0 is missing; .* prefix=''"),
        ({}, {"prefix": 1}, "prefix must be a string"),
        ({}, {"nonlinearity": "relu"}, "only an RNN"),
        ({}, {"dtype": np.float16}, "float32 or float64"),
        ({}, {"batch_first": "yes"}, "batch_first"),
    ],
)
def test_import_refusals(changes, options, message):
    weights = random_state_dict("LSTM", 2) | changes
    with pytest.raises(tc.InvalidArgumentError, match=message):
        nn.from_torch({k: v for k, v in weights.items() if v is not None}, **options)


def test_export_sees_through_wrappers_and_folds_the_forget_bias():
    first = nn.DeviceWrapper("pinned", nn.LSTMCell("a", 7, forget_bias=1.5), "/cpu:0")
    second = nn.DropoutWrapper(None, nn.LSTMCell("b", 7, use_bias=False), output_rate=0.5)
    rnn = nn.RNN("rnn", nn.StackedCell("stack", [first, second]))
    output = rnn(X).output
    assert_allclose(torch_formula("LSTM", nn.to_torch(rnn), X), output, atol=1e-10)
    assert_allclose(nn.from_torch(nn.to_torch(rnn))(X).output, output, atol=1e-10)


def stack(*cells):
    return nn.StackedCell(None, cells)


def gru(name, units=5):
    return nn.GRUCell(name, units)


def test_an_infinite_limit_is_no_clipping():
    rnn = nn.RNN("r", nn.LSTMCell("c", 4, cell_clip=np.float32("inf"))).build(X)
    assert_array_equal(nn.from_torch(nn.to_torch(rnn))(X).output, rnn(X).output)


class Doubled(nn.RNN):
    def forward_without_context(self, input, mode):
        return super().forward_without_context(2 * input, mode)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.LSTMCell("c", 4, peepholes=True), "no peepholes"),
        (lambda: nn.LSTMCell("c", 4, cell_clip=1.0), "no cell_clip"),
        (lambda: nn.LSTMCell("c", 4, projection=2, projection_clip=1.0), "no projection_clip"),
        (lambda: nn.LSTMCell("c", 4, projection=4), "smaller than units"),
        (lambda: nn.GRUCell("c", 4, reset_after=False), "reset_after"),
        (lambda: nn.GRUCell("c", 4, activation="relu"), "no GRUCell with relu"),
        (lambda: nn.LSTMCell("c", 4, activation="relu"), "no LSTMCell with relu"),
        (lambda: nn.ResidualWrapper("r", gru("c")), "no ResidualWrapper"),
        (lambda: stack(gru("a"), gru("b", 6)), "b: .* one type, size"),
        (lambda: stack(gru("a"), nn.LSTMCell("b", 5)), "one type, size"),
        (
            lambda: stack(nn.BasicRNNCell("a", 5), nn.BasicRNNCell("b", 5, activation="relu")),
            "one type, size",
        ),
        (lambda: Doubled("r", gru("c")), "got Doubled"),
        (
            lambda: nn.Sequential(
                "m", [nn.RNN("a", gru("c")), nn.RNN("b", gru("c"), batch_first=True)]
            ),
            "b: .* one batch_first",
        ),
        (lambda: nn.RNN("r", gru("c"), reverse=True), "no reverse"),
        (lambda: nn.BidirectionalRNN("r", stack(gru("a"), gru("b")), gru("c")), "after each layer"),
        (lambda: nn.Sequential("m", [nn.RNN("r", gru("c")), nn.Linear("o", 2)]), "got Linear"),
    ],
)
def test_export_refuses_what_pytorch_cannot_compute(make, message):
    layer = make()
    model = nn.RNN("rnn", layer) if isinstance(layer, nn.RNNCell) else layer
    model.build(X)
    with pytest.raises(tc.InvalidArgumentError, match=message):
        nn.to_torch(model)


def test_export_refuses_int8_cells():
    rnn = nn.from_torch(random_state_dict("GRU", 2))
    rnn.cell.cells[1]._float_dtype = np.dtype(np.float32)
    with pytest.raises(tc.InvalidArgumentError, match="l1: it is quantized"):
        nn.to_torch(rnn)


def test_export_needs_a_built_layer():
    with pytest.raises(tc.InvalidArgumentError, match="no parameters yet"):
        nn.to_torch(nn.RNN("rnn", gru("c")))
    with pytest.raises(tc.InvalidArgumentError, match="expected a layer, got dict"):
        nn.to_torch({})


def test_no_framework_is_imported():
    program = """
import sys, numpy as np, towercore as tc
w = np.ones((1, 2, 2))
tc.nn.to_torch(tc.nn.from_torch({"weight_ih": w[0], "weight_hh": w[0]}))
tc.nn.from_onnx("RNN", w, w), tc.nn.from_keras("SimpleRNN", [w[0], w[0]], use_bias=False)
assert not {"torch", "onnx", "onnxruntime", "keras"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)

import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.cells import assert_same, check_gradients, random_like
from support.state_dicts import leaves, random_state_dict, shaped_like, torch_formula

import towercore as tc

X = np.random.default_rng(1).standard_normal((3, 6, 5))
MASK = np.array([[1, 0, 0, 1, 1, 0], [0, 0, 1, 1, 0, 1], [0, 0, 0, 0, 0, 0]], bool)


def keras_weights(kind, state_dict):
    arrays, result = iter(state_dict.values()), []
    for kernel, recurrent, *biases in zip(*[arrays] * 4, strict=True):
        result += [kernel.T, recurrent.T, np.stack(biases) if kind == "GRU" else sum(biases)]
    z_r_h = np.r_[7:14, 0:7, 14:21]
    return [array[..., z_r_h] for array in result] if kind == "GRU" else result


def inner(layer_type, **config):
    return {"class_name": layer_type, "config": config}


@pytest.mark.parametrize(
    ("layer_type", "kind"), [("SimpleRNN", "RNN"), ("GRU",) * 2, ("LSTM",) * 2]
)
@pytest.mark.parametrize("directions", [1, 2])
def test_gates_and_directions(layer_type, kind, directions):
    state_dict = random_state_dict(kind, directions=directions)
    weights = keras_weights(kind, state_dict)
    if directions == 1:
        rnn = tc.nn.from_keras(layer_type, weights)
    else:
        rnn = tc.nn.from_keras("Bidirectional", weights, layer=inner(layer_type))
    expected = torch_formula(kind, state_dict, X.swapaxes(0, 1)).swapaxes(0, 1)
    assert_allclose(rnn(X).output, expected, atol=1e-10)


@pytest.mark.parametrize("dtype", ["float32", np.float32, np.dtype("f4")])
def test_name_dtype_and_trainable_have_their_effect(dtype):
    weights = keras_weights("LSTM", random_state_dict("LSTM"))
    rnn = tc.nn.from_keras("LSTM", weights, name="frozen", dtype=dtype, trainable=False)
    assert rnn(X.astype(np.float32)).output.dtype == np.float32
    assert rnn.parameters()["frozen/l0/kernel"].dtype == np.float32
    assert not rnn.parameters(trainable=True)


@pytest.mark.parametrize(
    ("layer_type", "config", "message"),
    [
        ("Dense", {}, "layer_type: expected"),
        ("GRU", {}, r"kernel: expected shape \(inputs, 21\)"),
        ("LSTM", {"units": 8}, "units: expected 7, got 8"),
        ("LSTM", {"use_bias": False}, "expected 2 arrays, got 3"),
        ("LSTM", {"activation": "elu"}, "expected 'tanh' or 'relu', got 'elu'. .* of your own"),
        ("LSTM", {"recurrent_activation": "hard_sigmoid"}, "expected 'sigmoid'"),
        ("LSTM", {"stateful": True}, "initial_state"),
        ("LSTM", {"recurrent_dropout": -0.1}, "recurrent_dropout"),
        ("LSTM", {"batch_input_shape": [None, 6, 4]}, "but the kernel takes 5 features"),
        ("LSTM", {"config": {"units": 7}}, r"as \*\*layer.get_config"),
        ("CuDNNLSTM", {}, r"bias: expected shape \(56,\)"),
        ("LSTM", {"dtype": {"config": {"name": "mixed_float16"}}}, "got 'mixed_float16'"),
        ("LSTM", {"reset_after": True}, "unknown option 'reset_after'"),
        ("Bidirectional", {}, "expected layer as get_config"),
        ("Bidirectional", {"layer": inner("LSTM")}, "no array for the kernel"),
        ("Bidirectional", {"layer": inner("LSTM"), "merge_mode": "sum"}, "expected 'concat'"),
    ],
)
def test_refusals(layer_type, config, message):
    with pytest.raises(tc.InvalidArgumentError, match=message):
        tc.nn.from_keras(layer_type, keras_weights("LSTM", random_state_dict("LSTM")), **config)


def test_swapped_directions_are_refused():
    weights = keras_weights("GRU", random_state_dict("GRU", directions=2))
    layers = {"layer": inner("GRU", go_backwards=True), "backward_layer": inner("GRU")}
    with pytest.raises(tc.InvalidArgumentError, match="go_backwards in backward_layer"):
        tc.nn.from_keras("Bidirectional", weights, **layers)


def lstm(**config):
    return tc.nn.from_keras("LSTM", keras_weights("LSTM", random_state_dict("LSTM")), **config)


def both_ways(**config):
    weights = keras_weights("GRU", random_state_dict("GRU", directions=2))
    return tc.nn.from_keras("Bidirectional", weights, layer=inner("GRU", **config))


@pytest.mark.parametrize(
    "config",
    [
        {"batch_input_shape": [None, 6, 5], "time_major": False, "implementation": 2},
        {"batch_input_shape": {"class_name": "__tuple__", "items": [None, None, 5]}},
        {"input_shape": (6, 5), "input_dim": 5, "input_length": None},
        {"activation": {"module": "builtins", "class_name": "function", "config": "tanh"}},
        {"dropout": 0.0, "kernel_constraint": None, "activity_regularizer": None},
        {"trainable": False, "bias_constraint": {"class_name": "NonNeg"}, "bias_regularizer": "l1"},
    ],
)
def test_options_that_change_no_result(config):
    rnn = lstm(**config)
    assert_same(rnn.vjp(X)[0], lstm()(X))
    assert rnn.regularization_loss() == 0


def test_time_major_swaps_the_input_and_the_mask():
    output = lstm(time_major=True)(X.swapaxes(0, 1), mask=MASK.T).output
    assert_same(output.swapaxes(0, 1), lstm()(X, mask=MASK).output)


def test_relu_replaces_both_of_an_lstms_activations():
    weights = [np.ones(shape) for shape in [(1, 4), (1, 4), (4,)]]
    output = tc.nn.from_keras("LSTM", weights, activation="relu")([[[2.0]]]).output
    assert_allclose(output, 3 / (1 + np.exp(-3)) ** 2)


@pytest.mark.parametrize(
    ("config", "options", "sources"),
    [
        ({}, {}, ["000344", "--2335"]),
        ({"zero_output_for_mask": True}, {}, ["0--34-", "--23-5"]),
        ({"go_backwards": True}, {}, ["03334-", "222355"]),
        ({"go_backwards": True, "return_sequences": True}, {}, ["-43330", "553222"]),
        ({}, {"lengths": [2, 5, 6]}, ["00----", "--233-"]),
        ({}, {"resets": np.tile(np.arange(6) == 2, (3, 1))}, ["00-344", "--2335"]),
        (
            {"go_backwards": True},
            {"resets": np.tile(np.arange(6) == 2, (3, 1))},
            ["0-334-", "--2355"],
        ),
    ],
)
def test_a_masked_step_has_the_output_of_the_step_that_ran_before(config, options, sources):
    """`sources` has, for each output of a row, the step that it comes from or a dash for zeros."""
    rnn = pickle.loads(pickle.dumps(lstm(**config)))
    plain = tc.nn.RNN(None, rnn.cell, reverse=rnn.reverse, batch_first=True)
    steps = plain(X, mask=MASK, **options).output
    expected = np.zeros_like(steps)
    for row, step in np.ndindex(2, 6):
        if sources[row][step] != "-":
            expected[row, step] = steps[row, int(sources[row][step])]
    result = rnn(X, mask=MASK, **options)
    assert_same(result.output, expected)
    rng = np.random.default_rng(0)
    check_gradients(rnn, X.copy(), random_like(result.state, rng), rng, mask=MASK, **options)


def test_lengths_alone_still_give_zeros_and_a_mask_may_hide_everything():
    assert not lstm()(X, lengths=[2, 2, 2]).output[:, 2:].any()
    result, pullback = lstm().vjp(X, mask=np.zeros((3, 6)))
    assert not result.output.any()
    assert not pullback(np.ones((3, 6, 7)))[0].any()


def test_two_directions_repeat_outputs_only_without_return_sequences():
    assert not both_ways(return_sequences=True)(X, mask=MASK).output[~MASK].any()
    rnn, rng = both_ways(), np.random.default_rng(0)
    output, state = rnn(X, mask=MASK)
    assert_same((output[:, -1, :7], output[:, 0, 7:]), state)
    check_gradients(rnn, X.copy(), random_like(state, rng), rng, mask=MASK)


@pytest.mark.parametrize("make", [lstm, both_ways])
@pytest.mark.parametrize(
    "config",
    [
        {"dropout": 0.2},
        {"recurrent_dropout": 0.2},
        {"activity_regularizer": "l2"},
        {"kernel_constraint": {"class_name": "MaxNorm", "config": {}}},
        {"bias_regularizer": {"class_name": "OrthogonalRegularizer", "config": {"factor": 1}}},
    ],
)
def test_what_training_cannot_follow_is_refused_only_there(make, config):
    rnn = make(**config)
    assert_same((rnn(X), rnn.vjp(X, tc.nn.Mode.EVALUATION)[0]), (make()(X),) * 2)
    for call in rnn, rnn.vjp:
        with pytest.raises(tc.InvalidArgumentError, match=f"refused, .* {next(iter(config))}"):
            call(X, tc.nn.Mode.TRAINING)


def test_regularizers_act_in_training():
    penalty = {"class_name": "L1L2", "config": {"l1": 0.1, "l2": 0.2}}
    rnn = pickle.loads(pickle.dumps(lstm(recurrent_regularizer=penalty, bias_regularizer="l2")))
    kernel, w, bias = (variable.value for variable in rnn.parameters().values())
    expected = 0.1 * abs(w).sum() + 0.2 * (w * w).sum() + 0.01 * bias @ bias
    assert rnn.regularization_loss() == pytest.approx(expected)
    with tc.MirroredStrategy(1):
        tc.nn.SGD(rnn, 1.0).apply(rnn.vjp(X)[1](None)[1])
    expected = [kernel, w - 0.1 * np.sign(w) - 0.4 * w, 0.98 * bias]
    for variable, value in zip(rnn.parameters().values(), expected, strict=True):
        assert_allclose(variable.value, value)


@pytest.mark.parametrize(("kind", "gates"), [("LSTM", [0, 1, 2, 3]), ("GRU", [1, 0, 2])])
def test_cudnn_layers_hold_pytorchs_matrices_gate_by_gate(kind, gates):
    state_dict = random_state_dict(kind)
    *matrices, bias, more = (
        [np.split(a, len(gates))[i] for i in gates] for a in state_dict.values()
    )
    weights = [np.hstack([block.reshape(-1, 7) for block in blocks]) for blocks in matrices]
    weights.append(np.concatenate(bias + more))
    expected = torch_formula(kind, state_dict, X.swapaxes(0, 1)).swapaxes(0, 1)
    assert_allclose(tc.nn.from_keras(f"CuDNN{kind}", weights)(X).output, expected, atol=1e-10)
    with pytest.raises(tc.InvalidArgumentError, match=f"doubled bias.* give 'CuDNN{kind}'"):
        tc.nn.from_keras(kind, weights)


def test_a_gru_with_one_bias_names_its_option():
    with pytest.raises(tc.InvalidArgumentError, match="reset_after=False"):
        tc.nn.from_keras("GRU", [np.ones((5, 21)), np.ones((7, 21)), np.ones(21)])


@pytest.fixture
def keras(monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    import keras

    return keras


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
@pytest.mark.parametrize(
    ("layer_type", "options"),
    [
        ("SimpleRNN", {}),
        ("SimpleRNN", {"activation": "relu"}),
        ("GRU", {}),
        ("GRU", {"reset_after": False}),
        ("GRU", {"use_bias": False}),
        ("GRU", {"activation": "relu", "dropout": 0.2}),
        ("GRU", {"activation": "relu", "reset_after": False}),
        ("LSTM", {"activation": "relu", "recurrent_dropout": 0.2, "kernel_constraint": "max_norm"}),
        ("LSTM", {}),
        ("LSTM", {"use_bias": False}),
    ],
    ids=str,
)
@pytest.mark.parametrize("direction", ["forward", "backward", "both"])
def test_against_keras(keras, layer_type, options, direction):
    rng, x, backward = np.random.default_rng(2), X.astype(np.float32), direction == "backward"

    def draw(shape):
        return rng.uniform(-0.7, 0.7, shape).astype(np.float32)

    layer = getattr(keras.layers, layer_type)(
        7, return_sequences=not backward, return_state=True, go_backwards=backward, **options
    )
    layer = keras.layers.Bidirectional(layer) if direction == "both" else layer
    layer.build(x.shape)
    layer.set_weights([draw(array.shape) for array in layer.get_weights()])

    rnn = tc.nn.from_keras(type(layer).__name__, layer.get_weights(), **layer.get_config())
    form = rnn(x).state
    first = [draw(leaf.shape) for leaf in leaves(form)]
    output, state = rnn(x, initial_state=shaped_like(form, iter(first)))
    tensor = keras.ops.convert_to_tensor
    expected = layer(tensor(x), initial_state=list(map(tensor, first)))
    results = [output[:, 0] if backward else output, *leaves(state)]
    for ours, theirs in zip(results, expected, strict=True):
        assert_allclose(ours, theirs.detach().numpy(), atol=1e-4, strict=True)


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
@pytest.mark.filterwarnings("ignore:.*Downstream layers will not see the mask")
@pytest.mark.parametrize("layer_type", ["SimpleRNN", "GRU", "LSTM"])
@pytest.mark.parametrize("direction", ["forward", "backward", "both"])
@pytest.mark.parametrize("sequences", [True, False])
@pytest.mark.parametrize("zeros", [True, False])
def test_masks_and_regularizers_against_keras(keras, layer_type, direction, sequences, zeros):
    import torch

    layer = getattr(keras.layers, layer_type)(
        7,
        return_sequences=sequences,
        go_backwards=direction == "backward",
        zero_output_for_mask=zeros,
        kernel_regularizer=keras.regularizers.L1L2(0.1, 0.2),
        recurrent_regularizer="l1",
        bias_regularizer="l2",
    )
    layer = keras.layers.Bidirectional(layer) if direction == "both" else layer
    rng, x = np.random.default_rng(2), X.astype(np.float32)
    layer.build(x.shape)
    layer.set_weights(random_like(layer.get_weights(), rng))
    config = json.loads(json.dumps(layer.get_config()))
    rnn = tc.nn.from_keras(type(layer).__name__, layer.get_weights(), **config)

    tensor = torch.tensor(x, requires_grad=True)
    expected = layer(tensor, mask=torch.tensor(MASK))
    d_expected = rng.standard_normal(expected.shape, np.float32)
    expected.backward(torch.tensor(d_expected))
    (output, _), pullback = rnn.vjp(x, mask=MASK)
    columns = np.arange(output.shape[-1])
    lasts = np.where((columns >= 7) | (direction == "backward"), 0, -1)
    returned = np.s_[:] if sequences else np.s_[:, lasts, columns]
    d_output = np.zeros_like(output)
    d_output[returned] = d_expected
    assert_allclose(output[returned], expected.detach().numpy(), atol=1e-4, strict=True)
    assert_allclose(pullback(d_output)[0], tensor.grad.numpy(), atol=1e-4)
    assert rnn.regularization_loss() == pytest.approx(sum(layer.losses).item(), rel=1e-5)


@pytest.mark.peer
@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
@pytest.mark.filterwarnings("ignore:.*Downstream layers will not see the mask")
def test_keras_objects_in_place_of_arrays(keras):
    layer = keras.layers.GRU(7, return_sequences=True)
    masked = keras.layers.Masking()((X * MASK[..., None]).astype(np.float32))
    expected = layer(masked).detach().numpy()
    rnn = tc.nn.from_keras("GRU", layer.weights, **layer.get_config())
    assert_allclose(rnn(masked).output, expected, atol=1e-4)
    front = tc.nn.Linear("front", X.shape[-1])
    for model in [tc.nn.Sequential("model", [front, rnn]), front >> rnn]:
        assert np.array_equal(model(masked).output, model(masked.numpy(), mask=MASK).output)
    for arguments in [("GRU", layer), (layer,)]:
        with pytest.raises(tc.InvalidArgumentError, match=r"layer\.get_weights"):
            tc.nn.from_keras(*arguments)


@pytest.mark.peer
@pytest.mark.filterwarnings(
    "ignore:Layer .* was passed an input with a mask", "ignore:__array__ implementation"
)
@pytest.mark.parametrize("kind", ["cell", "stack", "backwards", "bidirectional"])
def test_an_rnn_of_built_in_cells(keras, kind):
    layers = keras.layers
    cells = [layers.LSTMCell(4), layers.GRUCell(3, reset_after=False), layers.SimpleRNNCell(2)]
    cell = layers.GRUCell(4, kernel_regularizer="l2") if kind == "cell" else cells
    layer = layers.RNN(cell, return_sequences=True, go_backwards=kind == "backwards")
    layer = layers.Bidirectional(layer) if kind == "bidirectional" else layer
    x = np.random.default_rng(0).standard_normal((2, 5, 3), np.float32)
    mask = np.array([[0, 1, 1, 0, 1], [1, 1, 1, 0, 0]], bool)
    expected = layer(x, mask=keras.ops.convert_to_tensor(mask)).detach().numpy()
    rnn = tc.nn.from_keras(type(layer).__name__, layer.get_weights(), **layer.get_config())
    np.testing.assert_allclose(rnn(x, mask=mask).output, expected, atol=1e-5)
    assert (rnn.regularization_loss() > 0) == (kind == "cell")


def test_an_rnn_of_a_cell_of_the_users_own_is_refused():
    with pytest.raises(tc.InvalidArgumentError, match=r"cell: expected .*LSTMCell.* got 'Mine'"):
        tc.nn.from_keras("RNN", [], cell={"class_name": "Mine", "config": {}})

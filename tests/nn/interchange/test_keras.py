import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.state_dicts import leaves, random_state_dict, shaped_like, torch_formula

import towercore as tc

X = np.random.default_rng(1).standard_normal((3, 6, 5))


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
        ("LSTM", {"activation": "relu"}, "activation: expected 'tanh'"),
        ("LSTM", {"recurrent_activation": "hard_sigmoid"}, "expected 'sigmoid'"),
        ("LSTM", {"stateful": True}, "initial_state"),
        ("LSTM", {"recurrent_dropout": 0.1}, "recurrent_dropout is not supported"),
        ("LSTM", {"kernel_regularizer": {"class_name": "L2"}}, "kernel_regularizer is not"),
        ("LSTM", {"dtype": {"config": {"name": "mixed_float16"}}}, "got 'mixed_float16'"),
        ("LSTM", {"go_backwards": True, "return_sequences": True}, "last step first"),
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

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.state_dicts import by_cell, leaves, random_state_dict, shaped_like, torch_formula

import towercore as tc

X = np.random.default_rng(1).standard_normal((6, 3, 5))
FROM_TORCH_ORDER = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2]}


def node_inputs(kind, weights):
    def stacked(stem):
        arrays = [value for key, value in weights.items() if key.startswith(stem)]
        gates = np.split(np.stack(arrays), len(FROM_TORCH_ORDER[kind]), axis=1)
        return np.concatenate([gates[i] for i in FROM_TORCH_ORDER[kind]], axis=1)

    biases = np.hstack([stacked("bias_ih"), stacked("bias_hh")])
    return {"W": stacked("weight_ih"), "R": stacked("weight_hh"), "B": biases}


@pytest.mark.parametrize("kind", FROM_TORCH_ORDER)
@pytest.mark.parametrize("direction", ["forward", b"reverse", b"bidirectional"])
def test_gates_directions_and_layout(kind, direction):
    weights = random_state_dict(kind, directions=1 + (direction == b"bidirectional"))
    attributes = {"linear_before_reset": 1} if kind == "GRU" else {}
    rnn = tc.nn.from_onnx(
        kind, **node_inputs(kind, weights), direction=direction, layout=1, **attributes
    )
    order = slice(None, None, -1 if direction == b"reverse" else 1)
    expected = torch_formula(kind, weights, X[order])[order]
    assert_allclose(rnn(X.swapaxes(0, 1)).output.swapaxes(0, 1), expected, atol=1e-10)


def test_each_direction_has_its_own_activation():
    names = [b"Sigmoid", b"Relu", b"Relu", b"Sigmoid", b"Tanh", b"Tanh"]
    ones = np.ones((2, 4, 1))
    rnn = tc.nn.from_onnx("LSTM", ones, ones, direction="bidirectional", activations=names)
    gate = 1 / (1 + np.exp(-2))
    assert_allclose(
        rnn([[[2.0]]]).output[0, 0], [gate * gate * 2, gate * np.tanh(gate * np.tanh(2))]
    )


def test_a_gru_resets_before_the_product_by_default():
    assert not tc.nn.from_onnx(
        "GRU", **node_inputs("GRU", random_state_dict("GRU"))
    ).cell.reset_after


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("LSTM", {"op_type": "Conv"}, "op_type: expected 'RNN' or 'GRU' or 'LSTM'"),
        ("LSTM", {"op_type": "GRU"}, r"R: expected shape \(1, 21, 7\)"),
        ("LSTM", {"clip": 3.0}, "clip is not supported"),
        ("LSTM", {"sequence_lens": [3]}, "to each call, as lengths"),
        ("LSTM", {"input_forget": 1}, "input_forget: expected 0"),
        ("LSTM", {"activation_alpha": [0.2]}, "activation_alpha is not supported"),
        ("LSTM", {"activations": ["HardSigmoid", "Tanh", "Tanh"]}, r"activations\[0\]"),
        ("LSTM", {"activations": ["Sigmoid", "Relu", "Tanh"]}, "one activation for both"),
        ("LSTM", {"op_type": "DynamicQuantizeLSTM"}, "Import the float model"),
        ("LSTM", {"W": np.ones((1, 28, 5), np.int8)}, "dequantize them"),
        ("LSTM", {"activations": ["Sigmoid"]}, "a list of 3"),
        ("LSTM", {"linear_before_reset": 1}, "no attribute 'linear_before_reset'"),
        ("LSTM", {"hidden_size": 8}, "hidden_size: expected 7, got 8"),
        ("LSTM", {"direction": "bidirectional"}, r"R: expected shape \(2, "),
        ("LSTM", {"direction": "up"}, "direction: expected"),
        ("LSTM", {"layout": 2}, "layout: expected 0 or 1"),
        ("LSTM", {"B": np.ones((1, 28))}, r"B: expected shape \(1, 56\)"),
        ("LSTM", {"P": np.ones((1, 7))}, r"P: expected shape \(1, 21\)"),
        ("GRU", {"P": np.ones((1, 21))}, "only an LSTM"),
        ("RNN", {"activations": ["Sigmoid"]}, "'tanh' or 'relu'"),
    ],
)
def test_refusals(kind, changes, message):
    arguments = {"op_type": kind, **node_inputs(kind, random_state_dict(kind)), **changes}
    with pytest.raises(tc.InvalidArgumentError, match=message):
        tc.nn.from_onnx(**arguments)


def run_node(node, feeds):
    import onnxruntime
    from onnx import TensorProto, helper

    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in node.output]
    graph = helper.make_graph([node], "graph", inputs, outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return session.run(None, feeds)


@pytest.mark.peer
@pytest.mark.parametrize(
    ("kind", "optional", "attributes"),
    [
        ("RNN", "B", {}),
        ("RNN", "", {"activations": ["Relu", "Tanh"]}),
        ("GRU", "B", {}),
        ("GRU", "B", {"linear_before_reset": 1}),
        ("GRU", "", {"linear_before_reset": 1}),
        ("LSTM", "", {}),
        ("LSTM", "B", {"input_forget": 0}),
        ("LSTM", "BP", {}),
        ("LSTM", "BP", {"activations": ["Sigmoid", "Relu", "Relu"]}),
        ("GRU", "B", {"activations": ["Sigmoid", "Relu"]}),
        ("GRU", "B", {"activations": ["Sigmoid", "Relu"], "linear_before_reset": 1}),
    ],
    ids=str,
)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("lengths", [[6, 6, 6], [2, 6, 5]], ids=["full", "ragged"])
def test_against_onnx_runtime(kind, optional, attributes, direction, lengths):
    from onnx import helper

    rng, lstm = np.random.default_rng(2), kind == "LSTM"
    count, width = 1 + (direction == "bidirectional"), 7 * len(FROM_TORCH_ORDER[kind])
    if kind != "RNN" and "activations" in attributes:
        attributes = {**attributes, "activations": attributes["activations"] * count}
    states = ["h", "c"][: 1 + lstm]
    shapes = {"W": (width, 5), "R": (width, 7), "B": (2 * width,), "P": (21,)}
    shapes |= dict.fromkeys(states, (3, 7))
    feeds = {
        name: rng.uniform(-0.7, 0.7, (count, *shapes[name])).astype(np.float32)
        for name in [*"WR", *optional, *states]
    }
    feeds |= {"X": X.astype(np.float32), "L": np.array(lengths, np.int32)}
    node = helper.make_node(
        kind,
        [name if name in feeds else "" for name in ("XWRBLhcP" if lstm else "XWRBLh")],
        ["Y", *(f"Y_{name}" for name in states)],
        hidden_size=7,
        direction=direction,
        **attributes,
    )
    output, *last = run_node(node, feeds)

    rnn = tc.nn.from_onnx(
        node.op_type,
        *(feeds.get(name) for name in "WRBP"),
        **{each.name: helper.get_attribute_value(each) for each in node.attribute},
    )
    first = shaped_like(rnn(feeds["X"]).state, iter(by_cell(feeds[name] for name in states)))
    result = rnn(feeds["X"], lengths=lengths, initial_state=first)
    expected = [output.transpose(0, 2, 1, 3).reshape(6, 3, -1), *by_cell(last)]
    for ours, theirs in zip(leaves(result), expected, strict=True):
        assert_allclose(ours, theirs, atol=1e-4, strict=True)


@pytest.mark.peer
def test_onnx_objects_in_place_of_arrays():
    from onnx import helper, numpy_helper

    ones = np.ones((1, 2, 2))
    with pytest.raises(tc.InvalidArgumentError, match=r"W is an ONNX TensorProto.*to_array"):
        tc.nn.from_onnx("RNN", numpy_helper.from_array(ones), ones)
    for weights in [(ones, ones), ()]:
        with pytest.raises(tc.InvalidArgumentError, match="the node's op_type"):
            tc.nn.from_onnx(helper.make_node("RNN", list("XWR"), ["Y"]), *weights)

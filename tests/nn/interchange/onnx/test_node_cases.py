"""The node tests of the installed onnx package."""

import re
import warnings
from collections import Counter

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.onnx_graphs import row_of, saved

import towercore as tc
from towercore.nn.interchange.onnx import _constants
from towercore.nn.interchange.onnx._evaluation import OPERATORS

pytestmark = pytest.mark.peer

# Of onnx 1.24. Later versions add tests.
LEAST_PASSED, LEAST_FOLDED = 320, 557
REASONS = {
    "data that is not float32": r"only float32|are float32, not|tensors of \w+|its type is not",
    "an empty input or output": "it has no items",
    "training mode": "training.mode",
    "a scatter with a reduction": r"Scatter\w+ .*: its reduction",
    "MaxPool's indices": "MaxPool .*: outputs after the first 1",
    "windows on which runtimes disagree": "runtimes disagree",
    "an attribute from after opset 23": "(SpaceToDepth|Cast) .*: its attribute '(round_)?mode'",
}
# These take weights after their first input. In all others, each float32 input is data.
WEIGHTED = {"BatchNormalization", "Conv", "ConvTranspose", "Gemm", "MatMul", "Dropout"}
RECURRENT = {"GRU", "LSTM", "RNN"}


@pytest.fixture(scope="module")
def cases():
    """Those of one node, whose inputs and outputs are plain arrays."""
    from onnx.backend.test.case.node import collect_testcases

    random_state = np.random.get_state()  # Collecting seeds NumPy's own generator.
    with warnings.catch_warnings(action="ignore"):
        found = collect_testcases()
    np.random.set_state(random_state)
    return [
        case
        for case in found
        if len(nodes := case.model.graph.node) == 1
        and not nodes[0].domain
        and nodes[0].op_type in OPERATORS
    ]


def arrays(declared, values):
    from onnx import TensorProto, numpy_helper

    return {
        each.name: numpy_helper.to_array(value) if isinstance(value, TensorProto) else value
        for each, value in zip(declared, values, strict=True)
    }


def is_float32(value):
    return getattr(value, "dtype", None) == np.float32


def relabelled(model):
    """What later opsets added to these operators is refused by its name, or by its type."""
    model = type(model).FromString(model.SerializeToString())
    for opset in model.opset_import:
        opset.version = max(11, min(opset.version, 23))
    return model


def data_of(node, inputs):
    names = list(node.input)
    if node.op_type in WEIGHTED | RECURRENT:
        names = names[:1] + names[5:7] * (node.op_type in RECURRENT)
    return [name for name in names if is_float32(inputs.get(name))]


def outputs_of(model, inputs, data, folder):
    """Of two rows, which are given the same values."""
    constants = {name: value for name, value in inputs.items() if name not in data}
    cell = tc.nn.load_onnx(saved(model, folder), constants=constants, state={})
    x = {name: np.stack([inputs[name].reshape(row_of(inputs[name].shape))] * 2) for name in data}
    y = cell(tc.nn.RNNTuple(x if len(x) > 1 else x[data[0]], None)).output
    return y if isinstance(y, dict) else {model.graph.output[0].name: y}


def compare(case, found, expected):
    assert found.keys() == expected.keys(), case.name
    for name, value in expected.items():
        rows = np.stack([value.reshape(row_of(value.shape))] * 2)
        assert_allclose(found[name], rows, case.rtol, 1e-6, err_msg=case.name, strict=True)


def reason_for(error):
    """That of the message's first line, if each of its lines has one."""
    reasons = [
        next((reason for reason, pattern in REASONS.items() if re.search(pattern, line)), None)
        for line in str(error).splitlines()[1:]
    ]
    return reasons[0] if reasons and all(reasons) else None


def test_each_case_on_float32_data_passes_or_is_refused_for_a_stated_reason(cases, tmp_path):
    counts = Counter()
    for case in cases:
        graph, (given, expected) = case.model.graph, case.data_sets[0]
        inputs, kind = arrays(graph.input, given), graph.node[0].op_type
        data = data_of(graph.node[0], inputs)
        if not data or kind in (*_constants.OPERATORS, "Range"):
            continue
        try:
            found = outputs_of(relabelled(case.model), inputs, data, tmp_path)
        except tc.InvalidArgumentError as error:
            counts[reason_for(error) or f"{case.name}: {error}"] += 1
        else:
            compare(case, found, arrays(graph.output, expected))
            counts["passed"] += 1
    print(dict(counts))
    assert not counts.keys() - {"passed", *REASONS}
    assert counts["passed"] >= LEAST_PASSED, counts


def test_each_case_is_folded_when_all_of_its_inputs_are_constant(cases, tmp_path):
    """Each result, of any type, is cast and added to an input of zero."""
    from onnx import TensorProto, helper

    passed = Counter()
    for case in cases:
        model, (given, expected) = relabelled(case.model), case.data_sets[0]
        graph = model.graph
        inputs, expected = arrays(graph.input, given), arrays(graph.output, expected)
        values = [*inputs.values(), *expected.values()]
        if not all(
            isinstance(v, np.ndarray | np.generic) and v.dtype.char in "?bBhHiIlLfd" for v in values
        ):
            continue
        graph.input.append(helper.make_tensor_value_info("zero", TensorProto.FLOAT, []))
        for each in graph.output:
            cast, total = f"{each.name} cast", f"{each.name} total"
            graph.node.append(helper.make_node("Cast", [each.name], [cast], to=TensorProto.FLOAT))
            graph.node.append(helper.make_node("Add", [cast, "zero"], [total]))
            each.name = total
        try:
            found = outputs_of(model, inputs | {"zero": np.float32(0)}, ["zero"], tmp_path)
        except tc.InvalidArgumentError as error:
            if not reason_for(error) and "empty_set" not in case.name:
                raise
            continue
        compare(case, found, {f"{k} total": v.astype(np.float32) for k, v in expected.items()})
        passed[graph.node[0].op_type] += 1
    assert set(_constants.OPERATORS) <= set(passed)
    assert passed.total() >= LEAST_FOLDED

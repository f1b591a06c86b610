"""What a file's inputs and outputs become, and how a file is refused."""

import os
import re
import sys
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.onnx_graphs import Graph, assert_serves_as_onnx_runtime, floats, saved

import towercore as tc
from towercore.nn import RNNTuple, load_onnx
from towercore.nn.interchange.onnx import _constants, _limits, _reading
from towercore.nn.interchange.onnx._evaluation import OPERATORS

pytestmark = pytest.mark.peer
X = np.float32([[1, -2, 3], [4, 5, -6]])


def output_of(path, x=X, **options):
    return load_onnx(path, **options)(RNNTuple(x, None)).output


def refusal(path, **options):
    with pytest.raises(tc.InvalidArgumentError, match="load_onnx: cannot load") as caught:
        load_onnx(path, **options)
    return str(caught.value)


def assert_lists(message, *patterns):
    """One line for each pattern, and no other."""
    lines = message.splitlines()[1:]
    assert len(lines) == len(patterns), message
    for pattern in patterns:
        assert any(re.search(pattern, line) for line in lines), (pattern, message)


def started(opset=18, shape=(1, 3)):
    g = Graph(opset)
    g.input("x", shape)
    return g


def choice(g, condition, yes, no):
    """An If, whose branches are functions of their own graphs."""
    branches = [_branch(make) for make in (yes, no)]
    return g("If", condition, then_branch=branches[0], else_branch=branches[1])


def _branch(make):
    inner = Graph()
    return inner.branch(make(inner))


@pytest.mark.parametrize(
    ("shape", "row"), [((1, 3), (3,)), ((3,), (3,)), ((3, 1, 2), (3, 1, 2)), ((1,), ()), ((), ())]
)
def test_rows_take_the_place_of_a_leading_1(shape, row, tmp_path):
    g = started(shape=shape)
    total = g("Add", "x", g.input("sum", shape))
    cell = load_onnx(g.save(tmp_path, y=g("Neg", total), next=total))
    stream, x = tc.nn.Stream(cell, 5), floats(np.random.default_rng(0), 2, 5, *row)
    assert_array_equal(stream.step(x[0]), -x[0], strict=True)
    assert_array_equal(stream.run(x[1:])[0], -x.sum(0), strict=True)
    assert_array_equal(stream.state["sum"], x.sum(0), strict=True)
    assert_array_equal(tc.nn.RNN(None, cell)(x).output, -x.cumsum(0), strict=True)
    assert_array_equal(cell(RNNTuple(x[0], None)).output, -x[0], strict=True)


def test_states_that_are_named_may_swap_repeat_or_be_constant(tmp_path):
    g = Graph()
    a, b, c, d, x = (g.input(name, [1, 3]) for name in "abcdx")
    y = g("Concat", a, b, c, d, axis=1)
    path = g.save(tmp_path, one=g.constant(X[:1]), same=x, old=a, y=y)
    cell = load_onnx(path, state={"a": "same", "b": "old", "c": "same", "d": "one"})
    x = np.float32([[[1] * 3], [[2] * 3], [[3] * 3]])
    expected = [[0, 0, 0, 0], [1, 0, 1, 1], [2, 1, 2, 1]]
    assert_array_equal(tc.nn.RNN(None, cell)(x).output[:, 0, ::3], expected)


@pytest.mark.parametrize("times", [1, 2])
def test_an_output_may_be_both_data_and_state(times, tmp_path):
    """PyTorch writes these for a GRUCell, and for a module that returns (h, h)."""
    g = started()
    model = g.model(next=g("Add", "x", g.input("h", [1, 3])))
    model.graph.output.extend([model.graph.output[0]] * (times - 1))
    cell = load_onnx(saved(model, tmp_path), state={"h": "next"} if times == 1 else None)
    assert_array_equal(tc.nn.Stream(cell).run(X[:, None])[:, 0], X.cumsum(0))


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_an_infinity_stays_in_its_group(kind, tmp_path):
    g = started(shape=[1, 4, 1])
    path = g.save(tmp_path, y=g(kind, "x", np.ones((4, 2, 1), np.float32), group=2))
    x = np.float32([[[np.inf], [1], [2], [3]]])
    assert_array_equal(output_of(path, x).ravel(), [np.inf, np.inf, 5, 5])


def test_the_only_data_is_not_suggested_as_a_constant(tmp_path):
    g = started()
    assert_lists(refusal(g.save(tmp_path, y=g("Sin", "x"))), "only on constants$")


def test_the_docstring_lists_the_operators():
    lists = re.search(
        "may act on data(.*)act only on constants(.*)Each of", load_onnx.__doc__, re.S
    )
    on_data, on_constants = ({*re.findall(r"\b[A-Z]\w+", text)} for text in lists.groups())
    assert on_data - {"Any", "These", "Those"} | on_constants == set(OPERATORS)
    assert on_constants == {*_constants.OPERATORS, "Constant", "ConstantOfShape", "Range"}


def test_a_gemm_does_not_read_what_it_scales_by_zero(tmp_path):
    g = started()
    path = g.save(tmp_path, y=g("Gemm", "x", np.eye(3, dtype=np.float32), [np.nan], beta=0.0))
    assert_array_equal(output_of(path), X)


def test_a_constant_must_fit_float32(tmp_path):
    g = started()
    path = g.save(tmp_path, y=g("Min", "x", g.input("most", [])))
    assert_lists(refusal(path, constants={"most": 1e300}), "float64, and the file has .* float32")
    assert_array_equal(output_of(path, constants={"most": np.inf}), X)


def test_open_dimensions(tmp_path):
    g = started(shape=["batch", "samples"])
    path = g.save(tmp_path, y=g("Neg", "x"), next=g.input("h", [2, "batch", None]))
    assert_lists(refusal(path), r"'x': its shape \['batch', 'samples'\] is open.*shapes=\{'x'")
    assert load_onnx(path, shapes={"x": (1, 3)}).zero_state(5)["h"].shape == (5, 2, 1, 1)
    cell = load_onnx(path, shapes={"x": [2, 3], "h": (2, 2, 4)})
    assert_array_equal(cell(RNNTuple(X[None], None)).output, -X[None])
    assert cell.zero_state(5)["h"].shape == (5, 2, 2, 4)


@pytest.mark.parametrize(
    "names",
    [("h", "c", "hn", "cn"), ("h0", "c0", "h_n", "c_n"), ("in_a", "in_b", "a.out", "b.out")],
)
def test_states_whose_names_and_order_disagree_are_refused(names, tmp_path):
    g, (h, c, new_h, new_c) = started(), names
    first, second = (g("Add", "x", g.input(name, (1, 3))) for name in (h, c))
    path = g.save(tmp_path, y=first, **{new_c: g("Neg", second), new_h: first})
    assert_lists(refusal(path), re.escape(f"its names pair as state={ {h: new_h, c: new_c} }"))
    stream = tc.nn.Stream(load_onnx(path, state={h: new_h, c: new_c}), 2)
    assert_array_equal(stream.run([X, X])[-1], 2 * X)


def test_an_input_with_an_initializer_is_a_state_if_it_is_named(tmp_path):
    g = started()
    g.constant(np.zeros((1, 3), np.float32), g.input("before", (1, 3)))
    total = g("Add", "x", "before")
    cell = load_onnx(g.save(tmp_path, y=total, after=total), state={"before": "after"})
    assert_array_equal(tc.nn.Stream(cell, 2).run([X, X])[-1], 2 * X)


def test_a_models_bytes_are_no_name(tmp_path):
    g = started()
    with pytest.raises(tc.InvalidArgumentError, match="path must be a file's name"):
        load_onnx(g.save(tmp_path, y=g("Relu", "x")).read_bytes())


def test_an_initializer_that_is_an_input_is_a_default(tmp_path):
    g = started()
    g.constant([2.0], g.input("gain", [1]))
    path = g.save(tmp_path, y=g("Mul", "x", "gain"))
    assert_array_equal(output_of(path), 2 * X)
    assert_array_equal(output_of(path, constants={"gain": 3}), 3 * X)


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_branches_on_a_constant(rate, tmp_path):
    g = started()
    sr, doubled = g.input("sr", [], np.int64), g("Add", "x", "x")

    def otherwise(h):
        is_low = h("Less", sr, 10000)
        return choice(h, is_low, lambda k: k("Neg", doubled), lambda k: k("Add", "x", [[1.0]]))

    y = choice(g, g("Equal", sr, 16000), lambda h: h("Relu", doubled), otherwise)
    assert_serves_as_onnx_runtime(g.save(tmp_path, y=y), constants={"sr": rate})


def test_integer_arithmetic_is_exact_and_divides_towards_zero(tmp_path):
    g = started(shape=[1, 7])
    size = g("Gather", g("Shape", "x"), [1])
    start = g("Div", g("Neg", size), [2])
    large = g("Sub", g("Add", size, [2**60]), [2**60 + 1])
    part = g("Slice", "x", start, g("Max", large, g("Mod", g("Neg", size), [4])), [1])
    y = g("Gather", part, g("Range", 1, -1, -1), axis=1)
    assert_array_equal(output_of(g.save(tmp_path, y=y), np.float32([range(7)])), [[5, 4]])


@pytest.mark.parametrize(("split", "keeps"), [(None, 0), (None, 1), (2, 1), ([1, 4], 1)], ids=str)
def test_sequences_and_triangles_of_data(split, keeps, tmp_path):
    """ONNX's node tests have these only with other types, or as an output."""
    g = started(shape=[3, 5])
    parts = g("SplitToSequence", g("Trilu", "x", 1, upper=keeps), split, axis=1, keepdims=keeps)
    last = g("SequenceAt", parts, -1)
    twice = g("SequenceConstruct", last, g("CastLike", g("Greater", last, 0.0), "x"))
    joined = [
        g("ConcatFromSequence", each, axis=-1, new_axis=new)
        for each, new in [(parts, 0), (twice, 1)]
    ]
    y = g("Concat", *[g("Reshape", each, [-1]) for each in joined], axis=0)
    assert_serves_as_onnx_runtime(g.save(tmp_path, y=y))


def with_functions(g, bodies, y):
    """`bodies` has the graph of each function from "p" to its last node's result."""
    from onnx import helper

    model = g.model(y=y)
    model.opset_import.append(helper.make_opsetid("own", 1))
    for name, body in bodies.items():
        ends = ["p"], body.nodes[-1].output
        model.functions.append(
            helper.make_function("own", name, *ends, body.nodes, model.opset_import)
        )
    return model


def test_functions_are_written_out(tmp_path):
    g, body = started(), Graph()
    body("Mul", "p", "p")
    y = g("Square", g("Square", "x", domain="own"), domain="own")
    assert_array_equal(output_of(saved(with_functions(g, {"Square": body}, y), tmp_path)), X**4)


def test_what_no_output_needs_may_be_unsupported(tmp_path):
    g = started()
    g("Softsign", "x")
    g.input("unused", [], np.int64)
    assert_array_equal(output_of(g.save(tmp_path, y=g("Abs", "x"))), abs(X))


def test_one_message_lists_all_even_after_the_first_problem(tmp_path):
    g = started(shape=[1, 1, "n"])
    y = g("Softsign", g("Softsign", "x", name="first"))
    y = g("Pad", g("Sin", y), g.input("pads", [6], np.int64), mode="mirror")
    y = g("Conv", g("MatMul", y, y), g.input("w", [1, 1, 1]), colour=1)
    y = g("LSTM", y, *np.ones((2, 1, 4, 1), np.float32), clip=1.0, input_forget=1)
    y = g("Fused", y, domain="com.example")
    assert_lists(
        refusal(g.save(tmp_path, y=y), shapes={"z": (1,)}, constants={"rate": 1}),
        "shapes=: there is no float input 'z', only 'x', 'w'",
        "constants=: there is no input 'rate'",
        r"the state: the inputs \['w'\] and the outputs \[\] do not pair; give state=",
        "the input 'x': its shape .* is open",
        r"the input 'pads': it is int64; give its value as constants=\{'pads': ...\}",
        r"Softsign \('\w+' and 1 more\): it is not supported",
        "Sin .*: it is supported only on constants",
        "Pad .*: its mode 'mirror' is not supported",
        "MatMul .*: one of its factors must be constant",
        "Conv .*: its input 'W' must be constant; if 'w' never changes, give it in constants=",
        "Conv .*: its attribute 'colour' is not supported",
        "LSTM .*: its attribute 'clip' is not supported",
        "LSTM .*: its input_forget 1 is not supported",
        "Fused .*: the domain 'com.example' is not supported",
    )


@pytest.mark.parametrize("depends_on_data", [False, True])
def test_both_branches_of_an_open_condition_are_checked(depends_on_data, tmp_path):
    """The shapes in a branch are not, since they may be for another value of the condition."""
    g = started()
    flag = g.input("flag", [], bool)
    condition = g("Greater", g("ReduceSum", "x"), 0.0) if depends_on_data else flag
    outer = g("Selu", "x")
    y = choice(
        g, condition, lambda h: h("Celu", outer), lambda h: h("Mish", h("Reshape", "x", [7]))
    )
    first = "If .*'cond' must be constant" if depends_on_data else r"constants=\{'flag'"
    assert_lists(refusal(g.save(tmp_path, y=y)), first, "Selu", "Celu", "Mish")


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"shapes": {"x": (1, 4)}}, r"shapes= gives \(1, 4\), and the file has \[1, 3\]"),
        ({"shapes": {"x": (1, -3)}}, r"a size in shapes\['x'\]"),
        ({"shapes": {"x": "wide"}}, r"a size in shapes\['x'\]"),
        ({"shapes": [(1, 3)]}, "shapes must be a dict"),
        ({"constants": {"n": 1.5}}, "gives .* of float64, and the file has .* of int32"),
        ({"constants": {"n": 2**40}}, "gives .* of int64, and the file has .* of int32"),
        ({"constants": {"n": [1, 2]}}, r"gives \(2,\)"),
        ({"constants": {"n": "one"}}, "constants"),
        ({"constants": {"n": None}}, "constants"),
        ({"constants": {"n": [[1], []]}}, "constants"),
        ({"constants": {"n": 1, "x": X[:1]}, "state": {"h": "next"}}, "needs a float input"),
        ({"constants": {"n": 1, "x": X[:1], "h": X[0, :2]}, "state": {}}, "needs a float input"),
        ({"state": {"x": "y", "h": "next"}}, "needs a float input that is not a state"),
        ({"state": {"h": "y"}}, r"the state 'h': it is \(2,\), and the output 'y' is \(1, 3\)"),
        ({"state": {"h": "nxt"}}, "state=: there is no output 'nxt', only 'y', 'next'"),
        ({"state": {"h": ["next"]}}, "state=: there is no output"),
        ({"state": {"n": "next"}}, "state=: there is no float input 'n'"),
    ],
    ids=str,
)
def test_wrong_arguments(options, pattern, tmp_path):
    g = started()
    y = g("Mul", "x", g("Cast", g.input("n", [], np.int32), to=1))
    path = g.save(tmp_path, y=y, next=g.input("h", [2]))
    with pytest.raises(tc.InvalidArgumentError, match=pattern):
        load_onnx(path, **{"constants": {"n": 1}} | options)


ONES = np.ones((1, 1, 1), np.float32)


@pytest.mark.parametrize(
    ("make", "pattern"),
    [
        (lambda g: g("Greater", "x", 0.0), "it is bool, and only float32"),
        (lambda g: g("Cast", "x", to=11), "are float32, not float64"),
        (lambda g: g("SequenceConstruct", "x"), "it is a sequence"),
        (lambda g: g("Slice", "x", [1], [1]), "it has no items"),
        (lambda g: g("Add", "x", "nothing"), "no node or dense initializer makes it"),
        (lambda g: g("Add", "x", [1.0, 2.0]), "Add .*malformed"),
        (lambda g: g("Add", "x"), "Add .*malformed"),
        (lambda g: g("Add", "x", None), "Add .*malformed"),
        (lambda g: g("Sum", "x", None), "Sum .*malformed"),
        (lambda g: g("Gather", "x", [4], axis=2), "Gather .*malformed"),
        (lambda g: g("Gelu", "x"), "opset 19 has no such operator"),
        (lambda g: g("ReduceMean", "x", axes=[1]), "its attribute 'axes' is not supported"),
        (lambda g: g("MaxPool", "x", kernel_shape=[5]), "a window of 5 does not fit"),
        (lambda g: g("Conv", "x", ONES, strides=[4], auto_pad="SAME_UPPER"), "disagree"),
        (lambda g: g("ConvTranspose", "x", ONES, strides=[2], auto_pad="SAME_UPPER"), "disagree"),
        (
            lambda g: g("MaxPool", "x", kernel_shape=[2], dilations=[2], auto_pad="SAME_LOWER"),
            "disagree",
        ),
        (lambda g: g("MaxPool", "x", kernel_shape=[2], dilations=[5], pads=[1, 1]), "disagree"),
        (lambda g: g("RNN", "x", ONES.repeat(4, 2), ONES, layout=2), "its layout 2"),
        (lambda g: g("RNN", "x", ONES.repeat(4, 2), ONES, activations=["Elu"]), "activations"),
        (lambda g: g("RNN", "x", ONES.repeat(4, 2), ONES, None, np.int32([0])), "sequence_lens"),
    ],
)
def test_one_problem(make, pattern, tmp_path):
    g = started(19, [1, 1, 4])
    assert_lists(refusal(g.save(tmp_path, y=make(g))), pattern)


@pytest.mark.parametrize("opset", [10, 24])
def test_other_opsets(opset, tmp_path):
    assert_lists(refusal(started(opset).save(tmp_path, y="x")), f"opset {opset}: only 11 to 23")


@pytest.mark.parametrize(("name", "pattern"), [("cycle", "form a cycle"), ("twice", "one name")])
def test_tangled_nodes(name, pattern, tmp_path):
    g = started()
    y = g("Neg", g("Neg", "x"))
    (g.nodes[0].input if name == "cycle" else g.nodes[0].output)[0] = y
    assert pattern in refusal(g.save(tmp_path, y=y))


def with_weights_at(location, folder, **entries):
    """A model that adds three floats from that file."""
    g = started()
    model = g.model(y=g("Add", "x", X[0]))
    (tensor,) = model.graph.initializer
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    return saved(model, folder)


def test_weights_beside_the_model(tmp_path, monkeypatch):
    (tmp_path / "real/inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("real")
    X.tofile(tmp_path / "real/inner/weights")
    with_weights_at("inner/weights", tmp_path / "real", offset=12, length=12)
    monkeypatch.chdir(tmp_path)
    assert_array_equal(output_of("link/model.onnx"), X + X[1])
    # The parent of a link is that of its target.
    (tmp_path / "deep").symlink_to("real/inner")
    assert_array_equal(output_of("deep/../model.onnx"), X + X[1])


@pytest.mark.parametrize(
    "location", ["../weights", "{}/weights", "link", "up/weights", "../model2/w"]
)
def test_weights_outside_the_folder(location, tmp_path):
    for name in ("model", "model2"):
        (tmp_path / name).mkdir()
    for name in ("weights", "model2/w"):
        X.tofile(tmp_path / name)
    (tmp_path / "model/link").symlink_to("../weights")
    (tmp_path / "model/up").symlink_to("..")
    path = with_weights_at(location.format(tmp_path), tmp_path / "model")
    assert_lists(refusal(path), "is outside the model's folder")


@pytest.mark.parametrize(
    ("location", "entries", "pattern"),
    [
        ("other", {}, "'other' is missing"),
        ("", {}, "is missing"),
        ("pipe", {}, "is missing"),
        ("weights", {"offset": 16}, "does not hold 12 bytes"),
        ("weights", {"length": 24}, "does not hold 12 bytes"),
        ("weights", {"offset": -4}, "weights"),
        ("weights", {"offset": "start"}, "weights"),
    ],
)
def test_weights_that_are_not_there(location, entries, pattern, tmp_path):
    X.tofile(tmp_path / "weights")
    os.mkfifo(tmp_path / "pipe")
    assert_lists(refusal(with_weights_at(location, tmp_path, **entries)), pattern)


def test_paths_of_no_model(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load_onnx(tmp_path / "absent.onnx")
    with pytest.raises(tc.InvalidArgumentError, match="load_onnx: path"):
        load_onnx(3)
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        assert "it is not a regular file" in refusal(path)
    (tmp_path / "text").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "is no ONNX model" in refusal(tmp_path / "text")


def test_without_the_onnx_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match=r"towercore\[onnx\]"):
        load_onnx("model.onnx")


def small_file():
    rng, g = np.random.default_rng(0), started(shape=[1, 2, 3])
    y = g("Conv", "x", floats(rng, 2, 1, 2), group=2, pads=[1, 0])
    y = choice(g, g("Equal", g("Size", y), 6), lambda h: h("Softmax", y), lambda h: h("Neg", y))
    weights = floats(rng, 1, 3, 3), floats(rng, 1, 3, 1)
    y, h = g("GRU", y, *weights, None, None, g.input("h", [1, 2, 1]), outputs=2, hidden_size=1)
    y = g("MatMul", g("Reshape", y, [1, -1]), floats(rng, 2, 2))
    return g.model(y=y, next=h).SerializeToString()


def test_a_truncated_file_is_refused(tmp_path):
    contents, path = small_file(), tmp_path / "model.onnx"
    for size in range(0, len(contents), 5):
        path.write_bytes(contents[:size])
        assert re.search("damaged|opset 0", refusal(path))


def test_a_changed_byte_is_refused_or_makes_a_model_that_runs(tmp_path):
    rng, path, ran = np.random.default_rng(0), tmp_path / "model.onnx", 0
    contents, count = small_file(), 10 * int(os.environ.get("TOWERCORE_TEST_EXAMPLES", 40))
    for _ in range(count):
        changed, at = bytearray(contents), rng.integers(len(contents))
        changed[at] = rng.choice([0, 1, 255, changed[at] ^ 1 << rng.integers(8)])
        path.write_bytes(changed)
        try:
            cell = load_onnx(path)
        except tc.InvalidArgumentError:
            continue
        x = np.ones((2, *cell._input), np.float32)
        ran += len(cell(RNNTuple(x, None)).output) == 2
    assert 0 < ran < count


def repeated(count, step, y="x"):
    for _ in range(count):
        y = step(y)
    return y


def nested(g, depth):
    if not depth:
        return g("Neg", "x")
    return choice(g, True, lambda h: nested(h, depth - 1), lambda h: h("Abs", "x"))


def test_the_deepest_branches_that_are_allowed(tmp_path):
    g = started()
    assert_allclose(output_of(g.save(tmp_path, y=nested(g, _limits.MAX_DEPTH))), -X)


def wide(g, *shape):
    return g("Expand", g("ReduceSum", "x"), shape)


@pytest.mark.parametrize(
    ("make", "what"),
    [
        (lambda g: repeated(_limits.MAX_NODES, lambda y: g("Neg", y)), "20,000 nodes"),
        (lambda g: nested(g, _limits.MAX_DEPTH + 1), "16 branches or functions"),
        (lambda g: g("Reshape", "x", [1] * 16 + [3]), "16 axes"),
        (lambda g: wide(g, 2**20, 2**20), "items in a tensor"),
        (lambda g: g("ConstantOfShape", [2**40]), "items in a tensor"),
        (lambda g: g("Range", 0, 2**40, 1), "items in a tensor"),
        (lambda g: g("Tile", "x", [2**20, 2**20]), "items in a tensor"),
        (lambda g: g("Pad", "x", [0, 0, 0, 2**40]), "items in a tensor"),
        (lambda g: g("Add", wide(g, 2**15, 1), wide(g, 1, 2**15)), "items in a tensor"),
        (lambda g: g("Equal", g("Expand", 1, [2**15, 1]), g("Expand", 1, [2**15])), "items in a"),
        (lambda g: g("Gather", wide(g, 1, 2**15), g("Expand", 0, [2**15])), "items in a tensor"),
        (lambda g: g("Concat", *[wide(g, 2**22)] * 50, axis=0), "items in a tensor"),
        (lambda g: g("MatMul", *[g("Expand", 1, [2**12, 2**12])] * 2), "terms in a product"),
        (lambda g: g("Conv", wide(g, 1, 1, 1), ONES, pads=[0, 2**40]), "items in a tensor"),
        (lambda g: g("ConvTranspose", wide(g, 1, 1, 2), ONES, strides=[2**40]), "items in a"),
        (lambda g: g("MaxPool", wide(g, 1, 1, 999, 999), kernel_shape=[99, 99]), "items in a"),
        (lambda g: g("SplitToSequence", wide(g, 2**20, 1)), "parts of sequences"),
        (lambda g: g("MatMul", wide(g, 2**15, 1, 1), g("Expand", 1.0, [2**15, 1, 1])), "matrices"),
        (lambda g: repeated(9, lambda y: g("Transpose", y), wide(g, 2**23, 1)), "weights and"),
    ],
)
def test_limits_refuse_before_allocating(make, what, tmp_path):
    g = started()
    path = g.save(tmp_path, y=make(g))
    tracemalloc.start()
    try:
        assert re.search(f"it has more than .*{what}", refusal(path))
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_the_limits_of_the_kernels_refuse_at_loading(tmp_path):
    g = started()
    y = g("RNN", wide(g, 1, 2**17, 1), ONES, ONES)
    assert "a recurrent node's batch" in refusal(g.save(tmp_path, y=y))
    g = started()
    y = g("MatMul", wide(g, 2**11, 2**11), g("Expand", 1.0, [2**11, 2**11]))
    assert "more than 2^33 multiply-adds" in refusal(g.save(tmp_path, y=y))


def test_weights_and_files_that_are_too_large(tmp_path):
    g = started()
    y = g("Add", "x", 1.0)
    g.initializers[0].dims.append(2**40)
    path = g.save(tmp_path, y=y)
    assert "items in a tensor" in refusal(path)
    os.truncate(path, _limits.MAX_FILE_BYTES + 1)
    assert "1,073,741,824 bytes" in refusal(path)


@pytest.mark.parametrize(("calls", "what"), [(1, "inside each other"), (10, "nodes"), (3, "bytes")])
def test_functions_count_as_they_would_be_written_out(calls, what, tmp_path, monkeypatch):
    g, bodies = started(), {f"F{level}": Graph() for level in range(6)}
    for level, body in enumerate(bodies.values()):
        name = "Neg" if level == 5 and calls > 1 else f"F{(level + 1) % 6}"
        domain = "" if name == "Neg" else "own"
        repeated(calls, lambda y, at=(body, name, domain): at[0](at[1], y, domain=at[2]), "p")
    path = saved(with_functions(g, bodies, g("F0", "x", domain="own")), tmp_path)
    if what == "bytes":
        monkeypatch.setattr(_reading, "MAX_FILE_BYTES", 2 * path.stat().st_size)
    assert re.search(f"it has more than .*{what}", refusal(path))

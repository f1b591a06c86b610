"""A loaded model works wherever a cell does."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.onnx_graphs import Graph, assert_serves_as_onnx_runtime, floats

import towercore as tc
from towercore import nn

pytestmark = pytest.mark.peer
X = floats(np.random.default_rng(1), 6, 5, 8)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    """A causal convolution, a GRU and a product, from 8 features to 8."""
    rng, g = np.random.default_rng(0), Graph()
    x, cache, h = g.input("x", [1, 8]), g.input("cache", [1, 8, 2]), g.input("h", [1, 1, 24])
    frames = g("Concat", cache, g("Unsqueeze", x, [2]), axis=2)
    y = g("Conv", frames, floats(rng, 20, 8, 3, scale=0.2), floats(rng, 20), name="/front/Conv")
    weights = (
        floats(rng, 1, 72, 20, scale=0.2),
        floats(rng, 1, 72, 24, scale=0.2),
        floats(rng, 1, 144),
    )
    y = g("Transpose", g("Elu", y), perm=[2, 0, 1])
    _, h = g("GRU", y, *weights, None, h, outputs=2, hidden_size=24, name="gru")
    y = g("Gemm", g("Flatten", h), floats(rng, 24, 8, scale=0.2), floats(rng, 8), name="/gru/")
    cache = g("Slice", frames, [1], [3], [2])
    return g.save(tmp_path_factory.mktemp("cell"), y=y, next_cache=cache, next_h=h)


@pytest.fixture
def cell(path):
    return nn.load_onnx(path)


def stepped(cell, x, state=None):
    outputs = []
    for frame in x:
        y, state = cell(nn.RNNTuple(frame, state))
        outputs.append(y)
    return np.array(outputs), state


def unrolled(cell, x=X):
    return nn.RNN(None, cell)(x).output


def assert_same(found, expected):
    np.testing.assert_equal(tuple(found), tuple(expected))


def test_it_agrees_with_onnx_runtime(path, every_path):
    assert_serves_as_onnx_runtime(path, steps=8, slots=5)


def test_its_name_parameters_and_state(cell):
    assert isinstance(cell, nn.RNNCell)
    assert {"model/constants", "model/front.Conv/kernel", "model/gru/recurrent_kernel"} < set(
        cell.parameters()
    )
    assert not cell.parameters(trainable=True)
    zeros = cell.zero_state(5)
    assert {name: part.shape for name, part in zeros.items()} == {
        "cache": (5, 8, 2),
        "h": (5, 1, 24),
    }
    assert_same(stepped(cell, X, zeros), stepped(cell, X))
    assert not any(part.any() for part in zeros.values())


def test_rnn_with_an_initial_state_reverse_and_batch_first(cell):
    state = stepped(cell, X)[1]
    assert_same(nn.RNN("rnn", cell)(X, initial_state=state), stepped(cell, X, state))
    y, state = nn.RNN("rnn", cell, reverse=True, batch_first=True)(X.swapaxes(0, 1))
    assert_same((y.swapaxes(0, 1)[::-1], state), stepped(cell, X[::-1]))
    both = nn.BidirectionalRNN(None, cell, nn.DeviceWrapper("back", copy.deepcopy(cell), ""))
    assert_array_equal(both(X).output, np.concatenate([unrolled(cell), y.swapaxes(0, 1)], -1))


@pytest.mark.parametrize("reverse", [False, True])
def test_rnn_with_lengths(cell, reverse):
    lengths, order = [6, 0, 3, 1, 5], slice(None, None, -1 if reverse else 1)
    y, state = nn.RNN("rnn", cell, reverse=reverse)(X, lengths=lengths)
    for row, length in enumerate(lengths):
        alone, last = stepped(cell, X[:length, [row]][order], cell.zero_state(1))
        assert_array_equal(y[:length, row], alone[order].reshape(-1, 8))
        assert not y[length:, row].any()
        np.testing.assert_equal({name: part[[row]] for name, part in state.items()}, last)


def test_rnn_with_resets(cell):
    resets, expected = np.zeros((6, 5), bool), unrolled(cell)
    resets[2, 1] = resets[4, 3] = True
    expected[2:, 1], expected[4:, 3] = unrolled(cell, X[2:])[:, 1], unrolled(cell, X[4:])[:, 3]
    assert_array_equal(nn.RNN("rnn", cell)(X, resets=resets).output, expected)


def test_no_rows_no_steps_and_any_layout(cell):
    assert unrolled(cell, X[:0]).shape == (0, 5, 8)
    assert unrolled(cell, X[:, :0]).shape == (6, 0, 8)
    assert_array_equal(unrolled(cell, np.asfortranarray(X)), unrolled(cell))


def test_stream(cell):
    (expected, state), out = stepped(cell, X), np.empty((5, 8), np.float32)
    here, there, slots = nn.Stream(cell, 9), nn.Stream(cell, 5), [8, 0, 3, 2, 5]
    assert_array_equal(here.run(X[:3], slots), expected[:3])
    assert here.step(X[3], slots, out=out) is out
    assert_array_equal(out, expected[3])
    there.set_state(None, here.get_state(slots))
    assert_same((there.run(X[4:]), there.state), (expected[4:], state))
    here.reset([3])
    assert_array_equal(here.step(X[0, 2:3], [3]), expected[0, 2:3])


def test_wrappers_stacks_and_other_layers(cell):
    expected = unrolled(cell)
    pinned = nn.DeviceWrapper("pinned", copy.deepcopy(cell), "/cpu:0")
    assert_array_equal(unrolled(pinned), expected)
    assert_array_equal(unrolled(nn.ResidualWrapper(None, cell)), X + expected)
    gru, first, last = nn.GRUCell("gru", 8), nn.Linear("first", 8), nn.Linear("last", 3)
    stack = nn.StackedCell("stack", [cell, gru, pinned])
    model = nn.Sequential("all", [first, nn.RNN("rnn", stack), last]).build(X)
    expected = last(unrolled(cell, unrolled(gru, unrolled(cell, first(X)))))
    assert_array_equal(model(X).output, expected)
    assert_array_equal(nn.Stream(model, 5).run(X), expected)


@pytest.mark.parametrize(("dtype", "bound"), [("float16", 3e-3), ("int16", 1e-3), ("int8", 0.06)])
def test_quantize(cell, dtype, bound, isa):
    expected, small = unrolled(cell), nn.quantize(cell, dtype)
    assert 0 < abs(unrolled(small) - expected).max() < bound
    assert_array_equal(nn.Stream(small, 1).run(X[:, :1]), unrolled(small)[:, :1])
    assert_array_equal(unrolled(cell), expected)
    partly = nn.quantize(cell, dtype, skip=["model/gru"]).parameters()
    assert partly["model/gru/kernel"].dtype == np.float32
    assert partly["model/front.Conv/kernel"].dtype == dtype
    assert_array_equal(unrolled(nn.quantize(cell, dtype, skip=["model"])), expected)


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_copies_and_checkpoints(cell, dtype, tmp_path):
    cell = nn.quantize(cell, dtype) if dtype else cell
    stream, expected = nn.Stream(cell, 5), unrolled(cell)
    stream.run(X[:3])
    assert_array_equal(pickle.loads(pickle.dumps(stream)).run(X[3:]), expected[3:])
    tc.checkpoint.save(tmp_path / "saved", cell)
    for name, variable in cell.parameters().items():
        other = copy.deepcopy(cell)
        assert_array_equal(unrolled(other), expected)
        other.parameters()[name].assign(np.zeros_like(variable.value))
        assert (unrolled(other) != expected).any(), name
        tc.checkpoint.load(tmp_path / "saved", other)
        assert_array_equal(unrolled(other), expected)
    assert_array_equal(unrolled(cell), expected)


def test_dicts_of_inputs_and_outputs(tmp_path):
    g = Graph()
    near, far, total = g.input("near", [1, 8]), g.input("far", [2, 4]), g.input("total", [1, 8])
    total = g("Add", total, near)
    path = g.save(tmp_path, sums=total, flipped=g("Transpose", far), next=total)
    cell = nn.load_onnx(path, state={"total": "next"})
    x = {"near": X, "far": -X.reshape(6, 5, 2, 4)}
    first = {name: value[0] for name, value in x.items()}
    expected = {"sums": X.cumsum(0), "flipped": x["far"].swapaxes(2, 3)}
    for each in (
        cell,
        nn.DeviceWrapper(None, cell, "/cpu:0"),
        nn.StackedCell(None, [cell]),
        pickle.loads(pickle.dumps(cell)),
    ):
        np.testing.assert_equal(unrolled(each, x), expected)
        np.testing.assert_equal(nn.Stream(each, 5).run(x), expected)
        for y in (each(nn.RNNTuple(first, None)).output, nn.Stream(each, 5).step(first)):
            np.testing.assert_equal(y, {name: value[0] for name, value in expected.items()})
    swapped = {name: value.swapaxes(0, 1) for name, value in x.items()}
    y = nn.RNN(None, cell, batch_first=True)(swapped, lengths=[6] * 5).output
    np.testing.assert_equal({name: value.swapaxes(0, 1) for name, value in y.items()}, expected)
    stream = nn.Stream(cell, 5)
    stream.step(first)
    for wrong in (
        {},
        {"near": X[0]},
        first | {"more": X[0]},
        first | {"far": X[0]},
        first | {"near": X[0, :2]},
        first | {"near": X[0].astype(float)},
        np.ones((5, 16), np.float32),
    ):
        for call in (stream.step, lambda x: cell(nn.RNNTuple(x, None))):
            with pytest.raises(tc.InvalidArgumentError, match="expected"):
                call(wrong)
    assert_array_equal(stream.state["total"], X[0])


@pytest.mark.parametrize(
    ("x", "state", "pattern"),
    [
        (X[0, :, :7], None, r"rows are \(8,\), got \(7,\)"),
        (X[0].astype(float), None, "float32, got float64"),
        ({"x": X[0]}, None, "expected"),
        (X[0], {"h": np.zeros((5, 1, 24), np.float32)}, "cache"),
        (X[0], {"h": X[0], "cache": None}, r"\(5, 1, 24\)"),
    ],
)
def test_wrong_inputs(cell, x, state, pattern):
    with pytest.raises(tc.InvalidArgumentError, match=pattern):
        cell(nn.RNNTuple(x, state))


def test_training_is_refused(cell):
    rnn = nn.RNN("rnn", cell)
    for call in (
        lambda: rnn(X, nn.Mode.TRAINING),
        lambda: rnn.vjp(X),
        lambda: rnn.vjp(X, nn.Mode.EVALUATION)[1](X),
        lambda: cell.vjp(nn.RNNTuple(X[0], None), nn.Mode.INFERENCE)[1](X[0]),
    ):
        with pytest.raises(tc.InvalidArgumentError, match="model: a model from load_onnx"):
            call()
    assert_array_equal(rnn(X, nn.Mode.EVALUATION).output, unrolled(cell))


def test_threads_give_the_same_bits(cell, small_thresholds, team_of):
    x = floats(np.random.default_rng(2), 4, 131, 8)
    with team_of(1):
        expected = unrolled(cell, x)
    with team_of(3):
        for rows in (1, 2, 131):
            assert_array_equal(unrolled(cell, x[:, :rows]), expected[:, :rows])
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(lambda _: nn.Stream(cell, 131).run(x), range(6)):
            assert_array_equal(found, expected)


MEMORY = """
import mmap, pickle, sys
import numpy as np
import towercore as tc

def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE

cell, x = pickle.load(sys.stdin.buffer), np.ones((4000, 1), np.float32)
few, many, slots = tc.nn.Stream(cell, 200), tc.nn.Stream(cell, 4000), np.array([1])
few.step(x[:200]), few.step(x[:1], slots)
start = resident()
for _ in range(20_000):
    few.step(x[:1], slots)
level = resident()
many.step(x)
print(level - start, resident() - level, "onnx" in sys.modules)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_level_and_slots_add_only_their_state(tmp_path):
    """A step holds 16 KB for each row at once, which would be 64 MB for all slots."""
    g = Graph()
    x, total = g.input("x", [1, 1]), g.input("total", [1, 1])
    y = g("ReduceMax", g("MatMul", x, np.ones((1, 4096), np.float32)))
    cell = nn.load_onnx(g.save(tmp_path, y=y, next=g("Add", total, y)))
    command = [sys.executable, "-c", MEMORY]
    result = subprocess.run(command, input=pickle.dumps(cell), capture_output=True, check=True)
    over_steps, over_slots, has_onnx = result.stdout.split()
    assert int(over_steps) < 1 << 18
    assert int(over_slots) < 8 << 20
    assert has_onnx == b"False"

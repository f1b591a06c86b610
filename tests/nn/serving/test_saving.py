"""`Stream.save`, and the streams that `Stream.load` makes of its files."""

import errno
import os
import pickle
import sys

import numpy as np
import pytest
from support.c_api import CStream
from support.cells import BUILT_IN, Leaky, leaves
from support.saved_streams import STORED, at, built, end_to_end, frames, stored_cell

import towercore as tc
from towercore import nn
from towercore._kernels.arrays import flatten, map_leaves

SLOTS = 4


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.stream"


def assert_identical(actual, expected):
    assert flatten(actual)[1].outline() == flatten(expected)[1].outline()
    for a, b in zip(leaves(actual), leaves(expected), strict=True):
        assert (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())


def floats(dtype=np.float32, shape=(5,)):
    return np.random.default_rng(2).standard_normal((6, SLOTS, *shape)).astype(dtype)


def check_round_trip(model, xs, path, steps_first=False):
    """A loaded stream, in Python and in C, does all that the model's own does, to the bit."""
    own = nn.Stream(model, SLOTS)
    if steps_first:
        own.step(at(xs, 0))
    own.save(path)
    own.reset()
    loaded = nn.Stream.load(path, SLOTS)
    assert_identical(loaded.state, own.state)
    with CStream(path, SLOTS) as compiled:
        for step, slots in enumerate([[0, 1, 2, 3], [3, 0], [], [2, 3, 1]]):
            x = at(xs, np.s_[step, : len(slots)])
            assert_identical(loaded.step(x, slots), y := own.step(x, slots))
            assert_identical(compiled.step(end_to_end(x), slots), end_to_end(y))
            for stream in (own, loaded, compiled):
                stream.reset([step])
    assert_identical(loaded.get_state([2, 0]), state := own.get_state([2, 0]))
    for stream in (own, loaded):
        stream.set_state([1, 3], state)
    loaded = pickle.loads(pickle.dumps(loaded))
    expected = own.run(xs)
    out = map_leaves(np.empty_like, expected)
    assert loaded.run(xs, out=out) is out
    assert_identical(out, expected)
    assert_identical(loaded.state, own.state)
    contents = path.read_bytes()
    for stream in (own, loaded):
        stream.save(path)
        assert path.read_bytes() == contents


def heads():
    both = nn.Linear("speech", 1, activation="sigmoid") + (
        nn.Linear("hidden", 9, activation="tanh") >> nn.Linear("gains", 37, use_bias=False)
    )
    front = nn.Linear("in", 20, activation="relu")
    return nn.Sequential("model", [front, nn.RNN("rnn", nn.LSTMCell("lstm", 19)), both])


def wrapped():
    cells = [
        nn.DeviceWrapper(None, nn.LSTMCell("a", 8), tc.list_devices()[0]),
        nn.ResidualWrapper(None, nn.DeviceWrapper(None, nn.GRUCell("b", 8), tc.list_devices()[-1])),
        nn.DropoutWrapper(None, nn.BasicRNNCell("c", 4), output_rate=0.5, state_rate=0.5),
        nn.StackedCell("inner", [nn.GRUCell("d", 1)]),
    ]
    return nn.RNN("rnn", nn.StackedCell("stack", cells), batch_first=True)


def nested():
    inner = nn.Sequential("inner", [nn.RNN("r", nn.GRUCell("g", 6)), nn.Linear("out", 3)])
    return nn.Sequential("model", [nn.RNN("rnn", nn.LSTMCell("l", 7)), inner])


def shared():
    same = nn.Linear("same", 5)
    return nn.Concatenate("both", [same >> same, nn.Concatenate("inner", [same, same])])


MODELS = {
    **{kind: lambda make=make: make("cell", 19) for kind, make in BUILT_IN.items()},
    **{make.__name__: make for make in (heads, wrapped, nested, shared)},
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", MODELS)
def test_each_layer_and_option(kind, dtype, path):
    xs = floats(dtype)
    check_round_trip(built(MODELS[kind](), xs[0]), xs, path)


@pytest.mark.parametrize("narrow", [None, "float16", "int16", "int8"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_each_format_on_each_instruction_set(dtype, narrow, isa, path):
    cells = [BUILT_IN[kind](kind, 35) for kind in ("lstm_full", "gru_after", "gru_before", "relu")]
    model = nn.Sequential("all", [nn.RNN("rnn", nn.StackedCell("stack", cells)), heads()])
    model = built(model, (xs := floats(dtype))[0])
    check_round_trip(nn.quantize(model, narrow) if narrow else model, xs, path)


@pytest.mark.parametrize("narrow", [None, "float16", "int16", "int8"])
def test_an_imported_cell_with_dicts(narrow, every_path, path):
    cell = nn.quantize(stored_cell(), narrow) if narrow else stored_cell()
    check_round_trip(cell, frames("graph", 6, SLOTS), path)


def test_an_imported_cell_inside_other_layers(path):
    cell = nn.StackedCell("stack", [nn.DeviceWrapper(None, stored_cell(), tc.list_devices()[0])])
    model = nn.Sequential("model", [nn.RNN("rnn", cell)])
    check_round_trip(model, frames("graph", 6, SLOTS), path)


@pytest.mark.peer
@pytest.mark.parametrize("has_state", [False, True])
def test_an_imported_cell_between_other_layers(has_state, tmp_path, path):
    import onnx

    stateful = "(float[1,2,3] x, float[1,2,3] s) => (float[1,2,3] y, float[1,2,3] t) {t = Add(x, s)"
    stateless = "(float[1,2,3] x) => (float[1,2,3] y) {t = Add(x, x)"
    start = stateful if has_state else stateless
    text = f'<ir_version: 8, opset_import: ["": 17]> step {start} y = Tanh(t)}}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "step.onnx")
    cell = nn.load_onnx(tmp_path / "step.onnx")
    model = nn.Sequential("model", [nn.Linear("in", 3), nn.RNN("rnn", cell), nn.Linear("out", 2)])
    stream = nn.Stream(built(model, (xs := floats(shape=(2, 5)))[0]))
    with pytest.raises(tc.InvalidArgumentError, match=r"take a step first.*rows are \(2, 3\)"):
        stream.save(path)
    check_round_trip(model, xs, path, steps_first=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_ids_of_any_type(dtype, shape, path):
    ids = np.random.default_rng(0).integers(7, size=(6, SLOTS, *shape)).astype(dtype)
    model = nn.Embedding("a", 9, 2) + (nn.Embedding("b", 7, 4) >> nn.Linear("out", 3))
    check_round_trip(built(model, ids[0]), ids, path, steps_first=bool(shape))
    loaded = nn.Stream.load(path, SLOTS)
    for bad, message in (
        (np.full_like(ids[0], 7), r"token ids in \[0, 7\), got 7"),
        (np.full(ids[0].shape, -1), r"token ids in \[0, 7\), got -1"),
        (ids[0] + 0.0, "integer token ids, got dtype float64"),
    ):
        with pytest.raises(tc.InvalidArgumentError, match=message):
            loaded.step(bad)
        loaded.step(ids[0])  # The next is refused by a stream that has its program.


def test_rows_have_the_shape_of_the_latest_step(path):
    xs = floats(shape=(2, 3, 5))
    check_round_trip(built(shared(), xs[0]), xs, path, steps_first=True)
    for wrong in (xs[0, :, 0], xs[0].astype(np.float64), {"x": xs[0]}):
        with pytest.raises(tc.InvalidArgumentError, match=r"rows are \(2, 3, 5\) of float32"):
            nn.Stream.load(path, SLOTS).step(wrong)


def test_more_slots_than_a_tile(num_threads, path):
    x = at(frames("graph", 1, 500), 0)
    own = nn.Stream(stored_cell(), 500)
    own.save(path)
    loaded = nn.Stream.load(path, 500)
    with CStream(path, 500) as compiled:
        for _ in range(2):
            assert_identical(loaded.step(x), y := own.step(x))
            assert_identical(compiled.step(end_to_end(x)), end_to_end(y))


def test_a_quantized_state_may_be_assigned_the_original_type(path):
    model = built(nn.LSTMCell("lstm", 3), x := floats(np.float64)[0])
    original, own = nn.Stream(model, SLOTS), nn.Stream(nn.quantize(model), SLOTS)
    original.step(x)
    own.save(path)
    loaded = nn.Stream.load(path, SLOTS)
    for stream in (own, loaded):
        stream.step(x)
        stream.state = original.state
    assert_identical(loaded.step(x), own.step(x))


def test_the_present_weights_and_options_are_saved(path):
    model = built(heads(), x := floats()[0])
    own = nn.Stream(model, SLOTS)
    own.step(x)
    for variable in model.parameters().values():
        variable.assign(np.asfortranarray(variable.value / 2))
    model.layers[0].activation = "tanh"
    before = own.state
    own.save(path)
    assert_identical(own.state, before)
    assert_identical(nn.Stream.load(path, SLOTS).step(x), nn.Stream(model, SLOTS).step(x))


def test_loading_needs_neither_onnx_nor_the_models_classes(monkeypatch, path):
    class Local(nn.GRUCell):
        pass

    own = nn.Stream(built(Local("local", 3), x := floats()[0]), SLOTS)
    own.save(path)
    assert_identical(nn.Stream.load(path, SLOTS).step(x), own.step(x))
    assert b"Local" not in path.read_bytes()
    monkeypatch.setitem(sys.modules, "onnx", None)
    outputs = nn.Stream.load(STORED / "graph.stream").run(frames("graph", 1, 1))
    assert list(outputs) == ["bands", "levels"]


class Doubled(nn.Layer):
    def forward_without_context(self, input, mode):
        return 2 * input


class OwnStart(nn.GRUCell):
    def zero_state(self, batch_size, dtype=None):
        return np.ones((batch_size, self.units), np.float64)


class OwnLinear(nn.Linear):
    def forward_without_context(self, input, mode):
        return -super().forward_without_context(input, mode)


class OwnWeights(nn.Embedding):
    def get_parameter(self, *args, **options):
        return 2 * super().get_parameter(*args, **options)


WITH_PYTHON = {
    "first": lambda: Doubled("own") >> nn.Linear("out", 2),
    "last": lambda: nn.Linear("in", 2) >> Doubled("own"),
    "alone": lambda: Doubled("own"),
    "map": lambda: nn.Linear("in", 2).map(np.tanh),
    "cell": lambda: Leaky("own", 3),
    "stacked cell": lambda: nn.RNN("r", nn.StackedCell("s", [nn.GRUCell("g", 2), Leaky("own", 3)])),
    "zero state": lambda: nn.RNN("rnn", OwnStart("own", 3)),
    "subclass": lambda: OwnLinear("own", 3),
    "parameter": lambda: OwnWeights("own", 3, 2),
}


@pytest.mark.parametrize("steps_first", [False, True])
@pytest.mark.parametrize("kind", WITH_PYTHON)
def test_a_model_with_python_is_refused(kind, steps_first, path):
    x = np.zeros(SLOTS, int) if kind == "parameter" else floats(np.float64)[0]
    stream = nn.Stream(built(WITH_PYTHON[kind](), x), SLOTS)
    if steps_first:
        stream.step(x)
    with pytest.raises(tc.InvalidArgumentError, match=r"runs your own Python.*stream instead$"):
        stream.save(path)
    assert not os.listdir(path.parent)


@pytest.mark.parametrize(
    "make",
    [
        heads,
        lambda: nn.GRUCell("gru", 2),
        lambda: nn.Embedding("embedding", 3, 2),
        lambda: built(nn.Linear("in", 2), floats()[0]) >> nn.Linear("out", 2),
        lambda: nn.Linear("in", 5) >> built(nn.Linear("out", 2), floats()[0]),
    ],
)
def test_a_model_without_weights_is_refused(make, path):
    model = make()
    before = list(model.parameters())
    with pytest.raises(tc.InvalidArgumentError, match="build"):
        nn.Stream(model).save(path)
    assert not os.listdir(path.parent)
    assert list(model.parameters()) == before


def test_a_model_past_the_limits_is_refused(path):
    stream = nn.Stream(built(nn.Embedding("embedding", 1, 4097), np.zeros(1, int)))
    stream.step(np.zeros((0, 4096), int), [])
    with pytest.raises(tc.InvalidArgumentError, match=r"cannot hold.*more than 2\^24 items"):
        stream.save(path)
    assert not os.listdir(path.parent)


def test_the_largest_int16_weights_fit_a_file(path):
    xs = floats(shape=(3000,))
    model = built(nn.Linear("out", 70), xs[0])
    kernel = model.parameters()["out/kernel"]
    kernel.assign(np.sign(kernel.value) * (np.arange(3000)[:, None] < np.arange(2, 2942, 42)))
    check_round_trip(nn.quantize(model, "int16"), xs, path)


def test_the_file_is_replaced_whole_or_not_at_all(path, monkeypatch):
    old, new = (nn.Stream.load(STORED / f"{name}.stream") for name in ("cells", "graph"))
    old.save(path)

    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        with pytest.raises(OSError, match="No space left"):
            new.save(path)
    assert os.listdir(path.parent) == [path.name]
    with path.open("rb") as reader:
        new.save(path)
        assert reader.read() == (STORED / "cells.stream").read_bytes()
    assert path.read_bytes() == (STORED / "graph.stream").read_bytes()


def test_paths_that_are_no_files(path):
    with pytest.raises(FileNotFoundError):
        nn.Stream.load(path)
    os.mkfifo(path)
    for other in (path, path.parent):
        with pytest.raises(tc.InvalidArgumentError, match="no regular file"):
            nn.Stream.load(other)
    with pytest.raises(tc.InvalidArgumentError, match="path"):
        nn.Stream.load(0)
    with pytest.raises(tc.InvalidArgumentError, match="slots"):
        nn.Stream.load(STORED / "cells.stream", slots=0)

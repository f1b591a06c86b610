import contextlib
import copy
import functools
import inspect
import itertools
import pickle
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from support.cells import BUILT_IN, CELLS, Leaky, assert_close, assert_same, leaves, random_like

import towercore as tc
from towercore import nn
from towercore._kernels import program as kernels
from towercore._kernels.arrays import map_leaves


class Doubled(nn.Layer):
    calls = 0

    def forward_without_context(self, input, mode):
        self.calls += 1
        return 2 * input


class Holder(nn.Layer):
    def __init__(self, name, inner):
        super().__init__(name)
        self.inner = inner

    def forward_without_context(self, input, mode):
        return self.inner(input, mode)


def rnn_of(cell, name="rnn", **options):
    return nn.RNN(name, cell, **options)


def heads():
    both = nn.Linear("speech", 1, activation="sigmoid") + (
        nn.Linear("hidden", 9, activation="tanh") >> nn.Linear("gains", 37)
    )
    front = nn.Linear("in", 20, activation="relu")
    return nn.Sequential("model", [front, rnn_of(nn.LSTMCell("lstm", 19)), both])


def wrapped():
    first, second = tc.list_devices()[0], tc.list_devices()[-1]
    cells = [
        nn.DeviceWrapper(None, nn.LSTMCell("a", 8), first),
        nn.ResidualWrapper(None, nn.DeviceWrapper(None, nn.GRUCell("b", 8), second.name)),
        nn.DropoutWrapper(None, nn.BasicRNNCell("c", 4), output_rate=0.5),
    ]
    return rnn_of(nn.StackedCell("stack", cells))


def nested():
    inner = nn.Sequential("inner", [rnn_of(nn.GRUCell("g", 6)), nn.Linear("out", 3)])
    return nn.Sequential("model", [rnn_of(nn.LSTMCell("l", 7)), inner])


MODELS = {
    **{kind: lambda make=make: rnn_of(make("cell", 19)) for kind, make in BUILT_IN.items()},
    "heads": heads,
    "wrapped": wrapped,
    "nested": nested,
}


def built(model, dtype=np.float32, features=5):
    rng, x = np.random.default_rng(1), np.ones((1, 1, features), dtype)
    model.build((x[0], None) if isinstance(model, nn.RNNCell) else x)
    for variable in model.parameters().values():
        variable.assign(random_like(variable.value, rng) / 2)
    return model


dtypes = pytest.mark.parametrize("dtype", ["float32", "float16", "int16", "int8"])


def narrowed(model, dtype):
    return model if dtype == "float32" else nn.quantize(model, dtype)


def follow(model, stream, slots, draw, compare=assert_same, run=None):
    """Step, run and reset at random, and compare each row with its sequence so far, run alone."""
    run = run or (lambda xs: map_leaves(lambda y: y[-1, 0], model(xs[:, None]).output))
    rng, histories = np.random.default_rng(0), [[] for _ in range(slots)]
    for _ in range(12):
        chosen = rng.permutation(slots)[: rng.integers(slots + 1)]
        if rng.random() < 0.25:
            stream.reset(chosen)
            for slot in chosen:
                histories[slot] = []
            continue
        given = chosen.tolist() if rng.random() < 0.5 else chosen
        if rng.random() < 0.3:
            *earlier, x = block = np.stack([draw(rng, len(chosen)) for _ in range(3)])
            output = map_leaves(lambda y: y[-1], stream.run(block, given))
        else:
            earlier, x = [], draw(rng, len(chosen))
            output = stream.step(x, given)
        for row, slot in enumerate(chosen):
            histories[slot] += [each[row] for each in (*earlier, x)]
            compare(map_leaves(lambda y, row=row: y[row], output), run(np.stack(histories[slot])))


def floats(dtype=np.float32):
    return lambda rng, rows: rng.standard_normal((rows, 5)).astype(dtype)


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("form", ["float32", "float64", "float16", "int16", "int8"])
def test_any_order_of_steps_and_resets_has_the_bits_of_each_sequence(
    kind, form, num_threads, monkeypatch
):
    monkeypatch.setattr(kernels, "TILE_ROWS", 1)
    dtype = np.float64 if form == "float64" else np.float32
    model = built(MODELS[kind](), dtype)
    model = model if form in ("float32", "float64") else nn.quantize(model, form)
    stream = nn.Stream(model, 7)
    follow(model, stream, 7, floats(dtype))


@dtypes
def test_every_instruction_set_streams(isa, dtype):
    model = narrowed(built(heads()), dtype)
    follow(model, nn.Stream(model, 9), 9, floats())


@pytest.mark.parametrize("kind", CELLS)
def test_a_cell_is_a_model(kind):
    cell = built(CELLS[kind]("cell", 6), np.float64)
    follow(rnn_of(cell, None), nn.Stream(cell, 4), 4, floats(np.float64), assert_close)


def test_a_users_layers_run_in_python_once_a_step():
    doubled = Doubled(None)
    head = nn.Linear("out", 2).map(np.tanh) + doubled
    model = nn.Sequential("model", [rnn_of(Leaky("leaky", 4)), rnn_of(nn.GRUCell("g", 3)), head])
    stream, doubled.calls = nn.Stream(built(model, np.float64), 5), 0
    stream.step(np.zeros((5, 5)))
    assert doubled.calls == 1
    stream.reset()
    follow(model, stream, 5, floats(np.float64), assert_close)


def test_a_subclass_that_overrides_forward_is_called():
    class Negated(nn.Linear):
        def forward_without_context(self, input, mode):
            return -super().forward_without_context(input, mode)

    model = nn.Sequential("model", [rnn_of(nn.GRUCell("g", 3)), Negated("out", 2)])
    follow(model, nn.Stream(built(model), 3), 3, floats())


@pytest.mark.parametrize("last", [nn.Linear("out", 2), Doubled(None)], ids=["native", "python"])
def test_batch_first(last):
    model = built(nn.Sequential("model", [rnn_of(nn.GRUCell("g", 3), batch_first=True), last]))
    follow(model, nn.Stream(model, 3), 3, floats(), run=lambda xs: model(xs[None]).output[0, -1])


@pytest.mark.parametrize("dtype", [np.int64, np.int32, np.uint8, ">i2"])
def test_ids_go_through_an_embedding(dtype):
    layers = [nn.Embedding("ids", 200, 6), rnn_of(nn.GRUCell("g", 3)), nn.Linear("out", 200)]
    model = nn.Sequential("model", layers).build([[0]])
    stream = nn.Stream(model, 4)
    follow(model, stream, 4, lambda rng, rows: rng.integers(0, 200, rows).astype(dtype))
    before = stream.state
    with pytest.raises(tc.InvalidArgumentError, match=r"ids in \[0, 200\), got 200"):
        stream.step([1, 200], [0, 1])
    assert_same(stream.state, before)


@pytest.mark.parametrize("make", [heads, nested, wrapped])
def test_the_state_is_that_of_the_model(make):
    model, x = built(make()), np.random.default_rng(0).random((4, 3, 5), np.float32)
    stream = nn.Stream(model, 3)
    assert_same(stream.state, model(x[:0]).state)
    stream.state = middle = model(x[:2]).state
    kept = stream.state
    for row in x[2:]:
        stream.step(row)
    assert_same(stream.state, model(x).state)
    assert_same((kept, middle), (model(x[:2]).state,) * 2)
    for twin in copy.copy(stream), pickle.loads(pickle.dumps(stream)):
        twin.step(x[0])
        assert_same(twin.state, model(x[:1], initial_state=stream.state).state)
    stream.state = None
    assert_same(stream.state, model(x[:0]).state)


def test_a_state_may_be_given_before_the_model_is_built():
    rnn, state = rnn_of(nn.GRUCell("g", 3)), np.full((2, 3), 0.5)
    stream = nn.Stream(rnn, 2)
    stream.state = state
    built(rnn, np.float64)
    assert_same(stream.step(np.ones((2, 5))), rnn(np.ones((1, 2, 5)), initial_state=state).state)


def test_assigned_weights_and_options_show_in_the_next_step():
    model, x = built(heads()), np.ones((1, 2, 5), np.float32)
    stream = nn.Stream(model, 2)
    changes = [lambda v=v: v.assign(v.value + 0.1) for v in model.parameters().values()]
    for change in [*changes, lambda: setattr(model.layers[1].cell, "forget_bias", 2.0)]:
        stream.step(x[0])
        change()
        expected = model(x, initial_state=stream.state).output
        assert_same(stream.step(x[0]), [y[0] for y in expected])


@pytest.mark.parametrize("in_python", [False, True])
def test_any_layout_of_x_and_out(in_python, monkeypatch):
    monkeypatch.setattr(kernels, "TILE_ROWS", 1)
    last = Doubled(None) if in_python else nn.Linear("out", 5)
    model = built(nn.Sequential("model", [rnn_of(nn.GRUCell("g", 5)), last]))
    x = np.random.default_rng(0).random((9, 5), np.float32)
    expected = model(x[None]).output[0]
    unaligned = np.zeros(x.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(x.shape)
    unaligned[...] = x
    for given in np.asfortranarray(x), x.astype(">f4"), x[::-1].copy()[::-1], unaligned:
        assert_same(nn.Stream(model, 9).step(given), expected)
    assert_same(nn.Stream(model, 9).step(memoryview(x)), expected)
    shared = np.concatenate([x, x])
    for given, out in (x, np.zeros((10, 9), np.float32).T[:, ::2]), (shared[:9], shared[4:13]):
        assert nn.Stream(model, 9).step(given, out=out) is out
        assert_same(out, expected)


X = np.ones((2, 5), np.float32)
OUT = [np.zeros((2, 1), np.float32), np.zeros((2, 37), np.float32)]
REFUSED = [
    (X[:1], [0, 1], None, "one row for each of 2 slots"),
    (X, None, None, "one row for each of 3 slots"),
    (X[:, :4], [0, 1], None, "shape"),
    (X[:, 0], [0, 1], None, "shape"),
    (X.astype(float), [0, 1], None, "float64"),
    (X.astype(int), [0, 1], None, "int64"),
    ("text", [0, 1], None, "x"),
    (X, [0, 3], None, "from 0 to 2, got 3"),
    (X, np.array([0, -1]), None, "from 0 to 2, got -1"),
    (X, [0, 1 << 70], None, "from 0 to 2"),
    (X, [1, 1], None, "1 is given twice"),
    (X, [True, False], None, "expected integers"),
    (X, np.array([True, True, False]), None, "integers"),
    (X, [0.0, 1.0], None, "expected integers"),
    (X, [0, 1], OUT[0], "out"),
    (X, [0, 1], [OUT[0], OUT[1][:, :5]], r"out at .1.: expected shape \(2, 37\)"),
    (X, [0, 1], [OUT[0], OUT[1].astype(float)], "out at .1.: expected shape .* float32"),
    (X, [0, 1], [OUT[0], np.broadcast_to(OUT[1], (2, 37))], "read-only"),
    (X, [0, 1], [OUT[0], np.lib.stride_tricks.as_strided(OUT[1], strides=(0, 4))], "overlap"),
]


@pytest.mark.parametrize("in_python", [False, True])
@pytest.mark.parametrize(("x", "slots", "out", "message"), REFUSED)
def test_a_refused_step_changes_nothing(x, slots, out, message, in_python):
    model = heads()
    if in_python:
        model = nn.Sequential(None, [Doubled(None), model])
    stream = nn.Stream(built(model), 3)
    stream.step(X, [2, 0])
    before = stream.state
    with pytest.raises(tc.InvalidArgumentError, match=message):
        stream.step(x, slots, out)
    assert_same(stream.state, before)
    assert not any(each.any() for each in OUT)
    stream.step(X, [0, 1])


def test_a_refused_state_or_reset_changes_nothing():
    stream = nn.Stream(built(heads()), 2)
    stream.step(X)
    h, c = before = stream.state
    for state in (h + 1, c[:1]), (h + 1, c.astype(float)), (h + 1, c.astype(int)), h, (h, c, c):
        with pytest.raises(tc.InvalidArgumentError, match="Stream"):
            stream.state = state
    with pytest.raises(tc.InvalidArgumentError, match="from 0 to 1"):
        stream.reset([0, 2])
    assert_same(stream.state, before)


def test_models_that_cannot_stream_are_refused():
    def gru(name="rnn", **options):
        return rnn_of(nn.GRUCell("g", 3), name, **options)

    both = nn.BidirectionalRNN("both", nn.GRUCell("a", 3), nn.GRUCell("b", 3))
    for model, message in [
        (gru(reverse=True), "whole sequences"),
        (nn.Sequential("model", [gru(), both]), "whole sequences"),
        (nn.Linear("in", 3) >> gru(), "would not be carried"),
        (nn.Sequential("model", [gru("a") + gru("b")]), "would not be carried"),
        (gru().map(lambda result: result.output), "would not be carried"),
        (nn.Sequential("model", [nn.GRUCell("g", 3)]), "would not be carried"),
        (nn.Sequential("model", [gru("a"), gru("b", batch_first=True)]), "batch_first"),
        (np.tanh, "expected a Layer"),
    ]:
        with pytest.raises(tc.InvalidArgumentError, match=message):
            nn.Stream(model)
    for slots in 0, -1, 1.5, True, 1 << 40:
        with pytest.raises(tc.InvalidArgumentError, match="slots"):
            nn.Stream(gru(), slots)


@dtypes
@pytest.mark.parametrize("bad", [np.nan, -np.nan, np.inf])
def test_a_nan_stays_in_its_slot(dtype, bad, isa):
    model = narrowed(built(heads()), dtype)
    clean, dirty = nn.Stream(model, 8), nn.Stream(model, 8)
    x = np.random.default_rng(0).random((8, 5), np.float32)
    spoiled = x.copy()
    spoiled[0] = bad
    others = np.arange(1, 8)
    assert_same([y[1:] for y in dirty.step(spoiled)], [y[1:] for y in clean.step(x)])
    assert np.isnan(dirty.state.h[0]).all()
    assert_same(dirty.step(x[1:], others), clean.step(x[1:], others))
    for stream in clean, dirty:
        stream.reset([0])
    assert_same(dirty.step(x), clean.step(x))


def test_a_step_with_out_allocates_no_array():
    stream, x = nn.Stream(built(heads()), 1000), np.ones((1000, 5), np.float32)
    out, slots = stream.step(x), np.arange(1000)[::-1]
    tracemalloc.start()
    try:
        for _ in range(20):
            stream.step(x, slots, out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < min(leaf.nbytes for leaf in leaves(out))


def test_a_trace_shows_the_layers_of_a_step():
    model = built(heads())
    stream, twin = nn.Stream(model, 2), nn.Stream(model, 2)
    assert_same(stream.step(X), twin.step(X))
    with tc.trace() as trace:
        traced = stream.step(X)
    assert "model/rnn/lstm" in {event.name for event in trace.events}
    assert_same((traced, stream.step(X)), (twin.step(X), twin.step(X)))


@pytest.mark.timeout(30)
def test_streams_share_a_model_but_threads_do_not_share_a_stream():
    model, x = built(heads()), np.random.default_rng(0).random((50, 2, 5), np.float32)
    with tc.MirroredStrategy(tc.simulated_devices(3)) as strategy:

        def serve():
            stream = nn.Stream(model, 2)
            return np.stack([stream.step(row)[1] for row in x])

        for served in strategy.for_each_tower(serve).values:
            assert_same(served, model(x).output[1])

    entered, leave = threading.Event(), threading.Event()
    cell = built(Leaky("leaky", 2), features=3)
    stream, cell.watch = nn.Stream(cell), lambda phase: (entered.set(), leave.wait(20))
    thread = threading.Thread(target=stream.step, args=(np.ones((1, 3)),))
    thread.start()
    try:
        assert entered.wait(20)
        with pytest.raises(tc.ContextError, match="in use"):
            stream.reset()
    finally:
        leave.set()
        thread.join()


def test_a_model_without_an_rnn_streams():
    model = built(nn.Sequential("model", [nn.Linear("a", 3), nn.Linear("b", 2)]))
    stream = nn.Stream(model, 2)
    assert_same(stream.step(X), model(X))
    stream.reset([1])
    assert stream.state is None


def test_an_empty_list_of_ids_is_a_step_of_no_slots():
    model = nn.Sequential("model", [nn.Embedding("ids", 5, 3), rnn_of(nn.GRUCell("g", 2))])
    stream = nn.Stream(model.build([[0]]), 2)
    for _ in range(2):
        assert stream.step([], []).shape == (0, 2)
        stream.step([1, 2])
    assert_same(stream.state, model([[1, 2]] * 2).state)


@pytest.mark.parametrize("head", [nn.Linear("head", 2), Holder("own", nn.Linear("head", 2))])
def test_a_layer_without_weights_is_refused_and_gets_none(head):
    model = nn.Sequential("model", [built(rnn_of(nn.GRUCell("g", 3))), head])
    stream = nn.Stream(model, 2)
    with pytest.raises(tc.InvalidArgumentError, match=r"head/kernel has no value.*model\.build"):
        stream.step(X)
    assert not head.parameters()
    assert_same(nn.Stream(built(model), 2).step(X), stream.step(X))


def test_an_embedding_that_finds_its_own_table_is_asked_in_each_step():
    class Tied(nn.Embedding):
        def get_parameter(self, *args):
            return table.value

    table = tc.Variable(np.ones((5, 3), np.float32))
    stream = nn.Stream(Tied("ids", 5, 3))
    stream.step([1])
    table.assign(table.value * 2)
    assert (stream.step([1]) == 2).all()


class BoundTotal(nn.BoundCell):
    output_shape = state_shape = (2,)

    def step(self, x, state):
        return state + x, state + x, None


class Total(nn.RNNCell):
    def create_cell_without_context(self, mode, input_shape):
        return BoundTotal()


def test_a_reset_follows_a_learned_zero_state():
    class Learned(Total):
        def zero_state(self, batch_size, dtype=None):
            return np.tile(self.get_parameter("start", np.float32, (2,)), (batch_size, 1))

    rnn, x = built(rnn_of(Learned("total")), features=2), X[:, :2]
    stream = nn.Stream(rnn, 2)
    stream.step(x)
    (start,) = rnn.parameters().values()
    start.assign(start.value + 1)
    stream.reset([1])
    assert_same(stream.step(x[1:], [1]), rnn(x[None, 1:]).output[0])


@pytest.mark.parametrize(
    ("base", "argument"),
    [(nn.GRUCell, 4), (nn.LSTMCell, 4), (nn.StackedCell, [nn.GRUCell("inner", 4)])],
)
def test_a_built_in_cells_subclass_starts_from_its_own_zero_state_everywhere(base, argument):
    class Warm(base):
        def zero_state(self, batch_size, dtype=None):
            return map_leaves(lambda zeros: zeros + 0.5, super().zero_state(batch_size, dtype))

    cell = Warm("warm", argument)
    rnn, x = rnn_of(cell), X[:2]
    rnn(x[None])
    want = rnn(x[None], initial_state=cell.zero_state(2)).output[0]
    assert_same(rnn(x[None]).output[0], want)
    assert_same(cell(nn.RNNTuple(x, None)).output, want)
    assert_same(nn.Stream(rnn, 2).step(x), want)


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize(
    "around",
    [
        lambda first: first,
        lambda first: first.map(np.tanh),
        lambda first: Doubled("twice") >> first,
        lambda first: Holder("holder", first),
        lambda first: nn.Sequential("model", [first >> Doubled("twice")]),
        lambda first: Doubled("twice") + first,
        lambda _: nn.GRUCell("gru", 4),
        lambda _: rnn_of(nn.DeviceWrapper(None, nn.LSTMCell("lstm", 4))),
    ],
)
def test_slots_are_never_taken_for_features(around, is_traced):
    stream = nn.Stream(built(around(nn.Linear("first", 3)), np.float64, 3), 3)
    with tc.trace() if is_traced else contextlib.nullcontext():
        stream.step(np.ones((3, 3)))
        with pytest.raises(tc.InvalidArgumentError, match=r"\(3, features\), got \(3,\)"):
            stream.step(np.ones(3))


def test_a_state_in_the_dtype_of_a_users_cell_can_be_restored():
    model = nn.Sequential("model", [nn.Linear("in", 2), rnn_of(Total("total"))])
    stream, x = nn.Stream(built(model, np.float64), 2), np.full((2, 5), 0.1)
    stream.step(x)
    assert stream.state.dtype == np.float64
    assert_same(copy.copy(stream).step(x[:1], [1]), stream.step(x[:1], [1]))


def test_an_assigned_state_keeps_the_plan():
    model = built(nested())
    stream = nn.Stream(model, 2)
    stream.step(X)
    planned = stream._planner.plan
    stream.state = state = (None, np.ones((2, 6), np.float32))
    assert_same(stream.step(X), model(X[None], initial_state=state).output[0])
    assert stream._planner.plan is planned


@pytest.mark.parametrize("assigns", [False, True])
def test_a_stream_starts_again_after_its_cell_is_replaced(assigns):
    rnn = built(rnn_of(nn.GRUCell("g", 3)))
    stream = nn.Stream(rnn, 2)
    stream.step(X)
    for cell in nn.LSTMCell("l", 3), nn.LSTMCell("l", 4), nn.GRUCell("g", 4):
        rnn.cell = built(cell)
        for call, argument in (stream.step, X), (stream.reset, [0]):
            with pytest.raises(tc.InvalidArgumentError, match="reset all slots"):
                call(argument)
        stream.state = state = rnn(X[None]).state if assigns else None
        assert_same(stream.step(X), rnn(X[None], initial_state=state).output[0])


def test_a_users_cell_may_widen_an_assigned_state():
    stream = nn.Stream(Total("total"), 2)
    stream.state = X[:, :2]
    stream.step(np.full((1, 2), 0.1), [1])
    assert_same(stream.state, np.array([[1, 1], [1.1, 1.1]]))


def test_a_state_in_pytorchs_form_gets_its_remedy():
    stream = nn.Stream(rnn_of(nn.StackedCell(None, [nn.LSTMCell(name, 3) for name in "ab"])))
    with pytest.raises(tc.InvalidArgumentError, match="PyTorch and ONNX stack"):
        stream.state = (np.zeros((2, 1, 3), np.float32),) * 2


@pytest.mark.parametrize("make", [heads, nested, wrapped, lambda: rnn_of(Leaky("leaky", 3))])
def test_a_caller_moves_between_streams_with_its_state(make):
    model, x = built(make()), np.random.default_rng(0).random((6, 2, 5), np.float32)
    here, there, whole = nn.Stream(model, 5), nn.Stream(model, 3), nn.Stream(model, 2)
    assert_same(here.get_state([4, 1]), whole.state)
    here.run(x[:3], [4, 1])
    there.set_state([0, 2], state := here.get_state([4, 1]))
    expected = map_leaves(lambda y: y[3:], whole.run(x))
    assert_same(there.run(x[3:], [0, 2]), expected)
    assert_same(here.get_state([4, 1]), state)
    assert not any(leaf.any() for leaf in leaves((there.get_state([1]), here.get_state([0]))))
    assert all(len(leaf) == 0 for leaf in leaves(here.get_state([])))
    before = there.state
    for slots, wrong in ([0], state), ([0, 0], state), ([0, 3], state), ([0, 1], "text"):
        with pytest.raises(tc.InvalidArgumentError):
            there.set_state(slots, wrong)
    assert_same(there.state, before)


def test_work_on_one_slot_costs_no_memory_for_the_others():
    model = built(nested())
    stream, x = nn.Stream(model, 100_000), X[:1]
    stream.step(x, [7])
    for variable in model.parameters().values():
        variable.assign(variable.value / 2)
    tracemalloc.start()
    try:
        stream.reset([3])
        stream.set_state([5], stream.get_state([7]))
        assert_same(stream.step(x, [7]), stream.step(x, [5]))
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("steps", [0, 1, 700])
@pytest.mark.parametrize("make", [heads, wrapped])
def test_a_block_has_the_bits_of_the_sequence(make, steps, num_threads):
    model, x = built(make()), np.random.default_rng(0).random((steps, 3, 5), np.float32)
    stream, (expected, state) = nn.Stream(model, 3), model(x)
    out = map_leaves(lambda y: np.zeros_like(y, order="F"), expected)
    assert stream.run(x, out=out) is out
    assert_same((out, stream.state), (expected, state))
    with pytest.raises(tc.InvalidArgumentError, match="by time, with one row for each of 3"):
        stream.run(np.ones((3, 5), np.float32))


def test_outputs_that_share_memory_are_refused_and_neighbours_are_not():
    stream, row = nn.Stream(built(heads()), 2), np.zeros((2, 38), np.float32)
    with pytest.raises(tc.InvalidArgumentError, match="overlaps"):
        stream.step(X, out=[row[:, 1:2], row[:, 1:]])
    assert not row.any()
    stream.step(X, out=[row[:, :1], row[:, 1:]])
    assert_same(row, np.hstack(nn.Stream(built(heads()), 2).step(X)))


@pytest.mark.parametrize("method", ["step", "run"])
@pytest.mark.parametrize("failing", ["layer", "cell"])
def test_a_failure_in_the_users_code_changes_no_slot_and_no_output(failing, method):
    def fail(value):
        if armed:
            raise ZeroDivisionError
        return value

    armed, cell = False, Leaky("leaky", 3, fail if failing == "cell" else None)
    head = nn.Linear("a", 2) + nn.Linear("b", 2).map(fail)
    model = nn.Sequential("model", [rnn_of(nn.LSTMCell("l", 4), "first"), rnn_of(cell), head])
    stream, x = nn.Stream(built(model), 300), np.ones((2, 300, 5), np.float32)
    advance, x = getattr(stream, method), x if method == "run" else x[0]
    out = map_leaves(np.zeros_like, advance(x))
    before, armed = stream.state, True
    with pytest.raises(ZeroDivisionError):
        advance(x, out=out)
    assert_same(stream.state, before)
    assert not any(each.any() for each in out)


def test_a_users_layers_pass_each_other_anything_and_may_change_their_minds():
    class Ending(nn.Layer):
        width, calls = 2, 0

        def forward_without_context(self, input, mode):
            self.calls += 1
            return {"some": input["rows"].reshape(input["shape"])[..., : self.width], "none": None}

    flat = nn.Linear("in", 4).map(lambda y: y.reshape(-1, 4))
    boxed = nn.Linear("on rows", 4).map(lambda y: {"rows": y, "shape": (1, -1, 4)})
    model = nn.Sequential("model", [rnn_of(nn.GRUCell("g", 3)), flat, boxed, end := Ending(None)])
    stream = nn.Stream(built(model), 2)
    for end.width in 2, 2, 3, 1:
        expected, state = model(X[None], initial_state=stream.state)
        end.calls = 0
        assert_same(stream.step(X), map_leaves(lambda y: y[0], expected))
        assert_same(stream.state, state)
        assert end.calls == 1


class Stepping(nn.RNNCell):
    """A cell whose state and output are both ``function(x, state)``."""

    def __init__(self, function, dtype=None):
        super().__init__("stepping")
        self.function, self.dtype = function, dtype

    def create_cell_without_context(self, mode, input_shape):
        if self.dtype:
            self.get_parameter("unused", self.dtype, ())

        class Bound(nn.BoundCell):
            output_shape = state_shape = input_shape

            def step(_, x, state):
                return (h := self.function(x, state)), h, None

        return Bound()


def test_a_users_cell_steps_once_even_when_the_program_is_rebuilt():
    rng, widths = np.random.default_rng(0), iter([5, 5, 4, 5])
    cell = Stepping(lambda x, state: rng.random(x.shape, np.float32))
    head = Doubled(None).map(lambda y: y[..., : next(widths)])
    stream = nn.Stream(nn.Sequential(None, [rnn_of(cell), head]), 2)
    for draw in np.random.default_rng(0).random((4, 2, 5), np.float32):
        output = stream.step(X)
        assert_same((output, stream.state), (2 * draw[:, : output.shape[1]], draw))


def test_a_users_layer_may_write_to_an_array_that_earlier_layers_have_read():
    def in_place(y):
        y *= 3
        return y[..., :width]

    identity, width = nn.Layer(None), 5
    identity.forward_without_context = lambda input, mode: input
    model = built(Doubled(None) >> nn.Linear("reader", 2) + identity.map(in_place))
    stream = nn.Stream(model, 2)
    for width in 5, 5, 4:  # noqa: B007
        assert_same(stream.step(X), model(X))


@pytest.mark.parametrize("follows_a_users_layer", [False, True])
def test_later_branches_see_a_write_to_their_input_as_in_a_sequence(follows_a_users_layer):
    identity = nn.Layer(None)
    identity.forward_without_context = lambda input, mode: input
    tripled = identity.map(lambda y: np.multiply(y, 3, out=y).copy())
    first = Doubled(None) if follows_a_users_layer else nn.Linear("first", 5)
    reader = nn.Linear("reader", 2)
    model = built(first >> reader + tripled + reader + Doubled(None))
    y = first(X)
    stream = nn.Stream(model, 2)
    for outputs in model(X), stream.step(X), stream.step(X):
        assert_same(outputs, [reader(y), 3 * y, reader(3 * y), 2 * (3 * y)])


@pytest.mark.parametrize(("dtype", "of_weights"), [("f8", None), ("f4", "f8")])
@pytest.mark.parametrize("slots", [None, [0]])
def test_a_reset_and_a_copy_keep_the_dtype_of_a_users_state(dtype, of_weights, slots):
    model = rnn_of(Stepping(lambda x, state: (state + x).astype(state.dtype), of_weights))
    x = np.random.default_rng(0).random((9, 2, 5)).astype(dtype)
    stream = nn.Stream(model.build(x), 2)
    stream.step(0 * x[0])
    stream.reset(slots)
    for each in copy.copy(stream), stream:
        assert_same(each.run(x), model(x).output)


def test_a_reset_under_a_device_function_keeps_the_dtype_of_a_users_state():
    cell = Stepping(lambda x, state: (state + x).astype(state.dtype))
    model = rnn_of(nn.DeviceWrapper(None, cell, device_function=lambda op: op.device))
    x = np.random.default_rng(0).random((3, 2, 5))
    stream = nn.Stream(model.build(x), 2)
    stream.run(x)
    stream.reset()
    assert_same(stream.run(x), model(x).output)


@pytest.mark.parametrize("dtype", ["U1", "S1", "M8[s]"])
@pytest.mark.parametrize("slots", [[0], [0, 1]])
def test_a_users_state_of_numbers_takes_only_numbers(dtype, slots):
    stream = nn.Stream(rnn_of(Stepping(np.add)), 2)
    stream.step(X)
    with pytest.raises(tc.InvalidArgumentError, match="expected a state of numbers"):
        stream.set_state(slots, np.zeros(X[slots].shape, dtype))
    assert_same(stream.state, X)


@pytest.mark.parametrize("slots", [[0, 1], [2, 0]])
def test_a_first_step_draws_a_random_zero_state_once(slots):
    rng = np.random.default_rng(0)

    class Noisy(nn.GRUCell):
        def zero_state(self, batch_size, dtype=None):
            return rng.random((batch_size, 3), X.dtype)

    layers = [rnn_of(Noisy("a", 3), "a"), Doubled("b"), rnn_of(Noisy("c", 3), "c"), Doubled("d")]
    stream = nn.Stream(nn.Sequential("model", layers).build(X[None]), 3)
    assert_same(stream.step(X, slots), 2 * stream.get_state(slots)[1])


@pytest.mark.parametrize("is_cell", [False, True])
def test_a_parameter_that_is_first_asked_for_in_a_later_step_is_refused(is_cell):
    class Late(nn.Layer):
        is_on = False

        def forward_without_context(self, input, mode):
            return input * self.get_parameter("w", input.dtype, (5,)) if self.is_on else input

    model = Stepping(np.add) if is_cell else Late("late")
    stream = nn.Stream(model, 2)
    stream.step(X)
    model.is_on, model.dtype = True, "f4"
    with pytest.raises(tc.InvalidArgumentError, match="has no value yet"):
        stream.step(X)
    assert not model.parameters()
    model.get_parameter("w", X.dtype, (5,))  # Outside the stream, it can be made.
    assert len(model.parameters()) == 1


@pytest.mark.parametrize("steps", [0, 3])
def test_a_cell_that_overrides_forward_may_take_and_give_dicts(steps):
    class Named(nn.GRUCell):
        def forward(self, input, mode=nn.Mode.INFERENCE):
            output, state = super().forward((input[0]["x"], input[1]), mode)
            return nn.RNNTuple({"all": output, "first": output[:, 0], "none": None}, state)

    cell, x = Named("gru", 4).build(({"x": X}, None)), np.ones((steps, 2, 5), np.float32)
    stream, (output, state) = nn.Stream(cell, 2), rnn_of(cell)(x)
    assert_same(stream.run({"x": x}), {"all": output, "first": output[..., 0], "none": None})
    assert_same(stream.state, state)


@pytest.mark.parametrize("method", ["forward", "forward_without_context"])
def test_a_decorator_on_a_built_in_class_is_called(method, monkeypatch):
    model = built(heads())
    stream, owner = nn.Stream(model, 2), nn.Layer if method == "forward" else nn.Linear
    stream.step(X)
    original, names = getattr(owner, method), []

    @functools.wraps(original)
    def decorated(self, *args, **options):
        names.append(self.name)
        return original(self, *args, **options)

    monkeypatch.setattr(owner, method, decorated)
    stream.step(X)
    assert {"in", "gains"} <= set(names)
    assert method != "forward" or "model" in names


def test_an_input_of_objects_is_refused_for_its_dtype():
    with pytest.raises(tc.InvalidArgumentError, match="Stream: x: expected a fixed-size dtype"):
        nn.Stream(Doubled(None), 2).step(X.astype(object))


def test_ctrl_c_in_a_first_step_leaves_a_whole_state_and_no_scope_open():
    model = built(nn.Sequential("model", [rnn_of(nn.GRUCell("g", 3)), Doubled(None)]))
    after = model(X[None]).state

    def interrupt(frame, event, argument):
        is_call = event == "call" and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_call and next(calls) == point:
            raise KeyboardInterrupt

    for point in itertools.count():
        stream, calls = nn.Stream(model, 2), itertools.count()
        try:
            sys.setprofile(interrupt)
            stream.step(X)
            break
        except KeyboardInterrupt:
            assert nn.Linear("new", 1).build(X).parameters()["new/bias"].name == "new/bias", point
        finally:
            sys.setprofile(None)
        assert not stream.state.any() or np.array_equal(stream.state, after)
    assert point > 100


@pytest.mark.parametrize("after", [[], [rnn_of(nn.GRUCell("g", 3))]], ids=["output", "rnn"])
def test_a_layer_that_drops_an_axis_is_named(after):
    model = nn.Sequential("model", [built(nn.Linear("in", 3)).map(np.squeeze), *after])
    with pytest.raises(tc.InvalidArgumentError, match=r"keep the axes \(1, 2\)"):
        nn.Stream(model, 2).step(X)


@pytest.mark.parametrize("base", ["RNN", "Sequential", "cell"])
def test_a_recurrent_subclass_that_overrides_forward_carries_its_state(base):
    kind = {"RNN": nn.RNN, "Sequential": nn.Sequential, "cell": nn.LSTMCell}[base]

    class Negated(kind):
        def forward_without_context(self, *args, **options):
            output, state = super().forward_without_context(*args, **options)
            return nn.RNNTuple(-output, state)

    arguments = {"RNN": nn.LSTMCell("l", 3), "Sequential": nested().layers, "cell": 3}
    model, plain = (built(each("it", copy.deepcopy(arguments[base]))) for each in (Negated, kind))
    plain = rnn_of(plain) if base == "cell" else plain
    follow(plain, nn.Stream(model, 3), 3, floats(), run=lambda xs: -plain(xs[:, None])[0][-1, 0])


def test_a_row_may_have_several_vectors_or_ids():
    flat = nn.Linear("each", 3, activation="tanh").map(lambda y: y.reshape(*y.shape[:2], 6))
    model = nn.Sequential("model", [nn.Embedding("ids", 9, 4), flat, rnn_of(nn.GRUCell("g", 3))])
    stream = nn.Stream(model.build([[[0, 0]]]), 4)
    follow(model, stream, 4, lambda rng, rows: rng.integers(0, 9, (rows, 2)))


def test_ids_from_a_users_layer_are_checked():
    model = nn.Sequential("model", [Doubled(None), nn.Embedding("ids", 9, 4)]).build(np.int8([[0]]))
    stream = nn.Stream(model)
    assert_same(stream.step([4]), model(np.array([4])))
    with pytest.raises(tc.InvalidArgumentError, match=r"ids in \[0, 9\), got 10"):
        stream.step([5])


def test_a_device_function_sees_each_layer_in_each_step():
    model, seen = built(nn.Sequential("all", [heads(), Doubled("twice")])), []
    stream, twin = nn.Stream(model, 2), nn.Stream(model, 2)
    for _ in range(2):
        with tc.device("", device_function=lambda op: seen.append(op.name)):
            assert_same(stream.step(X), twin.step(X))
        assert {"all/model/in", "all/model/rnn/lstm", "all/model/gains", "all/twice"} <= set(seen)
        seen.clear()

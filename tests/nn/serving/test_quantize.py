import copy
import pickle

import numpy as np
import pytest
from support.cells import BUILT_IN, Leaky, assert_close, assert_same, randomize

import towercore as tc
from towercore import nn
from towercore._kernels.program import MAX_INTEGER_DEPTH

ERRORS = {"float16": 0.001, "int16": 0.0005, "int8": 0.015}
dtypes = pytest.mark.parametrize("dtype", ERRORS)


def linear_of(kernel, **options):
    layer = nn.Linear(None, kernel.shape[1], **options).build(kernel[:, :1].T.astype(np.float32))
    layer.parameters()["kernel"].assign(kernel)
    return layer


@pytest.mark.parametrize("rows", [1, 2, 3, 5, 6, 7, 13, 200])
def test_integers_that_use_all_8_bits_give_exact_sums(rows, every_path):
    rng = np.random.default_rng(rows)
    for depth, cols in (2, 1), (3, 31), (5, 32), (64, 33), (130, 300), (257, 129):
        kernel = rng.choice([-127, 127, -3, 100], (depth, cols))
        kernel[0] = 127
        x = rng.choice([0, 255, 7, 254], (rows, depth))
        x[:, :2] = 0, 255
        x -= rng.integers(0, 256, (rows, 1))
        small = nn.quantize(linear_of(kernel), "int8")
        # Only the scale of a row, 255 / 255, is rounded. A wrong sum would be off by 1 or more.
        np.testing.assert_allclose(small(x.astype(np.float32)), x @ kernel, rtol=2e-7)


def test_the_deepest_sum_does_not_overflow(isa):
    small = nn.quantize(linear_of(np.tile([127, -127], (MAX_INTEGER_DEPTH, 1))), "int8")
    x = np.repeat(np.float32([[255], [-255]]), MAX_INTEGER_DEPTH, 1)
    most = 255 * 127 * MAX_INTEGER_DEPTH
    np.testing.assert_allclose(small(x), [[most, -most], [-most, most]], rtol=1e-6)
    with pytest.raises(tc.InvalidArgumentError, match="65536 at most"):
        nn.quantize(linear_of(np.ones((MAX_INTEGER_DEPTH + 1, 1))), "int8")


@pytest.mark.parametrize(("dtype", "error"), [("int8", 0.05), ("int16", 0.001)])
def test_each_row_and_each_column_has_its_own_scale(isa, dtype, error):
    rng = np.random.default_rng(0)
    across, down = np.float32([0, 1e-6, 1, 1e6]), np.float32([[0], [1e-20], [1], [1e20]])
    kernel, x = rng.uniform(-1, 1, (40, 4)), rng.uniform(-1, 1, (4, 40)).astype(np.float32)
    output = nn.quantize(linear_of(kernel * across), dtype)(x * down)
    assert (abs(output - (x @ kernel) * across * down) <= error * across * down).all()


@pytest.mark.parametrize("kind", BUILT_IN)
@pytest.mark.parametrize(("batch", "units"), [(1, 70), (7, 19), (30, 64)])
@dtypes
def test_cells_stay_close_to_float32(kind, batch, units, isa, dtype):
    rng = np.random.default_rng(0)
    rnn, x = nn.RNN("rnn", BUILT_IN[kind]("cell", units)), rng.random((12, batch, 21), np.float32)
    options = {"initial_state": randomize(rnn, x, rng), "lengths": rng.integers(6, 13, batch)}
    for given in options, {}:
        expected, result = rnn(x, **given), nn.quantize(rnn, dtype)(x, **given)
        assert_close(result, expected, ERRORS[dtype])
        assert not np.array_equal(result.output, expected.output)


@pytest.mark.parametrize("kind", BUILT_IN)
@pytest.mark.parametrize("batch", [1, 7])
@dtypes
def test_bits_do_not_depend_on_the_threads(kind, batch, team_of, small_thresholds, dtype):
    x = np.random.default_rng(0).random((9, batch, 11), np.float32)
    small = nn.quantize(nn.RNN("rnn", BUILT_IN[kind]("cell", 100)).build(x), dtype)
    results = []
    for count in 1, 2, 3:
        with team_of(count):
            results.append(small(x))
    assert_same(results[1:], results[:-1])


def whole_model(dtype):
    first, second = tc.simulated_devices(2)
    pinned = [
        nn.DeviceWrapper(None, nn.LSTMCell("a", 64), first),
        nn.DeviceWrapper(None, nn.ResidualWrapper(None, nn.GRUCell("b", 64)), second),
    ]
    layers = [
        nn.Embedding("ids", 10, 64, dtype),
        nn.RNN("stack", nn.StackedCell(None, pinned)),
        nn.BidirectionalRNN("both", nn.GRUCell("c", 64), nn.BasicRNNCell("d", 64)),
        nn.Linear("one", 64, activation="tanh") + nn.Linear("two", 64).map(np.abs),
    ]
    ids = np.arange(30).reshape(10, 3) % 10
    return nn.Sequential("model", layers).build(ids), ids


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("narrow", ERRORS)
def test_the_copy_works_wherever_the_model_did(dtype, narrow, num_threads):
    model, ids = whole_model(dtype)
    expected = model(ids, lengths=[10, 4, 0])
    small = nn.quantize(model, narrow)
    output, state = result = small(ids, lengths=[10, 4, 0])
    assert_close(result, expected, 0.1)
    assert (output[0].dtype, state[0][0].c.dtype) == (dtype, np.float32)
    for given in state, expected.state:
        assert_close(small(ids, initial_state=given), model(ids, initial_state=expected.state), 0.1)
    assert_same(model(ids, lengths=[10, 4, 0]), expected)
    for twin in copy.deepcopy(small), pickle.loads(pickle.dumps(small)), nn.quantize(small, narrow):
        assert_same(twin(ids, lengths=[10, 4, 0]), result)


def test_a_float64_model_streams_and_a_users_cell_stays_as_it_is():
    cell = nn.StackedCell("stack", [nn.GRUCell("gru", 4), Leaky("leaky", 3)])
    x = np.random.default_rng(0).random((3, 2, 5))
    for model in nn.RNN("rnn", cell), nn.RNN("rnn", nn.LSTMCell("lstm", 4)):
        small = nn.quantize(model.build(x))
        stream = nn.Stream(small, 2)
        assert_close(np.stack([stream.step(row) for row in x]), small(x).output)
        with pytest.raises(tc.InvalidArgumentError, match="expected an input of float64"):
            stream.step(x[0].astype(np.float32))


@pytest.mark.parametrize(("dtype", "share"), [("float16", 0.51), ("int16", 0.51), ("int8", 0.26)])
def test_the_weights_take_their_share_of_the_memory(dtype, share):
    layers = [nn.RNN("rnn", nn.LSTMCell("lstm", 256)), nn.Linear("out", 256)]
    model = nn.Sequential("model", layers).build(np.ones((1, 1, 256), np.float32))
    full, small = (
        sum(variable.value.nbytes for variable in each.parameters().values())
        for each in (model, nn.quantize(model, dtype))
    )
    assert small < share * full


def test_training_is_refused():
    x = np.ones((2, 2, 3), np.float32)
    for model in nn.RNN("rnn", nn.GRUCell("gru", 4)), nn.Linear("out", 2):
        small = nn.quantize(model.build(x))
        for call, args in [
            (small.vjp, (x,)),
            (small, (x, nn.Mode.TRAINING)),
            (nn.SGD, (small, 0.1)),
            (nn.Adam, (nn.Sequential(None, [small]),)),
        ]:
            with pytest.raises(tc.InvalidArgumentError, match="a quantized model"):
                call(*args)
    rnn = nn.quantize(nn.RNN("rnn", nn.GRUCell("gru", 4)).build(x))
    result, pullback = rnn.vjp(x, nn.Mode.INFERENCE)
    with pytest.raises(tc.InvalidArgumentError, match="no gradients"):
        pullback(result.output)


def test_models_that_cannot_be_quantized_are_refused():
    for model, message in [
        (nn.RNN("rnn", nn.GRUCell("gru", 4)), "rnn/gru has no weights yet"),
        (nn.Embedding("ids", 3, 2).build([0]), "no built-in cell and no Linear"),
        (linear_of(np.array([[1.0], [np.nan]])), "not finite"),
        (linear_of(np.array([[1.0], [7e4]])), r"kernel is 7e\+04, and float16 holds"),
        (linear_of(np.array([[1e-6], [0]])), "kernel is 1e-06, and float16 holds"),
        (nn.quantize(linear_of(np.ones((1, 1))), "int8"), "is int8 already"),
        ({}, "expected a Layer"),
    ]:
        with pytest.raises(tc.InvalidArgumentError, match=message):
            nn.quantize(model)


@pytest.mark.peer
@pytest.mark.parametrize("sizes", [(100, 32, 256, 256), (100, 1, 64, 128), (100, 1, 512, 512)])
def test_int8_is_as_close_to_float32_as_onnx_runtimes(sizes, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)
    from bench import serving

    errors = serving.int8_error(sizes, serving.ERRORS["root mean square error"])
    assert 0 < errors.ours <= errors.theirs < 0.005


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("narrow", ERRORS)
def test_a_subclass_reads_its_quantized_weights_as_floats(dtype, narrow):
    class ByHand(nn.Linear):
        def forward_without_context(self, input, mode):
            kernel = self.get_parameter("kernel", input.dtype, (3, 2))
            return input @ kernel + self.get_parameter("bias", input.dtype, (2,))

    x = np.ones((4, 3), dtype)
    layer = ByHand("out", 2).build(x)
    output = nn.quantize(layer, narrow)(x)
    assert output.dtype == dtype
    assert_close(output, layer(x), 0.02)


def test_every_float16_weight_is_read_exactly(isa):
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)[None]
    small = nn.quantize(linear_of(np.ones(halves.shape), use_bias=False))
    small.parameters()["kernel"].assign(halves)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(small(np.float32([[1]])), halves.astype(np.float32))


@pytest.mark.parametrize("kind", BUILT_IN)
@pytest.mark.parametrize(("batch", "features"), [(1, 1), (7, 21), (30, 301)])
def test_float16_has_the_bits_of_float32_with_rounded_weights(kind, batch, features, isa):
    rng = np.random.default_rng(0)
    model = nn.Sequential(None, [nn.RNN("rnn", BUILT_IN[kind]("cell", 37)), nn.Linear("out", 45)])
    randomize(model, x := rng.random((4, batch, features), np.float32), rng)
    for variable in model.parameters().values():  # Some become subnormal.
        variable.assign(variable.value * rng.choice(np.float32([1, 1e-4]), variable.shape))
    small = nn.quantize(model)
    for path, variable in small.parameters().items():
        model.parameters()[path].assign(variable.value)
    assert_same(small(x), model(x))


@pytest.mark.parametrize("depth", [1, 2, 3, 130, MAX_INTEGER_DEPTH])
def test_int16_sums_do_not_overflow_where_a_row_equals_a_column(depth, isa):
    rng = np.random.default_rng(0)
    spike = np.arange(depth) == 0
    kernel = np.stack([np.ones(depth), rng.standard_normal(depth), spike, 0.6 + spike], 1)
    x = np.concatenate([kernel.T, -kernel.T]).astype(np.float32)
    sizes = np.outer(np.linalg.norm(x, axis=1), np.linalg.norm(kernel, axis=0))
    small = nn.quantize(linear_of(kernel), "int16")
    assert (abs(small(x) - x @ kernel) < sizes * (1e-4 + depth**0.5 / 40000)).all()


def test_assigned_int16_weights_whose_sums_would_overflow_are_refused():
    small = nn.quantize(linear_of(np.ones((3, 1))), "int16")
    small.parameters()["kernel"].assign(np.full((3, 1), 32767, np.int16))
    with pytest.raises(tc.InvalidArgumentError, match="kernel: expected columns with an L2 norm"):
        small(np.ones((1, 3), np.float32))


def test_by_default_a_resonator_falls_silent():
    """The third unit is a large constant, which would set the scale of a quantized state."""
    c, s = 0.99 * np.cos(0.9), 0.99 * np.sin(0.9)
    x = np.float32(np.arange(5000) == 0).reshape(-1, 1, 1)
    rnn = nn.RNN(None, nn.BasicRNNCell(None, 3)).build(x)
    values = [[[0.1, 0, 0]], [[c, s, 0], [-s, c, 0], [0, 0, 0]], [0.0, 0, 3]]
    for variable, value in zip(rnn.parameters().values(), values, strict=True):
        variable.assign(value)
    assert np.ptp(nn.quantize(rnn)(x).output[-500:, 0, 0]) < 1e-9


def test_skipped_layers_stay_as_they_are():
    model, ids = whole_model(np.float32)
    for skip in ["model/stack", "model/two"], "model/both/c", ():
        small = nn.quantize(model, np.int8, skip=skip)
        prefixes = tuple(f"{path}/" for path in ([skip] if isinstance(skip, str) else skip))
        for path, variable in small.parameters().items():
            if path.endswith("kernel"):
                assert variable.dtype == (np.float32 if path.startswith(prefixes) else np.int8)
        assert_close(small(ids), model(ids), 0.1)
    for options, message in [
        ({"skip": ["stack"]}, "no layer has the path 'stack'; the paths include model, model/ids"),
        ({"skip": [3]}, "a path in skip"),
        ({"dtype": "int4"}, "dtype"),
        ({"dtype": np.float32}, "dtype"),
    ]:
        with pytest.raises(tc.InvalidArgumentError, match=message):
            nn.quantize(model, **options)


@dtypes
def test_a_checkpoint_restores_a_model_that_was_quantized_alike(dtype, tmp_path):
    (model, ids), path = whole_model(np.float32), tmp_path / "small.safetensors"
    blank = nn.quantize(model, dtype)
    randomize(model, ids, np.random.default_rng(0))
    tc.checkpoint.save(path, small := nn.quantize(model, dtype))
    for other in model, nn.quantize(model, "int16" if dtype == "int8" else "int8"):
        before = {key: v.value for key, v in other.parameters().items() if "kernel" in key}
        with pytest.raises(tc.InvalidArgumentError, match="must be quantized alike"):
            tc.checkpoint.load(path, other)
        missing, _ = tc.checkpoint.load_weights(path, other, strict=False)
        assert set(missing) == set(before)  # No matrix gets the scales of another.
    blank(ids)
    tc.checkpoint.load(path, blank)
    assert_same(blank(ids), small(ids))

import pickle
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest
from support.layers import Scale, values

import towercore as tc
from towercore import nn

SHAPES = {"a": (3, 7), "b": (), "c": (40,), "d": (0, 2)}
OPTIMIZERS = {
    "sgd": lambda model, **options: nn.SGD(model, 0.1, **options),
    "momentum": lambda model, **options: nn.SGD(model, 0.1, momentum=0.8, **options),
    "adam": lambda model, **options: nn.Adam(model, 0.1, 0.8, 0.9, 1e-3, **options),
}


@pytest.fixture(autouse=True)
def strategy():
    with tc.MirroredStrategy(1) as own:
        yield own


def bag(dtype=np.float64, **options):
    model = nn.Layer(None)
    for name, shape in SHAPES.items():
        model.get_parameter(name, dtype, shape, **options)
    return model


def gradient_steps(dtype=np.float64):
    """Some parameters sit out some steps."""
    rng = np.random.default_rng(0)
    for step in range(7):
        yield {
            name: rng.normal(scale=0.1 * step + 0.01, size=shape).astype(dtype)
            for i, (name, shape) in enumerate(SHAPES.items())
            if (step + i) % 5
        }


@pytest.mark.usefixtures("every_path")
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("decay", [0, 0.3])
def test_against_the_formulas(kind, dtype, decay):
    model = bag(dtype)
    optimizer = OPTIMIZERS[kind](model, clip_norm=2.0, weight_decay=decay)
    w = {name: value.astype(float) for name, value in values(model).items()}
    m, v, t = (dict.fromkeys(w, 0) for _ in range(3))
    for step, grads in enumerate(gradient_steps()):
        optimizer.learning_rate = rate = 0.1 / (step + 1)
        norm = np.sqrt(sum((g**2).sum() for g in grads.values()))
        assert optimizer.apply(grads) == pytest.approx(norm)
        for name, g in grads.items():
            g, t[name] = g * min(1, 2 / (norm + 1e-6)), t[name] + 1
            if kind == "adam":
                w[name] = w[name] * (1 - rate * decay)
            else:
                g = g + decay * w[name]
            m[name] = (kind != "sgd") * 0.8 * m[name] + g
            v[name] = 0.9 * v[name] + 0.1 * g**2
            move = m[name]
            if kind == "adam":
                root = np.sqrt(v[name] / (1 - 0.9 ** t[name]))
                move = 0.2 * move / (1 - 0.8 ** t[name]) / (root + 1e-3)
            w[name] = w[name] - rate * move
    for name, value in values(model).items():
        np.testing.assert_allclose(value, w[name], atol=20 * np.finfo(dtype).eps, rtol=0)


@pytest.mark.peer
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("decay", [0, 0.3])
def test_against_pytorch(kind, decay):
    import torch

    model = bag()
    ours = OPTIMIZERS[kind](model, clip_norm=2.0, weight_decay=decay)
    tensors = {name: torch.tensor(w, requires_grad=True) for name, w in values(model).items()}
    if kind == "adam":
        theirs = torch.optim.AdamW(tensors.values(), 0.1, (0.8, 0.9), 1e-3, decay)
    else:
        theirs = torch.optim.SGD(tensors.values(), 0.1, momentum=ours.momentum, weight_decay=decay)
    for grads in gradient_steps():
        for name, tensor in tensors.items():
            tensor.grad = torch.tensor(grads[name]) if name in grads else None
        norm = torch.nn.utils.clip_grad_norm_(tensors.values(), 2.0)
        theirs.step()
        assert ours.apply(grads) == pytest.approx(float(norm))
    for name, value in values(model).items():
        np.testing.assert_allclose(value, tensors[name].detach().numpy(), atol=1e-13, rtol=0)


@pytest.mark.parametrize("rows", [1, 2, 3, 7])
@pytest.mark.parametrize("packer", [None, tc.AggregateSmallTensorsPacker()])
def test_three_towers_give_the_one_tower_answer(rows, packer):
    def train(towers):
        model = Scale("s", regularizer=lambda w: (w @ w, 2 * w)) >> nn.Linear("out", 4)
        optimizer = nn.SGD(model, 0.1, 0.5, clip_norm=1.0)

        def step(shard):
            logits, pullback = model.vjp(shard[0])
            _, d_logits, count = nn.softmax_cross_entropy(logits, shard[1])
            return optimizer.apply(pullback(d_logits)[1], weight=count)

        batch = np.random.default_rng(0).normal(size=(rows, 3)), np.arange(rows) % 4
        with tc.MirroredStrategy(towers, packer=packer, seed=0) as strategy:
            shards = strategy.distribute(batch, axis=0)
            norms = [strategy.for_each_tower(step, shards).values[-1] for _ in range(3)]
            assert strategy.step == 3
        return np.concatenate([norms, *values(model).values()], axis=None)

    np.testing.assert_allclose(train(3), train(1), atol=1e-12)


def test_sparse_and_missing_gradients_on_towers():
    model = bag()
    before, optimizer = values(model), nn.SGD(model, 1.0)
    sparse = tc.IndexedSlices([2, 2], np.ones((2, 7)), (3, 7))
    with tc.MirroredStrategy(2) as strategy:
        grads = tc.PerDevice([{"a": sparse, "c": None}, {"b": np.array(4.0)}])
        strategy.for_each_tower(optimizer.apply, grads)
        strategy.for_each_tower(lambda: optimizer.apply({"b": 1.0}, reduced=True))
    expected = {**before, "a": before["a"] - [[0], [0], [1]], "b": before["b"] - 2 - 1}
    np.testing.assert_equal(values(model), expected)


def test_regularizers_and_frozen_parameters():
    model = Scale("a", regularizer=lambda w: (w @ w, 2 * w)) >> Scale("b", trainable=False)
    before = values(model.build(np.ones(3)))
    assert model.regularization_loss() == pytest.approx(before["a/w"] @ before["a/w"])
    norm = nn.SGD(model, 0.25).apply({"b/w": np.ones(3)})
    assert norm == pytest.approx(2 * np.linalg.norm(before["a/w"]))
    np.testing.assert_equal(values(model), {**before, "a/w": before["a/w"] / 2})


def test_assignments_and_new_parameters_are_seen_and_old_values_stay():
    model = bag()
    optimizer = nn.SGD(model, 1.0, momentum=0.5)
    optimizer.apply({"b": 4.0})
    model.parameters()["b"].assign(10.0)
    optimizer.apply({"b": 0.0})
    held = values(model)["b"]
    model.get_parameter("aa", np.float32, (), lambda *_: 1.0)
    for _ in range(2):
        optimizer.apply({"b": 0.0, "aa": 1.0})
    assert (held, values(model)["b"], values(model)["aa"]) == (8, 6.5, -1.5)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_are_updated_in_float32(dtype):
    model = bag(dtype, initializer=lambda shape, *_: np.ones(shape))
    nn.Adam(model, 0.25).apply({"c": np.full(40, 1e-4, dtype)})
    np.testing.assert_array_equal(values(model)["c"], np.full(40, 0.75, dtype), strict=True)


def test_a_pickled_optimizer_continues_alike():
    optimizer = nn.Adam(bag())
    optimizer.apply({"b": 1.0})
    twin = pickle.loads(pickle.dumps(optimizer))
    for each in optimizer, twin:
        each.apply({"b": -0.5})
    np.testing.assert_equal(values(twin.model), values(optimizer.model))


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
@pytest.mark.parametrize("towers", [1, 3])
def test_a_skipped_step_changes_nothing(kind, bad, towers):
    def train(steps):
        with tc.MirroredStrategy(towers) as strategy:
            optimizer = OPTIMIZERS[kind](bag(), skip_nonfinite=True, weight_decay=0.1)
            for last in steps:
                grads = [
                    {"b": np.array(b), "c": np.ones(40)} for b in [1.0] * (towers - 1) + [last]
                ]
                norms = strategy.for_each_tower(optimizer.apply, tc.PerDevice(grads)).values
                assert list(np.isfinite(norms)) == [np.isfinite(last)] * towers
            versions = [variable.version for variable in optimizer.model.parameters().values()]
            return strategy.step, versions, values(optimizer.model)

    np.testing.assert_equal(train([bad, 2.0, bad, 3.0]), train([2.0, 3.0]))


@pytest.mark.parametrize("kind", ["sgd", "momentum"])
@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("towers", [1, 3])
def test_a_gradient_that_is_not_finite_is_refused_and_changes_nothing(kind, bad, towers):
    model = bag()
    optimizer = OPTIMIZERS[kind](model)
    with tc.MirroredStrategy(towers) as strategy:
        strategy.for_each_tower(optimizer.apply, {"b": 1.0})
        before = values(model), pickle.dumps(optimizer), strategy.step
        grads = {"b": tc.PerDevice([1.0] * (towers - 1) + [bad])}
        with pytest.raises(
            FloatingPointError, match=r"of 'b' is not finite.*skip_nonfinite"
        ) as caught:
            strategy.for_each_tower(optimizer.apply, grads)
        assert isinstance(caught.value, tc.TowercoreError)
        np.testing.assert_equal((values(model), pickle.dumps(optimizer), strategy.step), before)


def test_an_option_takes_effect_when_it_is_assigned_or_else_is_read_only():
    model = bag(initializer=lambda shape, *_: np.ones(shape))
    optimizer = nn.SGD(model, 1.0)
    optimizer.weight_decay, optimizer.skip_nonfinite = 0.25, True
    assert np.isnan(optimizer.apply({"b": np.nan}))
    optimizer.apply({"b": 0.0})
    assert values(model)["b"] == 0.75
    with pytest.raises(tc.InvalidArgumentError, match="weight_decay"):
        optimizer.weight_decay = -1
    for each, name in [(optimizer, "momentum"), (nn.Adam(model), "beta1")]:
        with pytest.raises(AttributeError):
            setattr(each, name, 0.5)


def test_a_parameter_in_fortran_order():
    start = np.asfortranarray(np.arange(6.0).reshape(2, 3))
    model = nn.Layer(None)
    model.get_parameter("w", float, (2, 3), lambda *_: start)
    nn.SGD(model, 0.5).apply({"w": start})
    np.testing.assert_equal(values(model)["w"], start / 2)


@pytest.mark.parametrize("length", [10, 100_000])
def test_an_idle_parameter_or_a_kept_value_holds_no_other_weights(length):
    def owner(array):
        while isinstance(array.base, np.ndarray):
            array = array.base
        return array

    model = bag()
    model.get_parameter("large", float, (length,))
    optimizer, variables = nn.Adam(model), model.parameters()
    optimizer.apply({"b": 1.0, "c": np.ones(40), "large": np.ones(length)})
    kept, large = variables["c"].value, weakref.ref(owner(variables["large"].value))
    optimizer.apply({"c": np.ones(40), "large": np.ones(length)})
    assert large() is None
    assert owner(kept).base is owner(variables["b"].value).base is None


def test_a_steady_step_takes_its_large_arrays_from_the_pool():
    model, x = nn.Linear("a", 512), np.ones((512, 512), np.float32)
    optimizer = nn.Adam(model)

    def step():
        y, pullback = model.vjp(x)
        optimizer.apply(pullback(nn.softmax_cross_entropy(y, np.arange(512))[1])[1])

    step()
    tracemalloc.start()
    try:
        step()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 4


@pytest.mark.parametrize(
    ("grads", "message"),
    [
        ((None, {}), r"a pullback returns \(d_input, grads\)"),
        ({"b": 1.0, "z": 1.0}, "such as 'a', got 'z'"),
        ({"b": 1.0, "c": np.ones(4)}, r"grads\['c'\]: expected shape \(40,\), got \(4,\)"),
        ({"c": tc.IndexedSlices([0], [1.0], (4,))}, r"expected shape \(40,\)"),
        ({"b": 1j}, "expected real numbers"),
        ({"count": 1}, "int64 parameter cannot be trained"),
    ],
)
def test_a_refused_step_changes_nothing(strategy, grads, message):
    model = bag()
    model.get_parameter("count", np.int64, ())
    before = values(model)
    with pytest.raises(tc.InvalidArgumentError, match=message):
        nn.Adam(model).apply(grads)
    np.testing.assert_equal(values(model), before)
    assert strategy.step == 0


@pytest.mark.parametrize(
    "options",
    [
        {"model": {}},
        {"learning_rate": -1},
        {"learning_rate": np.nan},
        {"learning_rate": "1"},
        {"beta1": 1},
        {"beta2": -0.1},
        {"epsilon": np.inf},
        {"clip_norm": 0},
        {"weight_decay": -0.1},
        {"skip_nonfinite": "yes"},
    ],
)
def test_bad_options(options):
    with pytest.raises(tc.InvalidArgumentError, match=f"{next(iter(options))} must be"):
        nn.Adam(**{"model": bag(), **options})


class Slotted(nn.SGD):
    __slots__ = ("scratch",)


def test_a_subclass_with_slots_can_be_pickled():
    optimizer = Slotted(nn.Linear("fit", 1), 0.5)
    optimizer.scratch = 1
    copy = pickle.loads(pickle.dumps(optimizer))
    assert (copy.learning_rate, copy.scratch) == (0.5, 1)

import copy
import pickle
import threading
import time

import numpy as np
import pytest
from support.layers import Scale, check_gradients, values

import towercore as tc
from towercore import nn

X = np.arange(6.0).reshape(2, 3)


class Probe(nn.Layer):
    def forward_without_context(self, input, mode):
        return mode, tc.current_device()

    def vjp_without_context(self, input, mode):
        return self.forward_without_context(input, mode), lambda _: (tc.current_device(), {})


def test_names_and_modes():
    layer = Probe("probe")
    assert (layer.name, layer.layer_type, str(layer)) == ("probe", "Probe", "Probe")
    assert layer(X)[0] is layer.forward(X)[0] is layer.apply(X)[0] is nn.Mode.INFERENCE
    assert layer.vjp(X)[0][0] is nn.Mode.TRAINING
    assert layer(X, nn.Mode.EVALUATION)[0] is nn.Mode.EVALUATION


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Scale(""), "name must be"),
        (lambda: Scale(3), "name must be"),
        (lambda: Scale("s")(X, "training"), "s: mode must be"),
        (lambda: Scale("s").vjp(X, True), "s: mode must be"),
        (lambda: nn.Layer("s").vjp(X), "s: Layer has no vjp_without_context"),
        (lambda: Scale("s", reuse=True)(X), "s/w: reuse must be"),
        (lambda: Scale("s", reuse=nn.Reuse.REUSE_ONLY)(X), "s/w does not exist"),
        (lambda: Scale("s", reuse=nn.Reuse.CREATE_ONLY).build(X)(X), "s/w already exists"),
        (lambda: Scale("s", initializer=0.0)(X), "initializer must be a function"),
        (lambda: Scale("s", initializer=lambda *_: np.ones(2))(X), r"expected shape \(3,\)"),
        (lambda: Scale("s", caching_device="/cpu:0")(X), "must be a function"),
        (lambda: Scale("s").build(X)(X.T), r"s/w has shape \(3,\).*needs shape \(2,\)"),
        (lambda: Scale("s").build(X)(X.astype("f4")), "float64, but.*float32"),
        (lambda: Scale("s").get_parameter("w", object, (1,)), "dtype must be a dtype"),
        (lambda: Scale("s").get_parameter("w", float, (-1,)), "a size must be at least 0"),
        (lambda: Scale("s").get_parameter("", float, (1,)), "non-empty string"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(tc.InvalidArgumentError, match=message):
        call()


def test_paths_join_names_and_none_adds_nothing():
    model = nn.Sequential("a", [nn.Sequential(None, [nn.Sequential("b", [Scale("c")])])])
    assert model.parameters() == {}
    assert list(model.vjp(X)[1](X)[1]) == list(model.parameters()) == ["a/b/c/w"]
    assert model.parameters()["a/b/c/w"].name == "a/b/c/w"


def test_a_failed_call_leaves_no_scope_behind():
    with pytest.raises(NotImplementedError):
        nn.Sequential("outer", [nn.Layer("inner")])(X)
    assert Scale("s").build(X).parameters()["s/w"].name == "s/w"


def test_two_parameters_on_one_path_are_refused_every_time():
    model = Scale("s") >> Scale("s")
    for call in model, model, model.vjp, lambda _: model.parameters():
        with pytest.raises(tc.InvalidArgumentError, match="two parameters have the path 's/w'"):
            call(X)


def test_initial_values_depend_on_seed_and_path_only():
    def made(seed, names):
        with tc.MirroredStrategy(1, seed=seed):
            return values(nn.Sequential(None, map(Scale, names)).build(X))

    first = made(1, "ab")
    np.testing.assert_equal(made(1, "ba"), first)
    assert (first["a/w"] != first["b/w"]).all()
    assert (first["a/w"] != made(2, "ab")["a/w"]).all()


@pytest.mark.parametrize("shape", [3, [3], range(3, 4), np.array(3), np.array([3])])
def test_a_shape_is_one_size_or_a_sequence_of_them(shape):
    assert nn.Layer("a").get_parameter("w", np.float32, shape).shape == (3,)


def test_the_default_is_glorot_and_read_only():
    w = nn.Layer("a").get_parameter("w", np.float32, [100, 50])
    assert (w.dtype, w.flags.writeable) == (np.float32, False)
    assert 0.199 < w.max() <= 0.2
    assert -0.2 <= w.min() < -0.199


@pytest.mark.parametrize("reuse", [nn.Reuse.REUSE_OR_CREATE, nn.Reuse.CREATE_ONLY])
def test_towers_that_arrive_together_create_once(reuse):
    calls = []

    def initializer(shape, dtype, rng):
        calls.append(shape)
        time.sleep(0.02)
        return rng.normal(size=shape)

    layer = Scale("s", initializer=initializer, reuse=reuse)
    with tc.MirroredStrategy(4) as strategy:
        outputs = strategy.for_each_tower(layer, X).values
    assert calls == [(3,)]
    np.testing.assert_equal(list(outputs), [X * values(layer)["s/w"]] * 4)


def test_selecting_parameters():
    model = Scale("a", collections=["decay"]) >> Scale("b", trainable=False, collections="ice")
    model.build(X)
    assert list(model.parameters("decay")) == list(model.parameters(trainable=True)) == ["a/w"]
    assert list(model.parameters("ice")) == list(model.parameters(trainable=False)) == ["b/w"]
    assert model.parameters("decay", trainable=False) == {}


def test_sublayers_are_found_in_containers_and_cycles_end():
    parent, children = nn.Layer("p"), [Scale(name).build(X) for name in "abc"]
    parent.one, parent.more = children[0], {"k": [(children[1],), children[2]]}
    parent.more["itself"], children[0].parent = parent.more, parent
    assert list(parent.parameters()) == ["p/a/w", "p/b/w", "p/c/w"]


def test_a_shared_layer_sums_its_gradients_under_one_path():
    shared = Scale("shared")
    model = nn.Sequential("m", [nn.Sequential("a", [shared, shared]), nn.Sequential("b", [shared])])
    dx, grads = model.vjp(X)[1](np.ones_like(X))
    assert list(grads) == ["m/a/shared/w"]
    check_gradients(model, lambda x: model(x).sum(), X, dx, grads)


def test_device_functions_place_calls_variables_and_pullbacks():
    seen = []

    def place(op):
        seen.append((op.name, op.op_type))
        return "SIM:1" if op.op_type in ("Probe", "Variable") else op.device

    model = nn.Sequential("m", [Scale("s"), Probe("p")])
    with tc.device("SIM:0", device_function=place):
        assert model(X)[1] == "/device:SIM:1"
        assert tc.current_device() == "/device:SIM:0"
        assert seen == [
            ("m", "Sequential"),
            ("m/s", "Scale"),
            ("m/s/w", "Variable"),
            ("m/p", "Probe"),
        ]
        _, pullback = Probe("p").vjp(X)
    assert pullback(X)[0] == model.parameters()["m/s/w"].device == "/device:SIM:1"


def test_a_caching_device_is_asked_and_never_stale():
    ops = []
    layer = Scale("s", caching_device=lambda op: ops.append(op) or "/cpu:0").build(X)
    layer.parameters()["s/w"].assign(np.full(3, 2.0))
    np.testing.assert_equal(layer(X), 2 * X)
    assert (ops[0].name, ops[0].op_type) == ("s/w", "Variable")
    with pytest.raises(tc.DeviceError):
        Scale("s", caching_device=lambda op: "/cpu:99999")(X)


def test_calls_and_pullbacks_are_traced():
    with tc.trace() as trace:
        nn.Sequential("m", [Scale("s")]).vjp(X)[1](X)
    names = sorted(event.name for event in trace.events if event.kind == "layer")
    assert names == ["m", "m (backward)", "m/s", "m/s (backward)"]


def test_current_step_is_the_current_strategys():
    layer = Scale("s").build(X)
    with tc.MirroredStrategy(1):
        nn.SGD(layer).apply({})
        assert layer.current_step == 1
    with tc.MirroredStrategy(1):
        assert layer.current_step == 0


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_clone_has_equal_parameters_of_its_own(clone):
    model = ((nn.Linear("a", 3) >> Scale("b")).map(np.tanh) + Scale("c")).build(X)
    twin, expected = clone(model), model(X)
    model.parameters()["a/bias"].assign(np.ones(3))
    np.testing.assert_equal(twin(X), expected)


def test_a_tower_that_was_left_behind_creates_no_parameter():
    layer, go, done = nn.Layer(None), threading.Event(), threading.Event()

    def stuck():
        go.wait(30)
        try:
            layer.get_parameter("late", float, ())
        finally:
            done.set()

    with tc.MirroredStrategy(1, timeout=0.2) as strategy:
        with pytest.raises(tc.TowerTimeoutError):
            strategy.for_each_tower(stuck)
        go.set()
        assert done.wait(30)
    assert not layer.parameters()

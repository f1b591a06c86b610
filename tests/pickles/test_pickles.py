"""Pickles name private modules, and those of a release must load in every later one."""

import importlib
import pickle
from pathlib import Path

import numpy as np
import pytest
from support.own_classes import Position
from support.pickled import TREE, X, train
from support.ranks import launch

import towercore as tc
from towercore import _old_names, nn


def read(version):
    return pickle.loads(Path(__file__).with_name(f"{version}.pickle").read_bytes())


@pytest.fixture(params=["0.1.0", "0.2.0", "0.3.0"])
def stored(request):
    return read(request.param)


@pytest.fixture(params=["0.2.0", "0.3.0"])
def further(request):
    """The releases that also stored `further_cases`."""
    return read(request.param)


def test_pack_information(stored):
    data, buffers = stored["pack"]
    info = pickle.loads(data)
    assert info == tc.pack(TREE)[1]
    np.testing.assert_equal(tc.unpack(buffers, info), TREE)


def test_a_packer_and_its_information(stored):
    data, packed = stored["packer"]
    packer, info = pickle.loads(data)
    assert (packer.max_bytes, packer.max_groups) == (64, 3)
    np.testing.assert_equal(list(packer.unpack(packed, info)[0]), [X[0], X, X[1]])


def test_indexed_slices(stored):
    assert pickle.loads(stored["slices"]).to_dense()[:, 0].tolist() == [1, 0, 2, 0]


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_an_optimizer_and_its_model_train_on(stored, name):
    data, outputs = stored[name]
    with tc.MirroredStrategy(1):
        optimizer = pickle.loads(data)
        np.testing.assert_allclose([train(optimizer) for _ in outputs], outputs, rtol=1e-9)


def test_a_model_that_was_not_built(stored):
    assert pickle.loads(stored["unbuilt"])(X).state.h.shape == (4, 2)


def test_combinators(stored):
    data, outputs = stored["heads"]
    for got, expected in zip(pickle.loads(data)(X), outputs, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-9)


def test_a_variable(stored):
    variable = pickle.loads(stored["variable"])
    assert (variable.name, variable.trainable, variable.value.tolist()) == ("v", False, [1, 2, 3])


def test_devices(stored):
    if 0 not in tc.list_devices()[0].cpus:
        pytest.skip("one of the devices names CPU 0")
    core, simulated, own = pickle.loads(stored["devices"])
    assert (core, simulated) == (tc.list_devices()[0], tc.simulated_devices(2)[1])
    assert (own.name, own.cpus) == ("own", (0,))


@pytest.mark.skipif(tc.get_num_threads() < 2, reason="the strategy names two cores")
def test_a_strategy_and_its_shards(stored):
    with pickle.loads(stored["strategy"]) as strategy:
        assert (strategy.num_towers, strategy.seed) == (2, 7)
        assert strategy.for_each_tower(np.sum, pickle.loads(stored["shards"])).values == (3, 7)


def test_each_old_name_is_a_module_that_is_gone():
    for name, moved in _old_names.MOVED.items():
        module = importlib.import_module(name)
        assert isinstance(module.__loader__, _old_names.Finder)
        assert all(callable(getattr(module, old)) for old in moved)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("towercore._kernels.never")


def test_small_values(further):
    values = pickle.loads(further["values"])
    assert values["spec"] == tc.DeviceSpec("w", None, 3, "CPU", 1)
    assert values["op"] == tc.OpSpecification("a/kernel", "Variable", "/device:SIM:1")
    with values["scope"]:
        assert tc.current_device() == "/device:SIM:1"
    assert [part.tolist() for part in values["parts"]] == [[0, 1], [2, 3]]
    assert (values["parts"].partition_dim, values["parts"].device) == (0, "")
    assert values["default strategy"].for_each_tower(lambda: tc.current_strategy().seed).values == (
        4,
    )
    assert values["enums"] == [*nn.Mode, *nn.Reuse]
    np.testing.assert_equal(values["tuples"].state.c, X[2])
    position = tc.unpack(tc.pack(Position(X[0], X[1]))[0], values["record"])
    np.testing.assert_equal(position.epoch, X[1])


def test_errors(further):
    *plain, mismatch = pickle.loads(further["errors"])
    assert all(type(e) is getattr(tc, type(e).__name__) and str(e) == "message" for e in plain)
    assert isinstance(mismatch, tc.TowerMismatchError)
    assert isinstance(mismatch, tc.InvalidArgumentError)


@pytest.mark.parametrize("name", ["activations", "own", "keras", "int8"])
def test_layers(further, name):
    output, data = further["layers"][name]
    layer = pickle.loads(data)
    for each in (layer, pickle.loads(pickle.dumps(layer))):
        np.testing.assert_allclose(each(X).output, output, atol=1e-6 if name == "int8" else 1e-12)


def test_layers_keep_their_options(further):
    front, first, second = pickle.loads(further["layers"]["activations"][1]).layers
    assert [front.activation, first.cell.activation, second.cell.activation] == [
        "sigmoid",
        "relu",
        "relu",
    ]
    assert pickle.loads(further["layers"]["keras"][1]).regularization_loss() > 0


@pytest.mark.parametrize("name", ["built in", "int8", "own"])
def test_a_stream_goes_on(further, name):
    data, outputs = further["streams"][name]
    stream, frames = pickle.loads(data), X[1:].astype(outputs[0].dtype)
    np.testing.assert_allclose([stream.step(frame) for frame in frames], outputs, atol=1e-6)


def test_what_a_run_holds(further):
    data, draws, outputs = further["run"]
    held = pickle.loads(data)
    seen, optimizer = held["seen"], held["optimizer"]
    assert seen.value == 23
    assert (optimizer.beta1, optimizer.weight_decay, optimizer.skip_nonfinite) == (0.5, 0.25, True)
    assert [event.tower for event in held["trace"].events if event.name == "draw_and_count"] in (
        [0, 1],
        [1, 0],
    )
    with held["strategy"] as strategy:
        assert (strategy.seed, strategy.step) == (5, 4)
        assert [context.strategy for context in held["contexts"]] == [strategy] * 3
        assert held["contexts"][0].tower_id == 1
        assert (
            strategy.for_each_tower(lambda: tc.current_tower_context().rng.random()).values == draws
        )
        np.testing.assert_allclose([train(optimizer) for _ in outputs], outputs, rtol=1e-9)
        strategy.for_each_tower(seen.assign_add, 1)
        assert seen.value == 25
        assert strategy.fetch(held["mirrored"])["w"].tolist() == [0, 1]
        np.testing.assert_equal(held["sharded"].reshard(0).gather(), X[0])


RANKS_GO_ON = """
import pickle, sys
import towercore as tc
from mpi4py import MPI

with open(sys.argv[1], "rb") as file:
    own = pickle.load(file)["ranks"][MPI.COMM_WORLD.rank]
held = {name: pickle.loads(data) for name, data in own.items()}
with held["strategy"] as strategy:
    assert (strategy.seed, strategy.step) == (9, 2)
    strategy.for_each_tower(lambda shard: held["seen"].assign_add(len(shard["x"])), held["shards"])
    assert held["seen"].value == 10
    assert strategy.gather(held["shards"], 0)["x"].tolist() == [0, 1, 2, 3, 4]
assert held["sharded"].gather().tolist() == [0, 1, 2, 3, 4]
"""


@pytest.mark.parametrize("name", ["0.2.0.pickle", "0.3.0.pickle"])
def test_ranks_go_on_from_their_own_pickles(name):
    status, output = launch(2, "-c", RANKS_GO_ON, str(Path(__file__).with_name(name)))
    assert status == 0, output


@pytest.mark.peer
def test_pytorch_modules(further):
    import torch

    data, outputs = further["torch"]
    for module, output in zip(pickle.loads(data), outputs, strict=True):
        assert type(module) in (tc.torch.RNN, tc.torch.GRU, tc.torch.LSTM)
        np.testing.assert_allclose(module(torch.from_numpy(X))[0].detach(), output, rtol=1e-9)
